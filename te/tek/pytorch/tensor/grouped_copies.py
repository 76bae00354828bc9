"""Between grouped tensors, or lists of quantized ones, and the packed copies that the grouped GEMM reads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.arrays import arrays_on
from tek.pytorch.casting import draw_seed
from tek.pytorch.device import dense, dtype_name
from tek.pytorch.packing import Pack, copy_pack, ragged_pack, stacked_pack
from tek.pytorch.runner import Program, cached, run
from tek.pytorch.tensor.packed import alike, packed, packed_spec, shared, stacked
from tek.pytorch.tensor.storage import Shape, public_arrays
from tek.pytorch.tensor.storage.grouped_tensor_storage import BUFFERS, GroupedTensorStorage
from tek_kernels.dequantize.reference import unswizzle
from tek_kernels.grouped_quantize import GROUPED_AMAX, GROUPED_DEQUANTIZE, GROUPED_QUANTIZE, GroupedDequantize
from tek_kernels.grouped_quantize.layout import STRIPE, bounds
from tek_kernels.layout import is_flipped
from tek_kernels.plan import Array, round_up
from tek_kernels.quantize import Quantize
from tek_kernels.quantize.reference import swizzle
from tek_kernels.spec import QuantSpec


@cached
def _cast(options: Quantize, inputs: tuple[tuple[str, Array], ...], device: torch.device) -> Program:
    return Program(GROUPED_QUANTIZE, options, dict(inputs), device, options.sides)


def own_spec(x: GroupedTensorStorage) -> QuantSpec:
    """The layout of its ragged copies."""
    return replace(x._maker()._spec(), transposed=True)


def quantize_ragged(target: GroupedTensorStorage, x: Tensor) -> None:
    """Fill an empty storage with the groups of x. Under delayed scaling they share the quantizer's scale and amax."""
    quantizer, groups = target.quantizer, target.num_tensors
    options = replace(quantizer._options(), spec=(spec := own_spec(target)))
    inputs: dict[str, Any] = {"x": dense(x), "splits": dense(target.first_dims)}  # type: ignore[arg-type]
    if spec.measured and quantizer.with_amax_reduction:
        inputs |= {name: quantizer._reduced(amax) for name, amax in run(GROUPED_AMAX, options, **inputs).items()}
    if spec.scaling == "delayed":
        inputs |= {name: getattr(quantizer, name).reshape(1).repeat(groups) for name in ("scale", "amax")}
    elif spec.stochastic:
        inputs["seed"] = draw_seed(x.device)
    arrays = tuple((name, Array(tuple(given.shape), dtype_name(given.dtype))) for name, given in inputs.items())
    copies = _cast(options, arrays, x.device).call(*inputs.values())
    if spec.scaling == "delayed":
        quantizer.amax.view(1).copy_(inputs["amax"].max())
    for side, copy in zip(options.sides, copies, strict=True):
        for name, view in ragged_pack(spec, groups, *x.shape, side).views(copy).items():
            setattr(target, BUFFERS[side][name], view.view(-1))


def _flat(x: GroupedTensorStorage, side: str, pack: Pack) -> dict[str, Tensor]:
    arrays = {name: getattr(x, BUFFERS[side][name]) for name in pack.arrays}
    if missing := [BUFFERS[side][name] for name, array in arrays.items() if array is None]:
        raise ValueError(f"{missing[0]} is None; accepted with a {type(x.quantizer).__name__}: a tensor")
    return {name: array.view(torch.uint8) if array.element_size() == 1 else array for name, array in arrays.items()}


def _spread_scales(x: GroupedTensorStorage, scales: Tensor, shape: Shape) -> Tensor:
    """Scales that have a row for each of x's, moved to their groups' slots."""
    xp = arrays_on(scales.device)
    (starts, _, slots), row = bounds(xp, x.first_dims, len(scales)), xp.arange(shape[0])
    group = torch.searchsorted(slots, row, right=True) - 1
    sources = (starts[group] + row - slots[group]).clamp(max=max(len(scales) - 1, 0))
    return xp.pad(scales, len(scales) or 1, shape[1])[sources]


def _ragged_arrays(x: GroupedTensorStorage, side: str) -> dict[str, Tensor] | None:
    """A copy's arrays in the ragged layout, or None if only the members' sizes would tell where they lie."""
    spec, (rows, cols) = own_spec(x), x.logical_shape
    pack = ragged_pack(spec, x.num_tensors, rows, cols, side)
    if x._packed:
        return {name: array.view(pack.arrays[name].shape) for name, array in _flat(x, side, pack).items()}
    if side == "col" or spec.scaling == "block" or spec.row_scaled or cols % 2:
        return None
    # Members' byte-sized scales are padded to 128 rows, so one after another they lie at their slots.
    xp, arrays, wanted = arrays_on(x.rowwise_data.device), _flat(x, side, pack), pack.arrays["scale"].shape  # type: ignore[union-attr]
    data, scales, width = arrays["data"].reshape(-1), arrays["scale"], cols // (2 if spec.fmt == "e2m1" else 1)
    if len(data) < rows * width:
        return None
    arrays["data"] = xp.pad(data[: rows * width].view(rows, width), *pack.arrays["data"].shape)
    if spec.block and not spec.swizzled and scales.dim() == 2 and len(scales) == rows:
        arrays["scale"] = _spread_scales(x, scales, wanted)
    elif spec.block:
        arrays["scale"] = xp.pad(scales.reshape(-1, wanted[1])[: wanted[0]], *wanted)
    return arrays


def _filled(arrays: dict[str, Tensor], pack: Pack) -> Tensor:
    if (memory := shared(arrays, pack)) is None:
        memory = torch.empty(pack.nbytes, dtype=torch.uint8, device=arrays["data"].device)
        for name, view in pack.views(memory).items():
            view.copy_(arrays[name].view(view.shape))
    return memory


def is_ragged(x: GroupedTensorStorage) -> bool:
    return x.first_dims is not None and x.all_same_last_dim()


def ragged_copy(x: GroupedTensorStorage, side: str, spec: QuantSpec) -> Tensor | None:
    """The packed copy that a caster of `spec` would make, if x holds it. No size is read back."""
    if x.quantizer is None or not is_ragged(x) or side not in x._sides():
        return None
    own, device = own_spec(x), x.first_dims.device  # type: ignore[union-attr]
    if not alike(own, spec, device) or (arrays := _ragged_arrays(x, side)) is None:
        return None
    if own.swizzled != spec.swizzled:
        arrays["scale"] = (swizzle if spec.swizzled else unswizzle)(arrays_on(device), arrays["scale"])
    return _filled(arrays, ragged_pack(spec, x.num_tensors, x.logical_shape[0], x.logical_shape[1], side))


def values_of(x: GroupedTensorStorage, dtype: torch.dtype) -> Tensor:
    """See `GroupedTensorStorage.dequantize`. Rows of no member are zeros."""
    shape, side, by_columns = x._values_shape(), x._sides()[0], x.all_same_first_dim() and not x.all_same_shape()
    if x.quantizer is None and not by_columns and x.rowwise_data is not None:
        return x.rowwise_data.detach().view(-1)[: torch.Size(shape).numel()].view(shape).to(dtype)
    if x.quantizer is not None and side == "row" and is_ragged(x) and (arrays := _ragged_arrays(x, side)):
        options = GroupedDequantize(own_spec(x), dtype_name(dtype))
        values = run(GROUPED_DEQUANTIZE, options, **arrays, splits=x.first_dims)["values"]  # type: ignore[arg-type]
        return values[: shape[0], : shape[1]].contiguous().detach()
    if x.quantizer is not None and side == "row" and len(shape) == 3:
        spec = packed_spec(x._maker()._spec(), x.rowwise_data.device)  # type: ignore[union-attr]
        return stacked_values(stacked_copy(x, side, spec), spec, shape, dtype)
    parts = [member.to(dtype) if x.quantizer is None else member._dequantized(dtype) for member in x._members()]
    if by_columns:
        return torch.cat(parts, 1)
    flat = torch.cat([part.view(-1) for part in parts])
    return torch.nn.functional.pad(flat, (0, torch.Size(shape).numel() - len(flat))).view(shape).detach()


def stacked_values(row_copy: Tensor, spec: QuantSpec, shape: Shape, dtype: torch.dtype) -> Tensor:
    arrays = stacked_pack(spec, *shape, "row").views(row_copy)
    values = run(GROUPED_DEQUANTIZE, GroupedDequantize(spec, dtype_name(dtype)), **arrays)["values"]
    return values[:, : shape[1], : shape[2]].contiguous().detach()


def _stack(copies: Sequence[Tensor], spec: QuantSpec, shape: Shape, side: str) -> Tensor:
    """The stacked copy, from each member's packed one."""
    pack, single = stacked_pack(spec, len(copies), *shape, side), copy_pack(spec, *shape[:: 1 if side == "row" else -1])
    memory = torch.empty(pack.nbytes, dtype=torch.uint8, device=copies[0].device)
    for name, array in single.arrays.items():
        parts = [copy.narrow(0, single.offsets[name], array.nbytes) for copy in copies]
        torch.cat(parts, out=memory.narrow(0, pack.offsets[name], pack.arrays[name].nbytes))
    return memory


def stacked_copy(x: GroupedTensorStorage | Sequence[Any], side: str, spec: QuantSpec) -> Tensor:
    """The copy that members of one shape all hold. A grouped tensor's is a view, unless it needs padding or moving."""
    if isinstance(x, GroupedTensorStorage):
        own, pack = x._maker()._spec(), stacked_pack(spec, *x._values_shape(), side)
        arrays = _flat(x, side, pack)
        unpadded = all(array.nbytes == pack.arrays[name].nbytes for name, array in arrays.items())
        if unpadded and own.swizzled == spec.swizzled and not is_flipped(own, side):
            return _filled(arrays, pack)
        x = x._members()
    parts = [member._part(side) for member in x]
    own = parts[0]._spec()
    moves = own.swizzled != spec.swizzled or is_flipped(own, side)
    if moves and all(part._sharding is None and part._spec() == own for part in parts):
        return stacked(parts, side, spec)
    return _stack([packed(part, side, spec) for part in parts], spec, tuple(x[0].shape), side)


def unpacked_members(x: GroupedTensorStorage, shapes: Sequence[Shape]) -> list[Any]:
    """The members of what `group_quantize` made. They have the row copy alone, and are not views."""
    if not x.has_data():
        raise RuntimeError("this tensor was made by group_quantize with no row copy; accepted: one with it")
    spec, arrays, members, start, slot = own_spec(x), _ragged_arrays(x, "row") or {}, [], 0, 0
    for index, shape in enumerate(shapes):
        wanted, own = public_arrays(spec, shape, "row"), {"data": arrays["data"][start:]}
        if spec.scaling == "block":
            own["scale"] = arrays["scale"][slot // STRIPE :] if spec.square else arrays["scale"][:, slot:]
        else:
            own["scale"] = arrays["scale"][slot if spec.block else index :]
        own |= {"amax": arrays["amax"][slot if spec.row_scaled else index :]} if "amax" in arrays else {}
        own = {name: array[tuple(map(slice, wanted[name].shape))].clone().contiguous() for name, array in own.items()}
        members.append(x._member(index, {"row": own}, shape))
        start, slot = start + shape[0], slot + round_up(shape[0], STRIPE)
    return members
