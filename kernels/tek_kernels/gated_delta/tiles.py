"""Where the gated delta rule's kernels find a chunk, and how they multiply.

No kernel transposes the result of a product: Triton before 3.7.1 is reported to miscompile that on Hopper. Where both
a matrix and its transpose are needed, each is computed, or one goes through memory.
"""

import triton
import triton.language as tl

from tek_kernels.attention.places import granule_of, locate, span_of
from tek_kernels.gated_delta import plan
from tek_kernels.pieces.numbers import narrow, widen

#: A chunk's vectors. The norms of q and k, and the scale, are factors of rows, so the products see exact operands.
VECTORS = tl.constexpr(plan.VECTORS)
LOGS, BETA, Q_FACTOR, K_FACTOR, Q_READS, K_READS, K_WRITES, KEPT = map(tl.constexpr, range(plan.VECTORS))


@triton.jit
def lane_of(call: tl.tuple, sequence: tl.tensor, head: tl.tensor, B: tl.constexpr) -> tl.tuple:
    """One head of one sequence: (first row, rows between tokens, length, length with padding, first chunk)."""
    start, length, owned = span_of(call.side, sequence, call.batch)
    slot = granule_of(call.side, call.batch, sequence, head, start, B.chunk)
    return sequence * call.sequence_step + start * call.token_step + head, call.token_step, length, owned, slot


@triton.jit
def find_chunk(call: tl.tuple, B: tl.constexpr) -> tl.tuple:
    """This program's lane, its chunk's place in scratch memory, and its first token, perhaps beyond the end."""
    sequence, head, first = locate(tl.program_id(0), call.side, call.batch, B.chunk, False)
    lane = lane_of(call, sequence, head, B)
    return lane, lane[4] + first // B.chunk, first


@triton.jit
def load(x: tl.tensor, lane: tl.tuple, token: tl.tensor, column: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`token` and `column` broadcast to the tile, so it may lie either way. Zeros beyond the sequence and the head."""
    return tl.load(x + (lane[0] + token * lane[1]) * SIZE + column, mask=(token < lane[2]) & (column < SIZE), other=0.0)


@triton.jit
def store(
    x: tl.tensor,
    lane: tl.tuple,
    token: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    SIZE: tl.constexpr,
    B: tl.constexpr,
) -> None:
    values = narrow(tl.where(token < lane[2], values, 0.0), x.dtype.element_ty, B.arch)
    tl.store(x + (lane[0] + token * lane[1]) * SIZE + column, values, mask=(token < lane[3]) & (column < SIZE))


@triton.jit
def square(x: tl.tensor, slot: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """The addresses of a chunk's matrix of tokens by tokens."""
    place = tl.arange(0, B.chunk)
    return x + slot * (B.chunk * B.chunk) + (place[:, None] * B.chunk + place[None, :])


@triton.jit
def strip(x: tl.tensor, slot: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr, B: tl.constexpr) -> tl.tensor:
    """The addresses of a block of rows, in a chunk's matrix that has a row for each element of a value."""
    inside = tl.arange(0, B.block)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return x + (slot * B.blocks + block) * (B.block * WIDTH) + inside


@triton.jit
def vector(x: tl.tensor, slot: tl.tensor, WHICH: tl.constexpr, B: tl.constexpr) -> tl.tensor:
    return x + (slot * VECTORS + WHICH) * B.chunk + tl.arange(0, B.chunk)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """total + a·b, with a rounded to b's type. FP32 takes three TF32 products, which lose about three bits."""
    if a.dtype != b.dtype:
        a = narrow(a, b.dtype, B.arch)
    if B.arch == 0:
        a, b = widen(a, B.arch), widen(b, B.arch)
    return tl.dot(a, b, total, input_precision="tf32x3" if b.dtype == tl.float32 else "tf32")


@triton.jit
def decays_of(logs: tl.tensor) -> tl.tensor:
    """Γ. No exponent is positive, so none overflows however fast the state forgets."""
    place = tl.arange(0, logs.shape[0])
    return tl.where(place[:, None] >= place[None, :], tl.exp(logs[:, None] - logs[None, :]), 0.0)
