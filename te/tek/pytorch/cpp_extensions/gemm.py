"""One GEMM, on tensors that are plain or quantized in any format."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tek.pytorch.casting import Form
from tek.pytorch.constants import TE_DType
from tek.pytorch.cuda.cublaslt import _WORKSPACE_BYTES
from tek.pytorch.device import resolve_device
from tek.pytorch.mixed import gemm_between
from tek.pytorch.mode import untraced
from tek.pytorch.tensor import QuantizedTensorStorage, Quantizer
from tek.pytorch.tensor.base import FLOAT_TYPES, plain
from tek.pytorch.tensor.packed import packed, packed_spec, transposed

#: The copies of B and of A that each layout reads.
_SIDES = {"TN": ("row", "row"), "NN": ("row", "col"), "NT": ("col", "col")}
_FLOATS = ", ".join(map(str, FLOAT_TYPES))


def get_cublas_workspace_size_bytes() -> int:
    return _WORKSPACE_BYTES


@functools.cache
def get_cublas_workspace(device: Any, ub: bool, grouped_gemm: bool) -> Tensor:
    """Scratch memory for a caller's own use. tek's GEMMs keep theirs per stream."""
    return torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=resolve_device(device))


class _Operand(NamedTuple):
    copy: Tensor
    form: Form
    free: tuple[int, ...]  # the dimensions that the product keeps
    depth: int
    dtype: torch.dtype


def _operand(name: str, x: Any, side: str) -> _Operand:
    quantized = isinstance(x, QuantizedTensorStorage)
    x = x if quantized else plain(x, name).detach()
    dtype = x.dtype if isinstance(x, Tensor) else x._default_type()
    if dtype not in FLOAT_TYPES or not x.shape:
        raise TypeError(f"{name} is {dtype}{list(x.shape)}; accepted: at least one dimension of {_FLOATS}")
    rows, cols = math.prod(x.shape[:-1]), x.shape[-1]
    sizes = (tuple(x.shape[:-1]), cols, dtype) if side == "row" else ((cols,), rows, dtype)
    if not quantized:
        return _Operand(x, None, *sizes)
    held = side if x._part(side) is not None else "row"
    part = x._part(held)
    if part is None or not part._is_built_in() or "scale" not in part._COPIES[held]:
        return _Operand((x if part is None else part)._dequantized(dtype), None, *sizes)
    spec = packed_spec(part._maker_spec(), part.device)
    if held == side:
        return _Operand(packed(part, side, spec), spec, *sizes)
    if not spec.symmetric:
        raise ValueError(f"{name} has no column copy; accepted for this layout: one quantized with columnwise=True")
    return _Operand(transposed(spec, packed(part, "row", spec), rows, cols), spec, *sizes)


def _require(name: str, x: Any, shape: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(x, Tensor) or (x.numel(), x.shape[-1:], x.device) != (math.prod(shape), shape[-1:], device):
        found = f"{tuple(x.shape)} on {x.device}" if isinstance(x, Tensor) else repr(x)
        raise ValueError(f"{name} is {found}; accepted: a tensor of shape {shape} on {device}")


def _result_type(out_dtype: Any, default: torch.dtype) -> torch.dtype:
    dtype = next((kind for kind in FLOAT_TYPES if out_dtype in (kind, TE_DType[kind])), None)
    if dtype is None and out_dtype is not None:
        raise TypeError(f"out_dtype is {out_dtype!r}; accepted: None, {_FLOATS}")
    return dtype or default


def _operands(A: Any, B: Any, layout: str) -> tuple[_Operand, _Operand]:
    if layout not in _SIDES:
        raise ValueError(f"layout is {layout!r}; accepted: {', '.join(map(repr, _SIDES))}")
    left, right = _operand("B", B, _SIDES[layout][0]), _operand("A", A, _SIDES[layout][1])
    if (left.depth, left.copy.device) != (right.depth, right.copy.device):
        raise ValueError(
            f"A is {tuple(A.shape)} on {A.device} and B {tuple(B.shape)} on {B.device}; "
            f"accepted: one device, and equal lengths where layout {layout!r} sums"
        )
    if left.form is right.form is None and left.dtype != right.dtype:
        raise TypeError(f"A has type {right.dtype} and B {left.dtype}; accepted for plain tensors: one type")
    return left, right


@untraced
@torch.no_grad()
def general_gemm(
    A: Any,
    B: Any,
    out_dtype: torch.dtype | None = None,
    quantization_params: Quantizer | None = None,
    gelu: bool = False,
    gelu_in: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    accumulate: bool = False,
    layout: str = "TN",
    out: Tensor | None = None,
    bias: Tensor | None = None,
    use_split_accumulator: bool = False,
    grad: bool = False,
    ub: Any = None,
    ub_type: Any = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
) -> tuple[Any, Tensor | None, Tensor | None, None]:
    """alpha · (B·Aᵀ for "TN", B·A for "NN", Bᵀ·A for "NT") + bias, plus beta · out with `accumulate`.

    Gives the result, the bias's gradient, GELU's input and None. With `grad`, a `bias` asks for B's column sums instead
    of being added, and `gelu` multiplies by the derivative at `gelu_in`. `quantization_params` quantizes the result.
    """
    if ub is not None or extra_output is not None:
        raise NotImplementedError("ub or extra_output is given, and tek overlaps no collective; accepted: None")
    if not accumulate and beta:
        raise ValueError(f"beta is {beta!r}; accepted without accumulate: None or 0")
    left, right = _operands(A, B, layout)
    shape, device = (*left.free, math.prod(right.free)), left.copy.device
    if out is not None or accumulate:
        _require("out", out, shape, device)
    if gelu and grad:
        _require("gelu_in", gelu_in, shape, device)
    added = None if grad or bias is None or not bias.numel() else bias
    if added is not None:
        _require("bias", added, shape[-1:], device)
    dtype = _result_type(out_dtype, right.dtype) if out is None else out.dtype
    direct = alpha == 1 and not (gelu or accumulate) and left.dtype == dtype and (added is None or added.dtype == dtype)
    gemm = gemm_between(left.form, right.form, _SIDES[layout], not use_split_accumulator, device)
    wide, fused = (dtype, added) if direct else (torch.float32, None)
    result, before = gemm.multiply(left.copy, right.copy, shape, left.depth, wide, fused, None), None
    if not direct:
        result = result.mul_(alpha) if added is None else result.mul_(alpha).add_(added)
        if gelu and grad:
            result = torch.ops.aten.gelu_backward(result, gelu_in.float().reshape(shape), approximate="tanh")  # type: ignore[union-attr]
        elif gelu:
            before, result = result.to(dtype), functional.gelu(result, approximate="tanh")
        if accumulate and beta != 0:
            result = result.add_(plain(out, "out").reshape(shape), alpha=1 if beta is None else beta)
    if out is not None:
        result = out.copy_(result.view(out.shape))
    else:
        result = result.to(dtype) if quantization_params is None else quantization_params(result.to(dtype))
    sums = plain(B, "B").reshape(-1, B.shape[-1]).sum(0, dtype=torch.float32) if grad and bias is not None else None
    return result, None if sums is None or bias is None else sums.to(bias.dtype), before, None


def _one_each(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple) or len(given) != count:
        found = f"has {len(given)} entries" if isinstance(given, list | tuple) else f"is a {type(given).__name__}"
        raise ValueError(f"{name} {found}; accepted: a list of {count}")
    return given


def _row_ranges(out: Any, m_splits: Any, count: int) -> Sequence[Tensor]:
    (whole,), sizes = _one_each("out", out, 1), m_splits.tolist() if isinstance(m_splits, Tensor) else m_splits
    if min(_one_each("m_splits", sizes, count)) < 0 or not whole.is_contiguous():
        raise ValueError(f"m_splits is {sizes}; accepted with single_output: sizes from 0, and a contiguous out")
    matrix = whole.view(math.prod(whole.shape[:-1]), whole.shape[-1])
    if sum(sizes) > len(matrix):
        raise ValueError(f"m_splits adds up to {sum(sizes)}; accepted: at most the {len(matrix)} rows of out")
    return matrix[: sum(sizes)].split(list(sizes))


@untraced
@torch.no_grad()
def general_grouped_gemm(
    A: Sequence[Any],
    B: Sequence[Any],
    out: Sequence[Tensor],
    quantization_params: Sequence[Quantizer | None] | None,
    out_dtype: torch.dtype,
    layout: str = "TN",
    m_splits: Sequence[int] | None = None,
    gelu: bool = False,
    grad: bool = False,
    accumulate: bool = False,
    bias: Sequence[Tensor] | None = None,
    use_bias: bool = False,
    use_split_accumulator: bool = False,
    D_dtype: Any = None,
    single_output: bool = False,
) -> tuple[Sequence[Tensor], list[Any], list[Any]]:
    """`general_gemm` of each pair, into each of `out`; with `single_output`, into `m_splits` rows of its one tensor.

    Gives `out`, the biases or with `grad` their gradients, and GELU's inputs. The pairs may differ in shape and format,
    so each is a GEMM of its own: `GroupedLinear` shares its launches.
    """
    if not isinstance(A, list | tuple) or not A:
        raise ValueError(f"A is {A!r:.100}; accepted: a list of one or more tensors")
    if gelu and grad:
        raise ValueError("gelu and grad are both set, and there is no argument for GELU's input; accepted: one of them")
    count, nothing = len(A), [None] * len(A)
    if any(one is not None for one in _one_each("quantization_params", quantization_params or nothing, count)):
        raise NotImplementedError("quantization_params holds a quantizer; accepted: None, or quantized tensors in out")
    outs = _row_ranges(out, m_splits, count) if single_output else _one_each("out", out, count)
    biases = _one_each("bias", bias, count) if use_bias and not grad else nothing
    for name, dtype in (("out_dtype", out_dtype), ("D_dtype", D_dtype)):
        if not isinstance(outs[0], QuantizedTensorStorage) and _result_type(dtype, outs[0].dtype) is not outs[0].dtype:
            raise TypeError(f"{name} is {dtype}; accepted: the type of out, {outs[0].dtype}")
    for a, b, target in zip(A, _one_each("B", B, count), outs, strict=True):  # so that a bad pair writes nothing
        left, right = _operands(a, b, layout)
        _require("out", target, (*left.free, math.prod(right.free)), left.copy.device)
    if use_bias and grad:  # a bias then only gives the type of its gradient
        biases = [outs[0].new_empty(0)] * count if bias is None else _one_each("bias", bias, count)
    options: Any = {"layout": layout, "use_split_accumulator": use_split_accumulator, "grad": grad}
    results = [
        general_gemm(a, b, gelu=gelu, accumulate=accumulate, out=target, bias=own, **options)
        for a, b, target, own in zip(A, B, outs, biases, strict=True)
    ]
    return out, [one[1] for one in results] if grad else list(biases), [one[2] for one in results]
