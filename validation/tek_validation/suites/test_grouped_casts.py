"""Rung 1 for groups: each equals its own ungrouped cast bit for bit. Scaled activations against an FP64 model."""

from dataclasses import replace

import numpy as np
import pytest

from tek_kernels import host
from tek_kernels.activation import Activation
from tek_kernels.dequantize import DEQUANTIZE
from tek_kernels.grouped_quantize import (
    GROUPED_AMAX,
    GROUPED_DEQUANTIZE,
    GROUPED_QUANTIZE,
    GROUPED_SUM,
    SCALED_ACTIVATION,
    GroupedDequantize,
    GroupedSum,
    ScaledActivate,
)
from tek_kernels.quantize import Output, Quantize
from tek_kernels.spec import QuantSpec
from tek_validation.parity import budgets, samples
from tek_validation.parity import grouped_casts as grouped
from tek_validation.parity.casts import copy_of, expect_column_sums
from tek_validation.parity.catalogue import DEFAULT_CASTS, OPTION_CASTS, Cast, case, nvfp4
from tek_validation.parity.compare import expect_identical
from tek_validation.parity.producers import normal
from tek_validation.suites.test_producers import budget, expect_near

targets = pytest.mark.parametrize(
    "target", ["reference", "interpreter", "pytorch", pytest.param("jax", marks=pytest.mark.full)], indirect=True
)

CURRENT, BLOCK, DELAYED = QuantSpec("current"), QuantSpec("block", pow2=True), QuantSpec("delayed")
SWIZZLED_MX, SWIZZLED_FP4 = QuantSpec("mx", swizzled=True), nvfp4(hadamard=True, stochastic=True, swizzled=True)
CLAIMS = {
    SWIZZLED_MX: [pytest.mark.claim("te-2.13", 2586)],
    SWIZZLED_FP4: [pytest.mark.claim("te-2.13", 2655), pytest.mark.claim("te-2.19", 3265)],
}
CASTS = [*DEFAULT_CASTS, *OPTION_CASTS, Cast(SWIZZLED_MX), Cast(SWIZZLED_FP4, dbias=True)]
#: Empty groups at both ends and in the middle, a group of one row, one of several stripes, and rows of no group.
SIZES, ROWS = np.int32([0, 150, 1, 0, 37, 0]), 200


def cases(casts):
    return [
        pytest.param(x, id=x.label, marks=[pytest.mark.full] * (x != Cast(DELAYED)) + CLAIMS.get(x.spec, []))
        for x in casts
    ]


def width_of(cast):
    return 144 if cast.aligned else 135


@pytest.mark.parametrize("cast", cases(cast for cast in CASTS if cast.spec.transposed))
@targets
def test_ragged(target, cast, evidence):
    options, shape = cast.options, (ROWS, width_of(cast))
    x = samples.wide(shape, cast.dtype)
    x[SIZES.sum() :] = np.nan
    grouped.expect_ragged_cast(evidence, target, "wide range", options, x, SIZES)
    if target.arch:
        sizes = np.int32([700, 0, 128, 3000, 256, 129])
        x = samples.uneven((sizes.sum(), shape[1] + 1024), cast.dtype)
        grouped.expect_ragged_cast(evidence, target, "many tiles", options, x, sizes)
        target.expect_kernel(GROUPED_QUANTIZE, options.label)


@pytest.mark.full
@pytest.mark.parametrize("cast", DEFAULT_CASTS, ids=lambda cast: cast.label)
@targets
def test_extremes_stay_in_their_group(target, cast, evidence):
    """Zeros, the least and the largest numbers, a NaN and an infinity, each as a group beside the others."""
    extremes = samples.extremes(cast.spec, (20, 16), cast.dtype)
    parts = [sample.x for sample in extremes if not (sample.subnormal and target.flushes_subnormals)]
    parts.insert(2, samples.uneven((20, 16), cast.dtype))
    x, sizes = np.concatenate(parts), np.int32([20] * len(parts))
    grouped.expect_ragged_cast(evidence, target, "tiny to infinite", cast.options, x, sizes)


SPLITS = {
    "one-group": (140, [140]),
    "all-on-one": (256, [0, 0, 256]),
    "no-rows": (0, [0, 0, 0]),
    "all-dropped": (40, [0, 0, 0]),
    "negative": (140, [-5, 130, -(2**40)]),
    "too-large": (140, [100, 2**40, 7]),
    "a-warpful": (40, [1] * 31 + [5]),
    "many": (60, [1, 0, 2] * 20),
}


@pytest.mark.parametrize("spec", [case("current", CURRENT), case("block", BLOCK, quick=False)])
@pytest.mark.parametrize("name", [case(name, name, quick=False) for name in SPLITS])
@targets
def test_any_splits(target, spec, name, evidence):
    rows, sizes = SPLITS[name]
    sizes = np.int64(sizes) if target.name != "jax" else np.clip(sizes, -(2**31), 2**31 - 1).astype(np.int32)
    x = samples.uneven((rows, 16), "bfloat16")
    options = Quantize(spec, dbias="float32" * (spec is CURRENT))  # with no sums, few groups need no table of steps
    grouped.expect_ragged_cast(evidence, target, name, options, x, sizes)


@pytest.mark.full
@pytest.mark.gpu
def test_groups_wait_for_their_amax(frontend, evidence):
    """More tiles than run at once, in groups smaller and larger than L2. Each has its amax in a row of its own."""
    frontend.require_gpu()
    sizes = np.int32([1024, 9000, 0, 77, *[640] * 12, 2500])
    x = samples.uneven((sizes.sum(), 1024), "bfloat16")
    for place in grouped.places(sizes, len(x)):
        x[place.rows][place.size - 1 - place.group :][:1, -1] = 200.0 + 8 * place.group
    first = grouped.expect_ragged_cast(evidence, frontend, "first", Quantize(CURRENT), x, sizes)
    for repeat in range(5):
        again = frontend.run(GROUPED_QUANTIZE, Quantize(CURRENT), x=x, splits=sizes)
        expect_identical(evidence, f"repeat {repeat}", *({"data": y["row_data"][: len(x)]} for y in (again, first)))


@pytest.mark.parametrize("cast", [case(cast.label, cast, quick=False) for cast in CASTS])
@targets
def test_stacked(target, cast, evidence):
    shape = (3, 700, width_of(cast) + 256) if target.arch else (2, 130, width_of(cast) % 32)
    x = np.stack([samples.uneven(shape[1:], cast.dtype, seed, 3.0**seed) for seed in range(shape[0])])
    got = grouped.expect_stacked_cast(evidence, target, cast.options, x, apart=False)
    if target.name != "jax" and cast in DEFAULT_CASTS and not cast.dbias:  # XLA has no table of addresses
        grouped.expect_stacked_cast(evidence, target, cast.options, x, apart=True)
    for side in cast.options.sides[-1:]:
        options, copy = GroupedDequantize(cast.spec, side=side), copy_of(got, side)
        values = target.run(GROUPED_DEQUANTIZE, options, **copy)["values"]
        last = {name: array[-1] if array.ndim > 1 else array[-1:] for name, array in copy.items()}
        expect_identical(evidence, side, {"values": values[-1]}, host.run_reference(DEQUANTIZE, options.single, **last))


@pytest.mark.full
@pytest.mark.parametrize("spec", [CURRENT, nvfp4(hadamard=True), nvfp4(row_scaled=True)], ids=lambda spec: spec.label)
@targets
def test_amax_and_given_amax(target, spec, evidence):
    """An amax reduced over ranks is not the group's own."""
    given, options = {"x": samples.uneven((ROWS, 48), "bfloat16"), "splits": SIZES}, Quantize(spec)
    amaxes = target.run(GROUPED_AMAX, options, **given)
    expect_identical(evidence, "amax", amaxes, host.run_reference(GROUPED_AMAX, options, **given))
    if not spec.row_scaled:
        larger = {name: amax * np.float32(1.7) for name, amax in amaxes.items()}
        got = target.run(GROUPED_QUANTIZE, options, **given, **larger)
        grouped.expect_groups(evidence, "cast", options, got, given["x"], SIZES, larger)


STORAGES = [DELAYED, BLOCK, replace(BLOCK, square=True), SWIZZLED_MX, nvfp4(), nvfp4(row_scaled=True, swizzled=True)]


@pytest.mark.full
@pytest.mark.parametrize("side", ["row", "col"])
@pytest.mark.parametrize("spec", STORAGES, ids=lambda spec: spec.label)
@targets
def test_dequantize(target, spec, side, evidence):
    """131 rows and the 144 or 160 that they are padded to have different capacities."""
    options, x = GroupedDequantize(spec, "bfloat16", side), samples.uneven((131, 40), "bfloat16")
    grouped.expect_ragged_values(evidence, target, options, x, np.int32([0, 100, 1, 0, 20, *[0] * 4]))


@pytest.mark.full
@targets
def test_weighted_sums(target, evidence):
    x, probs = samples.uneven((ROWS, 263), "bfloat16"), normal((ROWS,), "bfloat16", 3)
    got = target.run(GROUPED_SUM, GroupedSum("float32"), x=x, splits=SIZES, probs=probs)["dbias"]
    terms = x.astype(np.float32) * probs.astype(np.float32)[:, None]
    for place in grouped.places(SIZES, ROWS):
        expect_column_sums(evidence, f"group {place.group}", got[place.group], terms[place.rows])


SWIGLU, CLAMPED = Activation("swiglu"), Activation("clamped_swiglu", limit=1.3, alpha=1.5, glu_linear_offset=0.5)
#: The activation, its width, the interleaving, and the recipe of the fused cast.
SCALED = {
    "swiglu-current": (SWIGLU, 128, 0, CURRENT),
    "swiglu-block": (SWIGLU, 128, 0, BLOCK),
    "swiglu-interleaved-mx": (SWIGLU, 96, 32, SWIZZLED_MX),
    "swiglu-scattered-mx": (SWIGLU, 128, 1, SWIZZLED_MX),
    "swiglu-nvfp4": (SWIGLU, 128, 0, nvfp4(hadamard=True)),
    "clamped-odd-delayed": (CLAMPED, 75, 0, DELAYED),
    "clamped-interleaved-current": (CLAMPED, 21, 3, CURRENT),
    "srelu-delayed": (Activation("srelu"), 144, 0, DELAYED),
}


def expect_scaled(evidence, got, kind, run, inputs, rows):
    want = grouped.scaled_model(kind, inputs, rows)
    expect_near(evidence, "values", got["out"], grouped.interleaved(want["out"], run * ("grad" in inputs)))
    if "grad" in inputs:
        errors = np.abs(got["dprobs"] - want["dprobs"]) / np.maximum(want["size"], 1e-100)
        evidence.error("dprobs", errors.max(initial=0.0), budget("float32") + budgets.summation(got["out"].shape[1]))


@pytest.mark.full
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("name", SCALED)
@targets
def test_scaled_activation(target, name, backward, evidence):
    """The fused cast equals the cast of the plain result, and rows of no group are zeros whatever they held."""
    kind, cols, run, spec = SCALED[name]
    inputs, state = grouped.scaled_inputs(kind, backward, ROWS, cols, "bfloat16"), grouped.grouped_state(spec, 6)
    inputs["probs"] = np.abs(inputs["probs"])  # or the padding would be -0
    given = {key: x.copy() for key, x in inputs.items()} | {"x": grouped.interleaved(inputs["x"], run).copy()}
    for x in given.values():
        x[SIZES.sum() :] = np.nan
    options = ScaledActivate(kind, Output(Quantize(spec), dbias="float32" * (backward and spec is not BLOCK)), run)
    got = target.run(SCALED_ACTIVATION, options, **given, splits=SIZES, **state)
    expect_scaled(evidence, got, kind, run, inputs, SIZES.sum())
    grouped.expect_groups(evidence, "cast", Quantize(spec), got, got["out"], SIZES, state)


@pytest.mark.full
@pytest.mark.parametrize("rows", [0, 150])
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@targets
def test_scaled_activation_without_groups(target, rows, backward, evidence):
    inputs = grouped.scaled_inputs(SWIGLU, backward, rows, 300, "float32")
    expect_scaled(evidence, target.run(SCALED_ACTIVATION, ScaledActivate(SWIGLU), **inputs), SWIGLU, 0, inputs, rows)


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.parametrize("frontend", ["pytorch"], indirect=True)
@pytest.mark.usefixtures("large_gpu")
def test_beyond_32_bit_offsets(frontend, evidence):
    for spec in (CURRENT, BLOCK, SWIZZLED_FP4):
        grouped.expect_huge_groups(evidence, frontend, spec, 2**31)
    grouped.expect_huge_activation(evidence, frontend, 2**31)
