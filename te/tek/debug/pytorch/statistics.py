"""The statistics of a tensor's values, and of what quantizing does to them."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tek.debug.pytorch.ledger import Summary, summary
from tek.pytorch import tensor as tensors
from tek.pytorch.constants import DType
from tek.pytorch.tensor.storage import QuantizedTensorStorage

#: The names that configurations give the recipes.
RECIPES: dict[str, Any] = {
    "fp8_delayed_scaling": tensors.Float8Quantizer,
    "fp8_current_scaling": tensors.Float8CurrentScalingQuantizer,
    "fp8_block_scaling": tensors.Float8BlockQuantizer,
    "mxfp8": tensors.MXFP8Quantizer,
    "nvfp4": tensors.NVFP4Quantizer,
}
_STORAGES = tuple(kind._STORAGE for kind in RECIPES.values())
#: The byte that holds 1, and the one that holds the largest value. FP4 has two codes in a byte.
_BYTES = {"e4m3": (0x38, 0x7E), "e5m2": (0x3C, 0x7B), "e2m1": (0x22, 0x77)}
#: A tensor's amax times its own scale can exceed the largest value by a few FP32 roundings, which clips nothing.
_SLACK = 1 + 2.0**-20


class SkippedWarning(UserWarning):
    """A feature's configuration names a tensor that the feature has nothing to do for."""


def skip(feature: object, layer: str, what: str, reason: str) -> None:
    warnings.warn(f"{type(feature).__name__} skips {layer}'s {what}: {reason}", SkippedWarning, stacklevel=1)


def listed(config: Mapping[str, Any]) -> list[Any]:
    stats = config.get("stats")
    if not isinstance(stats, list | str):
        raise ValueError(f"stats is {stats!r}; accepted: a list of statistics")
    return [stats] if isinstance(stats, str) else stats


def recipe_of(quantizer: Any) -> str:
    """Empty for a quantizer of the user's own."""
    return next((name for name, kind in RECIPES.items() if isinstance(quantizer, kind)), "")


def fp8_type(quantizer: Any) -> DType:
    return DType.kFloat8E5M2 if getattr(quantizer, "dtype", None) is DType.kFloat8E5M2 else DType.kFloat8E4M3


def new_quantizer(recipe: str, dtype: DType, device: torch.device, side: str) -> Any:
    usage = {"rowwise": side == "row", "columnwise": side == "col"}
    arguments = {"fp8_current_scaling": (dtype, device), "nvfp4": ()}.get(recipe, (dtype,))
    return RECIPES[recipe](*arguments, **usage)


def trial(x: Tensor, own: Any, recipe: str, side: str) -> Any:
    """A copy that the layer did not make, at no cost to its state or random numbers; None for a user's quantizer."""
    if recipe != recipe_of(own):
        return new_quantizer(recipe, fp8_type(own), x.device, side)(x.detach())
    if not recipe:
        return None
    quantizer = own.copy()
    quantizer.set_usage(rowwise=side == "row", columnwise=side == "col")
    vars(quantizer).update({name: getattr(own, name).clone() for name in ("scale", "amax") if hasattr(own, name)})
    quantizer.with_amax_reduction = False
    with torch.random.fork_rng([x.device] if x.is_cuda else [], enabled=recipe == "nvfp4"):
        return quantizer(x.detach())


def _mean(x: Tensor, times: int = 1) -> Summary:
    return summary("mean", x.numel(), x.sum(dtype=torch.float64) * times)


def _squares(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float64).square()


def _std(x: Tensor) -> Summary:
    return summary("std", x.numel(), x.sum(dtype=torch.float64), _squares(x))


def _exponents(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """log2 of the largest magnitude, and minus that of the smallest that is not zero. Both are -inf for zeros."""
    size = x.abs()
    return size.amax(dims).log2(), -size.masked_fill(size == 0, torch.inf).amin(dims).log2()


def blockwise_range(x: Tensor, size: int, square: bool, both_ways: bool) -> Summary:
    matrix, widest = x.reshape(-1, x.shape[-1]), []
    for oriented in (matrix, matrix.T) if both_ways and not square else (matrix,):
        rows, cols = min(size if square else 1, oriented.shape[0]), min(size, oriented.shape[1])
        padded = torch.nn.functional.pad(oriented, (0, -oriented.shape[1] % cols, 0, -oriented.shape[0] % rows))
        blocks = padded.unflatten(1, (-1, cols)).unflatten(0, (-1, rows))
        widest.append(torch.add(*_exponents(blocks, (1, 3))).max().clamp(min=0))
    return summary("max", torch.stack(widest).max())


#: Of an FP32 tensor that is not empty.
OF_VALUES: dict[str, Callable[[Tensor], Summary]] = {
    "min": lambda x: summary("min", x.min()),
    "max": lambda x: summary("max", x.max()),
    "mean": _mean,
    "std": _std,
    "l1_norm": lambda x: summary("sum", x.abs().sum(dtype=torch.float64)),
    "l2_norm": lambda x: summary("root", _squares(x)),
    "cur_amax": lambda x: summary("max", x.abs().max()),
    "dynamic_range": lambda x: summary("span", *_exponents(x.flatten(), (0,))),
}


def _twin(quantized: Any) -> Any:
    return quantized.make_like(quantized) if isinstance(quantized, tensors.QuantizedTensor) else copy.copy(quantized)


class Rounding:
    """A tensor and one of its copies, which is in a built-in format, in a user's, or given as its values."""

    def __init__(self, original: Tensor | None, quantized: Any, side: str) -> None:
        self._given, self._side, self._built_in = original, side, isinstance(quantized, _STORAGES)
        if self._built_in and quantized._has(side):
            quantized = _twin(quantized)
            quantized.update_usage(rowwise_usage=side == "row", columnwise_usage=side == "col")
        self._quantized = quantized

    def why_not(self, stat: str) -> str:
        quantized = self._quantized
        if quantized is None or quantized is self._given:
            return "that copy is not quantized"
        if 0 in quantized.shape:
            return "it is empty"
        if not self._built_in and stat not in ("mse", "underflows%"):
            return "its format is not a built-in one, so its scales are unknown"
        if self._built_in and stat.endswith("%") and self._side == "col" and quantized._spec().hadamard:
            return "that copy holds the tensor's Hadamard transform"
        return ""

    @functools.cached_property
    def original(self) -> Tensor:
        assert self._given is not None
        return self._given.detach().float()

    @functools.cached_property
    def values(self) -> Tensor:
        x = self._quantized
        values = x.dequantize(dtype=torch.float32) if isinstance(x, QuantizedTensorStorage) else x.float()
        return values.detach().reshape(self.original.shape)

    def _decoded(self, largest: bool) -> Tensor:
        """What the code of 1, or the largest, stands for at each element, whatever the layout of the scales."""
        twin = _twin(self._quantized)
        name = twin._COPIES[twin._sides()[0]]["data"]
        setattr(twin, name, torch.full_like(getattr(twin, name), _BYTES[twin._spec().fmt][largest]))
        twin.update_quantizer(None)  # so that no transform is undone
        return twin.dequantize(dtype=torch.float32)

    @functools.cached_property
    def scales(self) -> Tensor:
        """One inverse scale for each block. NVFP4's include the tensor's."""
        spec = self._quantized._spec()
        if not spec.block:
            return self._quantized._scale_inv.float()
        steps = (spec.block_rows, spec.block)[:: 1 if self._side == "row" else -1]
        ones = self._decoded(False)
        return ones.reshape(-1, ones.shape[-1])[:: steps[0], :: steps[1]]

    def clipped(self) -> Tensor:
        return self.original.abs() > self._decoded(True).view(self.original.shape) * _SLACK


OF_ROUNDING: dict[str, Callable[[Rounding], Summary]] = {
    "underflows%": lambda r: _mean((r.values == 0) & (r.original != 0), 100),
    "overflows%": lambda r: _mean(r.clipped(), 100),
    "mse": lambda r: summary("mean", r.values.numel(), _squares(r.values - r.original)),
    "scale_inv_min": lambda r: summary("min", r.scales.min()),
    "scale_inv_max": lambda r: summary("max", r.scales.max()),
    "scale_inv_std": lambda r: _std(r.scales),
}
