"""Which tokens a program works on, and which tiles of the other side it meets."""

from collections.abc import Iterator

import triton
import triton.language as tl

from tek_kernels.attention import arguments
from tek_kernels.worker import INTERPRETER_PROCESS

SECTION = tl.constexpr(arguments.SECTION)


def _interpreted_range(start: tl.tensor, stop: tl.tensor) -> Iterator[tl.tensor]:
    index = stop * 0 + start
    while index < stop:
        yield index
        index += 1


#: The interpreter's `range` takes no run-time bound.
between = _interpreted_range if INTERPRETER_PROCESS else tl.range


@triton.jit
def _start(side: tl.tuple, sequence: tl.tensor) -> tl.tensor:
    """Of a packed sequence. Number -1 is an empty one that owns any tokens before the first."""
    table = side.offsets if side.padded is None else side.padded
    return tl.minimum(tl.maximum(tl.load(table + sequence, mask=sequence >= 0, other=0), 0), side.tokens)


@triton.jit
def span_of(side: tl.tuple, sequence: tl.tensor, batch: tl.tensor) -> tl.tuple:
    """A sequence's first token, its length, and its length with the padding after it. Never beyond the array."""
    start, room, owned = sequence * 0, side.tokens, side.tokens
    if side.packed:
        start = _start(side, sequence)
        room = _start(side, sequence + 1) - start
        owned = tl.where(sequence == batch - 1, side.tokens - start, room)
    length = room
    if side.lengths is not None:
        length = tl.load(side.lengths + tl.maximum(sequence, 0), mask=sequence >= 0, other=0)
    elif side.offsets is not None:
        length = tl.load(side.offsets + sequence + 1) - tl.load(side.offsets + tl.maximum(sequence, 0))
    return start, tl.maximum(tl.minimum(length, room), 0), owned


@triton.jit
def _tiles(side: tl.tuple, batch: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Packed sequence i has the tiles from start // TILE + i + 1 on: enough for any lengths, with none read back."""
    return side.tokens // TILE + batch + 1 if side.packed else tl.cdiv(side.tokens, TILE)


@triton.jit
def locate(
    index: tl.tensor, side: tl.tuple, batch: tl.tensor, TILE: tl.constexpr, LAST_FIRST: tl.constexpr
) -> tl.tuple:
    """The sequence and head of the tile with this number, and its place in that sequence, perhaps beyond the end."""
    tiles = _tiles(side, batch, TILE)
    lanes = side.heads if side.packed else batch * side.heads
    before = index // tiles // SECTION * SECTION
    rest, width = index - before * tiles, tl.minimum(lanes - before, SECTION)
    tile, lane = rest // width, before + rest % width
    if LAST_FIRST:
        tile = tiles - 1 - tile
    sequence = lane // side.heads
    if side.packed:
        sequence, beyond = sequence - 1, batch
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = _start(side, middle) // TILE + middle < tile
            sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
        tile -= _start(side, sequence) // TILE + sequence + 1
    return sequence, lane % side.heads, tile * TILE


@triton.jit
def granule_of(
    side: tl.tuple, batch: tl.tensor, sequence: tl.tensor, head: tl.tensor, start: tl.tensor, GRANULE: tl.constexpr
) -> tl.tensor:
    """Where a head of a sequence starts in scratch memory, in granules."""
    lane = head if side.packed else sequence * side.heads + head
    return lane.to(tl.int64) * _tiles(side, batch, GRANULE) + (start // GRANULE + sequence + 1 if side.packed else 0)


@triton.jit
def band_of(call: tl.tuple, sequence: tl.tensor, rows: tl.tensor, columns: tl.tensor, B: tl.constexpr) -> tl.tuple:
    """A sequence's lengths, and the least and greatest `column - row` that is seen."""
    if call.band is None:
        shift = columns - rows if B.bottom_right else 0
        low, high = shift - call.left, shift + call.right
    else:
        own = call.band + 2 * tl.maximum(sequence, 0)
        low, high = tl.minimum(tl.load(own), columns), tl.maximum(tl.load(own + 1), -rows)
    return rows, columns, tl.maximum(low, -rows), tl.minimum(high, columns)


@triton.jit
def tiles_met(
    first: tl.tensor, band: tl.tuple, OWN: tl.constexpr, OTHER: tl.constexpr, OF_KEYS: tl.constexpr
) -> tl.tuple:
    """The range of key tiles that a tile of queries sees, or of the query tiles that see a tile `OF_KEYS`."""
    length, others, low, high = band
    if OF_KEYS:
        length, others, low, high = others, length, -high, -low
    stop = tl.where(first < length, tl.minimum(tl.minimum(first + OWN, length) + high, others), 0)
    begin = tl.maximum(first + low, 0)
    return begin // OTHER, tl.where(begin < stop, tl.cdiv(stop, OTHER), begin // OTHER)
