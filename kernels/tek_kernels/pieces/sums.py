"""Column sums in two launches: each program stores its own, and a second kernel adds those up in a fixed order."""

import triton
import triton.language as tl

from tek_kernels.pieces.numbers import narrow
from tek_kernels.pieces.tile import offsets


@triton.jit
def store_column_sums(parts: tl.tensor, x: tl.tensor, row0: tl.tensor, col0: tl.tensor, cols: tl.tensor) -> None:
    """Sum the tile x into its row of `parts`."""
    col = col0 + tl.arange(0, x.shape[1])
    tl.store(parts + (row0 // x.shape[0]).to(tl.int64) * cols + col, tl.sum(x, 0), mask=col < cols)


@triton.jit
def add_up_columns(
    parts: tl.tensor,
    sums: tl.tensor,
    col0: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    cols: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """sums[c] = Σ parts[:, c], for the columns from `col0`."""
    col = col0 + tl.arange(0, TILE_COLS)
    total = tl.zeros((TILE_ROWS, TILE_COLS), tl.float32)
    row0 = 0
    while row0 < rows:  # the interpreter cannot take a run-time bound in `range`
        row = row0 + tl.arange(0, TILE_ROWS)
        inside = (row < rows)[:, None] & (col < stride)[None, :]
        total += tl.load(parts + offsets(row, col, stride), mask=inside, other=0.0)
        row0 += TILE_ROWS
    tl.store(sums + col, narrow(tl.sum(total, 0), sums.dtype.element_ty, ARCH), mask=col < cols)
