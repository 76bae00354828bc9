"""A mixture of experts' router, and the loss that balances its experts."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.arrays import TorchArrays
from tek.pytorch.device import dense
from tek.pytorch.launching import call_of
from tek.pytorch.linear_function import fast_apply, first_order
from tek.pytorch.runner import cached
from tek.pytorch.tensor.base import plain
from tek.pytorch.traced import Result, compilable
from tek_kernels.router import BALANCE, BALANCE_GRADIENT, ROUTER, ROUTER_GRADIENT, Balance, Router, pack_bits

__all__ = [
    "RoutingMapFormat",
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
]

_INDEX_TYPES = torch.int16, torch.int32, torch.int64


class RoutingMapFormat(enum.IntEnum):
    """A boolean for each expert, or a bit: expert e is then bit e % 8 of byte e // 8."""

    BYTEMAP = 0
    BITMAP_U8 = 1


_FORMATS = {key: bool(kind) for kind in RoutingMapFormat for key in (kind.value, kind.name, kind.name.lower())}
_is_compiling = torch.compiler.is_dynamo_compiling


class _Routing:
    """The router's launches on one shape. Finding them costs the host more than running them costs the GPU."""

    def __init__(self, options: tuple[Any, ...], logits: tuple[Any, ...], bias: tuple[Any, ...] | None) -> None:
        self.options, self._logits = Router(*options), logits
        self.forward = call_of(ROUTER, self.options, ("logits", *logits), *([("bias", *bias)] if bias else []))

    @functools.cached_property
    def backward(self) -> Callable[..., list[Tensor]]:
        shape, dtype, device = self._logits
        types = {"grad": torch.float32} if self.options.dense else {"grad": dtype, "routing_map": torch.bool}
        inputs = [(name, shape, own, device) for name, own in ({"logits": dtype} | types).items()]
        return call_of(ROUTER_GRADIENT, self.options, *inputs)


_routing = cached(_Routing)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bias: Tensor | None, routing: _Routing) -> tuple[Tensor, ...]:
        ctx.routing, x = routing, dense(logits)
        results = routing.forward(x) if bias is None else routing.forward(x, dense(bias))
        ctx.save_for_backward(*((x,) if routing.options.dense else (x, results[1])))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        logits, *chosen = ctx.saved_tensors
        return ctx.routing.backward(logits, dense(plain(grad, "the gradient")), *chosen)[0], None, None


_apply_route = fast_apply(_Route)


def _routed(logits: Tensor, bias: Tensor | None, topk: int, *options: Any) -> tuple[Result, ...]:
    *_, whole, indices = options
    probs = Result(logits.shape, torch.float32 if whole else logits.dtype)
    results = probs, Result(logits.shape, torch.bool, smooth=False, saved=not whole)
    return (*results, Result((len(logits), topk), torch.int32, smooth=False)) if indices else results


def _route(logits: Tensor, bias: Tensor | None, *options: Any) -> tuple[Tensor, ...]:
    added = None if bias is None else (bias.shape, bias.dtype, bias.device)
    return _apply_route(logits, bias, _routing(options, (logits.shape, logits.dtype, logits.device), added))


_traced_route = compilable(_routed)(_route)


def _of_tokens(logits: Tensor, bias: Tensor | None, *options: Any) -> tuple[Tensor, ...]:
    """`_route` with any leading dimensions."""
    route = _traced_route if _is_compiling() else _route
    if (logits := plain(logits, "logits")).dim() == 2:
        return route(logits, bias, *options)
    if not logits.dim():
        raise ValueError("logits is a scalar; accepted: [..., experts]")
    results = route(logits[None].flatten(0, -2), bias, *options)
    return (*[x.view(*logits.shape[:-1], x.shape[1]) for x in results],)


def _is_bitmap(routing_map_format: RoutingMapFormat | int | str) -> bool:
    key = routing_map_format if isinstance(routing_map_format, str) else int(routing_map_format)
    if key not in _FORMATS:
        raise ValueError(f"routing_map_format is {routing_map_format!r}; accepted: BYTEMAP, BITMAP_U8")
    return _FORMATS[key]


def _check_indices(indices: Tensor, logits: Tensor, topk: int, bitmap: bool) -> None:
    if bitmap:
        raise ValueError("routing_map_format is BITMAP_U8; accepted with topk_indices: BYTEMAP")
    shape = (*logits.shape[:-1], topk)
    if indices.shape != shape or indices.dtype not in _INDEX_TYPES or indices.device != logits.device:
        raise ValueError(
            f"topk_indices is {indices.dtype} {tuple(indices.shape)} on {indices.device}; "
            f"accepted: int16, int32 or int64 {shape} on {logits.device}"
        )


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: RoutingMapFormat | int | str = RoutingMapFormat.BYTEMAP,
    topk_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's weights for its `topk` experts, like `logits` [..., experts] and zero elsewhere, and which they are.

    "softmax" is taken over the chosen logits or, with `use_pre_softmax`, over all. "sigmoid" and "sqrtsoftplus" choose
    by score + `expert_bias`, and weight by the score, over the sum of the chosen if there are several. With
    `num_groups`, only experts of the best `group_topk` groups are chosen. `topk_indices` [..., topk] is filled with the
    experts, best first, and returned in place of the map.
    """
    bitmap = _is_bitmap(routing_map_format)
    if expert_bias is not None:
        if score_function == "softmax":
            raise ValueError("expert_bias is given with softmax; accepted: None, or sigmoid or sqrtsoftplus")
        expert_bias = plain(expert_bias, "expert_bias")
    if topk_indices is not None:
        _check_indices(topk_indices, logits, topk, bitmap)
    groups = (num_groups or 0, group_topk) if group_topk is not None and group_topk > 0 else (0, 0)
    scale = 1.0 if scaling_factor is None else float(scaling_factor)
    options = topk, score_function, bool(use_pre_softmax), *groups, scale, False, topk_indices is not None
    results = _of_tokens(logits, expert_bias, *options)
    if topk_indices is not None:
        return results[0], topk_indices.copy_(results[2])
    return results[0], pack_bits(TorchArrays(logits.device), results[1]) if bitmap else results[1]


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor,
    topk: int,
    score_function: str,
    routing_map_format: RoutingMapFormat | int | str = RoutingMapFormat.BYTEMAP,
) -> tuple[Tensor, Tensor]:
    """The map of each token's `topk` experts, with no groups or bias, and all its FP32 scores, which sum to 1."""
    bitmap = _is_bitmap(routing_map_format)
    scores, chosen = _of_tokens(logits, None, topk, score_function, False, 0, 0, 1.0, True, False)
    return pack_bits(TorchArrays(logits.device), chosen) if bitmap else chosen, scores


class _Balancing:
    """As `_Routing`. The inputs are `probs`, `counts` and perhaps `total`."""

    def __init__(self, factor: float, *inputs: tuple[Any, ...]) -> None:
        self._inputs = [(name, *x) for name, x in zip(("probs", "counts", "total"), inputs, strict=False)]
        self._options = Balance(factor, inputs[0][0][0])
        self.forward = call_of(BALANCE, self._options, *self._inputs)

    @functools.cached_property
    def backward(self) -> Callable[..., list[Tensor]]:
        (_, _, *kind), *others = self._inputs
        return call_of(BALANCE_GRADIENT, self._options, ("upstream", (1,), *kind), *others)


_balancing = cached(_Balancing)


class _Balance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, factor: float, *inputs: Tensor) -> Tensor:
        ctx.balancing = balancing = _balancing(factor, *[(x.shape, x.dtype, x.device) for x in inputs])
        probs, *counts = map(dense, inputs)
        ctx.save_for_backward(*counts)
        # In place, since autograd forbids changing a view that a function returned, and callers do scale their loss.
        return balancing.forward(probs, *counts)[0].resize_(())

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        counts = ctx.saved_tensors
        return None, ctx.balancing.backward(dense(grad), *counts)[0], *[None] * len(counts)


_apply_balance = fast_apply(_Balance)


def _balance(probs: Tensor, counts: Tensor, total: int | Tensor, experts: int, topk: int, coeff: float) -> Tensor:
    if probs.dim() != 2:
        raise ValueError(f"probs has shape {tuple(probs.shape)}; accepted: [tokens, experts]")
    if topk < 1:
        raise ValueError(f"topk is {topk}; accepted: 1 or more")
    factor = experts * coeff / topk
    if isinstance(total, Tensor):
        total = total.to(probs.device, non_blocking=True).reshape(-1)
        return _apply_balance(factor, probs, counts, total)
    if total < min(probs.shape[0], 1):
        raise ValueError(f"total_num_tokens is {total}; accepted: 1 or more")
    return _apply_balance(factor / (total or 1) ** 2, probs, counts)


_traced_balance = compilable(lambda probs, *_: Result((), probs.dtype))(_balance)


def fused_moe_aux_loss(
    probs: Tensor, tokens_per_expert: Tensor, total_num_tokens: int | Tensor, num_experts: int, topk: int, coeff: float
) -> Tensor:
    """num_experts·coeff / (topk·total_num_tokens²) · Σ probs·tokens_per_expert, a scalar of the type of `probs`.

    `probs` may have several columns for each expert, as for a loss per sequence. Only it gets a gradient.
    """
    probs, counts = plain(probs, "probs"), plain(tokens_per_expert, "tokens_per_expert")
    return (_traced_balance if _is_compiling() else _balance)(probs, counts, total_num_tokens, num_experts, topk, coeff)
