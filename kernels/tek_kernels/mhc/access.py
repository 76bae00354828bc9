"""Loads into FP32, and stores from it, for arrays of any float type."""

import triton
import triton.language as tl

from tek_kernels.pieces.numbers import narrow, widen


@triton.jit
def read(pointers: tl.tensor, mask: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    return widen(tl.load(pointers, mask=mask, other=0.0), ARCH)


@triton.jit
def write(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, ARCH: tl.constexpr) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty, ARCH), mask=mask)


@triton.jit
def tile_at(
    row0: tl.tensor, col0: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tuple:
    """The offsets of a tile of a dense [rows, WIDTH] matrix, and which of them are inside it."""
    row, col = row0 + tl.arange(0, ROWS)[:, None], col0 + tl.arange(0, COLS)[None, :]
    return row.to(tl.int64) * WIDTH + col, (row < rows) & (col < WIDTH)
