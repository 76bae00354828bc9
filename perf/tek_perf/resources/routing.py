"""The calls of the router and the permutations whose kernels are gated."""

from typing import Any

from tek_kernels.permute import CHUNK_MAP, INDEX_MAP, MASK_MAP, PERMUTE, UNPERMUTE, Layout, Move
from tek_kernels.plan import Array, Op
from tek_kernels.router import BALANCE, BALANCE_GRADIENT, ROUTER, ROUTER_GRADIENT, Balance, Router

_TOKENS, _EXPERTS, _TOPK, _HIDDEN = 8192, 32, 4, 2048


def calls() -> dict[str, tuple[Op, Any, dict[str, Array]]]:
    layout, router = Layout(_TOKENS * _TOPK), Router(_TOPK, "sigmoid", groups=4, group_topk=2)
    probs, mask = (Array((_TOKENS, _EXPERTS), dtype) for dtype in ("float32", "bool"))
    x, rows = (Array((count, _HIDDEN), "bfloat16") for count in (_TOKENS, layout.rows))
    counts, route = Array((_EXPERTS,), "int64"), {"row_id_map": Array((_TOKENS, 2 * _EXPERTS + 1), "int32")}
    return {
        "router": (ROUTER, router, {"logits": probs, "bias": Array((_EXPERTS,), "float32")}),
        "router_gradient": (ROUTER_GRADIENT, router, {"logits": probs, "grad": probs, "routing_map": mask}),
        "balance": (BALANCE, Balance(1.0), {"probs": probs, "counts": counts}),
        "balance_gradient": (
            BALANCE_GRADIENT,
            Balance(1.0, _TOKENS),
            {"upstream": Array((1,), "float32"), "counts": counts},
        ),
        "mask_map": (MASK_MAP, layout, {"routing": mask}),
        "index_map": (INDEX_MAP, layout, {"routing": Array((_TOKENS, _TOPK), "int32")}),
        "chunk_map": (CHUNK_MAP, layout, {"sizes": counts, "order": counts}),
        "permute": (PERMUTE, Move(), {"x": x, **route, "used": Array((layout.rows,), "bool"), "probs": probs}),
        "unpermute": (UNPERMUTE, Move(mark=True), {"x": rows, **route, "weights": probs}),
    }
