"""The grouped kernels that quantize nothing: the last sums of gradients, and dequantization."""

import triton
import triton.language as tl

from tek_kernels.dequantize.kernel import dequantize_tile
from tek_kernels.grouped_quantize.schedule import STRIPE, locate
from tek_kernels.pieces.numbers import narrow
from tek_kernels.pieces.sums import add_up_columns
from tek_kernels.pieces.tile import store_tile


@triton.jit
def group_sum_kernel(
    firsts: tl.tensor,
    dbias_parts: tl.tensor,
    dbias: tl.tensor,
    stripes: tl.int32,
    down: tl.int32,
    stride: tl.int32,
    cols: tl.int32,
    across: tl.int32,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """dbias[g] = Σ of group g's rows of `dbias_parts`, of which a stripe has `down`."""
    group = tl.program_id(0) // across
    if firsts is None:
        first, count = group * stripes, stripes
    else:
        first = tl.load(firsts + group)
        count = tl.load(firsts + group + 1) - first
    parts, sums = dbias_parts + first.to(tl.int64) * down * stride, dbias + group.to(tl.int64) * cols
    col0 = tl.program_id(0) % across * TILE_COLS
    add_up_columns(parts, sums, col0, count * down, stride, cols, TILE_ROWS, TILE_COLS, ARCH)


@triton.jit
def row_sum_kernel(
    dprobs_parts: tl.tensor,
    dprobs: tl.tensor,
    across: tl.int32,
    rows: tl.int32,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """dprobs[r] = Σ dprobs_parts[:, r], which has a number from each tile across."""
    add_up_columns(dprobs_parts, dprobs, tl.program_id(0) * TILE_COLS, across, rows, rows, TILE_ROWS, TILE_COLS, ARCH)


@triton.jit
def grouped_dequantize_kernel(
    steps: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    amax: tl.tensor,
    values: tl.tensor,
    groups: tl.int32,
    rows: tl.int32,
    cols: tl.int32,
    stride: tl.int32,
    scale_stride: tl.int32,
    across: tl.int32,
    stripes: tl.int32,
    data_step: tl.int64,
    scale_step: tl.int64,
    amax_step: tl.int64,
    SPEC: tl.constexpr,
    COLUMNS: tl.constexpr,
    FLIPPED: tl.constexpr,
    OUTER: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`dequantize_kernel` for one group's tile. In a ragged column copy (`COLUMNS`), stripes run down the matrix."""
    index = tl.program_id(0)
    RAGGED: tl.constexpr = steps is not None
    group, _, first, shift, end = locate(
        None, groups, steps, index, across, rows, stripes, RAGGED, STRIPE if COLUMNS else TILE_ROWS
    )
    if COLUMNS:
        row0, col0, end = index % across * TILE_ROWS, first, rows
    else:
        row0, col0 = first, index % across * TILE_COLS
        data += shift * stride if RAGGED else group * data_step
        values += shift * cols
    if group < groups:
        if amax is not None:
            amax += group * amax_step
        place = row0, col0, end, cols, stride, scale_stride
        scales = scale + group * scale_step
        dequantize_tile(data, scales, amax, values, *place, SPEC, FLIPPED, OUTER, TILE_ROWS, TILE_COLS, ARCH)
    elif RAGGED and (COLUMNS or group == groups):
        zeros = narrow(tl.zeros((TILE_ROWS, TILE_COLS), tl.float32), values.dtype.element_ty, ARCH)
        store_tile(values, zeros, row0, col0, end, cols)
