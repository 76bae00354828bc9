"""The built-in fusions. Each calls the autograd function that the module of the same shape calls."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.pytorch.dropout import dropout_add
from tek.pytorch.fused_functions import Back, Front, mlp, norm_linear
from tek.pytorch.linear_function import Layer
from tek.pytorch.module import checks
from tek.pytorch.norm_function import normalizer
from tek.pytorch.ops.grouped import Grouped, GroupedMLP
from tek.pytorch.ops.node import Span
from tek.pytorch.ops.wiring import Link
from tek.pytorch.runner import cached
from tek.pytorch.tensor.base import as_weight, plain


class Alone(NamedTuple):
    """A built-in op that autograd can differentiate as it is."""

    link: Link

    def run(self, x: Tensor, slots: Any, kwargs: Any) -> Tensor:
        op, inputs, outputs = self.link
        x = op._run(x, *[slots[slot] for slot in inputs])
        for slot in outputs:
            slots[slot] = x
        return x


def _bias(op: Any) -> Tensor | None:
    return None if op is None else plain(op._get("bias"), "bias")


class LinearAdd(NamedTuple):
    """BasicLinear, [Bias], [AddExtraInput]: one GEMM."""

    linear: Any
    bias: Any
    add: Link | None

    def run(self, x: Tensor, slots: Any, kwargs: Any) -> Tensor:
        add = self.add
        return self.linear._run(x, _bias(self.bias), None if add is None else add.op._checked(slots[add.inputs[0]]))


class DropoutAdd(NamedTuple):
    dropout: Any
    add: Link

    def run(self, x: Tensor, slots: Any, kwargs: Any) -> Tensor:
        residual = self.add.op._checked(slots[self.add.inputs[0]])
        if not x.dim():
            return self.dropout._run(x) + residual
        return dropout_add(x, residual, self.dropout._rate())


def _serves_again(layer: Layer, q: Any) -> bool:
    return type(layer) is Layer and layer.q is q and not layer.sink


#: Changes when plans are dropped.
_generation = cached(object)


@dataclass
class Block:
    """[MakeExtraOutput], norm, [MakeExtraOutput], BasicLinear, [Bias], as in `LayerNormLinear`; or that with an
    activation, BasicLinear, [Bias], [AddExtraInput], as in `LayerNormMLP`, for which the norm is optional.
    """

    branch: Link | None
    norm: Any
    tap: Link | None
    first: Any
    first_bias: Any
    activation: Any
    second: Any
    second_bias: Any
    add: Link | None
    #: The same ops in smaller steps, for parameters whose types differ.
    parts: list[Any]
    #: The last call's facts, quantizers, `Front` and `Back`. Reusing them pays for the host time of the container.
    last: tuple[Any, ...] = (None, None, None, None, None)

    def __post_init__(self) -> None:
        owners = self.norm, None if self.norm is None or self.norm._rms else self.norm, self.first, self.first_bias
        self.places = list(zip((*owners, self.second, self.second_bias), ("weight", "bias") * 3, strict=True))

    def run(self, x: Tensor, slots: Any, kwargs: Any) -> Tensor:
        first, second, branch, add = self.first, self.second, self.branch, self.add
        if branch is not None:
            slots[branch.outputs[0]] = x
        operands = given = [x, *[None if op is None else op._get(name) for op, name in self.places]]
        facts: list[Any] = [(type(t), t.shape, t.dtype, t.device, t.requires_grad) for t in given if t is not None]
        residual = add is not None and slots[add.inputs[0]] is x
        facts += _generation(), torch.is_grad_enabled(), checks.autocast_type(x), residual
        facts += self.norm and self.norm._norm(), second and self.activation._kind()
        facts += first.fuse_wgrad_accumulation, second and second.fuse_wgrad_accumulation
        known, last_q1, last_q2, front, back = self.last
        if not (same := facts == known) and not (operands := self._checked(x)):
            for part in self.parts:
                x = part.run(x, slots, kwargs)
            return x
        q1, q2 = first._quantizers(x, None), second and second._quantizers(x, None)
        if not same or q1 is not last_q1 or q2 is not last_q2:
            front, back = self._describe(operands, q1, q2, operands[0] is x, residual)
            layers = [(front.layer, q1), *([(back.layer, q2)] if back else [])]
            # Converted operands, sinks, collectives and the casters of quantized weights each belong to one call.
            if all(map(operator.is_, operands, given)) and all(_serves_again(*pair) for pair in layers):
                self.last = facts, q1, q2, front, back
        y, *further = mlp(*operands, front, back) if back else norm_linear(*operands[:5], front, None)
        if self.tap is not None:
            slots[self.tap.outputs[0]] = further[0]
        if branch is not None and front.give_input:
            slots[branch.outputs[0]] = further[-1]
        return y if add is None or back.add_input else add.op._run(y, slots[add.inputs[0]])

    def _checked(self, x: Tensor) -> list[Any]:
        """The input, the norm's parameters and each linear op's, as kernels take them; none if they cannot be fused."""
        if not self.first._fuses_before(self.second, x, self.add is not None):
            return []
        b1, b2, w2 = _bias(self.first_bias), _bias(self.second_bias), None
        x, w1, dtype = self.first._operands(x, b1)
        gamma, beta = (None, None) if self.norm is None else self.norm._operands(x)
        if self.second is not None:
            w2 = as_weight(self.second._get("weight"), "weight")
            checks.companion("the second weight", w2, (w2.shape[0], self.activation._width(w1.shape[0])), x.device)
            if b2 is not None:
                checks.companion("the second bias", b2, w2.shape[:1], x.device)
        if not checks.autocast_type(x) and any(t is not None and t.dtype is not dtype for t in (gamma, b1, w2, b2)):
            return []
        return [x if x.dtype is dtype else x.to(dtype), gamma, beta, w1, b1, w2, b2]

    def _describe(self, operands: list[Any], q1: Any, q2: Any, as_given: bool, residual: bool) -> tuple[Front, Any]:
        x, gamma, beta, w1, b1, w2, b2 = operands
        adds = as_given and residual and w2.shape[0] == w1.shape[1]
        needed = any(t is not None and t.requires_grad for t in (x, gamma, beta))
        layer = self.first._layer(q1, tuple(x.shape)[:-1], needed, w1, b1, x.dtype)
        norm = self.norm and normalizer(self.norm._norm(), x, gamma)
        front = Front(norm, layer, self.tap is not None, self.branch is not None and as_given and not adds)
        if w2 is None:
            return front, None
        needed = bool(layer.x_dtype or layer.weight_dtype or layer.bias_dtype)
        second = self.second._layer(q2, layer.lead, needed, w2, b2, x.dtype)
        return front, Back(self.activation._kind(), second, adds, False)


class _Cursor:
    """Reads ops by the part that each can play in a fusion."""

    def __init__(self, links: Sequence[Link], positions: Sequence[int]) -> None:
        self.links, self.left = links, list(positions)

    def take(self, part: str) -> Any:
        return self.links[self.left.pop(0)] if self.left and self.links[self.left[0]].op._part() == part else None

    def take_op(self, part: str) -> Any:
        link = self.take(part)
        return link and link.op


def _block(cursor: _Cursor) -> Block | None:
    start, take = list(cursor.left), cursor.take_op
    branch, norm = cursor.take("branch"), take("norm")
    tap, first, first_bias = cursor.take("branch"), take("linear"), take("bias")
    if first is None or (norm is None and branch is not None):
        return None
    before = list(cursor.left)
    activation, second = take("activation"), take("linear")
    if activation is not None and second is not None:
        back = activation, second, take("bias"), cursor.take("add")
    elif norm is not None:
        back, cursor.left = (None, None, None, None), before
    else:
        return None
    parts = steps(cursor.links, start[: len(start) - len(cursor.left)], (_linear,))
    return Block(branch, norm, tap, first, first_bias, *back, parts)


def _linear(cursor: _Cursor) -> LinearAdd | None:
    linear = cursor.take_op("linear")
    return None if linear is None else LinearAdd(linear, cursor.take_op("bias"), cursor.take("add"))


def _dropout(cursor: _Cursor) -> DropoutAdd | None:
    dropout, add = cursor.take_op("dropout"), cursor.take("add")
    return None if dropout is None or add is None else DropoutAdd(dropout, add)


def _grouped(cursor: _Cursor) -> Grouped | None:
    position = cursor.left[0] if cursor.left else 0
    return None if (link := cursor.take("grouped")) is None else Grouped(link, position)


def _grouped_mlp(cursor: _Cursor) -> GroupedMLP | None:
    first, between = _grouped(cursor), cursor.left[:1]
    activation, second = cursor.take("scaled") or cursor.take("activation"), _grouped(cursor)
    if first is None or activation is None or second is None:
        return None
    return GroupedMLP(first, activation, second, steps(cursor.links, between, ())[0])


_PATTERNS = _block, _linear, _dropout, _grouped_mlp, _grouped


def steps(links: Sequence[Link], positions: list[int], patterns: Sequence[Any] = _PATTERNS) -> list[Any]:
    """The steps that run the built-in ops at these neighbouring positions."""
    found = []
    while positions:
        for pattern in patterns:
            if (step := pattern(cursor := _Cursor(links, positions))) is not None:
                positions = cursor.left
                break
        else:
            link, schedule = links[positions[0]], [(links[positions[0]].op, positions[:1])]
            step, positions = Alone(link) if link.op._direct else Span(links, schedule, schedule), positions[1:]
        found.append(step)
    return found
