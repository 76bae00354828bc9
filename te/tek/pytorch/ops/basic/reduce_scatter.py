"""`ReduceScatter`."""

from typing import Any

from torch import Tensor

from tek.pytorch.ops.basic.collective import Collective


class ReduceScatter(Collective):
    """Sums over ranks, and gives each its share of the first dimension. The backward pass is an all-gather."""

    def _like(self, x: Tensor, *extra: Tensor) -> Tensor:
        return self._scattered_like(x)

    def _forward(self, ctx: Any, x: Tensor) -> Tensor:
        return self._scattered(x)

    def op_backward(self, ctx: Any, grad_output: Tensor) -> tuple[Tensor, tuple[()]]:
        return self._gathered(grad_output), ()
