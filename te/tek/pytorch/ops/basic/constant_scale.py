"""`ConstantScale`."""

import numbers
from typing import Any

from torch import Tensor

from tek.pytorch.ops.builtin import Builtin


class ConstantScale(Builtin):
    """Multiplies by a number."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        if not isinstance(scale, numbers.Real):
            raise TypeError(f"scale is {scale!r}; accepted: a number")
        self.scale: Any = scale

    def extra_repr(self) -> str:
        return f"{self.scale}"

    def _run(self, x: Tensor) -> Tensor:
        return x * self.scale

    def op_backward(self, ctx: Any, grad_output: Tensor) -> tuple[Tensor, tuple[()]]:
        return self._run(grad_output), ()
