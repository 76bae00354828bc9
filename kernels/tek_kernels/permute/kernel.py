"""The kernels that follow a map. A program takes one token, so each token and each row crosses memory once."""

import triton
import triton.language as tl

from tek_kernels.pieces.numbers import narrow, widen
from tek_kernels.pieces.overlap import wait_for_earlier
from tek_kernels.pieces.tile import prefetch_tile


@triton.jit
def _routes(row_id_map: tl.tensor, token: tl.tensor, slots: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """How many of the token's slots may hold a route."""
    return tl.minimum(tl.load(row_id_map + token * (2 * slots + 1) + 2 * slots), slots) if MASK else slots


@triton.jit
def _route(
    row_id_map: tl.tensor,
    pad_offsets: tl.tensor,
    token: tl.tensor,
    slot: tl.tensor,
    routes: tl.tensor,
    sizes: tl.tuple,
    MASK: tl.constexpr,
) -> tl.tuple:
    """The row in a token's slot, the column of its weight, and whether it exists. Nothing in the map is trusted."""
    tokens, slots, capacity = sizes
    if MASK:
        own = row_id_map + token * (2 * slots + 1) + slot
        row, column = tl.load(own, mask=slot < slots, other=-1), tl.load(own + slots, mask=slot < slots, other=-1)
    else:
        row, column = tl.load(row_id_map + slot.to(tl.int64) * tokens + token, mask=slot < slots, other=-1), slot
    live, row = (slot < routes) & (row >= 0) & (column >= 0) & (column < slots), row.to(tl.int64)
    if pad_offsets is not None:
        row += tl.load(pad_offsets + column, mask=live, other=0)
    return row, column, live & (row >= 0) & (row < capacity)


@triton.jit
def _zero_unused(
    used: tl.tensor,
    out: tl.tensor,
    out_probs: tl.tensor,
    first: tl.tensor,
    capacity: tl.tensor,
    cols: tl.tensor,
    IDLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    each = tl.arange(0, IDLE)
    idle = tl.load(used + first + each, mask=first + each < capacity, other=1) == 0
    if out_probs is not None:
        tl.store(out_probs + first + each, tl.zeros((IDLE,), out_probs.dtype.element_ty), mask=idle)
    row, last = first + tl.min(tl.where(idle, each, IDLE)), first + tl.max(tl.where(idle, each, -1))
    while row <= last:
        start = tl.where(tl.load(used + row) == 0, 0, cols)
        while start < cols:
            col = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
            tl.store(out + row * cols + col, tl.zeros((BLOCK,), out.dtype.element_ty), mask=col < cols)
            start += BLOCK
        row += 1


@triton.jit
def permute_kernel(
    x: tl.tensor,
    row_id_map: tl.tensor,
    used: tl.tensor,
    pad_offsets: tl.tensor,
    weights: tl.tensor,
    probs: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    out_probs: tl.tensor,
    dweights: tl.tensor,
    tokens: tl.int32,
    slots: tl.int32,
    capacity: tl.int32,
    cols: tl.int32,
    parts: tl.int32,
    MASK: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
    SLOTS: tl.constexpr,
    IDLE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """out[row] = x[token]·weight and dweight = x[token]·rows[row], for each route. The last programs zero the rest."""
    work = tl.program_id(0)
    if ARCH >= 90:  # memory would be idle while the map is made
        prefetch_tile(x, work, parts, tokens, cols, 1, BLOCK)
    wait_for_earlier(ARCH)
    if work >= tokens * parts:
        _zero_unused(used, out, out_probs, (work - tokens * parts).to(tl.int64) * IDLE, capacity, cols, IDLE, BLOCK)
        return
    token, part = (work // parts).to(tl.int64), work % parts
    routes, sizes = _routes(row_id_map, token, slots, MASK), (tokens, slots, capacity)
    dots, each = tl.zeros((SLOTS,), tl.float32), tl.arange(0, SLOTS)
    while part < tl.maximum(tl.cdiv(cols, BLOCK), 1):
        col, first = part * BLOCK + tl.arange(0, BLOCK), routes * 0
        values = tl.load(x + token * cols + col, mask=col < cols, other=0)
        while first < routes:
            for step in tl.static_range(UNROLL):
                row, column, live = _route(row_id_map, pad_offsets, token, first + step, routes, sizes, MASK)
                result, inside = values, live & (col < cols)
                if weights is not None:
                    weight = widen(tl.load(weights + token * slots + column, mask=live, other=0.0), ARCH)
                    result = narrow(widen(values, ARCH) * weight, out.dtype.element_ty, ARCH)
                if rows is not None:
                    other = widen(tl.load(rows + row * cols + col, mask=inside, other=0.0), ARCH)
                    dots += tl.where(live & (each == column), tl.sum(widen(values, ARCH) * other), 0.0)
                tl.store(out + row * cols + col, result, mask=inside)
                if probs is not None:
                    carries = live & (part == 0)
                    tl.store(out_probs + row, tl.load(probs + token * slots + column, mask=carries), mask=carries)
            first += UNROLL
        part += parts
    if rows is not None:
        tl.store(dweights + token * slots + each, narrow(dots, dweights.dtype.element_ty, ARCH), mask=each < slots)


@triton.jit
def unpermute_kernel(
    x: tl.tensor,
    row_id_map: tl.tensor,
    pad_offsets: tl.tensor,
    weights: tl.tensor,
    probs: tl.tensor,
    used: tl.tensor,
    out: tl.tensor,
    out_probs: tl.tensor,
    tokens: tl.int32,
    slots: tl.int32,
    capacity: tl.int32,
    cols: tl.int32,
    parts: tl.int32,
    MASK: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
    SLOTS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """out[token] = Σ x[row]·weight over its routes, in FP32 and in the map's order."""
    token, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    routes, sizes = _routes(row_id_map, token, slots, MASK), (tokens, slots, capacity)
    while part < tl.maximum(tl.cdiv(cols, BLOCK), 1):
        col, first = part * BLOCK + tl.arange(0, BLOCK), routes * 0
        total, carried, each = tl.zeros((BLOCK,), tl.float32), tl.zeros((SLOTS,), tl.float32), tl.arange(0, SLOTS)
        while first < routes:
            for step in tl.static_range(UNROLL):
                row, column, live = _route(row_id_map, pad_offsets, token, first + step, routes, sizes, MASK)
                values = widen(tl.load(x + row * cols + col, mask=live & (col < cols), other=0.0), ARCH)
                if weights is not None:
                    values *= widen(tl.load(weights + token * slots + column, mask=live, other=0.0), ARCH)
                total += values
                if probs is not None:
                    carried += tl.where(each == column, widen(tl.load(probs + row, mask=live, other=0.0), ARCH), 0.0)
            if used is not None:  # after the loads, which may not pass a store
                slot = first + tl.arange(0, UNROLL)
                marked, _, exists = _route(row_id_map, pad_offsets, token, slot, routes, sizes, MASK)
                tl.store(used + marked, 1, mask=exists & (part == 0))
            first += UNROLL
        tl.store(out + token * cols + col, narrow(total, out.dtype.element_ty, ARCH), mask=col < cols)
        if probs is not None:
            result = narrow(carried, out_probs.dtype.element_ty, ARCH)
            tl.store(out_probs + token * slots + each, result, mask=(each < slots) & (part == 0))
        part += parts
