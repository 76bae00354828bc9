"""`fused_attn`'s arguments for context parallelism, and the cases that cannot be divided by tokens."""

import math
from dataclasses import replace
from typing import Any

import jax
from jax import lax

from tek.common.token_order import Order
from tek.jax.attention import checks
from tek.jax.attention.function import Outputs, attention
from tek.jax.attention.kinds import CPStrategy, member
from tek.jax.attention.reorder import in_rank_order, in_sequence_order
from tek.jax.attention.settings import Context, Named, Settings
from tek.jax.placement import on_any_mesh, spec_of
from tek.jax.private import legacy_mesh
from tek.jax.sharding import axis_names
from tek_kernels import choices


def context_of(q: jax.Array, packed: bool, strategy: Any, balanced: Any, axis: Any, stripe_size: Any) -> Context | None:
    """None if the axis has one device, or is not in the mesh."""
    ring = member(CPStrategy, "context_parallel_strategy", strategy) is CPStrategy.RING
    stripe = int(packed) if stripe_size is None else checks.count("stripe_size", stripe_size)
    axis = tuple(axis) if isinstance(axis, list) else axis
    if not isinstance(axis, str | tuple | None):
        raise TypeError(f"context_parallel_axis is {axis!r}; accepted: the name of a mesh axis, or a tuple of names")
    mesh = jax.sharding.get_abstract_mesh()
    sizes = {**jax.typeof(q).sharding.mesh.shape, **legacy_mesh().shape, **mesh.shape}
    if not (axes := tuple(name for name in axis_names(axis) if sizes.get(name, 1) > 1)):
        return None
    if len(manual := {name in mesh.manual_axes for name in axes}) > 1:
        raise ValueError(f"context_parallel_axis is {axis!r}; accepted: axes of which shard_map has all or none")
    ranks = math.prod(sizes[name] for name in axes)
    return Context(axes, Order(ranks, not stripe, stripe) if balanced else Order(ranks), ring, manual.pop())


def _why_whole(settings: Settings, inputs: Named, order: Order, held: int) -> str:
    """`held` is how many ranks' tokens the arrays hold."""
    lengths = [inputs[name].shape[1] * order.ranks // held for name in "qk"]
    uneven = any(length % order.multiple for length in lengths)
    if uneven and order != Order(order.ranks):
        accepted = f"multiples of {order.multiple}, with context_parallel_causal_load_balanced"
        raise ValueError(f"qkv has {lengths[0]} queries and {lengths[1]} keys; accepted: {accepted}")
    reasons = {
        "a bias": "bias" in inputs,
        "a mask that is an array": "mask" in inputs,
        "a score_mod": settings.options.score_mod or settings.options.score_grad,
        "dropout": settings.options.dropout,
        "segment ids in a BSHD layout": "ids_q" in inputs and not settings.slots,
        "tokens that the axis does not divide": uneven or not (inputs["q"].size and inputs["k"].size),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def attend_in_context(settings: Settings, inputs: Named, context: Context) -> Outputs:
    order, ids = context.order, [name for name in inputs if name.startswith("ids_")]
    reason = _why_whole(settings, inputs, order, 1 if context.manual else order.ranks)
    if context.manual:
        if reason:
            raise NotImplementedError(f"attention has {reason}; accepted: that, unless shard_map divides the context")
        inputs = inputs | {name: lax.all_gather(inputs[name], context.axes, axis=1, tiled=True) for name in ids}
    if not reason:
        return attention(replace(settings, context=context), inputs)
    choices.record("jax", "context-parallel attention", "gathered tokens", f"it has {reason}", slow=True)
    out, top = attention(settings, inputs | {name: in_sequence_order(inputs[name], order) for name in (*"qkv", *ids)})
    return on_any_mesh(lambda x: in_rank_order(x, order), spec_of(inputs["q"]), out), top
