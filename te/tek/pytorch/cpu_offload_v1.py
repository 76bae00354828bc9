"""TE's older path to `tek.pytorch.cpu_offload`. Both are one implementation, whatever `NVTE_CPU_OFFLOAD_V1` says."""

from typing import Any

from tek.pytorch import cpu_offload
from tek.pytorch.cpu_offload import get_cpu_offload_context, mark_not_offload

__all__ = ["get_cpu_offload_context", "is_cpu_offload_enabled", "mark_activation_offload", "mark_not_offload"]

#: Megatron sets this around offloading hooks of its own. Layers save plain tensors, which any hook may move.
CPUOffloadEnabled = False


def is_cpu_offload_enabled() -> bool:
    return CPUOffloadEnabled or cpu_offload.is_cpu_offload_enabled()


def mark_activation_offload(*tensors: Any) -> None:
    """Set the attribute by which such hooks choose. tek's own context moves activations with or without it."""
    for tensor in tensors:
        if tensor is not None:
            tensor.activation_offloading = True
