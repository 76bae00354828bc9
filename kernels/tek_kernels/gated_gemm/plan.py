"""The plan of the gated GEMM. Only Hopper has the fused kernel: elsewhere a plain GEMM precedes the activation."""

from collections.abc import Mapping
from dataclasses import replace

from tek_kernels.activation.plan import plan_activation
from tek_kernels.gated_gemm.options import GatedGemm
from tek_kernels.plan import MAX_DIM, Array, Launch, Plan, cdiv, check_inputs, round_up

#: A tile of the activation is this many rows and columns, and each step along K is this deep.
TILE = 128
#: Tiles go down this many rows of tiles before they go across, so that programs which run together share operands.
GROUP = 16
_SCALAR = Array((1,), "float32")
_OPERANDS = ("a_data", "b_data", "a_scale", "b_scale")


def _sizes(inputs: Mapping[str, Array]) -> dict[str, int]:
    a, b = inputs["a_data"].shape, inputs["b_data"].shape
    if len(b) != 2 or not min(b) or b[0] % (2 * TILE) or b[1] % 16 or max(b) > MAX_DIM:
        raise ValueError(f"gated gemm: b_data has shape {b}; accepted: multiples of {2 * TILE} and 16, up to {MAX_DIM}")
    if len(a) != 2 or a[0] > MAX_DIM:
        raise ValueError(f"gated gemm: a_data has shape {a}; accepted: [up to {MAX_DIM}, {b[1]}]")
    expected = Array((a[0], b[1]), "uint8"), Array(b, "uint8"), _SCALAR, _SCALAR
    given = {name: inputs[name] for name in _OPERANDS if name in inputs}
    check_inputs("gated gemm", given, dict(zip(_OPERANDS, expected, strict=True)))
    return {"rows": a[0], "cols": b[0] // 2, "depth": b[1]}


def plan_gated_gemm(options: GatedGemm, inputs: Mapping[str, Array], arch: int) -> Plan:
    sizes, cast = _sizes(inputs), options.output.quantize
    assert cast
    x = {"x": Array((sizes["rows"], 2 * sizes["cols"]), options.dtype)}
    state = {name: array for name, array in inputs.items() if name not in _OPERANDS}
    after = plan_activation(options.activate, x | state, arch)
    tiles = cdiv(sizes["rows"] or 1, TILE) * sizes["cols"] // TILE
    gemm = Launch(
        "tek_kernels.gated_gemm.kernel:plain_gemm_kernel",
        grid=2 * tiles,
        warps=8,
        reads=_OPERANDS,
        updates=(),
        writes=("x",),
        sizes=sizes,
        constants={"A_FMT": options.formats[0], "B_FMT": options.formats[1], "TILE": TILE, "ARCH": arch},
        multiples=("cols", "depth"),
        unaligned=("a_scale", "b_scale", "scale", "amax"),
    )
    launches = after.launches
    if arch == 90 and sizes["rows"] and (cast.spec.scaling == "delayed" or after.zeroed):
        # The fused kernel replaces the activation's first pass: the only one, or the one that measures.
        delayed, launches = cast.spec.scaling == "delayed", launches[1:]
        gemm = replace(
            gemm,
            kernel="tek_kernels.gated_gemm.hopper:gated_gemm_kernel",
            grid=min(tiles, options.programs),
            warps=4,
            reads=_OPERANDS + ("scale",) * delayed,
            updates=("amax",),
            writes=("x", *(after.outputs if delayed else ())),
            sizes=sizes | {"stored_rows": round_up(sizes["rows"], 16)},
            constants={**gemm.constants, "KIND": options.activation, "FMT": cast.spec.fmt, "GROUP": GROUP},
            multiples=(*gemm.multiples, "stored_rows"),
            registers=168,
        )
    return replace(after, inputs=inputs, outputs={**after.outputs, **x}, launches=(gemm, *launches))
