"""The casters that run the quantizers of a `CustomRecipe`."""

from typing import Any

import torch
from torch import Tensor

from tek.pytorch.casting import Caster
from tek.pytorch.mixed import Rounded, Split, Unfused
from tek.pytorch.tensor import (
    Float8BlockQuantizer,
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    HybridQuantizer,
    IdentityQuantizer,
    MXFP8Quantizer,
    NVFP4Quantizer,
    QuantizedTensorStorage,
    Quantizer,
)
from tek.pytorch.tensor.packed import packed, packed_spec
from tek.pytorch.unquantized import IDENTITY

_STATELESS = (Float8BlockQuantizer, Float8CurrentScalingQuantizer, MXFP8Quantizer, NVFP4Quantizer)


class UserCaster(Unfused):
    """Calls a quantizer. One that extends a built-in format gives its bytes to the GEMM, and any other its values."""

    def __init__(self, quantizer: Quantizer, device: torch.device) -> None:
        self.quantizer = quantizer
        if quantizer._has_spec():
            spec = packed_spec(quantizer._spec(), device)
            self.forms = spec, spec

    def copies(self, x: Tensor, rows: int, cols: int, row: bool, col: bool) -> list[Tensor]:
        matrix = x.detach().reshape(rows, cols)
        with self.quantizer._only(row, col):
            result = self.quantizer.quantize(matrix)
        return [self._copy(result, side, matrix) for side in ["row"] * row + ["col"] * col]

    def _copy(self, result: Any, side: str, matrix: Tensor) -> Tensor:
        name, spec = type(self.quantizer).__name__, self.forms[0]
        if spec is None:
            values = _values(name, result, side, matrix.dtype)
            if (values.shape, values.device) != (matrix.shape, matrix.device):
                found, wanted = (f"shape {tuple(x.shape)} on {x.device}" for x in (values, matrix))
                raise ValueError(f"{name} gave values of {found}; accepted: those of its input, {wanted}")
            return values
        kind = self.quantizer._STORAGE
        if not (isinstance(result, kind) and result.shape == matrix.shape and result._has(side)):
            raise TypeError(f"{name} gave {result!r}; accepted: a {kind.__name__} of its input, with a {side} copy")
        self.quantizer._check_format("its result", result)
        return packed(result, side, spec)


class Calibrating(Unfused):
    """Shows a quantizer each tensor, and leaves that unquantized."""

    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer

    def copies(self, x: Tensor, rows: int, cols: int, row: bool, col: bool) -> list[Tensor]:
        self.quantizer.calibrate(x.detach())
        return [x] * (row + col)


def _values(name: str, result: Any, side: str, dtype: torch.dtype) -> Tensor:
    if isinstance(result, QuantizedTensorStorage):
        return result._dequantized(dtype, side if result._is_built_in() and result._has(side) else None)
    if isinstance(result, Tensor) and result.is_floating_point():
        return result.detach().to(dtype)
    if not isinstance(result, Tensor) and callable(getattr(result, "dequantize", None)):
        return result.dequantize().detach().to(dtype)
    raise TypeError(f"{name} gave a {type(result).__name__}; accepted: a floating-point tensor, or what has dequantize")


def _is_plain(quantizer: Quantizer) -> bool:
    """Whether the quantizer does no more than its class says, so that a kernel can stand in for it."""
    patched = vars(quantizer).keys() & {"quantize", "quantize_impl"}
    return not (patched or quantizer.with_amax_reduction or getattr(quantizer, "use_existing_amax", False))


def _given_scale(quantizer: Float8Quantizer, device: torch.device) -> Any:
    state = quantizer.scale.view(1), quantizer.amax.view(1)
    for name, x in zip(("scale", "amax"), state, strict=True):
        if x.device != device:
            raise ValueError(f"a Float8Quantizer's {name} is on {x.device}; accepted: {device}, where its layer runs")
    return Caster(quantizer._spec(), device, state)


def caster_of(quantizer: Any, device: torch.device) -> Any:
    """Built-in quantizers become the casters of the built-in recipes, and so reach the same fused kernels."""
    kind = type(quantizer)
    if not _is_plain(quantizer):
        return UserCaster(quantizer, device)
    if kind is HybridQuantizer:
        row, col = (caster_of(part, device) for part in quantizer._quantizers())
        chained = quantizer.columnwise_source == "rowwise_dequantized"
        alike = type(row) is type(col) is Caster and row.spec == col.spec and not row.state
        return row if row is col is IDENTITY or (alike and not chained) else Split(row, col, chained)
    if kind is IdentityQuantizer:
        return IDENTITY if quantizer.dtype in (None, torch.float32) else Rounded(quantizer.dtype)
    if kind is Float8Quantizer:
        return _given_scale(quantizer, device)
    if kind in _STATELESS:
        with quantizer._only(True, True):
            return Caster(packed_spec(quantizer._options().spec, device), device)
    return UserCaster(quantizer, device)
