"""`Dropout`."""

from typing import Any

import torch
from torch import Tensor

from tek.pytorch.module import checks
from tek.pytorch.ops.builtin import Builtin


class Dropout(Builtin):
    """In training, zeroes each element with probability `p`, and divides the others by 1 - p."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.dropout_probability = checks.probability("p", p)

    def extra_repr(self) -> str:
        return f"p={self.dropout_probability}"

    def _part(self) -> str:
        return "dropout"

    def _rate(self) -> float:
        return self.dropout_probability if self.training else 0.0

    def _run(self, x: Tensor) -> Tensor:
        return torch.nn.functional.dropout(x, self._rate())

    def _like(self, x: Tensor, *extra: Tensor) -> Tensor:
        return x

    def _forward(self, ctx: Any, x: Tensor) -> Tensor:
        ctx.dropout_probability = rate = self._rate()
        y, mask = torch.native_dropout(x, rate, True) if rate else (x, None)
        ctx.save_for_backward(mask)
        return y

    def op_backward(self, ctx: Any, grad_output: Tensor) -> tuple[Tensor, tuple[()]]:
        (mask,), rate = ctx.saved_tensors, ctx.dropout_probability
        if mask is None:
            return grad_output, ()
        return torch.ops.aten.native_dropout_backward(grad_output, mask, 0.0 if rate == 1 else 1 / (1 - rate)), ()
