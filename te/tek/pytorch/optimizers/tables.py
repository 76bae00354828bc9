"""Tables of addresses on the GPU. The allocator soon repeats itself, so a step seldom has to send a new one."""

import array
import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from tek.pytorch.cuda import driver

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def _on_host(head: bytes, addresses: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(array.array("q", head) + array.array("q", addresses), dtype=torch.int64)


@functools.lru_cache(maxsize=2048)
def _queued(device: torch.device, stream: int, head: bytes, addresses: tuple[int, ...]) -> Tensor:
    """Each stream has its own, so a table is neither read before it arrives nor reused while it is being read."""
    return _on_host(head, addresses).pin_memory().to(device, non_blocking=True)


@contextlib.contextmanager
def _beside_capture(device: torch.device, stream: int) -> Iterator[None]:
    """Let this thread run work at once, on another stream."""
    mode = ctypes.c_int(_RELAXED)
    driver._cuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        others = (torch.cuda.Stream(device, priority=-1) for _ in range(2))
        with torch.cuda.stream(next(other for other in others if other.cuda_stream != stream)):
            yield
    finally:
        driver._cuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


@functools.cache  # never freed, since nothing tells when a graph is
def _for_graph(device: torch.device, stream: int, head: bytes, addresses: tuple[int, ...]) -> Tensor:
    """A graph's addresses are fixed, so its table is sent once, and not on each replay."""
    with _beside_capture(device, stream):
        return _on_host(head, addresses).to(device)


def table_on(device: torch.device, stream: int, head: bytes, addresses: tuple[int, ...]) -> Tensor:
    """The int64 words of `head` and then the addresses, for work on the current `stream` of the current `device`."""
    return (_for_graph if torch.cuda.is_current_stream_capturing() else _queued)(device, stream, head, addresses)
