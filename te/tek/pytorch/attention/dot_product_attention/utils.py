"""What Megatron calls to hand attention q, k and v that are already in MXFP8."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tek.common.checks import choice
from tek.pytorch.tensor import MXFP8Quantizer, MXFP8TensorStorage

_FORMATS = ("sbhd", "bshd", "thd")


def mxfp8_quantize_only(tensor_quantizer_pairs: Iterable[tuple[Tensor, MXFP8Quantizer]], src_format: str) -> list[Any]:
    """Each tensor, quantized by its own quantizer."""
    choice("src_format", src_format, _FORMATS)
    return [quantizer(tensor) for tensor, quantizer in tensor_quantizer_pairs]


def mxfp8_transpose_swizzle(tensors: Iterable[Any], src_format: str) -> None:
    """Checks that the tensors are ready for attention, which here reads MXFP8 scales in whatever layout they have."""
    choice("src_format", src_format, _FORMATS)
    for tensor in tensors:
        if not isinstance(tensor, MXFP8TensorStorage):
            raise TypeError(f"tensors holds a {type(tensor).__name__}; accepted: MXFP8 tensors")
