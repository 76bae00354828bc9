"""Inputs whose number of rows changes from call to call, as it does under expert parallelism.

Planning a layer's launches for a new number takes several times as long as running them. So a layer that keeps meeting
new numbers lengthens its input to one of a few. Rows past the last group reach no result.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.linear_function import fast_apply, first_order
from tek.pytorch.tensor.base import plain
from tek.pytorch.tensor.grouped_tensor import GroupedTensor
from tek_kernels.plan import round_up

_EXACT, _LEAST_STEP = 8, 128


def planned_rows(x: Tensor, exact: set[int]) -> int:
    """The rows to lengthen x to, or 0. `exact` collects the first numbers, which always stay as they are.

    A number's answer never changes, so a recomputed pass saves tensors of the same shapes.
    """
    if (rows := x.numel() // x.shape[-1]) in exact or isinstance(x, GroupedTensor):
        return 0
    if len(exact) < _EXACT:
        exact.add(rows)
        return 0
    planned = round_up(rows, max(_LEAST_STEP, 2 ** rows.bit_length() // 16))  # at most an eighth more
    return 0 if planned == rows else planned


def _resized(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    flat, size = x.reshape(-1), math.prod(shape)
    flat = flat[:size] if size <= len(flat) else torch.cat([flat, flat.new_zeros(size - len(flat))])
    return flat.view(shape).detach()  # a custom function's result must not be a view


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        ctx.shape = x.shape
        return _resized(x, shape)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _resized(plain(grad, "the gradient"), ctx.shape), None


#: Given a tensor and a shape: its first elements, on the same memory, or a copy with zeros after them.
resized = fast_apply(_Resize)
