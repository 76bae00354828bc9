"""Addressing: a tile of a matrix, and a block's place among the scales."""

import triton
import triton.language as tl

from tek_kernels.pieces.numbers import widen, widen_once

_PREFETCH = tl.constexpr("{ .reg .pred wanted; setp.ne.s32 wanted, $2, 0; @wanted prefetch.global.L2 [$1]; }")


@triton.jit
def offsets(row: tl.tensor, col: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return row.to(tl.int64)[:, None] * stride + col[None, :]


@triton.jit
def prefetch_tile(
    x: tl.tensor,
    index: tl.tensor,
    across: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    stride: tl.tensor = None,
) -> None:
    """Bring the tile of a later program into L2, if there is such a program. A request fetches 64 bytes.

    A tile fills so many registers that few programs run at once, and while they compute, memory would be idle.
    """
    if index < tl.num_programs(0):
        STEP: tl.constexpr = 512 // x.dtype.element_ty.primitive_bitwidth
        request = tl.arange(0, TILE_ROWS * TILE_COLS // STEP)
        row = index // across * TILE_ROWS + request // (TILE_COLS // STEP)
        col = index % across * TILE_COLS + request % (TILE_COLS // STEP) * STEP
        inside = ((row < rows) & (col < cols)).to(tl.int32)
        address = x + row.to(tl.int64) * (cols if stride is None else stride) + col
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [address, inside], tl.int32, False, 1)


@triton.jit
def load_tile(
    x: tl.tensor,
    row0: tl.tensor,
    col0: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    RUN: tl.constexpr,
    ARCH: tl.constexpr,
    stride: tl.tensor = None,
    SIGNED: tl.constexpr = False,
    ONCE: tl.constexpr = False,
    sources: tl.tensor = None,
    EVICT: tl.constexpr = None,
) -> tl.tensor:
    """A tile of x[rows, cols] in FP32, with zeros beyond the edges. If `SIGNED`, it may start left of the matrix.

    `ONCE` is for tiles that much is computed from: see `numbers.widen_once`. `sources` are the columns to read, if
    they are not the tile's own.

    Triton deals the rows of a load out to the threads in turn. Loading them in a shuffled order, and undoing it with a
    reshape that moves no data, leaves each thread `RUN` consecutive rows, so that work down a column (block maxima,
    the Hadamard transform, packing the transposed copy) stays in its registers.
    """
    RUNS: tl.constexpr = TILE_ROWS // RUN
    index = tl.arange(0, TILE_ROWS)
    row = row0 + index % RUNS * RUN + index // RUNS
    col = col0 + tl.arange(0, TILE_COLS)
    inside = (row < rows)[:, None] & (col < cols)[None, :]
    if SIGNED:
        inside &= (col >= 0)[None, :]
    places = offsets(row, col if sources is None else sources, cols if stride is None else stride)
    tile = tl.load(x + places, mask=inside, other=0.0, eviction_policy=EVICT)
    if RUN > 1:
        tile = tl.reshape(tl.permute(tl.reshape(tile, (RUN, RUNS, TILE_COLS)), (1, 0, 2)), (TILE_ROWS, TILE_COLS))
    return widen_once(tile, ARCH) if ONCE else widen(tile, ARCH)


@triton.jit
def store_tile(
    pointer: tl.tensor,
    tile: tl.tensor,
    row0: tl.tensor,
    col0: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    EVICT: tl.constexpr = None,
) -> None:
    """Store what fits of a tile in a dense [rows, cols] matrix."""
    row = row0 + tl.arange(0, tile.shape[0])
    col = col0 + tl.arange(0, tile.shape[1])
    inside = (row < rows)[:, None] & (col < cols)[None, :]
    tl.store(pointer + offsets(row, col, cols), tile, mask=inside, eviction_policy=EVICT)


@triton.jit
def scale_offsets(
    row: tl.tensor, block: tl.tensor, stride: tl.tensor, SPEC: tl.constexpr, FLIPPED: tl.constexpr
) -> tl.tensor:
    """Where the scales of [row, block] lie, in an array of `layout.copy_arrays` whose last dimension is `stride`."""
    if SPEC.swizzled:
        within = row % 32 * 16 + row % 128 // 32 * 4
        first = (row // 128).to(tl.int64) * stride * 128 + within
        result = first[:, None] + (block // 4).to(tl.int64)[None, :] * 512 + block[None, :] % 4
    elif SPEC.scaling == "block" and SPEC.square:
        result = offsets(row // 128, block, stride)
    elif SPEC.scaling == "block" or FLIPPED:
        result = block.to(tl.int64)[None, :] * stride + row[:, None]
    else:
        result = offsets(row, block, stride)
    return result
