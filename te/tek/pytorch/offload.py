"""Saved activations on their way to the host and back."""

import contextlib
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

#: Smaller tensors cost more host time to move than their memory is worth.
MIN_BYTES = 4096


def mark_not_offload(*tensors: Any) -> None:
    """Keep these tensors, and any that share their memory, on the GPU. A quantized one keeps all its buffers there."""
    for x in tensors:
        if type(x) in (Tensor, Parameter):
            x.untyped_storage()._tek_stays = True
        elif x is not None:
            if not (buffers := [value for value in getattr(x, "__dict__", {}).values() if isinstance(value, Tensor)]):
                if isinstance(x, Tensor):
                    continue
                raise TypeError(f"tensors holds a {type(x).__name__}; accepted: tensors, quantized or not, and None")
            mark_not_offload(*buffers)


def is_activation(x: Tensor) -> bool:
    """Whether moving it would free memory: it is no parameter, and no small part of something larger."""
    if type(x) is not Tensor or x.layout is not torch.strided or x.is_meta or x.is_conj() or x.is_neg():
        return False
    if isinstance(x._base, Parameter) or (x.is_cpu and torch.cuda.is_available()) or x._is_zerotensor():
        return False
    return x.untyped_storage().nbytes() >= MIN_BYTES


class Link:
    """The stream that copies run on, and host buffers to use again. With no GPU, copies are made at once."""

    def __init__(self, stream: Any, retain: bool) -> None:
        self._given, self._streams = stream, dict[torch.device, Any]()
        self.spare: dict[int, list[Tensor]] | None = {} if retain else None

    def host_buffer(self, size: int, pinned: bool) -> Tensor:
        spare = self.spare and self.spare.get(size)
        return spare.pop() if spare else torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def copy(self, target: Tensor, source: Tensor, device: torch.device) -> Any:
        """Copy after all that the current stream holds. Gives the event of the end."""
        stream = None
        if device.type == "cuda":
            stream = self._given or self._streams.get(device) or torch.cuda.Stream(device)
            self._streams[device] = stream
            stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            target.copy_(source, non_blocking=True)
        return stream.record_event() if stream else None


class Block:
    """One allocation, which any number of saved tensors view. They own it, so it dies as autograd drops them."""

    def __init__(self, x: Tensor, link: Link) -> None:
        self.memory: Tensor | None = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        self.device, self.size, self.link = x.device, len(self.memory), link
        self.viewed = 0  # bytes
        self.host: Tensor | None = None
        self.changed = False
        self.versions: list[tuple[Tensor, int]] = []
        self._event: Any = None

    def worth_moving(self) -> bool:
        stays = self.memory is None or getattr(self.memory.untyped_storage(), "_tek_stays", False)
        return not stays and self.host is None and 4 * self.viewed >= self.size

    def offload(self) -> None:
        assert self.memory is not None
        self.host = self.link.host_buffer(self.size, self.device.type == "cuda")
        self._event = self.link.copy(self.host, self.memory, self.device)

    def _wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream(self.device).wait_event(self._event)
            self._event = None

    def check(self) -> None:
        """Hooks on saved tensors switch autograd's own check off."""
        self.changed = self.changed or any(x._version != version for x, version in self.versions)

    def release(self) -> None:
        if self.host is not None:
            self._wait()  # or the memory's next user could overwrite it before it is read
            self.check()
            self.memory, self.versions = None, []

    def reload(self) -> None:
        if self.memory is None:
            assert self.host is not None
            self.memory = torch.empty(self.size, dtype=torch.uint8, device=self.device)
            self._event = self.link.copy(self.memory, self.host, self.device)

    def ready(self) -> Tensor:
        self.check()
        if self.changed:
            raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")
        self.reload()
        self._wait()
        assert self.memory is not None
        return self.memory

    def __del__(self) -> None:
        self._wait()
        if self.host is not None and self.link.spare is not None:
            self.link.spare.setdefault(self.size, []).append(self.host)


class Saved(NamedTuple):
    block: Block
    dtype: torch.dtype
    view: tuple[Any, ...]  # offset, shape and strides

    def tensor(self) -> Tensor:
        memory = self.block.ready()
        return memory.new_empty(0, dtype=self.dtype).set_(memory.untyped_storage(), *self.view)


class Layer:
    """What one layer saved in one forward pass."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()
        self.stage = "saved"  # then "offloading", "released" and "reloading"

    def blocks(self) -> list[Block]:
        return list(self._blocks.values())

    def save(self, x: Tensor) -> Saved:
        address = x.untyped_storage().data_ptr()
        if (block := self._blocks.get(address)) is None or block.memory is None:
            block = self._blocks[address] = Block(x, self._link)
        block.viewed += x.numel() * x.element_size()
        block.versions.append((x.detach(), x._version))
        return Saved(block, x.dtype, (x.storage_offset(), x.shape, x.stride()))

    def offload(self) -> None:
        self.stage = "offloading"
        for block in self.blocks():
            if block.worth_moving():
                block.offload()

    def release(self) -> None:
        self.stage = "released"
        for block in self.blocks():
            block.release()

    def reload(self) -> None:
        self.stage = "reloading"
        for block in self.blocks()[::-1]:  # as the backward pass will want them
            block.reload()
