"""`AddExtraInput`."""

from typing import Any

from torch import Tensor

from tek.pytorch.onnx import functional
from tek.pytorch.ops.builtin import WithExtras
from tek.pytorch.tensor.base import plain


class AddExtraInput(WithExtras):
    """Adds an extra input, such as a residual. With `in_place`, the sum overwrites that input."""

    num_extra_inputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        self._in_place, self._direct = bool(in_place), not in_place

    def _part(self) -> str:
        return "" if self._in_place else "add"

    def _checked(self, extra: Any) -> Tensor:
        return plain(extra, "the extra input")

    def _run(self, x: Tensor, extra: Tensor) -> Tensor:  # type: ignore[override]
        return x + self._checked(extra)

    def _rehearse(self, x: Tensor, extra: tuple[Tensor, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...] | None:
        """A compiled graph would not know that its tensor has changed."""
        return None if self._in_place else super()._rehearse(x, extra, kwargs)

    def op_onnx_forward(self, input_: Tensor, *extra: Tensor) -> Tensor:
        return functional.add(input_, extra[0])

    def fuser_forward(self, basic_op_ctxs: Any, input_: Tensor, *, basic_op_extra_inputs: Any, **_: Any) -> Any:
        extra = self._checked(basic_op_extra_inputs[0][0])
        return extra.detach().add_(input_) if self._in_place else input_ + extra, [()]

    def fuser_backward(self, basic_op_ctxs: Any, grad_output: Tensor, *, basic_op_grad_extra_outputs: Any) -> Any:
        return grad_output, [()], [(grad_output,)]
