"""A grouped linear layer's three GEMMs, for any quantizers. The module, the op and the grouped MLP compose this."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.pytorch.casting import Quantizers
from tek.pytorch.experts.gemm import Sizes, Stack, parts
from tek.pytorch.experts.parameters import Parameters
from tek.pytorch.experts.quantizers import PLAIN, UNQUANTIZED, group_sums
from tek.pytorch.tensor.base import plain
from tek.pytorch.tensor.grouped_tensor import GroupedTensor
from tek_kernels.activation import Activation


class Scaling(NamedTuple):
    """The activation between two grouped layers."""

    activation: Activation
    interleave: int
    recompute: bool


def operand(x: Any, name: str) -> Tensor:
    """As `plain`, but a grouped tensor stays one: a GEMM can read its bytes."""
    return x if isinstance(x, GroupedTensor) else plain(x, name)


def unshared(x: Tensor, *buffers: Tensor | None) -> Tensor:
    """x, or a copy if a caller's buffer lies over it: that may be written before the last GEMM has read x."""
    for buffer in buffers:
        if buffer is not None and torch._C._is_alias_of(x, buffer):  # type: ignore[attr-defined]
            apart = x.is_contiguous() and not -buffer.nbytes < buffer.data_ptr() - x.data_ptr() < x.nbytes
            if not apart:
                return x.clone()
    return x


def values(stack: Stack, dtype: torch.dtype) -> Stack:
    """Weights as plain tensors of one type."""
    if not isinstance(stack, list):
        return plain(stack, "weight").to(dtype)
    stack = [plain(x, "weight") for x in stack]
    return stack if stack[0].dtype is dtype else torch.stack(stack).to(dtype)


@dataclass(slots=True)
class GroupedLayer:
    """One call of y[rows of g] = x[rows of g]·weight[g]ᵀ + bias[g]·scales. It holds no activation.

    `forward` gives what the backward pass reads, as `saved`: the splits, the scales, the biases if the scales need a
    gradient, what is kept of x, and then what is kept of the weights.
    """

    q: Quantizers
    p: Parameters
    sizes: Sizes
    m: int
    dtype: torch.dtype
    x_dtype: torch.dtype | None  # the type of each gradient, if it is wanted
    weight_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None
    scales_dtype: torch.dtype | None
    sink: Any
    dgrad_out: Tensor | None
    #: Whether the weights' column copy waits for the backward pass, as it should where a second copy is a large cost.
    defers: bool = False
    late_caster: Any = None

    @property
    def trains(self) -> bool:
        return bool(self.x_dtype or self.weight_dtype or self.bias_dtype or self.scales_dtype)

    def _keeps(self) -> tuple[bool, bool]:
        """Whether x needs a column copy, and whether it is kept unquantized instead."""
        wanted, override = self.weight_dtype is not None, self.q.backward_override
        return wanted and not override, wanted and override == "high_precision"

    def cast(self, x: Tensor, splits: Tensor) -> list[Tensor]:
        """x's row copy, then whatever else the weights' gradient needs of it."""
        caster, (col, kept) = self.q.x, self._keeps()
        x = plain(x, "inp").to(self.dtype) if caster is PLAIN else x
        copies = caster.cast(x, splits, self.m, self.p.k, True, col, None)
        return [copies[0], plain(x, "inp")] if kept else copies

    def activate(self, how: Scaling, hidden: Tensor, splits: Tensor, probs: Any, row: bool, keep: bool) -> list[Tensor]:
        """`cast`, for an x that is an activation."""
        col, kept = self._keeps() if keep else (False, False)
        return self.q.x.activate(how.activation, hidden, splits, probs, None, row, col, kept, None, how.interleave)

    def _split(self, parameters: Sequence[Tensor]) -> tuple[Stack, Tensor | None]:
        """The weights, and the biases as one matrix."""
        p, biases = self.p, parameters[self.p.weights :]
        bias = None if not biases else biases[0] if p.single_bias else torch.stack(biases)  # type: ignore[arg-type]
        weights: Stack = parameters[0] if p.single_weight else list(parameters[: p.weights])
        return weights, bias if bias is None or bias.dtype is self.dtype else bias.to(self.dtype)

    def _weight_copies(self, weights: Stack) -> tuple[Stack, Stack]:
        """The operand of the forward GEMM, and what to keep for the input's gradient."""
        q, p = self.q, self.p
        if q.weight is PLAIN:
            weights = values(weights, self.dtype) if p.quantized or p.dtype is not self.dtype else weights
            return weights, weights
        late = self.defers and not q.backward_override
        as_given = late or q.backward_override == "high_precision"
        col = self.x_dtype is not None and not (as_given or q.backward_override)
        copies = q.weight.cast(weights, p.n, p.k, True, col, None)  # type: ignore[arg-type]
        if late:  # after the cast, which gives a recomputed pass the scales of the first
            self.late_caster = getattr(q.weight, "_fresh", q.weight).as_now()  # type: ignore[union-attr]
        return copies[0], weights if as_given else copies[-1]

    def forward(
        self, copies: list[Tensor], parameters: Sequence[Tensor], splits: Tensor, scales: Any, out: Any
    ) -> tuple[Tensor, list[Any]]:
        weights, bias = self._split(parameters)
        weights, kept = self._weight_copies(weights)
        y = self.q.fprop.multiply(copies[0], weights, splits, self.sizes, self.dtype, out, False, bias, scales)
        x = None if self.weight_dtype is None else copies[-1]
        return y, [splits, scales, bias if self.scales_dtype else None, x, *(parts(kept) if self.x_dtype else ())]

    def _grad_caster(self) -> tuple[Any, bool, bool]:
        row, col = self.x_dtype is not None, self.weight_dtype is not None
        return self.q.grad if (row or col) and not self.q.backward_override else PLAIN, row, col

    def cast_grad(self, grad: Tensor, saved: Sequence[Any]) -> list[Any]:
        """The row copy for the input's gradient, the column copy for the weights', and the biases': those wanted."""
        (caster, row, col), splits, scales = self._grad_caster(), saved[0], saved[1]
        if scales is None or self.bias_dtype is None:
            return caster.cast(grad, splits, self.m, self.p.n, row, col, self.bias_dtype)
        dbias = group_sums(plain(grad, "the gradient"), splits, scales, self.bias_dtype)
        return [*caster.cast(grad, splits, self.m, self.p.n, row, col, None), dbias]

    def activate_grad(self, how: Scaling, hidden: Tensor, splits: Tensor, probs: Any, grad: Tensor) -> list[Tensor]:
        """`cast_grad` of the gradient through an activation of this layer's output; then that of any `probs`."""
        caster, row, col = self._grad_caster()
        kind, interleave = how.activation, how.interleave
        return caster.activate(kind, hidden, splits, probs, grad, row, col, False, self.bias_dtype, interleave)

    def input_gradient(self, grads: list[Any], saved: Sequence[Any]) -> Any:
        if self.x_dtype is None:
            return None
        q, p = self.q, self.p
        weights = list(saved[4:]) if saved[4].dim() == 2 else saved[4]
        if self.late_caster is not None:
            (weights,) = self.late_caster.cast_weights(weights, False, True)
        elif q.backward_override == "high_precision":
            q, weights = UNQUANTIZED, values(weights, self.dtype)
        elif q.backward_override:
            q, weights = UNQUANTIZED, q.weight.restore(weights, None, p.n, p.k, self.dtype)  # type: ignore[call-arg,arg-type]
        return q.dgrad.multiply(grads[0], weights, saved[0], self.sizes, self.x_dtype, self.dgrad_out)

    def _weight_gradient(self, grads: list[Any], saved: Sequence[Any]) -> tuple[Any, Sequence[Tensor]]:
        """A function of the gradient's type, its memory and whether to add to that; and what it reads."""
        q, splits, x = self.q, saved[0], saved[3]
        if q.backward_override:
            x = x if q.backward_override == "high_precision" else q.x.restore(x, splits, self.m, self.p.k, self.dtype)
            q, x = UNQUANTIZED, x.to(self.dtype)
        if self.sink is not None and self.sink.store.enabled:
            splits = splits.clone()  # by `backward_dw`, the caller or a compiled graph may have reused their memory
        operands = grads[0 if self.x_dtype is None else 1], x, splits
        return functools.partial(q.wgrad.multiply, *operands, self.sizes), operands

    def parameter_gradients(self, grads: list[Any], saved: Sequence[Any], count: int) -> Sequence[Tensor | None]:
        """What autograd gets for each of the `count` weights and biases."""
        p = self.p
        weights: Sequence[Tensor | None] = (None,) * p.weights
        if self.weight_dtype is not None:
            compute, operands = self._weight_gradient(grads, saved)
            if self.sink is None:
                weights = (compute(self.weight_dtype),) if p.single_weight else compute(self.weight_dtype).unbind()
            else:
                weights = self.sink.take(compute, operands, False) or weights
        if self.bias_dtype is None:
            return (*weights, *(None,) * (count - p.weights))
        return (*weights, grads[-1]) if p.single_bias else (*weights, *grads[-1].unbind())

    def scales_gradient(self, grad: Tensor, saved: Sequence[Any]) -> Tensor | None:
        """Each row of the gradient times its expert's bias: a layer with one output."""
        if self.scales_dtype is None:
            return None
        (lead, groups, n, _), grad = self.sizes, plain(grad, "the gradient")
        column = UNQUANTIZED.fprop.multiply(grad, saved[2], saved[0], (lead, groups, 1, n), self.scales_dtype)
        return column.view(saved[1].shape)

    def backward(self, grad: Tensor, saved: Sequence[Any], count: int) -> tuple[Any, Any, Sequence[Any]]:
        """The gradients of x, of the scales, and of the `count` parameters."""
        grads = self.cast_grad(grad := unshared(operand(grad, "the gradient"), self.dgrad_out), saved)
        dx = self.input_gradient(grads, saved)
        return dx, self.scales_gradient(grad, saved), self.parameter_gradients(grads, saved, count)
