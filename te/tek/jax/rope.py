"""Rotary position embedding, alone or with the split of a projection into queries, keys and values."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tek.jax import manual
from tek.jax.autodiff import first_order
from tek.jax.runner import Results, run
from tek_kernels.rope import ROPE_MERGE, ROPE_SPLIT, Rope


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _split(rope: Rope, qkv: jax.Array, tables: dict[str, jax.Array]) -> Results:
    return run(ROPE_SPLIT, rope, qkv=qkv, **tables)


_split.defvjp(
    lambda rope, qkv, tables: (run(ROPE_SPLIT, rope, qkv=first_order(qkv), **tables), tables),
    lambda rope, tables, grads: (run(ROPE_MERGE, rope, **first_order(grads), **tables)["qkv"], None),
)


def split(rope: Rope, qkv: jax.Array, freqs: Any) -> Results:
    """`q`, and with KV groups `k` and `v`. `freqs` is float32[positions, rotated channels], or None."""
    names = () if freqs is None else ("q_freqs", "k_freqs")[: 1 + bool(rope.groups)]
    tables = {name: lax.stop_gradient(jnp.asarray(freqs, jnp.float32)) for name in names}
    return _split(rope, manual.vary(qkv, manual.varying(tables)), tables)


def rotate(x: jax.Array, freqs: jax.Array, interleaved: bool = False, batch_first: bool = True) -> jax.Array:
    """Rotate x[batch, sequence, heads, width], or x[sequence, batch, heads, width], by the angles `freqs`."""
    if x.ndim != 4:
        raise ValueError(f"x has shape {x.shape}; accepted: [batch and sequence, heads, width]")
    rope = Rope(x.shape[2], x.shape[3], tensor_format="bshd" if batch_first else "sbhd", interleaved=interleaved)
    return split(rope, x.reshape(*x.shape[:2], rope.packed_width), freqs)["q"]
