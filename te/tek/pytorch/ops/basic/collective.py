"""What the collective ops share. Without `torch.distributed`, a process is a group of one."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tek.pytorch.ops.builtin import Builtin
from tek.pytorch.tensor.base import plain

# torch 2.13 renames both.
_gather = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)
_scatter = getattr(dist, "reduce_scatter_single", None) or getattr(dist, "reduce_scatter_tensor", None)


class Collective(Builtin):
    _direct = False

    def __init__(self, process_group: Any = None) -> None:
        super().__init__()
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(f"process_group is {process_group!r}; accepted: None or a torch.distributed.ProcessGroup")
        self.process_group = process_group

    @property
    def process_group_size(self) -> int:
        return dist.get_world_size(self.process_group) if dist.is_available() and dist.is_initialized() else 1

    def _rows(self, x: Tensor, parts: int) -> int:
        if not x.dim() or x.shape[0] % parts:
            multiple = f" that is a multiple of {parts}, the group's size" * (parts > 1)
            raise ValueError(f"input has shape {tuple(x.shape)}; accepted: one with a first dimension{multiple}")
        return x.shape[0] // parts

    def _gathered_like(self, x: Tensor) -> Tensor:
        return x.new_empty(self._rows(x, 1) * self.process_group_size, *x.shape[1:])

    def _scattered_like(self, x: Tensor) -> Tensor:
        return x.new_empty(self._rows(x, self.process_group_size), *x.shape[1:])

    def _exchange(self, collective: Any, like: Any, x: Tensor) -> Tensor:
        if self.process_group_size == 1:
            return x
        x = plain(x, "input").contiguous()
        collective(out := like(x), x, group=self.process_group)
        return out

    def _gathered(self, x: Tensor) -> Tensor:
        return self._exchange(_gather, self._gathered_like, x)

    def _scattered(self, x: Tensor) -> Tensor:
        return self._exchange(_scatter, self._scattered_like, x)

    def _summed(self, x: Tensor) -> Tensor:
        if self.process_group_size == 1:
            return x
        total = plain(x, "input").clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.process_group)
        return total
