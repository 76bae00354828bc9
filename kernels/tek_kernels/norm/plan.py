"""The plans of a norm and its gradient."""

from collections.abc import Mapping
from dataclasses import replace

from tek_kernels.formats import FLOAT_MAX
from tek_kernels.norm.options import MAX_WIDTH, Norm, Normalize, NormGradient
from tek_kernels.plan import Array, Launch, Plan, cdiv, check_inputs, round_up
from tek_kernels.quantize.options import Output
from tek_kernels.quantize.plan import aligned_cols, matrix
from tek_kernels.quantize.producer import Producer, output_state, plan_output
from tek_kernels.tiles import RowTile, row_tile_for

_KERNELS = "tek_kernels.norm."
_SUMMED_COLS = 32


def _operands(op: str, norm: Norm, inputs: Mapping[str, Array]) -> tuple[Array, Array, Array]:
    """x, gamma and the statistics."""
    x = matrix(inputs, op)
    rows, cols = x.shape
    if not 1 <= cols <= MAX_WIDTH:
        raise ValueError(f"{op}: x has shape {x.shape}; accepted: rows of 1 to {MAX_WIDTH} elements")
    dtype = inputs.get("gamma", x).dtype
    return x, Array((cols,), dtype if dtype in FLOAT_MAX else x.dtype), Array((1 if norm.rms else 2, rows), "float32")


def _constants(norm: Norm, tile: RowTile, cols: int, arch: int) -> dict[str, object]:
    shape = {"TILE_ROWS": tile.rows, "TILE_COLS": tile.cols, "CHUNKS": cdiv(cols, tile.cols)}
    return {"NORM": norm, **shape, "ARCH": arch}


def plan_norm(options: Normalize, inputs: Mapping[str, Array], arch: int) -> Plan:
    norm, output = options.norm, options.output
    x, gamma, stats = _operands("norm", norm, inputs)
    reads = {"x": x, "gamma": gamma} if norm.rms else {"x": x, "gamma": gamma, "beta": gamma}
    check_inputs("norm", inputs, reads | output_state(output, x, inputs))
    (rows, cols), alone = x.shape, output == Output()
    sizes = {"rows": rows, "cols": cols}
    plan, measured = Plan(inputs, {"out": x}, ()), False
    if not alone:
        # The pass that finds the statistics finds a tensor-wide amax for nothing.
        spec = output.quantize.spec if output.quantize else None
        measured = spec is not None and spec.measured and not spec.two_amaxes and "amax" not in inputs
        kernel = _KERNELS + "kernel:norm_tiles_kernel"
        producer = Producer(kernel, "norm", x, (*reads, "stats"), sizes, {"NORM": norm}, aligned_cols(x))
        plan = plan_output(producer, output, inputs, arch, measured=measured)
    tile = row_tile_for("norm", cols)
    whole_rows = Launch(
        _KERNELS + "kernel:norm_rows_kernel",
        grid=cdiv(rows or 1, tile.rows),
        warps=tile.warps,
        reads=tuple(reads),
        updates=("amax",) * measured,
        writes=("stats", "out") if alone else ("stats",),
        sizes=sizes,
        constants=_constants(norm, tile, cols, arch),
        multiples=aligned_cols(x),
    )
    return replace(plan, outputs={**plan.outputs, "stats": stats}, launches=(whole_rows, *plan.launches))


def plan_gradient(options: NormGradient, inputs: Mapping[str, Array], arch: int) -> Plan:
    norm = options.norm
    x, gamma, stats = _operands("norm gradient", norm, inputs)
    reads = {"x": x, "grad": x, "gamma": gamma, "stats": stats} | ({"residual": x} if "residual" in inputs else {})
    check_inputs("norm gradient", inputs, reads)
    rows, cols = x.shape
    tile = row_tile_for("norm gradient", cols)
    chunks, stride = cdiv(cols, tile.cols), round_up(cols, 16)
    groups = min(cdiv(rows or 1, tile.rows), cdiv(tile.programs, chunks))
    sums = dict.fromkeys(("dgamma", "dbeta")[: options.parameters * (2 - norm.rms)], gamma)
    parts = {f"{name}_parts": Array((groups, stride), "float32") for name in sums}
    gradient = Launch(
        _KERNELS + "gradient_kernel:norm_gradient_kernel",
        grid=groups * chunks,
        warps=tile.warps,
        reads=tuple(reads),
        updates=(),
        writes=("dx", *parts),
        sizes={"rows": rows, "cols": cols, "stride": stride},
        constants=_constants(norm, tile, cols, arch),
        multiples=("stride", *aligned_cols(x)),
    )
    add_up = Launch(
        _KERNELS + "gradient_kernel:norm_parameters_kernel",
        grid=cdiv(cols, _SUMMED_COLS),
        warps=8,
        reads=tuple(parts),
        updates=(),
        writes=tuple(sums),
        sizes={"rows": groups, "stride": stride, "cols": cols},
        constants={"TILE_ROWS": 256, "TILE_COLS": _SUMMED_COLS, "ARCH": arch},
        multiples=("stride",),
    )
    return Plan(inputs, {"dx": x, **sums}, (gradient, add_up) if sums else (gradient,), parts)
