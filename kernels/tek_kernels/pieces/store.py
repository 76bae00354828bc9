"""The quantizing store: what every producer of a tile ends with.

A copy is handled in its own orientation, with blocks along its rows: for the column copy, callers transpose the tile
and swap (row0, col0) and (rows, cols). `rows` and `cols` are always the stored, padded sizes.
"""

import triton
import triton.language as tl

from tek_kernels.pieces import nvfp4
from tek_kernels.pieces.numbers import (
    INFINITY,
    amax,
    bits,
    decode_e8m0,
    divide,
    encode_fp8,
    from_bits,
    pack_e2m1,
    record_amax,
    tile_amax,
)
from tek_kernels.pieces.sums import store_column_sums
from tek_kernels.pieces.tile import scale_offsets, store_tile


@triton.jit
def scale_from_amax(largest: tl.tensor, SPEC: tl.constexpr, CAP: tl.constexpr) -> tl.tuple:
    """The scale that maps an amax to the format's largest value, and its inverse."""
    if SPEC.epsilon > 0:
        largest = tl.where(largest < SPEC.epsilon, SPEC.epsilon, largest).to(tl.float32)
    usable = (largest > 0) & (bits(largest) < INFINITY)
    if SPEC.pow2:
        # Subtracting the bits divides the numbers, rounding down. An overflow, whatever the cap, ends at 2^127.
        exponent = tl.minimum(((bits(tl.full((), SPEC.largest, tl.float32)) - bits(largest)) >> 23) + 127, 254)
        exponent = tl.where(usable, exponent, 127)
        scale, inverse = from_bits(exponent << 23), decode_e8m0(254 - exponent)
    else:
        scale = divide(SPEC.largest, tl.where(usable, largest, SPEC.largest))
        scale = tl.where(bits(scale) == INFINITY, CAP, scale)
        inverse = divide(1.0, scale)
    return scale, inverse


@triton.jit
def _e8m0_from_amax(largest: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """The power of two that brings an amax into the format's range, and its inverse as a byte."""
    ratio = largest * (1 / SPEC.largest)
    power = tl.where(bits(ratio) <= 1 << 22, 0, (tl.minimum(bits(ratio), 254 << 23) + 0x7FFFFF) & INFINITY)
    scale = from_bits(tl.maximum((254 << 23) - power, 1 << 22))  # the least is 2^-127, a subnormal
    return tl.where(ratio != ratio, ratio, scale), tl.where(ratio != ratio, 255, power >> 23).to(tl.uint8)


@triton.jit
def _encode_blocks(
    x: tl.tensor, tensor_amax: tl.tensor, noise: tl.tensor, SPEC: tl.constexpr, CAP: tl.constexpr, ARCH: tl.constexpr
) -> tl.tuple:
    """One code per element, and one inverse scale per block."""
    DOWN: tl.constexpr = x.shape[0] // SPEC.block_rows
    ACROSS: tl.constexpr = x.shape[1] // SPEC.block
    blocks = tl.reshape(x, (DOWN, SPEC.block_rows, ACROSS, SPEC.block))
    if SPEC.scaling == "block" and SPEC.square:
        largest = tl.reshape(tile_amax(x, ARCH), (1, 1, 1, 1))
    elif SPEC.square:
        largest = amax(amax(blocks, 1, ARCH), 3, ARCH)
    else:
        largest = amax(blocks, 3, ARCH)

    if SPEC.scaling == "block":
        scale, inverse = scale_from_amax(largest, SPEC, CAP)
        codes = encode_fp8(blocks * scale, tl.constexpr(SPEC.fmt), ARCH)
    elif SPEC.scaling == "mx":
        scale, inverse = _e8m0_from_amax(largest, SPEC)
        codes = encode_fp8(blocks * scale, tl.constexpr(SPEC.fmt), ARCH)
    else:
        if noise is not None:
            noise = tl.reshape(noise, blocks.shape)
        codes, inverse = nvfp4.encode(blocks, largest, tensor_amax[:, None, None, None], noise, SPEC, ARCH)
    return tl.reshape(codes, x.shape), tl.reshape(inverse, (DOWN, ACROSS))


@triton.jit
def _encode(
    x: tl.tensor,
    row0: tl.tensor,
    col0: tl.tensor,
    rows: tl.tensor,
    state: tl.tuple,
    tensor_amax: tl.tensor,
    SIDE: tl.constexpr,
    SPEC: tl.constexpr,
    CAP: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """The codes and inverse scales of one copy's tile. `state` is the pointers (scale, seed, origin).

    The origin may instead be a number, the matrix's first row.
    """
    if SPEC.block == 0:
        if SPEC.scaling == "delayed":
            scale = tl.load(state[0])
            inverse = divide(1.0, scale)
        else:
            scale, inverse = scale_from_amax(tl.load(tensor_amax), SPEC, CAP)
        codes = encode_fp8(x * scale, tl.constexpr(SPEC.fmt), ARCH)
    elif SPEC.scaling != "nvfp4":
        codes, inverse = _encode_blocks(x, None, None, SPEC, CAP, ARCH)
    else:
        index, inside = _amax_index(row0, rows, x.shape[0], SPEC)
        largest = tl.load(tensor_amax + index, mask=inside, other=0.0)
        if SPEC.stochastic:
            if state[2] is not None:
                if state[2].dtype.is_ptr():
                    row0, col0 = row0 + tl.load(state[2] + SIDE), col0 + tl.load(state[2] + (1 - SIDE))
                else:
                    row0, col0 = row0 + state[2] * (1 - SIDE), col0 + state[2] * SIDE
            noise = nvfp4.noise(state[1], row0, col0, x.shape[0], x.shape[1], SIDE)
            codes, inverse = _encode_blocks(x, largest, noise, SPEC, CAP, ARCH)
        else:
            codes, inverse = _encode_blocks(x, largest, None, SPEC, CAP, ARCH)
    return codes, inverse


@triton.jit
def _amax_index(row0: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr, SPEC: tl.constexpr) -> tl.tuple:
    """Which of a copy's NVFP4 amaxes a tile uses, and a mask for them."""
    index = row0 + tl.arange(0, ROWS) if SPEC.row_scaled else tl.arange(0, 1)
    return index, index < rows


@triton.jit
def _store_scales(
    pointer: tl.tensor,
    scales: tl.tensor,
    row0: tl.tensor,
    col0: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    SPEC: tl.constexpr,
    FLIPPED: tl.constexpr,
) -> None:
    """Write a tile's block scales and, as zeros, its share of the scale array's padding."""
    first = col0 // SPEC.block
    width = tl.cdiv(cols, 4 * SPEC.block) * 4
    if SPEC.scaling == "block" and SPEC.square:
        block = first + tl.arange(0, 4)[None, :]
        mine = (block == first) | (block < tl.where(col0 + 128 >= cols, width, 0))
        tl.store(pointer + (row0 // 128).to(tl.int64) * width + block, tl.where(block == first, scales, 0.0), mask=mine)
    else:
        DOWN: tl.constexpr = scales.shape[0]
        ACROSS: tl.constexpr = scales.shape[1]
        if SPEC.square:
            spread = tl.broadcast_to(scales[:, None, :], (DOWN, SPEC.block, ACROSS))
            scales = tl.reshape(spread, (DOWN * SPEC.block, ACROSS))
        row, block = row0 + tl.arange(0, scales.shape[0]), first + tl.arange(0, ACROSS)
        height = rows if SPEC.scaling == "block" else tl.cdiv(rows, 128) * 128
        stride = height if SPEC.scaling == "block" or (FLIPPED and not SPEC.swizzled) else width
        inside = (row < height)[:, None] & (block < width)[None, :]
        tl.store(pointer + scale_offsets(row, block, stride, SPEC, FLIPPED), scales, mask=inside)


@triton.jit
def _store_copy(
    copy: tl.tuple,
    codes: tl.tensor,
    scales: tl.tensor,
    tensor_amax: tl.tensor,
    row0: tl.tensor,
    col0: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    SPEC: tl.constexpr,
    FLIPPED: tl.constexpr,
    ARCH: tl.constexpr,
    end: tl.tensor,
    EVICT: tl.constexpr,
) -> None:
    """Write one tile of a copy, whose pointers are (data, scale, amax), with no data from row `end` on.

    A tensor-wide scale or amax may be None, for a caller that writes it itself.
    """
    if SPEC.fmt == "e2m1":
        words = pack_e2m1(codes, ARCH)
        store_tile(copy[0].to(tl.pointer_type(tl.int32)), words, row0, col0 // 8, end, cols // 32 * 4)
    elif FLIPPED:
        store_tile(copy[0], tl.trans(codes), col0, row0, cols, end)
    else:
        store_tile(copy[0], codes, row0, col0, end, cols, EVICT)
    if copy[2] is not None:
        # The first tile that uses an amax writes it. The interpreter cannot broadcast a scalar condition into a mask.
        first = col0 == 0 if SPEC.row_scaled else (row0 | col0) == 0
        index, inside = _amax_index(row0, tl.where(first, rows, 0), codes.shape[0], SPEC)
        tl.store(copy[2] + index, tl.load(tensor_amax + index, mask=inside), mask=inside)
    if SPEC.block > 0:
        _store_scales(copy[1], scales, row0, col0, rows, cols, SPEC, FLIPPED)
    elif copy[1] is not None:
        tl.store(copy[1], scales, mask=(row0 == 0) & (col0 == 0))


@triton.jit
def measure_tile(
    x: tl.tensor,
    row0: tl.tensor,
    col0: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_amax: tl.tensor,
    amax_t: tl.tensor,
    ROW_SCALED: tl.constexpr,
    SIGNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The pass before the store, for the recipes that need one: raise the amax of each copy."""
    if ROW_SCALED:
        row, col = row0 + tl.arange(0, x.shape[0])[:, None], col0 + tl.arange(0, x.shape[1])[None, :]
        record_amax(row_amax, row, amax(x, 1, ARCH), row < rows)
        if amax_t is not None:
            record_amax(amax_t, col, amax(x, 0, ARCH), col < cols)
    else:
        record_amax(row_amax, tl.arange(0, 1), tile_amax(x, ARCH))
        if amax_t is not None:
            record_amax(amax_t, tl.arange(0, 1), nvfp4.hadamard_amax(tl.trans(x), SIGNS, ARCH))


@triton.jit
def quantizing_store(
    x: tl.tensor,
    row0: tl.tensor,
    col0: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    state: tl.tuple,
    row_amax: tl.tensor,
    amax_t: tl.tensor,
    row_copy: tl.tuple,
    col_copy: tl.tuple,
    dbias_parts: tl.tensor,
    SPEC: tl.constexpr,
    CAP: tl.constexpr,
    ARCH: tl.constexpr,
    end: tl.tensor = None,
    EVICT: tl.constexpr = None,
) -> None:
    """Quantize the FP32 tile x, zero beyond the matrix's edges, into whichever outputs are not None.

    The row copy's data stops at row `end`, where another group's begins. `EVICT` is FP8 data's cache policy.
    """
    if row_copy[0] is not None or SPEC.symmetric:
        codes, scales = _encode(x, row0, col0, rows, state, row_amax, 0, SPEC, CAP, ARCH)
    if row_copy[0] is not None:
        last = rows if end is None else end
        _store_copy(row_copy, codes, scales, row_amax, row0, col0, rows, cols, SPEC, False, ARCH, last, EVICT)
    if col_copy[0] is not None:
        col_amax = amax_t if SPEC.two_amaxes else row_amax
        if SPEC.symmetric:
            codes = tl.trans(codes)
            if SPEC.block > 0:
                scales = tl.trans(scales)
        else:
            columns = tl.trans(x)
            if SPEC.hadamard:
                columns = nvfp4.hadamard(columns, SPEC.signs, ARCH)
            codes, scales = _encode(columns, col0, row0, cols, state, col_amax, 1, SPEC, CAP, ARCH)
        FLIPPED: tl.constexpr = not SPEC.transposed
        _store_copy(col_copy, codes, scales, col_amax, col0, row0, cols, rows, SPEC, FLIPPED, ARCH, cols, EVICT)
    if SPEC.scaling == "delayed":
        record_amax(row_amax, tl.arange(0, 1), tile_amax(x, ARCH))
    if dbias_parts is not None:
        store_column_sums(dbias_parts, x, row0, col0, cols)
