"""The kernel of the forward pass."""

# Triton builds tuples a part at a time.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tek_kernels.attention import fp8, heads
from tek_kernels.attention.heads import part_start, part_width
from tek_kernels.attention.places import band_of, between, granule_of, locate, span_of, tiles_met
from tek_kernels.attention.scores import HIDDEN, LOG2E, kept_of, level_of, scores_of, weights_of
from tek_kernels.pieces.numbers import widen

#: Probabilities are cast to FP8 times 2 to this power, which makes use of the format's range.
FP8_SHIFT, FP8_UNSHIFT = tl.constexpr(8), tl.constexpr(2.0**-8)


@triton.jit
def softmax_step(scores: tl.tensor, scale: tl.tensor, top: tl.tensor, mass: tl.tensor, B: tl.constexpr) -> tl.tuple:
    """A tile's weights, the factor on what came before it, and each row's new maximum and sum of weights."""
    highest = tl.max(scores, 1)
    highest = tl.maximum(top, highest * scale if B.folded else highest)
    weights = weights_of(scores, scale, level_of(highest, B)[:, None], FP8_SHIFT if B.fp8 else 0, B)
    decay = tl.exp2((top - tl.where(highest == HIDDEN, 0.0, highest)) * LOG2E)
    return weights, decay, highest, mass * decay + tl.sum(weights, 1)


@triton.jit
def _add_values(
    total: tl.tuple, decay: tl.tensor, weights: tl.tensor, values: tl.tuple, index: tl.tensor, B: tl.constexpr
) -> tl.tuple:
    """total x decay + weights·V, for one tile of V."""
    result = ()
    if B.fp8:
        codes = heads.to_fp8(fp8.in_operand_order(weights), B)
        for i in tl.static_range(len(total)):
            v = heads.read(values[i], index, 0, part_width(B.v_size, i), B.granule)[0]
            # Added outside the product: FP8 tensor cores truncate their sums to 14 bits, which a long row would show.
            result += (tl.fma(total[i], decay, heads.dot(codes, tl.trans(v), tl.zeros_like(total[i]), B)),)
    else:
        for i in tl.static_range(len(total)):
            result += (total[i] * decay,)
        result = heads.accumulate(result, weights, heads.read(values, 0, index * B.columns, B.columns, B.v_size), B)
    return result


@triton.jit
def normalizer(
    top: tl.tensor, mass: tl.tensor, unit: tl.tensor, call: tl.tuple, head: tl.tensor, B: tl.constexpr
) -> tl.tuple:
    """Each row's log-sum, and what to multiply its weighted sum by. `mass` is the sum of exp(score - top)."""
    gain = 1.0
    if B.fp8:
        mass, unit = mass * FP8_UNSHIFT, unit * FP8_UNSHIFT
    if call.sink is not None:
        sink = widen(tl.load(call.sink + head), B.arch)
        level = tl.maximum(top, sink)
        gain = tl.exp(top - tl.where(level == HIDDEN, 0.0, level))
        top, mass = level, mass * gain + tl.exp(sink - tl.where(level == HIDDEN, 0.0, level))
    return top + tl.log(mass), tl.where(mass == 0, 0.0, gain / mass) * (call.boost * unit)


@triton.jit
def attention_forward_kernel(
    call: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    k_codes: tl.tuple,
    v_codes: tl.tuple,
    out: tl.tuple,
    lse: tl.tuple,
    row_max: tl.tuple,
    q_rounded: tl.tuple,
    B: tl.constexpr,
) -> None:
    """out = softmax(scores)·V for a tile of one head's queries, with a running maximum and sum.

    Reads q once, and the tiles of k and v that the window reaches. Under a causal mask later queries have more to
    do, so they start first.
    """
    sequence, head, first = locate(tl.program_id(0), call.queries, call.batch, B.rows, True)
    queries, keys = span_of(call.queries, sequence, call.batch), span_of(call.keys, sequence, call.batch)
    if first >= queries[2]:
        return
    band, kv_head = band_of(call, sequence, queries[1], keys[1], B), head // (call.queries.heads // call.keys.heads)
    begin, end = tiles_met(first, band, B.rows, B.columns, False)
    q_tile = heads.load(heads.view_of(q, sequence, head, queries, B.qk_size), first, B.rows, B.qk_size)
    if B.fp8:
        granule = granule_of(call.keys, call.batch, sequence, kv_head, keys[0], B.granule)
        k_stream = fp8.open_codes(k_codes, sequence, kv_head, 1, keys, B.columns, B.qk_size, B)
        v_stream = fp8.open_transposed(v_codes, granule, keys[1], B)
    else:
        k_view = heads.view_of(k, sequence, kv_head, keys, B.qk_size, call.pages)
        v_view = heads.view_of(v, sequence, kv_head, keys, B.v_size, call.pages)
        k_stream = heads.open_stream(k_view, 1, B.columns, B.qk_size, B)
        v_stream = heads.open_stream(v_view, 1, B.columns, B.v_size, B)

    # An infinity in q can make every score -inf, which must not pass for a row that is all hidden.
    mass = heads.row_amax(q_tile, B) * 0.0
    q_tile, q_step = heads.operand(q_tile, B)
    if q_rounded is not None:
        target = heads.view_of(q_rounded, sequence, head, queries, B.qk_size)
        heads.store(target, first, queries[2], q_tile, q_step, B.qk_size, B)
    top, total = tl.full((B.rows,), HIDDEN, tl.float32), heads.zeros(B.rows, B.v_size)
    unit = tl.full((), 1.0, tl.float32)  # of `total`: the scale of the last FP8 tile of V
    for index in between(begin, end):
        place = sequence, head, first, index * B.columns
        k_tile = heads.read(k_stream, 0, place[3], B.columns, part_start(B.qk_size) if B.fp8 else B.qk_size)
        scale = call.scale
        if B.fp8:
            scale *= q_step * fp8.step_of(k_codes, granule + index, B)
            v_step = fp8.step_of(v_codes, granule + index, B)
        scores = scores_of(heads.inner(q_tile, k_tile, B), scale, call, place, band, False, B)
        weights, decay, top, mass = softmax_step(scores, scale, top, mass, B)
        if call.seed is not None:
            weights = tl.where(kept_of(call, place, False, B), weights, 0.0)
        if B.fp8:
            decay, unit = decay * (unit / v_step), v_step
        total = _add_values(total, decay[:, None], weights, v_stream, index, B)

    log_sum, factor = normalizer(top, mass, unit, call, head, B)
    heads.store(
        heads.view_of(out, sequence, head, queries, B.v_size), first, queries[2], total, factor[:, None], B.v_size, B
    )
    heads.store_rows(lse, sequence, head, queries, first, log_sum[:, None], HIDDEN)
    if row_max is not None:
        heads.store_rows(row_max, sequence, head, queries, first, (top + mass * 0.0)[:, None], HIDDEN)
