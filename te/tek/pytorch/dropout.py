"""What a transformer layer drops from a branch before it joins the residual."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.casting import draw_seed
from tek.pytorch.device import dense, dtype_name
from tek.pytorch.linear_function import fast_apply, first_order
from tek.pytorch.onnx import functional
from tek.pytorch.runner import Program, cached
from tek.pytorch.tensor.base import plain
from tek.pytorch.traced import INLINE, Result, compilable
from tek_kernels.dropout import DROPOUT, Dropout
from tek_kernels.plan import Array


@cached
def _program(
    rate: float, shape: torch.Size, dtype: torch.dtype, device: torch.device, adds: bool
) -> Callable[..., list[Tensor]]:
    x = Array((shape[:-1].numel(), shape[-1]), dtype_name(dtype))
    inputs = {"x": x, "seed": Array((2,), "int32")} | ({"residual": x} if adds else {})
    return Program(DROPOUT, Dropout(rate), inputs, device, shapes={"out": shape}).call


class _DropoutAdd(torch.autograd.Function):
    """Keeps no mask: the backward pass draws it again from the seed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, rate: float) -> Tensor:
        ctx.rate = rate
        ctx.save_for_backward(seed := draw_seed(x.device))
        return _program(rate, x.shape, x.dtype, x.device, True)(dense(x), seed, dense(residual))[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grad = plain(grad, "the gradient")
        dropped = _program(ctx.rate, grad.shape, grad.dtype, grad.device, False)(dense(grad), *ctx.saved_tensors)[0]
        return dropped, grad, None


_apply = fast_apply(_DropoutAdd)


def _fits(x: Tensor, residual: Tensor) -> bool:
    """They differ only by a hook's doing."""
    return x.shape == residual.shape and x.dtype == residual.dtype and x.device == residual.device


def _result(x: Tensor, residual: Tensor, rate: float) -> Result | str:
    return Result(x.shape, x.dtype, frees_input=True) if rate and _fits(x, residual) else INLINE


def _exported(x: Tensor, residual: Tensor, rate: float) -> Tensor:
    return functional.add(torch.nn.functional.dropout(x.float(), rate).to(x.dtype) if rate else x, residual)


@compilable(_result, _exported)
def dropout_add(x: Tensor, residual: Tensor, rate: float) -> Tensor:
    """residual + dropout(x), in one pass."""
    if not rate:
        return residual + x
    if not _fits(x, residual):
        return residual + torch.nn.functional.dropout(x, rate)
    return _apply(plain(x, "the branch"), plain(residual, "the residual"), rate)


class DropPath(torch.nn.Module):
    """Stochastic depth: in training, drops a branch for whole sequences, and scales up the others."""

    def __init__(self, drop_prob: float = 0.0) -> None:
        super().__init__()
        self.drop_prob = drop_prob

    def forward(self, x: Tensor, layout: str = "bshd", cu_seqlens: Tensor | None = None) -> Tensor:
        if not (self.training and self.drop_prob):
            return x
        packed = layout == "thd" and cu_seqlens is not None
        count = len(cu_seqlens) if cu_seqlens is not None and packed else x.shape[layout == "sbhd"]
        kept = torch.rand(count, device=x.device) >= self.drop_prob
        if cu_seqlens is not None and packed:
            tokens = torch.arange(len(x), device=x.device, dtype=cu_seqlens.dtype)
            kept = kept[torch.searchsorted(cu_seqlens, tokens, right=True) - 1]
        factors = kept * (1 / (1 - self.drop_prob) if self.drop_prob < 1 else 0.0)
        return (x * factors.view(-1, *[1] * (x.dim() - 1 - (layout == "sbhd")))).to(x.dtype)
