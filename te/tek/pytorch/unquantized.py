"""Quantizers that quantize nothing, so that the fused layers run the same code outside `autocast`.

Either copy of a matrix is the matrix itself, and each GEMM knows which of its operands to transpose.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.casting import Quantizers, Source, producer
from tek.pytorch.cuda.cublaslt import Matmul, Operand, UnsupportedError
from tek.pytorch.device import allocator, arch_of, current_index, dense, dtype_name, raw_stream
from tek.pytorch.runner import cached


class Identity:
    spec, forms, state = None, (None, None), ()

    def cast(self, x: Tensor, rows: int, cols: int, row: bool, col: bool, dbias: torch.dtype | None) -> list[Tensor]:
        copies = [x] * (row + col)
        return [*copies, x.reshape(rows, cols).sum(0, dtype=torch.float32).to(dbias)] if dbias else copies

    def produce(
        self, source: Source, inputs: Sequence[Tensor], row: bool, col: bool, plain: bool, dbias: torch.dtype | None
    ) -> list[Tensor]:
        matrix, *rest = producer(source, None, False, False, True, dbias)(*inputs)
        return [matrix] * (row + col + plain) + rest

    def restore(self, row_copy: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        return row_copy.to(dtype)


class PlainGemm:
    """`gemm.Gemm`, for operands of one floating-point type."""

    def __init__(self, a_transposed: bool, b_transposed: bool) -> None:
        self.a_transposed, self.b_transposed = a_transposed, b_transposed

    def multiply(
        self,
        a: Tensor,
        b: Tensor,
        shape: tuple[int, ...],
        k: int,
        dtype: torch.dtype,
        bias: Tensor | None = None,
        addend: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        product = _cublaslt(self, shape, k, a.dtype, dtype, bias is not None, addend is not None, a.device)
        if product and b.dtype is a.dtype and b.device == a.device:  # a weight can be converted after it was saved
            return product(dense(a), dense(b), bias, addend, out)
        m, n = math.prod(shape[:-1]), shape[-1]
        a = a.reshape(k, m).T if self.a_transposed else a.reshape(m, k)
        b = b.reshape(k, n) if self.b_transposed else b.reshape(n, k).T
        direct = out is not None and out.dtype is torch.float32
        result = out if direct else a.new_empty(shape, dtype=torch.float32)
        assert result is not None
        matrix = result.view(m, n)
        start = matrix if addend is None or addend is result else addend.view(m, n).float()
        torch.addmm(start, a.float(), b.float(), beta=addend is not None, out=matrix)  # `out=` escapes torch.autocast
        result = result if bias is None else result.add_(bias)
        return result.to(dtype) if out is None or direct else out.copy_(result)


@cached
def _cublaslt(
    gemm: PlainGemm,
    shape: tuple[int, ...],
    k: int,
    operands: torch.dtype,
    dtype: torch.dtype,
    biased: bool,
    adds: bool,
    device: torch.device,
) -> Callable[..., Tensor] | None:
    """Unlike torch's GEMMs, it adds a residual without copying it first. FP32 stays with torch and its TF32 flag."""
    sizes, index = (math.prod(shape[:-1]), shape[-1], k), device.index
    if not arch_of(device) or operands is torch.float32 or 0 in sizes:
        return None
    a, b = (Operand(dtype_name(operands), transposed=flag) for flag in (gemm.a_transposed, gemm.b_transposed))
    try:
        with torch.cuda.device(index):
            matmul = Matmul(sizes, a, b, dtype_name(dtype), index, bias=biased, add=adds).run
    except UnsupportedError:
        return None
    allocate = allocator(shape, dtype, device)

    def product(a: Tensor, b: Tensor, bias: Any, addend: Any, out: Any) -> Tensor:
        if current_index() != index:
            with torch.cuda.device(index):
                return product(a, b, bias, addend, out)
        out, bias = allocate() if out is None else out, None if bias is None else dense(bias)
        added, c = 0 if bias is None else bias.data_ptr(), 0 if addend is None else addend.data_ptr()
        matmul(raw_stream(index), a.data_ptr(), b.data_ptr(), out.data_ptr(), 0, 0, added, 0, c)
        return out

    return product


IDENTITY = Identity()
UNQUANTIZED = Quantizers(
    IDENTITY, IDENTITY, IDENTITY, PlainGemm(False, False), PlainGemm(False, True), PlainGemm(True, True), None
)
