"""What optimizers and checkpoints do to quantized weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.parallel import comm
from tek.pytorch.tensor.base import QuantizedTensor
from tek.pytorch.tensor.masters import Slice, write_slices
from tek.pytorch.tensor.quantizer import Quantizer
from tek.pytorch.tensor.storage import QuantizedTensorStorage

#: Follows a weight's key in those of its buffers. The number is the version of their names and layout.
BUFFERS = ".tek1."


def _require_quantized(name: str, x: Any) -> None:
    if not isinstance(x, QuantizedTensorStorage) or not x._is_built_in():
        raise TypeError(f"{name} is a {type(x).__name__}; accepted: one of tek's quantized tensors")


def replace_raw_data(tensor: QuantizedTensor, new_raw_data: Tensor) -> None:
    """Move the bytes of the row copy into a caller's buffer, and use that from now on."""
    _require_quantized("tensor", tensor)
    holder: Any = tensor
    while isinstance(old := holder._first_data(), QuantizedTensorStorage):
        holder = old
    wanted = old.dtype, old.numel(), old.device, True
    if (new_raw_data.dtype, new_raw_data.numel(), new_raw_data.device, new_raw_data.is_contiguous()) != wanted:
        raise ValueError(
            f"new_raw_data is {new_raw_data.dtype}{list(new_raw_data.shape)} on {new_raw_data.device}; "
            f"accepted: {old.numel()} contiguous elements of {old.dtype} on {old.device}"
        )
    name, *others = holder._COPIES[holder._sides()[0]].values()
    setattr(holder, name, new_raw_data.detach().view(old.shape).copy_(old))
    for other in others:  # a view would keep the old bytes alive
        if getattr(holder, other).untyped_storage().data_ptr() == old.untyped_storage().data_ptr():
            setattr(holder, other, getattr(holder, other).clone())


@torch.no_grad()
def quantize_master_weights(
    model_weights: Sequence[QuantizedTensor],
    master_weights: Sequence[Tensor | None],
    start_offsets: Sequence[int | None],
    group: Any,
    fsdp_shard_model_weights: Sequence[Tensor] | None = None,
    manual_post_all_gather_processing: bool = False,
) -> None:
    """Write each master into its weight, from that offset in the flattened weight. None leaves a weight as it is.

    Masters are rounded to the weight's type first, so training equals that with weights of this type.

    If `group` has several ranks, each has its own slices and writes only their bytes, which the caller then gathers.
    Every rank gets all the scales. With `fsdp_shard_model_weights`, the bytes go there.
    """
    targets: Sequence[Any] = (
        [None] * len(model_weights) if fsdp_shard_model_weights is None else fsdp_shard_model_weights
    )
    if len(counts := {len(model_weights), len(master_weights), len(start_offsets), len(targets)}) > 1:
        raise ValueError(f"the lists of weights and offsets have lengths {counts}; accepted: one length")
    every = zip(model_weights, master_weights, start_offsets, strict=True)
    given = [(weight, master, start or 0) for weight, master, start in every if master is not None]
    for weight in model_weights:
        _require_quantized("a model weight", weight)
    for weight, master, start in given:
        if not 0 <= start <= weight.numel() - master.numel():
            raise ValueError(
                f"a master weight has {master.numel()} elements from offset {start}; accepted: up to {weight.numel()}"
            )
    if comm.size(group) > 1 or fsdp_shard_model_weights is not None:
        starts = [start or 0 for start in start_offsets]
        write_slices(list(map(Slice, model_weights, master_weights, starts, targets)), group)
        return
    for weight, master, start in given:
        values = master.to(weight.dtype)
        if master.numel() < weight.numel():
            values = weight.dequantize()
            values.view(-1)[start : start + master.numel()] = master.reshape(-1)
        weight.quantize_(values.reshape(weight.shape))


cast_master_weights_to_fp8 = quantize_master_weights


def post_all_gather_processing(model_weights: Tensor | Sequence[Tensor]) -> None:
    """After the bytes of row copies were overwritten, make anew each column copy that is their transpose."""
    for weight in [model_weights] if isinstance(model_weights, Tensor) else model_weights:
        _require_quantized("a model weight", weight)
        storage: Any = weight
        if "scale" in storage._COPIES["col"] and len(storage._sides()) > 1 and storage._spec().symmetric:
            storage._derive("col")


def clear_columnwise_cache(tensor: QuantizedTensorStorage) -> None:
    """Free the column copy."""
    _require_quantized("tensor", tensor)
    tensor.update_usage(columnwise_usage=False)


def is_custom(x: Any = None) -> bool:
    """Whether a quantizer or a quantized tensor is of a user's own format, or says so by its attribute `custom`."""
    if isinstance(x, Quantizer):
        return bool(getattr(x, "custom", not hasattr(x, "_TENSOR")))
    return isinstance(x, QuantizedTensorStorage) and bool(getattr(x, "custom", not x._is_built_in()))


def _buffers(key: str, x: QuantizedTensor, sides: Sequence[str] = ("row", "col")) -> dict[str, Tensor]:
    """Each buffer, under a key that names its format."""
    parts = {side: x._part(side) for side in sides}
    return {
        f"{key}{BUFFERS}{part._format()}.{side}.{name}": array
        for side, part in parts.items()
        if part is not None and "scale" in part._COPIES[side]
        for name, array in part._arrays(side).items()
    }


def plain_state_dict(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict without tensor subclasses, for safetensors. `load_state_dict` restores it bit for bit.

    A quantized weight becomes its values, under its own key, and its bytes and scales, under further keys.
    """
    result = dict(state_dict)
    for key, x in state_dict.items():
        if isinstance(x, QuantizedTensor):
            result |= {key: x.dequantize().detach()} | {name: array.clone() for name, array in _buffers(key, x).items()}
    return result


def restore_buffers(key: str, weight: Any, saved: Mapping[str, Tensor]) -> None:
    """Overwrite each copy of a weight whose buffers `plain_state_dict` gave. A frozen weight's has only the rows."""
    if not (isinstance(weight, QuantizedTensor) and weight._is_built_in()):
        return
    layouts = {name: (x.shape, x.dtype) for name, x in saved.items()}
    for side in ("row", "col"):
        own = _buffers(key, weight, [side])
        if any(layouts.get(name) != (x.shape, x.dtype) for name, x in own.items()):
            break
        for name, x in own.items():
            x.copy_(saved[name])
    post_all_gather_processing(weight)
