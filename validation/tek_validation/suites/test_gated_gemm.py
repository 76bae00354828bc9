"""The gated GEMM: its product against FP64, and its copies against those that the activation makes of that product."""

import numpy as np
import pytest

from tek_kernels import host
from tek_kernels.activation import ACTIVATION, Activation
from tek_kernels.arrays import NUMPY
from tek_kernels.formats import FORMATS
from tek_kernels.gated_gemm import GATED_GEMM, GatedGemm
from tek_kernels.hardware import ARCHITECTURES
from tek_kernels.quantize import Output, Quantize
from tek_kernels.spec import QuantSpec
from tek_validation.parity import budgets, samples
from tek_validation.parity.catalogue import case
from tek_validation.parity.compare import expect_identical, worst_line_error
from tek_validation.suites.test_compile import LOCAL, expect_builds


def options_for(name="swiglu", scaling="delayed", formats=("e4m3", "e4m3"), dtype="bfloat16", programs=2, col=True):
    """So few programs that each takes several tiles."""
    output = Output(Quantize(QuantSpec(scaling, formats[0]), col=col), plain=False)
    return GatedGemm(Activation(name), formats, dtype, programs, output)


#: (options, M, F, K)
PROBLEMS = {
    "delayed": (options_for(), 261, 256, 400),
    "current": (options_for(scaling="current"), 100, 384, 144),
    "geglu-e5m2": (options_for("geglu", formats=("e5m2", "e4m3"), dtype="float16"), 130, 128, 16),
    "reglu-row": (options_for("reglu", col=False), 1, 128, 128),
    "no-tokens": (options_for(), 0, 128, 32),
}
TARGETS = pytest.mark.parametrize("target", ("interpreter", "pytorch"), indirect=True)


def draw(options, rows, cols, depth):
    rng = np.random.default_rng(depth)
    a, b = (rng.standard_normal((count, depth), np.float32) * 50 for count in (rows, 2 * cols))
    scales = {"a_scale": np.float32([0.021]), "b_scale": np.float32([0.03 / depth**0.5])}
    codes = dict(zip(("a_data", "b_data"), map(NUMPY.encode_fp8, (a, b), options.formats), strict=True))
    return codes | scales, samples.cast_state(options.output.quantize.spec)


def expect_product(evidence, options, x, operands):
    a, b = (
        operands[f"{name}_data"].view(NUMPY.dtype(FORMATS[fmt].dtype)).astype(np.float64) * operands[f"{name}_scale"]
        for name, fmt in zip("ab", options.formats, strict=True)
    )
    assert x.shape == (len(a), len(b))
    if len(a):
        budget = budgets.gemm(a.shape[1], options.dtype, narrow=True, fast=True)
        exact = a @ b.T
        evidence.error("x", worst_line_error(x, exact, np.maximum(np.sqrt(a**2 @ (b**2).T), np.abs(exact))), budget)


def expect_both(evidence, target, options, *sizes):
    operands, state = draw(options, *sizes)
    got = target.run(GATED_GEMM, options, **operands, **state)
    x = got.pop("x")
    expect_product(evidence, options, x, operands)
    expect_identical(evidence, "copies", got, target.run(ACTIVATION, options.activate, x=x, **state))


@TARGETS
@pytest.mark.parametrize("problem", [case(name, p, quick=name == "delayed") for name, p in PROBLEMS.items()])
def test_gated_gemm(target, problem, evidence):
    expect_both(evidence, target, *problem)


@TARGETS
@pytest.mark.full
@pytest.mark.parametrize("name", ["delayed", "current"])
def test_nan_reaches_the_copies(target, name):
    options, *sizes = PROBLEMS[name]
    operands, state = draw(options, *sizes)
    operands["a_data"][70, 3] = 0x7F
    got = target.run(GATED_GEMM, options, **operands, **state)
    for nans in (np.isnan(got["x"].astype(np.float32)), got["row_data"] == 0x7F, got["col_data"].T == 0x7F):
        assert nans[70].all() and nans.sum() == nans.shape[1]
    assert name == "current" or np.isnan(got["amax"])


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.parametrize("frontend", ["pytorch"], indirect=True)
def test_many_tiles_and_beyond_32_bit_offsets(frontend, evidence):
    """The second has a prime number of distinct rows, so that an offset which wraps around finds other values."""
    frontend.require_gpu()
    options = options_for(programs=132)
    expect_both(evidence, frontend, options, 2500, 1920, 1040)
    (operands, state), index = draw(options, 101, 4096, 128), np.arange(2**31 // 4096 + 128, dtype=np.int32) % 101
    want = frontend.run(GATED_GEMM, options, **operands, **state)
    inputs = {name: frontend.put(x) for name, x in (operands | state).items()}
    try:
        got = frontend.launch(GATED_GEMM, options, **inputs | {"a_data": inputs["a_data"][frontend.put(index)]})
        last = {"x": got["x"][-101:], "row_data": got["row_data"][-101:], "col_data": got["col_data"].T[-101:]}
        want["col_data"] = want["col_data"].T
        got = {name: frontend.get(x.contiguous()) for name, x in last.items()}
        expect_identical(evidence, "last rows", got, {name: want[name][index[-101:]] for name in got})
    finally:
        frontend.release_memory()


@pytest.mark.parametrize(
    "arch, problem",
    [
        case(f"sm_{arch}-{name}", arch, problem, quick=(arch, name) == (LOCAL, "delayed"))
        for arch in ARCHITECTURES
        for name, problem in PROBLEMS.items()
        if arch == 90 or name == "delayed"
    ],
)
def test_builds(arch, problem, evidence):
    operands, state = draw(*problem)
    expect_builds(evidence, arch, GATED_GEMM, problem[0], host.describe(operands | state))
