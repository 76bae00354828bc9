"""`L2Normalization`."""

from typing import Any

import torch
from torch import Tensor

from tek.pytorch.norm_function import normalize, normalizer
from tek.pytorch.onnx import functional
from tek.pytorch.ops.basic.norm import norm_of
from tek.pytorch.ops.builtin import Builtin
from tek.pytorch.tensor.base import FLOAT_TYPES, plain
from tek.pytorch.unquantized import IDENTITY
from tek_kernels.norm import MAX_WIDTH, Norm


class L2Normalization(Builtin):
    """x / √(Σx² + eps) along the last dimension. `seq_length` and `micro_batch_size` are hints, and are ignored."""

    def __init__(
        self, *, eps: float = 1e-06, seq_length: int | None = None, micro_batch_size: int | None = None
    ) -> None:
        super().__init__()
        self.eps = Norm(True, eps).eps

    def _as_rms(self, x: Tensor) -> tuple[Norm, Tensor]:
        """It is an RMSNorm with a constant weight."""
        if not x.dim() or not 1 <= (width := x.shape[-1]) <= MAX_WIDTH:
            raise ValueError(f"input has shape {tuple(x.shape)}; accepted: a last dimension of 1 to {MAX_WIDTH}")
        if x.dtype not in FLOAT_TYPES:
            raise TypeError(f"input has type {x.dtype}; accepted: {', '.join(map(str, FLOAT_TYPES))}")
        return norm_of(True, self.eps / width), torch.full((width,), width**-0.5, dtype=torch.float32, device=x.device)

    def _run(self, x: Tensor) -> Tensor:
        norm, weight = self._as_rms(x := plain(x, "input"))
        return normalize(norm, x, weight, None)

    def _like(self, x: Tensor, *extra: Tensor) -> Tensor:
        return x

    def op_onnx_forward(self, input_: Tensor, *extra: Tensor) -> Tensor:
        norm, weight = self._as_rms(input_)
        return functional.norm(input_, weight, None, norm.eps, False).to(input_.dtype)

    def _forward(self, ctx: Any, x: Tensor) -> Tensor:
        norm, weight = self._as_rms(x)
        ctx.norm = normalizer(norm, x, weight)
        y, stats = ctx.norm.forward(IDENTITY, x, weight, None, False, False, True)
        ctx.save_for_backward(x, weight, stats)
        return y

    def op_backward(self, ctx: Any, grad_output: Tensor) -> tuple[Tensor, tuple[()]]:
        x, weight, stats = ctx.saved_tensors
        return ctx.norm.backward(x, plain(grad_output, "the gradient").to(x.dtype), weight, stats, None, False)[0], ()
