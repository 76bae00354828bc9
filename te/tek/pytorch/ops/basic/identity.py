"""`Identity`."""

from typing import Any

from torch import Tensor

from tek.pytorch.ops.builtin import Builtin


class Identity(Builtin):
    """Gives its input."""

    def _run(self, x: Tensor) -> Tensor:
        return x

    def op_backward(self, ctx: Any, grad_output: Tensor) -> tuple[Tensor, tuple[()]]:
        return grad_output, ()
