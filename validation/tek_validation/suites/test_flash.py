"""The flash attention ops, forward and backward, against an FP64 model."""

from dataclasses import replace

import numpy as np
import pytest

from tek_kernels.arrays import NUMPY
from tek_kernels.attention import ATTENTION, ATTENTION_BACKWARD, Attention
from tek_kernels.hardware import ARCHITECTURES
from tek_validation.parity import budgets
from tek_validation.parity.catalogue import case
from tek_validation.parity.compare import expect_identical, relative_error
from tek_validation.parity.flash import (
    CASES,
    CAUSAL,
    LARGE_CASES,
    THD,
    calls_of,
    expect_attention,
    expect_repeatable,
    run_both,
)
from tek_validation.parity.flash_model import Case, Problem
from tek_validation.suites.test_compile import LOCAL, expect_builds

QUICK = "thd-sink"
TARGETS = pytest.mark.parametrize("target", ("interpreter", "pytorch"), indirect=True)
PYTORCH = pytest.mark.parametrize("frontend", ["pytorch"], indirect=True)
#: JAX's runner differs from PyTorch's only in how it passes each kind of argument.
RUNS = {
    "pytorch": CASES | LARGE_CASES,
    "interpreter": CASES,
    "jax": (QUICK, "score-mod", "dropout", "paged", "causal", "fp8"),
}
#: One for each row of the tables of tiles, with each thing that takes shared memory.
PORTABLE = ("sbhd-fp16", "causal", "thd-256-window", "512", "256-fp32", "bias-128", "paged", "fp8", "fp8-192-128")


@pytest.mark.parametrize(
    "target, problem",
    [
        case(
            f"{target}-{name}",
            target,
            RUNS["pytorch"][name],
            quick=name == QUICK and target != "jax",
        )
        for target, names in RUNS.items()
        for name in names
    ],
    indirect=["target"],
)
def test_flash(target, problem, evidence):
    expect_attention(evidence, target, problem)
    if target.arch:
        target.expect_kernel(ATTENTION, problem.options.label)


@pytest.mark.full
@pytest.mark.gpu
@PYTORCH
@pytest.mark.parametrize("name", ["causal", "fp8", "bias-1hss", "bias-111s"])
def test_repeatable(frontend, name, evidence):
    frontend.require_gpu()
    expect_repeatable(evidence, frontend, replace(CASES[name], queries=(1024,) * 4, keys=(1024,) * 4, heads=(8, 2)))


@pytest.mark.full
@TARGETS
@pytest.mark.parametrize("fp8, size", [(False, 32), (False, 128), (True, 32)], ids=["bf16", "bf16-128", "fp8"])
def test_nonfinite_values_reach_the_results_of_their_sequence_alone(target, fp8, size):
    problem = Problem(Case(replace(THD, fp8=fp8, max_logit=True), (1,) * 7, (1,) * 7, heads=(1, 1), sizes=(size, size)))
    q, k, v = (problem.inputs[name][:, 0, 0] for name in "qkv")
    q[0], k[1], v[2], v[3], problem.dout[5, 0, 0] = np.nan, np.nan, np.nan, np.inf, np.nan
    q[4], k[4] = np.inf, -1  # its only score is -inf
    got = run_both(target, problem.case.options, problem.inputs, problem.dout)
    spoiled = {name: np.flatnonzero(~np.isfinite(x.astype(float)).reshape(7, -1).all(1)) for name, x in got.items()}
    assert list(spoiled["out"]) == [0, 1, 2, 3, 4] and list(spoiled["row_max"]) == [0, 1, 4]
    assert list(spoiled["dk"]) == [0, 1, 2, 3, 4, 5]


@pytest.mark.full
@pytest.mark.gpu
@PYTORCH
def test_long_fp8_rows_keep_their_sum(frontend, evidence):
    """Equal weights on equal values give that value, which the FP8 tensor cores' own 14-bit sums would not."""
    frontend.require_gpu()
    k = np.full((1, 2**17, 1, 128), 1.875, NUMPY.dtype("bfloat16"))
    out = frontend.run(ATTENTION, Attention(fp8=True), q=k[:, :3] * k.dtype.type(0), k=k, v=k)["out"]
    evidence.error("out", relative_error(out, k[:, :3]), budgets.ROUNDOFF["bfloat16"])


def _last_results(frontend, options, x, offsets, count):
    tables = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv") * (options.q_format == "thd"), frontend.put(offsets))
    shaped = x.reshape(-1, *x.shape[2:]) if tables else x
    inputs = {"q": shaped, "k": shaped, "v": shaped, **tables}
    saved = frontend.launch(ATTENTION, options, **inputs)
    results = frontend.launch(ATTENTION_BACKWARD, options, **inputs, **saved, dout=shaped) | {"out": saved["out"]}
    return {name: frontend.get(y.reshape(x.shape)[-count:]) for name, y in results.items()}


@pytest.mark.full
@pytest.mark.gpu
@PYTORCH
@pytest.mark.usefixtures("large_gpu")
def test_beyond_32_bit_offsets(frontend, evidence):
    """A prime number of distinct sequences, over and over, so that an offset which wraps around finds other values."""
    few = frontend.put(Problem(Case(CAUSAL, (128,) * 13, (128,) * 13, heads=(4, 4), sizes=(128, 128))).inputs["q"])
    count = (2**31 // (128 * 4 * 128) // 13 + 2) * 13
    offsets = np.arange(count + 1, dtype=np.int32) * 128
    many = few[frontend.put(np.arange(count, dtype=np.int32) % 13)]
    for options in (CAUSAL, THD, replace(CAUSAL, fp8=True)):
        want = _last_results(frontend, options, few, offsets[:14], 13)
        expect_identical(evidence, options.label, _last_results(frontend, options, many, offsets, 13), want)
    x = many.reshape(1, -1, 1, 32)[:, :46_464]  # whose square is over 2^31
    mask = x.new_zeros((x.shape[1],) * 2, dtype=bool)
    mask[-128:] = many.reshape(-1)[: 128 * x.shape[1]].reshape(128, -1) > 0
    whole, end = (
        {
            "out": frontend.get(
                frontend.launch(ATTENTION, Attention(), q=x[:, rows], k=x, v=x, mask=mask[rows])["out"][:, -128:]
            )
        }
        for rows in (slice(None), slice(-128, None))
    )
    expect_identical(evidence, "mask", whole, end)


@pytest.mark.parametrize(
    "arch, problem",
    [
        case(f"sm_{arch}-{name}", arch, CASES[name], quick=False)
        for arch in ARCHITECTURES
        for name in (CASES if arch == LOCAL else (QUICK, *PORTABLE))
    ],
)
def test_builds(arch, problem, evidence):
    for op, inputs in calls_of(problem):
        expect_builds(evidence, arch, op, problem.options, inputs)
