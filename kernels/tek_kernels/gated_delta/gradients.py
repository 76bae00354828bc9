"""The last two kernels of the backward pass. Each program takes one chunk of one head.

`reference.py` has the same formulas, in the same terms. As one kernel they would not fit in the registers.
"""

import triton
import triton.language as tl

from tek_kernels.gated_delta.prepare import EPSILON
from tek_kernels.gated_delta.tiles import (
    BETA,
    K_FACTOR,
    K_READS,
    K_WRITES,
    KEPT,
    LOGS,
    Q_FACTOR,
    Q_READS,
    decays_of,
    find_chunk,
    load,
    product,
    square,
    store,
    strip,
    vector,
)
from tek_kernels.pieces.numbers import narrow, widen


@triton.jit
def _values(x: tl.tensor, lane: tl.tuple, token: tl.tensor, block: tl.tensor, B: tl.constexpr) -> tl.tensor:
    return load(x, lane, token[:, None], block * B.block + tl.arange(0, B.block)[None, :], B.value_size)


@triton.jit
def _row_products(a: tl.tensor, b: tl.tensor, B: tl.constexpr) -> tl.tensor:
    return tl.sum(widen(a, B.arch) * widen(b, B.arch), 1)


@triton.jit
def _through_norm(gradient: tl.tensor, x: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """Less its part along x. It has been multiplied by the inverse length already."""
    if B.normalize:
        along = _row_products(gradient, x, B) / (_row_products(x, x, B) + EPSILON)
        gradient -= widen(x, B.arch) * along[:, None]
    return gradient


@triton.jit
def gated_delta_dq_kernel(
    q: tl.tensor,
    k: tl.tensor,
    dout: tl.tensor,
    scores: tl.tensor,
    vectors: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    call: tl.tuple,
    dq: tl.tensor,
    dscores: tl.tensor,
    partial: tl.tensor,
    B: tl.constexpr,
) -> None:
    """All that comes straight from the output: dq, the gradient of the plain QKᵀ, and a part of that of G."""
    lane, slot, first = find_chunk(call, B)
    if (first >= 0) & (first < lane[3]):
        place, column = tl.arange(0, B.chunk), tl.arange(0, B.keys)[None, :]
        token = first + place
        weights, total = tl.full((B.chunk, B.chunk), 0.0, tl.float32), tl.full((B.chunk, B.keys), 0.0, tl.float32)
        for block in range(B.blocks):
            upstream = _values(dout, lane, token, block, B)
            weights = product(upstream, tl.load(strip(updates, slot, block, B.chunk, B)), weights, B)
            total = product(upstream, tl.load(strip(states, slot, block, B.keys, B)), total, B)
        # The diagonal would cancel, and swamp the gradient of a fast decay with its rounding.
        pairs = tl.where(
            place[:, None] > place[None, :], weights * widen(tl.load(square(scores, slot, B)), B.arch), 0.0
        )
        dlogs = tl.sum(pairs, 1) - tl.sum(pairs, 0)
        weights *= decays_of(tl.load(vector(vectors, slot, LOGS, B)))
        weights *= tl.load(vector(vectors, slot, Q_FACTOR, B))[:, None]
        weights = narrow(weights * tl.load(vector(vectors, slot, K_FACTOR, B))[None, :], k.dtype.element_ty, B.arch)
        tl.store(square(dscores, slot, B), weights)
        total *= tl.load(vector(vectors, slot, Q_READS, B))[:, None]
        queries = load(q, lane, token[:, None], column, B.key_size)
        tl.store(partial + slot * B.chunk + place, dlogs + _row_products(total, queries, B))
        total = product(weights, load(k, lane, token[:, None], column, B.key_size), total, B)
        store(dq, lane, token[:, None], column, _through_norm(total, queries, B), B.key_size, B)


@triton.jit
def _through_inverse(
    keys: tl.tensor, vectors: tl.tensor, updates: tl.tensor, dupdates: tl.tensor, slot: tl.tensor, B: tl.constexpr
) -> tl.tuple:
    """What multiplies K in dk, and each token's sums over pairs: as the later (without beta), and as the earlier."""
    place, logs = tl.arange(0, B.chunk), tl.load(vector(vectors, slot, LOGS, B))
    weights, flipped = tl.full((B.chunk, B.chunk), 0.0, tl.float32), tl.full((B.chunk, B.chunk), 0.0, tl.float32)
    for block in range(B.blocks):
        update = tl.load(strip(updates, slot, block, B.chunk, B))
        dupdate = tl.load(strip(dupdates, slot, block, B.chunk, B))
        weights = product(tl.trans(dupdate), update, weights, B)
        flipped = product(tl.trans(update), dupdate, flipped, B)
    # One triangle of each is wanted, so they share a matrix.
    below, above = place[:, None] > place[None, :], place[:, None] < place[None, :]
    apart, factor = logs[:, None] - logs[None, :], tl.load(vector(vectors, slot, K_FACTOR, B))
    weights = tl.where(below, weights, flipped) * tl.exp(tl.where(below, apart, -apart))
    weights = tl.where(below | above, -weights * factor[:, None] * factor[None, :], 0.0)
    overlaps, strength = product(keys, tl.trans(keys), None, B), tl.load(vector(vectors, slot, BETA, B))
    later = tl.sum(tl.where(below, weights * overlaps, 0.0), 1)
    weights *= tl.where(below, strength[:, None], strength[None, :])
    return narrow(weights, keys.dtype, B.arch), later, tl.sum(tl.where(above, weights * overlaps, 0.0), 1)


@triton.jit
def _with_states(x: tl.tensor, states: tl.tensor, slot: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """X·S, given Xᵀ."""
    total = tl.full((B.chunk, B.keys), 0.0, tl.float32)
    for block in range(B.blocks):
        rows = tl.trans(tl.load(strip(x, slot, block, B.chunk, B)))
        total = product(rows, tl.load(strip(states, slot, block, B.keys, B)), total, B)
    return total


@triton.jit
def gated_delta_dk_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    vectors: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    dstates: tl.tensor,
    dupdates: tl.tensor,
    dscores: tl.tensor,
    partial: tl.tensor,
    call: tl.tuple,
    dk: tl.tensor,
    dg: tl.tensor,
    dbeta: tl.tensor,
    B: tl.constexpr,
) -> None:
    lane, slot, first = find_chunk(call, B)
    if (first >= 0) & (first < lane[3]):
        place, column = tl.arange(0, B.chunk), tl.arange(0, B.keys)[None, :]
        token = first + place
        dstrength, dkept = tl.full((B.chunk,), 0.0, tl.float32), tl.full((B.block,), 0.0, tl.float32)
        for block in range(B.blocks):
            dupdate = tl.trans(tl.load(strip(dupdates, slot, block, B.chunk, B)))
            dstrength += _row_products(_values(v, lane, token, block, B), dupdate, B)
            state = tl.load(strip(states, slot, block, B.keys, B))
            dkept += _row_products(state, tl.load(strip(dstates, slot, block, B.keys, B)), B)
        keys, strength = load(k, lane, token[:, None], column, B.key_size), tl.load(vector(vectors, slot, BETA, B))
        weights, as_later, as_earlier = _through_inverse(keys, vectors, updates, dupdates, slot, B)
        total = _with_states(dupdates, states, slot, B) * -tl.load(vector(vectors, slot, K_READS, B))[:, None]
        dreads = _row_products(total, keys, B)
        written = _with_states(updates, dstates, slot, B) * tl.load(vector(vectors, slot, K_WRITES, B))[:, None]
        dwrites = _row_products(written, keys, B)
        total = total * strength[:, None] + written
        total = product(weights, keys, total, B)
        queries = load(q, lane, token[:, None], column, B.key_size)
        total = product(tl.trans(tl.load(square(dscores, slot, B))), queries, total, B)
        store(dbeta, lane, token, place * 0, dstrength + dreads + as_later, 1, B)
        keys = load(k, lane, token[:, None], column, B.key_size)  # again, which frees registers in between
        store(dk, lane, token[:, None], column, _through_norm(total, keys, B), B.key_size, B)

        dlogs = tl.load(partial + slot * B.chunk + place) + (dreads + as_later) * strength - as_earlier
        terms = tl.where(place[:, None] > place[None, :], dwrites[None, :], dlogs[None, :])
        whole = tl.sum(dkept, 0) * tl.load(vector(vectors, slot, KEPT, B))
        store(dg, lane, token, place * 0, tl.sum(terms, 1) + whole, 1, B)
