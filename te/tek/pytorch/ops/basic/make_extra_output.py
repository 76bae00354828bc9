"""`MakeExtraOutput`."""

from typing import Any

from torch import Tensor

from tek.pytorch.ops.builtin import WithExtras


class MakeExtraOutput(WithExtras):
    """Gives its input twice: to the next op, and as an extra output. `in_place` is a hint, and is ignored."""

    num_extra_outputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        self._in_place = bool(in_place)

    def _part(self) -> str:
        return "branch"

    def _run(self, x: Tensor) -> Tensor:
        return x

    def fuser_forward(self, basic_op_ctxs: Any, input_: Tensor, **_: Any) -> Any:
        return input_, [(input_,)]

    def fuser_backward(self, basic_op_ctxs: Any, grad_output: Tensor, *, basic_op_grad_extra_outputs: Any) -> Any:
        extra = basic_op_grad_extra_outputs[0][0]
        return grad_output if extra is None else grad_output + extra, [()], [()]
