"""Where the sequences of packed rows are: from a segment id for each token to tables of starts and lengths, and back.

A segment is a run of one id that is not 0.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tek.jax.attention import checks
from tek.jax.placement import on_any_mesh, spec_of


class Table(NamedTuple):
    """Each is [batch, segments]. Starts never fall along a row, and a slot that is not used has length 0."""

    starts: jax.Array
    lengths: jax.Array


def _places(x: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, (1,) * (x.ndim - 1) + x.shape[-1:], x.ndim - 1)


def _edges(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which tokens are the first of a segment, and which the last."""
    padded = jnp.pad(ids, [(0, 0)] * (ids.ndim - 1) + [(1, 1)])
    return (ids != 0) & (ids != padded[..., :-2]), (ids != 0) & (ids != padded[..., 2:])


def positions(ids: jax.Array) -> jax.Array:
    """Each token's place in its segment, and 0 for padding."""

    def counted(ids: jax.Array) -> jax.Array:
        place = _places(ids)
        return jnp.where(ids != 0, place - lax.cummax(jnp.where(_edges(ids)[0], place, 0), ids.ndim - 1), 0)

    return on_any_mesh(counted, spec_of(ids), ids)


def run_length_fill(segment_ids: Any) -> jax.Array:
    """The length of each token's segment, and 0 for padding: [1, 1, 0, 2] gives [2, 2, 0, 1]."""
    ids = checks.array("segment_ids", jnp.asarray(segment_ids), checks.INTEGERS)
    if not ids.ndim:
        raise ValueError("segment_ids has shape (); accepted: [..., tokens]")
    return jnp.where(ids != 0, positions(ids) + positions(ids[..., ::-1])[..., ::-1] + 1, 0)


def run_length_fill_flattened(segment_ids_flattened: Any) -> jax.Array:
    """`run_length_fill` of one row."""
    return run_length_fill(segment_ids_flattened)


def make_swa_mask(
    segment_pos_q: Any,
    segment_pos_kv: Any,
    window_size: tuple[int, int] | None = None,
    dtype: Any = jnp.float32,
    segment_ids_q: Any = None,
    segment_ids_kv: Any = None,
) -> jax.Array:
    """[..., 1, queries, keys], with 1 where the window shows a key. With segment ids, its diagonal is bottom right."""
    left, right = checks.window(window_size)
    if (segment_ids_q is None) != (segment_ids_kv is None):
        raise ValueError("one of segment_ids_q and segment_ids_kv is None; accepted: both or neither")
    q, kv = (
        jnp.asarray(place, jnp.int32) - (0 if ids is None else run_length_fill(ids))
        for place, ids in ((segment_pos_q, segment_ids_q), (segment_pos_kv, segment_ids_kv))
    )
    ahead = kv[..., None, None, :] - q[..., None, :, None]
    return ((ahead >= (-math.inf if left < 0 else -left)) & (ahead <= (math.inf if right < 0 else right))).astype(dtype)


def extent(real: jax.Array) -> jax.Array:
    """One more than the last place along the last axis that is True."""
    return jnp.where(real, _places(real) + 1, 0).max(-1, initial=0)


def _runs(ids: jax.Array, slots: int) -> tuple[Table, jax.Array]:
    """The first segments of each row, and their ids."""
    slot = jnp.arange(slots, dtype=jnp.int32)[:, None]
    starts, lasts = ((edge.cumsum(-1)[:, None] <= slot).sum(-1, dtype=jnp.int32) for edge in _edges(ids))
    names = jnp.where(_places(ids)[:, None] == starts[..., None], ids[:, None], 0).sum(-1)
    return Table(starts, jnp.where(names != 0, lasts + 1 - starts, 0)), names


def from_ids(ids_q: jax.Array, ids_kv: jax.Array, slots: int) -> tuple[Table, Table]:
    """Each segment of queries, and the segment of keys with its id. An id that recurs is paired in turn."""
    (q, names_q), (kv, names_kv) = _runs(ids_q, slots), _runs(ids_kv, slots)
    turn_q, turn_kv = (jnp.tril(x[:, :, None] == x[:, None]).sum(-1) for x in (names_q, names_kv))
    paired = (names_q[:, :, None] == names_kv[:, None]) & (turn_q[:, :, None] == turn_kv[:, None])
    return q, Table(*(jnp.where(paired, x[:, None], 0).sum(-1, dtype=jnp.int32) for x in kv))


def _tidy(table: Table, tokens: int) -> tuple[Table, jax.Array]:
    """Give each unused slot the start of the next. Also says which rows' segments overlap or leave the row."""
    used = (table.lengths > 0) & (table.starts >= 0)
    starts = lax.cummin(jnp.where(used, jnp.minimum(table.starts, tokens), tokens), 1, reverse=True)
    limits = jnp.pad(starts[:, 1:], ((0, 0), (0, 1)), constant_values=tokens)
    wrong = (used & (table.lengths > limits - table.starts)).any(1)
    return Table(starts, jnp.where(used, jnp.minimum(table.lengths, limits - starts), 0)), wrong


def tables(inputs: Mapping[str, jax.Array], slots: int, tokens: Sequence[int]) -> tuple[Table, Table, jax.Array]:
    """Those of rows of so many queries and keys, and the rows that they cannot describe."""
    if "ids_q" in inputs:
        given = from_ids(inputs["ids_q"], inputs["ids_kv"], slots)
        crowded = jnp.maximum(*(_edges(inputs[name])[0].sum(-1) for name in ("ids_q", "ids_kv"))) > slots
    else:
        given = Table(inputs["starts_q"], inputs["lengths_q"]), Table(inputs["starts_kv"], inputs["lengths_kv"])
        crowded = jnp.zeros((), bool)
    (q, wrong_q), (kv, wrong_kv) = _tidy(given[0], tokens[0]), _tidy(given[1], tokens[1])
    return q, kv, crowded | wrong_q | wrong_kv


def labels(table: Table, tokens: int, from_end: bool) -> tuple[jax.Array, jax.Array]:
    """For each token, its slot counted from 1 or else 0, and its distance from its segment's start or end."""
    offset = jnp.arange(tokens, dtype=jnp.int32)[:, None] - table.starts[:, None]
    inside = (offset >= 0) & (offset < table.lengths[:, None])
    values = _places(offset) + 1, offset - table.lengths[:, None] * from_end
    slot, place = (jnp.where(inside, x, 0).sum(-1, dtype=jnp.int32) for x in values)
    return slot, place
