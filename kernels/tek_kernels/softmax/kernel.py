"""The kernel of the softmax and of its gradient."""

import triton
import triton.language as tl

from tek_kernels.attention.scores import HIDDEN, LOG2E
from tek_kernels.pieces.numbers import FP32_MAX, narrow, widen


@triton.jit
def _read(
    x: tl.tensor,
    mask: tl.tensor,
    grad: tl.tensor,
    place: tl.tuple,
    column: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """A tile of scores, twice; or of the softmax and its gradient."""
    start, mask_start, query, length = place
    inside = column < length
    if CAUSAL:  # in whole vectors, so that loads stay wide
        inside &= column < (query // 16 + 1) * 16
    first = widen(tl.load(x + start + column, mask=inside, other=0.0), ARCH)
    if grad is not None:
        second = widen(tl.load(grad + start + column, mask=inside, other=0.0), ARCH)
    else:
        seen = inside & (column <= query) if CAUSAL else inside
        if mask is not None:
            seen &= tl.load(mask + mask_start + column, mask=inside, other=0) == 0
        first = tl.where(seen, first * scale, HIDDEN)
        second = first
    return first, second


@triton.jit
def _weights(scores: tl.tensor, top: tl.tensor) -> tl.tensor:
    return tl.exp2((scores - top) * LOG2E)


@triton.jit
def _add(tile: tl.tuple, top: tl.tensor, total: tl.tensor, GRADIENT: tl.constexpr) -> tl.tuple:
    """Each row's largest score and sum of weights, or its Σ p·dp, with one more tile."""
    if GRADIENT:
        total += tl.sum(tile[0] * tile[1], 1, keep_dims=True)
    else:
        highest = tl.maximum(top, tl.max(tile[0], 1, keep_dims=True))
        top, total = highest, total * _weights(top, highest) + tl.sum(_weights(tile[0], highest), 1, keep_dims=True)
    return top, total


@triton.jit
def _write(
    target: tl.tensor,
    inside: tl.tensor,
    tile: tl.tuple,
    top: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    GRADIENT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    if GRADIENT:
        values = tile[0] * (tile[1] - total) * scale
    else:
        values = _weights(tile[0], top) * (1.0 / tl.where(total == 0, 1.0, total))
    tl.store(target, narrow(values, target.dtype.element_ty, ARCH), mask=inside)


@triton.jit
def softmax_kernel(
    x: tl.tensor,
    mask: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    keys: tl.int32,
    heads: tl.int32,
    queries: tl.int32,
    mask_batch: tl.int32,
    mask_head: tl.int32,
    mask_query: tl.int32,
    scale: tl.float32,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    LONG: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """out = softmax(x·scale), or x·(grad - Σ x·grad)·scale. Reads each input once, and twice if a row is `LONG`.

    The mask's steps count its rows. Under `CAUSAL`, what is hidden is not read.
    """
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    lane, query, length = row // queries, row % queries, (row < rows).to(tl.int32) * keys
    mask_row = lane // heads * mask_batch + lane % heads * mask_head + query * mask_query
    place = row.to(tl.int64) * keys, mask_row.to(tl.int64) * keys, query, length
    # A finite start, so that a row of -inf gives exp(-inf) and not exp(-inf + inf).
    top, total = tl.full((ROWS, 1), -FP32_MAX, tl.float32), tl.full((ROWS, 1), 0, tl.float32)
    tile = _read(x, mask, grad, place, column, scale, CAUSAL, ARCH)
    top, total = _add(tile, top, total, grad is not None)
    if LONG:
        done = WIDTH
        while done < keys:
            top, total = _add(
                _read(x, mask, grad, place, done + column, scale, CAUSAL, ARCH), top, total, grad is not None
            )
            done += WIDTH
    _write(out + place[0] + column, column < length, tile, top, total, scale, grad is not None, ARCH)
    if LONG:
        done = WIDTH
        while done < keys:
            later = _read(x, mask, grad, place, done + column, scale, CAUSAL, ARCH)
            target = out + place[0] + (done + column)
            _write(target, done + column < length, later, top, total, scale, grad is not None, ARCH)
            done += WIDTH
