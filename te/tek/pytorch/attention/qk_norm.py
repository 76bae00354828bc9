"""The norms of queries and keys, over each head."""

from typing import Any

import torch
from torch import Tensor

from tek.pytorch.module import LayerNorm, RMSNorm, checks
from tek.pytorch.module.base import TransformerEngineBaseModule
from tek.pytorch.module.normalization import norm_of
from tek.pytorch.norm_function import normalize
from tek.pytorch.traced import Result, compilable


class L2Normalization(TransformerEngineBaseModule):
    """x / √(Σx² + eps) along the last dimension, which is an RMSNorm with a constant weight."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = norm_of(True, eps).eps

    def _exported(self, x: Tensor) -> Tensor:
        return (x.float() * (x.float().square().sum(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype)

    @compilable(lambda self, x: Result(x.shape, x.dtype), _exported)
    def forward(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        weight = torch.full((width,), width**-0.5, dtype=torch.float32, device=x.device)
        return normalize(norm_of(True, self.eps / width), x, weight, None)


def make_qk_norms(
    kind: str | None, width: int, eps: float, dtype: torch.dtype, device: torch.device
) -> tuple[Any, Any]:
    if checks.choice("qk_norm_type", kind, (None, "L2Normalization", "RMSNorm", "LayerNorm")) is None:
        return None, None
    if kind == "L2Normalization":
        return L2Normalization(eps), L2Normalization(eps)
    norm = RMSNorm if kind == "RMSNorm" else LayerNorm
    return norm(width, eps, dtype=dtype, device=device), norm(width, eps, dtype=dtype, device=device)
