"""How much error each kind of arithmetic may add. docs/parity.md derives every formula."""

import math
import statistics
from collections.abc import Sequence

from tek_kernels.formats import FORMATS
from tek_kernels.hardware import why_not_native
from tek_kernels.spec import QuantSpec

#: The largest relative error of rounding to nearest.
ROUNDOFF = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}

_FP8_UNIT, _FP8_STEP, _PROMOTED_EVERY = 2.0**-13, 32, 128
_FP32_UNIT, _FP32_STEP = 2.0**-23, 16
#: Each operand's scale is inverted and applied in FP32, in the product and in the model alike.
_SCALING_ROUNDINGS = 8
#: A GPU's exponential, reciprocal and root are each good to about two units, and a formula chains a few.
_ELEMENTWISE_ROUNDINGS = 8
_DEVIATIONS = 5
#: One rounded value moves a whole row or column of a later result, so a large result has few independent errors.
_INDEPENDENT_ERRORS = 128


def summation(terms: int) -> float:
    """The error of an FP32 sum in any order, relative to the sum of the terms' magnitudes."""
    return terms * ROUNDOFF["float32"]


def accumulation(depth: int, *, narrow: bool, fast: bool = False) -> float:
    """The RMS error of dot products of `depth` terms of random sign, relative to their size.

    `narrow` is the 14-bit accumulator of FP8 tensor cores, which is emptied into FP32 regularly unless `fast`.
    """
    error = _FP32_UNIT * (math.sqrt(depth) + depth / _FP32_STEP)
    if narrow:
        run = depth if fast else min(depth, _PROMOTED_EVERY)
        error += _FP8_UNIT * (math.sqrt(run) + run / _FP8_STEP)
    return error


def gemm(depth: int, dtype: str, *, narrow: bool, fast: bool = False) -> float:
    """Accumulation, scaling, and rounding to `dtype` before and after a bias is added."""
    rounding = _SCALING_ROUNDINGS * ROUNDOFF["float32"] + 2 * ROUNDOFF[dtype]
    return accumulation(depth, narrow=narrow, fast=fast) + rounding


def is_narrow(spec: QuantSpec | None, arch: int) -> bool:
    """Whether operands of this kind may be multiplied by the FP8 or FP4 tensor cores of `arch`."""
    return spec is not None and not why_not_native(spec.scaling, arch)


def quantization(spec: QuantSpec | None) -> float:
    """A bound on the RMS relative error that the cast adds to normally distributed values."""
    if spec is None:
        return 0.0
    squared_step = 4.0 ** -FORMATS[spec.fmt].mantissa_bits
    if spec.scaling != "nvfp4":
        return math.sqrt(squared_step / 12)
    # Below 2, E2M1's step is fixed at a twelfth of the block's amax, which is this many standard deviations.
    crest = math.sqrt(2 * math.log(2 * spec.block * spec.block_rows))
    rounding = (squared_step + (crest / 12) ** 2) / (6 if spec.stochastic else 12)
    clipping = 4.0 ** -FORMATS["e4m3"].mantissa_bits / 12  # a block's scale may be rounded down
    return math.sqrt(rounding + clipping)


def quantized_product(a: QuantSpec | None, b: QuantSpec | None) -> float:
    """The RMS relative error of a product whose operands' errors are independent. None is an unquantized operand."""
    left, right = quantization(a), quantization(b)
    return math.sqrt(left**2 + right**2 + (left * right) ** 2)


def elementwise(dtype: str) -> float:
    """The RMS relative error of a few FP32 operations, whose result is rounded to `dtype`."""
    return math.hypot(ROUNDOFF[dtype] / math.sqrt(3), _ELEMENTWISE_ROUNDINGS * ROUNDOFF["float32"])


def propagated(distances: Sequence[float], elements: int) -> float:
    """The budget of a result that simulated rounding moved by these distances, with room for the luck of one run.

    The length of n independent errors varies by 1/√(2n) of itself. It varies more where a few large errors make it up,
    as when rounding moves a value across ReLU's kink, and then the simulation's own spread counts.
    """
    typical = statistics.fmean(distances)
    least = typical / math.sqrt(2 * min(elements, _INDEPENDENT_ERRORS))
    return typical + _DEVIATIONS * max(least, statistics.stdev(distances))
