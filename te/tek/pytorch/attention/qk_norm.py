"""The norms of queries and keys, over each head."""

from typing import Any

import torch

from tek.pytorch.module import LayerNorm, RMSNorm, checks
from tek.pytorch.ops.basic.l2normalization import L2Normalization


def make_qk_norms(
    kind: str | None, width: int, eps: float, dtype: torch.dtype, device: torch.device, divided: bool
) -> tuple[Any, Any]:
    """If the heads are `divided` among ranks, each has only a part of the gradients, as under sequence parallelism."""
    if checks.choice("qk_norm_type", kind, (None, "L2Normalization", "RMSNorm", "LayerNorm")) is None:
        return None, None
    if kind == "L2Normalization":
        return L2Normalization(eps=eps), L2Normalization(eps=eps)
    norm = RMSNorm if kind == "RMSNorm" else LayerNorm
    return norm(width, eps, divided or None, dtype, device=device), norm(
        width, eps, divided or None, dtype, device=device
    )
