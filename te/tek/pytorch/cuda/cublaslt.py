"""Cached cuBLASLt plans for D[m, n] = α·A[m, k]·B[n, k]ᵀ + bias + C, on the copy of the library that torch loaded."""

import ctypes
import functools
import threading
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

from tek.pytorch.compiled.recorder import recorder
from tek.pytorch.cuda.driver import bind_context

_WORKSPACE_BYTES = 32 << 20
_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14, "e4m3": 28, "e5m2": 29}  # cudaDataType_t
_COMPUTE_32F = 68
# cublasLtMatmulDescAttributes_t
_POINTER_MODE, _TRANSA, _TRANSB, _EPILOGUE, _BIAS, _FAST_ACCUM = 2, 3, 4, 7, 8, 25
_A_SCALE, _B_SCALE, _A_MODE, _B_MODE = 17, 18, 31, 32
_EPILOGUE_BIAS = 4
# cublasLtMatmulPreferenceAttributes_t. Partial sums of a split k must be added in FP32, never in the output's type.
_MAX_WORKSPACE, _REDUCTION_MASK, _REDUCE_IN_COMPUTE_TYPE = 1, 3, 2
_ALIGNMENTS = (5, 6, 7, 8)  # of A, B, C and D. Users' tensors have only 16 bytes of it, where the default is 256.
_SCALE_MODES = {"tensor": 0, "runs": 4, "tiles": 5}
_ONE, _ZERO = c_float(1), c_float(0)


class UnsupportedError(Exception):
    """cuBLASLt is missing, or has no kernel for a problem on this GPU."""


class Operand(NamedTuple):
    dtype: str
    scales: str = ""  # for FP8: one per "tensor", per 1x128 run ("runs") or per 128x128 tile ("tiles")
    transposed: bool = False  # stored as [k, m] or [k, n], which FP8 cannot be


@functools.cache
def _library() -> ctypes.CDLL:
    name = f"libcublasLt.so.{(torch.version.cuda or '').split('.')[0]}"
    try:
        library = ctypes.CDLL(name)
    except OSError as error:
        raise UnsupportedError(f"{name} cannot be loaded: {error}") from None
    library.cublasLtGetStatusString.restype = ctypes.c_char_p
    return library


def _explain(status: int) -> str:
    return f"cuBLASLt says: {_library().cublasLtGetStatusString(status).decode()}"


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), "cublasLt" + function)(*arguments):
        raise UnsupportedError(f"{_explain(status)} (in {function})")


@functools.cache
def _handle(device: int) -> c_void_p:
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle


@functools.cache  # kept for good, as torch keeps its own, since CUDA graphs hold the address
def _workspace(device: int, stream: int) -> tuple[c_void_p, c_void_p, torch.Tensor]:
    memory = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    return c_void_p(memory.data_ptr()), c_void_p(stream), memory


@functools.cache
def _on_device(value: int, device: int) -> torch.Tensor:
    return torch.full((1,), value, dtype=torch.float32, device=device)


class Matmul:
    """One problem, with the algorithm that cuBLASLt's heuristic ranks first. No timing, so runs are repeatable.

    The library is column-major, so it is asked for Dᵀ = B·Aᵀ: its "A" is our B.
    """

    def __init__(
        self,
        shape: tuple[int, int, int],
        a: Operand,
        b: Operand,
        out: str,
        device: int,
        *,
        fast: bool = False,
        bias: bool = False,
        alpha: bool = False,
        add: bool = False,
    ) -> None:
        self._owned: list[tuple[Any, c_void_p]] = []
        self._device, self._lock = device, threading.Lock()
        bind_context(device)
        m, n, k = shape
        self._desc = self._create("MatmulDesc", _COMPUTE_32F, _TYPES["float32"])
        self._set(_TRANSA, c_int(not b.transposed))
        self._set(_TRANSB, c_int(a.transposed))
        self._set(_POINTER_MODE, c_int(alpha))
        self._set(_FAST_ACCUM, ctypes.c_int8(fast))
        if bias:
            self._set(_EPILOGUE, c_int(_EPILOGUE_BIAS))
        for attribute, operand in ((_A_MODE, b), (_B_MODE, a)):
            if _SCALE_MODES.get(operand.scales):
                self._set(attribute, c_int(_SCALE_MODES[operand.scales]))

        # Each call stores addresses in these cells. The heuristic only looks at whether they are set, and aligned.
        self._a, self._b, self._addend, self._out, self._a_scale, self._b_scale, self._bias, self._alpha = (
            c_void_p(_on_device(0, device).data_ptr()) for _ in range(8)
        )
        cells = [(_A_SCALE, self._b_scale), (_B_SCALE, self._a_scale)] * bool(a.scales) + [(_BIAS, self._bias)] * bias
        setter = _library().cublasLtMatmulDescSetAttribute
        self._setters = [functools.partial(setter, self._desc, name, byref(c), c_size_t(8)) for name, c in cells]
        for attribute, cell in cells:
            self._set(attribute, cell)

        left = self._layout(b.dtype, *((n, k) if b.transposed else (k, n)))
        right, result = self._layout(a.dtype, *((m, k) if a.transposed else (k, m))), self._layout(out, n, m)
        beta = c_void_p(_on_device(int(add), device).data_ptr()) if alpha else byref(_ONE if add else _ZERO)
        self._run = functools.partial(
            _library().cublasLtMatmul,
            *(_handle(device), self._desc, self._alpha if alpha else byref(_ONE), self._b, left, self._a, right, beta),
            *(self._addend if add else self._out, result, self._out, result, self._choose(left, right, result)),
        )
        self._workspace_bytes = c_size_t(_WORKSPACE_BYTES)

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        _call(kind + "Create", byref(handle), *arguments)
        self._owned.append((getattr(_library(), f"cublasLt{kind}Destroy"), handle))
        return handle

    def _layout(self, dtype: str, rows: int, cols: int) -> c_void_p:
        return self._create("MatrixLayout", _TYPES[dtype], c_uint64(rows), c_uint64(cols), c_int64(rows))

    def _set(self, attribute: int, value: Any, kind: str = "MatmulDesc", target: c_void_p | None = None) -> None:
        _call(kind + "SetAttribute", target or self._desc, attribute, byref(value), c_size_t(ctypes.sizeof(value)))

    def _choose(self, left: c_void_p, right: c_void_p, result: c_void_p) -> ctypes.Array[c_uint64]:
        preference = self._create("MatmulPreference")
        self._set(_MAX_WORKSPACE, c_uint64(_WORKSPACE_BYTES), "MatmulPreference", preference)
        self._set(_REDUCTION_MASK, c_int(_REDUCE_IN_COMPUTE_TYPE), "MatmulPreference", preference)
        for attribute in _ALIGNMENTS:
            self._set(attribute, c_int(16), "MatmulPreference", preference)
        found, count = (c_uint64 * 12)(), c_int()  # a cublasLtMatmulHeuristicResult_t, which starts with the algorithm
        layouts = left, right, result, result
        _call("MatmulAlgoGetHeuristic", _handle(self._device), self._desc, *layouts, preference, 1, found, byref(count))
        if not count.value:
            raise UnsupportedError("cuBLASLt has no algorithm for it")
        return found

    def __del__(self) -> None:
        for destroy, handle in self._owned:
            destroy(handle)

    def _again(self, stream: int, addresses: list[int]) -> None:
        self.run(stream, *addresses)

    def run(
        self, stream: int, a: int, b: int, out: int, a_scale: int, b_scale: int, bias: int, alpha: int = 0, c: int = 0
    ) -> None:
        """Launch on the current device. Arguments are addresses; those that the plan does not use are ignored."""
        if recorder.active:
            recorder.launched(self._again, (a, b, out, a_scale, b_scale, bias, alpha, c))
        workspace, queue, _ = _workspace(self._device, stream)
        with self._lock:
            self._a.value, self._b.value, self._out.value, self._alpha.value = a, b, out, alpha
            self._a_scale.value, self._b_scale.value, self._bias.value, self._addend.value = a_scale, b_scale, bias, c
            for set_attribute in self._setters:
                set_attribute()
            if self._run(workspace, self._workspace_bytes, queue):
                bind_context(self._device)
                if status := self._run(workspace, self._workspace_bytes, queue):
                    raise RuntimeError(f"a GEMM failed; {_explain(status)}")
