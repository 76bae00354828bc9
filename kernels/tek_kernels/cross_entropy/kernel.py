"""The kernels of the cross entropy.

A row may start anywhere, since a vocabulary may be odd. Its body is the aligned 16-byte vectors that lie wholly inside
it, and its fringe is the few elements before and after those.
"""

import triton
import triton.language as tl

from tek_kernels.pieces.numbers import FP32_MAX, divide, narrow, widen

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` takes three more instructions, to keep subnormal results."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def _target(target: tl.tensor, row: tl.tensor, rows: tl.tensor, ignore_idx: tl.tensor) -> tl.tuple:
    """A row's target, and whether the row counts."""
    label = tl.load(target + row, mask=row < rows, other=0)
    return label, (row < rows) & (label != ignore_idx)


@triton.jit
def _column(label: tl.tensor, first: tl.tensor, vocab: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """A target's column in the shard from `first` on: `vocab` if it lies in another, and -1 if in none."""
    own = tl.where((label >= first) & (label - first < vocab), label - first, vocab)
    return tl.where((label >= 0) & (label < whole), own, -1).to(tl.int32)


@triton.jit
def _divide_row(row: tl.tensor, vocab: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """Where the body starts in the matrix and in the row, its vectors, and the fringe's columns with their mask."""
    start = row.to(tl.int64) * vocab
    body = (start + (LANES - 1)) // LANES * LANES
    lead = (body - start).to(tl.int32)
    vectors = tl.maximum(vocab - lead, 0) // LANES
    index = tl.arange(0, 2 * LANES)
    fringe = tl.where(index < lead, index, index + vectors * LANES)
    return body, lead, vectors, fringe, fringe < vocab


@triton.jit
def logit_stats_kernel(
    logits: tl.tensor,
    target: tl.tensor,
    stats: tl.tensor,
    rows: tl.int32,
    vocab: tl.int32,
    first: tl.int32,
    whole: tl.int32,
    ignore_idx: tl.int32,
    SMOOTHED: tl.constexpr,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A program reads one row, once. Each vector's place in the tile keeps a running maximum and sum of its own."""
    LANES: tl.constexpr = 128 // logits.dtype.element_ty.primitive_bitwidth
    row, field = tl.program_id(0), tl.arange(0, 4)
    label, counts = _target(target, row, rows, ignore_idx)
    label = _column(label, first, vocab, whole)
    found = tl.zeros((4,), tl.float32)
    if counts:
        body, _, vectors, fringe, in_row = _divide_row(row, vocab, LANES)
        start, share = logits + row.to(tl.int64) * vocab, divide(1.0, whole)
        picked = widen(tl.load(start + label, mask=(label >= 0) & (label < vocab), other=0.0), ARCH)
        edge = tl.where(in_row, widen(tl.load(start + fringe, mask=in_row), ARCH), float("-inf"))
        # A finite start, so that a run of -inf gives exp(-inf) and not exp(-inf + inf).
        peaks = tl.full((VECTORS,), -FP32_MAX, tl.float32)
        sums, averages = tl.zeros_like(peaks), tl.zeros_like(peaks)
        done = 0
        while done < vectors:
            vector = done + tl.arange(0, VECTORS)
            inside = vector < vectors
            pointers = logits + body + vector[:, None] * LANES + tl.arange(0, LANES)[None, :]
            x = widen(tl.load(pointers, mask=inside[:, None], other=0.0), ARCH)
            higher = tl.where(inside, tl.maximum(peaks, tl.max(x, 1)), peaks)
            added = tl.where(inside, tl.sum(_exp(x - higher[:, None]), 1), 0.0)
            peaks, sums = higher, tl.fma(sums, _exp(peaks - higher), added)
            if SMOOTHED:
                averages += tl.sum(x * share, 1)
            done += VECTORS
        largest = tl.maximum(tl.max(peaks), tl.max(edge))
        total = tl.sum(sums * _exp(peaks - largest)) + tl.sum(_exp(edge - largest))
        found = tl.where(field == 0, largest, tl.where(field == 1, total, found))
        found = tl.where(field == 2, tl.where(label < 0, float("nan"), picked), found)
        if SMOOTHED:
            found = tl.where(field == 3, tl.sum(averages) + tl.sum(tl.where(in_row, edge * share, 0.0)), found)
    if row < rows:
        tl.store(stats + row.to(tl.int64) * 4 + field, found)


@triton.jit
def cross_entropy_kernel(
    target: tl.tensor,
    stats: tl.tensor,
    loss: tl.tensor,
    counted: tl.tensor,
    rows: tl.int32,
    ignore_idx: tl.int32,
    smoothing: tl.float32,
    ROWS: tl.constexpr,
) -> None:
    """loss = log Σ exp(x) - (1 - s)·x[target] - s·mean(x). One program takes the mean, so its order is fixed."""
    totals, tallies = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.int32)
    row0 = tl.program_id(0).to(tl.int64) * ROWS
    while row0 < rows:
        row = row0 + tl.arange(0, ROWS)
        counts = _target(target, row, rows, ignore_idx)[1]
        fields = tl.load(stats + row[:, None] * 4 + tl.arange(0, 4)[None, :], mask=counts[:, None], other=1.0)
        even, odd = tl.split(tl.reshape(fields, (ROWS, 2, 2)))
        largest, picked = tl.split(even)
        total, average = tl.split(odd)
        losses = tl.log(total) + (1 - smoothing) * (largest - picked) + smoothing * (largest - average)
        if counted is None:
            tl.store(loss + row, losses, mask=row < rows)
        totals, tallies = totals + losses, tallies + counts.to(tl.int32)
        row0 += tl.num_programs(0).to(tl.int64) * ROWS
    if counted is not None:
        tl.store(counted, tl.sum(tallies))
        tl.store(loss, divide(tl.sum(totals), tl.maximum(tl.sum(tallies), 1)))


@triton.jit
def _gradient(x: tl.tensor, hit: tl.tensor, terms: tl.tuple, ARCH: tl.constexpr) -> tl.tensor:
    largest, scale, elsewhere, at_label = terms
    return narrow(tl.fma(_exp(widen(x, ARCH) - largest), scale, tl.where(hit, at_label, elsewhere)), x.dtype, ARCH)


@triton.jit
def cross_entropy_gradient_kernel(
    target: tl.tensor,
    stats: tl.tensor,
    upstream: tl.tensor,
    counted: tl.tensor,
    logits: tl.tensor,
    gradient: tl.tensor,
    rows: tl.int32,
    vocab: tl.int32,
    first: tl.int32,
    whole: tl.int32,
    ignore_idx: tl.int32,
    across: tl.int32,
    smoothing: tl.float32,
    VECTORS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """gradient = upstream · (softmax(x) - (1 - s)·[column is the target] - s/V). Reads and writes each element once."""
    LANES: tl.constexpr = 128 // logits.dtype.element_ty.primitive_bitwidth
    row, chunk = tl.program_id(0) // across, tl.program_id(0) % across
    if row < rows:
        out = logits if gradient is None else gradient
        label, counts = _target(target, row, rows, ignore_idx)
        label = _column(label, first, vocab, whole)
        weight = tl.load(upstream + row) if counted is None else divide(tl.load(upstream), tl.load(counted))
        weight = tl.where(counts, tl.where(label < 0, float("nan"), weight), 0.0)
        largest, total = tl.load(stats + row.to(tl.int64) * 4), tl.load(stats + row.to(tl.int64) * 4 + 1)
        elsewhere = weight * -divide(smoothing, whole)
        terms = largest, divide(weight, tl.where(counts, total, 1.0)), elsewhere, elsewhere - weight * (1 - smoothing)

        body, lead, vectors, fringe, in_row = _divide_row(row, vocab, LANES)
        vector = (chunk * VECTORS + tl.arange(0, VECTORS))[:, None]
        column = vector * LANES + tl.arange(0, LANES)[None, :]
        x = tl.load(logits + body + column, mask=vector < tl.where(counts, vectors, 0), other=0.0)
        tl.store(out + body + column, _gradient(x, column == label - lead, terms, ARCH), mask=vector < vectors)
        if chunk == 0:
            start = row.to(tl.int64) * vocab
            edge = tl.load(logits + start + fringe, mask=fringe < tl.where(counts, vocab, 0), other=0.0)
            edge = _gradient(edge, fringe == label, terms, ARCH)
            tl.store(out + start + fringe, edge, mask=in_row)
