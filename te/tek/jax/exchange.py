"""Move rows between the shards of an expert axis, inside `shard_map`.

Each shard holds its rows sorted by expert, and every shard knows every count. So a run of rows can go straight to its
place at the receiver, where rows lie by expert and then by sender, and nothing is sorted twice.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tek.jax import manual
from tek.jax.autodiff import first_order

Axes = tuple[str, ...]


class Runs(NamedTuple):
    """The arguments of `jax.lax.ragged_all_to_all` that describe one shard's runs of rows."""

    input_offsets: jax.Array
    send_sizes: jax.Array
    output_offsets: jax.Array
    recv_sizes: jax.Array


class Traffic(NamedTuple):
    """One shard's part in an exchange and in the return trip."""

    out: Runs
    back: Runs
    sizes: jax.Array  # the rows of each local expert that fit, padding included
    wanted: jax.Array  # the capacity that would have held them all


def starts_of(sizes: jax.Array, axis: int = 0) -> jax.Array:
    return jnp.cumsum(sizes, axis, sizes.dtype) - sizes


def plan_traffic(counts: jax.Array, shard: jax.Array | int, capacity: int, alignment: int = 1) -> Traffic:
    """For counts[sender, expert]. Rows that would lie past the receiver's `capacity` are not sent."""
    shards = len(counts)
    sources = starts_of(counts, 1).reshape(shards, shards, -1)
    counts = counts.reshape(sources.shape)  # [sender, receiver, local expert]
    padded = (counts.sum(0, counts.dtype) + alignment - 1) // alignment * alignment
    firsts = starts_of(padded, 1)
    places = jnp.minimum(firsts[None] + starts_of(counts), capacity)
    kept = jnp.minimum(counts, capacity - places)
    sent, received = ([jnp.take(x, shard, axis).reshape(-1) for x in (sources, kept, places)] for axis in (0, 1))
    return Traffic(
        Runs._make([*sent, received[1]]),
        Runs._make([*received[::-1], sent[1]]),
        jnp.clip(capacity - firsts, 0, padded)[shard],
        padded[shard].sum(dtype=counts.dtype),
    )


def _ragged(axes: Axes, x: jax.Array, output: jax.Array, runs: Runs) -> jax.Array:
    return lax.ragged_all_to_all(x, output, *runs, axis_name=axes)


def _padded(axes: Axes, x: jax.Array, output: jax.Array, runs: Runs) -> jax.Array:
    """The same by a dense all-to-all, in which each pair of shards has room for the most that it could exchange."""
    slots = jnp.arange(min(len(x), len(output)), dtype=jnp.int32)

    def rows(offsets: jax.Array, sizes: jax.Array) -> jax.Array:
        """Where one peer's slots lie. Unused ones lie past the end of both arrays."""
        run = jnp.minimum(
            jnp.searchsorted(starts_of(sizes) + sizes, slots, "right", method="compare_all"), len(sizes) - 1
        )
        return jnp.where(
            slots < sizes.sum(dtype=jnp.int32), (offsets - starts_of(sizes))[run] + slots, len(x) + len(output)
        )

    sources, sent, targets, received = (part.reshape(lax.axis_size(axes) if axes else 1, -1) for part in runs)
    parcels = x.at[jax.vmap(rows)(sources, sent)].get(mode="fill", fill_value=0)
    if axes:
        parcels, targets = lax.all_to_all((parcels, targets), axes, 0, 0, tiled=True)
    return output.at[jax.vmap(rows)(targets, received)].set(parcels, mode="drop")


def _send(axes: Axes, x: jax.Array, runs: Runs, rows: int, fill: float) -> jax.Array:
    output = manual.vary(jnp.full((rows, *x.shape[1:]), fill, x.dtype), manual.varying(x, runs))
    if not (x.size and rows):
        return output
    if not axes:
        return _padded(axes, x, output, runs)
    ragged, padded = (functools.partial(way, axes) for way in (_ragged, _padded))
    return lax.platform_dependent(x, output, runs, cuda=ragged, default=padded)  # the CPU has no ragged collective


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _exchange(axes: Axes, rows: tuple[int, int], fill: float, x: jax.Array, out: Runs, back: Runs) -> jax.Array:
    return _send(axes, x, out, rows[1], fill)


_exchange.defvjp(
    lambda axes, rows, fill, x, out, back: (_send(axes, x, out, rows[1], fill), back),
    lambda axes, rows, _, back, grad: (_send(axes, first_order(grad), back, rows[0], 0.0), None, None),
)


def exchange(x: jax.Array, out: Runs, back: Runs, axes: Axes, rows: int, fill: float = 0.0) -> jax.Array:
    """`rows` rows that hold what the shards sent along `out`, and `fill` elsewhere. The gradient goes along `back`."""
    return _exchange(axes, (len(x), rows), fill, manual.vary(x, manual.varying(out)), out, back)
