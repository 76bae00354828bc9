"""Pad each expert's rows to the recipe's alignment. tek's own layers need no padding, but give the same results."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch import recompute
from tek.pytorch.mode import local, run_while_tracing
from tek.pytorch.quantization import FP8GlobalStateManager
from tek.pytorch.tensor.base import plain
from tek_kernels.plan import round_up


@run_while_tracing
def _recipe_alignment(key: str) -> int:
    """A compiled graph is guarded by the `key` of the recipe in force."""
    recipe: Any = FP8GlobalStateManager.get_fp8_recipe()
    return 32 if recipe.mxfp8() else 128 if recipe.nvfp4() else getattr(recipe, "quantization_alignment", 16)


def _resized(x: Tensor, sizes: list[int], wanted: list[int]) -> Tensor:
    """Each group cut, or filled up with zeros, in one concatenation."""
    zeros = x.new_zeros(max(0, *map(operator.sub, wanted, sizes)), *x.shape[1:])
    parts = []
    for part, size, new in zip(x.split(sizes), sizes, wanted, strict=True):
        parts += [part, zeros[: new - size]] if new > size else [part[:new]]
    return torch.cat(parts)


class Resize(torch.autograd.Function):
    """Padding and unpadding are each other's gradient. Autograd's own would launch a kernel for each group."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: list[int], wanted: list[int]) -> Tensor:
        ctx.sizes = wanted, sizes
        return _resized(x, sizes, wanted)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _resized(grad, *ctx.sizes), None, None


class Aligning(torch.nn.Module):
    """With no `align_size`, that of the recipe in force at each call."""

    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        if not isinstance(num_gemms, int) or num_gemms < 1:
            raise ValueError(f"num_gemms is {num_gemms!r}; accepted: a positive int")
        if align_size is not None and (not isinstance(align_size, int) or align_size < 1):
            raise ValueError(f"align_size is {align_size!r}; accepted: a positive int, or None")
        self.num_gemms, self.align_size = num_gemms, align_size

    def _sizes(self, m_splits: Sequence[int] | Tensor) -> tuple[list[int], list[int]]:
        """As given and as padded. The result's shape follows from them, so a tensor of them is read back."""
        sizes = m_splits.tolist() if isinstance(m_splits, Tensor) else list(m_splits)
        if len(sizes) != self.num_gemms or not all(hasattr(size, "__index__") and size >= 0 for size in sizes):
            raise ValueError(f"m_splits is {sizes}; accepted: {self.num_gemms} integers of at least 0")
        if not (self.align_size or torch.compiler.is_compiling()):
            recompute.look_around()  # a checkpoint's second pass must see the same recipe
        step = self.align_size or _recipe_alignment(local.autocast.key)
        return [int(size) for size in sizes], [round_up(int(size), step) for size in sizes]

    def _resize(self, inp: Tensor, sizes: list[int], wanted: list[int]) -> Tensor:
        """Rows are counted over all leading dimensions."""
        x = plain(inp, "inp")
        x = x.flatten(0, -2) if x.dim() > 2 else x
        if not x.dim() or len(x) != sum(sizes):
            raise ValueError(f"inp has shape {tuple(inp.shape)}; accepted: the {sum(sizes)} rows of groups of {sizes}")
        return inp if sizes == wanted else Resize.apply(x, sizes, wanted)


class Fp8Padding(Aligning):
    """Appends rows of zeros to each of `num_gemms` consecutive groups."""

    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor) -> tuple[Tensor, list[int]]:
        """The padded input, and its groups' sizes."""
        sizes, padded = self._sizes(m_splits)
        return self._resize(inp, sizes, padded), padded
