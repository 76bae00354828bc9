"""Facts about the current GPU and its libraries, profiler ranges, and the layouts of gated weights."""

import torch
from torch import Tensor

from tek.pytorch import nvtx
from tek.pytorch.cuda.graphs import make_weak_ref  # noqa: F401
from tek.pytorch.device import current_arch

nvtx_range_push, nvtx_range_pop = nvtx.range_push, nvtx.range_pop


def get_device_compute_capability() -> tuple[int, int]:
    """(major, minor) of the current GPU, or (0, 0) if there is none."""
    return divmod(current_arch(), 10)


def get_cudnn_version() -> tuple[int, int, int]:
    """(major, minor, patch) of the cuDNN that torch uses, or zeros if it has none."""
    version = torch.backends.cudnn.version() or 0
    return version // 10000, version // 100 % 100, version % 100


def is_bf16_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """Whether the current GPU multiplies BF16 in hardware."""
    arch = current_arch()
    found = f"this GPU is sm_{arch}" if arch else "there is no GPU"
    reason = "" if arch >= 80 else f"BF16 needs sm_80 or later, and {found}"
    return (not reason, reason) if return_reason else not reason


def round_up_to_nearest_multiple(value: int, multiple: int) -> int:
    if multiple <= 0:
        raise ValueError(f"multiple is {multiple!r}; accepted: a positive number")
    return -(-value // multiple) * multiple


def _swap_blocks(tensor: Tensor, interleave_size: int, interleaved: bool) -> Tensor:
    if not isinstance(interleave_size, int) or interleave_size < 1:
        raise ValueError(f"interleave_size is {interleave_size!r}; accepted: a positive integer")
    if not tensor.dim() or len(tensor) % (2 * interleave_size):
        raise ValueError(
            f"tensor has shape {tuple(tensor.shape)}; accepted: a first dimension that is a multiple of "
            f"{2 * interleave_size}, twice interleave_size"
        )
    blocks = len(tensor) // (2 * interleave_size)
    order = (blocks, 2) if interleaved else (2, blocks)
    swapped = tensor.unflatten(0, (*order, interleave_size)).transpose(0, 1)
    return swapped.clone(memory_format=torch.contiguous_format).view(tensor.shape)


def interleave_glu_tensor(tensor: Tensor, interleave_size: int) -> Tensor:
    """A gated layer's weight or bias, from [gate rows | linear rows] to blocks of each in turn."""
    return _swap_blocks(tensor, interleave_size, False)


def deinterleave_glu_tensor(tensor: Tensor, interleave_size: int) -> Tensor:
    """The inverse of `interleave_glu_tensor`."""
    return _swap_blocks(tensor, interleave_size, True)
