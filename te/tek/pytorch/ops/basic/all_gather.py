"""`AllGather`."""

from typing import Any

from torch import Tensor

from tek.pytorch.ops.basic.collective import Collective


class AllGather(Collective):
    """Joins every rank's input along the first dimension. The backward pass is a reduce-scatter."""

    def _like(self, x: Tensor, *extra: Tensor) -> Tensor:
        return self._gathered_like(x)

    def _forward(self, ctx: Any, x: Tensor) -> Tensor:
        return self._gathered(x)

    def op_backward(self, ctx: Any, grad_output: Tensor) -> tuple[Tensor, tuple[()]]:
        return self._scattered(grad_output), ()
