"""Checks of the arguments that modules have in common. They run before any state changes."""

import numbers
from typing import Any, TypeVar

import torch
from torch import Tensor

from tek.common.checks import choice as choice
from tek.common.checks import probability as probability
from tek.pytorch.tensor.base import FLOAT_TYPES
from tek_kernels.plan import MAX_DIM

_T = TypeVar("_T")
_FLOATS = ", ".join(map(str, FLOAT_TYPES))


def size(name: str, value: Any, limit: int = MAX_DIM) -> int:
    if not isinstance(value, numbers.Integral) or not 1 <= int(value) <= limit:
        raise ValueError(f"{name} is {value!r}; accepted: an integer from 1 to {limit}")
    return int(value)


def optional_callable(name: str, function: _T) -> _T:
    if function is not None and not callable(function):
        raise TypeError(f"{name} is {function!r}; accepted: None or a callable")
    return function


def parameter_type(params_dtype: torch.dtype | None) -> torch.dtype:
    dtype = torch.get_default_dtype() if params_dtype is None else params_dtype
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"params_dtype is {dtype!r}; accepted: {_FLOATS}")
    return dtype


def microbatch_flag(is_first_microbatch: Any) -> None:
    if is_first_microbatch not in (None, True, False):
        raise TypeError(f"is_first_microbatch is {is_first_microbatch!r}; accepted: None, True, False")


def autocast_type(inp: Tensor) -> torch.dtype | None:
    """The type that `torch.autocast` computes in, if it is on."""
    kind = "cuda" if inp.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def companion(name: str, x: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    """A parameter that kernels read beside the weight."""
    if x.device != device or x.shape != shape:
        raise ValueError(f"{name} is {tuple(x.shape)} on {x.device}; accepted: {tuple(shape)} on {device}")
    if x.dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} has type {x.dtype}; accepted: {_FLOATS}")


def activation_type(inp: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The type of a linear layer's output. Checks all that the kernels rely on."""
    if not inp.dim() or inp.shape[-1] != weight.shape[-1] or weight.dim() != 2:
        raise ValueError(f"inp has shape {tuple(inp.shape)}; accepted: (..., {weight.shape[-1]})")
    if inp.device != weight.device:
        raise ValueError(f"inp is on {inp.device}; accepted: {weight.device}, where the weight is")
    dtype = inp.dtype
    if dtype not in FLOAT_TYPES or weight.dtype not in FLOAT_TYPES:
        raise TypeError(f"inp has type {dtype} and the weight {weight.dtype}; accepted: {_FLOATS}")
    if bias is not None:
        companion("bias", bias, weight.shape[:1], weight.device)
    if mixed := autocast_type(inp):
        return mixed
    if dtype != weight.dtype:
        raise TypeError(f"inp has type {dtype}; accepted outside torch.autocast: the weight's type, {weight.dtype}")
    return dtype
