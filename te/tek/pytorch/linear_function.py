"""A linear layer's three GEMMs, for any quantizers. Every module that has a GEMM composes this."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tek.pytorch.casting import Quantizers
from tek.pytorch.frozen import for_frozen
from tek.pytorch.parallel.data import Resharding
from tek.pytorch.stored import for_weight
from tek.pytorch.tensor.base import QuantizedTensor, plain
from tek.pytorch.unquantized import IDENTITY, UNQUANTIZED
from tek.pytorch.weight_gradient import Sink

_is_transformed = torch._C._are_functorch_transforms_active


class Layer(NamedTuple):
    """One call of y[m, n] = x[m, k]·weight[n, k]ᵀ + bias. It holds no activation, so a backward pass may keep it.

    Callers make the copies of x and of the gradient, so that whatever computes those can write them directly.
    """

    q: Quantizers
    lead: tuple[int, ...]  # the dimensions that m counts
    m: int
    n: int
    k: int
    dtype: torch.dtype
    x_dtype: torch.dtype | None  # the type of each gradient, if it is wanted
    weight_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None
    x_col: bool  # whether x needs a column copy
    x_plain: bool  # whether it is kept unquantized instead
    sink: Sink | None
    chunks_fprop: bool = False  # whether the output's GEMM overlaps a collective: see `parallel.sharded`
    chunks_dgrad: bool = False  # and that of x's gradient

    def operands(self, copies: list[Tensor], weight: Tensor, bias: Tensor | None) -> tuple[Any, Any]:
        """The arguments of `multiply`, and what to save of the weight, which only x's gradient needs.

        `copies` is x's row copy, then its column copy or x itself if `x_col` or `x_plain` says so.
        """
        q, keep = self.q, self.x_dtype is not None
        if q.weight is IDENTITY and weight.dtype != self.dtype:
            weight = weight.to(self.dtype)
        if bias is not None and bias.dtype != self.dtype:
            bias = bias.to(self.dtype)
        weights = q.weight.cast(weight, self.n, self.k, True, keep and not q.backward_override, None)
        saved = weight if q.backward_override == "high_precision" else weights[-1]
        return (copies[0], weights[0], bias), saved if keep else None

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None = None) -> Tensor:
        return self.q.fprop.multiply(x, weight, (*self.lead, self.n), self.k, self.dtype, bias, addend)

    def kept(self, copies: list[Tensor]) -> Tensor | None:
        """What to save of x, which only the weight's gradient needs."""
        return None if self.weight_dtype is None else copies[1 if self.x_col or self.x_plain else 0]

    def forward(self, copies: list[Tensor], weight: Tensor, bias: Any, addend: Tensor | None) -> tuple[Any, ...]:
        """y, and what to save of x and of the weight."""
        (x, weight, bias), weight_saved = self.operands(copies, weight, bias)
        y = self.q.fprop.multiply(x, weight, (*self.lead, self.n), self.k, self.dtype, bias, addend)
        return y, self.kept(copies), weight_saved

    def grad_caster(self) -> Any:
        unused = self.x_dtype is None and self.weight_dtype is None
        return IDENTITY if unused or self.q.backward_override else self.q.grad

    def cast_grad(self, grad: Tensor) -> list[Tensor]:
        """The row copy for the input's gradient, the column copy for the weight's, and the bias's: those wanted."""
        row, col = self.x_dtype is not None, self.weight_dtype is not None
        return self.grad_caster().cast(plain(grad, "the gradient"), self.m, self.n, row, col, self.bias_dtype)

    def produce_grad(self, source: Any, inputs: Any) -> list[Tensor]:
        """`cast_grad` of what a source computes."""
        row, col = self.x_dtype is not None, self.weight_dtype is not None
        return self.grad_caster().produce(source, inputs, row, col, False, self.bias_dtype)

    def overridden(self, weight: Tensor) -> tuple[Any, Tensor]:
        """Under `backward_override`, the GEMM of x's gradient and its second operand, from the saved weight."""
        restorer = self.q.weight if self.q.backward_override == "dequantized" else IDENTITY
        return UNQUANTIZED.dgrad, restorer.restore(plain(weight, "weight"), self.n, self.k, self.dtype)

    def input_gradient(self, grads: list[Tensor], weight: Tensor, addend: Tensor | None = None) -> Any:
        if self.x_dtype is None:
            return None
        gemm, weight = self.overridden(weight) if self.q.backward_override else (self.q.dgrad, weight)
        return gemm.multiply(grads[0], weight, (*self.lead, self.k), self.n, self.x_dtype, None, addend)

    def parameter_gradients(self, grads: list[Tensor], x: Tensor, joins: bool = False) -> tuple[Any, Any]:
        """What autograd gets for the weight and the bias. For `joins`, see `Sink.take`."""
        q, dbias = self.q, None if self.bias_dtype is None else grads[-1]
        if self.weight_dtype is None:
            return None, dbias
        if q.backward_override:
            restorer = q.x if q.backward_override == "dequantized" else IDENTITY
            q, x = UNQUANTIZED, restorer.restore(x, self.m, self.k, self.dtype)
        grad = grads[0 if self.x_dtype is None else 1]
        if self.sink is None:
            return q.wgrad.multiply(grad, x, (self.n, self.k), self.m, self.weight_dtype, None, None), dbias
        compute = functools.partial(q.wgrad.multiply, grad, x, (self.n, self.k), self.m)
        return self.sink.take(compute, (grad, x), joins), dbias

    def gradients(
        self, grads: list[Tensor], x: Tensor, weight: Tensor, addend: Tensor | None = None, joins: bool = False
    ) -> tuple[Any, Any, Any]:
        """Those of x, plus `addend`, of the weight and of the bias."""
        dweight, dbias = self.parameter_gradients(grads, x, joins)
        return self.input_gradient(grads, weight, addend), dweight, dbias


def describe(
    q: Quantizers,
    lead: tuple[int, ...],
    x_dtype: torch.dtype | None,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    sink: Sink | None,
) -> Layer:
    """`x_dtype` is None if x needs no gradient."""
    (n, k), training = weight.shape, torch.is_grad_enabled()
    if isinstance(weight, QuantizedTensor):
        q = for_weight(q, weight, dtype)
    keep_x = training and weight.requires_grad
    if training and (not keep_x or type(q) is Resharding) and x_dtype is not None:
        q = for_frozen(q, weight)
    bias_dtype = bias.dtype if training and bias is not None and bias.requires_grad else None
    dtypes = x_dtype if training else None, weight.dtype if keep_x else None, bias_dtype
    x_col, x_plain = keep_x and not q.backward_override, keep_x and q.backward_override == "high_precision"
    return Layer(q, lead, math.prod(lead), n, k, dtype, *dtypes, x_col, x_plain, sink)


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """`once_differentiable`, at no cost to an ordinary backward pass."""
    guarded = once_differentiable(backward)
    return lambda ctx, *grads: (guarded if torch.is_grad_enabled() else backward)(ctx, *grads)


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`Function.apply` first looks for `torch.func` transforms, in Python, which costs as much as a kernel launch."""
    direct = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return lambda *arguments: (function.apply if _is_transformed() else direct)(*arguments)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None, layer: Layer) -> tuple[Any, ...]:
    if layer.q.x is IDENTITY and x.dtype != layer.dtype:
        x = x.to(layer.dtype)
    copies = layer.q.x.cast(x, layer.m, layer.k, True, layer.x_col, None)
    return layer.forward([copies[0], x] if layer.x_plain else copies, weight, bias, addend)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    layer, (x, weight) = ctx.layer, ctx.saved_tensors
    grads, added = layer.cast_grad(grad), grad if ctx.adds else None
    if type(layer) is not Layer:  # it orders its GEMMs around its collectives
        return *layer.gradients(grads, x, weight), added, None
    return layer.input_gradient(grads, weight), *layer.parameter_gradients(grads, x), added, None


_backward_once = once_differentiable(_backward)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, addend: Any, layer: Layer) -> Tensor:
        y, x_saved, weight_saved = _forward(x, weight, bias, addend, layer)
        ctx.save_for_backward(x_saved, weight_saved)
        ctx.layer, ctx.adds = layer, addend is not None
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (_backward_once if torch.is_grad_enabled() else _backward)(ctx, grad)


_apply = fast_apply(_Linear)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    quantizers: Quantizers,
    dtype: torch.dtype,
    addend: Tensor | None = None,
    sink: Sink | None = None,
    division: Any = None,
) -> Tensor:
    """x·weightᵀ + bias + addend in `dtype`, with every GEMM on quantized operands, across any `Division`'s ranks."""
    layer = describe(quantizers, tuple(x.shape)[:-1], x.dtype if x.requires_grad else None, weight, bias, dtype, sink)
    if division:
        layer = division.layer(layer)
    if layer.x_dtype is None and layer.weight_dtype is None and layer.bias_dtype is None and addend is None:
        return _forward(x, weight, bias, addend, layer)[0]
    return _apply(x, weight, bias, addend, layer)
