"""Load and launch compiled kernels through libcuda. Unlike Triton's launcher, this needs no C compiler."""

import ctypes
import functools
import struct
import threading
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p

from tek_kernels.compiler import Binary
from tek_kernels.plan import Launch

_MAX_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_STREAM_OFFSET, _CONFIG_BYTES = 32, 56  # of CUlaunchConfig
#: A CUlaunchAttribute that sets CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
_EARLY = (c_uint64 * 9)(6, 1)
_PACKING = {"i32": "i", "i64": "q", "fp32": "f"}


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int, action: str) -> None:
    if status:
        text = c_char_p()
        _cuda().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status} while {action}: {(text.value or b'unknown').decode()}")


@functools.cache
def _primary_context(device: int) -> c_void_p:
    context = c_void_p()
    _check(_cuda().cuDevicePrimaryCtxRetain(byref(context), device), f"opening GPU {device}")
    return context


def bind_context(device: int) -> None:
    """Give this thread the context of its current device. torch does so lazily, and autograd's threads start bare."""
    _check(_cuda().cuCtxSetCurrent(_primary_context(device)), f"selecting GPU {device}")


@functools.cache  # never unloaded, since a CUDA graph may hold on to the function
def _load(binary: Binary, device: int) -> c_void_p:
    module, function, action = c_void_p(), c_void_p(), f"loading {binary.name}"
    bind_context(device)
    _check(_cuda().cuModuleLoadData(byref(module), binary.cubin), action)
    _check(_cuda().cuModuleGetFunction(byref(function), module, binary.name.encode()), action)
    if binary.shared > 48 << 10:
        _check(_cuda().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED, binary.shared), action)
    return function


@functools.cache
def _attributes(binary: Binary) -> tuple[int, int]:
    """Their address and number. A kernel that waits for the one ahead of it by itself may start before that ends."""
    return (ctypes.addressof(_EARLY), 1) if "griddepcontrol.wait" in binary.ptx else (0, 0)


def zero(address: int, nbytes: int, stream: int, device: int) -> None:
    arguments = c_uint64(address), 0, c_size_t(nbytes), c_void_p(stream)
    if _cuda().cuMemsetD8Async(*arguments):
        bind_context(device)
        _check(_cuda().cuMemsetD8Async(*arguments), "clearing memory")


class Kernel:
    """A binary with its grid and sizes filled in. One buffer holds the launch configuration and then the arguments."""

    def __init__(self, binary: Binary, launch: Launch, device: int) -> None:
        sizes = launch.numbers
        self.pointers = [name for name in binary.parameters if name not in sizes]
        self._name, self._device, self._lock = binary.name, device, threading.Lock()
        offsets = {name: _CONFIG_BYTES + 8 * index for index, name in enumerate((*self.pointers, *sizes, None))}
        self._buffer = (c_uint64 * (offsets[None] // 8 + 1))()
        struct.pack_into("7I", self._buffer, 0, launch.grid, 1, 1, 32 * binary.warps, 1, 1, binary.shared)
        for name, (kind, size) in sizes.items():
            struct.pack_into(_PACKING[kind], self._buffer, offsets[name], size)
        order = (*binary.parameters, *[None] * binary.hidden)
        parameters = (c_void_p * len(order))(*(ctypes.addressof(self._buffer) + offsets[name] for name in order))
        self._write = struct.Struct(f"{3 + len(self.pointers)}Q").pack_into
        self._attributes, self._count = _attributes(binary)
        self._launch = functools.partial(
            _cuda().cuLaunchKernelEx, self._buffer, _load(binary, device), parameters, None
        )

    def launch(self, stream: int, addresses: list[int]) -> None:
        """Launch on the current device, with the address of each name in `pointers`."""
        with self._lock:
            self._write(self._buffer, _STREAM_OFFSET, stream, self._attributes, self._count, *addresses)
            if self._launch():
                bind_context(self._device)
                _check(self._launch(), f"launching {self._name}")
