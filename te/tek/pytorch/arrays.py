"""The references' array namespace on torch."""

import functools
from typing import Any

import torch
from torch import Tensor

from tek_kernels.arrays import Arrays


class TorchArrays(Arrays):
    lib = torch

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def dtype(self, name: str) -> torch.dtype:
        return getattr(torch, name)

    def constant(self, values: Any, dtype: str = "float32") -> Tensor:
        """On the device even when scalar: torch divides by a host scalar with its reciprocal."""
        if isinstance(values, list):
            return torch.tensor(values, dtype=self.dtype(dtype), device="cpu").to(self.device, non_blocking=True)
        return torch.full((), values, dtype=self.dtype(dtype), device=self.device)

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)

    def astype(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(self.dtype(dtype))

    def erf(self, x: Tensor) -> Tensor:
        return x.erf()

    def permute(self, x: Tensor, *axes: int) -> Tensor:
        return x.permute(axes)

    def pad(self, x: Tensor, rows: int, cols: int) -> Tensor:
        if x.shape == (rows, cols):
            return x
        grown = x.new_zeros(rows, cols)
        grown[: x.shape[0], : x.shape[1]] = x
        return grown

    def put(self, x: Tensor, index: Tensor, values: Tensor) -> Tensor:
        return x.index_put((index,), values)

    def add_rows(self, x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return x.index_add(0, index, rows)

    def argsort(self, x: Tensor) -> Tensor:
        return torch.argsort(x, stable=True)


arrays_on = functools.cache(TorchArrays)
