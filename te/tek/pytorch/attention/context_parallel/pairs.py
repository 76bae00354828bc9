"""The attention of one chunk's queries to one chunk's keys, as a call that any backend may take."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.common.context_parallel import band_of, chunks_of
from tek.pytorch.attention.context_parallel.dealing import Chunk, Whole
from tek.pytorch.attention.problem import Inputs
from tek_kernels.attention import expression as ex

_ANY = 2**30
#: As a `score_mod`, since the kernels' own ALiBi measures from a corner.
ALIBI = ex.SCORE - ex.tensor("alibi") * ex.apply("abs", ex.ROW - ex.COLUMN + ex.tensor("diagonal"))


class Span(NamedTuple):
    """Chunk `number` of `chunks`, which has `size` tokens from `start` on in the array that holds it."""

    number: int
    chunks: int
    start: int
    size: int


def spans_of(rank: int, ranks: int, balanced: bool, tokens: int) -> list[Span]:
    """Those of a rank's array of so many tokens."""
    numbers = chunks_of(rank, ranks, balanced)
    size = tokens // len(numbers)
    return [Span(number, ranks * len(numbers), index * size, size) for index, number in enumerate(numbers)]


class Pair(NamedTuple):
    rows: slice  # of this rank's queries
    columns: slice  # of the keys at hand
    positions: slice  # of those keys in a whole dense sequence
    changes: tuple[tuple[str, Any], ...]  # to the call's options
    inputs: Inputs
    packing: tuple[int, int, int] | None = None
    #: Which queries see a key, if some may not and the backend may be cuDNN, which leaves garbage in their log-sums.
    real: Tensor | None = None


def _moved(part: slice, by: int) -> slice:
    return slice(part.start + by, part.stop + by)


def _pair(q: Span, k: Span, rows: slice, columns: slice, window: Any, corner: bool, *rest: Any) -> Pair:
    changes = ("window", window), ("bottom_right", corner)
    return Pair(_moved(rows, q.start), _moved(columns, k.start), _moved(columns, k.number * k.size), changes, *rest)


def _tables(side: str, chunk: Chunk) -> Inputs:
    totals = {f"cu_seqlens_{side}": torch.nn.functional.pad(chunk.lengths.cumsum(0, dtype=torch.int32), (1, 0))}
    return totals if chunk.starts is None else totals | {f"cu_seqlens_{side}_padded": chunk.starts}


class Planner(NamedTuple):
    window: tuple[int, int]
    bottom_right: bool
    alibi: bool
    #: None if every sequence fills its dense array, and the host knows all that matters.
    sides: tuple[Whole, Whole] | None
    aligned: bool  # the queries and the keys are known to have the same lengths and places
    packing: tuple[int, int, int] | None

    def pairs(self, queries: list[Span], keys: list[Span]) -> Iterator[Pair]:
        """Those that the host cannot tell to be all hidden."""
        for q in queries:
            for k in keys:
                if q.size and k.size and (pair := self._ragged(q, k, *self.sides) if self.sides else self._dense(q, k)):
                    yield pair

    def _dense(self, q: Span, k: Span) -> Pair | None:
        shift = (k.size * k.chunks - q.size * q.chunks) * self.bottom_right
        band = band_of(q.size, k.size, q.number * q.size - k.number * k.size + shift, self.window)
        return band and _pair(q, k, *band, {})

    def _corner(self, q: Span, k: Span) -> tuple[tuple[int, int], bool] | None:
        """The pair's window, and whether it is bottom right, if the diagonal is in a corner whatever the lengths."""
        left, right = self.window
        if self.alibi or not (self.aligned or left == right == -1):
            return None
        if left == right == -1 or (q.chunks == k.chunks and k.number < q.number and left < 0):
            return (-1, -1), False
        if q.chunks == k.chunks:
            return (self.window, False) if q.number == k.number else None
        return (self.window, True) if right == 0 else None

    def _ragged(self, q: Span, k: Span, queries: Whole, keys: Whole) -> Pair | None:
        later = self.aligned and q.chunks == k.chunks and k.number > q.number
        if not len(queries.lengths) or (later and self.window[1] == 0):
            return None
        rows, columns = queries.chunk(q.number, q.chunks), keys.chunk(k.number, k.chunks)
        packing = self.packing and (self.packing[0], min(self.packing[1], q.size), min(self.packing[2], k.size))
        whole = slice(0, q.size), slice(0, k.size)
        if (corner := self._corner(q, k)) is None:
            diagonal = rows.first - columns.first + (keys.lengths - queries.lengths) * self.bottom_right
            left, right = (side if 0 <= side < _ANY else _ANY for side in self.window)
            inputs = _tables("q", rows) | _tables("kv", columns)
            inputs["band"] = torch.stack([diagonal - left, diagonal + right], 1)
            inputs |= {"diagonal": diagonal[:, None, None, None]} if self.alibi else {}
            return _pair(q, k, *whole, self.window, False, inputs, packing)
        seen = torch.minimum(columns.lengths, rows.first + rows.lengths) if corner[1] else columns.lengths
        rows, columns = (
            rows._replace(lengths=rows.lengths * (seen > 0)),
            columns._replace(lengths=seen * (rows.lengths > 0)),
        )
        return _pair(q, k, *whole, *corner, _tables("q", rows) | _tables("kv", columns), packing, rows.real(q.size))
