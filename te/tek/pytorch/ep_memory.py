"""Buffers that every rank of a group allocates alike."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.device import resolve_device
from tek.pytorch.parallel.agreement import agree


def symm_mem_alloc(
    shape: Sequence[int],
    dtype: torch.dtype,
    ep_group: Any,
    device: torch.device | str | None = None,
    use_pool: bool = False,
    backend: str = "NCCL",
) -> Tensor:
    """An uninitialized buffer, which every rank of the group must ask for.

    It is ordinary memory, since an all-to-all needs no other: `use_pool` and `backend` are ignored.
    """
    x = torch.empty(tuple(shape), dtype=dtype, device=resolve_device(device))
    agree(ep_group, "symm_mem_alloc", shape=tuple(x.shape), dtype=dtype)
    x.untyped_storage().symmetric = True  # type: ignore[attr-defined]
    return x


def is_symm_backed(t: Tensor) -> bool:
    """Whether the tensor lies in a buffer from `symm_mem_alloc`."""
    return type(t) in (Tensor, torch.nn.Parameter) and hasattr(t.untyped_storage(), "symmetric")
