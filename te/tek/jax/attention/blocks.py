"""One shard's view of context-parallel attention: the calls of plain attention that its queries make."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tek.common.token_order import Band, Meeting, Piece, band_between, schedule
from tek.jax.attention import segments
from tek.jax.attention.reorder import in_sequence_order
from tek.jax.attention.settings import Named, Settings
from tek_kernels.attention import expression as ex


def _exactly_between_stripes(piece: Piece) -> ex.Expr:
    """Hides what the band between two striped pieces lets through, though their positions are too far apart."""

    def position(place: ex.Expr) -> ex.Expr:
        return place * piece.step - ex.apply("mod", place, piece.run) * (piece.step - 1)

    ahead = position(ex.COLUMN + ex.tensor("first_kv")) - position(ex.ROW + ex.tensor("first_q"))
    inside = ex.apply("and", ex.apply("ge", ahead, ex.tensor("least")), ex.apply("le", ahead, ex.tensor("most")))
    return ex.apply("where", inside, ex.SCORE, -math.inf)


class Shard:
    """The inputs hold this shard's q, k and v, and the lengths or ids of all tokens."""

    def __init__(self, settings: Settings, inputs: Named) -> None:
        assert settings.context is not None
        self.settings, self.order, self.axes = settings, settings.context.order, settings.context.axes
        self.rank, self.tokens = lax.axis_index(self.axes), (inputs["q"].shape[1], inputs["k"].shape[1])
        options, whole = settings.options, [count * self.order.ranks for count in self.tokens]
        self.described, self.wrong = "lengths_q" in inputs or bool(settings.slots), None
        if settings.slots:
            ids = {name: in_sequence_order(x, self.order) for name, x in inputs.items() if name.startswith("ids_")}
            *self.tables, self.wrong = segments.tables(inputs | ids, settings.slots, whole)
        else:
            zeros = jnp.zeros(len(inputs["q"]), jnp.int32)
            lengths = (
                jnp.clip(zeros + inputs.get(f"lengths_{s}", n), 0, n) for s, n in zip(("q", "kv"), whole, strict=True)
            )
            self.tables = [segments.Table(zeros, x) for x in lengths]
        (q, kv), (left, right) = self.tables, (side if side >= 0 else sum(whole) for side in options.window)
        diagonal = kv.starts - q.starts + (kv.lengths - q.lengths) * options.bottom_right
        self.seen: Band = diagonal - left, diagonal + right
        fixed = not (settings.slots or (self.described and options.bottom_right))
        shift = (whole[1] - whole[0]) * options.bottom_right
        self.steps = schedule(self.order, self.tokens, (shift - left, shift + right) if fixed else None)

    def own(self, by_rank: tuple[Any, ...]) -> Any:
        """This rank's entry, which is a constant where all ranks agree."""
        return by_rank[0] if len(set(by_rank)) == 1 else jnp.asarray(by_rank)[self.rank]

    def part(self, x: jax.Array, by_rank: tuple[int, ...], axis: int = 1) -> jax.Array:
        length = x.shape[axis] // self.order.pieces
        return lax.dynamic_slice_in_dim(x, self.own(by_rank) * length, length, axis)

    def put(self, x: jax.Array, part: jax.Array, by_rank: tuple[int, ...], axis: int = 1) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(x, part, self.own(by_rank) * part.shape[axis], axis)

    def call(self, distance: int, meeting: Meeting) -> tuple[Settings, Named]:
        """The settings of a meeting's call, and the inputs that say which of its scores are seen."""
        source = (self.rank - distance) % self.order.ranks
        q = self.order.piece(self.rank, self.own(meeting.q), self.tokens[0])
        kv = self.order.piece(source, self.own(meeting.kv), self.tokens[1])
        inputs, firsts = Named(), []
        for side, piece, table in zip(("q", "kv"), (q, kv), self.tables, strict=True):
            firsts.append(piece.before(jnp, table.starts))
            if self.described:
                inputs[f"lengths_{side}"] = piece.before(jnp, table.starts + table.lengths) - firsts[-1]
            if self.settings.slots:
                inputs[f"starts_{side}"] = firsts[-1]
        options = replace(self.settings.options, window=meeting.window or (-1, -1), bottom_right=False, rounded=False)
        if meeting.window is None and self.settings.options.window != (-1, -1):
            band = jnp.stack(band_between(q, kv, self.seen), -1) - (firsts[1] - firsts[0])[..., None]
            inputs["band"] = jnp.where(self.own(meeting.live), band, jnp.array([1, 0])).astype(jnp.int32)
            if q.run > 1:
                values = *firsts, *(edge - (kv.first - q.first) for edge in self.seen)
                names = "first_q", "first_kv", "least", "most"
                inputs |= {name: x.reshape(-1, 1, 1, 1) for name, x in zip(names, values, strict=True)}
                options = replace(options, score_mod=_exactly_between_stripes(q))
        return replace(self.settings, options=options, context=None), inputs
