"""The plans of the grouped ops."""

import math
from collections.abc import Mapping

from tek_kernels.dequantize.plan import decoding
from tek_kernels.formats import FLOAT_MAX
from tek_kernels.grouped_quantize.launches import Groups, Planner, schedule
from tek_kernels.grouped_quantize.layout import MAX_GROUPS, STRIPE, capacity, rows_held
from tek_kernels.grouped_quantize.options import GroupedDequantize, GroupedSum, ScaledActivate
from tek_kernels.grouped_quantize.tiles import tile_for
from tek_kernels.layout import scale_array
from tek_kernels.plan import MAX_DIM, Array, Launch, Plan, cdiv, check_inputs
from tek_kernels.quantize.options import Quantize
from tek_kernels.quantize.plan import matrix
from tek_kernels.spec import QuantSpec

_MAX_ROWS = MAX_DIM // 2


def _check_size(op: str, groups: int, rows: int) -> None:
    if not 1 <= groups <= MAX_GROUPS:
        raise ValueError(f"{op}: there are {groups} groups; accepted: 1 to {MAX_GROUPS}")
    if rows > _MAX_ROWS:
        raise ValueError(f"{op}: there are {rows} rows; accepted: up to {_MAX_ROWS}")


def _splits(op: str, inputs: Mapping[str, Array], rows: int, spec: QuantSpec | None = None) -> int:
    splits = inputs.get("splits")
    if splits is None or len(splits.shape) != 1 or splits.dtype not in ("int32", "int64"):
        found = f"{splits.dtype}{list(splits.shape)}" if splits else "missing"
        raise ValueError(f"{op}: splits is {found}; accepted: an int32 or int64 vector")
    if spec and not spec.transposed:
        raise ValueError(f"{op}: spec.transposed is False; accepted with splits: True")
    _check_size(op, splits.shape[0], rows)
    return splits.shape[0]


def _matrices(op: str, inputs: Mapping[str, Array], spec: QuantSpec | None) -> tuple[Groups, dict[str, Array]]:
    """The groups, in whichever of the three forms they come, and the inputs that hold them."""
    if "x.0" in inputs:
        count, x = sum(name.startswith("x.") for name in inputs), matrix({"x": inputs["x.0"]}, op)
        expected = {f"x.{index}": x for index in range(count)}
    elif len(inputs["x"].shape) == 3:
        (count, *shape), expected = inputs["x"].shape, {"x": inputs["x"]}
        x = matrix({"x": Array(tuple(shape), inputs["x"].dtype)}, op)
    else:
        x = matrix(inputs, op)
        count = _splits(op, inputs, x.shape[0], spec)
        return Groups(count, x.shape[0], x.shape[1], x.dtype, True), {"x": x, "splits": inputs["splits"]}
    _check_size(op, count, count * x.shape[0])
    return Groups(count, x.shape[0], x.shape[1], x.dtype, False), expected


def own_state(spec: QuantSpec, groups: int, stride: int = 1) -> dict[str, Array]:
    """What every grouped cast under a spec takes besides its matrices."""
    if spec.scaling == "delayed":
        return dict.fromkeys(("scale", "amax"), Array(((groups - 1) * stride + 1,), "float32"))
    return {"seed": Array((2,), "int32")} if spec.stochastic else {}


def _state(options: Quantize, groups: Groups, inputs: Mapping[str, Array]) -> dict[str, Array]:
    length = math.prod(inputs["scale"].shape) if "scale" in inputs else 0
    expected = own_state(options.spec, groups.count, max((length - 1) // max(groups.count - 1, 1), 1))
    return expected | groups.amaxes(options) if options.spec.measured and "amax" in inputs else expected


def _probs(op: str, inputs: Mapping[str, Array], rows: int) -> dict[str, Array]:
    if "probs" not in inputs:
        return {}
    if inputs["probs"].dtype not in FLOAT_MAX:
        raise TypeError(f"{op}: probs has type {inputs['probs'].dtype}; accepted: {', '.join(FLOAT_MAX)}")
    return {"probs": Array((rows,), inputs["probs"].dtype)}


def plan_amax(options: Quantize, inputs: Mapping[str, Array], arch: int) -> Plan:
    groups, expected = _matrices("grouped_amax", inputs, options.spec)
    check_inputs("grouped_amax", inputs, expected)
    planner = Planner(groups, inputs, arch, options)
    planner.outputs = planner.measure()
    return planner.plan()


def plan_quantize(options: Quantize, inputs: Mapping[str, Array], arch: int) -> Plan:
    groups, expected = _matrices("grouped_quantize", inputs, options.spec)
    check_inputs("grouped_quantize", inputs, expected | _state(options, groups, inputs))
    planner = Planner(groups, inputs, arch, options)
    planner.store(dbias=options.dbias)
    return planner.plan()


def plan_sum(options: GroupedSum, inputs: Mapping[str, Array], arch: int) -> Plan:
    rows = matrix(inputs, "grouped_sum").shape[0]
    groups, expected = _matrices("grouped_sum", inputs, None)
    check_inputs("grouped_sum", inputs, expected | _probs("grouped_sum", inputs, rows))
    planner = Planner(groups, inputs, arch, None)
    planner.store(dbias=options.dtype)
    return planner.plan()


def plan_activation(options: ScaledActivate, inputs: Mapping[str, Array], arch: int) -> Plan:
    op, kind, output = "scaled_activation", options.activation, options.output
    x, step = matrix(inputs, op), (1 + kind.gated) * (options.interleave or 1)
    if x.shape[1] % step:
        raise ValueError(f"{op}: x has shape {x.shape}; accepted for {kind.name}: a width that is a multiple of {step}")
    rows, cols, ragged = x.shape[0], x.shape[1] // (1 + kind.gated), bool("splits" in inputs or output.quantize)
    count = _splits(op, inputs, rows, output.quantize.spec if output.quantize else None) if ragged else 1
    _check_size(op, count, rows)
    groups = Groups(count, rows, cols, x.dtype, ragged, kind, options.interleave, "grad" in inputs)
    expected = {"x": x, **_probs(op, inputs, rows), **({"splits": inputs["splits"]} if ragged else {})}
    expected |= {"grad": Array((rows, cols), x.dtype)} if groups.backward else {}
    check_inputs(op, inputs, expected | (_state(output.quantize, groups, inputs) if output.quantize else {}))
    planner = Planner(groups, inputs, arch, output.quantize)
    planner.store(output.plain, output.dbias, output.rounded)
    return planner.plan()


def _copy_arrays(options: GroupedDequantize, count: int, rows: int, cols: int, ragged: bool) -> dict[str, Array]:
    """The scales of a copy that holds [rows, cols] with blocks along its rows."""
    spec, spread = options.spec, ragged and options.side == "row"
    rows, lead = capacity(rows, count) if spread else rows, () if ragged else (count,)
    scale = scale_array(spec, rows, cols)
    shape = scale.shape[::-1] if options.single.flipped and not spec.swizzled else scale.shape
    arrays = {"scale": Array((*lead, *shape) if spec.block else (count,), scale.dtype)}
    if spec.scaling == "nvfp4":
        arrays["amax"] = Array(((rows,) if spread else (count, rows)) if spec.row_scaled else (count,), "float32")
    return arrays


def plan_dequantize(options: GroupedDequantize, inputs: Mapping[str, Array], arch: int) -> Plan:
    op, spec, stored, ragged = "grouped_dequantize", options.spec, inputs["data"].shape, "splits" in inputs
    if len(stored) != 3 - ragged or max(stored) > _MAX_ROWS:
        raise ValueError(f"{op}: data has shape {stored}; accepted: 2 dimensions with splits, or 3, up to {_MAX_ROWS}")
    shape = *stored[:-1], stored[-1] * (2 if spec.fmt == "e2m1" else 1)
    flipped, columns = options.single.flipped, ragged and options.side == "col"
    rows, cols = shape[:-3:-1] if flipped else shape[-2:]
    count = _splits(op, inputs, rows, spec) if ragged else stored[0]
    _check_size(op, count, rows)
    held = cols if columns else rows_held(spec, count, rows, cols, inputs["scale"].shape) if ragged else rows
    arrays = {"data": Array(stored, "uint8"), **_copy_arrays(options, count, rows if columns else held, cols, ragged)}
    check_inputs(op, inputs, arrays | ({"splits": inputs["splits"]} if ragged else {}))

    groups, tile = Groups(count, held, cols, options.dtype, ragged), tile_for("dequantize", arch, "")
    stripes = cdiv(cols, STRIPE) if columns else capacity(rows, count + 1) // STRIPE if ragged else groups.steps
    across = cdiv(rows or 1, tile.rows) if columns else cdiv(cols or 1, tile.cols)
    steps = {f"{name}_step": math.prod(array.shape[1:]) for name, array in {"amax": arrays["data"], **arrays}.items()}
    steps |= {"scale_step": 0} if ragged and spec.block else {}
    steps |= {"amax_step": 0} if ragged and spec.row_scaled and not columns else {}
    sizes = {"groups": count, "rows": rows, "cols": cols, "across": across, "stripes": groups.stripes}
    constants = {"SPEC": decoding(spec), "COLUMNS": columns, "FLIPPED": flipped, "OUTER": options.outer, "ARCH": arch}
    launch = Launch(
        f"{__package__}.others:grouped_dequantize_kernel",
        grid=stripes * across * (1 if columns else STRIPE // tile.rows),
        warps=tile.warps,
        reads=(*["steps"] * ragged, *arrays),
        updates=(),
        writes=("values",),
        sizes={**sizes, "stride": stored[-1], "scale_stride": arrays["scale"].shape[-1] if spec.block else 1},
        constants=constants | tile.constants,
        multiples=("stride", "data_step", "rows" if flipped else "cols") if stored[-1] % 16 == 0 else (),
        unaligned=("scale", "amax"),
        strides=steps,
    )
    outputs = {"values": Array(shape, options.dtype)}
    if not ragged:
        return Plan(inputs, outputs, (launch,))
    first = schedule(groups, stripes, arch, extent=cols if columns else rows)
    return Plan(inputs, outputs, (first, launch), {"steps": Array((stripes, 4), "int32")})
