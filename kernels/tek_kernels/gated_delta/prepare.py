"""The first kernel of both passes. Each program takes one chunk of one head."""

import triton
import triton.language as tl

from tek_kernels.gated_delta import options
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
    vector,
)
from tek_kernels.pieces.numbers import narrow, widen

EPSILON, LEAST_LOG = tl.constexpr(options.EPSILON), tl.constexpr(options.LEAST_LOG)


@triton.jit
def _inverse_length(x: tl.tensor, B: tl.constexpr) -> tl.tensor:
    factor = tl.full((B.chunk,), 1.0, tl.float32)
    if B.normalize:
        wide = widen(x, B.arch)
        factor = tl.rsqrt(tl.sum(wide * wide, 1) + EPSILON)
    return factor


@triton.jit
def _fine_product(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr, B: tl.constexpr) -> tl.tensor:
    """Of FP32 matrices, with at least 11 bits of each. BF16's 8 would add up over the inverse's ten products."""
    return tl.dot(a, b, input_precision="tf32") if DTYPE == tl.bfloat16 else product(a, b.to(DTYPE), None, B)


@triton.jit
def _inverse(lower: tl.tensor, DTYPE: tl.constexpr, B: tl.constexpr) -> tl.tensor:
    """(I + what is below the diagonal)⁻¹, by joining the inverses of diagonal blocks in pairs.

    Every step's result is part of the answer. The shorter product of I + A^(2ⁿ) has terms that are far larger than it.
    """
    row, column = tl.arange(0, B.chunk)[:, None], tl.arange(0, B.chunk)[None, :]
    differ = tl.where(row > column, row ^ column, 0)
    inverse = tl.where(row == column, 1.0, tl.where(differ == 1, -lower, 0.0))
    for level in tl.static_range(1, 6):
        if (1 << level) < B.chunk:
            joints = tl.where(differ >> level == 1, lower, 0.0)
            inverse -= _fine_product(_fine_product(inverse, joints, DTYPE, B), inverse, DTYPE, B)
    return inverse


@triton.jit
def gated_delta_prepare_kernel(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    call: tl.tuple,
    inverses: tl.tensor,
    scores: tl.tensor,
    vectors: tl.tensor,
    scale: tl.tensor,
    B: tl.constexpr,
) -> None:
    """All that does not depend on the state: T, P and the vectors."""
    lane, slot, first = find_chunk(call, B)
    if (first >= 0) & (first < lane[3]):
        place, column = tl.arange(0, B.chunk), tl.arange(0, B.keys)[None, :]
        token = first + place
        queries = load(q, lane, token[:, None], column, B.key_size)
        keys = load(k, lane, token[:, None], column, B.key_size)
        steps = widen(load(g, lane, token, place * 0, 1), B.arch)
        strength = widen(load(beta, lane, token, place * 0, 1), B.arch)
        logs = tl.cumsum(tl.where(steps < LEAST_LOG, LEAST_LOG, steps), 0)
        last = tl.sum(tl.where(place == B.chunk - 1, logs, 0.0), 0)
        q_factor, k_factor = _inverse_length(queries, B) * scale, _inverse_length(keys, B)
        tl.store(vector(vectors, slot, LOGS, B), logs)
        tl.store(vector(vectors, slot, BETA, B), strength)
        tl.store(vector(vectors, slot, Q_FACTOR, B), q_factor)
        tl.store(vector(vectors, slot, K_FACTOR, B), k_factor)
        tl.store(vector(vectors, slot, Q_READS, B), q_factor * tl.exp(logs))
        tl.store(vector(vectors, slot, K_READS, B), k_factor * tl.exp(logs))
        tl.store(vector(vectors, slot, K_WRITES, B), k_factor * tl.exp(last - logs))
        tl.store(vector(vectors, slot, KEPT, B), tl.exp(last))

        decays = decays_of(logs) * k_factor[None, :]
        seen = product(queries, tl.trans(keys), None, B) * decays * q_factor[:, None]
        tl.store(square(scores, slot, B), narrow(seen, keys.dtype, B.arch))
        overlaps = product(keys, tl.trans(keys), None, B) * decays * (k_factor * strength)[:, None]
        tl.store(square(inverses, slot, B), narrow(_inverse(overlaps, keys.dtype, B), keys.dtype, B.arch))
