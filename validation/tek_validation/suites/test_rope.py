"""RoPE and the QKV split, in both directions, against an FP64 model."""

import numpy as np
import pytest

from tek_kernels import host
from tek_kernels.hardware import ARCHITECTURES
from tek_kernels.quantize import QUANTIZE, Quantize
from tek_kernels.quantize.options import Output
from tek_kernels.rope import ROPE_MERGE, ROPE_MERGE_CAST, ROPE_SPLIT, MergeCast, Rope
from tek_kernels.spec import QuantSpec
from tek_validation.parity import budgets, samples
from tek_validation.parity.catalogue import EVERY_TARGET, case, nvfp4
from tek_validation.parity.compare import expect_identical
from tek_validation.parity.rope import Problem, expect_rotated, model
from tek_validation.suites.test_compile import LOCAL, expect_builds

RAGGED = (3, 0, 1, 18, 0, 0, 7, 2, 5)
PROBLEMS = {
    "grouped": Problem(Rope(4, 64, 2, grouped=True, tensor_format="bshd"), (19, 19), (64, 64)),
    "thd-interleaved": Problem(Rope(3, 24, tensor_format="thd", interleaved=True), RAGGED, (12,), "float32", True),
    "flat": Problem(Rope(6, 128, 2), (9, 9, 9), (128, 128), shifted=True),
    "partial": Problem(Rope(5, 80, 1, tensor_format="bshd"), (21, 21), (20, 48), "float16"),
    "odd-width": Problem(Rope(2, 7), (5, 5), (6,), "float32"),
    "narrow-values": Problem(Rope(4, 192, 2, 128, True, "thd"), RAGGED, (64, 64)),
    "interleaved": Problem(Rope(8, 64, 4, grouped=True, interleaved=True), (11, 11), (64, 64), "float16"),
    "unrotated": Problem(Rope(4, 32, 2, grouped=True, tensor_format="thd"), (70,), ()),
    "context-parallel": Problem(Rope(2, 16, cp_size=3, cp_rank=1), (6, 6), (16,), shifted=True),
    "context-parallel-thd": Problem(Rope(2, 16, tensor_format="thd", cp_size=4, cp_rank=3), (4, 0, 10, 2), (16,)),
    "many-sequences": Problem(Rope(1, 16, tensor_format="thd"), (1, 2, 0, 3) * 75, (16,)),
    "odd-interleaved": Problem(Rope(2, 7, 1, 5, interleaved=True), (5, 5), (6, 4)),
    "scattered": Problem(Rope(1, 36, 1), (40, 40), (18, 18)),
    "wide": Problem(Rope(1, 256, 1, tensor_format="thd"), (50, 0, 83), (256, 256)),
    "no-tokens": Problem(Rope(2, 16, 1), (0, 0), (16, 16)),
    "one-token": Problem(Rope(2, 16), (1,), (16,)),
}
QUICK = ("grouped", "thd-interleaved")
CLAIMS = {"many-sequences": ("te-2.19", 3057)} | dict.fromkeys(QUICK, ("tek", "rope"))
TARGETS = pytest.mark.parametrize("target", EVERY_TARGET, indirect=True)
DELAYED = QuantSpec("delayed", "e5m2")
#: Every layout under one recipe, and every recipe on one layout.
CASTS = [(name, DELAYED) for name, problem in PROBLEMS.items() if problem.options.groups] + [
    ("grouped", spec)
    for spec in (
        QuantSpec("current", "e5m2"),
        QuantSpec("block", pow2=True),
        QuantSpec("mx"),
        nvfp4(hadamard=True, stochastic=True),
    )
]
CASTS += [("scattered", QuantSpec("mx"))]  # see `tek_kernels.miscompiled`


def directions(problem):
    return (ROPE_SPLIT, problem.packed()), (ROPE_MERGE, problem.parts())


@TARGETS
@pytest.mark.parametrize(
    "problem",
    [case(name, p, quick=name in QUICK, claim=CLAIMS.get(name)) for name, p in PROBLEMS.items()],
)
def test_rope(target, problem, evidence):
    tables = problem.tables()
    for op, given in directions(problem):
        got = target.run(op, problem.options, **given, **tables)
        for name, want in model(problem, tables, given).items():
            expect_rotated(evidence, name, got[name], want)


@TARGETS
@pytest.mark.parametrize("name, spec", [case(f"{c[0]}-{c[1].label}", *c, quick=c == CASTS[0]) for c in CASTS])
def test_merge_and_cast(target, name, spec, evidence):
    """Together they give the bits that they give in turn."""
    problem, output = PROBLEMS[name], Output(Quantize(spec), plain=False, dbias="float32")
    parts, tables, state = problem.parts(), problem.tables(), samples.cast_state(spec)
    got = target.run(ROPE_MERGE_CAST, MergeCast(problem.options, output), **parts, **tables, **state)
    parts = parts if output.rounded else {key: x.astype(np.float32) for key, x in parts.items()}
    x = target.run(ROPE_MERGE, problem.options, **parts, **tables)["qkv"].reshape(-1, problem.options.packed_width)
    error = np.abs(got.pop("dbias") - x.astype(np.float64).sum(0)) / (np.abs(x.astype(np.float64)).sum(0) + 1e-30)
    evidence.error("dbias", error.max(), budgets.summation(len(x) + 1))
    expect_identical(evidence, "copies", got, host.run_reference(QUANTIZE, output.quantize, x=x, **state))


@TARGETS
def test_nonfinite_values_and_positions_outside_the_table(target):
    problem = PROBLEMS["thd-interleaved"]
    tables, x = problem.tables(), problem.packed()["qkv"]
    tables["start_positions"][:] = -2, 0, 2**30, len(tables["q_freqs"]) - 17, 0, 0, 0, 0, 0
    tables["cu_seqlens"][-1] -= 2  # the last two tokens are padding
    x[5, 24], x[6, 3], x[7, 20] = np.nan, np.inf, np.nan
    want = np.zeros((len(x), 3, 24), bool)
    want[[0, 1, 3, 21], :, :12] = want[5, 1, :2] = want[6, 0, 2:4] = want[7, 0, 20] = True
    got = target.run(ROPE_SPLIT, problem.options, qkv=x, **tables)["q"]
    np.testing.assert_array_equal(~np.isfinite(got), want)
    np.testing.assert_array_equal(got[-2:].reshape(2, -1), x[-2:])


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.usefixtures("in_turn")
def test_beyond_32_bit_offsets(frontend, evidence):
    """A prime number of distinct sequences, over and over, so that an offset which wraps around finds other values."""
    problem = Problem(Rope(32, 128, 8, grouped=True, tensor_format="bshd"), (4,) * 13, (128, 128))
    index, tables = np.arange(2**31 // (4 * 32 * 128) + 26, dtype=np.int32) % 13, problem.tables()
    for op, given in directions(problem):
        inputs = {name: frontend.put(x)[frontend.put(index)] for name, x in given.items()}
        got = frontend.launch(op, problem.options, **inputs, **{k: frontend.put(x) for k, x in tables.items()})
        for name, want in model(problem, tables, given).items():
            expect_rotated(evidence, name, frontend.get(got[name][-13:]), want[index[-13:]])
        del got
    options = MergeCast(problem.options, Output(Quantize(DELAYED)))
    state = {name: frontend.put(x) for name, x in (tables | samples.cast_state(DELAYED)).items()}
    last = frontend.get(frontend.launch(ROPE_MERGE_CAST, options, **inputs, **state)["out"][-4 * 13 :])
    expect_rotated(evidence, "out", last.reshape(want.shape), want[index[-13:]])


@pytest.mark.parametrize(
    "arch, problem",
    [
        case(f"sm_{arch}-{name}", arch, PROBLEMS[name], quick=(arch, name) == (LOCAL, "grouped"))
        for arch in ARCHITECTURES
        for name in (PROBLEMS if arch == LOCAL else (*QUICK, "partial"))
    ],
)
def test_builds(arch, problem, evidence):
    for op, given in directions(problem):
        expect_builds(evidence, arch, op, problem.options, host.describe(given | problem.tables()))
    if problem.options.groups:
        inputs = host.describe(problem.parts() | problem.tables() | samples.cast_state(DELAYED))
        expect_builds(
            evidence,
            arch,
            ROPE_MERGE_CAST,
            MergeCast(problem.options, Output(Quantize(DELAYED), False, "float32")),
            inputs,
        )


@pytest.mark.claim("te-2.19", 3057)
def test_packed_launches_follow_the_tokens():
    few, many = (Problem(Rope(4, 64, tensor_format="thd"), (4096 // count,) * count, (64,)) for count in (2, 4096))
    grids = [
        [op.plan(p.options, host.describe(given | p.tables()), 90).launches[0].grid for op, given in directions(p)]
        for p in (few, many)
    ]
    assert grids[0] == grids[1]
