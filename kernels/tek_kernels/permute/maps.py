"""The kernels that make maps: a counting sort in two launches, with no atomics, so that every run gives the same rows.

In the first, each program counts the routes of its span of tokens to each expert. In the second it reads everyone's
counts, which tell it where each expert starts and how many of its rows come before this span.
"""

import triton
import triton.language as tl

from tek_kernels.permute import options
from tek_kernels.pieces.numbers import widen
from tek_kernels.pieces.overlap import admit_next, wait_for_earlier

_MAX_INDEX = tl.constexpr(options.MAX_INDEX)
_FILLED = tl.constexpr(1024)


@triton.jit
def _fill(target: tl.tensor, count: tl.tensor, value: tl.constexpr) -> None:
    """All programs together, in whole vectors but for the end. The second launch then writes only what is routed."""
    first = tl.program_id(0).to(tl.int64) * _FILLED
    while first + _FILLED <= count:
        tl.store(target + tl.multiple_of(first, _FILLED) + tl.arange(0, _FILLED), value)
        first += tl.num_programs(0) * _FILLED
    if first < count:
        tl.store(target + first + tl.arange(0, _FILLED), value, mask=first + tl.arange(0, _FILLED) < count)


@triton.jit
def _routed(
    routing: tl.tensor, token: tl.tensor, expert: tl.tensor, tokens: tl.tensor, experts: tl.tensor, ARCH: tl.constexpr
) -> tl.tensor:
    flags = tl.load(
        routing + token.to(tl.int64) * experts + expert, mask=(token < tokens) & (expert < experts), other=0
    )
    return ((widen(flags, ARCH) if flags.dtype.is_floating() else flags) != 0).to(tl.int32)


@triton.jit
def count_mask_kernel(
    routing: tl.tensor,
    partial: tl.tensor,
    used: tl.tensor,
    row_id_map: tl.tensor,
    tokens: tl.int32,
    experts: tl.int32,
    capacity: tl.int32,
    span: tl.int32,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    admit_next(ARCH)
    block, expert = tl.program_id(0), tl.arange(0, WIDTH)
    sums, first = tl.zeros((TILE, WIDTH), tl.int32), block * span
    while first < (block + 1) * span:
        sums += _routed(routing, first + tl.arange(0, TILE)[:, None], expert[None, :], tokens, experts, ARCH)
        first += TILE
    tl.store(partial + block * WIDTH + expert, tl.sum(sums, 0))
    _fill(used, capacity, 0)
    _fill(row_id_map, tl.cast(tokens, tl.int64) * (2 * experts + 1), -1)


@triton.jit
def _totals(partial: tl.tensor, BLOCKS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Each expert's routes from all spans, and from those before this program's."""
    everyone, earlier = tl.zeros((BLOCKS, WIDTH), tl.int32), tl.zeros((BLOCKS, WIDTH), tl.int32)
    first = 0
    while first < tl.num_programs(0):
        block = first + tl.arange(0, BLOCKS)[:, None]
        counts = tl.load(partial + block * WIDTH + tl.arange(0, WIDTH)[None, :], block < tl.num_programs(0), other=0)
        everyone += counts
        earlier += tl.where(block < tl.program_id(0), counts, 0)
        first += BLOCKS
    return tl.sum(everyone, 0), tl.sum(earlier, 0)


@triton.jit
def _numbered(ones: tl.tensor) -> tl.tuple:
    """For a tile: each route's place among its expert's, its slot among its token's, and how many each of those has."""
    routes = tl.sum(ones, 1, keep_dims=True)
    return tl.where(ones != 0, tl.cumsum(ones, 0) - 1, -1), routes - tl.cumsum(ones, 1), tl.sum(ones, 0), routes


@triton.jit
def place_mask_kernel(
    routing: tl.tensor,
    partial: tl.tensor,
    used: tl.tensor,
    row_id_map: tl.tensor,
    counts: tl.tensor,
    pad_offsets: tl.tensor,
    tokens: tl.int32,
    experts: tl.int32,
    capacity: tl.int32,
    span: tl.int32,
    align: tl.int32,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    admit_next(ARCH)
    block, each = tl.program_id(0), tl.arange(0, WIDTH)
    expert, token, left = each[None, :], block * span + tl.arange(0, TILE)[:, None], span
    place, slot, taken, routes = _numbered(_routed(routing, token, expert, tokens, experts, ARCH))
    wait_for_earlier(ARCH)  # only now, since the first launch does not write the routing
    totals, earlier = _totals(partial, BLOCKS, WIDTH)
    starts = tl.cumsum(totals, 0) - totals + earlier
    if counts is not None:
        padding = (align - totals % align) % align
        offsets = tl.cumsum(padding, 0) - padding
        tl.store(counts + each, totals, mask=(each < experts) & (block == 0))
        tl.store(pad_offsets + each, offsets, mask=(each < experts) & (block == 0))
    while left > 0:
        own, row = row_id_map + token.to(tl.int64) * (2 * experts + 1), starts[None, :] + place
        tl.store(own + slot, row, mask=place >= 0)
        tl.store(own + slot + experts, expert, mask=place >= 0)
        tl.store(own + 2 * experts, routes, mask=token < tokens)
        if counts is not None:
            row += offsets[None, :]
        tl.store(used + row, 1, mask=(place >= 0) & (row >= 0) & (row < capacity))
        starts, token, left = starts + taken, token + TILE, left - TILE
        if left > 0:
            place, slot, taken, routes = _numbered(_routed(routing, token, expert, tokens, experts, ARCH))


@triton.jit
def _ids(routing: tl.tensor, route: tl.tensor, routes: tl.tensor) -> tl.tensor:
    ids = tl.load(routing + route, mask=route < routes, other=-1)
    return tl.where((ids >= 0) & (ids < _MAX_INDEX), ids, -1).to(tl.int32)


@triton.jit
def count_index_kernel(
    routing: tl.tensor,
    partial: tl.tensor,
    highest: tl.tensor,
    used: tl.tensor,
    tokens: tl.int32,
    topk: tl.int32,
    capacity: tl.int32,
    span: tl.int32,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`partial` is [bins of experts, programs, BINS], and a program fills it only up to its `highest` expert."""
    admit_next(ARCH)
    block, low, top = tl.program_id(0), 0, 0
    while low <= top:
        sums, first = tl.zeros((TILE, BINS), tl.int32), block * span
        while first < (block + 1) * span:
            ids = _ids(routing, first + tl.arange(0, TILE)[:, None], tokens * topk)
            sums += (ids == low + tl.arange(0, BINS)[None, :]).to(tl.int32)
            top = tl.maximum(top, tl.max(ids))
            first += TILE
        tl.store(partial + low * tl.num_programs(0) + block * BINS + tl.arange(0, BINS), tl.sum(sums, 0))
        low += BINS
    tl.store(highest + block, top)
    _fill(used, capacity, 0)


@triton.jit
def place_index_kernel(
    routing: tl.tensor,
    partial: tl.tensor,
    highest: tl.tensor,
    used: tl.tensor,
    row_id_map: tl.tensor,
    tokens: tl.int32,
    topk: tl.int32,
    capacity: tl.int32,
    span: tl.int32,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
    BLOCKS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    admit_next(ARCH)
    wait_for_earlier(ARCH)
    block, blocks, bins = tl.program_id(0), tl.arange(0, BLOCKS)[:, None], tl.arange(0, BINS)[None, :]
    tops = tl.load(highest + blocks, mask=blocks < tl.num_programs(0), other=-1)
    top, low, done = tl.max(tops), 0, 0
    while low <= top:
        counts = tl.load(partial + low * tl.num_programs(0) + blocks * BINS + bins, mask=low <= tops, other=0)
        totals, first = tl.sum(counts, 0), block * span
        starts = done + tl.cumsum(totals, 0) - totals + tl.sum(tl.where(blocks < block, counts, 0), 0)
        while first < (block + 1) * span:
            route = first + tl.arange(0, TILE)[:, None]
            ids = _ids(routing, route, tokens * topk)
            ones = (ids == low + bins).to(tl.int32)
            row = tl.sum(ones * (starts[None, :] + tl.cumsum(ones, 0)), 1, keep_dims=True) - 1
            live = (row >= 0) & (row < capacity)
            # Dropped routes are written along with the first experts'.
            mine = (tl.maximum(ids, 0) // BINS * BINS == low) & (route < tokens * topk)
            tl.store(row_id_map + route % topk * tokens + route // topk, tl.where(live, row, -1), mask=mine)
            tl.store(used + row, 1, mask=live)
            starts += tl.sum(ones, 0)
            first += TILE
        done += tl.sum(totals)
        low += BINS


@triton.jit
def _sizes(sizes: tl.tensor, chunk: tl.tensor, chunks: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    given = tl.load(sizes + chunk, mask=(chunk >= 0) & (chunk < chunks), other=0).to(tl.int64)
    return tl.minimum(tl.maximum(given, 0), capacity)


@triton.jit
def place_chunks_kernel(
    sizes: tl.tensor,
    order: tl.tensor,
    used: tl.tensor,
    row_id_map: tl.tensor,
    chunks: tl.int32,
    capacity: tl.int32,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A row keeps its place in its chunk, which starts after the chunks that `order` names before it."""
    row, each = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)
    source = tl.load(order + each, mask=each < chunks, other=-1)
    source = tl.where((source >= 0) & (source < chunks), source, -1).to(tl.int32)
    moved = _sizes(sizes, source, chunks, capacity)
    targets = tl.minimum(tl.cumsum(moved, 0) - moved, capacity).to(tl.int32)
    ends = tl.minimum(tl.cumsum(_sizes(sizes, each, chunks, capacity), 0), capacity).to(tl.int32)
    before = ends[None, :] <= row[:, None]
    chunk, within = tl.sum(before.to(tl.int32), 1), row - tl.max(tl.where(before, ends[None, :], 0), 1)
    first = tl.min(tl.where(source[None, :] == chunk[:, None], targets[None, :], capacity), 1)
    live = (within < capacity - first) & (row < capacity)
    tl.store(row_id_map + row, tl.where(live, first + within, -1), mask=row < capacity)
    tl.store(used + first + within, 1, mask=live)
