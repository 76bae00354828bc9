"""The merge as a producer: a tile of the packed gradient, gathered from dq, dk and dv, for the quantizing store.

A tile may cut across heads and parts. Columns are counted in vectors of `LANES`, which never do, so that the compiler
can see that loads are wide. `dense` is (q, k, v), `parts` is their `options.Part`, and `tables` is (pointer, rows) for
q and for k.
"""

import triton
import triton.language as tl

from tek_kernels.pieces.deliver import deliver, tile_index
from tek_kernels.pieces.numbers import widen
from tek_kernels.rope.angles import cos_sin, positions, rotate, unzip


@triton.jit
def _locate(vector: tl.tensor, Q: tl.constexpr, K: tl.constexpr, V: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Whether each vector is in q or in v; where it is in its dense row and its head; and how many of those rotate."""
    run, within = vector // (Q.stride // LANES), vector % (Q.stride // LANES)
    in_q, in_v = within < K.first // LANES, within >= V.first // LANES
    local = within - tl.where(in_q, 0, tl.where(in_v, V.first // LANES, K.first // LANES))
    run_length = tl.where(in_q, Q.run * Q.width, tl.where(in_v, V.run * V.width, K.run * K.width)) // LANES
    rotary = tl.where(in_q, Q.rotary // LANES, tl.where(in_v, 0, K.rotary // LANES))
    return in_q, in_v, run * run_length + local, local % (Q.width // LANES), rotary


@triton.jit
def _gather(
    vector: tl.tensor,
    rows: tl.tuple,
    dense: tl.tuple,
    tables: tl.tuple,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """The values at some columns, their cosines and sines, and which are rotated. `rows` is (token, mask, place)."""
    in_q, in_v, offset, channel, rotary = _locate(vector, Q, K, V, LANES)
    lane = tl.arange(0, vector.shape[1])[None, :] % LANES
    inside = rows[1] & (vector < Q.heads // Q.run * Q.stride // LANES)
    source = tl.where(in_q, dense[0], tl.where(in_v, dense[2], dense[1]))
    stride = tl.where(in_q, Q.heads * Q.width, tl.where(in_v, V.heads * V.width, K.heads * K.width)) // LANES
    x = widen(tl.load(source + (rows[0].to(tl.int64) * stride + offset) * LANES + lane, mask=inside, other=0.0), ARCH)
    rotated, cos, sin = inside & (channel < rotary), x, x
    if Q.rotary + K.rotary > 0:
        # A missing table's stand-in is never read.
        of_q, of_k = tables[0 if Q.rotary > 0 else 1], tables[1 if K.rotary > 0 else 0]
        table = tl.where(in_q, of_q[0], of_k[0]), tl.where(in_q, of_q[1], of_k[1]), rotary * LANES
        cos, sin = cos_sin(table, rows[2], channel * LANES + lane, channel < rotary, ARCH)
    return x, cos, sin, rotated


@triton.jit
def _tile(
    col0: tl.tensor,
    rows: tl.tuple,
    dense: tl.tuple,
    tables: tl.tuple,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LANES: tl.constexpr,
    COLS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    SPAN: tl.constexpr = Q.rotary
    vector = col0 // LANES + tl.arange(0, COLS)[None, :] // LANES
    if Q.rotary + K.rotary == 0:
        tile = _gather(vector, rows, dense, tables, Q, K, V, LANES, ARCH)[0]
    elif INTERLEAVED and Q.width % 2 + V.width % 2 == 0:
        x, cos, sin, rotated = _gather(vector, rows, dense, tables, Q, K, V, LANES, ARCH)
        a, b = unzip(x)
        a, b = rotate(a, b, unzip(cos), unzip(sin), True)
        tile = tl.where(rotated, tl.interleave(a, b), x)
    elif not INTERLEAVED and K.rotary == SPAN and COLS % SPAN + Q.width % SPAN + V.width % SPAN == 0:
        # The tile holds whole pairs. Loading the halves apart puts each pair in one thread.
        HALF: tl.constexpr = SPAN // 2 // LANES
        pair = tl.arange(0, COLS // 2)[None, :] // LANES
        low = col0 // LANES + pair // HALF * (2 * HALF) + pair % HALF
        x, cos, sin, rotated = _gather(low, rows, dense, tables, Q, K, V, LANES, ARCH)
        y, y_cos, y_sin, _ = _gather(low + HALF, rows, dense, tables, Q, K, V, LANES, ARCH)
        a, b = rotate(x, y, (cos, y_cos), (sin, y_sin), True)
        halves = tl.join(tl.where(rotated, a, x), tl.where(rotated, b, y))
        halves = tl.permute(tl.reshape(halves, (x.shape[0], COLS // SPAN, SPAN // 2, 2)), (0, 1, 3, 2))
        tile = tl.reshape(halves, (x.shape[0], COLS))
    else:
        # Each column fetches its partner, which may lie in another tile. Interleaved, `LANES` is 1 here.
        _, _, _, channel, rotary = _locate(vector, Q, K, V, LANES)
        leads = channel % 2 == 0 if INTERLEAVED else channel < rotary // 2
        step = tl.where(channel < rotary, 1 if INTERLEAVED else rotary // 2, 0)
        x, cos, _, rotated = _gather(vector, rows, dense, tables, Q, K, V, LANES, ARCH)
        y, _, sin, _ = _gather(vector + tl.where(leads, step, -step), rows, dense, tables, Q, K, V, LANES, ARCH)
        tile = tl.where(rotated, tl.fma(x, cos, y * (sin * tl.where(leads, 1.0, -1.0))), x)
    return tile


@triton.jit
def rope_merge_cast_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_freqs: tl.tensor,
    k_freqs: tl.tensor,
    cu_seqlens: tl.tensor,
    start_positions: tl.tensor,
    scale: tl.tensor,
    seed: tl.tensor,
    origin: tl.tensor,
    amax_t: tl.tensor,
    amax: tl.tensor,
    out: tl.tensor,
    row_data: tl.tensor,
    row_scale: tl.tensor,
    row_amax: tl.tensor,
    col_data: tl.tensor,
    col_scale: tl.tensor,
    col_amax: tl.tensor,
    dbias_parts: tl.tensor,
    tokens: tl.int32,
    sequences: tl.int32,
    length: tl.int32,
    batch_first: tl.int32,
    cp_size: tl.int32,
    cp_rank: tl.int32,
    q_rows: tl.int32,
    k_rows: tl.int32,
    stored_rows: tl.int32,
    stored_cols: tl.int32,
    across: tl.int32,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LANES: tl.constexpr,
    PASS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    RUN: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Reads dq, dk and dv once, and from L2 an angle for each rotated element. Rows are shuffled as in `load_tile`."""
    RUNS: tl.constexpr = TILE_ROWS // RUN
    row0, col0 = tile_index(PASS) // across * TILE_ROWS, tile_index(PASS) % across * TILE_COLS
    token = row0 + tl.arange(0, TILE_ROWS) % RUNS * RUN + tl.arange(0, TILE_ROWS) // RUNS
    place = positions(token, (cu_seqlens, start_positions, sequences, length, batch_first, cp_size, cp_rank))
    rows, tables = (token[:, None], token[:, None] < tokens, place), ((q_freqs, q_rows), (k_freqs, k_rows))
    tile = _tile(col0, rows, (q, k, v), tables, Q, K, V, INTERLEAVED, LANES, TILE_COLS, ARCH)
    if RUN > 1:
        tile = tl.reshape(tl.permute(tl.reshape(tile, (RUN, RUNS, TILE_COLS)), (1, 0, 2)), (TILE_ROWS, TILE_COLS))
    sizes = tokens, Q.heads // Q.run * Q.stride, stored_rows, stored_cols
    outputs = out, row_data, row_scale, row_amax, col_data, col_scale, col_amax, dbias_parts
    deliver(tile, row0, col0, sizes, (scale, seed, origin, amax_t, amax), outputs, q.dtype.element_ty, PASS, ARCH)
