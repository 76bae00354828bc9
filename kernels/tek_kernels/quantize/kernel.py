"""The kernels of the quantize op."""

import triton
import triton.language as tl

from tek_kernels.pieces.store import measure_tile, quantizing_store
from tek_kernels.pieces.sums import add_up_columns
from tek_kernels.pieces.tile import load_tile, prefetch_tile


@triton.jit
def quantize_kernel(
    x: tl.tensor,
    scale: tl.tensor,
    seed: tl.tensor,
    origin: tl.tensor,
    amax_t: tl.tensor,
    amax: tl.tensor,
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
    SPEC: tl.constexpr,
    CAP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    RUN: tl.constexpr,
    AHEAD: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The identity producer: one tile of x into the quantizing store.

    Reads x once. Writes 1 byte an element for each FP8 copy, and 9/16 for each NVFP4 copy.
    """
    index = tl.program_id(0)
    if ARCH > 0 and AHEAD > 0:
        prefetch_tile(x, index + AHEAD, across, rows, cols, TILE_ROWS, TILE_COLS)
    row0, col0 = index // across * TILE_ROWS, index % across * TILE_COLS
    tile = load_tile(x, row0, col0, rows, cols, TILE_ROWS, TILE_COLS, RUN, ARCH)
    quantizing_store(
        tile,
        row0,
        col0,
        stored_rows,
        stored_cols,
        (scale, seed, origin),
        amax,
        amax_t,
        (row_data, row_scale, row_amax),
        (col_data, col_scale, col_amax),
        dbias_parts,
        SPEC,
        CAP,
        ARCH,
    )


@triton.jit
def amax_kernel(
    x: tl.tensor,
    amax: tl.tensor,
    amax_t: tl.tensor,
    rows: tl.int32,
    cols: tl.int32,
    across: tl.int32,
    ROW_SCALED: tl.constexpr,
    SIGNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    RUN: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """max|x|, and the same after the Hadamard transform of its columns; or the maximum of each row and each column.

    Reads x once, from the end: what its producer wrote last is still in L2, and so is its start for the cast.
    """
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    row0, col0 = index // across * TILE_ROWS, index % across * TILE_COLS
    tile = load_tile(x, row0, col0, rows, cols, TILE_ROWS, TILE_COLS, RUN, ARCH)
    measure_tile(tile, row0, col0, rows, cols, amax, amax_t, ROW_SCALED, SIGNS, ARCH)


@triton.jit
def column_sum_kernel(
    dbias_parts: tl.tensor,
    dbias: tl.tensor,
    rows: tl.int32,
    stride: tl.int32,
    cols: tl.int32,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """dbias[c] = Σ dbias_parts[:, c]. Reads 4 bytes for each column of each of the cast's tiles."""
    add_up_columns(dbias_parts, dbias, tl.program_id(0) * TILE_COLS, rows, stride, cols, TILE_ROWS, TILE_COLS, ARCH)
