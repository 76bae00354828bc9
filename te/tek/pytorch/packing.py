"""Several arrays in one allocation, since an allocation costs about as much host time as a launch."""

import functools
from collections.abc import Mapping

import torch

from tek_kernels.grouped_quantize.layout import ragged_arrays, stacked_arrays
from tek_kernels.layout import copy_arrays
from tek_kernels.plan import Array, round_up
from tek_kernels.spec import QuantSpec

_ALIGNMENT = 256  # what cuBLASLt's heuristic assumes


class Pack:
    """The layout of named arrays in a flat uint8 tensor. The first starts at offset 0."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = dict(arrays)
        self.offsets: dict[str, int] = {}
        self.nbytes = 0
        for name, array in arrays.items():
            self.offsets[name] = self.nbytes
            self.nbytes += round_up(array.nbytes, _ALIGNMENT)

    def views(self, memory: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            name: memory.narrow(0, self.offsets[name], array.nbytes).view(getattr(torch, array.dtype)).view(array.shape)
            for name, array in self.arrays.items()
        }


@functools.lru_cache(maxsize=512)
def copy_pack(spec: QuantSpec, rows: int, cols: int) -> Pack:
    """The row copy of a [rows, cols] matrix, which is also the column copy of its transpose."""
    return Pack(copy_arrays(spec, rows, cols, "row"))


@functools.lru_cache(maxsize=512)
def ragged_pack(spec: QuantSpec, groups: int, rows: int, cols: int, side: str) -> Pack:
    """A copy of a [rows, cols] matrix whose rows are in groups."""
    return Pack(ragged_arrays(spec, groups, rows, cols, side))


@functools.lru_cache(maxsize=512)
def stacked_pack(spec: QuantSpec, groups: int, rows: int, cols: int, side: str) -> Pack:
    """A copy of [groups, rows, cols]."""
    return Pack(stacked_arrays(spec, groups, rows, cols, side))
