"""The projection and its gradient. Each reads x once, and the gradient writes dx once.

The products are too thin to fill the GPU, so programs share each long sum, and a second launch adds their parts in a
fixed order. A token's results do not depend on how many others there are.
"""

import triton
import triton.language as tl

from tek_kernels.mhc.access import read, tile_at, write
from tek_kernels.pieces.numbers import narrow, widen


@triton.jit
def _times(
    x: tl.tensor, other: tl.tensor, total: tl.tensor, EXACT: tl.constexpr, PIECES: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """total + x·other, for an FP32 `other`. A BF16 x stays as it is, and meets `other` in pieces of 8 bits."""
    if x.dtype == tl.bfloat16:
        for _ in tl.static_range(PIECES):
            piece = narrow(other, tl.bfloat16, ARCH)
            # The interpreter cannot multiply BF16.
            total = tl.dot(widen(x, ARCH), widen(piece, ARCH), total) if ARCH == 0 else tl.dot(x, piece, total)
            other -= widen(piece, ARCH)
    else:
        total = tl.dot(widen(x, ARCH), other, total, input_precision="tf32x3" if EXACT else "tf32")
    return total


@triton.jit
def _weights(
    phi: tl.tensor, weight: tl.tensor, col0: tl.tensor, WIDTH: tl.constexpr, COLS: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """Some columns of phi ∘ weight, with zeros down to row 32."""
    at, inside = tile_at(0, col0, 24, WIDTH, 32, COLS)
    values = read(phi + at, inside, ARCH)
    if weight is not None:
        col = col0 + tl.arange(0, COLS)[None, :]
        values *= read(weight + col, col < WIDTH, ARCH)
    return values


@triton.jit
def mhc_projection_kernel(
    x: tl.tensor,
    phi: tl.tensor,
    weight: tl.tensor,
    parts: tl.tensor,
    tokens: tl.int32,
    splits: tl.int32,
    WIDTH: tl.constexpr,
    EXACT: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A token's row of `parts` holds its 24 products over `SPAN` columns, and then their sum of squares."""
    row0, split = tl.program_id(0) // splits * ROWS, tl.program_id(0) % splits
    total, squares = tl.zeros((ROWS, 32), tl.float32), tl.zeros((ROWS, COLS // 8), tl.float32)
    for step in tl.range(0, SPAN // COLS, num_stages=STAGES):
        col0 = split * SPAN + step * COLS
        at, inside = tile_at(row0, col0, tokens, WIDTH, ROWS, COLS)
        tile = tl.load(x + at, mask=inside, other=0.0)
        total = _times(tile, tl.trans(_weights(phi, weight, col0, WIDTH, COLS, ARCH)), total, EXACT, PIECES, ARCH)
        wide = tl.reshape(widen(tile, ARCH), (ROWS, COLS // 8, 8))
        squares += tl.sum(wide * wide, 2)
    row, col = row0 + tl.arange(0, ROWS)[:, None], tl.arange(0, 32)[None, :]
    total = tl.where(col == 24, tl.sum(squares, 1)[:, None], total)
    tl.store(parts + (row.to(tl.int64) * splits + split) * 32 + col, total, mask=row < tokens)


@triton.jit
def mhc_projection_sum_kernel(
    parts: tl.tensor,
    h: tl.tensor,
    ms: tl.tensor,
    tokens: tl.int32,
    splits: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, col = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, 32)[None, :]
    total, first = tl.zeros((ROWS, 32), tl.float32), 0
    while first < splits:  # the interpreter cannot take a run-time bound in `range`
        for ahead in tl.static_range(8):
            inside = (row < tokens) & (first + ahead < splits)
            total += tl.load(parts + (row * splits + first + ahead) * 32 + col, mask=inside, other=0.0)
        first += 8
    tl.store(h + row * 32 + col, tl.where(col < 24, total, 0.0), mask=row < tokens)
    tl.store(ms + row + col * 0, total / WIDTH, mask=(row < tokens) & (col == 24))


@triton.jit
def mhc_projection_gradient_kernel(
    x: tl.tensor,
    phi: tl.tensor,
    weight: tl.tensor,
    dh: tl.tensor,
    dms: tl.tensor,
    total: tl.tensor,
    dx: tl.tensor,
    parts: tl.tensor,
    tokens: tl.int32,
    splits: tl.int32,
    WIDTH: tl.constexpr,
    EXACT: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """dx = dh·(phi ∘ weight) + x·2·dms/K + total, and in `parts`, dhᵀ·x over `SPAN` tokens."""
    ACROSS: tl.constexpr = (WIDTH + COLS - 1) // COLS
    split, col0 = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * COLS
    weights, sums = _weights(phi, weight, col0, WIDTH, COLS, ARCH), tl.zeros((COLS, 32), tl.float32)
    mix = tl.arange(0, 32)[None, :]
    for step in tl.range(0, SPAN // ROWS, num_stages=STAGES):
        row0 = split * SPAN + step * ROWS
        row = row0 + tl.arange(0, ROWS)[:, None]
        at, inside = tile_at(row0, col0, tokens, WIDTH, ROWS, COLS)
        tile = tl.load(x + at, mask=inside, other=0.0)
        grad = read(dh + row.to(tl.int64) * 32 + mix, (row < tokens) & (mix < 24), ARCH)
        sums = _times(tl.trans(tile), grad, sums, EXACT, PIECES, ARCH)
        result = widen(tile, ARCH) * (read(dms + row, row < tokens, ARCH) * (2 / WIDTH))
        if total is not None:
            result += read(total + at, inside, ARCH)
        write(dx + at, tl.dot(grad, weights, result, input_precision="tf32x3" if EXACT else "tf32"), inside, ARCH)
    at, inside = tile_at(0, col0, 24, WIDTH, 32, COLS)
    tl.store(parts + split.to(tl.int64) * 24 * WIDTH + at, tl.trans(sums), mask=inside)


@triton.jit
def mhc_weights_sum_kernel(
    phi: tl.tensor,
    weight: tl.tensor,
    parts: tl.tensor,
    dphi: tl.tensor,
    dweight: tl.tensor,
    tokens: tl.int32,
    splits: tl.int32,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    col = tl.program_id(0) * COLS + tl.arange(0, COLS)[None, :]
    at, inside = tile_at(0, tl.program_id(0) * COLS, 24, WIDTH, 32, COLS)
    total, first = tl.zeros((32, COLS), tl.float32), 0
    while first < splits:
        for ahead in tl.static_range(4):
            split = first + ahead
            total += read(parts + tl.cast(split, tl.int64) * 24 * WIDTH + at, inside & (split < splits), ARCH)
        first += 4
    if weight is not None:
        write(dweight + col, tl.sum(total * read(phi + at, inside, ARCH), 0, keep_dims=True), col < WIDTH, ARCH)
        total *= read(weight + col, col < WIDTH, ARCH)
    write(dphi + at, total, inside, ARCH)
