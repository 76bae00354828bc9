"""What Megatron calls around attention: for q, k and v that are already in MXFP8, and to pack a dense batch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tek.common.checks import choice
from tek.pytorch.attention.settings import check_count
from tek.pytorch.tensor import MXFP8Quantizer, MXFP8TensorStorage

_FORMATS = ("sbhd", "bshd", "thd")


def get_full_cu_seqlens(batch_size: int, max_seqlen: int, device: torch.device) -> Tensor:
    """The running totals of sequences that all have one length."""
    count, length = check_count("batch_size", batch_size, 0), check_count("max_seqlen", max_seqlen, 0)
    check_count("batch_size x max_seqlen", count * length, 0)
    return torch.arange(count + 1, dtype=torch.int32, device=device) * length


def mxfp8_quantize_only(tensor_quantizer_pairs: Iterable[tuple[Tensor, MXFP8Quantizer]], src_format: str) -> list[Any]:
    """Each tensor, quantized by its own quantizer."""
    choice("src_format", src_format, _FORMATS)
    return [quantizer(tensor) for tensor, quantizer in tensor_quantizer_pairs]


def mxfp8_transpose_swizzle(fp8_tensors: Iterable[Any], src_format: str) -> None:
    """Checks that the tensors are ready for attention, which here reads MXFP8 scales in whatever layout they have."""
    choice("src_format", src_format, _FORMATS)
    for tensor in fp8_tensors:
        if not isinstance(tensor, MXFP8TensorStorage):
            raise TypeError(f"fp8_tensors holds a {type(tensor).__name__}; accepted: MXFP8 tensors")
