"""The GEMM of two quantized copies on hardware that lacks their format.

The same bytes and scales are multiplied in BF16, where a code times a power-of-two or E4M3 block scale is exact, with
FP32 accumulation. Tensor-wide and row-wide scales are applied to the FP32 product.
"""

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.dequantize import Dequantize
from tek_kernels.dequantize.reference import outer_scale
from tek_kernels.spec import QuantSpec


def operand_options(spec: QuantSpec, other: QuantSpec) -> Dequantize:
    """How to widen one operand. Arbitrary FP32 block scales do not fit BF16, so they make it an FP32 product."""
    exact = all(s.scaling != "block" or s.pow2 for s in (spec, other))
    return Dequantize(spec, "bfloat16" if exact else "float32", outer=False)


def product_scale(
    xp: Arrays, a_spec: QuantSpec, a: dict[str, Tensor], b_spec: QuantSpec, b: dict[str, Tensor], ndim: int = 2
) -> Tensor:
    """What the product of the widened operands is multiplied by, broadcastable to its `ndim` dimensions; or None."""
    left = outer_scale(xp, a_spec, a["scale"], a.get("amax"))
    right = outer_scale(xp, b_spec, b["scale"], b.get("amax"))
    if right is not None:
        right = right[(None,) * (ndim - right.ndim)]
    if left is None:
        return right
    left = left[(..., *[None] * (ndim - left.ndim))]
    return left if right is None else xp.mul(left, right)
