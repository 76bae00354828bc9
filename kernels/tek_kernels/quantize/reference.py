"""The definition of every cast. All scale arithmetic is FP32, and the order of operations is part of the definition."""

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.formats import FLOAT_MAX, FP32_MAX
from tek_kernels.layout import is_flipped, padded, scale_array
from tek_kernels.quantize import nvfp4
from tek_kernels.quantize.options import Quantize
from tek_kernels.spec import QuantSpec


def overflow_cap(spec: QuantSpec, dtype: str) -> float:
    """What replaces a scale that overflows, for an input of type `dtype`."""
    return FLOAT_MAX[dtype] if spec.scaling == "block" else FP32_MAX


def scale_from_amax(xp: Arrays, spec: QuantSpec, amax: Tensor, cap: float = FP32_MAX) -> Tensor:
    """The scale that maps amax to the format's largest value: 1 if amax is 0 or not finite, `cap` on overflow."""
    amax = xp.maximum(amax, xp.constant(spec.epsilon))
    scale = xp.div(xp.constant(spec.largest), amax)
    scale = xp.where(xp.isinf(scale), cap, scale)
    if spec.pow2:
        scale = xp.bitcast(xp.bitcast(scale, "int32") & 0x7F800000, "float32")
    return xp.where((amax == 0) | ~xp.isfinite(amax), 1.0, scale)


def e8m0_from_amax(xp: Arrays, spec: QuantSpec, amax: Tensor) -> Tensor:
    """The biased exponent of amax / largest, rounded up to a power of two, as int32."""
    bits = xp.bitcast(xp.mul(amax, xp.constant(1 / spec.largest)), "int32")
    exponent = xp.where(bits <= 1 << 22, 0, xp.clip((bits + 0x7FFFFF) >> 23, 0, 254))
    return xp.where(xp.isnan(amax), 255, exponent)


def swizzle(xp: Arrays, scales: Tensor) -> Tensor:
    """Reorder [I, J] scales into 512-byte tiles of 128x4, keeping the shape."""
    rows, cols = scales.shape
    return xp.permute(scales.reshape(rows // 128, 4, 32, cols // 4, 4), 0, 3, 2, 1, 4).reshape(rows, cols)


def _widen(xp: Arrays, spec: QuantSpec, x: Tensor) -> Tensor:
    return xp.pad(xp.astype(x, "float32"), padded(spec, x.shape[0]), padded(spec, x.shape[1]))


def _columns(xp: Arrays, spec: QuantSpec, x: Tensor) -> Tensor:
    """The matrix whose row copy is the column copy of x."""
    return nvfp4.hadamard(xp, x.T, spec.signs) if spec.hadamard else x.T


def measure(xp: Arrays, options: Quantize, x: Tensor) -> dict[str, Tensor]:
    spec = options.spec
    x, axes = _widen(xp, spec, x), (1,) if spec.row_scaled else (0, 1)
    result = {"amax": xp.amax(x, axes).reshape(-1)}
    if spec.two_amaxes and options.col:
        amax = xp.amax(_columns(xp, spec, x), axes).reshape(-1)
        # The transform turns infinities into NaN or not by where they lie. Its amax is NaN for any of them.
        result["amax_t"] = xp.where(xp.isinf(amax), xp.constant(float("nan")), amax) if spec.hadamard else amax
    return result


def _encode_blocks(
    xp: Arrays, spec: QuantSpec, x: Tensor, cap: float, amax: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """One code per element of x, and one inverse scale per block."""
    rows, cols = x.shape
    down, across = -(-rows // spec.block_rows), -(-cols // spec.block)
    x = xp.pad(x, down * spec.block_rows, across * spec.block)
    blocks = x.reshape(down, spec.block_rows, across, spec.block)
    block_amax = xp.amax(blocks, (1, 3))
    if spec.scaling == "block":
        scale = scale_from_amax(xp, spec, block_amax, cap)
        codes, inverse = xp.encode_fp8(blocks * scale, spec.fmt), xp.div(xp.constant(1.0), scale)
    elif spec.scaling == "mx":
        exponent = e8m0_from_amax(xp, spec, block_amax)
        scale = xp.decode_e8m0(xp.where(exponent == 255, 255, 254 - exponent))
        codes, inverse = xp.encode_fp8(blocks * scale, spec.fmt), xp.astype(exponent, "uint8")
    else:
        noise = None if noise is None else noise.reshape(blocks.shape)
        codes, inverse = nvfp4.encode(xp, spec, blocks, block_amax, amax.reshape(amax.shape[0], 1, -1, 1), noise)
    return codes.reshape(x.shape)[:rows, :cols], inverse.reshape(down, across)


def _lay_out(xp: Arrays, spec: QuantSpec, side: str, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and inverse scales as `layout` stores them."""
    rows, cols = codes.shape
    shape = scale_array(spec, rows, cols).shape
    if spec.scaling == "block":
        scales = xp.pad(scales if spec.square else scales.T, *shape)
    elif spec.block:
        down, across = scales.shape
        scales = xp.broadcast_to(scales[:, None, :], (down, spec.block_rows, across)).reshape(rows, across)
        scales = xp.pad(scales, *shape)
        if spec.swizzled:
            scales = swizzle(xp, scales)
        elif is_flipped(spec, side):
            scales = scales.T
    if spec.fmt == "e2m1":
        codes = codes[:, 0::2] | (codes[:, 1::2] << 4)
    return (codes.T if is_flipped(spec, side) else codes), scales


def quantize(
    xp: Arrays,
    options: Quantize,
    x: Tensor,
    scale: Tensor = None,
    amax: Tensor = None,
    amax_t: Tensor = None,
    seed: Tensor = None,
    origin: Tensor = None,
) -> dict[str, Tensor]:
    spec, cap, result = options.spec, overflow_cap(options.spec, xp.dtype_name(x)), {}
    if options.dbias:
        result["dbias"] = xp.astype(xp.astype(x, "float32").sum(0), options.dbias)
    if spec.scaling == "delayed":
        result["amax"] = xp.amax(xp.concatenate([amax, measure(xp, options, x)["amax"]]), (0,))
    elif spec.measured and amax is None:
        measured = {name: xp.shared(name, own) for name, own in measure(xp, options, x).items()}
        amax, amax_t = measured["amax"], measured.get("amax_t")
    if spec.scaling == "current":
        scale = scale_from_amax(xp, spec, amax)
    amaxes = {"row": amax, "col": amax_t if spec.two_amaxes else amax}
    return result | copies(xp, options, _widen(xp, spec, x), cap, scale, amaxes, seed, origin)


def copies(
    xp: Arrays,
    options: Quantize,
    x: Tensor,
    cap: float,
    scale: Tensor,
    amaxes: dict[str, Tensor],
    seed: Tensor,
    origin: Tensor,
) -> dict[str, Tensor]:
    """The copies of a padded FP32 matrix. `scale` broadcasts over x, and each side's amax over that side's blocks."""
    spec, result = options.spec, {}

    def encode(side: str) -> tuple[Tensor, Tensor]:
        if not spec.block:
            return xp.encode_fp8(x * scale, spec.fmt), xp.div(xp.constant(1.0), scale)
        matrix = x if side == "row" else _columns(xp, spec, x)
        noise = nvfp4.noise(xp, matrix.shape, side, seed, origin) if spec.stochastic else None
        return _encode_blocks(xp, spec, matrix, cap, amaxes[side], noise)

    encoded = {side: encode(side) for side in (("row",) if spec.symmetric else options.sides)}
    if spec.symmetric:
        codes, scales = encoded["row"]
        encoded["col"] = codes.T, scales.T if spec.block else scales
    for side in options.sides:
        result[f"{side}_data"], result[f"{side}_scale"] = _lay_out(xp, spec, side, *encoded[side])
        if spec.scaling == "nvfp4":
            result[f"{side}_amax"] = amaxes[side]
    return result
