"""The kernels of SGD, of scaling and of the L2 norm. Each reads and writes its lists once."""

import triton
import triton.language as tl

from tek_kernels.multi_tensor.walk import find_chunk, load, store, type_of, walk
from tek_kernels.pieces.numbers import FP32_MAX


@triton.jit
def _sgd_block(
    place: tl.tuple, carried: tl.tensor, given: tl.tuple, LISTS: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    lr, momentum, dampening, l2, decay, scale, nesterov, first = given
    p = load(place, LISTS, "param", ARCH)
    g = load(place, LISTS, "grad", ARCH) * scale + l2 * p
    if type_of(LISTS, "momentum_buffer") != "":
        m = tl.where(first != 0, g, momentum * load(place, LISTS, "momentum_buffer", ARCH) + (1 - dampening) * g)
        g = tl.where(nesterov != 0, g + momentum * m, m)
        store(place, LISTS, "momentum_buffer", m, ARCH)
    p -= lr * (g + decay * p)
    store(place, LISTS, "param", p, ARCH)
    store(place, LISTS, "copy", p, ARCH)
    return carried


@triton.jit
def sgd_kernel(
    table: tl.tensor,
    flag: tl.tensor,
    count: tl.int32,
    lr: tl.float32,
    momentum: tl.float32,
    dampening: tl.float32,
    l2: tl.float32,
    decay: tl.float32,
    scale: tl.float32,
    nesterov: tl.float32,
    first: tl.float32,
    LISTS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """g = scale·grad + l2·p;  m = momentum·m + (1 - dampening)·g;  p -= lr·(m + decay·p)."""
    if flag is not None:
        if tl.load(flag) != 0:
            return
    given = lr, momentum, dampening, l2, decay, scale, nesterov, first
    walk(_sgd_block, find_chunk(table, count, LISTS, CHUNK)[2], count, given, LISTS, BLOCK, ARCH)


@triton.jit
def _scale_block(
    place: tl.tuple, stray: tl.tensor, scale: tl.tensor, LISTS: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """`stray` stays 0 until a source is not finite."""
    x = load(place, LISTS, "source", ARCH)
    store(place, LISTS, "target", x * scale, ARCH)
    return stray + x * 0.0


@triton.jit
def scale_kernel(
    table: tl.tensor,
    scale_tensor: tl.tensor,
    flag: tl.tensor,
    count: tl.int32,
    scale: tl.float32,
    LISTS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """target = scale·source."""
    if scale_tensor is not None:
        scale = tl.load(scale_tensor)
    chunk = find_chunk(table, count, LISTS, CHUNK)[2]
    stray = walk(_scale_block, chunk, tl.zeros((BLOCK,), tl.float32), scale, LISTS, BLOCK, ARCH)
    if flag is not None:
        tl.store(flag, 1, mask=tl.sum(stray) != 0)


@triton.jit
def _square_block(
    place: tl.tuple, sums: tl.tensor, scale: tl.tensor, LISTS: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    x = load(place, LISTS, "source", ARCH) * scale
    return sums + x * x


@triton.jit
def squares_kernel(
    table: tl.tensor,
    scale_tensor: tl.tensor,
    parts: tl.tensor,
    count: tl.int32,
    scale: tl.float32,
    LISTS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """parts[chunk] = Σ (scale·source)². The order of the sum does not depend on the source's alignment."""
    if scale_tensor is not None:
        scale = tl.load(scale_tensor)
    chunk = find_chunk(table, count, LISTS, CHUNK)[2]
    sums = walk(_square_block, chunk, tl.zeros((BLOCK,), tl.float32), scale, LISTS, BLOCK, ARCH)
    tl.store(parts + tl.program_id(0), tl.sum(sums))


@triton.jit
def roots_kernel(
    table: tl.tensor,
    parts: tl.tensor,
    flag: tl.tensor,
    total: tl.tensor,
    norms: tl.tensor,
    count: tl.int32,
    chunks: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """The root of the sum of all the parts in program 0, and of one tensor's in each of the others."""
    tensor = tl.program_id(0) - 1
    start = tl.load(table + tensor, mask=tensor >= 0, other=0).to(tl.int32)
    end = tl.load(table + tensor + 1, mask=(tensor >= 0) & (tensor + 1 < count), other=chunks).to(tl.int32)
    sums = tl.zeros((BLOCK,), tl.float32)
    while start < end:
        index = start + tl.arange(0, BLOCK)
        sums += tl.load(parts + index, mask=index < end, other=0.0)
        start += BLOCK
    norm = tl.sqrt_rn(tl.sum(sums))
    tl.store(total, norm, mask=tensor < 0)
    tl.store(norms + tensor, norm, mask=tensor >= 0)
    if flag is not None:
        tl.store(flag, 1, mask=(norm > FP32_MAX) | (norm != norm))
