"""Gathering and scattering activations outside a layer, for trainers that place the collectives themselves."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.arrays import arrays_on
from tek.pytorch.casting import Caster
from tek.pytorch.packing import copy_pack
from tek.pytorch.parallel import comm
from tek.pytorch.parallel.agreement import agree
from tek.pytorch.parallel.copies import is_aligned, joined
from tek.pytorch.parallel.shared import shared
from tek.pytorch.tensor import HybridQuantizer, QuantizedTensor, QuantizedTensorStorage
from tek.pytorch.tensor.base import plain
from tek.pytorch.tensor.packed import packed, packed_spec
from tek.pytorch.tensor.specs import quantizer_for
from tek.pytorch.tensor.storage import matrix_shape, public_arrays
from tek_kernels.layout import is_flipped
from tek_kernels.quantize.reference import swizzle
from tek_kernels.spec import QuantSpec


@dataclass
class _NVFP4AllGatherAsyncHandle:
    """Waits for a gather of quantized copies, in any format, and then puts the ranks' shards in their places."""

    output: Any
    columnwise_data_interleaved: Any
    columnwise_scale_inv_interleaved: Any
    world_size: int
    async_handle: Any
    _synchronized: bool = False
    _finish: Callable[[], None] | None = None

    def wait(self) -> None:
        if not self._synchronized:
            if self.async_handle is not None:
                self.async_handle.wait()
            if self._finish:
                self._finish()
            self._synchronized, self._finish = True, None


def _agree(what: str, group: comm.Group, x: Any, **facts: Any) -> None:
    """Weights of many shapes take turns here, so each width has an entry of its own."""
    shape = tuple(x.shape)
    agree(group, f"{what} of width {shape[-1] if shape else 1}", shape=shape, dtype=getattr(x, "dtype", None), **facts)


def _ended(out: Any, handle: Any, async_op: bool) -> tuple[Any, Any]:
    if not async_op:
        handle.wait()
    return out, handle if async_op else None


def reduce_scatter_along_first_dim(
    inp: Tensor, tp_group: comm.Group, async_op: bool = False, output: Tensor | None = None
) -> tuple[Tensor, Any]:
    """This rank's share of the sum of all ranks' `inp` and, with `async_op`, a handle to `wait` on first."""
    inp, ranks = plain(inp, "inp"), comm.size(tp_group)
    if ranks == 1:
        return inp if output is None else output.copy_(inp), None
    if _is_coalescing(tp_group):
        output = inp.new_empty(len(inp) // ranks, *inp.shape[1:]) if output is None else output
        comm.reduce_scatter(inp, tp_group, output)
        return output, None
    _agree("reduce_scatter_along_first_dim", tp_group, inp)
    output = inp.new_empty(len(inp) // ranks, *inp.shape[1:]) if output is None and inp.dim() else output
    return _ended(output, comm.reduce_scatter(inp, tp_group, output), async_op)


def _is_coalescing(group: comm.Group) -> bool:
    """Inside torch's `_coalescing_manager` a collective starts at the exit, and the manager waits for it."""
    return comm.resolved(group) in torch.distributed.distributed_c10d._world.pg_coalesce_state


def gather_along_first_dim(
    inp: Any,
    process_group: comm.Group,
    async_op: bool = False,
    quantizer: Any = None,
    output_tensor: Any = None,
    external_coalescing: bool = False,
) -> tuple[Any, Any]:
    """All ranks' `inp` along the first dimension and, with `async_op`, a handle to `wait` on first.

    With a `quantizer`, or if `inp` is quantized, the result is too, and its bytes are what is sent. With
    `external_coalescing` the caller waits for the collective, and then for the handle if there is one.
    """
    is_quantized, ranks = isinstance(inp, QuantizedTensorStorage), comm.size(process_group)
    if not len(inp.shape):
        raise ValueError("inp has shape (); accepted: at least one dimension")
    if ranks == 1:
        out = inp if quantizer is None or is_quantized else quantizer(inp)
        return out if output_tensor is None else _write(output_tensor, out), None
    quantizer = _quantizer_of(inp) if quantizer is None and is_quantized else quantizer
    _agree("gather_along_first_dim", process_group, inp, quantizer=type(quantizer).__name__)
    shape = (ranks * inp.shape[0], *inp.shape[1:])
    if quantizer is None:
        out = inp.new_empty(shape) if output_tensor is None else output_tensor
        pending = comm.all_gather(plain(inp, "inp"), process_group, out)
        return (out, None) if external_coalescing else _ended(out, pending, async_op)
    dtype = inp._default_type() if is_quantized else inp.dtype
    sides = inp._sides() if is_quantized else quantizer._sides()
    if not _travels_quantized(inp, quantizer, sides):
        if external_coalescing:
            raise ValueError(f"inp has shape {tuple(inp.shape)}; accepted with external_coalescing: whole blocks")
        whole = comm.all_gather(plain(inp, "inp"), process_group).wait()
        return quantizer.quantize(whole, out=output_tensor), None
    out = _empty(quantizer, sides, shape, dtype, inp.device) if output_tensor is None else output_tensor
    handle = _gather_quantized(inp, quantizer, sides, out, process_group)
    if external_coalescing:
        handle.async_handle = None
        return out, handle
    return _ended(out, handle, async_op)


def _write(out: Any, x: Any) -> Any:
    out.copy_from_storage(x) if isinstance(out, QuantizedTensorStorage) else out.copy_(x)
    return out


def _quantizer_of(x: Any) -> Any:
    if x._quantizer is not None:
        return x._quantizer
    quantizer = quantizer_for(x._spec(), x.device)
    quantizer.set_usage(**x.get_usages())
    return quantizer


def _travels_quantized(x: Any, quantizer: Any, sides: list[str]) -> bool:
    if isinstance(quantizer, HybridQuantizer) or not quantizer._has_spec() or len(x.shape) < 2:
        return False
    if isinstance(x, QuantizedTensorStorage) and not isinstance(x, quantizer._STORAGE):
        return False
    return all(is_aligned(quantizer._spec(), side, math.prod(x.shape[:-1])) for side in sides)


def _empty(quantizer: Any, sides: list[str], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
    with quantizer._only("row" in sides, "col" in sides):
        out: QuantizedTensor = quantizer.make_empty(shape, dtype=dtype, device=device)
    return out._as_storage() if quantizer.internal else out


def _gather_quantized(x: Any, quantizer: Any, sides: list[str], out: Any, group: comm.Group) -> Any:
    ranks, size = comm.size(group), (math.prod(x.shape[:-1]), x.shape[-1])
    if not isinstance(out, quantizer._STORAGE) or tuple(out.shape) != (ranks * x.shape[0], *x.shape[1:]):
        raise ValueError(f"output_tensor is {out!r}; accepted: a {quantizer._TENSOR.__name__} for all ranks' inp")
    if not set(out._sides()) <= set(sides):
        raise ValueError(f"output_tensor has the copies {out._sides()}; accepted: those of inp, {sides}")
    spec, sides = packed_spec(quantizer._spec(), torch.device("cpu")), out._sides()
    if isinstance(x, QuantizedTensorStorage):
        copies = [packed(x, side, spec) for side in sides]
    else:
        state = (quantizer.scale.view(1), quantizer.amax.view(1)) if spec.scaling == "delayed" else ()
        caster = shared(Caster(spec, x.device, state), 0, group)
        copies = caster.cast(plain(x, "inp").detach(), *size, "row" in sides, "col" in sides, None)
    own = torch.cat(copies)
    pending = comm.all_gather(own[None], group, shards := own.new_empty(ranks, len(own)))

    def finish() -> None:
        for side, part in zip(sides, shards.split([len(copy) for copy in copies], 1), strict=True):
            _unpack(out, side, spec, joined(spec, side, part, *size))
            _poison_unless_shared(out, side, spec, part, size)

    return _NVFP4AllGatherAsyncHandle(out, None, None, ranks, pending, False, finish)


def _unpack(out: Any, side: str, spec: QuantSpec, copy: Tensor) -> None:
    """Write a packed copy, whose scales are not swizzled, to a storage's arrays."""
    own, size = out._spec(), (math.prod(out.shape[:-1]), out.shape[-1])
    stored, arrays = copy_pack(spec, *(size if side == "row" else size[::-1])).views(copy), out._arrays(side)
    stored["scale"] = swizzle(arrays_on(copy.device), stored["scale"]) if own.swizzled else stored["scale"]
    for name, (shape, _) in public_arrays(own, out.shape, side).items():
        flipped = is_flipped(own, side) and (name == "data" or not own.swizzled)
        crop = tuple(map(slice, matrix_shape(own, shape, side) if name == "data" else shape))
        arrays[name].copy_((stored[name].T if flipped else stored[name])[crop].reshape(arrays[name].shape))


def _poison_unless_shared(out: Any, side: str, spec: QuantSpec, shards: Tensor, size: tuple[int, int]) -> None:
    """Shards with different tensor-wide scales give NaN instead of wrong values. An error would need a read-back."""
    name = "scale" if not spec.block else "amax" if spec.scaling == "nvfp4" else ""
    if name and not (spec.row_scaled and side == "row"):
        pack = copy_pack(spec, *(size if side == "row" else size[::-1]))
        scales = shards.narrow(1, pack.offsets[name], pack.arrays[name].nbytes)
        out._arrays(side)[name].masked_fill_((scales != scales[0]).any(), math.nan)


class SavedInShares:
    """Hooks under which each rank of a group saves only its share of one tensor, which they all hold."""

    def __init__(self, x: Tensor, group: comm.Group) -> None:
        _agree("checkpoint with distribute_saved_activations", group, x)
        self._place, self._group = (x.data_ptr(), x.shape, x.stride(), x.dtype), group
        self._outer = torch._C._autograd._top_saved_tensors_default_hooks(False) or (Tensor.detach, lambda x: x)

    def pack(self, x: Tensor) -> tuple[Any, Any]:
        if type(x) is not Tensor or (x.data_ptr(), x.shape, x.stride(), x.dtype) != self._place:
            return self._outer[0](x), None
        size = -(-x.numel() // comm.size(self._group))
        share, own = x.new_zeros(size), x.detach().reshape(-1)[comm.rank(self._group) * size :][:size]
        share[: len(own)] = own
        return self._outer[0](share), x.shape

    def unpack(self, saved: tuple[Any, Any]) -> Tensor:
        x, shape = self._outer[1](saved[0]), saved[1]
        return x if shape is None else comm.all_gather(x, self._group).wait()[: shape.numel()].view(shape)
