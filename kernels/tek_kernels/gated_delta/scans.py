"""The kernels that walk along a sequence. Each program keeps a block of rows of one head's state in its registers.

Every tile is transposed, with an element of the value for each row. What a product has just computed is then always
the next one's left operand, which the tensor cores take from registers.
"""

import triton
import triton.language as tl

from tek_kernels.attention.places import between
from tek_kernels.gated_delta.tiles import (
    BETA,
    K_READS,
    K_WRITES,
    KEPT,
    Q_READS,
    VECTORS,
    lane_of,
    load,
    product,
    square,
    store,
    strip,
    vector,
)
from tek_kernels.pieces.numbers import narrow, widen


@triton.jit
def _begin(call: tl.tuple, given: tl.tensor, B: tl.constexpr) -> tl.tuple:
    """This program's lane and block, its state's offsets and their mask, and the state as given."""
    heads, index = call.side.heads, tl.program_id(0)
    block, head, sequence = index % B.blocks, index // B.blocks % heads, index // B.blocks // heads
    if call.side.packed:
        sequence -= 1
    row, column = block * B.block + tl.arange(0, B.block)[:, None], tl.arange(0, B.keys)[None, :]
    offset = (sequence.to(tl.int64) * heads + head) * (B.value_size * B.key_size) + (row * B.key_size + column)
    inside = (sequence >= 0) & (row < B.value_size) & (column < B.key_size)
    state = tl.full((B.block, B.keys), 0.0, tl.float32)
    if given is not None:
        state = tl.load(given + offset, mask=inside, other=0.0)
    return lane_of(call, sequence, head, B), block, offset, inside, state


@triton.jit
def _by_token(vectors: tl.tensor, slot: tl.tensor, WHICH: tl.constexpr, B: tl.constexpr) -> tl.tensor:
    return tl.load(vector(vectors, slot, WHICH, B))[None, :]


@triton.jit
def gated_delta_scan_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    initial: tl.tensor,
    inverses: tl.tensor,
    scores: tl.tensor,
    vectors: tl.tensor,
    call: tl.tuple,
    out: tl.tensor,
    final: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    B: tl.constexpr,
) -> None:
    """Writes the output or, for the backward pass, each chunk's Uᵀ and the state before it."""
    lane, block, offset, inside, state = _begin(call, initial, B)
    row, column = block * B.block + tl.arange(0, B.block)[:, None], tl.arange(0, B.keys)[None, :]
    for chunk in between(0, tl.cdiv(lane[3], B.chunk)):
        slot, token = lane[4] + chunk, chunk * B.chunk + tl.arange(0, B.chunk)
        keys = load(k, lane, token[:, None], column, B.key_size)
        values = widen(load(v, lane, token[None, :], row, B.value_size), B.arch)
        before = narrow(state, keys.dtype, B.arch)
        errors = values - product(before, tl.trans(keys), None, B) * _by_token(vectors, slot, K_READS, B)
        errors *= _by_token(vectors, slot, BETA, B)
        update = product(errors, tl.trans(tl.load(square(inverses, slot, B))), None, B)
        if out is not None:
            queries = load(q, lane, token[:, None], column, B.key_size)
            result = product(before, tl.trans(queries), None, B) * _by_token(vectors, slot, Q_READS, B)
            result = product(update, tl.trans(tl.load(square(scores, slot, B))), result, B)
            store(out, lane, token[None, :], row, result, B.value_size, B)
        else:
            tl.store(strip(states, slot, block, B.keys, B), before)
            tl.store(strip(updates, slot, block, B.chunk, B), narrow(update, keys.dtype, B.arch))
        state *= tl.load(vectors + (slot * VECTORS + KEPT) * B.chunk)
        state = product(update * _by_token(vectors, slot, K_WRITES, B), keys, state, B)
    if final is not None:
        tl.store(final + offset, state, mask=inside)


@triton.jit
def gated_delta_reverse_kernel(
    q: tl.tensor,
    k: tl.tensor,
    dout: tl.tensor,
    dfinal: tl.tensor,
    inverses: tl.tensor,
    scores: tl.tensor,
    vectors: tl.tensor,
    call: tl.tuple,
    dv: tl.tensor,
    dinitial: tl.tensor,
    dstates: tl.tensor,
    dupdates: tl.tensor,
    B: tl.constexpr,
) -> None:
    """Writes dv, the gradient of the state after each chunk, and Zᵀ: that of U, through later tokens' updates too."""
    lane, block, offset, inside, dstate = _begin(call, dfinal, B)
    row, column = block * B.block + tl.arange(0, B.block)[:, None], tl.arange(0, B.keys)[None, :]
    chunks = tl.cdiv(lane[3], B.chunk)
    for step in between(0, chunks):
        chunk = chunks - 1 - step
        slot, token = lane[4] + chunk, chunk * B.chunk + tl.arange(0, B.chunk)
        keys = load(k, lane, token[:, None], column, B.key_size)
        upstream = load(dout, lane, token[:, None], tl.trans(row), B.value_size)
        after = narrow(dstate, keys.dtype, B.arch)
        tl.store(strip(dstates, slot, block, B.keys, B), after)
        direct = product(after, tl.trans(keys), None, B) * _by_token(vectors, slot, K_WRITES, B)
        direct = product(tl.trans(upstream), tl.load(square(scores, slot, B)), direct, B)
        dupdate = product(direct, tl.load(square(inverses, slot, B)), None, B)
        tl.store(strip(dupdates, slot, block, B.chunk, B), narrow(dupdate, keys.dtype, B.arch))
        dvalues = dupdate * _by_token(vectors, slot, BETA, B)
        store(dv, lane, token[None, :], row, dvalues, B.value_size, B)
        dstate *= tl.load(vectors + (slot * VECTORS + KEPT) * B.chunk)
        dstate = product(-dvalues * _by_token(vectors, slot, K_READS, B), keys, dstate, B)
        read = widen(tl.trans(upstream), B.arch) * _by_token(vectors, slot, Q_READS, B)
        dstate = product(read, load(q, lane, token[:, None], column, B.key_size), dstate, B)
    if dinitial is not None:
        tl.store(dinitial + offset, dstate, mask=inside)
