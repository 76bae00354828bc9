"""The plan of the grouped GEMM: Hopper's kernel where that can run, and otherwise the plain one."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tek_kernels.formats import FLOAT_MAX, ITEMSIZE
from tek_kernels.grouped_gemm.arguments import Matrix, Method, Reading, Sizes
from tek_kernels.grouped_gemm.options import Form, GroupedGemm, operand_arrays
from tek_kernels.grouped_gemm.widening import widened
from tek_kernels.grouped_quantize.layout import STRIPE, capacity
from tek_kernels.hardware import has_gluon
from tek_kernels.plan import MAX_DIM, Array, Launch, Plan, cdiv, check_inputs


def _members(options: GroupedGemm, name: str) -> tuple[str, ...]:
    return tuple(f"{name}.{group}" for group in range(options.groups))


def _typed(inputs: Mapping[str, Array], name: str, shape: tuple[int, ...], types: tuple[str, ...]) -> dict[str, Array]:
    if name in inputs and inputs[name].dtype not in types:
        raise TypeError(f"grouped gemm: {name} is {inputs[name].dtype}; accepted: {', '.join(types)}")
    return {name: Array(shape, inputs[name].dtype if name in inputs else types[0])}


def _check(options: GroupedGemm, inputs: Mapping[str, Array]) -> None:
    expected = operand_arrays(options) | _typed(inputs, "splits", (options.groups,), ("int32", "int64"))
    if options.accumulate or "out" in inputs or "out.0" in inputs:
        expected["out"] = Array(options.shape, options.dtype)
    if "bias" in inputs and options.form != "wgrad":
        expected |= _typed(inputs, "bias", (options.groups, options.shape[1]), tuple(FLOAT_MAX))
        expected |= _typed(inputs, "bias_scale", (options.m,), tuple(FLOAT_MAX)) if "bias_scale" in inputs else {}
    listed = "out" if options.form == "wgrad" else "b_data" if isinstance(options.b, str) else ""
    if f"{listed}.0" in inputs:
        shape, dtype = expected.pop(listed)
        expected |= dict.fromkeys(_members(options, listed), Array(shape[1:], dtype))
    check_inputs("grouped gemm", inputs, expected)


def _reading(form: Form, side: str) -> Reading:
    if isinstance(form, str):
        return Reading("float", side == "col")
    scaling, square = form.scaling if form.block else "tensor", form.square and form.scaling == "block"
    return Reading(scaling, False, form.fmt, form.block, square, form.swizzled, form.row_scaled, form.scale_max)


def _strides(name: str, arrays: Mapping[str, Array], stacked: bool, ragged_rows: bool) -> dict[str, int]:
    """The numbers of a `Matrix`."""
    data, scale, amax = (arrays.get(f"{name}_{part}", Array((0,), "")).shape for part in ("data", "scale", "amax"))
    return {
        f"{name}_stride": data[-1],
        f"{name}_step": math.prod(data[1:]) * stacked,
        f"{name}_scale_stride": scale[-1],
        f"{name}_scale_step": math.prod(scale[1:]) * stacked,
        f"{name}_amax_step": 0 if ragged_rows else math.prod(amax[1:]),
    }


def _bundle(name: str, data: str, inputs: Mapping[str, Array]) -> Matrix:
    return Matrix(f"{data}.0" if f"{data}.0" in inputs else data, *(f"{name}_{part}" for part in Matrix._fields[1:]))


def _plain(options: GroupedGemm, inputs: Mapping[str, Array], tables: Mapping[str, object], arch: int) -> Launch:
    arrays = operand_arrays(options) | {"out_data": Array(options.shape, options.dtype)}
    wgrad, (rows, cols) = options.form == "wgrad", options.shape[-2:]
    strides, readings = _strides("out", arrays, wgrad, False), {}
    for name, (form, side, shape) in options.operands.items():
        reading = readings[name.upper()] = _reading(form, side)
        by_slot = reading.row_scaled and side == "row" and len(shape) == 2
        strides |= _strides(name, arrays, len(shape) == 3, by_slot)
    depth = options.m if wgrad else strides["a_stride"] * (2 if reading.scaling == "nvfp4" else 1)
    sizes = dict(zip(Sizes._fields, (options.groups, options.m, rows, cols, depth), strict=True))

    # Token counts compile nothing. Nor do the scales' strides, which only Hopper's kernel needs to be multiples.
    widths = {name: x for name, x in strides.items() if name.count("_") == 1} | {"cols": cols}
    widths |= {"rows": rows} if wgrad else {"depth": depth}
    multiples = [name for name, x in widths.items() if x % 16 == 0]
    bundles = {name: _bundle(name, "out" if name == "out" else f"{name}_data", inputs) for name in ("a", "b", "out")}
    result = bundles["out"].data
    pointers = (*bundles["a"][:4], *bundles["b"][:4], "splits", "bias", "bias_scale", "out_table")
    stripes = options.groups * cdiv(rows, STRIPE) if wgrad else capacity(rows, options.groups + 1) // STRIPE
    step = 128 // ITEMSIZE[options.a] if isinstance(options.a, str) else 128 if options.a.block in (0, 128) else 64
    fast = options.fast and (reading.scaling == "tensor" or options.a == "float32")
    return Launch(
        "tek_kernels.grouped_gemm.kernel:grouped_gemm_kernel",
        grid=stripes * cdiv(cols, 128),
        warps=8,
        reads=tuple(name for name in pointers if name in inputs or name in tables),
        updates=(result,) * (result in inputs),
        writes=(result,) * (result not in inputs),
        sizes=sizes,
        constants=readings
        | {"WGRAD": wgrad, "FAST": fast, "ACCUMULATE": options.accumulate, "STEP": step, "ARCH": arch},
        multiples=tuple(multiples),
        unaligned=("a_scale", "b_scale", "a_amax", "b_amax", "splits", "bias_scale"),
        strides=strides,
        bundles=bundles | {"sizes": Sizes(*Sizes._fields)},
        fused=True,
    )


def _suits_hopper(options: GroupedGemm) -> bool:
    """TMA moves rows whose length is a multiple of 16 bytes."""
    a, b, (n, k) = options.a, options.b, (options.n, options.k)
    if not (options.m and n and k) or options.shape[-1] * ITEMSIZE[options.dtype] % 16:
        return False
    if isinstance(a, str) or isinstance(b, str):
        return a != "float32" and n % 8 == k % 8 == 0
    square_tokens = a.scaling == "block" and (a.square or (b.square and options.form == "wgrad"))
    return not (square_tokens or a.row_scaled or b.row_scaled)


def _on_hopper(options: GroupedGemm, plain: Launch) -> Launch:
    a, b, wgrad = (plain.constants[name] for name in ("A", "B", "WGRAD"))
    method = Method(wgrad, a.step == 128 and not plain.constants["FAST"], options.accumulate)
    runs = [name for name, x in (("a", a), ("b", b)) if x.scaling == "block" and not x.square]
    if "b" in runs:  # 256 more scales for each stage
        method = replace(method, stages=3)
    return replace(
        plain,
        kernel="tek_kernels.grouped_gemm.hopper:hopper_grouped_gemm_kernel",
        grid=min(plain.grid, options.programs),
        warps=4,
        updates=plain.updates + ("taken",) * wgrad,
        constants={"A": a, "B": b, "HOW": method},
        multiples=tuple(f"{name}_scale_{part}" for name in runs for part in ("stride", "step")),
        unaligned=tuple(name for name in (*plain.unaligned, "taken") if name.removesuffix("_scale") not in runs),
        registers=168,
    )


def plan_grouped_gemm(options: GroupedGemm, inputs: Mapping[str, Array], arch: int) -> Plan:
    _check(options, inputs)
    lists = {"b_table": "b_data", "out_table": "out"}
    tables = {table: _members(options, name) for table, name in lists.items() if f"{name}.0" in inputs}
    updated = tables.get("out_table", ("out",) * ("out" in inputs))
    outputs = {} if updated else {"out": Array(options.shape, options.dtype)}
    launch = _plain(options, inputs, tables, arch)
    if launch.grid > MAX_DIM // 2:
        raise ValueError(f"grouped gemm: the result has shape {options.shape}; accepted: up to 2^30 tiles of 128x128")
    plan = Plan(inputs, outputs, (launch,) if all(options.shape) else (), updated=updated, tables=tables)
    if not (arch == 90 and has_gluon() and _suits_hopper(options)):
        return plan
    scratch = {"taken": Array((1,), "int32")} if options.form == "wgrad" else {}
    plan = replace(plan, launches=(_on_hopper(options, launch),), scratch=scratch, zeroed=tuple(scratch))
    return widened(options, plan, arch) if launch.constants["A"].scaling in ("mx", "nvfp4") else plan
