"""From the arrays of a storage to the packed copies that GEMMs read."""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from tek.pytorch.arrays import arrays_on
from tek.pytorch.casting import Form, for_device
from tek.pytorch.packing import Pack, copy_pack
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
    xp, scale = arrays_on(storage.device), arrays["scale"]
    arrays["data"] = arrays["data"].reshape(matrix_shape(own, arrays["data"].shape, side))
    arrays["data"] = arrays["data"].T if flipped else arrays["data"]
    if not own.block:
        scale = scale.reshape(1)
    elif own.swizzled:
        scale = scale if spec.swizzled else unswizzle(xp, scale)
    else:
        scale = scale.T if flipped else scale
        scale = swizzle(xp, xp.pad(scale, *pack.arrays["scale"].shape)) if spec.swizzled else scale
    return _filled(arrays | {"scale": scale}, pack)


def transposed(spec: QuantSpec, row_copy: Tensor, rows: int, cols: int) -> Tensor:
    """The column copy that holds the same values as a row copy. The spec must be `symmetric`."""
    arrays, pack = copy_pack(spec, rows, cols).views(row_copy), copy_pack(spec, cols, rows)
    xp, data, scale = arrays_on(row_copy.device), arrays["data"], arrays["scale"]
    if spec.fmt == "e2m1":
        codes = torch.stack([data & 15, data >> 4], -1).flatten(1).T
        data = codes[:, ::2] | (codes[:, 1::2] << 4)
    else:
        data = data.T
    if spec.scaling == "block":
        scale = scale.T
    elif spec.block:  # each row of a tile repeats its scale
        height, width = pack.arrays["scale"].shape
        tiles = (unswizzle(xp, scale) if spec.swizzled else scale)[:: spec.block].T
        scale = xp.pad(tiles.repeat_interleave(spec.block, 0)[:height, :width], height, width)
        scale = swizzle(xp, scale) if spec.swizzled else scale
    return _filled(arrays | {"data": data, "scale": scale}, pack)
