"""The FP8 copies that the attention kernels' loops read."""

# Triton builds tuples a part at a time.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tek_kernels.attention import heads
from tek_kernels.attention.heads import part_count, part_start, part_width
from tek_kernels.attention.places import granule_of, locate, span_of
from tek_kernels.pieces.numbers import encode_fp8, widen_once


@triton.jit
def in_operand_order(x: tl.tensor) -> tl.tensor:
    """Reorder each 16 columns, so that those a thread holds of a product are those it must hold of an FP8 operand.

    Done to both the probabilities and Vᵀ, this leaves their product as it was, and moves nothing between threads.
    """
    return tl.reshape(tl.permute(tl.reshape(x, (x.shape[0], x.shape[1] // 16, 2, 4, 2)), (0, 1, 3, 2, 4)), x.shape)


@triton.jit
def _quantize(
    x: tl.tuple,
    codes: tl.tuple,
    rounded: tl.tuple,
    batch: tl.tensor,
    side: tl.tuple,
    pages: tl.tuple,
    SIZE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    B: tl.constexpr,
) -> None:
    sequence, head, first = locate(tl.program_id(0), side, batch, B.granule, False)
    span = span_of(side, sequence, batch)
    if first < span[2]:
        tile = heads.load(heads.view_of(x, sequence, head, span, SIZE, pages), first, B.granule, SIZE)
        factor, step = heads.fp8_scale(tile, B)
        granule = granule_of(side, batch, sequence, head, span[0], B.granule) + first // B.granule
        tl.store(codes.scales + granule, step)
        encoded = ()
        for i in tl.static_range(len(tile)):
            encoded += (encode_fp8(widen_once(tile[i], B.arch) * factor, "e4m3", B.arch),)
        if TRANSPOSED:
            for i in tl.static_range(len(tile)):
                row = granule * part_start(SIZE) + part_start(SIZE, i) + tl.arange(0, part_width(SIZE, i))
                pointers = codes.data + row[:, None] * B.granule + tl.arange(0, B.granule)
                tl.store(pointers, in_operand_order(tl.trans(encoded[i])))
        else:
            target = heads.view_of(codes.data, sequence, head, span, part_start(SIZE))
            heads.store(target, first, span[1], encoded, 1.0, part_start(SIZE), B)
        if rounded is not None:
            heads.store(heads.view_of(rounded, sequence, head, span, SIZE), first, span[2], encoded, step, SIZE, B)


@triton.jit
def attention_quantize_kernel(
    batch: tl.int32,
    side: tl.tuple,
    pages: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    a_codes: tl.tuple,
    b_codes: tl.tuple,
    a_rounded: tl.tuple,
    b_rounded: tl.tuple,
    TRANSPOSED: tl.constexpr,
    B: tl.constexpr,
) -> None:
    """Cast k and v, or q and dout, to E4M3 with a power-of-two scale for each granule of each head, in one pass.

    If `TRANSPOSED`, b's copy is [granules, size, granule]: FP8 tensor cores sum along both operands' rows.
    """
    _quantize(a, a_codes, a_rounded, batch, side, pages, B.qk_size, False, B)
    _quantize(b, b_codes, b_rounded, batch, side, pages, B.v_size, TRANSPOSED, B)


@triton.jit
def step_of(codes: tl.tuple, granule: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """A granule's scale. Triton's pipeliner would take a plain load through shared memory, at the cost of a barrier."""
    if B.arch == 0:
        step = tl.load(codes.scales + granule)
    else:
        step = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [codes.scales + granule], tl.float32, False, 1
        )
    return step


@triton.jit
def open_codes(
    codes: tl.tuple,
    sequence: tl.tensor,
    head: tl.tensor,
    count: tl.tensor,
    span: tl.tuple,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    B: tl.constexpr,
) -> tl.tuple:
    """A stream of `count` heads."""
    return heads.open_stream(
        heads.view_of(codes.data, sequence, head, span, part_start(SIZE)), count, ROWS, part_start(SIZE), B
    )


@triton.jit
def open_transposed(codes: tl.tuple, granule: tl.tensor, length: tl.tensor, B: tl.constexpr) -> tl.tuple:
    """A stream for each part of Vᵀ, whose heads are the sequence's granules."""
    streams, one = (), tl.full((), 1, tl.int64)
    for i in tl.static_range(part_count(B.v_size)):
        base = codes.data + (granule * part_start(B.v_size) + part_start(B.v_size, i)) * B.granule
        view = base, one * B.granule, one * (B.granule * part_start(B.v_size)), length * 0 + part_width(B.v_size, i), ()
        streams += (heads.open_stream(view, length // B.granule + 1, part_width(B.v_size, i), B.granule, B),)
    return streams
