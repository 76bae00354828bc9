"""The tiles that the grouped kernel stores: x's own, or a scaled activation's.

`inputs` is (x, a table of the groups' addresses in its place, grad, probs, the activation's width).
"""

import triton
import triton.language as tl

from tek_kernels.activation.kernel import activated
from tek_kernels.pieces.numbers import widen
from tek_kernels.pieces.tile import load_tile, prefetch_tile


@triton.jit
def _matrix(inputs: tl.tuple, group: tl.tensor, shift: tl.tensor, JOB: tl.constexpr) -> tl.tensor:
    """Where row 0 of x would be, as the group counts its rows."""
    if inputs[1] is None:
        x = inputs[0] + shift * (inputs[4] * (1 + JOB.gated))
    else:
        x = tl.multiple_of(tl.load(inputs[1] + group).to(tl.pointer_type(JOB.element)), 16)
    return x


@triton.jit
def prefetch(inputs: tl.tuple, later: tl.tuple, JOB: tl.constexpr) -> None:
    """Bring into L2 what a later tile will read. That is (group, row0, col0, shift, end)."""
    group, row0, col0, shift, end = later
    cols = inputs[4]
    stride = cols * (1 + JOB.gated)
    x = _matrix(inputs, group, shift, JOB) + row0.to(tl.int64) * stride + col0
    corner = col0 * 0, 1, end - row0, cols - col0
    prefetch_tile(x, *corner, JOB.tile_rows, JOB.tile_cols, stride)
    if JOB.gated:
        prefetch_tile(x + cols, *corner, JOB.tile_rows, JOB.tile_cols, stride)
    if inputs[2] is not None:
        prefetch_tile(inputs[2] + (shift + row0) * cols + col0, *corner, JOB.tile_rows, JOB.tile_cols, cols)


@triton.jit
def _load(
    x: tl.tensor, place: tl.tuple, stride: tl.tensor, sources: tl.tensor, JOB: tl.constexpr, LAST: tl.constexpr
) -> tl.tensor:
    _, row0, col0, _, end, width = place
    ROWS: tl.constexpr = JOB.tile_rows
    ONCE: tl.constexpr = JOB.activation is not None or (JOB.fused and LAST)
    EVICT: tl.constexpr = JOB.eviction if LAST else ""
    return load_tile(
        x, row0, col0, end, width, ROWS, JOB.tile_cols, JOB.run, JOB.arch, stride, False, ONCE, sources, EVICT
    )


@triton.jit
def _columns(col: tl.tensor, cols: tl.tensor, JOB: tl.constexpr) -> tl.tuple:
    """For columns of the result: the activation's column, its gate's column in x, and whether it is a linear half's."""
    RUN: tl.constexpr = JOB.interleave
    source, second = col, col < 0
    if JOB.mixed and RUN > 0:
        source, second = col // (2 * RUN) * RUN + col % RUN, col // RUN % 2 == 1
    elif JOB.mixed:
        source, second = col - tl.where(col < cols, 0, cols), col >= cols
    gate = source // RUN * (2 * RUN) + source % RUN if RUN > 0 else source
    if JOB.together:  # Triton cannot tell by itself
        source = tl.max_contiguous(tl.multiple_of(source, 8), 8)
        gate = tl.max_contiguous(tl.multiple_of(gate, 8), 8)
    return source, gate, second


@triton.jit
def produce(inputs: tl.tuple, place: tl.tuple, JOB: tl.constexpr, LAST: tl.constexpr) -> tl.tuple:
    """A tile, its partner in the second half of a gated gradient, and its rows' parts of the gradient of `probs`.

    A `mixed` tile has columns of both halves, and reads all that either needs. Only a measuring read is not the `LAST`.
    """
    KIND: tl.constexpr = JOB.activation
    group, row0, col0, shift, end, _ = place
    x, cols, row = _matrix(inputs, group, shift, JOB), inputs[4], row0 + tl.arange(0, JOB.tile_rows)
    source, gate, is_second = _columns(col0 + tl.arange(0, JOB.tile_cols), cols, JOB)
    tile = _load(x, place, cols * (1 + JOB.gated), gate, JOB, LAST)
    linear, upstream = None, None
    if JOB.gated:
        linear = _load(x + (JOB.interleave if JOB.interleave > 0 else cols), place, 2 * cols, gate, JOB, LAST)
    if inputs[2] is not None:
        upstream = _load(inputs[2] + shift * cols, place, cols, source, JOB, LAST)
    if inputs[3] is not None:
        weights = widen(tl.load(inputs[3] + shift + row, mask=row < end, other=0.0), JOB.arch)[:, None]

    second, parts = tile, row
    if upstream is not None and inputs[3] is not None:
        products = activated(tile, linear, None, KIND, JOB.arch)[0] * upstream
        parts = tl.sum(tl.where(is_second[None, :], 0.0, products) if JOB.mixed else products, 1)
        upstream *= weights
    if KIND is not None:
        tile, second = activated(tile, linear, upstream, KIND, JOB.arch)
    if upstream is None and inputs[3] is not None:
        tile *= weights
    return (tl.where(is_second[None, :], second, tile) if JOB.mixed else tile), second, parts
