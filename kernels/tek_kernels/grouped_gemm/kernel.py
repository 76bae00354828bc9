"""The grouped GEMM in plain Triton: every recipe, type and shape, on every architecture.

A program makes one tile of 128 by 128. The grid is the most tiles that any sizes need. Formats that the tensor cores
lack are widened as they are read, to a type in which they are exact.
"""

import triton
import triton.language as tl

from tek_kernels.grouped_gemm.groups import corner, pick, some_bounds
from tek_kernels.pieces.numbers import decode_e2m1, decode_e8m0, decode_fp8, divide, narrow, widen
from tek_kernels.pieces.tile import offsets, scale_offsets


@triton.jit
def _locate(splits: tl.tensor, sizes: tl.tuple, wanted: tl.tensor, WGRAD: tl.constexpr) -> tl.tuple:
    """The number, first row, rows and first stripe of the `wanted` group, or of that which has the `wanted` stripe."""
    zero = wanted * 0
    first, row, stripe, found = zero, zero, zero, (zero, zero, zero, zero)
    while first <= (wanted if WGRAD else sizes.groups):
        group = first + tl.arange(0, 256)
        starts, counts, stripes = some_bounds(splits, group, sizes, row, stripe)
        ends = stripes + (counts + 127) // 128
        hit = group == wanted if WGRAD else (stripes <= wanted) & (wanted < ends)
        found = (
            found[0] + pick(group, hit),
            found[1] + pick(starts, hit),
            found[2] + pick(counts, hit),
            found[3] + pick(stripes, hit),
        )
        first, row, stripe = first + 256, tl.max(starts + counts, 0), tl.max(ends, 0)
    return found


@triton.jit
def _data(x: tl.tuple, group: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    if x.table is not None:
        data = tl.multiple_of(tl.load(x.table + group, mask=wanted, other=0).to(x.data.dtype), 16)
    else:
        data = x.data + group * x.step
    return data


@triton.jit
def _block_scales(x: tl.tuple, lines: tl.tuple, block: tl.tensor, mask: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    index = scale_offsets(lines[2], block, x.scale_stride, HOW, False)
    return tl.load(x.scale + lines[4] * x.scale_step + index, mask=mask, other=0)


@triton.jit
def _within(inside: tl.tensor, along: tl.tensor, end: tl.tensor, PER_BYTE: tl.constexpr) -> tl.tensor:
    return inside if end is None else inside & (along < end // PER_BYTE)[None, :]


@triton.jit
def _read(
    x: tl.tuple,
    lines: tl.tuple,
    k: tl.tensor,
    end: tl.tensor,
    HOW: tl.constexpr,
    STEP: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """[128, STEP] of an operand, from `k` along the sum.

    `lines` is the group's data, the tile's rows there and among the scales, which of them exist, and the group.
    """
    data, line, inside = lines[0], lines[1], lines[3][:, None]
    if HOW.scaling == "nvfp4":
        byte = k // 2 + tl.arange(0, STEP // 2)
        pairs = tl.load(data + offsets(line, byte, x.stride), mask=_within(inside, byte, end, 2), other=0)
        tile = decode_e2m1(tl.interleave(pairs.to(tl.int32), pairs.to(tl.int32) >> 4))
    else:
        along = k + tl.arange(0, STEP)
        index = tl.trans(offsets(along, line, x.stride)) if HOW.flipped else offsets(line, along, x.stride)
        tile = tl.load(data + index, mask=_within(inside, along, end, 1), other=0)
    if HOW.scaling == "mx" or HOW.scaling == "nvfp4":
        BLOCK: tl.constexpr = HOW.block
        block = k // BLOCK + tl.arange(0, STEP // BLOCK)
        scales = _block_scales(x, lines, block, _within(inside, block * BLOCK, end, 1), HOW)
        if HOW.scaling == "mx":
            tile, scales = decode_fp8(tile, tl.constexpr(HOW.fmt), ARCH), decode_e8m0(scales.to(tl.int32))
        else:
            scales = decode_fp8(scales, "e4m3", ARCH)
        tile = tl.reshape(tl.reshape(tile, (128, STEP // BLOCK, BLOCK)) * scales[:, :, None], (128, STEP))
        tile = tile.to(tl.bfloat16 if ARCH else tl.float32)
    elif HOW.scaling == "float":
        tile = tile if ARCH else widen(tile, ARCH)
    elif ARCH >= 89:
        tile = tile.to(tl.float8e4nv if HOW.fmt == "e4m3" else tl.float8e5, bitcast=True)
    else:
        tile = decode_fp8(tile, tl.constexpr(HOW.fmt), ARCH).to(tl.float16)
    return tile


@triton.jit
def _add_step(
    total: tl.tensor,
    operands: tl.tuple,
    k: tl.tensor,
    end: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    FAST: tl.constexpr,
    STEP: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    left = _read(operands[0], operands[1], k, end, A, STEP, ARCH)
    right = tl.trans(_read(operands[2], operands[3], k, end, B, STEP, ARCH))
    if A.scaling == "block":
        block = k // 128 + tl.arange(0, 1)
        of_rows = _block_scales(operands[0], operands[1], block, operands[1][3][:, None], A)
        of_cols = _block_scales(operands[2], operands[3], block, operands[3][3][:, None], B)
        total += tl.dot(left, right) * (of_rows * tl.trans(of_cols))
    elif left.dtype.is_fp8() and not FAST and ARCH == 90:
        total = tl.dot(left, right, total, max_num_imprecise_acc=STEP)
    elif left.dtype.is_fp8() and not FAST:  # here that limit only keeps Triton from folding the sum into the product
        total += tl.dot(left, right, max_num_imprecise_acc=STEP)
    else:
        total = tl.dot(left, right, total, input_precision="tf32" if FAST or left.dtype != tl.float32 else "ieee")
    return total


@triton.jit
def _outer_scale(x: tl.tuple, lines: tl.tuple, used: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    """For each of the tile's rows, the factor that is constant along the sum."""
    if HOW.scaling == "tensor":
        scale = tl.load(x.scale + lines[4] + 0 * lines[2], mask=lines[3] & used, other=0.0)
    else:
        index = lines[4] * x.amax_step + (lines[2] if HOW.row_scaled else 0 * lines[2])
        scale = divide(tl.load(x.amax + index, mask=lines[3] & used, other=0.0), 6.0 * HOW.scale_max)
    return scale


@triton.jit
def grouped_gemm_kernel(
    a: tl.tuple,
    b: tl.tuple,
    splits: tl.tensor,
    bias: tl.tensor,
    bias_scale: tl.tensor,
    out: tl.tuple,
    sizes: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
    WGRAD: tl.constexpr,
    FAST: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    STEP: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    tile, down, across = tl.program_id(0), tl.cdiv(sizes.rows, 128), tl.cdiv(sizes.cols, 128)
    group, start, size, stripe = _locate(splits, sizes, tile // (down * across if WGRAD else across), WGRAD)
    if WGRAD:
        top, left = corner(tile % (down * across), down, across)
        row = top * 128 + tl.arange(0, 128)
        slot, inside = row, row < sizes.rows
        first = start if A.scaling == "float" else stripe * 128
        end = first + (size if A.scaling == "float" else tl.cdiv(size, 128) * 128)
    else:
        if size == 0:
            return
        top, left = corner(tile - stripe * across, tl.cdiv(size, 128), across)
        within = top * 128 + tl.arange(0, 128)
        row, slot, inside = start + within, stripe * 128 + within, within < size
        first, end = 0, sizes.depth * (group < sizes.groups).to(tl.int32)
    col, used = left * 128 + tl.arange(0, 128), end > first
    of_a, of_b = (a.data, row, slot, inside, group), (_data(b, group, used), col, col, col < sizes.cols, group)

    PADDED: tl.constexpr = WGRAD and A.scaling != "float"  # to whole steps, which need no mask
    total = tl.zeros((128, 128), tl.float32)
    if ARCH == 0:  # the interpreter takes no run-time bound in `range`, and the compiler pipelines no `while`
        while first < end:
            total = _add_step(total, (a, of_a, b, of_b), first, None if PADDED else end, A, B, FAST, STEP, ARCH)
            first += STEP
    else:
        for k in range(first, end, STEP):
            total = _add_step(total, (a, of_a, b, of_b), k, None if PADDED else end, A, B, FAST, STEP, ARCH)

    if A.scaling == "tensor" or A.scaling == "nvfp4":
        total *= _outer_scale(a, of_a, used, A)[:, None] * _outer_scale(b, of_b, used, B)[None, :]
    if bias is not None:
        real = group < sizes.groups
        added = tl.load(bias + group.to(tl.int64) * sizes.cols + col, mask=(col < sizes.cols) & real, other=0.0)
        added = widen(added, ARCH)[None, :]
        if bias_scale is not None:
            added *= widen(tl.load(bias_scale + row, mask=inside & real, other=0.0), ARCH)[:, None]
        total += added
    pointers, mask = _data(out, group, True) + offsets(row, col, out.stride), inside[:, None] & of_b[3][None, :]
    if ACCUMULATE:
        total += widen(tl.load(pointers, mask=mask), ARCH)
    tl.store(pointers, narrow(total, out.data.dtype.element_ty, ARCH), mask=mask)
