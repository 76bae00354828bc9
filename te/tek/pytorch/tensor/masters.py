"""Casting one rank's flat slice of a master weight to the bytes that the whole weight would get there.

Ranks pool the largest magnitude of each block. Each then fills the elements that it lacks with their blocks' maxima,
so that the ordinary cast finds every scale of the whole weight.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.pytorch.arrays import arrays_on
from tek.pytorch.parallel import comm
from tek.pytorch.parallel.agreement import agree
from tek_kernels.plan import cdiv


class Slice(NamedTuple):
    weight: Any
    master: Tensor | None
    start: int
    target: Tensor | None  # takes the slice's bytes, in place of the weight

    @property
    def count(self) -> int:  # type: ignore[override]
        return 0 if self.master is None else self.master.numel()

    @property
    def per_byte(self) -> int:
        return 2 if self.weight._spec().fmt == "e2m1" else 1

    def placed(self, values: Tensor) -> Tensor:
        """A matrix of the weight's size, with this slice written into it."""
        if self.master is not None:
            values.view(-1)[self.start : self.start + self.count] = self.master.reshape(-1)
        return values

    def blocks(self) -> tuple[int, int]:
        """The height and width of a block. With one scale, the whole weight is one."""
        spec, cols = self.weight._maker_spec(), self.weight.shape[-1]
        return (spec.block_rows, spec.block) if spec.block else (self.weight.numel() // cols, cols)


def _check(part: Slice) -> None:
    weight = part.weight
    if weight._part("row") is not weight or "scale" not in weight._COPIES["row"]:
        raise TypeError(f"a model weight is a {type(weight).__name__}; accepted in parts: one format, with a row copy")
    if (spec := weight._maker_spec()).four_over_six or spec.stochastic:
        raise ValueError(f"a model weight is in {spec.label}; accepted in parts: scales that follow from amax alone")
    if any(size % part.per_byte for size in (part.start, part.count, weight.shape[-1])):
        raise ValueError(f"a master weight has {part.count} elements from offset {part.start}; accepted in FP4: pairs")
    if part.target is not None and part.master is not None and _raw(part.target).numel() * part.per_byte != part.count:
        raise ValueError(f"a shard has {_raw(part.target).numel()} bytes; accepted: {part.count // part.per_byte}")


def _raw(x: Any) -> Tensor:
    return (x._arrays("row")["data"] if hasattr(x, "_arrays") else x.detach()).view(-1).view(torch.uint8)


def _maxima(part: Slice) -> Tensor:
    weight, (height, width) = part.weight, part.blocks()
    xp, rows, cols = arrays_on(weight.device), weight.numel() // weight.shape[-1], weight.shape[-1]
    down, across = cdiv(rows, height), cdiv(cols, width)
    if not part.count:
        return torch.zeros(down, across, device=weight.device)
    values = xp.pad(
        part.placed(torch.zeros(rows, cols, dtype=weight.dtype, device=weight.device)), down * height, across * width
    )
    return values.view(down, height, across, width).abs().amax((1, 3)).float()


def _write(part: Slice, maxima: Tensor) -> None:
    weight, (height, width) = part.weight, part.blocks()
    filled = maxima.to(weight.dtype).repeat_interleave(height, 0).repeat_interleave(width, 1)
    values = part.placed(filled[: weight.numel() // weight.shape[-1], : weight.shape[-1]].contiguous())
    quantizer = weight._quantizer.copy()
    quantizer.internal = True
    quantizer.set_usage(rowwise=True, columnwise=False)
    made = quantizer.quantize_impl(values.view(weight.shape))._arrays("row")
    if weight._has("col"):
        weight.update_usage(columnwise_usage=False)  # it would be stale, and is made anew from the gathered rows
    span = slice(part.start // part.per_byte, (part.start + part.count) // part.per_byte)
    if part.count:
        (_raw(weight)[span] if part.target is None else _raw(part.target)).copy_(made["data"].view(-1)[span])
    for name, array in weight._arrays("row").items():
        if name != "data":
            array.copy_(made[name].view(array.shape))


def write_slices(parts: Sequence[Slice], group: comm.Group) -> None:
    """Write each slice's bytes, and all of each weight's scales, with one collective."""
    for part in parts:
        _check(part)
    maxima = [_maxima(part) for part in parts]
    if parts and comm.size(group) > 1:
        agree(group, "quantize_master_weights", blocks=[tuple(x.shape) for x in maxima])
        pooled = comm.all_amax(torch.cat([x.view(-1) for x in maxima]), group).wait()
        maxima = [x.view(own.shape) for x, own in zip(pooled.split([x.numel() for x in maxima]), maxima, strict=True)]
    for part, largest in zip(parts, maxima, strict=True):
        _write(part, largest)
