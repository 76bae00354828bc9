"""`AllReduce`."""

from typing import Any

from torch import Tensor

from tek.pytorch.ops.basic.collective import Collective


class AllReduce(Collective):
    """Sums over ranks. Every rank is taken to do the same with the sum, so its gradient passes through unchanged."""

    def __init__(self, process_group: Any = None, reduce_in_backward: bool = True) -> None:
        super().__init__(process_group)
        self._reduce_in_backward = reduce_in_backward

    def _like(self, x: Tensor, *extra: Tensor) -> Tensor:
        return x

    def _forward(self, ctx: Any, x: Tensor) -> Tensor:
        return self._summed(x)

    def op_backward(self, ctx: Any, grad_output: Tensor) -> tuple[Tensor, tuple[()]]:
        return grad_output, ()
