"""The built-in fusions. Each calls the autograd function that the module of the same shape calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tek.pytorch.dropout import dropout_add
from tek.pytorch.fused_functions import Back, Front, mlp, norm_linear
from tek.pytorch.module import checks
from tek.pytorch.norm_function import normalizer
from tek.pytorch.ops.node import Span
from tek.pytorch.ops.wiring import Link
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


class Block(NamedTuple):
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

    def run(self, x: Tensor, slots: Any, kwargs: Any) -> Tensor:
        branch, norm, tap, first, _, activation, second, _, add, parts = self
        gamma: Any = None
        b1, beta, w2 = _bias(self.first_bias), None, None
        inp, w1, dtype = first._operands(x, b1)
        if norm is not None:
            gamma, beta = norm._operands(inp)
        if second is not None:
            w2 = as_weight(second._get("weight"), "weight")
        mixed = (gamma is not None and gamma.dtype is not dtype) or (w2 is not None and w2.dtype is not dtype)
        if mixed and not checks.autocast_type(inp):
            for part in parts:
                x = part.run(x, slots, kwargs)
            return x
        if w2 is not None:
            kind, b2 = activation._kind(), _bias(self.second_bias)
            checks.companion("the second weight", w2, (w2.shape[0], activation._width(w1.shape[0])), inp.device)
            if b2 is not None:
                checks.companion("the second bias", b2, w2.shape[:1], inp.device)
        inp = inp if inp.dtype is dtype else inp.to(dtype)
        if branch is not None:
            slots[branch.outputs[0]] = x
        adds = add is not None and slots[add.inputs[0]] is inp and w2 is not None and w2.shape[0] == w1.shape[1]
        gives = branch is not None and x is inp and not adds
        needed = inp.requires_grad or (gamma is not None and gamma.requires_grad)
        needed = needed or (beta is not None and beta.requires_grad)
        layer = first._layer(inp, tuple(inp.shape)[:-1], needed, w1, b1, dtype)
        front = Front(norm and normalizer(norm._norm(), inp, gamma), layer, tap is not None, gives)
        if w2 is None:
            y, *further = norm_linear(inp, gamma, beta, w1, b1, front, None)
        else:
            last = second._layer(
                inp, layer.lead, layer.x_dtype or layer.weight_dtype or layer.bias_dtype, w2, b2, dtype
            )
            y, *further = mlp(inp, gamma, beta, w1, b1, w2, b2, front, Back(kind, last, adds, False))
        if tap is not None:
            slots[tap.outputs[0]] = further[0]
        if gives and branch is not None:
            slots[branch.outputs[0]] = further[-1]
        return y if add is None or adds else add.op._run(y, slots[add.inputs[0]])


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


def steps(
    links: Sequence[Link], positions: list[int], patterns: Sequence[Any] = (_block, _linear, _dropout)
) -> list[Any]:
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
