"""The kernel of dropout."""

import triton
import triton.language as tl

from tek_kernels.pieces.numbers import narrow
from tek_kernels.pieces.nvfp4 import noise
from tek_kernels.pieces.tile import load_tile, store_tile


@triton.jit
def dropout_kernel(
    x: tl.tensor,
    seed: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    cols: tl.int32,
    across: tl.int32,
    threshold: tl.int32,
    gain: tl.float32,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """out = x·gain where an element stays, plus the residual. Reads each input once, and stores no mask."""
    row0, col0 = tl.program_id(0) // across * TILE_ROWS, tl.program_id(0) % across * TILE_COLS
    tile = load_tile(x, row0, col0, rows, cols, TILE_ROWS, TILE_COLS, 1, ARCH)
    if residual is not None:
        added = load_tile(residual, row0, col0, rows, cols, TILE_ROWS, TILE_COLS, 1, ARCH)
    tile *= tl.where(noise(seed, row0, col0, TILE_ROWS, TILE_COLS, 0) >= threshold, gain, 0.0)
    if residual is not None:
        tile += added
    store_tile(out, narrow(tile, out.dtype.element_ty, ARCH), row0, col0, rows, cols)
