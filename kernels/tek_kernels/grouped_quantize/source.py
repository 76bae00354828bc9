"""The tiles that the grouped kernel stores: x's own, or a scaled activation's. `KIND` is None for the former."""

import triton
import triton.language as tl

from tek_kernels.activation.kernel import activated
from tek_kernels.pieces.numbers import widen
from tek_kernels.pieces.tile import load_tile, prefetch_tile


@triton.jit
def prefetch(
    x: tl.tensor, grad: tl.tensor, col0: tl.tensor, rows: tl.tensor, cols: tl.tensor, JOB: tl.constexpr
) -> None:
    """Bring into L2 what a tile reads from the first `rows` rows of x and grad. An interleaved x is left alone."""
    ROWS: tl.constexpr = JOB.tile_rows
    COLS: tl.constexpr = JOB.tile_cols
    zero, stride = col0 * 0, cols * (1 + JOB.gated)
    if JOB.interleave == 0:
        prefetch_tile(x + col0, zero, 1, rows, cols - col0, ROWS, COLS, stride)
        if JOB.gated:
            prefetch_tile(x + cols + col0, zero, 1, rows, cols - col0, ROWS, COLS, stride)
        if grad is not None:
            prefetch_tile(grad + col0, zero, 1, rows, cols - col0, ROWS, COLS, cols)


@triton.jit
def _load(
    x: tl.tensor, place: tl.tuple, stride: tl.tensor, sources: tl.tensor, JOB: tl.constexpr, EVICT: tl.constexpr
) -> tl.tensor:
    ONCE: tl.constexpr = JOB.activation is not None
    return load_tile(x, *place, JOB.tile_rows, JOB.tile_cols, JOB.run, JOB.arch, stride, False, ONCE, sources, EVICT)


@triton.jit
def _columns(col: tl.tensor, cols: tl.tensor, JOB: tl.constexpr) -> tl.tuple:
    """For columns of the result: the activation's column, its gate's column in x, and whether it is a linear half's."""
    RUN: tl.constexpr = JOB.interleave
    source, second = col, col < 0
    if JOB.mixed and RUN > 0:
        source, second = col // (2 * RUN) * RUN + col % RUN, col // RUN % 2 == 1
    elif JOB.mixed:
        source, second = tl.where(col < cols, col, col - cols), col >= cols
    return source, (source // RUN * (2 * RUN) + source % RUN if RUN > 0 else source), second


@triton.jit
def produce(
    inputs: tl.tuple,
    row0: tl.tensor,
    col0: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    JOB: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tuple:
    """A tile, its partner in the second half of a gated gradient, and its rows' parts of the gradient of `probs`.

    `inputs` is (x, grad, probs). `cols` is the activation's width. A `mixed` tile has columns of both halves.
    """
    row = row0 + tl.arange(0, JOB.tile_rows)
    place = row0, col0, rows, cols * (1 + JOB.mixed)
    source, gate, is_second = _columns(col0 + tl.arange(0, JOB.tile_cols), cols, JOB)
    tile = _load(inputs[0], place, cols * (1 + JOB.gated), gate, JOB, EVICT)
    linear, upstream = None, None
    if JOB.gated:
        linear = _load(inputs[0] + (JOB.interleave if JOB.interleave > 0 else cols), place, 2 * cols, gate, JOB, EVICT)
    if inputs[1] is not None:
        upstream = _load(inputs[1], place, cols, source, JOB, EVICT)
    if inputs[2] is not None:
        weights = widen(tl.load(inputs[2] + row, mask=row < rows, other=0.0), JOB.arch)[:, None]

    second, parts = tile, row
    if upstream is not None and inputs[2] is not None:
        products = activated(tile, linear, None, JOB.activation, JOB.arch)[0] * upstream
        parts = tl.sum(tl.where(is_second[None, :], 0.0, products) if JOB.mixed else products, 1)
        upstream *= weights
    if JOB.activation is not None:
        tile, second = activated(tile, linear, upstream, JOB.activation, JOB.arch)
    if upstream is None and inputs[2] is not None:
        tile *= weights
    return (tl.where(is_second[None, :], second, tile) if JOB.mixed else tile), second, parts
