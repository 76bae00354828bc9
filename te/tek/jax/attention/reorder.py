"""The orders of tokens that give context-parallel ranks equal shares of causal attention."""

from typing import Any

import jax
import jax.numpy as jnp

from tek.common.token_order import Order
from tek.jax.attention import checks
from tek.jax.attention.kinds import ReorderStrategy, member
from tek.jax.placement import on_any_mesh, spec_of


def _reorder(tensor: Any, strategy: Any, cp_size: Any, seq_dim: Any, stripe_size: Any, inverse: bool) -> jax.Array:
    striped = member(ReorderStrategy, "strategy", strategy) is ReorderStrategy.Striped
    x, ranks = jnp.asarray(tensor), checks.count("cp_size", cp_size)
    if seq_dim not in range(-x.ndim, x.ndim):
        raise ValueError(f"seq_dim is {seq_dim!r}; accepted: an axis of the tensor, whose shape is {x.shape}")
    if stripe_size is not None and not striped:
        raise ValueError(f"stripe_size is {stripe_size!r}; accepted: None, with {strategy}")
    stripe = 1 if stripe_size is None else checks.count("stripe_size", stripe_size)
    if ranks == 1:
        return x
    axis, multiple = seq_dim % x.ndim, ranks * (stripe if striped else 2)
    if x.shape[axis] % multiple:
        raise ValueError(f"tensor has {x.shape[axis]} tokens along seq_dim; accepted: a multiple of {multiple}")
    # The sequence is dealt in rounds, each of which gives every rank one chunk.
    rounds, chunk = (x.shape[axis] // multiple, stripe) if striped else (2, x.shape[axis] // multiple)
    grid = (ranks, rounds) if inverse else (rounds, ranks)

    def dealt(x: jax.Array) -> jax.Array:
        parts = x.reshape(*x.shape[:axis], *grid, chunk, *x.shape[axis + 1 :])
        parts = parts.swapaxes(axis, axis + 1) if inverse else parts
        if not striped:
            first, second = jnp.split(parts, 2, axis)
            parts = jnp.concatenate([first, jnp.flip(second, axis + 1)], axis)
        return (parts if inverse else parts.swapaxes(axis, axis + 1)).reshape(x.shape)

    return on_any_mesh(dealt, spec_of(x), x)


def _by_order(x: jax.Array, order: Order, inverse: bool) -> jax.Array:
    strategy = ReorderStrategy.Striped if order.stripe else ReorderStrategy.DualChunkSwap
    return _reorder(x, strategy, order.ranks, 1, order.stripe or None, inverse) if order.stripe or order.swapped else x


def in_rank_order(x: jax.Array, order: Order) -> jax.Array:
    """Of an array [batch, tokens, ...] of all ranks."""
    return _by_order(x, order, False)


def in_sequence_order(x: jax.Array, order: Order) -> jax.Array:
    return _by_order(x, order, True)


def reorder_causal_load_balancing(
    tensor: Any, strategy: ReorderStrategy, cp_size: int, seq_dim: int, stripe_size: int | None = None
) -> jax.Array:
    """Put each rank's tokens together: chunks i and 2 `cp_size` - 1 - i, or every `cp_size`th stripe from i on."""
    return _reorder(tensor, strategy, cp_size, seq_dim, stripe_size, inverse=False)


def inverse_reorder_causal_load_balancing(
    tensor: Any, strategy: ReorderStrategy, cp_size: int, seq_dim: int, stripe_size: int | None = None
) -> jax.Array:
    return _reorder(tensor, strategy, cp_size, seq_dim, stripe_size, inverse=True)
