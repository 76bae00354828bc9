"""The backward kernels."""

import triton
import triton.language as tl

from tek_kernels.norm.kernel import load_weight
from tek_kernels.pieces.numbers import divide, narrow, widen
from tek_kernels.pieces.sums import add_up_columns, store_column_sums
from tek_kernels.pieces.tile import store_tile


@triton.jit
def _load(x: tl.tensor, row: tl.tensor, col: tl.tensor, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """A tile in its own type, which takes half the registers while it waits."""
    return tl.load(x + row.to(tl.int64) * cols + col, mask=(row < rows) & (col < cols), other=0.0)


@triton.jit
def _load_stats(stats: tl.tensor, row: tl.tensor, rows: tl.tensor, NORM: tl.constexpr) -> tl.tuple:
    rstd = tl.load(stats + row, mask=row < rows, other=0.0)
    return rstd, rstd if NORM.rms else tl.load(stats + rows + row, mask=row < rows, other=0.0)


@triton.jit
def _unit(x: tl.tensor, mean: tl.tensor, rstd: tl.tensor, NORM: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    return (widen(x, ARCH) if NORM.rms else widen(x, ARCH) - mean) * rstd


@triton.jit
def _fma(tile: tl.tensor, factor: tl.tensor, addend: tl.tensor) -> tl.tensor:
    return tl.fma(tile, tl.broadcast_to(factor, tile.shape), tl.broadcast_to(addend, tile.shape))


@triton.jit
def _row_sums(weighted: tl.tensor, unit: tl.tensor, NORM: tl.constexpr) -> tl.tuple:
    """Σw·u and Σw. The two are joined, so that the warps wait for each other once."""
    if NORM.rms:
        along = tl.sum(weighted * unit, 1, keep_dims=True)
        total = along
    else:
        along, total = tl.split(tl.sum(tl.join(weighted * unit, weighted), 1, keep_dims=True))
    return along, total


@triton.jit
def norm_gradient_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    gamma: tl.tensor,
    stats: tl.tensor,
    residual: tl.tensor,
    dx: tl.tensor,
    dgamma_parts: tl.tensor,
    dbeta_parts: tl.tensor,
    rows: tl.int32,
    cols: tl.int32,
    stride: tl.int32,
    NORM: tl.constexpr,
    CHUNKS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """With u the normalized x and w = grad·gamma: dx = (w - u·mean(w·u) - mean(w))·rstd + residual.

    Reads x, grad and residual once, and writes dx once. Few programs run, so that the parameters' partial sums are
    small, and each loads its next rows before it works on these. A row wider than the tile is shared by `CHUNKS`
    programs, each of which reads all of it.
    """
    row0, col0 = tl.program_id(0) // CHUNKS * TILE_ROWS, tl.program_id(0) % CHUNKS * TILE_COLS
    start, step = row0, tl.num_programs(0) // CHUNKS * TILE_ROWS
    row, col = row0 + tl.arange(0, TILE_ROWS)[:, None], col0 + tl.arange(0, TILE_COLS)[None, :]
    weight, share = load_weight(gamma, col, cols, NORM, ARCH), divide(1.0, cols)
    dgamma, dbeta = tl.zeros((TILE_ROWS, TILE_COLS), tl.float32), tl.zeros((TILE_ROWS, TILE_COLS), tl.float32)
    next_x, next_grad = _load(x, row, col, rows, cols), _load(grad, row, col, rows, cols)
    next_rstd, next_mean = _load_stats(stats, row, rows, NORM)
    while row0 < rows:
        row = row0 + tl.arange(0, TILE_ROWS)[:, None]
        rstd, mean, upstream, this_x = next_rstd, next_mean, widen(next_grad, ARCH), next_x
        if residual is not None:
            added = _load(residual, row, col, rows, cols)
        following = row0 + tl.minimum(step, rows - row0)  # cannot overflow
        ahead = following + tl.arange(0, TILE_ROWS)[:, None]
        next_x, next_grad = _load(x, ahead, col, rows, cols), _load(grad, ahead, col, rows, cols)
        next_rstd, next_mean = _load_stats(stats, ahead, rows, NORM)

        unit, weighted = _unit(this_x, mean, rstd, NORM, ARCH), upstream * weight
        dgamma, dbeta = tl.fma(upstream, unit, dgamma), dbeta + upstream
        along, total = _row_sums(weighted, unit, NORM)
        if CHUNKS > 1:
            for chunk in range(1, CHUNKS):
                other = (col0 + chunk * TILE_COLS) % (CHUNKS * TILE_COLS) + tl.arange(0, TILE_COLS)[None, :]
                more = widen(_load(grad, row, other, rows, cols), ARCH) * load_weight(gamma, other, cols, NORM, ARCH)
                sums = _row_sums(more, _unit(_load(x, row, other, rows, cols), mean, rstd, NORM, ARCH), NORM)
                along, total = along + sums[0], total + sums[1]
        factor = -share * rstd
        result = weighted * rstd if NORM.rms else _fma(weighted, rstd, total * factor)
        result = _fma(unit, along * factor, result)
        if residual is not None:
            result += widen(added, ARCH)
        store_tile(dx, narrow(result, dx.dtype.element_ty, ARCH), row0, col0, rows, cols)
        row0 = following
    if dgamma_parts is not None:
        store_column_sums(dgamma_parts, dgamma, start, col0, stride)
    if dbeta_parts is not None:
        store_column_sums(dbeta_parts, dbeta, start, col0, stride)


@triton.jit
def norm_parameters_kernel(
    dgamma_parts: tl.tensor,
    dbeta_parts: tl.tensor,
    dgamma: tl.tensor,
    dbeta: tl.tensor,
    rows: tl.int32,
    stride: tl.int32,
    cols: tl.int32,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Add up the programs' partial sums."""
    col0 = tl.program_id(0) * TILE_COLS
    add_up_columns(dgamma_parts, dgamma, col0, rows, stride, cols, TILE_ROWS, TILE_COLS, ARCH)
    if dbeta is not None:
        add_up_columns(dbeta_parts, dbeta, col0, rows, stride, cols, TILE_ROWS, TILE_COLS, ARCH)
