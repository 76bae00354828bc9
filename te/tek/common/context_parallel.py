"""Which chunks of a sequence a context-parallel rank holds, and what one chunk's queries see of another's keys."""

import math
from typing import NamedTuple


def chunks_of(rank: int, ranks: int, balanced: bool) -> tuple[int, ...]:
    """Of a sequence cut into as many chunks as all ranks hold. An early and a late one even out causal work."""
    return (rank, 2 * ranks - 1 - rank) if balanced else (rank,)


class Band(NamedTuple):
    """Queries and keys that each see, or are seen by, some of the others, with a mask as attention takes it."""

    rows: slice
    columns: slice
    window: tuple[int, int]
    bottom_right: bool


def band_of(queries: int, keys: int, diagonal: int, window: tuple[int, int]) -> Band | None:
    """Query i has its diagonal at key i + `diagonal`, which may be outside the keys. None if it is all hidden.

    What is left after trimming always has its diagonal in a corner, so any backend can take it.
    """
    low = diagonal - window[0] if window[0] >= 0 else -math.inf
    high = diagonal + window[1] if window[1] >= 0 else math.inf
    rows = range(int(max(0, -high)), int(min(queries, keys - low)))
    columns = range(int(max(0, low)), int(min(keys, queries + high)))
    if not rows or not columns:
        return None
    left, right = columns.start - rows.start - low, high + rows.start - columns.start
    corner = 0 < right == len(columns) - len(rows)
    moved = len(columns) - len(rows) if corner else 0
    left = left + moved if left < len(rows) - 1 else -1
    right = right - moved if right < len(columns) - 1 else -1
    return Band(slice(rows.start, rows.stop), slice(columns.start, columns.stop), (int(left), int(right)), corner)
