"""Norms, activations and dropout against FP64 models; and their fused casts against the cast of their plain result."""

import numpy as np
import pytest

from tek_kernels import host
from tek_kernels.activation import ACTIVATIONS, Activation
from tek_kernels.dropout import DROPOUT, Dropout
from tek_kernels.hardware import ARCHITECTURES
from tek_kernels.norm import NORM, NORM_GRADIENT, Norm, Normalize, NormGradient
from tek_kernels.quantize import QUANTIZE, Output, Quantize
from tek_kernels.spec import QuantSpec
from tek_validation.parity import budgets, samples
from tek_validation.parity.casts import expect_column_sums, values_of
from tek_validation.parity.catalogue import DEFAULT_SPECS, EVERY_TARGET, case, nvfp4
from tek_validation.parity.compare import expect_identical, relative_error
from tek_validation.parity.producers import Maker, norm_model, normal
from tek_validation.suites.test_compile import LOCAL, expect_builds

targets = pytest.mark.parametrize("target", EVERY_TARGET, indirect=True)

RMS, LAYER = Norm(rms=True), Norm(zero_centered=True, eps=0.01)
SWIGLU, GELU = Activation("swiglu"), Activation("gelu")
#: Limits that BF16 cannot hold, so that no input lies on a corner.
KINDS = [Activation(name, limit=1.3, alpha=1.5, glu_linear_offset=0.5) for name in ACTIVATIONS]
MAKERS = [Maker(RMS), Maker(LAYER), *(Maker(kind, backward) for kind in (SWIGLU, GELU) for backward in (False, True))]
TYPES = ("bfloat16", "float16", "float32")


def budget(dtype):
    """One rounding to the type, and a few dozen FP32 operations, some approximate."""
    return budgets.ROUNDOFF[dtype] + 64 * budgets.ROUNDOFF["float32"]


def expect_near(evidence, name, got, want):
    """Row by row, so that one wrong row shows."""
    errors = [relative_error(a, b) for a, b in zip(got, want, strict=True)]
    evidence.error(name, np.max(errors, initial=0.0), budget(got.dtype.name))


def expect_plain(evidence, target, maker, rows, cols, dtype, dbias=""):
    inputs, options = maker.inputs(rows, cols, dtype), maker.options(Output(dbias=dbias))
    got = target.run(maker.op, options, **inputs)
    expect_near(evidence, "values", got["out"], maker.model(inputs))
    if dbias:
        expect_column_sums(evidence, "dbias", got["dbias"], got["out"])
    if target.arch:
        target.expect_kernel(maker.op, options.label)
    inputs["x"][-1, 0] = np.nan
    spoiled = np.isnan(target.run(maker.op, options, **inputs)["out"].astype(np.float32)).any(1)
    assert not spoiled[:-1].any(), "a NaN reached another row"
    assert spoiled[-1] or (maker.backward and maker.kind.name == "relu"), "a NaN was turned into a number"


ACTIVATION_CASES = [
    case(f"{maker.label}-{dtype}", maker, dtype, quick=kind.name == "swiglu" and dtype == "bfloat16")
    for kind in KINDS
    for maker in (Maker(kind), Maker(kind, True))
    for dtype in TYPES
    if dtype == "float32" or kind.name in ("swiglu", "gelu")
]


@pytest.mark.parametrize("maker, dtype", ACTIVATION_CASES)
@targets
def test_activation(target, maker, dtype, evidence):
    expect_plain(evidence, target, maker, 37, 128 if dtype == "bfloat16" else 139, dtype, dtype * maker.backward)


#: One for each tile, and two that need several chunks.
WIDTHS = (7, 128, 200, 512, 768, 2048, 4096, 5120, 12288, 16400)
NORM_CASES = [
    case(f"{Maker(norm).label}-{dtype}-{cols}", norm, dtype, cols, quick=(norm, dtype, cols) == (RMS, "bfloat16", 768))
    for norm in (RMS, LAYER)
    for dtype, widths in zip(TYPES, (WIDTHS, (768,), (201, 4096)), strict=True)
    for cols in widths
]


@pytest.mark.parametrize("norm, dtype, cols", NORM_CASES)
@targets
def test_norm(target, norm, dtype, cols, evidence):
    rows = 2_500_000 // cols if target.arch else 37 if cols < 1024 else 3
    expect_plain(evidence, target, Maker(norm), min(rows, 20_000), cols, dtype)
    inputs = Maker(norm).inputs(min(rows, 20_000), cols, dtype)
    x, gamma, stats = inputs["x"], inputs["gamma"], target.run(NORM, Normalize(norm), **inputs)["stats"]
    grad, residual = normal(x.shape, dtype, 5), normal(x.shape, dtype, 6)
    got = target.run(NORM_GRADIENT, NormGradient(norm), x=x, grad=grad, gamma=gamma, stats=stats, residual=residual)

    # The Jacobian of the norm without its weight is symmetric, so one complex step along grad·gamma gives dx.
    ones, grad = np.ones(cols) - norm.zero_centered, grad.astype(np.float64)
    stepped = x.astype(np.float64) + 1e-20j * grad * (gamma.astype(np.float64) + norm.zero_centered)
    expect_near(
        evidence, "dx", got.pop("dx"), norm_model(norm, stepped, ones).imag * 1e20 + residual.astype(np.float64)
    )
    for name, terms in {"dgamma": grad * norm_model(norm, x, ones), "dbeta": grad}.items():
        if name == "dgamma" or not norm.rms:
            error = relative_error(got.pop(name), terms.sum(0))
            evidence.error(name, error, budget(dtype) + budgets.summation(len(x)))
    assert not got, f"unexpected results: {sorted(got)}"


def is_quick(maker, spec):
    return spec == QuantSpec("delayed") and maker.kind in (RMS, SWIGLU)


FUSED = [
    case(f"{maker.label}-{spec.label}-{cols}", maker, spec, cols, TYPES[0], quick=is_quick(maker, spec) and cols == 256)
    for maker in MAKERS
    for spec in [*DEFAULT_SPECS, nvfp4(row_scaled=True)]
    if not spec.square and (spec.fmt == "e5m2" or spec.stochastic) <= maker.backward
    for cols in ((256, 144, 139) if maker == Maker(SWIGLU, True) else (256,) if maker.kind in (RMS, SWIGLU) else (139,))
]
FUSED += [
    case(f"{maker.label}-{spec.label}-{dtype}", maker, spec, 256, dtype, quick=False)
    for maker in (Maker(LAYER), Maker(SWIGLU, True))
    for spec in (QuantSpec("current"), QuantSpec("block", pow2=True))
    for dtype in TYPES[1:]
]


@pytest.mark.parametrize("maker, spec, cols, dtype", FUSED)
@targets
def test_fused_cast(target, maker, spec, cols, dtype, evidence):
    """Bit for bit the cast of the plain result. Delayed scaling casts FP32 values, which FP32 inputs let us see."""
    inputs, state = maker.inputs(300 if target.arch else 135, cols, dtype), samples.cast_state(spec)
    got = target.run(
        maker.op, maker.options(Output(Quantize(spec), False, "float32" * maker.backward)), **inputs, **state
    )
    if spec.scaling == "delayed":
        inputs = {name: x.astype(np.float32) for name, x in inputs.items()}
    plain = target.run(maker.op, maker.options(Output()), **inputs)
    want = host.run_reference(QUANTIZE, Quantize(spec), x=plain["out"], **state)
    if maker.backward:
        expect_column_sums(evidence, "dbias", got.pop("dbias"), plain["out"])
    got.pop("stats", None)
    if spec.scaling == "delayed" and maker.op is NORM:  # FP32 rows are summed in another order
        for side in ("row", "col"):
            error = relative_error(values_of(spec, got, side), values_of(spec, want, side))
            evidence.error(f"{side} copy", error, 2**-3 * (16 / plain["out"].size) ** 0.5)  # a few codes move by a step
        evidence.error("amax", relative_error(got["amax"], want["amax"]), budget("float32"))
    else:
        expect_identical(evidence, "bytes and scales", got, want)


@pytest.mark.full
@pytest.mark.parametrize("maker", MAKERS[:4], ids=lambda maker: maker.label)
@pytest.mark.parametrize("rows", [0, 1])
@targets
def test_few_rows_and_both_forms(target, maker, rows, evidence):
    spec, inputs = QuantSpec("current"), maker.inputs(rows, 256, "bfloat16")
    got = target.run(maker.op, maker.options(Output(Quantize(spec))), **inputs)
    expect_near(evidence, "values", out := got.pop("out"), maker.model(inputs))
    got.pop("stats", None)
    expect_identical(evidence, "bytes and scales", got, host.run_reference(QUANTIZE, Quantize(spec), x=out))


@pytest.mark.parametrize(
    "dtype, cols", [case("bfloat16", "bfloat16", 256), case("float32", "float32", 139, quick=False)]
)
@targets
def test_dropout(target, dtype, cols, evidence):
    inputs = {"x": normal((70, cols), dtype, 0), "seed": samples.SEED, "residual": normal((70, cols), dtype, 1)}
    got, want = (run(DROPOUT, Dropout(0.3), **inputs) for run in (target.run, host.run_reference))
    expect_identical(evidence, "values", got, want)
    ones = host.run_reference(DROPOUT, Dropout(0.3), x=np.ones((70, cols), np.float32), seed=samples.SEED)["out"]
    evidence.error("share dropped", abs((ones == 0).mean() - 0.3), 5 * (0.3 * 0.7 / ones.size) ** 0.5)
    evidence.error("gain", abs(ones.max() * 0.7 - 1), 2**-15)


def gradient_inputs(norm, inputs):
    stats = host.run_reference(NORM, Normalize(norm), **inputs)["stats"]
    x = inputs["x"]
    return {"x": x, "grad": normal(x.shape, x.dtype.name, 5), "gamma": inputs["gamma"], "stats": stats, "residual": x}


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.usefixtures("in_turn")
def test_beyond_32_bit_offsets(frontend, evidence):
    """A prime number of distinct rows, over and over. The last rows must equal those of a small matrix."""
    cols, period, spec = 4096, 131, QuantSpec("delayed")
    index, state = np.arange(2**31 // cols + 256, dtype=np.int32) % period, samples.cast_state(spec)
    runs = [(NORM_GRADIENT, NormGradient(LAYER), gradient_inputs(LAYER, Maker(LAYER).inputs(period, cols, "bfloat16")))]
    for maker in (Maker(LAYER), Maker(GELU), Maker(SWIGLU, True)):
        inputs = maker.inputs(period, cols // (1 + maker.backward), "bfloat16")
        runs += [(maker.op, maker.options(Output(Quantize(spec))), inputs | state)]
    runs += [(NORM, Normalize(RMS), Maker(RMS).inputs(period, cols, "bfloat16"))]

    def last_rows(op, options, inputs, rows):
        arrays, rows = {name: frontend.put(x) for name, x in inputs.items()}, frontend.put(rows)
        arrays |= {name: x[:, rows] if name == "stats" else x[rows] for name, x in arrays.items() if x.ndim == 2}
        results = frontend.launch(op, options, **arrays).items()
        ends = {name: x[:, -128:] if name in ("stats", "col_data") else x[-128:] for name, x in results if x.ndim == 2}
        return {name: frontend.get(x) for name, x in ends.items()}

    for op, options, inputs in runs:
        got, want = (last_rows(op, options, inputs, rows) for rows in (index, index[-128:]))
        expect_identical(evidence, f"{op.name} {options.label}", got, want)
    x = frontend.put(np.ones((1, cols), "bfloat16"))[frontend.put(index * 0)]
    last = frontend.get(
        frontend.launch(DROPOUT, Dropout(0.5), x=x, seed=frontend.put(samples.SEED), residual=x)["out"][-1]
    )
    assert np.unique(last).tolist() == [1, 3], "dropout left its last row unwritten"


@pytest.mark.parametrize(
    "arch, spec",
    [
        case(f"sm_{arch}-{spec.label if spec else 'plain'}", arch, spec, quick=arch == LOCAL and not spec)
        for arch in ARCHITECTURES
        for spec in (None, *(spec for spec in DEFAULT_SPECS if not spec.square and spec.fmt != "e5m2"))
    ],
)
def test_builds(arch, spec, evidence):
    output, state = (Output(Quantize(spec), False), samples.cast_state(spec)) if spec else (Output(), {})
    for maker in (Maker(RMS), Maker(SWIGLU), Maker(SWIGLU, True)):
        inputs = maker.inputs(2, 4096, "bfloat16")
        expect_builds(evidence, arch, maker.op, maker.options(output), host.describe(inputs | state))
    if not spec:
        inputs = host.describe(
            gradient_inputs(LAYER, Maker(LAYER).inputs(2, 4096, "bfloat16")) | {"seed": samples.SEED}
        )
        expect_builds(evidence, arch, DROPOUT, Dropout(0.1), {name: inputs[name] for name in ("x", "seed", "residual")})
        del inputs["seed"]
        expect_builds(evidence, arch, NORM_GRADIENT, NormGradient(LAYER), inputs)
