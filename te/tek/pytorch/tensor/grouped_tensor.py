"""Many matrices of one format in one allocation, as a tensor."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tek.pytorch.mode import untraced
from tek.pytorch.tensor.base import (
    StraightThrough,
    aten,
    broadcast_buffers,
    is_broadcast,
    plain,
    special_case,
    through_values,
)
from tek.pytorch.tensor.grouped_copies import quantize_ragged
from tek.pytorch.tensor.quantizer import Quantizer
from tek.pytorch.tensor.storage import Shape, separated
from tek.pytorch.tensor.storage.grouped_tensor_storage import GroupedTensorStorage, format_fields


class GroupedTensor(GroupedTensorStorage, Tensor):  # type: ignore[misc]
    """Its shape is [G, rows, columns] if the members share one, and otherwise `logical_shape`.

    Ordinary ops see its values, and in-place ones write their result back. It stays grouped through `detach`, `clone`
    and `to`.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, **fields: Any) -> Self:
        storage = GroupedTensorStorage(shape, dtype, **fields)
        device = next((x.device for x in storage.get_data_tensors() if x is not None), None)
        options = {"dtype": dtype, "device": device, "requires_grad": fields.get("requires_grad", False)}
        return Tensor._make_wrapper_subclass(cls, storage._values_shape(), **options)  # type: ignore[return-value]

    __new__.__wrapped__ = GroupedTensorStorage.__init__  # type: ignore[attr-defined]  # for `inspect.signature`

    @staticmethod
    def from_stacked(x: Tensor, quantizer: Quantizer | Sequence[Quantizer] | None = None) -> "GroupedTensor":
        """The matrices of x[G, N, K], on its own memory or quantized, perhaps each by a quantizer of its own."""
        if quantizer is None:
            return GroupedTensor.make_grouped_tensor_from_rowwise_data(
                num_tensors=len(x), tensor_shape=x.shape[1:], rowwise_data=x.contiguous()
            )
        each = [one.copy() for one in ([quantizer] * len(x) if isinstance(quantizer, Quantizer) else quantizer)]
        if len(each) != len(x):
            raise ValueError(f"quantizer has {len(each)} members; accepted: {len(x)}, one for each matrix")
        for one in each:
            one.internal = False
        result = GroupedTensor.make_grouped_tensor_with_shapes(
            len(x), [x.shape[1:]] * len(x), each[0], x.device, x.dtype
        )
        result._quantizers = each
        result.quantized_tensors = result.split_into_quantized_tensors()
        return result if x.is_meta else result.quantize_(x)

    @untraced
    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:  # type: ignore[override]
        """The values of all members as one ordinary tensor. Gradients pass straight through."""
        return StraightThrough.apply(self, lambda x: x._dequantized(dtype or x.dtype))

    def float(self, *_: Any) -> Tensor:
        return self.dequantize(dtype=torch.float32)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def __setitem__(self, index: Any, value: Any) -> None:
        """torch would write to a slice, which of quantized members is a copy."""
        values = self.stacked().clone()
        values[index] = value
        self.copy_(values)

    def expand_as(self, other: Tensor) -> Tensor:
        """DDP's way to a parameter's gradient accumulator is `p.expand_as(p).grad_fn`, which must cost nothing."""
        return aten.alias(self) if other is self else super().expand_as(other)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        """Take over the buffers of another grouped tensor, and copy the values of any other."""
        if not isinstance(value, GroupedTensor):
            self.quantize_(value.detach())
            return
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        vars(self).update(vars(value.copy()))

    def _moved(self, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Self:
        fields, dtype = self._fields(), dtype or self.dtype
        fields |= {name: x.to(device, copy=True) for name, x in fields.items() if isinstance(x, Tensor)}
        if self.quantizer is None:
            fields["data"] = fields["data"].to(dtype)
        quantizers = self._quantizers and [one._for_copy(device) for one in self._quantizers]
        fields["quantizer"] = quantizers[0] if quantizers else self.quantizer and self.quantizer._for_copy(device)
        return _rebuild_grouped(self.logical_shape, dtype, False, fields, self._attributes(False), quantizers)

    def _attributes(self, foreign: bool = True) -> dict[str, Any]:
        """The layout of its buffers, and what others have set on it, such as the mark of a `Parameter`."""
        own = vars(GroupedTensorStorage(self.logical_shape, self.dtype, num_tensors=1))
        others = {name: value for name, value in vars(self).items() if foreign and name not in own}
        return others | {"_packed": self._packed}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        fields = self.logical_shape, self.dtype, self.requires_grad, separated(self._fields())
        return _rebuild_grouped, (*fields, self._attributes(), self._quantizers)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if not self.is_leaf:
            raise RuntimeError("a tensor that autograd has computed cannot be deep-copied; accepted: a leaf")
        result = memo[id(self)] = self._moved()
        result.requires_grad_(self.requires_grad)
        result.grad = copy.deepcopy(self.grad, memo)
        vars(result).update(copy.deepcopy(self._attributes(), memo))
        return result

    def _some(self, span: slice) -> Any:
        """Consecutive quantized members, as a view. A checkpoint that was saved in shards loads through such."""
        start, stop, step = span.indices(count := self.num_tensors)
        if self.quantizer is None or self.dim() != 3 or step != 1 or start >= stop:
            return None
        fields = {name: None if name.endswith("offsets") else x for name, x in self._fields().items()}
        fields |= {name: x.view(count, -1)[start:stop].view(-1) for name, x in fields.items() if isinstance(x, Tensor)}
        fields |= {"num_tensors": stop - start, "shapes": self._shapes()[start:stop]}
        shape, quantizers = ((stop - start) * self.shape[1], self.shape[2]), self._quantizers and self._quantizers[span]
        return _rebuild_grouped(shape, self.dtype, False, fields, {}, quantizers)

    def _take_bytes(self, source: Any) -> bool:
        """Copy members of the same format exactly, as loading a checkpoint must."""
        if not (isinstance(source, GroupedTensor) and self.quantizer and source.quantizer and not self._packed):
            return False
        if source._shapes() != self._shapes():
            return False
        for own, other in zip(self._members(), source._members(), strict=True):
            own.copy_(other)
        return True

    @classmethod
    @untraced
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if (result := special_case(cls, func, types, args, kwargs)) is not None:
            return result
        if isinstance(first, GroupedTensor):
            if func is aten.copy_.default and first._take_bytes(args[1]):
                return first
            if func in (aten.detach.default, aten.alias.default):
                return first.copy()
            if (
                func is aten.slice.Tensor
                and args[1:2] == (0,)
                and (some := first._some(slice(*(*args[2:], None, None)[:3]))) is not None
            ):
                return some
            if (
                func in (aten.clone.default, aten._to_copy.default)
                and (kwargs.get("dtype") or first.dtype).is_floating_point
            ):
                return first._moved(kwargs.get("dtype"), kwargs.get("device"))
        if is_broadcast(func):
            buffers = (buffer for x in args[0] for buffer in x.get_data_tensors() if buffer is not None)
            return broadcast_buffers(buffers, func, args, kwargs)
        return through_values(GroupedTensor, func, args, kwargs)


def _rebuild_grouped(
    shape: Shape, dtype: torch.dtype, grad: bool, fields: dict[str, Any], attributes: dict[str, Any], quantizers: Any
) -> Any:
    result = GroupedTensor(shape, dtype, requires_grad=grad, **fields)
    vars(result).update(attributes, _quantizers=quantizers)
    if result.tensor_shapes is not None and not result._packed:
        result.quantized_tensors = result.split_into_quantized_tensors()
    return result


@untraced
def group_quantize(tensor: Tensor, quantizer: Quantizer, num_tensors: int, first_dims: Tensor) -> GroupedTensor:
    """Quantize consecutive groups of a matrix's rows, each on its own. Their sizes stay on the device.

    The result's buffers lie as the grouped GEMM reads them. Gradients pass straight through.
    """
    x = plain(tensor, "tensor")
    if x.dim() != 2:
        raise ValueError(f"tensor has shape {tuple(x.shape)}; accepted: a matrix")
    for name, given, kind in (("quantizer", quantizer, Quantizer), ("first_dims", first_dims, Tensor)):
        if not isinstance(given, kind):
            raise TypeError(f"{name} is a {type(given).__name__}; accepted: a {kind.__name__}")
    fields = {"num_tensors": num_tensors, "quantizer": quantizer, "first_dims": first_dims.to(x.device)}
    fields |= format_fields(quantizer)

    def convert(x: Tensor) -> GroupedTensor:
        outline = GroupedTensorStorage(x.shape, x.dtype, **fields)  # type: ignore[arg-type]
        quantize_ragged(outline, x.detach())
        result = GroupedTensor(x.shape, x.dtype, **outline._fields())
        result._packed = True
        return result

    return StraightThrough.apply(x, convert)
