"""Activations whose every row is multiplied by a number, such as a router's probability."""

from typing import Any

import torch
from torch import Tensor

from tek.pytorch.experts.layer import Scaling
from tek.pytorch.experts.quantizers import PLAIN
from tek.pytorch.experts.splits import row_factors
from tek.pytorch.linear_function import fast_apply, first_order
from tek.pytorch.ops.builtin import WithExtras, floating
from tek.pytorch.tensor.base import plain


def _activate(how: Scaling, x: Tensor, scales: Tensor) -> Tensor:
    (y,) = PLAIN.activate(how.activation, x, None, scales, None, False, False, True, None, how.interleave)
    return y.resize_(*x.shape[:-1], y.shape[-1])


def _differentiate(how: Scaling, x: Tensor, scales: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    grad = plain(grad, "the gradient").to(x.dtype)
    dx, dscales = PLAIN.activate(how.activation, x, None, scales, grad, False, False, True, None, how.interleave)
    return dx.view(x.shape), dscales.view(scales.shape)


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: Scaling, x: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(x, scales)
        ctx.how = how
        return _activate(how, x, scales)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scales = ctx.saved_tensors
        return None, *_differentiate(ctx.how, x, scales, grad)


_apply = fast_apply(_Scaled)


class ScaledActivation(WithExtras):
    """It comes before an `ActivationOp` among a class's parents. The extra input has a number for each row.

    With `activation_recompute_in_mlp`, a grouped MLP computes the output again in its backward pass, and keeps no copy.
    """

    num_extra_inputs = 1
    _direct = True
    activation_recompute_in_mlp = False
    glu_interleave_size: int | None

    def _part(self) -> str:
        return "scaled"

    def _scaling(self) -> Scaling:
        return Scaling(self._kind(), self.glu_interleave_size or 0, self.activation_recompute_in_mlp)  # type: ignore[operator]

    def _operands(self, x: Tensor, scales: Any) -> tuple[Tensor, Tensor]:
        if not (x := floating(x)).dim():
            raise ValueError("input has shape (); accepted: at least one dimension")
        self._width(x.shape[-1])  # type: ignore[operator]
        return x, row_factors("scales", scales, x.shape[:-1], x.device)

    def _run(self, x: Tensor, scales: Any = None) -> Tensor:
        x, scales = self._operands(x, scales)
        return self._like(x) if x.is_meta else _apply(self._scaling(), x, scales)

    def op_onnx_forward(self, input_: Tensor, *extra: Tensor) -> Tensor:
        lead = input_.shape[:-1]
        scales = row_factors("scales", extra[0], lead, input_.device).reshape(*lead, 1)
        return (super().op_onnx_forward(input_) * scales).to(input_.dtype)

    def fuser_forward(self, basic_op_ctxs: list[Any], input_: Tensor, **rest: Any) -> Any:  # type: ignore[override]
        x, scales = self._operands(input_, rest["basic_op_extra_inputs"][0][0])
        basic_op_ctxs[0].save_for_backward(x, scales)
        return _activate(self._scaling(), x, scales), [()]

    def fuser_backward(self, basic_op_ctxs: list[Any], grad_output: Tensor, **rest: Any) -> Any:  # type: ignore[override]
        x, scales = (plain(saved, "a saved tensor") for saved in basic_op_ctxs[0].saved_tensors)
        dx, dscales = _differentiate(self._scaling(), x, scales, grad_output)
        return dx, [()], [(dscales,)]
