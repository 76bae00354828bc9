"""A grouped linear layer, and a whole grouped MLP, each as one autograd node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.pytorch.experts.layer import GroupedLayer, Scaling, operand, unshared
from tek.pytorch.experts.rows import resized
from tek.pytorch.linear_function import fast_apply, first_order


class Call(NamedTuple):
    """A layer with its checked arguments. Autograd sees only the `scales` and the `parameters` of these."""

    layer: GroupedLayer
    splits: Tensor
    out: Tensor | None
    scales: Tensor | None
    parameters: Sequence[Tensor]
    lengthens: bool  # whether the layer has more rows than its input: see `rows`

    def cast(self, x: Tensor, later: Tensor | None = None) -> list[Tensor]:
        """`later` is the buffer of a layer that follows."""
        return self.layer.cast(unshared(x, self.out, self.layer.dgrad_out, later), self.splits)

    def forward(self, copies: list[Tensor]) -> tuple[Tensor, list[Any]]:
        return self.layer.forward(copies, self.parameters, self.splits, self.scales, self.out)


def _result(y: Tensor, call: Call) -> Tensor:
    """The caller's buffer must not join the graph, nor may a custom function's result be a view."""
    return y if call.out is None else y.detach()


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, *_: Tensor | None) -> Tensor:
        y, saved = call.forward(call.cast(x))
        ctx.save_for_backward(*saved)
        ctx.layer, ctx.count = call.layer, len(call.parameters)
        return _result(y, call)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dx, dscales, parameters = ctx.layer.backward(grad, ctx.saved_tensors, ctx.count)
        return None, dx, dscales, *parameters


class _GroupedMLP(torch.autograd.Function):
    """The activation is never written down unquantized, nor is its gradient."""

    @staticmethod
    def forward(ctx: Any, first: Call, how: Scaling, second: Call, x: Tensor, probs: Any, *_: Tensor | None) -> Tensor:
        hidden, front = first.forward(first.cast(x, second.out))
        y, back = second.forward(second.layer.activate(how, hidden, second.splits, probs, True, not how.recompute))
        if how.recompute:
            back[3] = None
        needed = second.layer.x_dtype is not None or how.recompute
        ctx.save_for_backward(hidden if needed else None, probs if needed else None, *front, *back)
        ctx.facts = first.layer, len(first.parameters), how, second.layer, len(second.parameters), 2 + len(front)
        return _result(y, second)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (first, first_count, how, second, second_count, middle), saved = ctx.facts, ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained
        hidden, probs, front, back = saved[0], saved[1], saved[2:middle], list(saved[middle:])
        del saved
        if how.recompute:
            (back[3],) = second.activate(how, hidden, back[0], probs, False, True)
        grad = unshared(operand(grad, "the gradient"), first.dgrad_out)
        activated, dscales, last = second.backward(grad, back, second_count)
        del back
        if activated is None:
            return None, None, None, None, None, dscales, *[None] * first_count, *last
        grads = first.activate_grad(how, hidden, front[0], probs, activated)
        del hidden, activated
        dprobs = None if probs is None else grads.pop().view(probs.shape)
        dx = first.input_gradient(grads, front)
        return None, None, None, dx, dprobs, dscales, *first.parameter_gradients(grads, front, first_count), *last


_linear, _mlp = fast_apply(_GroupedLinear), fast_apply(_GroupedMLP)


def _lengthened(x: Tensor, call: Call) -> Tensor:
    return resized(x, (call.layer.m, x.shape[-1])) if call.lengthens else x


def _shortened(y: Tensor, x: Tensor, call: Call) -> Tensor:
    return resized(y, (*x.shape[:-1], y.shape[-1])) if call.lengthens else y


def grouped_linear(x: Tensor, call: Call) -> Tensor:
    return _shortened(_linear(call, _lengthened(x, call), call.scales, *call.parameters), x, call)


def grouped_mlp(x: Tensor, first: Call, how: Scaling, probs: Tensor | None, second: Call) -> Tensor:
    """The first layer's bias must have no scales."""
    layer = second.layer
    # Under delayed scaling a second cast would have another scale.
    if how.recompute and (layer.weight_dtype is None or layer.q.x.state or layer.q.backward_override):
        how = how._replace(recompute=False)
    probs = resized(probs, (layer.m,)) if first.lengthens and probs is not None else probs
    y = _mlp(first, how, second, _lengthened(x, first), probs, second.scales, *first.parameters, *second.parameters)
    return _shortened(y, x, first)
