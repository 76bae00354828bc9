"""What the collective ops share. Without `torch.distributed`, a process is a group of one."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tek.pytorch.compiled.recorder import recorder
from tek.pytorch.ops.builtin import Builtin
from tek.pytorch.parallel import comm
from tek.pytorch.parallel.agreement import agree
from tek.pytorch.parallel.tensor import SharedByCopies
from tek.pytorch.tensor.base import plain


class Collective(Builtin):
    _direct = False

    def __init__(self, process_group: Any = None) -> None:
        super().__init__()
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(f"process_group is {process_group!r}; accepted: None or a torch.distributed.ProcessGroup")
        self._shared_group = process_group and SharedByCopies(process_group)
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

    def _exchange(self, collective: Any, x: Tensor, parts: int = 0) -> Tensor:
        """The first dimension must divide into `parts`, unless that is 0."""
        if self.process_group_size == 1:
            return x
        x = plain(x, "input")
        recorder.refuse()
        width = x.shape[-1] if x.dim() > 1 else 1
        agree(self.process_group, f"{collective.__name__} of width {width}", shape=x.shape, dtype=x.dtype)
        if parts:
            self._rows(x, parts)
        return collective(x if parts else x.clone(memory_format=torch.contiguous_format), self.process_group).wait()

    def _gathered(self, x: Tensor) -> Tensor:
        return self._exchange(comm.all_gather, x, 1)

    def _scattered(self, x: Tensor) -> Tensor:
        return self._exchange(comm.reduce_scatter, x, self.process_group_size)

    def _summed(self, x: Tensor) -> Tensor:
        return self._exchange(comm.all_reduce, x)
