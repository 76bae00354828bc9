"""`SequenceDescriptor`, and the inputs of a call that it or a mask stands for."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tek.jax.attention import checks, segments
from tek.jax.attention.kinds import AttnMaskType, QKVLayout, member

Pair = tuple[Any, Any]
Inputs = dict[str, jax.Array]
SIDES = ("q", "kv")


def _pair(name: str, value: Any) -> Pair:
    """For the queries and the keys. One array stands for both."""
    both = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2 or not all(hasattr(x, "shape") for x in both):
        raise TypeError(f"{name} is {value!r}; accepted: an array, or a pair of them for the queries and the keys")
    return both


@jax.tree_util.register_pytree_node_class
class SequenceDescriptor:
    """Where the sequences of a batch are. Each field is None or a pair of arrays, for the queries and the keys."""

    def __init__(
        self, seqlens: Any = None, seq_offsets: Any = None, segment_ids: Any = None, segment_pos: Any = None
    ) -> None:
        # JAX rebuilds a pytree around leaves of any kind, so the checks wait until it is used.
        self.seqlens, self.seq_offsets = seqlens, seq_offsets
        self.segment_ids, self.segment_pos = segment_ids, segment_pos

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (self.seqlens, self.seq_offsets, self.segment_ids, self.segment_pos), None

    @classmethod
    def tree_unflatten(cls, aux_data: None, children: Any) -> "SequenceDescriptor":
        return cls(*children)

    @classmethod
    def from_seqlens(cls, seqlens: Any) -> "SequenceDescriptor":
        """One sequence at the start of each row. Lengths are [batch]."""
        return cls(seqlens=_pair("seqlens", seqlens))

    @classmethod
    def from_seqlens_and_offsets(cls, seqlens: Any, seq_offsets: Any) -> "SequenceDescriptor":
        """Lengths [batch, segments] and starts within the row [batch, segments + 1], with -1 where there are fewer."""
        return cls(seqlens=_pair("seqlens", seqlens), seq_offsets=_pair("seq_offsets", seq_offsets))

    @classmethod
    def from_segment_ids_and_pos(cls, segment_ids: Any, segment_pos: Any = None) -> "SequenceDescriptor":
        """Each token's segment, 0 for padding, and its place in it: both [batch, tokens]."""
        ids = _pair("segment_ids", segment_ids)
        if segment_pos is None:
            segment_pos = [segments.positions(checks.array("segment_ids", x, checks.INTEGERS)) for x in ids]
        return cls(segment_ids=ids, segment_pos=_pair("segment_pos", segment_pos))

    def get_seqlens_and_offsets(
        self, attn_mask_type: AttnMaskType, qkv_layout: QKVLayout, window_size: Any, max_segments_per_seq: int
    ) -> tuple[Any, Any]:
        """The pair of lengths and the pair of offsets. The mask and the window change neither."""
        ids = self._field("segment_ids")
        if ids is None:
            return self.seqlens, self.seq_offsets
        if not member(QKVLayout, "qkv_layout", qkv_layout).is_thd():
            return tuple((x != 0).sum(-1, dtype=jnp.int32) for x in ids), None
        tables = segments.from_ids(*ids, checks.count("max_segments_per_seq", max_segments_per_seq))
        lengths, starts = ([jnp.where(table.lengths > 0, table[i], -1) for table in tables] for i in (1, 0))
        return tuple(lengths), tuple(jnp.pad(x, ((0, 0), (0, 1)), constant_values=-1) for x in starts)

    def _field(self, name: str) -> Pair | None:
        if getattr(self, name) is None:
            return None
        q, kv = (checks.array(name, x, checks.INTEGERS).astype(jnp.int32) for x in _pair(name, getattr(self, name)))
        return q, kv


def _expect_shapes(name: str, pair: Pair, fits: bool, accepted: str) -> None:
    if not fits:
        raise ValueError(f"{name} have shapes {pair[0].shape} and {pair[1].shape}; accepted: {accepted}")


def _of_ids(descriptor: SequenceDescriptor, ids: Pair, scores: tuple[int, ...], slots: int) -> Inputs:
    batch, _, *tokens = scores
    wanted = [(batch, count) for count in tokens]
    for name, pair in (("segment_ids", ids), ("segment_pos", descriptor._field("segment_pos") or ids)):
        _expect_shapes(name, pair, [x.shape for x in pair] == wanted, "{} and {}".format(*wanted))
    for x in _pair("segment_ids", descriptor.segment_ids) * bool(slots):
        if not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True):
            known = np.asarray(x)
            if (needed := ((known != 0) & (np.diff(known, prepend=0) != 0)).sum(1).max(initial=0)) > slots:
                raise ValueError(f"max_segments_per_seq is {slots}; accepted: {needed} or more, for these segment_ids")
    return {f"ids_{side}": x for side, x in zip(SIDES, ids, strict=True)}


def _end_to_end(lengths: jax.Array) -> jax.Array:
    return jnp.pad(jnp.maximum(lengths, 0).cumsum(1, jnp.int32), ((0, 0), (1, 0)))


def _of_lengths(lengths: Pair, offsets: Pair | None, batch: int, packed: bool) -> Inputs:
    if not packed:
        _expect_shapes("seqlens", lengths, all(x.shape in ((batch,), (batch, 1)) for x in lengths), f"({batch},)")
        if offsets is not None:
            raise ValueError("seq_offsets are given with a BSHD layout; accepted: a THD qkv_layout, or seqlens alone")
        return {f"lengths_{side}": x.reshape(batch) for side, x in zip(SIDES, lengths, strict=True)}
    q, kv = tables = tuple(x[:, None] if x.ndim == 1 else x for x in lengths)
    fits = q.shape == kv.shape and q.ndim == 2 and len(q) == batch and q.shape[1] > 0
    _expect_shapes("seqlens", lengths, fits, f"({batch}, segments) for both")
    slots = q.shape[1]
    offsets = offsets or (_end_to_end(q), _end_to_end(kv))
    fits = all(x.shape in ((batch, slots), (batch, slots + 1)) for x in offsets)
    _expect_shapes("seq_offsets", offsets, fits, f"{(batch, slots + 1)} or {(batch, slots)}")
    inputs = {f"lengths_{side}": x for side, x in zip(SIDES, tables, strict=True)}
    return inputs | {f"starts_{side}": x[:, :slots] for side, x in zip(SIDES, offsets, strict=True)}


def _of_mask(mask: Any, scores: tuple[int, ...]) -> Inputs:
    """The lengths end where the mask hides all the rest. They place a bottom-right diagonal, and save work."""
    if getattr(mask, "ndim", 0) == 5 and mask.shape[1] == 1:  # MaxText's has an axis for the groups of heads
        mask = mask[:, 0]
    hidden = checks.like_scores("the mask", mask, ("bool", *checks.INTEGERS, *checks.FLOATS), scores).astype(bool)
    inputs = {"mask": hidden}
    for side, tokens, others in zip(SIDES, scores[2:], ((1, 3), (1, 2)), strict=True):
        real = (~hidden).any(others)
        lengths = segments.extent(real) * (1 if real.shape[1] == tokens else tokens)
        inputs[f"lengths_{side}"] = jnp.broadcast_to(lengths, scores[:1])
    return inputs


def inputs_of(descriptor: Any, scores: tuple[int, ...], slots: int) -> Inputs:
    """`scores` is [batch, heads, queries, keys], and `slots` the most segments in a packed row, or 0 for BSHD."""
    if not isinstance(descriptor, SequenceDescriptor):
        if descriptor is not None and not hasattr(descriptor, "shape"):
            accepted = "a SequenceDescriptor, a mask or None"
            raise TypeError(f"sequence_descriptor is a {type(descriptor).__name__}; accepted: {accepted}")
        return {} if descriptor is None else _of_mask(descriptor, scores)
    if ids := descriptor._field("segment_ids"):
        return _of_ids(descriptor, ids, scores, slots)
    if lengths := descriptor._field("seqlens"):
        return _of_lengths(lengths, descriptor._field("seq_offsets"), scores[0], slots > 0)
    raise ValueError("sequence_descriptor is empty; accepted: one with seqlens or segment_ids, or None")
