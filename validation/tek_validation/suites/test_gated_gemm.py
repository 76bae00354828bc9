"""The gated GEMM: its product against FP64, and its copies against those that the activation makes of that product."""

from dataclasses import replace

import numpy as np
import pytest

from tek_kernels import host
from tek_kernels.activation import ACTIVATION, Activation
from tek_kernels.arrays import NUMPY
from tek_kernels.dequantize import DEQUANTIZE, Dequantize
from tek_kernels.gated_gemm import GATED_GEMM, GatedGemm
from tek_kernels.hardware import ARCHITECTURES
from tek_kernels.layout import copy_arrays
from tek_kernels.quantize import Output, Quantize
from tek_kernels.spec import QuantSpec
from tek_validation.parity import budgets, samples
from tek_validation.parity.catalogue import EVERY_TARGET, case
from tek_validation.parity.compare import expect_identical, worst_line_error
from tek_validation.suites.test_compile import LOCAL, expect_builds


def options_for(scaling, backward=False, name="swiglu", dtype="bfloat16", programs=2, **sides):
    """So few programs that each takes several tiles."""
    blocks = scaling == "block"
    a, b = (
        QuantSpec(scaling, "e5m2" if backward else "e4m3", pow2=blocks),
        QuantSpec(scaling, square=blocks, pow2=blocks),
    )
    return GatedGemm(Activation(name), a, b, dtype, backward, programs, Output(Quantize(a, **sides), plain=False))


#: (options, M, F, K)
PROBLEMS = {
    "delayed": (options_for("delayed"), 261, 256, 400),
    "delayed-backward": (options_for("delayed", True), 517, 256, 400),
    "current": (options_for("current"), 100, 384, 144),
    "current-backward": (options_for("current", True), 300, 384, 144),
    "block": (options_for("block"), 261, 256, 656),
    "geglu": (options_for("delayed", False, "geglu", "float16"), 130, 128, 16),
    "geglu-block-row": (options_for("block", False, "geglu", "float16", col=False), 130, 128, 16),
    "reglu-row": (options_for("delayed", False, "reglu", col=False), 1, 128, 128),
    "glu-backward-col": (options_for("delayed", True, "glu", "float16", row=False), 1, 128, 128),
    "no-tokens": (options_for("delayed"), 0, 128, 32),
}
TRAINING = tuple(PROBLEMS)[:5]
TARGETS = pytest.mark.parametrize("target", EVERY_TARGET, indirect=True)


def draw(options, rows, cols, depth):
    """The operands, and the other inputs. Backward gives no product to compare, so there it is one that is exact."""
    rng, operands = np.random.default_rng(depth), {}
    for name, spec, count in (("a", options.a, rows), ("b", options.b, cols * (2 - options.backward))):
        values = rng.standard_normal((count, depth), np.float32)
        operands[f"{name}_data"] = NUMPY.encode_fp8(np.rint(values) if options.backward else values * 50, spec.fmt)
        shape = copy_arrays(spec, count, depth, "row")["scale"].shape
        scale = (
            np.exp2(rng.integers(-9, -6, shape)) if spec.block else [(0.9 if options.backward else 0.021) / depth**0.25]
        )
        operands[f"{name}_scale"] = np.float32(scale)
    rest = samples.cast_state(options.a)
    if options.backward:
        rest["x"] = NUMPY.astype(rng.standard_normal((rows, 2 * cols), np.float32), options.dtype)
    return operands, rest


def widened(operands, name, spec):
    rows, depth = operands[f"{name}_data"].shape
    data = NUMPY.pad(operands[f"{name}_data"], *copy_arrays(spec, rows, depth, "row")["data"].shape)
    values = host.run_reference(DEQUANTIZE, Dequantize(spec, "float32"), data=data, scale=operands[f"{name}_scale"])
    return values["values"][:rows].astype(np.float64)


def expect_both(evidence, target, options, *sizes):
    operands, rest = draw(options, *sizes)
    got = target.run(GATED_GEMM, options, **operands, **rest)
    if options.backward:
        a, b = NUMPY.decode_fp8(operands["a_data"], "e5m2"), NUMPY.decode_fp8(operands["b_data"], "e4m3")
        rest["grad"] = NUMPY.astype(a @ b.T * (operands["a_scale"] * operands["b_scale"]), options.dtype)
    else:
        rest["x"], a, b = got.pop("x"), widened(operands, "a", options.a), widened(operands, "b", options.b)
        exact, budget = a @ b.T, budgets.gemm(sizes[2], options.dtype, narrow=True, fast=not options.a.block)
        if len(a):
            size = np.maximum(np.sqrt(a**2 @ (b**2).T), np.abs(exact))
            evidence.error("x", worst_line_error(rest["x"], exact, size), budget)
    expect_identical(evidence, "copies", got, target.run(ACTIVATION, options.activate, **rest))


@TARGETS
@pytest.mark.parametrize("problem", [case(name, p, quick=name == "delayed") for name, p in PROBLEMS.items()])
def test_gated_gemm(target, problem, evidence):
    expect_both(evidence, target, *problem)


@TARGETS
@pytest.mark.full
@pytest.mark.parametrize("name", TRAINING)
def test_nan_reaches_the_copies(target, name):
    options, *sizes = PROBLEMS[name]
    operands, rest = draw(options, *sizes)
    operands["a_data"][70, 3] = 0x7F
    got = target.run(GATED_GEMM, options, **operands, **rest)
    for nans in (got["row_data"] == 0x7F, got["col_data"].T == 0x7F):
        assert nans[70].all() and nans.sum() == nans.shape[1]
    assert "amax" not in rest or np.isnan(got["amax"])


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.parametrize("frontend", ["pytorch", "jax"], indirect=True)
@pytest.mark.parametrize("name", TRAINING)
def test_many_tiles(frontend, name, evidence):
    frontend.require_gpu()
    expect_both(evidence, frontend, replace(PROBLEMS[name][0], programs=40), 2500, 1152, 1040)


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.usefixtures("in_turn")
def test_beyond_32_bit_offsets(frontend, evidence):
    """Three distinct blocks of rows, over and over, so that an offset which wraps around finds other values."""
    index = frontend.put(np.arange(2**31 // 4096 // 384 * 384 + 768, dtype=np.int32) % 384)
    for name in ("delayed", "delayed-backward", "block"):
        options = replace(PROBLEMS[name][0], programs=132)
        operands, rest = draw(options, 384, 4096, 128)
        want = frontend.run(GATED_GEMM, options, **operands, **rest)
        inputs = {key: frontend.put(x) for key, x in (operands | rest).items()}
        inputs |= {key: inputs[key][index] for key in inputs.keys() & {"a_data", "x"}}
        inputs |= {"a_scale": inputs["a_scale"][:, index]} if name == "block" else {}
        got = frontend.launch(GATED_GEMM, options, **inputs)
        got = {key: got[key][:, -384:] if key == "col_data" else got[key][-384:] for key in want if "scale" not in key}
        got = {key: frontend.get(x) for key, x in got.items()}
        expect_identical(evidence, name, got, {key: want[key] for key in got})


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
    operands, rest = draw(*problem)
    expect_builds(evidence, arch, GATED_GEMM, problem[0], host.describe(operands | rest))
