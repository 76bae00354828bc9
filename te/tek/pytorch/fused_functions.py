"""Norm and linear layer, and the whole MLP, each as one autograd node.

Inside a node, a matrix that only a GEMM reads is never written down unquantized, and saved tensors are dropped as soon
as the backward pass has used them.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.pytorch.attention.rope import QKVSplit
from tek.pytorch.casting import Source
from tek.pytorch.device import dense, dtype_name
from tek.pytorch.gated_gemm import multiply_and_activate, multiply_and_differentiate
from tek.pytorch.linear_function import Layer, fast_apply, first_order
from tek.pytorch.norm_function import Normalizer
from tek.pytorch.runner import cached
from tek.pytorch.tensor.base import plain
from tek.pytorch.unquantized import PlainGemm
from tek_kernels.activation import ACTIVATION, Activate, Activation
from tek_kernels.plan import Array


class Front(NamedTuple):
    """A norm and the linear layer that it feeds. After its own outputs, a node gives those that these flags ask for."""

    norm: Normalizer | None  # without one, gamma and beta are None, and nothing further can be given
    layer: Layer
    give_norm: bool  # the normalized input
    give_input: bool  # the input, whose gradient the norm's kernel then adds to its own


def _front_forward(front: Front, x: Tensor, gamma: Tensor, beta: Any) -> tuple[list[Tensor], Any, list[Tensor]]:
    """The copies for the GEMM, what to save for the norm, and the further outputs."""
    norm, layer, give_norm, give_input = front
    if norm is None:
        copies = layer.q.x.cast(x, layer.m, layer.k, True, layer.x_col, None)
        return [copies[0], x] if layer.x_plain else copies, (None, None, None), []
    *copies, stats = norm.forward(layer.q.x, x, gamma, beta, True, layer.x_col, give_norm or layer.x_plain)
    outputs = [copies[-1]] if give_norm else []
    return copies, (x, gamma, stats), [*outputs, x] if give_input else outputs


def _front_backward(
    ctx: Any, front: Front, grads: list[Tensor], saved: list[Any], further: tuple[Any, ...], residual: Any, joins: bool
) -> tuple[Any, ...]:
    """The gradients of x, gamma, beta, the weight and the bias. Empties `grads` and `saved`, to free their memory."""
    norm, layer, give_norm, give_input = front
    x, gamma, stats = saved[:3]
    addend = further[0] if give_norm else residual if norm is None else None
    addend = None if addend is None else dense(plain(addend, "the gradient"))
    grad, *parameters = layer.gradients(grads, saved[3], saved[4], addend, joins)
    del grads[:], saved[:]
    if grad is None or norm is None:
        return grad, None, None, *parameters
    residual, needed = further[-1] if give_input else residual, ctx.needs_input_grad
    return *norm.backward(x, grad, gamma, stats, residual, needed[1] or needed[2]), *parameters


def _take_saved(ctx: Any) -> list[Any]:
    saved = list(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()  # unless the graph is retained
    return saved


def _given(grad: Tensor | None, shape: tuple[int, ...], layer: Layer, device: torch.device) -> Tensor:
    """The gradient of an output, which is None if nothing used it."""
    return torch.zeros(shape, dtype=layer.dtype, device=device) if grad is None else plain(grad, "the gradient")


class _NormLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Any, weight: Tensor, bias: Any, front: Front, split: QKVSplit | None
    ) -> tuple[Tensor, ...]:
        copies, for_norm, further = _front_forward(front, x, gamma, beta)
        y, *operands = front.layer.forward(copies, weight, bias, None)
        del copies
        outputs = [y] if split is None else split.split(y)
        ctx.save_for_backward(*for_norm, *operands, *(split.tables if split else ()))
        ctx.set_materialize_grads(False)
        ctx.facts = front, split, [output.shape for output in outputs], y.device
        return *outputs, *further

    @staticmethod
    @first_order
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        (front, split, shapes, device), saved = ctx.facts, _take_saved(ctx)
        layer = front.layer
        given = [_given(grad, shape, layer, device) for grad, shape in zip(upstream, shapes, strict=False)]
        grads = layer.cast_grad(given[0]) if split is None else layer.produce_grad(*split.source(*given))
        return *_front_backward(ctx, front, grads, saved, upstream[len(shapes) :], None, False), None, None


class Back(NamedTuple):
    """An MLP's activation and second linear layer."""

    activation: Activation
    layer: Layer
    add_input: bool  # to the output, as a residual
    recompute: bool  # the first GEMM in the backward pass, instead of keeping its result


@cached
def _activation(
    kind: Activation, rows: int, cols: int, dtype: torch.dtype, device: torch.device
) -> tuple[Source, Source]:
    """The activation of a matrix that is `cols` wide once activated, and its gradient."""
    x, options = Array((rows, cols * (1 + kind.gated)), dtype_name(dtype)), functools.partial(Activate, kind)
    both = {"x": x, "grad": Array((rows, cols), x.dtype)}
    return Source(ACTIVATION, options, {"x": x}, device), Source(ACTIVATION, options, both, device)


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gamma: Tensor,
        beta: Any,
        w1: Tensor,
        b1: Any,
        w2: Tensor,
        b2: Any,
        front: Front,
        back: Back,
    ) -> tuple[Tensor, ...]:
        first, second = front.layer, back.layer
        activate, gradient = _activation(back.activation, second.m, second.k, second.dtype, x.device)
        copies, for_norm, further = _front_forward(front, x, gamma, beta)
        if b1 is not None and first.dtype is torch.float32 and not isinstance(first.q.fprop, PlainGemm):
            b1 = b1.bfloat16()  # as TE's FP8 GEMM takes it. The next cast would turn any difference into other codes.
        factors, first_weight = first.operands(copies, w1, b1)
        first_x = first.kept(copies)
        fused = multiply_and_activate(first, back.activation, second, *factors)
        hidden = fused.pop() if fused else first.multiply(*factors)
        kept = factors if back.recompute else (hidden,)
        del factors, copies
        copies = fused or second.q.x.produce(activate, (hidden,), True, second.x_col, second.x_plain, None)
        del hidden, fused
        y, *operands = second.forward(copies, w2, b2, dense(x) if back.add_input else None)
        ctx.save_for_backward(*for_norm, first_x, first_weight, *operands, *(kept if second.x_dtype else ()))
        ctx.set_materialize_grads(False)
        ctx.facts = front, back, gradient, y.shape
        return y, *further

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, *further: Tensor | None) -> tuple[Tensor | None, ...]:
        (front, back, gradient, shape), saved = ctx.facts, _take_saved(ctx)
        first, second, kept = front.layer, back.layer, saved[7:]
        grad = _given(grad, shape, second, gradient.device)
        grads = second.cast_grad(grad)
        early = second.chunks_dgrad  # that GEMM then hides the gather which the weight's gradient needs too
        activated = second.input_gradient(grads, saved[6]) if early else None
        last = second.parameter_gradients(grads, saved[5])
        saved[5] = None
        if second.x_dtype is None:
            return None, None, None, None, None, *last, None, None
        hidden = first.multiply(*kept) if back.recompute else kept[0]
        fused = not early and multiply_and_differentiate(first, back.activation, second, grads[0], saved[6], hidden)
        activated = activated if early or fused else second.input_gradient(grads, saved[6])
        del saved[5:], grads, kept
        grads = fused or first.produce_grad(gradient, (hidden, activated))
        del hidden, activated, fused
        residual, joins = grad if back.add_input else None, second.weight_dtype is not None
        return *_front_backward(ctx, front, grads, saved, further, residual, joins), *last, None, None


norm_linear, mlp = fast_apply(_NormLinear), fast_apply(_MLP)
