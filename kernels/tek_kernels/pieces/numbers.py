"""Conversions and maxima that give the same bits on every GPU and in the interpreter.

The interpreter rounds to FP8 wrongly and truncates to BF16, and sm_80 has no FP8 instructions, so each conversion has
a twin in integer arithmetic.
"""

import triton
import triton.language as tl

from tek_kernels import formats

FP32_MAX = tl.constexpr(formats.FP32_MAX)
INFINITY = tl.constexpr(0x7F800000)

# Not Triton's own cast. ptxas 12.8 fuses two of these conversions with the move that joins them, and an
# instruction in between that reads the lower pair, as a transpose may, then gets garbage. Here none can.
_PACK = """{
    .reg .b16 low, high;
    cvt.rn.satfinite.FMTx2.f32 low, $2, $1;
    cvt.rn.satfinite.FMTx2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}"""
_PACK_E4M3, _PACK_E5M2 = (tl.constexpr(_PACK.replace("FMT", name)) for name in ("e4m3", "e5m2"))

# In units of the least subnormal, FP32 arithmetic rounds to an integer, and the word is that integer. The third
# piece is 7 - saturate(3 - a/2), which takes the place of a minimum: those issue at half the rate.
_E2M1_SIZE = tl.constexpr("""{
    .reg .b32 a, low, middle, high;
    abs.f32 a, $1;
    mul.rn.f32 low, a, 0f00000002;
    fma.rn.f32 middle, a, 0f00000001, 0f00000002;
    fma.rn.sat.f32 high, a, 0fBF000000, 0f40400000;
    fma.rn.f32 high, high, 0f80000001, 0f00000007;
    min.s32 low, low, middle;
    min.s32 $0, low, high;
}""")
_WIDEN_BF16 = tl.constexpr("{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xFFFF0000; }")
_WIDEN_FP16 = tl.constexpr("{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }")
_SHIFT_IN_SIGN = tl.constexpr("shf.l.wrap.b32 $0, $1, $2, 1;")


@triton.jit
def bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32, bitcast=True)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The correctly rounded FP32 quotient. Triton's `/` is approximate on the GPU."""
    a, b = tl.broadcast(tl.cast(a, tl.float32), tl.cast(b, tl.float32))
    return tl.div_rn(a, b)


@triton.jit
def at_most(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    """A minimum that keeps NaN."""
    return tl.where(x > limit, limit, x)


@triton.jit
def widen(x: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    if ARCH == 0 and x.dtype == tl.bfloat16:
        x = from_bits(x.to(tl.uint16, bitcast=True).to(tl.int32) << 16)
    return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """FP32 to another float type, to nearest even."""
    if ARCH == 0 and tl.bfloat16 == DTYPE:
        rounded = (bits(x) + 0x7FFF + ((bits(x) >> 16) & 1)) >> 16
        result = tl.where(x != x, 0x7FFF, rounded).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def widen_once(x: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """`widen`, hidden from Triton, which would move a later transpose ahead of it and compute all between twice."""
    if ARCH == 0 or x.dtype == tl.float32 or x.numel == 1:
        result = widen(x, ARCH)
    else:
        asm: tl.constexpr = _WIDEN_BF16 if x.dtype == tl.bfloat16 else _WIDEN_FP16
        result = tl.inline_asm_elementwise(asm, "=r,=r,r", [x], tl.float32, True, 2)
    return result


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """FP32 values, rounded to what another float type holds. The conversion of a pair is the faster instruction."""
    if ARCH > 0 and tl.bfloat16 == DTYPE:
        result = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1)
    else:
        result = widen_once(narrow(x, DTYPE, ARCH), ARCH)
    return result


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def amax(x: tl.tensor, axis: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """The largest magnitude along an axis, which is kept; NaN if there is one."""
    if ARCH == 0:
        result = from_bits(tl.max(bits(x) & 0x7FFFFFFF, axis, keep_dims=True))
    else:
        result = tl.reduce(tl.abs(x), axis, larger, keep_dims=True)
    return result


@triton.jit
def tile_amax(x: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """The largest magnitude of a whole tile, as a vector of one."""
    return amax(tl.reshape(x, (x.numel,)), 0, ARCH)


@triton.jit
def record_amax(pointer: tl.tensor, index: tl.tensor, value: tl.tensor, mask: tl.tensor = None) -> None:
    """Raise FP32 amaxes in memory. Magnitudes order as their bits do, with NaN on top."""
    words = pointer.to(tl.pointer_type(tl.int32)) + index
    tl.atomic_max(words, bits(value) & 0x7FFFFFFF, mask=mask, sem="relaxed")


@triton.jit
def _encode_fp8_by_integers(x: tl.tensor, FMT: tl.constexpr) -> tl.tensor:
    MANTISSA: tl.constexpr = 3 if FMT == "e4m3" else 2
    BIAS: tl.constexpr = 7 if FMT == "e4m3" else 15
    DROPPED: tl.constexpr = 23 - MANTISSA
    # FP32 numbers of this size are spaced as the format's subnormals are, so adding it does the rounding.
    MAGIC: tl.constexpr = (128 - BIAS + DROPPED) << 23
    size = tl.minimum(bits(x) & 0x7FFFFFFF, 0x43E00000 if FMT == "e4m3" else 0x47600000)
    normal = ((size + ((1 << (DROPPED - 1)) - 1) + ((size >> DROPPED) & 1)) >> DROPPED) - ((127 - BIAS) << MANTISSA)
    subnormal = bits(from_bits(size) + from_bits(tl.full((), MAGIC, tl.int32))) - MAGIC
    code = tl.where(size < ((128 - BIAS) << 23), subnormal, normal) | ((bits(x) >> 24) & 0x80)
    return tl.where(x != x, 0x7F, code).to(tl.uint8)


@triton.jit
def encode_fp8(x: tl.tensor, FMT: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """FP32 to FP8 bytes: nearest even, saturating, and 0x7F for NaN."""
    if ARCH < 89:
        codes = _encode_fp8_by_integers(x, FMT)
    else:
        asm: tl.constexpr = _PACK_E4M3 if FMT == "e4m3" else _PACK_E5M2
        codes = tl.inline_asm_elementwise(asm, "=r,f,f,f,f", [x], tl.uint8, True, 4)
    return codes


@triton.jit
def decode_fp8(codes: tl.tensor, FMT: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """FP8 bytes to FP32, by way of FP16: E5M2 is its upper byte, and E4M3 fits in it with a bias that is 8 off."""
    if FMT == "e5m2":
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif ARCH >= 89:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        size = codes.to(tl.int32) & 0x7F
        half = tl.where(size == 0x7F, 0x7FFF, (size << 7) | ((codes.to(tl.int32) & 0x80) << 8))
        values = half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


@triton.jit
def decode_e8m0(codes: tl.tensor) -> tl.tensor:
    """2^(code - 127) for int32 codes: a subnormal for 0, and NaN for 255."""
    return from_bits(tl.where((codes == 0) | (codes == 255), 1 << 22, 0) | (codes << 23))


@triton.jit
def _e2m1_size(y: tl.tensor, noise: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """As a real number, the code of a magnitude a is min(2a, a + 2, a/2 + 4, 7)."""
    size = tl.abs(y)
    if noise is None and ARCH > 0:
        code = tl.inline_asm_elementwise(_E2M1_SIZE, "=r,r", [y], tl.int32, True, 1)
    elif noise is None:
        # Adding 2^23 rounds each piece to an integer, once, and leaves it in the low bits.
        ROUND: tl.constexpr = 8388608.0
        low = tl.minimum(tl.fma(size, 2.0, ROUND), size + (ROUND + 2))
        code = bits(tl.minimum(low, tl.minimum(tl.fma(size, 0.5, ROUND + 4), ROUND + 7))) - 0x4B000000
    else:
        position = tl.minimum(tl.minimum(size * 2.0, size + 2.0), tl.minimum(tl.fma(size, 0.5, 4.0), 7.0))
        code = (bits(position + from_bits((noise << 4) | 0x41000000)) >> 20) & 7
    return code


@triton.jit
def encode_e2m1(y: tl.tensor, noise: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """FP32 to E2M1 codes in int32, stochastically if there is 16-bit noise."""
    if ARCH == 0:
        y = tl.where(y != y, 6.0, y)  # on the GPU a product's NaN is positive, and `minimum` drops it
    return _e2m1_size(y, noise, ARCH) | ((bits(y) >> 28) & 8)


@triton.jit
def _shift_in(word: tl.tensor, pair: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Round two values, and shift their codes into the word from below, the second one first."""
    values = tl.split(pair)
    for i in tl.static_range(1, -1, -1):
        word = tl.inline_asm_elementwise(_SHIFT_IN_SIGN, "=r,r,r", [values[i], word], tl.int32, True, 1)
        word = word * 8 + _e2m1_size(values[i], None, ARCH)
    return word


@triton.jit
def pack_e2m1(x: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Each eight along the rows as a word, the first one lowest.

    x is codes or, on a GPU, FP32 values to round to nearest, which saves one instruction in eight.
    """
    if x.dtype == tl.float32:
        octets = tl.permute(tl.reshape(x, (x.shape[0], x.shape[1] // 8, 2, 2, 2)), (0, 1, 4, 3, 2))
        low, high = tl.split(octets)
        pairs = tl.split(low) + tl.split(high)
        words = tl.zeros((x.shape[0], x.shape[1] // 8), tl.int32)
        for i in tl.static_range(3, -1, -1):
            words = _shift_in(words, pairs[i], ARCH)
    else:
        words = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 8, 8)) << (4 * tl.arange(0, 8))[None, None, :], 2)
    return words


@triton.jit
def decode_e2m1(codes: tl.tensor) -> tl.tensor:
    """E2M1 codes in int32 to FP32. In place in an FP32 word, a code is its value times 2^-126."""
    return from_bits(((codes & 7) << 22) | ((codes & 8) << 28)) * 8.507059173023462e37
