"""The plan of the gated GEMM. Only Hopper has the fused kernel: elsewhere a plain GEMM precedes the activation."""

from collections.abc import Mapping
from dataclasses import replace

from tek_kernels.activation.plan import plan_activation
from tek_kernels.gated_gemm.options import GatedGemm
from tek_kernels.hardware import has_gluon
from tek_kernels.layout import copy_arrays
from tek_kernels.plan import MAX_DIM, Array, Launch, Plan, cdiv, check_inputs, round_up

#: A tile of the product is two squares of this size: one from each half or, backward, one above the other.
TILE = 128
#: Tiles go down this many rows before they go across, so that programs which run together share operands in L2.
BAND = 2048
#: So that offsets within a few rows fit in 32 bits.
MAX_SIDE = 2**24
_OPERANDS = ("a_data", "b_data", "a_scale", "b_scale")
#: The least tiles for each multiprocessor, and the least depth, at which enough of the activation runs beside a product
#: to beat the library. The kernels that promote their sums have more to finish, in fewer registers.
_LEAST = {"fast": (2, 0), "promoting": (8, 1024)}


def is_faster(arch: int, programs: int, m: int, n: int, k: int, backward: bool, promoting: bool) -> bool:
    """Whether the op can make a product [m, n] of depth k, and beats the library's GEMM followed by the activation."""
    tiles, shallowest = _LEAST["promoting" if promoting else "fast"]
    fits = arch == 90 and has_gluon() and n % (TILE if backward else 2 * TILE) == 0 and max(m, n) <= MAX_SIDE
    return fits and m >= TILE and k >= shallowest and m * n >= tiles * programs * 2 * TILE**2


def _sizes(options: GatedGemm, inputs: Mapping[str, Array]) -> dict[str, int]:
    a, b, step = inputs["a_data"].shape, inputs["b_data"].shape, TILE if options.backward else 2 * TILE
    if len(b) != 2 or not min(b) or b[0] % step or b[1] % 16 or b[0] > MAX_SIDE or b[1] > MAX_DIM:
        raise ValueError(
            f"gated gemm: b_data has shape {b}; accepted: multiples of {step}, up to {MAX_SIDE}, and of 16"
        )
    if len(a) != 2 or a[0] > MAX_SIDE:
        raise ValueError(f"gated gemm: a_data has shape {a}; accepted: [up to {MAX_SIDE}, {b[1]}]")
    rows, cols, depth = a[0], b[0] // step * TILE, b[1]
    expected = {"x": Array((rows, 2 * cols), options.dtype)} if options.backward else {}
    for name, spec, count in (("a", options.a, rows), ("b", options.b, b[0])):
        expected[f"{name}_data"] = Array((count, depth), "uint8")
        expected[f"{name}_scale"] = copy_arrays(spec, count, depth, "row")["scale"]
    check_inputs("gated gemm", {name: inputs[name] for name in (*_OPERANDS, "x") if name in inputs}, expected)
    return {"rows": rows, "cols": cols, "depth": depth, "stored_rows": round_up(rows or 1, 16)}


def _fuse(options: GatedGemm, plain: Launch, first: Launch) -> Launch:
    """One launch for the plain GEMM and the activation's first pass: its only one, or the one that measures."""
    step, rows = first.constants["PASS"], 2 * TILE if options.backward else TILE
    fast = not (options.backward or options.a.block)
    return replace(
        plain,
        kernel="tek_kernels.gated_gemm.hopper:gated_gemm_kernel",
        grid=min(cdiv(plain.sizes["rows"], rows) * plain.sizes["cols"] // TILE, options.programs),
        warps=4,
        reads=_OPERANDS + tuple(name for name in first.reads if name not in plain.writes),
        updates=first.updates,
        writes=(plain.writes if step.measuring or not options.backward else ()) + first.writes,
        constants={**plain.constants, "KIND": options.activation, "SPEC": step.spec, "GROUP": BAND // rows},
        registers=168 if fast else 128,
    )


def plan_gated_gemm(options: GatedGemm, inputs: Mapping[str, Array], arch: int) -> Plan:
    sizes, name = _sizes(options, inputs), "grad" if options.backward else "x"
    product = {name: Array((sizes["rows"], inputs["b_data"].shape[0]), options.dtype)}
    plan = plan_activation(options.activate, product | {k: a for k, a in inputs.items() if k not in _OPERANDS}, arch)
    gemm = Launch(
        "tek_kernels.gated_gemm.kernel:plain_gemm_kernel",
        grid=cdiv(sizes["rows"] or 1, TILE) * product[name].shape[1] // TILE,
        warps=8,
        reads=_OPERANDS,
        updates=(),
        writes=(name,),
        sizes=sizes,
        constants={"A": options.a, "B": options.b, "BACKWARD": options.backward, "ARCH": arch},
        multiples=("cols", "depth", "stored_rows"),
        unaligned=("a_scale", "b_scale", "scale", "amax"),
    )
    first, *later = plan.launches
    measured_elsewhere = first.constants["PASS"].spec.measured and "amax" in inputs
    fused = arch == 90 and has_gluon() and sizes["rows"] and not measured_elsewhere
    launches = (_fuse(options, gemm, first), *later) if fused else (gemm, first, *later)
    if not options.backward:
        return replace(plan, inputs=inputs, launches=launches, outputs={**plan.outputs, **product})
    scratch = {**plan.scratch, **product} if name in launches[0].writes else plan.scratch
    return replace(plan, inputs=inputs, launches=launches, scratch=scratch)
