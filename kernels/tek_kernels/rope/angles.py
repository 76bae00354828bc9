"""Pieces that RoPE's kernels share: a token's position, its sines and cosines, and the rotation."""

import math
import struct

import triton
import triton.language as tl

_TURN_HIGH = tl.constexpr(struct.unpack("f", struct.pack("f", math.tau))[0])
_TURN_LOW = tl.constexpr(math.tau - _TURN_HIGH.value)
_PER_TURN = tl.constexpr(1 / math.tau)
_ROUND = tl.constexpr(1.5 * 2**23)  # adding it rounds to an integer


@triton.jit
def positions(token: tl.tensor, order: tl.tuple) -> tl.tuple:
    """Each token's row in the tables, and whether it belongs to a sequence.

    `order` is (cu_seqlens, start_positions, sequences, length, batch_first, cp_size, cp_rank).
    """
    sequences, length, cp_size, cp_rank = order[2], order[3], order[5], order[6]
    if order[0] is not None:
        # A binary search for the last sequence that starts at or before the token, which skips empty ones.
        sequence, span = tl.zeros_like(token), sequences
        while span > 1:
            middle = sequence + span // 2
            sequence = tl.where(tl.load(order[0] + middle) <= token * cp_size, middle, sequence)
            span -= span // 2
        start = tl.load(order[0] + sequence) // cp_size
        step, length = token - start, tl.load(order[0] + sequence + 1) // cp_size - start
    elif order[4] != 0:
        step, sequence = token % length, token // length
    else:
        step, sequence = token // sequences, token % sequences
    half = length // 2
    position = step + tl.where(step < half, cp_rank, 2 * cp_size - 2 - cp_rank) * half
    if order[1] is not None:
        position += tl.load(order[1] + sequence, mask=sequence < sequences, other=0)
    return position, step < length


@triton.jit
def cos_sin(table: tl.tuple, place: tl.tuple, channel: tl.tensor, wanted: tl.tensor, ARCH: tl.constexpr) -> tl.tuple:
    """Of the angles [token, channel]. `place` is what `positions` gave, and `table` is (pointer, rows, width).

    `channel` and `wanted` are rows, and each member of `table` may be one.
    """
    position, member = place[0][:, None], place[1][:, None]
    pointers = table[0] + position.to(tl.int64) * table[2] + channel
    missing = tl.broadcast_to(tl.where(member, float("nan"), 0.0), pointers.shape)
    angle = tl.load(pointers, mask=member & (position >= 0) & (position < table[1]) & wanted, other=missing)
    if ARCH == 0:
        cos, sin = tl.cos(angle), tl.sin(angle)
    else:
        # The hardware's functions are good to 2^-20 within half a turn, and lose a bit with each doubling beyond.
        turns = tl.fma(angle, _PER_TURN, _ROUND) - _ROUND
        angle = tl.fma(turns, -_TURN_LOW, tl.fma(turns, -_TURN_HIGH, angle))
        cos = tl.inline_asm_elementwise("cos.approx.ftz.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
        sin = tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
    return cos, sin


@triton.jit
def unzip(x: tl.tensor) -> tl.tuple:
    """The even columns and the odd ones."""
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def rotate(a: tl.tensor, b: tl.tensor, cos: tl.tuple, sin: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """The pair (a, b) times [[cos₀, -sin₀], [sin₁, cos₁]] or its transpose: each channel has an angle of its own."""
    if TRANSPOSED:
        result = tl.fma(a, cos[0], b * sin[1]), tl.fma(b, cos[1], a * (sin[0] * -1.0))
    else:
        result = tl.fma(a, cos[0], b * (sin[0] * -1.0)), tl.fma(b, cos[1], a * sin[1])
    return result
