"""The groups' sizes, and the other per-row arguments, as kernels take them."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.device import arch_of, dense, raw_stream
from tek.pytorch.optimizers.tables import table_on
from tek.pytorch.tensor.base import FLOAT_TYPES, plain

_INDEX_TYPES = torch.int64, torch.int32
_NARROW_TYPES = torch.int16, torch.int8, torch.uint8


def _checked(name: str, given: Any, groups: int, rows: int, exact: bool) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, given))
    except TypeError:
        raise TypeError(f"{name} is {given!r:.200}; accepted: a list or a tensor of {groups} integers") from None
    if len(sizes) != groups:
        raise ValueError(f"{name} has {len(sizes)} sizes; accepted: {groups}, one for each expert")
    if min(sizes) < 0:
        raise ValueError(f"{name} holds {min(sizes)}; accepted: sizes of at least 0")
    if (total := sum(sizes)) > rows or (exact and total < rows):
        raise ValueError(f"{name} adds up to {total}; accepted: {'' if exact else 'at most '}the input's {rows} rows")
    return sizes


def _sent(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """The copy waits for nothing, and sizes that recur are sent once."""
    if not arch_of(device):
        return torch.tensor(sizes, dtype=torch.int64, device=device)
    if torch.is_inference_mode_enabled():  # a later call may save the same table for its backward pass
        with torch.inference_mode(False):
            return _sent(sizes, device)
    return table_on(device, raw_stream(device.index), b"", sizes)


def as_splits(name: str, given: Any, groups: int, rows: int, device: torch.device) -> Tensor:
    """Sizes on the host are checked. Those on a GPU are not read, and the kernels cut them off at the last row."""
    if not isinstance(given, Tensor):
        return _sent(_checked(name, given, groups, rows, True), device)
    given = plain(given, name)
    if given.dtype in _NARROW_TYPES:
        given = given.long()
    if given.dtype not in _INDEX_TYPES:
        raise TypeError(f"{name} has type {given.dtype}; accepted: an integer type")
    if given.shape != (groups,):
        raise ValueError(f"{name} has shape {tuple(given.shape)}; accepted: ({groups},), one size for each expert")
    if given.is_cpu:
        return _sent(_checked(name, given.tolist(), groups, rows, False), device)
    if given.device != device:
        raise ValueError(f"{name} is on {given.device}; accepted: the CPU, or {device}, where the input is")
    return dense(given)


def on_host(splits: Tensor, rows: int) -> list[int]:
    """The sizes as the kernels see them, then the number of rows left over. It waits for the device."""
    sizes = []
    for size in splits.tolist():
        sizes.append(min(max(size, 0), rows))
        rows -= sizes[-1]
    return [*sizes, rows]


def row_factors(name: str, given: Any, lead: Sequence[int], device: torch.device) -> Tensor:
    """One number for each row of the input, perhaps as a column; or one for all, as in Megatron's shared expert."""
    given = plain(given, name)
    if given.dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} has type {given.dtype}; accepted: {', '.join(map(str, FLOAT_TYPES))}")
    if given.shape == (1,) and lead:
        given = given.expand(*lead)
    if given.shape not in (tuple(lead), (*lead, 1)) or given.device != device:
        found = f"{tuple(given.shape)} on {given.device}"
        raise ValueError(f"{name} is {found}; accepted: {tuple(lead)} on {device}, one for each row of the input")
    return given


def destination(name: str, given: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A caller's buffer for a result, which may be a matrix, viewed in the result's shape."""
    if not isinstance(given, Tensor) or plain(given, name) is not given:
        raise TypeError(f"{name} is a {type(given).__name__}; accepted: None or a torch.Tensor")
    matrix = torch.Size(shape[:-1]).numel(), shape[-1]
    if given.shape not in (shape, matrix) or (given.dtype, given.device) != (dtype, device):
        found = f"{given.dtype}{list(given.shape)} on {given.device}"
        raise ValueError(f"{name} is {found}; accepted: {dtype}{list(shape)} on {device}")
    if given.requires_grad or not given.is_contiguous():
        found = "requires a gradient" if given.requires_grad else f"has strides {given.stride()}"
        raise ValueError(f"{name} {found}; accepted: a contiguous tensor that requires no gradient")
    return given.view(shape)
