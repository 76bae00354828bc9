"""The plain twin of Hopper's kernel. It is there to be checked in the interpreter, and is not fast."""

import triton
import triton.language as tl

from tek_kernels.pieces.numbers import decode_fp8, narrow
from tek_kernels.pieces.tile import offsets, store_tile


@triton.jit
def plain_gemm_kernel(
    a_data: tl.tensor,
    b_data: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    x: tl.tensor,
    rows: tl.int32,
    cols: tl.int32,
    depth: tl.int32,
    A_FMT: tl.constexpr,
    B_FMT: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One tile of x = A·Bᵀ, which is 2·`cols` wide. Every FP8 value is exact in FP16."""
    row0, col0 = tl.program_id(0) // (2 * cols // TILE) * TILE, tl.program_id(0) % (2 * cols // TILE) * TILE
    row, col = row0 + tl.arange(0, TILE), col0 + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    done = 0
    while done < depth:
        k = done + tl.arange(0, 64)
        a = tl.load(a_data + offsets(row, k, depth), mask=(row < rows)[:, None] & (k < depth)[None, :], other=0)
        b = tl.load(b_data + offsets(col, k, depth), mask=(k < depth)[None, :], other=0)
        total = tl.dot(decode_fp8(a, A_FMT, ARCH).to(tl.float16), decode_fp8(b, B_FMT, ARCH).to(tl.float16).T, total)
        done += 64
    total *= tl.load(a_scale) * tl.load(b_scale)
    store_tile(x, narrow(total, x.dtype.element_ty, ARCH), row0, col0, rows, 2 * cols)
