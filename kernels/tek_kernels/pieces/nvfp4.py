"""NVFP4 on a tile. `quantize.nvfp4` is the definition, step for step."""

import triton
import triton.language as tl

from tek_kernels.pieces.numbers import (
    FP32_MAX,
    at_most,
    decode_e2m1,
    decode_fp8,
    divide,
    encode_e2m1,
    encode_fp8,
    round_to,
    tile_amax,
)


@triton.jit
def _butterfly(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 1, 3, 2)), (even.shape[0], even.shape[1], 16))


@triton.jit
def _last_pairs(x: tl.tensor, SIGNS: tl.constexpr) -> tl.tuple:
    """The operands of the Hadamard transform's fourth and last round of butterflies."""
    PAIRS: tl.constexpr = (x.shape[0], x.shape[1] // 16, 8, 2)
    signs = tl.where((tl.full((16,), SIGNS, tl.int32) >> tl.arange(0, 16)) & 1 != 0, -0.25, 0.25)
    even, odd = tl.split(tl.reshape(x, PAIRS) * tl.reshape(signs, (1, 1, 8, 2)))
    for _ in tl.static_range(3):
        even, odd = tl.split(tl.reshape(_butterfly(even, odd), PAIRS))
    return even, odd


@triton.jit
def hadamard(x: tl.tensor, SIGNS: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Each run of 16 along the rows times diag(σ)·H/4, rounded to BF16.

    Four additions an element, in registers. A tensor-core product would not round as the reference does.
    """
    even, odd = _last_pairs(x, SIGNS)
    return round_to(tl.reshape(_butterfly(even, odd), x.shape), tl.bfloat16, ARCH)


@triton.jit
def hadamard_amax(x: tl.tensor, SIGNS: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """The amax of `hadamard`, or NaN if it is not finite.

    The larger of |a + b| and |a - b| is |a| + |b|, and rounding keeps order.
    """
    even, odd = _last_pairs(x, SIGNS)
    largest = round_to(tile_amax(tl.abs(even) + tl.abs(odd), ARCH), tl.bfloat16, ARCH)
    return largest + (largest - largest)


@triton.jit
def _windows(word: tl.tensor) -> tl.tensor:
    """Four overlapping 16-bit windows of a word, on two new axes."""
    return tl.join(tl.join(word, word >> 16), tl.join(word >> 8, (word >> 24) | (word << 8))) & 0xFFFF


@triton.jit
def noise(
    seed: tl.tensor, row0: tl.tensor, col0: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr, SIDE: tl.constexpr
) -> tl.tensor:
    """A 16-bit number for each element of the tile at (row0, col0) of copy `SIDE`, 0 or 1."""
    zero = tl.zeros((ROWS, COLS // 16), tl.uint32)
    row = zero + (row0 + tl.arange(0, ROWS)).to(tl.uint32)[:, None]
    block = zero + (col0 // 16 + tl.arange(0, COLS // 16)).to(tl.uint32)[None, :]
    key0, key1 = tl.load(seed).to(tl.uint32, bitcast=True), tl.load(seed + 1).to(tl.uint32, bitcast=True)
    w0, w1, w2, w3 = tl.philox_impl(row, block, zero + SIDE, zero, key0, key1)
    return tl.reshape(_windows(tl.join(tl.join(w0, w2), tl.join(w1, w3))), (ROWS, COLS)).to(tl.int32)


@triton.jit
def _multiplier(step: tl.tensor, unit: tl.tensor, SPEC: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """1 / (step·unit), correctly rounded and at most the largest FP32. There is one for every 16 elements.

    One Newton step after the approximate reciprocal gives the division's bits for every size below 2^126, without its
    branch for subnormals: a power of two keeps the operand normal. Only `scale_max` 256 allows a larger size.
    """
    size = step * unit
    if ARCH == 0 or SPEC.scale_max < 448:
        result = at_most(divide(1.0, size), FP32_MAX)
    else:
        shift = tl.where(unit < 1, 2.0**64, 2.0**-8).to(tl.float32)
        normal = size * shift
        guess = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [normal], tl.float32, True, 1)
        exact = tl.fma(guess, tl.fma(-normal, guess, 1.0), guess) * shift
        # A size of 0 has given NaN, which the minimum drops. The product brings a true NaN back.
        result = tl.fma(size, 0.0, tl.minimum(exact, FP32_MAX))
    return result


@triton.jit
def _cast(
    blocks: tl.tensor, wanted: tl.tensor, scale: tl.tensor, noise: tl.tensor, SPEC: tl.constexpr, ARCH: tl.constexpr
) -> tl.tuple:
    step = encode_fp8(wanted, "e4m3", ARCH)
    codes = blocks * _multiplier(decode_fp8(step, "e4m3", ARCH), divide(1.0, scale), SPEC, ARCH)
    if ARCH == 0 or SPEC.stochastic or SPEC.symmetric or SPEC.four_over_six != "":
        codes = encode_e2m1(codes, noise, ARCH)
    return codes, step


@triton.jit
def _block_error(
    blocks: tl.tensor, codes: tl.tensor, step: tl.tensor, scale: tl.tensor, SPEC: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    DOWN: tl.constexpr = blocks.shape[0]
    HEIGHT: tl.constexpr = blocks.shape[1]
    ACROSS: tl.constexpr = blocks.shape[2]
    size = decode_e2m1(codes & 7) * decode_fp8(step, "e4m3", ARCH) * divide(1.0, scale)
    error = tl.abs(at_most(size, FP32_MAX) - tl.abs(blocks))
    if SPEC.four_over_six == "mse":
        error = at_most(error * error, FP32_MAX)
    for level in tl.static_range(4):
        error = tl.sum(tl.reshape(error, (DOWN, HEIGHT, ACROSS, 8 >> level, 2)), 4)
    if HEIGHT > 1:
        for level in tl.static_range(4):
            error = tl.sum(tl.reshape(error, (DOWN, 8 >> level, 2, ACROSS, 1)), 2)
    return error


@triton.jit
def encode(
    blocks: tl.tensor, block_amax: tl.tensor, amax: tl.tensor, noise: tl.tensor, SPEC: tl.constexpr, ARCH: tl.constexpr
) -> tl.tuple:
    """E2M1 codes and E4M3 block scales for blocks[down, block_rows, across, 16].

    Where nothing but `pack_e2m1` reads the codes, the rounding is left to it.
    """
    scale = at_most(divide(6.0 * SPEC.scale_max, amax), FP32_MAX)
    scale = tl.where((amax > 0) & (scale > 0), scale, 1.0)
    if SPEC.four_over_six == "":
        codes, step = _cast(blocks, block_amax * (scale * (1 / 6)), scale, noise, SPEC, ARCH)
    else:
        wanted_step = divide(block_amax, 6.0) * scale
        codes, step = _cast(blocks, wanted_step, scale, None, SPEC, ARCH)
        codes4, step4 = _cast(blocks, wanted_step * 1.5, scale, None, SPEC, ARCH)
        error = _block_error(blocks, codes, step, scale, SPEC, ARCH)
        better = _block_error(blocks, codes4, step4, scale, SPEC, ARCH) < error
        codes, step = tl.where(better, codes4, codes), tl.where(better, step4, step)
    return codes, step
