"""The kernels of the backward pass. Each gradient is summed by one program, in one order, so runs agree bit for bit.

With P the probabilities, dP = dout·Vᵀ, δ = Σ dout·out for each query, and dS = P(dP - δ). Under FP8, q·kᵀ and dP are
FP8 products, so P is that of the forward pass; the products that give the gradients keep the inputs' type.
"""

# Triton builds tuples a part at a time.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tek_kernels.attention import fp8, heads
from tek_kernels.attention.heads import part_start
from tek_kernels.attention.places import band_of, between, granule_of, locate, span_of, tiles_met
from tek_kernels.attention.scores import HIDDEN, gradients_of, level_of
from tek_kernels.pieces.numbers import narrow, widen


@triton.jit
def _kept(
    x: tl.tuple,
    sequence: tl.tensor,
    head: tl.tensor,
    span: tl.tuple,
    first: tl.tensor,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    B: tl.constexpr,
) -> tl.tuple:
    """`heads.operand` of one tile."""
    return heads.operand(heads.load(heads.view_of(x, sequence, head, span, SIZE), first, ROWS, SIZE), B)


@triton.jit
def _open(
    x: tl.tuple,
    codes: tl.tuple,
    sequence: tl.tensor,
    head: tl.tensor,
    count: tl.tensor,
    span: tl.tuple,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    B: tl.constexpr,
) -> tl.tuple:
    """Streams of an array and of its FP8 copy, if it has one."""
    streams = (heads.open_stream(heads.view_of(x, sequence, head, span, SIZE), count, ROWS, SIZE, B),)
    if B.fp8:
        streams += (fp8.open_codes(codes, sequence, head, count, span, ROWS, SIZE, B),)
    return streams


@triton.jit
def _read(
    streams: tl.tuple,
    codes: tl.tuple,
    head: tl.tensor,
    first: tl.tensor,
    granule: tl.tensor,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    B: tl.constexpr,
) -> tl.tuple:
    """A tile, the same as an operand of q·kᵀ or dP, and that one's scale."""
    tile = heads.read(streams[0], head, first, ROWS, SIZE)
    operand, step = tile, 1.0
    if B.fp8:
        operand = heads.read(streams[1], head, first, ROWS, part_start(SIZE))
        step = fp8.step_of(codes, granule + first // B.granule, B)
    return tile, operand, step


@triton.jit
def _slots(
    stats: tl.tensor,
    call: tl.tuple,
    sequence: tl.tensor,
    head: tl.tensor,
    span: tl.tuple,
    first: tl.tensor,
    B: tl.constexpr,
) -> tl.tensor:
    """Where a tile's log-sums are in `stats`, which is [granules, 2, granule]. Its δ are in the next row."""
    granule = granule_of(call.queries, call.batch, sequence, head, span[0], B.granule) + first // B.granule
    return stats + granule * (2 * B.granule) + first % B.granule + tl.arange(0, B.rows)[:, None]


@triton.jit
def attention_dq_kernel(
    call: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    dout: tl.tuple,
    lse: tl.tuple,
    k_codes: tl.tuple,
    v_codes: tl.tuple,
    dq: tl.tuple,
    stats: tl.tensor,
    dsink: tl.tuple,
    B: tl.constexpr,
) -> None:
    """dq = scale dS·K for a tile of one head's queries. Leaves their log-sums and δ, aligned, for the other kernels."""
    sequence, head, first = locate(tl.program_id(0), call.queries, call.batch, B.rows, True)
    queries, keys = span_of(call.queries, sequence, call.batch), span_of(call.keys, sequence, call.batch)
    if first >= queries[2]:
        return
    band, kv_head = band_of(call, sequence, queries[1], keys[1], B), head // (call.queries.heads // call.keys.heads)
    begin, end = tiles_met(first, band, B.rows, B.columns, False)
    k_streams = _open(k, k_codes, sequence, kv_head, 1, keys, B.columns, B.qk_size, B)
    v_streams = _open(v, v_codes, sequence, kv_head, 1, keys, B.columns, B.v_size, B)
    q_tile, q_step = _kept(q, sequence, head, queries, first, B.rows, B.qk_size, B)
    dout_tile, dout_step = _kept(dout, sequence, head, queries, first, B.rows, B.v_size, B)
    out_tile = heads.load(heads.view_of(out, sequence, head, queries, B.v_size), first, B.rows, B.v_size)
    delta = tl.full((B.rows, 1), 0, tl.float32)
    for i in tl.static_range(len(out_tile)):
        delta += tl.sum(heads.widened(dout_tile[i], B) * widen(out_tile[i], B.arch), 1, keep_dims=True) * dout_step

    row, rows = first + tl.arange(0, B.rows)[:, None], heads.view_of(lse, sequence, head, queries, 1)
    log_sum = tl.load(rows[0] + row * rows[1], mask=row < queries[1], other=HIDDEN)
    level = level_of(log_sum, B)
    if first < queries[1]:
        slots = _slots(stats, call, sequence, head, queries, first, B)
        tl.store(slots, level)
        tl.store(slots + B.granule, delta)
    if dsink is not None:
        sink = widen(tl.load(call.sink + head), B.arch)
        share = tl.exp(sink - tl.where(log_sum == HIDDEN, 0.0, log_sum))
        heads.store_rows(dsink, sequence, head, queries, first, -share * delta, 0.0)

    granule = granule_of(call.keys, call.batch, sequence, kv_head, keys[0], B.granule)
    total = heads.zeros(B.rows, B.qk_size)
    for index in between(begin, end):
        place = sequence, head, first, index * B.columns
        k_tile, k_operand, k_step = _read(k_streams, k_codes, 0, place[3], granule, B.columns, B.qk_size, B)
        _, v_operand, v_step = _read(v_streams, v_codes, 0, place[3], granule, B.columns, B.v_size, B)
        product, dp = heads.inner(q_tile, k_operand, B), heads.inner(dout_tile, v_operand, B) * (dout_step * v_step)
        _, ds = gradients_of(product, call.scale * q_step * k_step, dp, level, delta, call, place, band, False, B)
        total = heads.accumulate(total, ds, k_tile, B)
    heads.store(
        heads.view_of(dq, sequence, head, queries, B.qk_size), first, queries[2], total, call.scale, B.qk_size, B
    )


@triton.jit
def attention_dkdv_kernel(
    call: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    dout: tl.tuple,
    q_codes: tl.tuple,
    dout_codes: tl.tuple,
    stats: tl.tensor,
    dk: tl.tuple,
    dv: tl.tuple,
    B: tl.constexpr,
) -> None:
    """dk = scale dSᵀ·Q and dv = Pᵀ·dout for a tile of one head's keys, over all the query heads that share it."""
    sequence, kv_head, first = locate(tl.program_id(0), call.keys, call.batch, B.columns, False)
    queries, keys = span_of(call.queries, sequence, call.batch), span_of(call.keys, sequence, call.batch)
    if first >= keys[2]:
        return
    band, group = band_of(call, sequence, queries[1], keys[1], B), call.queries.heads // call.keys.heads
    begin, end = tiles_met(first, band, B.columns, B.rows, True)
    q_streams = _open(q, q_codes, sequence, kv_head * group, group, queries, B.rows, B.qk_size, B)
    dout_streams = _open(dout, dout_codes, sequence, kv_head * group, group, queries, B.rows, B.v_size, B)
    k_tile, k_step = _kept(k, sequence, kv_head, keys, first, B.columns, B.qk_size, B)
    v_tile, v_step = _kept(v, sequence, kv_head, keys, first, B.columns, B.v_size, B)
    granules = granule_of(call.queries, call.batch, sequence, kv_head * group, queries[0], B.granule)
    spacing = granule_of(call.queries, call.batch, sequence, kv_head * group + 1, queries[0], B.granule) - granules
    spacing, stats = spacing.to(tl.int32), stats + granules * (2 * B.granule)
    if B.tma:
        stats = tl.make_tensor_descriptor(
            stats, [2 * group * tl.maximum(spacing, 1), B.granule], [B.granule, 1], [1, B.rows]
        )

    dk_total, dv_total = heads.zeros(B.columns, B.qk_size), heads.zeros(B.columns, B.v_size)
    # Last queries first: under a causal mask all programs then read the same tiles at about the same time.
    member, index = group * 0, end - 1
    # Around the loop, so that its last products are awaited inside: otherwise ptxas may make every product synchronous.
    count = (end - begin) * group
    if count > 0:
        for _ in between(0, count):
            place, granule = (sequence, kv_head * group + member, index * B.rows, first), granules + member * spacing
            q_tile, q_operand, q_step = _read(q_streams, q_codes, member, place[2], granule, B.rows, B.qk_size, B)
            dout_tile, dout_operand, dout_step = _read(
                dout_streams, dout_codes, member, place[2], granule, B.rows, B.v_size, B
            )
            line, offset = 2 * (member * spacing + place[2] // B.granule), index % (B.granule // B.rows) * B.rows
            if B.tma:
                level, delta = stats.load([line, offset]), stats.load([line + 1, offset])
            else:
                slots = stats + line.to(tl.int64) * B.granule + offset + tl.arange(0, B.rows)[None, :]
                level, delta = tl.load(slots), tl.load(slots + B.granule)
            product, dp = heads.inner(k_tile, q_operand, B), heads.inner(v_tile, dout_operand, B) * (v_step * dout_step)
            p, ds = gradients_of(product, call.scale * k_step * q_step, dp, level, delta, call, place, band, True, B)
            dv_total = heads.accumulate(dv_total, p, dout_tile, B)
            dk_total = heads.accumulate(dk_total, ds, q_tile, B)
            member, index = (
                tl.where(member + 1 == group, 0, member + 1),
                tl.where(member + 1 == group, index - 1, index),
            )
    target = heads.view_of(dk, sequence, kv_head, keys, B.qk_size)
    heads.store(target, first, keys[2], dk_total, call.scale, B.qk_size, B)
    heads.store(heads.view_of(dv, sequence, kv_head, keys, B.v_size), first, keys[2], dv_total, 1.0, B.v_size, B)


@triton.jit
def _score_gradient(call: tl.tuple, arrays: tl.tuple, place: tl.tuple, B: tl.constexpr) -> tl.tensor:
    """dS of one tile, from scratch; zeros if none of it is seen."""
    q, k, v, dout, stats = arrays
    sequence, head, first, column = place
    queries, keys = span_of(call.queries, sequence, call.batch), span_of(call.keys, sequence, call.batch)
    band, kv_head = band_of(call, sequence, queries[1], keys[1], B), head // (call.queries.heads // call.keys.heads)
    begin, end = tiles_met(first, band, B.rows, B.columns, False)
    ds = tl.full((B.rows, B.columns), 0, tl.float32)
    if (column >= begin * B.columns) & (column < end * B.columns):
        q_tile, q_step = _kept(q, sequence, head, queries, first, B.rows, B.qk_size, B)
        k_tile, k_step = _kept(k, sequence, kv_head, keys, column, B.columns, B.qk_size, B)
        product = heads.inner(q_tile, k_tile, B)
        dout_tile, dout_step = _kept(dout, sequence, head, queries, first, B.rows, B.v_size, B)
        v_tile, v_step = _kept(v, sequence, kv_head, keys, column, B.columns, B.v_size, B)
        dp = heads.inner(dout_tile, v_tile, B) * (dout_step * v_step)
        slots = _slots(stats, call, sequence, head, queries, first, B)
        level, delta = tl.load(slots), tl.load(slots + B.granule)
        _, ds = gradients_of(product, call.scale * q_step * k_step, dp, level, delta, call, place, band, False, B)
    return ds


@triton.jit
def attention_dbias_kernel(
    call: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    dout: tl.tuple,
    stats: tl.tensor,
    dbias: tl.tensor,
    shape: tl.tuple,
    factor: tl.float32,
    ONE_ROW: tl.constexpr,
    B: tl.constexpr,
) -> None:
    """A tile of dbias = factor x dS, summed over the sequences, heads and queries that share it."""
    sequences, head_count, rows, columns = shape
    across, down = tl.cdiv(columns, B.columns), tl.cdiv(rows, B.rows)
    lane, tile = tl.program_id(0) // (across * down), tl.program_id(0) % (across * down)
    first, column = tile // across * B.rows, tile % across * B.columns
    total = tl.full((B.rows, B.columns), 0, tl.float32)
    for sequence in between(lane // head_count, lane // head_count + call.batch // sequences):
        stop = span_of(call.queries, sequence, call.batch)[1] if ONE_ROW else first + 1
        for head in between(lane % head_count, lane % head_count + call.queries.heads // head_count):
            for index in between(first // B.rows, tl.cdiv(stop, B.rows)):
                total += _score_gradient(call, (q, k, v, dout, stats), (sequence, head, index * B.rows, column), B)
    if ONE_ROW:
        total = tl.sum(total, 0, keep_dims=True)
    row, key = first + tl.arange(0, total.shape[0])[:, None], column + tl.arange(0, B.columns)[None, :]
    values = narrow(total * factor, dbias.dtype.element_ty, B.arch)
    tl.store(dbias + (lane.to(tl.int64) * rows + row) * columns + key, values, mask=(row < rows) & (key < columns))
