"""Tiles of q, k, v and their like: reading, multiplying and writing them.

A tile is a tuple of one or two parts along the head (`arguments.parts_of`), so that a head of 192 costs no more than
its size. A view is one sequence, from one head on. It reads as zeros beyond its length, whatever memory holds there.
"""

# Triton builds tuples a part at a time.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tek_kernels.attention import arguments
from tek_kernels.pieces.numbers import amax, bits, decode_fp8, encode_fp8, from_bits, narrow, widen

LEAST_EXPONENT = tl.constexpr(arguments.LEAST_EXPONENT)
_parts_of, _stride_unit = map(triton.constexpr_function, (arguments.parts_of, arguments.stride_unit))


@triton.constexpr_function
def part_count(size: int) -> int:
    return len(_parts_of(size))


@triton.constexpr_function
def part_width(size: int, index: int) -> int:
    return _parts_of(size)[index]


@triton.constexpr_function
def part_start(size: int, index: int = 2) -> int:
    """With no index, the size with its padding."""
    return sum(_parts_of(size)[:index])


@triton.constexpr_function
def _unit(size: int, dtype: tl.dtype) -> int:
    return _stride_unit(size, dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def as_fp8(base: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """A pointer to bytes as one to E4M3, where the tensor cores take that."""
    return base.to(tl.pointer_type(tl.float8e4nv)) if B.arch >= 89 and base.dtype.element_ty == tl.uint8 else base


@triton.jit
def view_of(
    x: tl.tuple, sequence: tl.tensor, head: tl.tensor, span: tl.tuple, SIZE: tl.constexpr, pages: tl.tuple = None
) -> tl.tuple:
    """(base, token stride, head stride, length, paging). `span` is what `span_of` gives."""
    UNIT: tl.constexpr = _unit(SIZE, x.base.dtype)
    offset, paging = head * x.head, ()
    if pages is None:
        offset += sequence * x.batch + span[0] * x.token
    else:
        paging = pages.table + sequence.to(tl.int64) * pages.width, pages.size, pages.total, x.batch * UNIT
    return x.base + offset * UNIT, x.token * UNIT, x.head * UNIT, span[1], paging


@triton.jit
def load(view: tl.tuple, first: tl.tensor, ROWS: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    base, stride, _, length, paging = view
    token = first + tl.arange(0, ROWS)
    offset = token * stride
    if len(paging) > 0:
        table, page_size, total, page_stride = paging
        page = tl.load(table + token // page_size, mask=token < length, other=0)
        offset = tl.minimum(tl.maximum(page, 0), total - 1) * page_stride + token % page_size * stride
    tile = ()
    for i in tl.static_range(part_count(SIZE)):
        across = part_start(SIZE, i) + tl.arange(0, part_width(SIZE, i))[None, :]
        tile += (tl.load(base + offset[:, None] + across, mask=(token < length)[:, None] & (across < SIZE), other=0.0),)
    return tile


@triton.jit
def store(
    view: tl.tuple,
    first: tl.tensor,
    owned: tl.tensor,
    tile: tl.tuple,
    factor: tl.tensor,
    SIZE: tl.constexpr,
    B: tl.constexpr,
) -> None:
    """Write tile x factor, and zeros from the sequence's end to `owned`. FP8 codes go into bytes as they are."""
    base, stride, _, length, _ = view
    token = first + tl.arange(0, tile[0].shape[0])[:, None]
    for i in tl.static_range(len(tile)):
        across = part_start(SIZE, i) + tl.arange(0, part_width(SIZE, i))[None, :]
        values = tile[i]
        if base.dtype.element_ty != tl.uint8:
            values = narrow(tl.where(token < length, widened(values, B) * factor, 0.0), base.dtype.element_ty, B.arch)
        tl.store(base + token * stride + across, values, mask=(token < owned) & (across < SIZE))


@triton.jit
def open_stream(view: tl.tuple, heads: tl.tensor, ROWS: tl.constexpr, SIZE: tl.constexpr, B: tl.constexpr) -> tl.tuple:
    """A view that a loop reads, with a TMA descriptor for each part if the kernel uses those."""
    base, token, head, length, paging = view
    base, descriptors = as_fp8(base, B), ()
    if B.tma:
        for i in tl.static_range(part_count(SIZE)):
            descriptors += (
                tl.make_tensor_descriptor(
                    base, [heads, tl.maximum(length, 1), SIZE], [head, token, 1], [1, ROWS, part_width(SIZE, i)]
                ),
            )
    return (base, token, head, length, paging), descriptors


@triton.jit
def read(stream: tl.tuple, head: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    view, descriptors = stream
    tile = ()
    if len(descriptors) == 0:
        tile = load((view[0] + head * view[2], view[1], view[2], view[3], view[4]), first, ROWS, SIZE)
    for i in tl.static_range(len(descriptors)):
        tile += (descriptors[i].load([head, first, part_start(SIZE, i)]).reshape(ROWS, part_width(SIZE, i)),)
    return tile


@triton.jit
def zeros(ROWS: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    tile = ()
    for i in tl.static_range(part_count(SIZE)):
        tile += (tl.zeros((ROWS, part_width(SIZE, i)), tl.float32),)
    return tile


@triton.jit
def widened(x: tl.tensor, B: tl.constexpr) -> tl.tensor:
    return decode_fp8(x, "e4m3", B.arch) if x.dtype == tl.uint8 else widen(x, B.arch)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """total + a·b. FP8 codes that the tensor cores do not take are exact in FP16."""
    if B.arch == 0:
        a, b = widened(a, B), widened(b, B)
    elif a.dtype == tl.uint8:
        a, b = widened(a, B).to(tl.float16), widened(b, B).to(tl.float16)
    return tl.dot(a, b, total, input_precision="tf32" if B.tf32 else "ieee")


@triton.jit
def inner(a: tl.tuple, b: tl.tuple, B: tl.constexpr) -> tl.tensor:
    """a·bᵀ."""
    total = tl.zeros((a[0].shape[0], b[0].shape[0]), tl.float32)
    for i in tl.static_range(len(a)):
        total = dot(a[i], tl.trans(b[i]), total, B)
    return total


@triton.jit
def accumulate(total: tl.tuple, weights: tl.tensor, x: tl.tuple, B: tl.constexpr) -> tl.tuple:
    """total + weights·x, with the weights rounded to x's type."""
    weights, result = narrow(weights, x[0].dtype, B.arch), ()
    for i in tl.static_range(len(x)):
        result += (dot(weights, x[i], total[i], B),)
    return result


@triton.jit
def row_amax(tile: tl.tuple, B: tl.constexpr) -> tl.tensor:
    """NaN if there is one."""
    largest = bits(amax(widen(tile[0], B.arch), 1, B.arch))
    if len(tile) > 1:
        largest = tl.maximum(largest, bits(amax(widen(tile[1], B.arch), 1, B.arch)))
    return from_bits(tl.max(largest & 0x7FFFFFFF, 1))


@triton.jit
def fp8_scale(tile: tl.tuple, B: tl.constexpr) -> tl.tuple:
    """The power of two that brings a tile's amax to [128, 256), and its inverse, which is NaN if that is not finite."""
    largest = tl.max(bits(row_amax(tile, B)), 0)
    exponent = tl.maximum((largest >> 23) - 7, LEAST_EXPONENT)
    return from_bits((254 - exponent) << 23), from_bits(exponent << 23) + from_bits(largest) * 0.0


@triton.jit
def to_fp8(x: tl.tensor, B: tl.constexpr) -> tl.tensor:
    return x.to(tl.float8e4nv) if B.arch >= 89 else encode_fp8(x, "e4m3", B.arch)


@triton.jit
def operand(tile: tl.tuple, B: tl.constexpr) -> tl.tuple:
    """A tile that a program keeps, as its products take it, and what to multiply those by."""
    result, step = tile, 1.0
    if B.fp8:
        factor, step = fp8_scale(tile, B)
        result = ()
        for i in tl.static_range(len(tile)):
            result += (to_fp8(widen(tile[i], B.arch) * factor, B),)
    return result, step


@triton.jit
def store_rows(
    x: tl.tuple,
    sequence: tl.tensor,
    head: tl.tensor,
    span: tl.tuple,
    first: tl.tensor,
    values: tl.tensor,
    FILL: tl.constexpr,
) -> None:
    """Write a value for each query, and `FILL` for padding."""
    view, token = view_of(x, sequence, head, span, 1), first + tl.arange(0, values.shape[0])[:, None]
    tl.store(view[0] + token * view[1], tl.where(token < span[1], values, FILL), mask=token < span[2])
