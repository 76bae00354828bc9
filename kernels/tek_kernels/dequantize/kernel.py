"""The kernel of the dequantize op."""

import triton
import triton.language as tl

from tek_kernels.pieces.numbers import decode_e2m1, decode_e8m0, decode_fp8, divide, narrow
from tek_kernels.pieces.tile import offsets, scale_offsets, store_tile


@triton.jit
def dequantize_tile(
    data: tl.tensor,
    scale: tl.tensor,
    amax: tl.tensor,
    values: tl.tensor,
    row0: tl.tensor,
    col0: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    stride: tl.tensor,
    scale_stride: tl.tensor,
    SPEC: tl.constexpr,
    FLIPPED: tl.constexpr,
    OUTER: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    row, col = row0 + tl.arange(0, TILE_ROWS), col0 + tl.arange(0, TILE_COLS)
    if SPEC.fmt == "e2m1":
        byte = col0 // 2 + tl.arange(0, TILE_COLS // 2)
        inside = (row < rows)[:, None] & (byte < stride)[None, :]
        pairs = tl.load(data + offsets(row, byte, stride), mask=inside, other=0).to(tl.int32)
        tile = decode_e2m1(tl.interleave(pairs, pairs >> 4))
    else:
        index = tl.trans(offsets(col, row, stride)) if FLIPPED else offsets(row, col, stride)
        codes = tl.load(data + index, mask=(row < rows)[:, None] & (col < cols)[None, :], other=0)
        tile = decode_fp8(codes, tl.constexpr(SPEC.fmt), ARCH)

    if SPEC.block > 0:
        BLOCKS: tl.constexpr = TILE_COLS // SPEC.block
        block = col0 // SPEC.block + tl.arange(0, BLOCKS)
        inside = (row < rows)[:, None] & (block * SPEC.block < cols)[None, :]
        steps = tl.load(scale + scale_offsets(row, block, scale_stride, SPEC, FLIPPED), mask=inside, other=0)
        if SPEC.scaling == "mx":
            steps = decode_e8m0(steps.to(tl.int32))
        elif SPEC.scaling == "nvfp4":
            steps = decode_fp8(steps, "e4m3", ARCH)
        tile = tl.reshape(tl.reshape(tile, (TILE_ROWS, BLOCKS, SPEC.block)) * steps[:, :, None], tile.shape)

    if OUTER and SPEC.block == 0:
        tile *= tl.load(scale)
    elif OUTER and SPEC.scaling == "nvfp4":
        largest = tl.load(amax + row, mask=row < rows, other=0.0)[:, None] if SPEC.row_scaled else tl.load(amax)
        tile *= divide(largest, 6.0 * SPEC.scale_max)

    tile = narrow(tile, values.dtype.element_ty, ARCH)
    if FLIPPED:
        store_tile(values, tl.trans(tile), col0, row0, cols, rows)
    else:
        store_tile(values, tile, row0, col0, rows, cols)


@triton.jit
def dequantize_kernel(
    data: tl.tensor,
    scale: tl.tensor,
    amax: tl.tensor,
    values: tl.tensor,
    rows: tl.int32,
    cols: tl.int32,
    stride: tl.int32,
    scale_stride: tl.int32,
    SPEC: tl.constexpr,
    FLIPPED: tl.constexpr,
    OUTER: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """values = code x block scale x outer scale, for [rows, cols] with blocks along the rows, stored transposed if
    `FLIPPED`. Reads each code and scale once and writes each value once.
    """
    across = tl.maximum(tl.cdiv(cols, TILE_COLS), 1)
    row0, col0 = tl.program_id(0) // across * TILE_ROWS, tl.program_id(0) % across * TILE_COLS
    sizes = rows, cols, stride, scale_stride
    dequantize_tile(data, scale, amax, values, row0, col0, *sizes, SPEC, FLIPPED, OUTER, TILE_ROWS, TILE_COLS, ARCH)
