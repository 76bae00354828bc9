"""`Reshape`."""

import numbers
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tek.pytorch.ops.builtin import Builtin


class Reshape(Builtin):
    """`torch.reshape`: one size may be -1."""

    def __init__(self, shape: Iterable[int]) -> None:
        super().__init__()
        sizes = tuple(shape) if isinstance(shape, Iterable) else (None,)
        if not all(isinstance(n, numbers.Integral) and int(n) >= -1 for n in sizes) or sizes.count(-1) > 1:
            raise ValueError(f"shape is {shape!r}; accepted: a sequence of sizes, of which one may be -1")
        self._shape: Any = sizes

    def extra_repr(self) -> str:
        return f"{self._shape}"

    def _run(self, x: Tensor) -> Tensor:
        return x.reshape(self._shape)

    def _forward(self, ctx: Any, x: Tensor) -> Tensor:
        ctx.input_shape = x.shape
        return self._run(x)

    def op_backward(self, ctx: Any, grad_output: Tensor) -> tuple[Tensor, tuple[()]]:
        return grad_output.reshape(ctx.input_shape), ()
