"""Plans for the amax pass and the cast."""

from collections.abc import Mapping

from tek_kernels.formats import FLOAT_MAX
from tek_kernels.layout import copy_arrays, padded
from tek_kernels.plan import MAX_DIM, Array, Launch, Plan, cdiv, check_inputs, round_up
from tek_kernels.quantize.options import Quantize
from tek_kernels.quantize.reference import overflow_cap
from tek_kernels.spec import QuantSpec
from tek_kernels.tiles import amax_kind, cast_kind, tile_for

_KERNELS = "tek_kernels.quantize.kernel:"
_SCALAR = Array((1,), "float32")
_PAIR = Array((2,), "int32")
_SUMMED_COLS = 32
_READS = ("x", "scale", "seed", "origin", "amax_t", "amax")


def matrix(inputs: Mapping[str, Array], op: str = "quantize") -> Array:
    x = inputs["x"]
    if x.dtype not in FLOAT_MAX:
        raise TypeError(f"{op}: x has type {x.dtype}; accepted: {', '.join(FLOAT_MAX)}")
    if len(x.shape) != 2 or max(x.shape) > MAX_DIM:
        raise ValueError(f"{op}: x has shape {x.shape}; accepted: a matrix with sides of at most {MAX_DIM}")
    return x


def amax_arrays(options: Quantize, x: Array) -> dict[str, Array]:
    spec = options.spec
    lengths = [padded(spec, size) if spec.row_scaled else 1 for size in x.shape]
    names = ("amax", "amax_t") if spec.two_amaxes and options.col else ("amax",)
    return {name: Array((length,), "float32") for name, length in zip(names, lengths, strict=False)}


def aligned_cols(x: Array) -> tuple[str, ...]:
    """Row counts are token counts, so only the width may specialize a kernel."""
    return ("cols",) if x.shape[1] % 16 == 0 else ()


def plan_amax(options: Quantize, inputs: Mapping[str, Array], arch: int) -> Plan:
    x = matrix(inputs)
    check_inputs("amax", inputs, {"x": x})
    rows, cols = x.shape
    outputs = amax_arrays(options, x)
    tile = tile_for(amax_kind(options.spec, options.col), arch)
    across = cdiv(cols or 1, tile.cols)
    launch = Launch(
        _KERNELS + "amax_kernel",
        grid=cdiv(rows or 1, tile.rows) * across,
        warps=tile.warps,
        reads=("x",),
        updates=tuple(outputs),
        writes=(),
        sizes={"rows": rows, "cols": cols, "across": across},
        constants={
            "ROW_SCALED": options.spec.row_scaled,
            "SIGNS": options.spec.signs,
            "RUN": tile.run,
            "ARCH": arch,
            **tile.constants,
        },
        multiples=aligned_cols(x),
    )
    return Plan(inputs, outputs, (launch,), zeroed=tuple(outputs))


def own_state(spec: QuantSpec) -> dict[str, Array]:
    """What every cast under a spec takes besides its matrix."""
    if spec.scaling == "delayed":
        return {"scale": _SCALAR, "amax": _SCALAR}
    return {"seed": _PAIR} if spec.stochastic else {}


def state_arrays(options: Quantize, x: Array, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """What a cast of x takes besides x, with those of its optional inputs that it was given."""
    expected = own_state(options.spec)
    if options.spec.measured and "amax" in inputs:
        expected |= amax_arrays(options, x)
    if options.spec.stochastic and "origin" in inputs:
        expected["origin"] = _PAIR
    return expected


def column_sum(parts: Array, cols: int, arch: int) -> Launch:
    """A second launch adds up the tiles' sums in a fixed order, which atomics would not."""
    return Launch(
        _KERNELS + "column_sum_kernel",
        grid=cdiv(cols or 1, _SUMMED_COLS),
        warps=4,
        reads=("dbias_parts",),
        updates=(),
        writes=("dbias",),
        sizes={"rows": parts.shape[0], "stride": parts.shape[1], "cols": cols},
        constants={"TILE_ROWS": 64, "TILE_COLS": _SUMMED_COLS, "ARCH": arch},
        multiples=("stride",),
    )


def covered(spec: QuantSpec, size: int) -> int:
    """The length that a cast's grid covers. Byte-sized scales are padded to 128 rows, and GEMMs read that padding."""
    return round_up(padded(spec, size), 128 if spec.scaling in ("mx", "nvfp4") else 1)


def plan_quantize(options: Quantize, inputs: Mapping[str, Array], arch: int) -> Plan:
    spec, x = options.spec, matrix(inputs)
    check_inputs("quantize", inputs, {"x": x, **state_arrays(options, x, inputs)})
    rows, cols = x.shape
    tile = tile_for(cast_kind(spec), arch)
    stored = padded(spec, rows), padded(spec, cols)
    tiles_down, tiles_across = cdiv(covered(spec, rows), tile.rows), cdiv(covered(spec, cols), tile.cols)

    outputs = {f"{side}_{k}": a for side in options.sides for k, a in copy_arrays(spec, rows, cols, side).items()}
    writes = tuple(outputs)
    scratch: dict[str, Array] = {}
    before: tuple[Launch, ...] = ()
    after: tuple[Launch, ...] = ()
    if spec.measured and "amax" not in inputs:
        measure = plan_amax(options, {"x": x}, arch)
        scratch, before = dict(measure.outputs), measure.launches
    zeroed = tuple(scratch)
    updated = ("amax",) if spec.scaling == "delayed" else ()
    reads = tuple(name for name in _READS if (name in inputs or name in scratch) and name not in updated)
    if options.dbias:
        scratch["dbias_parts"] = Array((tiles_down, stored[1]), "float32")
        outputs["dbias"] = Array((cols,), options.dbias)
        writes += ("dbias_parts",)
        after = (column_sum(scratch["dbias_parts"], cols, arch),)

    cast = Launch(
        _KERNELS + "quantize_kernel",
        grid=tiles_down * tiles_across,
        warps=tile.warps,
        reads=reads,
        updates=updated,
        writes=writes,
        sizes={"rows": rows, "cols": cols, "stored_rows": stored[0], "stored_cols": stored[1], "across": tiles_across},
        constants={
            "SPEC": spec,
            "CAP": overflow_cap(spec, x.dtype),
            "RUN": tile.run,
            "AHEAD": tile.ahead,
            "ARCH": arch,
            **tile.constants,
        },
        multiples=("stored_rows", "stored_cols", *aligned_cols(x)),
        unaligned=("scale", "amax", "amax_t", "seed", "origin"),
    )
    return Plan(inputs, outputs, (*before, cast, *after), scratch, zeroed, updated)
