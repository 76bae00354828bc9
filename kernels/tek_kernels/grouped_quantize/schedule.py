"""The order of work over groups: a table of *steps*, each of which is one stripe for a run of programs.

A step is four int32: 2·group + (1 if it only measures), the stripe's first row in the spread matrix, what to add to
that for the row in x, and the row of the spread matrix at which the group ends. Group G is the rows of no group, and
later ones are idle.

Under current scaling every stripe has two steps. A group is cast as soon as it has been measured, while it is still in
L2, so it comes from memory once. Its programs wait for programs with lower numbers, which a GPU starts before them.
"""

import triton
import triton.language as tl

from tek_kernels.grouped_quantize import layout
from tek_kernels.pieces.numbers import bits
from tek_kernels.pieces.overlap import admit_next, wait_for_earlier

STRIPE = tl.constexpr(layout.STRIPE)
APART, SEARCHED = tl.constexpr(layout.APART), tl.constexpr(layout.SEARCHED)


@triton.jit
def _write(steps: tl.tensor, position: tl.tensor, kind: tl.tensor, place: tl.tuple, mask: tl.tensor) -> None:
    tl.store(steps + position * 4, kind, mask=mask)
    for index in tl.static_range(3):
        tl.store(steps + position * 4 + 1 + index, place[index], mask=mask)


@triton.jit
def _pick(values: tl.tensor, mine: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(mine, values[None, :], 0), 1)


@triton.jit
def schedule_kernel(
    splits: tl.tensor,
    steps: tl.tensor,
    firsts: tl.tensor,
    amax: tl.tensor,
    groups: tl.int32,
    rows: tl.int32,
    extent: tl.int32,
    stripes: tl.int32,
    programs: tl.int32,
    lag: tl.int32,
    cached: tl.int32,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Fill `steps`, and `firsts` with each group's first stripe. With no `splits`, each group has `rows` rows.

    The rows of no group reach to `extent`. With `amax`, a group is cast `lag` stripes after its last one was
    measured, and backwards if it has more than the `cached` stripes that L2 holds. A step measures `programs` tiles.
    """
    admit_next(ARCH)
    wait_for_earlier(ARCH)
    index = tl.arange(0, GROUPS)
    if splits is None:
        starts, sizes = index * 0, tl.where(index < groups, rows, 0)
    else:
        wanted = _size(splits, index, groups, rows).to(tl.int64)
        sums = tl.cumsum(wanted, 0)
        starts = tl.minimum(sums - wanted, rows).to(tl.int32)
        sizes = tl.where(index == groups, extent, tl.minimum(sums, rows).to(tl.int32)) - starts
    taken = (sizes + (STRIPE - 1)) // STRIPE
    lasts = tl.cumsum(taken, 0)
    first = lasts - taken
    if tl.program_id(0) == 0:
        if firsts is not None:
            tl.store(firsts + index, first, mask=index <= groups)
        if amax is not None:
            words = amax.to(tl.pointer_type(tl.int32)) + index * APART
            tl.store(words, 0, mask=index < groups)
            tl.store(words + 1, taken * programs, mask=index < groups)

    stripe = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    group = tl.sum((lasts[None, :] <= stripe[:, None]).to(tl.int32), 1)
    mine = index[None, :] == group[:, None]
    own, own_taken = _pick(first, mine), _pick(taken, mine)
    row0 = (stripe - own if splits is None else stripe) * STRIPE
    place = row0, _pick(starts, mine) - own * STRIPE, own * STRIPE + _pick(sizes, mine)
    if amax is None:
        _write(steps, stripe, 2 * group, place, stripe < stripes)
    else:
        total, real = tl.sum(tl.where(index < groups, taken, 0)), group < groups
        turn = tl.where(real & (own_taken > cached), 2 * own + own_taken - 1 - stripe, stripe)
        measured = tl.where(real, tl.minimum(own + own_taken + lag, total), total)
        _write(steps, turn + measured, 2 * group, place, stripe < stripes)
        cast = tl.max(tl.where(lasts[None, :] + lag <= stripe[:, None], lasts[None, :], 0), 1)
        kind = tl.where(real, 2 * group + 1, 2 * groups + 2)
        _write(steps, stripe + tl.where(real, cast, stripes), kind, place, stripe < stripes)


@triton.jit
def _add_rows(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A sum that stops beyond any matrix's rows, so that it cannot overflow."""
    return tl.minimum(a + b, 2**30 - 1)


@triton.jit
def _size(splits: tl.tensor, index: tl.tensor, groups: tl.tensor, rows: tl.tensor) -> tl.tensor:
    given = tl.load(splits + index, mask=(index >= 0) & (index < groups), other=0)
    return tl.minimum(tl.maximum(given, 0), rows).to(tl.int32)


@triton.jit
def _search(splits: tl.tensor, groups: tl.tensor, rows: tl.tensor, stripe: tl.tensor) -> tl.tuple:
    """A stripe's step, from the sizes themselves."""
    index = tl.arange(0, SEARCHED)
    starts = tl.minimum(tl.associative_scan(_size(splits, index - 1, groups, rows), 0, _add_rows), rows)
    ends = tl.minimum(starts + _size(splits, index, groups, rows), rows)
    lasts = tl.cumsum((ends - starts + (STRIPE - 1)) // STRIPE, 0)
    before = lasts <= stripe
    shift = tl.max(tl.where(before, ends, 0)) - tl.max(tl.where(before, lasts, 0)) * STRIPE
    end = tl.min(tl.where(before, rows, ends)) - shift
    return 2 * tl.minimum(tl.sum(before.to(tl.int32)), groups), stripe * STRIPE, shift, end


@triton.jit
def locate(
    splits: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    index: tl.tensor,
    across: tl.tensor,
    rows: tl.tensor,
    stripes: tl.tensor,
    RAGGED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> tl.tuple:
    """A tile's group, whether it is only measured, its first row, the shift to x's rows, and its group's end.

    Stacked groups have `rows` rows in `stripes` stripes, counted from 0 in each.
    """
    DOWN: tl.constexpr = STRIPE // TILE_ROWS
    line = index // across
    step = line // DOWN
    if splits is not None:
        kind, row0, shift, end = _search(splits, groups, rows, step)
    elif steps is None:
        kind, row0 = step // stripes * 2, step % stripes * STRIPE
    else:
        kind, row0 = tl.load(steps + step * 4), tl.load(steps + step * 4 + 1) // STRIPE * STRIPE
    if not RAGGED:
        shift, end = (kind >> 1).to(tl.int64) * rows, rows
    elif splits is None:
        shift, end = tl.load(steps + step * 4 + 2), tl.load(steps + step * 4 + 3)
    return kind >> 1, (kind & 1) != 0, row0 + line % DOWN * TILE_ROWS, shift.to(tl.int64), end


@triton.jit
def report_measured(amax: tl.tensor, largest: tl.tensor) -> None:
    """Raise a group's amax, and then count the tile as measured.

    A release fence would wait for every store of the multiprocessor. Instead the count depends on the value that the
    first atomic returns, whose sign bit is always clear, and readers take both words in one load.
    """
    words = amax.to(tl.pointer_type(tl.int32)) + tl.arange(0, 1)
    before = tl.atomic_max(words, bits(largest) & 0x7FFFFFFF, sem="relaxed")
    tl.atomic_add(words + 1, (before >> 31) * 2 - 1, sem="relaxed")


@triton.jit
def wait_until_measured(amax: tl.tensor, ARCH: tl.constexpr) -> None:
    """No program reads the amax through its cache before this, so none can find an earlier value there."""
    while tl.load(amax.to(tl.pointer_type(tl.int64)), volatile=True) >> 32 > 0:
        if ARCH > 0:
            tl.inline_asm_elementwise("nanosleep.u32 200;", "=r", [], tl.int32, False, 1)
