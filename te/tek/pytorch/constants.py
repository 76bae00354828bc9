"""TE's names for element types and block sizes."""

import contextlib
from enum import Enum, IntEnum

import torch

MXFP8_BLOCK_SCALING_SIZE = 32
NVFP4_BLOCK_SCALING_SIZE = 16


class CPLoadBalancingStrategy(Enum):
    """How tokens are dealt to context-parallel ranks."""

    DUAL_CHUNK_SWAP = "dual_chunk_swap"
    NO_LOAD_BALANCE = "no_load_balance"


class DType(IntEnum):
    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat4E2M1 = 10

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[int]]:
        """Some Pythons pickle an enum as a call of `getattr`, which `weights_only` refuses."""
        return DType, (int(self),)

    @classmethod
    def cast(cls, dtype: "DType | torch.dtype | int") -> "DType":
        """The member for one of ours, one of NVIDIA's extension, or a torch type."""
        try:
            return TE_DType[dtype] if isinstance(dtype, torch.dtype) else cls(int(dtype))
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"dtype is {dtype!r}; accepted: {', '.join(cls.__members__)} of DType") from None


TE_DType = {
    torch.uint8: DType.kByte,
    torch.int32: DType.kInt32,
    torch.float32: DType.kFloat32,
    torch.float16: DType.kFloat16,
    torch.bfloat16: DType.kBFloat16,
    torch.float8_e4m3fn: DType.kFloat8E4M3,
    torch.float8_e5m2: DType.kFloat8E5M2,
}

#: The kernel library's name for each quantized type.
FORMAT_NAMES = {DType.kFloat8E4M3: "e4m3", DType.kFloat8E5M2: "e5m2", DType.kFloat4E2M1: "e2m1"}


def quantized_dtype(argument: str, dtype: DType, *, fp4: bool = False) -> DType:
    accepted = [member for member in FORMAT_NAMES if (member is DType.kFloat4E2M1) == fp4]
    with contextlib.suppress(ValueError):
        if (member := DType.cast(dtype)) in accepted:
            return member
    raise ValueError(f"{argument} is {dtype!r}; accepted: {', '.join(f'DType.{m.name}' for m in accepted)}")
