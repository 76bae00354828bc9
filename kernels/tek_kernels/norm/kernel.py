"""The forward kernels: one over whole rows, and a producer of tiles for the quantizing store."""

import triton
import triton.language as tl

from tek_kernels.pieces.deliver import deliver, tile_index
from tek_kernels.pieces.numbers import divide, narrow, record_amax, round_to, tile_amax, widen
from tek_kernels.pieces.tile import load_tile, prefetch_tile, store_tile


@triton.jit
def load_weight(gamma: tl.tensor, col: tl.tensor, cols: tl.tensor, NORM: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Zero beyond the edge."""
    weight = widen(tl.load(gamma + col, mask=col < cols, other=0.0), ARCH)
    return tl.where(col < cols, weight + 1.0, 0.0) if NORM.zero_centered else weight


@triton.jit
def _normalize(
    x: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    row0: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    NORM: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """A normalized tile, zero beyond the edges."""
    row = row0 + tl.arange(0, x.shape[0])[:, None]
    weight = load_weight(gamma, col, cols, NORM, ARCH)
    if NORM.rms:
        shift = tl.zeros(x.shape, tl.float32)  # turns the padding's -0 into +0
    else:
        x, shift = x - mean, tl.where(row < rows, widen(tl.load(beta + col, mask=col < cols, other=0.0), ARCH), 0.0)
    return tl.fma(x * tl.where(row < rows, rstd, 0.0), tl.broadcast(weight, x)[0], shift)


@triton.jit
def _chunk(
    first: tl.tensor,
    x: tl.tensor,
    row0: tl.tensor,
    col0: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    CHUNKS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Rows that fit in one tile stay in registers. Wider ones are read again, from L2."""
    return first if CHUNKS == 1 else load_tile(x, row0, col0, rows, cols, first.shape[0], first.shape[1], 1, ARCH)


@triton.jit
def norm_rows_kernel(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    amax: tl.tensor,
    stats: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    cols: tl.int32,
    NORM: tl.constexpr,
    CHUNKS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The statistics of whole rows, and the normalized rows or their amax. Reads x once, and writes `out` once.

    Ahead of a cast it runs backwards, so that the cast finds the start of x in L2.
    """
    row0 = (tl.num_programs(0) - 1 - tl.program_id(0) if out is None else tl.program_id(0)) * TILE_ROWS
    row = row0 + tl.arange(0, TILE_ROWS)[:, None]
    first = load_tile(x, row0, 0, rows, cols, TILE_ROWS, TILE_COLS, 1, ARCH)
    mean, squares = tl.zeros((TILE_ROWS, 1), tl.float32), tl.zeros((TILE_ROWS, 1), tl.float32)
    share = divide(1.0, cols)
    if not NORM.rms:
        for col0 in range(0, CHUNKS * TILE_COLS, TILE_COLS):
            mean += tl.sum(_chunk(first, x, row0, col0, rows, cols, CHUNKS, ARCH), 1, keep_dims=True)
        mean = divide(mean, cols)  # exact for a constant row, which must normalize to zero
    for col0 in range(0, CHUNKS * TILE_COLS, TILE_COLS):
        centered = _chunk(first, x, row0, col0, rows, cols, CHUNKS, ARCH)
        if not NORM.rms:
            centered = tl.where((col0 + tl.arange(0, TILE_COLS) < cols)[None, :], centered - mean, 0.0)
        squares += tl.sum(centered * centered, 1, keep_dims=True)
    rstd = tl.rsqrt(squares * share + NORM.eps)
    if out is not None or amax is not None:
        for col0 in range(0, CHUNKS * TILE_COLS, TILE_COLS):
            tile = _chunk(first, x, row0, col0, rows, cols, CHUNKS, ARCH)
            col = col0 + tl.arange(0, TILE_COLS)[None, :]
            tile = _normalize(tile, mean, rstd, gamma, beta, row0, col, rows, cols, NORM, ARCH)
            if out is not None:
                store_tile(out, narrow(tile, x.dtype.element_ty, ARCH), row0, col0, rows, cols)
            else:
                record_amax(amax, tl.arange(0, 1), round_to(tile_amax(tile, ARCH), x.dtype.element_ty, ARCH))
    tl.store(stats + row, rstd, mask=row < rows)
    if not NORM.rms:
        tl.store(stats + rows + row, mean, mask=row < rows)


@triton.jit
def norm_tiles_kernel(
    x: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    stats: tl.tensor,
    scale: tl.tensor,
    seed: tl.tensor,
    origin: tl.tensor,
    amax_t: tl.tensor,
    amax: tl.tensor,
    out: tl.tensor,
    row_data: tl.tensor,
    row_scale: tl.tensor,
    row_amax: tl.tensor,
    col_data: tl.tensor,
    col_scale: tl.tensor,
    col_amax: tl.tensor,
    dbias_parts: tl.tensor,
    rows: tl.int32,
    cols: tl.int32,
    stored_rows: tl.int32,
    stored_cols: tl.int32,
    across: tl.int32,
    NORM: tl.constexpr,
    PASS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    RUN: tl.constexpr,
    AHEAD: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The norm producer, given the statistics. The column copy needs tall tiles, which cannot hold whole rows."""
    index = tile_index(PASS)
    if ARCH > 0 and AHEAD > 0 and not PASS.measuring:
        prefetch_tile(x, index + AHEAD, across, rows, cols, TILE_ROWS, TILE_COLS)
    row0, col0 = index // across * TILE_ROWS, index % across * TILE_COLS
    tile = load_tile(x, row0, col0, rows, cols, TILE_ROWS, TILE_COLS, RUN, ARCH, ONCE=True)
    row = row0 + tl.arange(0, TILE_ROWS)
    rstd = tl.load(stats + row, mask=row < rows, other=0.0)[:, None]
    mean = rstd if NORM.rms else tl.load(stats + rows + row, mask=row < rows, other=0.0)[:, None]
    col = col0 + tl.arange(0, TILE_COLS)  # a vector: loaded as a matrix, gamma would impose its layout on the tile
    deliver(
        _normalize(tile, mean, rstd, gamma, beta, row0, col, rows, cols, NORM, ARCH),
        row0,
        col0,
        (rows, cols, stored_rows, stored_cols),
        (scale, seed, origin, amax_t, amax),
        (out, row_data, row_scale, row_amax, col_data, col_scale, col_amax, dbias_parts),
        x.dtype.element_ty,
        PASS,
        ARCH,
    )
