"""The all-to-all that turns some tokens of all heads into all tokens of some heads, and back. Tokens come first."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.pytorch.linear_function import first_order
from tek.pytorch.parallel import comm
from tek.pytorch.tensor.base import plain


class Order(NamedTuple):
    """Where the ranks' tokens, one rank after another, are in the whole; and the inverse."""

    places: Tensor
    sources: Tensor


Orders = Sequence[Order | None]


def joined(x: Tensor, order: Order | None) -> Tensor:
    return x if order is None else x.index_select(0, order.sources)


def by_rank(x: Tensor, order: Order | None) -> Tensor:
    return x if order is None else x.index_select(0, order.places)


def _to_heads(group: Any, orders: Orders, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """All are sent before any is awaited, so that one is reordered while the next travels."""
    ranks = group.size()
    shares = (x.unflatten(-2, (ranks, x.shape[-2] // ranks)).movedim(-3, 0).flatten(0, 1) for x in tensors)
    sent = [comm.all_to_all(x, group) for x in shares]
    return tuple(joined(pending.wait(), order) for pending, order in zip(sent, orders, strict=True))


def _to_tokens(group: Any, orders: Orders, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    ranks = group.size()
    sent = [comm.all_to_all(by_rank(x, order), group) for x, order in zip(tensors, orders, strict=True)]
    received = (pending.wait() for pending in sent)
    return tuple(x.unflatten(0, (ranks, len(x) // ranks)).movedim(0, -3).flatten(-3, -2).contiguous() for x in received)


class _Exchange(torch.autograd.Function):
    """Each direction is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, ways: tuple[Any, Any], group: Any, orders: Orders, *tensors: Tensor) -> Any:
        ctx.back = ways[1], group, orders
        return ways[0](group, orders, tensors)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        way, group, orders = ctx.back
        return None, None, None, *way(group, orders, [plain(grad, "the gradient") for grad in grads])


def to_heads(group: Any, orders: Orders, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Of tensors of [tokens, ..., heads, size]."""
    return _Exchange.apply((_to_heads, _to_tokens), group, orders, *tensors)


def to_tokens(group: Any, order: Order | None, x: Tensor) -> Tensor:
    return _Exchange.apply((_to_tokens, _to_heads), group, (order,), x)[0]
