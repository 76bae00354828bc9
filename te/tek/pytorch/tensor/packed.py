"""From the arrays of a storage to the packed copies that GEMMs read."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tek.pytorch.arrays import arrays_on
from tek.pytorch.casting import Form, for_device
from tek.pytorch.packing import Pack, copy_pack, stacked_pack
from tek.pytorch.tensor.storage import QuantizedTensorStorage, matrix_shape
from tek_kernels.dequantize.reference import unswizzle
from tek_kernels.layout import is_flipped
from tek_kernels.quantize.reference import swizzle
from tek_kernels.spec import QuantSpec


@functools.lru_cache(maxsize=1024)
def packed_spec(spec: QuantSpec, device: torch.device) -> QuantSpec:
    """A public quantizer's spec, in the layout that layers use on this device."""
    return for_device(replace(spec, transposed=True, swizzled=False), device)


@functools.lru_cache(maxsize=1024)
def alike(stored: QuantSpec, form: QuantSpec, device: torch.device) -> bool:
    """A per-tensor copy carries its scale, so it does not matter how that was chosen."""
    return (stored.fmt, stored.block) == (form.fmt, form.block) and (
        not form.block or packed_spec(stored, device) == form
    )


def holds(weight: QuantizedTensorStorage, side: str, form: Form) -> bool:
    """Whether the weight has this copy, as a caster of `form` would make it."""
    part = weight._part(side)
    if form is None or part is None or "scale" not in part._COPIES[side] or not part._is_built_in():
        return False
    return alike(part._maker_spec(), form, weight.device)


def shared(arrays: dict[str, Tensor], pack: Pack) -> Tensor | None:
    """The arrays' own memory, if they lie in it as in the pack."""
    data = arrays["data"]
    start, memory = data.data_ptr(), data.untyped_storage()
    if start != memory.data_ptr() or start & 15 or memory.nbytes() < pack.nbytes:
        return None
    for name, x in arrays.items():
        if x.data_ptr() != start + pack.offsets[name] or x.nbytes != pack.arrays[name].nbytes or not x.is_contiguous():
            return None
    return data.as_strided((pack.nbytes,), (1,))


def _filled(arrays: dict[str, Tensor], pack: Pack) -> Tensor:
    memory = torch.zeros(pack.nbytes, dtype=torch.uint8, device=arrays["data"].device)
    for name, view in pack.views(memory).items():
        common = tuple(slice(min(sizes)) for sizes in zip(view.shape, arrays[name].shape, strict=True))
        view[common] = arrays[name][common]
    return memory


def packed(storage: QuantizedTensorStorage, side: str, spec: QuantSpec) -> Tensor:
    """A storage's `side` copy, in the layout of `spec`. After `_compact`, and unless it needs padding, it is a view."""
    if (gathered := getattr(storage._sharding, "copies", None)) and storage._sharding.spec.swizzled == spec.swizzled:
        storage._sharding.need(side)
        return gathered[side]
    own, shape = storage._spec(), storage.shape
    sizes = math.prod(shape[:-1]), shape[-1]
    pack = copy_pack(spec, *(sizes if side == "row" else sizes[::-1]))
    arrays, flipped = storage._arrays(side), is_flipped(own, side)
    if not flipped and own.swizzled == spec.swizzled and (memory := shared(arrays, pack)) is not None:
        return memory
    return _laid_out(_matrices(arrays, own, side), own, side, spec, pack)


def stacked(storages: Sequence[QuantizedTensorStorage], side: str, spec: QuantSpec) -> Tensor:
    """`packed`, for matrices of one shape and layout, in launches that they share."""
    own, (rows, cols) = storages[0]._spec(), storages[0].shape
    pack = stacked_pack(spec, len(storages), rows, cols, side)
    each = [_matrices(x._arrays(side), own, side) for x in storages]
    joins = {name: torch.cat if len(array.shape) == 1 else torch.stack for name, array in pack.arrays.items()}
    return _laid_out({name: join([x[name] for x in each]) for name, join in joins.items()}, own, side, spec, pack)


def _matrices(arrays: dict[str, Tensor], own: QuantSpec, side: str) -> dict[str, Tensor]:
    data, scale = arrays["data"], arrays["scale"]
    data = data.reshape(matrix_shape(own, data.shape, side))
    return arrays | {"data": data, "scale": scale if own.block else scale.reshape(1)}


def _each(function: Callable[[Any, Tensor], Tensor], scale: Tensor) -> Tensor:
    """Swizzling moves nothing out of its 128 rows, so a stack of scales can pass for one matrix."""
    return function(arrays_on(scale.device), scale.flatten(0, -2)).reshape(scale.shape)


def _swizzled(scale: Tensor, pack: Pack) -> Tensor:
    height, width = pack.arrays["scale"].shape[-2:]
    return _each(swizzle, functional.pad(scale, (0, width - scale.shape[-1], 0, height - scale.shape[-2])))


def _laid_out(arrays: dict[str, Tensor], own: QuantSpec, side: str, spec: QuantSpec, pack: Pack) -> Tensor:
    data, scale, flipped = arrays["data"], arrays["scale"], is_flipped(own, side)
    if own.block and own.swizzled:
        scale = scale if spec.swizzled else _each(unswizzle, scale)
    elif own.block:
        scale = scale.mT if flipped else scale
        scale = _swizzled(scale, pack) if spec.swizzled else scale
    return _filled(arrays | {"data": data.mT if flipped else data, "scale": scale}, pack)


def transposed(spec: QuantSpec, row_copy: Tensor, rows: int, cols: int, groups: int = 0) -> Tensor:
    """The column copy that holds the same values as a row copy, perhaps of a stack. The spec must be `symmetric`."""
    if groups:
        source, pack = (stacked_pack(spec, groups, rows, cols, side) for side in ("row", "col"))
    else:
        source, pack = copy_pack(spec, rows, cols), copy_pack(spec, cols, rows)
    arrays = source.views(row_copy)
    data, scale = arrays["data"], arrays["scale"]
    if spec.fmt == "e2m1":
        codes = torch.stack([data & 15, data >> 4], -1).flatten(-2).mT
        data = codes[..., ::2] | (codes[..., 1::2] << 4)
    else:
        data = data.mT
    if spec.scaling == "block":
        scale = scale.mT
    elif spec.block:  # each row of a tile repeats its scale
        tiles = (_each(unswizzle, scale) if spec.swizzled else scale)[..., :: spec.block, :].mT
        scale = tiles.repeat_interleave(spec.block, -2)
        scale = _swizzled(scale, pack) if spec.swizzled else scale
    return _filled(arrays | {"data": data, "scale": scale}, pack)
