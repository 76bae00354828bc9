"""Layers whose tensors, or whose tensors' two copies, have formats of their own.

A copy's *form* is the spec of a packed copy, or None for a plain matrix, which is not transposed on either side.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.arrays import arrays_on
from tek.pytorch.casting import Form, Forms, Multiplies, Quantizers, Source, producer
from tek.pytorch.device import dtype_name
from tek.pytorch.gemm import gemm_for
from tek.pytorch.packing import copy_pack
from tek.pytorch.runner import run
from tek.pytorch.unquantized import IDENTITY, UNQUANTIZED, PlainGemm
from tek_kernels import choices, emulation
from tek_kernels.dequantize import DEQUANTIZE, Dequantize
from tek_kernels.quantize.nvfp4 import inverse_hadamard
from tek_kernels.spec import QuantSpec


def _rotation(spec: QuantSpec, side: str) -> int | None:
    return spec.signs if spec.hadamard and side == "col" else None


def _widened(options: Dequantize, side: str, copy: Tensor, rows: int, depth: int) -> Tensor:
    """The [rows, depth] matrix of a packed copy whose blocks run along `depth`, with any Hadamard transform undone."""
    arrays, signs = copy_pack(options.spec, rows, depth).views(copy), _rotation(options.spec, side)
    if signs is None:
        return run(DEQUANTIZE, options, **arrays)["values"][:rows, :depth].contiguous()
    rotated = run(DEQUANTIZE, Dequantize(options.spec, "float32", outer=options.outer), **arrays)["values"]
    matrix = inverse_hadamard(arrays_on(copy.device), rotated, signs)[:rows, :depth]
    return matrix.to(getattr(torch, options.dtype)).contiguous()


def values(form: Form, side: str, copy: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    """What the `side` ("row" or "col") copy of a [rows, cols] matrix holds, in that shape."""
    if form is None:
        return copy.reshape(rows, cols).to(dtype)
    options = Dequantize(form, dtype_name(dtype))
    return _widened(options, side, copy, rows, cols) if side == "row" else _widened(options, side, copy, cols, rows).T


class MixedGemm(PlainGemm):
    """`gemm.Gemm`, for operands that no library multiplies as they are."""

    def __init__(self, a: Form, a_side: str, b: Form, b_side: str) -> None:
        super().__init__(a is None and a_side == "col", b is None and b_side == "col")
        self._forms, self._sides = (a, b), (a_side, b_side)
        self._plain = PlainGemm(self.a_transposed, self.b_transposed)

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
        sizes = math.prod(shape[:-1]), shape[-1]
        if None not in self._forms:
            product = self._exact(a, b, *sizes, k)
            product = product if bias is None else product.add_(bias)
            product = product if addend is None else product.add_(addend.view(sizes))
            return product.to(dtype).resize_(shape) if out is None else out.copy_(product.view(out.shape))
        # The layer's type is the narrowest here: `main_grad` is wider, and so are operands under `torch.autocast`.
        types = [x.dtype for x, form in zip((a, b), self._forms, strict=True) if form is None]
        common = min([dtype] * (self._sides[1] == "row") + types, key=lambda kind: kind.itemsize)
        a, b = (
            x.to(common) if form is None else _widened(Dequantize(form, dtype_name(common)), side, x, rows, k)
            for x, form, side, rows in zip((a, b), self._forms, self._sides, sizes, strict=True)
        )
        return self._plain.multiply(a, b, shape, k, dtype, bias, addend, out)

    def _exact(self, a: Tensor, b: Tensor, m: int, n: int, k: int) -> Tensor:
        """The FP32 product of two quantized formats, as `tek_kernels.emulation` computes that of one."""
        (left, right), (a_side, b_side) = self._forms, self._sides
        assert left and right
        options = [emulation.operand_options(left, right), emulation.operand_options(right, left)]
        if _rotation(left, a_side) is not None or _rotation(right, b_side) is not None:
            options = [Dequantize(spec, "float32", outer=False) for spec in (left, right)]
        operands = _widened(options[0], a_side, a, m, k), _widened(options[1], b_side, b, n, k)
        product = self._plain.multiply(*operands, (m, n), k, torch.float32)
        arrays = copy_pack(left, m, k).views(a), copy_pack(right, n, k).views(b)
        scale = emulation.product_scale(arrays_on(a.device), left, arrays[0], right, arrays[1])
        return product if scale is None else product.mul_(scale[:m, :n])


@functools.lru_cache(maxsize=1024)
def gemm_between(a: Form, b: Form, sides: tuple[str, str], fast: bool, device: torch.device) -> Multiplies:
    """The GEMM of these copies: a native one where their formats pair. Only per-tensor scales can be `fast`."""
    if a and b and a.block == b.block and _rotation(a, sides[0]) == _rotation(b, sides[1]):
        return gemm_for(a, b, fast and not a.block, device)
    if a or b:
        labels = " x ".join(form.label if form else "unquantized" for form in (a, b))
        choices.record("pytorch", f"gemm {labels}", "dequantized", "no GEMM takes these formats together")
    return MixedGemm(a, sides[0], b, sides[1])


def gemms_for(x: Forms, weight: Forms, grad: Forms, device: torch.device) -> tuple[Multiplies, Multiplies, Multiplies]:
    """Y = X·Wᵀ, dX = G·W and dW = Gᵀ·X, which accumulate as under the built-in recipes."""
    return (
        gemm_between(x[0], weight[0], ("row", "row"), True, device),
        gemm_between(grad[0], weight[1], ("row", "col"), False, device),
        gemm_between(grad[1], x[1], ("col", "col"), False, device),
    )


def assemble(x: Any, weight: Any, grad: Any, device: torch.device, backward_override: str | None) -> Quantizers:
    """A layer's quantizers, from three casters of any kind."""
    if x is weight is grad is IDENTITY:
        return UNQUANTIZED._replace(backward_override=backward_override)
    return Quantizers(x, weight, grad, *gemms_for(x.forms, weight.forms, grad.forms, device), backward_override)


class Unfused:
    """The parent of casters that no kernel can write to. A subclass gives `forms`, and `copies` or `cast`."""

    spec: QuantSpec | None = None
    forms: Forms = None, None
    state: tuple[Tensor, ...] = ()

    def copies(self, x: Tensor, rows: int, cols: int, row: bool, col: bool) -> list[Tensor]:
        raise NotImplementedError

    def cast(self, x: Tensor, rows: int, cols: int, row: bool, col: bool, dbias: torch.dtype | None) -> list[Tensor]:
        return self.copies(x, rows, cols, row, col) + IDENTITY.cast(x, rows, cols, False, False, dbias)

    def produce(
        self, source: Source, inputs: Sequence[Tensor], row: bool, col: bool, plain: bool, dbias: torch.dtype | None
    ) -> list[Tensor]:
        matrix, *rest = producer(source, None, False, False, True, dbias)(*inputs)
        rows, cols = math.prod(matrix.shape[:-1]), matrix.shape[-1]
        return self.cast(matrix, rows, cols, row, col, None) + [matrix] * plain + rest

    def restore(self, row_copy: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
        return values(self.forms[0], "row", row_copy, rows, cols, dtype)


class Rounded(Unfused):
    """Plain copies, of values that have been rounded to another floating-point type."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def copies(self, x: Tensor, rows: int, cols: int, row: bool, col: bool) -> list[Tensor]:
        return [x.to(self.dtype).to(x.dtype)] * (row + col)


class Split(Unfused):
    """One caster for each copy. With `chained`, the column copy is made from the values of the row copy."""

    def __init__(self, row: Any, col: Any, chained: bool = False) -> None:
        self.row, self.col, self.chained = row, col, chained
        self.forms = row.forms[0], col.forms[1]

    def copies(self, x: Tensor, rows: int, cols: int, row: bool, col: bool) -> list[Tensor]:
        chained = col and self.chained
        first = self.row.cast(x, rows, cols, True, False, None) if row or chained else []
        if chained:
            x = self.row.restore(first[0], rows, cols, x.dtype)
        return first[:row] + (self.col.cast(x, rows, cols, False, True, None) if col else [])
