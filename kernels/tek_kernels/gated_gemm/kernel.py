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
    grad: tl.tensor,
    rows: tl.int32,
    cols: tl.int32,
    depth: tl.int32,
    stored_rows: tl.int32,
    A: tl.constexpr,
    B: tl.constexpr,
    BACKWARD: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A 128 by 128 tile of A·Bᵀ, which is x or, backward, grad. Every FP8 value is exact in FP16."""
    out, width = grad if BACKWARD else x, cols if BACKWARD else 2 * cols
    row0, block = tl.program_id(0) // (width // 128) * 128, tl.program_id(0) % (width // 128)
    row, col = row0 + tl.arange(0, 128), block * 128 + tl.arange(0, 128)
    total = tl.zeros((128, 128), tl.float32)
    done = 0
    while done < depth:
        k = done + tl.arange(0, 64)
        a = tl.load(a_data + offsets(row, k, depth), mask=(row < rows)[:, None] & (k < depth)[None, :], other=0)
        b = tl.load(b_data + offsets(col, k, depth), mask=(k < depth)[None, :], other=0)
        part = tl.dot(
            decode_fp8(a, tl.constexpr(A.fmt), ARCH).to(tl.float16),
            decode_fp8(b, tl.constexpr(B.fmt), ARCH).to(tl.float16).T,
        )
        if A.block:
            of_rows = tl.load(a_scale + tl.cast(done // 128, tl.int64) * stored_rows + row, mask=row < rows, other=0.0)
            part *= (of_rows * tl.load(b_scale + block * (tl.cdiv(depth, 512) * 4) + done // 128))[:, None]
        total += part
        done += 64
    if not A.block:
        total *= tl.load(a_scale) * tl.load(b_scale)
    store_tile(out, narrow(total, out.dtype.element_ty, ARCH), row0, block * 128, rows, width)
