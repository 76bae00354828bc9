"""`LayerNorm` and `RMSNorm`."""

import math
import numbers
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from tek.pytorch.device import resolve_device
from tek.pytorch.mode import untraced
from tek.pytorch.module import checks
from tek.pytorch.module.base import TransformerEngineBaseModule
from tek.pytorch.norm_function import normalize
from tek.pytorch.runner import cached
from tek.pytorch.tensor.base import FLOAT_TYPES, plain
from tek_kernels.norm import MAX_WIDTH, Norm

NORMALIZATIONS = ("LayerNorm", "RMSNorm")
#: Modules read their attributes on each call, since users may change them.
norm_of = cached(Norm)


def checked_parameters(gamma: Tensor, beta: Any, shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Any]:
    checks.companion("the norm's weight", gamma := plain(gamma, "the norm's weight"), shape, device)
    if beta is None:
        return gamma, None
    checks.companion("the norm's bias", beta := plain(beta, "the norm's bias"), shape, device)
    return gamma, beta if beta.dtype == gamma.dtype else beta.to(gamma.dtype)


@torch.no_grad()
def reset_norm(gamma: Tensor, beta: Tensor | None, zero_centered: bool) -> None:
    gamma.fill_(0 if zero_centered else 1)
    if beta is not None:
        beta.zero_()


def _shape(normalized_shape: Any, hidden_size: Any) -> tuple[int, ...]:
    if (normalized_shape is None) == (hidden_size is None):
        raise ValueError(
            f"normalized_shape is {normalized_shape!r} and hidden_size {hidden_size!r}; accepted: one of them"
        )
    if normalized_shape is None:
        warnings.warn("hidden_size is deprecated: use normalized_shape", DeprecationWarning, stacklevel=3)
    given = hidden_size if normalized_shape is None else normalized_shape
    shape = tuple(given) if isinstance(given, Iterable) else (given,)
    if not (
        shape and all(isinstance(n, numbers.Integral) and int(n) > 0 for n in shape) and math.prod(shape) <= MAX_WIDTH
    ):
        raise ValueError(
            f"normalized_shape is {given!r}; accepted: positive integers whose product is at most {MAX_WIDTH}"
        )
    return tuple(map(int, shape))


class _Normalization(TransformerEngineBaseModule):
    """The keywords `device` and `dtype` place the parameters. `sm_margin` is a performance hint, and is ignored."""

    _rms: bool

    def __init__(
        self,
        normalized_shape: int | Iterable[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if unknown := sorted(kwargs.keys() - {"device", "dtype", "sm_margin"}):
            raise TypeError(f"{unknown[0]} is not an argument; accepted as further keywords: device, dtype, sm_margin")
        if params_dtype is not None and kwargs.get("dtype") not in (None, params_dtype):
            raise ValueError(f"params_dtype is {params_dtype} and dtype is {kwargs['dtype']}; accepted: one of them")
        self.normalized_shape, self.sequence_parallel = _shape(normalized_shape, hidden_size), sequence_parallel
        self.eps, self.zero_centered_gamma = Norm(self._rms, eps).eps, bool(zero_centered_gamma)
        dtype, device = checks.parameter_type(params_dtype or kwargs.get("dtype")), resolve_device(kwargs.get("device"))
        for name in ("weight",) if self._rms else ("weight", "bias"):
            setattr(self, name, parameter := Parameter(torch.empty(self.normalized_shape, dtype=dtype, device=device)))
            if sequence_parallel is not None:
                parameter.sequence_parallel = sequence_parallel  # type: ignore[attr-defined]
        self.reset_parameters()

    def _operands(self) -> tuple[Any, Any]:
        return self.weight, None if self._rms else self.bias

    def reset_parameters(self, defer_init: bool | None = None) -> None:
        if not defer_init:
            reset_norm(*self._operands(), self.zero_centered_gamma)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, zero_centered_gamma={self.zero_centered_gamma}"

    @untraced
    def forward(self, input: Tensor) -> Tensor:
        """The result has the weight's type, or that of `torch.autocast`."""
        x, shape = plain(input, "input"), self.normalized_shape
        if x.shape[-len(shape) :] != shape:
            raise ValueError(f"input has shape {tuple(x.shape)}; accepted: (..., {', '.join(map(str, shape))})")
        if x.dtype not in FLOAT_TYPES:
            raise TypeError(f"input has type {x.dtype}; accepted: {', '.join(map(str, FLOAT_TYPES))}")
        gamma, beta = checked_parameters(*self._operands(), shape, x.device)
        dtype, norm = checks.autocast_type(x) or gamma.dtype, norm_of(self._rms, self.eps, self.zero_centered_gamma)
        return normalize(norm, x if x.dtype == dtype else x.to(dtype), gamma, beta)


class LayerNorm(_Normalization):
    """y = (x - mean) / √(variance + eps) · weight + bias, over the trailing dimensions."""

    _rms = False

    def reset_layer_norm_parameters(self) -> None:
        self.reset_parameters()


class RMSNorm(_Normalization):
    """y = x / √(mean(x²) + eps) · weight, over the trailing dimensions."""

    _rms = True

    def reset_rms_norm_parameters(self) -> None:
        self.reset_parameters()
