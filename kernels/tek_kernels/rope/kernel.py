"""The kernels of the split and the merge. Each reads and writes every element once.

A program takes `HEADS` heads of q, k or v for `TOKENS` tokens. A thread holds the same channels of each head, so it
finds their sines and cosines once, while the loads are in flight.
"""

import triton
import triton.language as tl

from tek_kernels.pieces.numbers import narrow, widen
from tek_kernels.rope.angles import cos_sin, positions, rotate, unzip


@triton.jit
def _load(heads: tl.tuple, START: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """`COUNT` channels from `START` of each head, which is (source, target, mask)."""
    channel = tl.arange(0, triton.next_power_of_2(COUNT))[None, :]
    tiles: tl.tuple = ()
    for i in tl.static_range(len(heads)):
        tiles += (tl.load(heads[i][0] + (START + channel), mask=heads[i][2] & (channel < COUNT)),)
    return tiles


@triton.jit
def _store(head: tl.tuple, x: tl.tensor, START: tl.constexpr, COUNT: tl.constexpr) -> None:
    channel = tl.arange(0, x.shape[1])[None, :]
    tl.store(head[1] + (START + channel), x, mask=head[2] & (channel < COUNT))


@triton.jit
def _rotate_heads(
    heads: tl.tuple,
    token: tl.tensor,
    table: tl.tuple,
    order: tl.tuple,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    MERGE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = ROTARY if INTERLEAVED else ROTARY // 2
    first = _load(heads, 0, COUNT)
    if not INTERLEAVED:
        second = _load(heads, COUNT, COUNT)
    DTYPE: tl.constexpr = first[0].dtype
    place, channel = positions(token, order), tl.arange(0, first[0].shape[1])[None, :]
    cos, sin = cos_sin((table[0], table[1], ROTARY), place, channel, channel < COUNT, ARCH)
    if INTERLEAVED:
        for i in tl.static_range(len(heads)):
            a, b = unzip(widen(first[i], ARCH))
            a, b = rotate(a, b, unzip(cos), unzip(sin), MERGE)
            _store(heads[i], narrow(tl.interleave(a, b), DTYPE, ARCH), 0, COUNT)
    else:
        later = cos_sin((table[0], table[1], ROTARY), place, COUNT + channel, channel < COUNT, ARCH)
        for i in tl.static_range(len(heads)):
            a, b = rotate(widen(first[i], ARCH), widen(second[i], ARCH), (cos, later[0]), (sin, later[1]), MERGE)
            _store(heads[i], narrow(a, DTYPE, ARCH), 0, COUNT)
            _store(heads[i], narrow(b, DTYPE, ARCH), COUNT, COUNT)


@triton.jit
def _move_part(
    packed: tl.tensor,
    dense: tl.tensor,
    table: tl.tuple,
    head0: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    order: tl.tuple,
    PART: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    MERGE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Move the heads from `head0` on, if this part has them. Gives `head0` as the next part counts."""
    ROTARY: tl.constexpr = PART.rotary
    REST: tl.constexpr = PART.width - PART.rotary
    COUNT: tl.constexpr = HEADS if PART.heads > HEADS else PART.heads
    if (head0 >= 0) & (head0 < PART.heads):
        row = token.to(tl.int64)[:, None]
        heads: tl.tuple = ()
        for i in tl.static_range(COUNT):
            head = head0 + i
            column = PART.first + head // PART.run * PART.stride + head % PART.run * PART.width
            in_packed = packed + row * (PART.heads // PART.run * PART.stride) + column
            in_dense = dense + row * (PART.heads * PART.width) + head * PART.width
            inside = row < (tokens if PART.heads % HEADS == 0 else tl.where(head < PART.heads, tokens, 0))
            heads += ((in_dense, in_packed, inside) if MERGE else (in_packed, in_dense, inside),)
        if REST > 0:
            rest = _load(heads, ROTARY, REST)
        if ROTARY > 0:
            _rotate_heads(heads, token, table, order, ROTARY, INTERLEAVED, MERGE, ARCH)
        if REST > 0:
            for i in tl.static_range(len(heads)):
                _store(heads[i], rest[i], ROTARY, REST)
    return head0 - (PART.heads + HEADS - 1) // HEADS * HEADS


@triton.jit
def rope_split_kernel(
    qkv: tl.tensor,
    q_freqs: tl.tensor,
    k_freqs: tl.tensor,
    cu_seqlens: tl.tensor,
    start_positions: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    tokens: tl.int32,
    sequences: tl.int32,
    length: tl.int32,
    batch_first: tl.int32,
    cp_size: tl.int32,
    cp_rank: tl.int32,
    q_rows: tl.int32,
    k_rows: tl.int32,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    ACROSS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    order = cu_seqlens, start_positions, sequences, length, batch_first, cp_size, cp_rank
    token, head = tl.program_id(0) // ACROSS * TOKENS + tl.arange(0, TOKENS), tl.program_id(0) % ACROSS * HEADS
    head = _move_part(qkv, q, (q_freqs, q_rows), head, token, tokens, order, Q, INTERLEAVED, HEADS, False, ARCH)
    if k is not None:
        head = _move_part(qkv, k, (k_freqs, k_rows), head, token, tokens, order, K, INTERLEAVED, HEADS, False, ARCH)
        _move_part(qkv, v, None, head, token, tokens, order, V, INTERLEAVED, HEADS, False, ARCH)


@triton.jit
def rope_merge_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_freqs: tl.tensor,
    k_freqs: tl.tensor,
    cu_seqlens: tl.tensor,
    start_positions: tl.tensor,
    qkv: tl.tensor,
    tokens: tl.int32,
    sequences: tl.int32,
    length: tl.int32,
    batch_first: tl.int32,
    cp_size: tl.int32,
    cp_rank: tl.int32,
    q_rows: tl.int32,
    k_rows: tl.int32,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    ACROSS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    order = cu_seqlens, start_positions, sequences, length, batch_first, cp_size, cp_rank
    token, head = tl.program_id(0) // ACROSS * TOKENS + tl.arange(0, TOKENS), tl.program_id(0) % ACROSS * HEADS
    head = _move_part(qkv, q, (q_freqs, q_rows), head, token, tokens, order, Q, INTERLEAVED, HEADS, True, ARCH)
    if k is not None:
        head = _move_part(qkv, k, (k_freqs, k_rows), head, token, tokens, order, K, INTERLEAVED, HEADS, True, ARCH)
        _move_part(qkv, v, None, head, token, tokens, order, V, INTERLEAVED, HEADS, True, ARCH)
