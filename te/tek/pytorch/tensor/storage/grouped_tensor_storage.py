"""Many matrices of one format in flat buffers. Each buffer is the members' own arrays, one after another."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tek.pytorch.device import resolve_device
from tek.pytorch.packing import Pack
from tek.pytorch.tensor.storage.base import Shape, public_arrays
from tek_kernels.plan import Array
from tek_kernels.spec import QuantSpec

#: For each side, the attribute of each of its arrays.
BUFFERS = {
    "row": {"data": "rowwise_data", "scale": "scale_inv", "amax": "amax"},
    "col": {"data": "columnwise_data", "scale": "columnwise_scale_inv", "amax": "columnwise_amax"},
}
_TENSORS = (*BUFFERS["row"].values(), *BUFFERS["col"].values(), "scale", "first_dims", "last_dims", "tensor_offsets")


def _starts(arrays: Sequence[Array]) -> list[int]:
    return [0, *itertools.accumulate(math.prod(array.shape) for array in arrays)]


def _checked_shapes(num_tensors: int, shapes: Sequence[Sequence[int]]) -> list[Shape]:
    given = [tuple(map(int, shape)) for shape in shapes]
    if len(given) != num_tensors or any(len(shape) not in (1, 2) or min(shape) < 0 for shape in given):
        raise ValueError(f"shapes is {given}; accepted: {num_tensors} shapes of matrices or vectors")
    return given


class GroupedTensorStorage:
    """Members may differ in either dimension. `first_dims` and `last_dims` are then their sizes, on the device.

    What needs the members one by one reads those sizes back, unless `shapes` gave them.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        num_tensors: int,
        shapes: Sequence[Sequence[int]] | None = None,
        quantizer: Any = None,
        data: Tensor | None = None,
        columnwise_data: Tensor | None = None,
        scale_inv: Tensor | None = None,
        columnwise_scale_inv: Tensor | None = None,
        amax: Tensor | None = None,
        columnwise_amax: Tensor | None = None,
        scale: Tensor | None = None,
        first_dims: Tensor | None = None,
        last_dims: Tensor | None = None,
        tensor_offsets: Tensor | None = None,
        offsets: list[int] | None = None,
        scale_inv_offsets: list[int] | None = None,
        columnwise_scale_inv_offsets: list[int] | None = None,
        requires_grad: bool = False,
        stride: Sequence[int] | None = None,
        with_gemm_swizzled_scales: bool = False,
        row_scaled_nvfp4: bool = False,
        nvfp4_use_4over6: bool = False,
        nvfp4_e4m3_max: int = 448,
    ) -> None:
        if type(num_tensors) is not int or num_tensors < 1:
            raise ValueError(f"num_tensors is {num_tensors!r}; accepted: a positive int")
        if len(shape) != 2:
            raise ValueError(f"shape is {tuple(shape)}; accepted: the two dimensions of all members together")
        if quantizer is not None and not quantizer._has_spec():
            raise TypeError(f"quantizer is a {type(quantizer).__name__}; accepted: FP8's, MXFP8's or NVFP4's, or None")
        for name, dims in (("first_dims", first_dims), ("last_dims", last_dims)):
            if dims is not None and (dims.shape != (num_tensors,) or dims.dtype not in (torch.int32, torch.int64)):
                raise ValueError(f"{name} is {dims.dtype}{list(dims.shape)}; accepted: int64[{num_tensors}]")
        self.logical_shape, self.fake_dtype, self.num_tensors = tuple(shape), dtype, num_tensors
        self.tensor_shapes = None if shapes is None else _checked_shapes(num_tensors, shapes)
        self.quantizer, self._with_gemm_swizzled_scales = quantizer, bool(with_gemm_swizzled_scales)
        self.rowwise_data, self.scale_inv, self.amax, self.scale = data, scale_inv, amax, scale
        self.columnwise_data, self.columnwise_scale_inv = columnwise_data, columnwise_scale_inv
        self.columnwise_amax, self.first_dims, self.last_dims = columnwise_amax, first_dims, last_dims
        self.tensor_offsets, self.offsets = tensor_offsets, offsets
        self.scale_inv_offsets, self.columnwise_scale_inv_offsets = scale_inv_offsets, columnwise_scale_inv_offsets
        self._nvfp4 = bool(row_scaled_nvfp4), bool(nvfp4_use_4over6), nvfp4_e4m3_max
        self.quantized_tensors: list[Any] | None = None
        self._quantizers: list[Any] | None = None  # the members' own, as under delayed scaling
        self._packed = False  # whether its buffers lie as the GEMMs read them, as `group_quantize` leaves them

    @property
    def row_scaled_nvfp4(self) -> bool:
        return self._nvfp4[0]

    @property
    def nvfp4_use_4over6(self) -> bool:
        return self._nvfp4[1]

    @property
    def nvfp4_e4m3_max(self) -> int:
        return self._nvfp4[2]

    def has_data(self) -> bool:
        return self.rowwise_data is not None

    def has_columnwise_data(self) -> bool:
        return self.columnwise_data is not None

    def _is_common(self, axis: int, dims: Tensor | None) -> bool:
        return dims is None and len({shape[axis] for shape in self.tensor_shapes or ()}) <= 1

    def all_same_first_dim(self) -> bool:
        return self._is_common(0, self.first_dims)

    def all_same_last_dim(self) -> bool:
        return self._is_common(-1, self.last_dims)

    def all_same_shape(self) -> bool:
        return self.all_same_first_dim() and self.all_same_last_dim()

    def varying_both_dims(self) -> bool:
        return not (self.all_same_first_dim() or self.all_same_last_dim())

    def get_common_first_dim(self) -> int:
        if not self.all_same_first_dim():
            raise RuntimeError("the members differ in their first dimension")
        return self.logical_shape[0] // (self.num_tensors if self.all_same_shape() else 1)

    def get_common_last_dim(self) -> int:
        if not self.all_same_last_dim():
            raise RuntimeError("the members differ in their last dimension")
        return self.logical_shape[1]

    def get_dtype(self) -> torch.dtype:
        return self.fake_dtype

    def get_data_tensors(self) -> tuple[Tensor | None, ...]:
        return tuple(getattr(self, name) for name in _TENSORS)

    def prepare_for_saving(self) -> tuple[list[Tensor | None], Self]:
        """Hand the buffers over, for `ctx.save_for_backward`, and keep the rest."""
        tensors = list(self.get_data_tensors())
        self.restore_from_saved([None] * len(tensors))
        return tensors, self

    def restore_from_saved(self, tensors: list[Tensor | None]) -> list[Tensor | None]:
        """Take the buffers back from the front of a list, and return the remainder."""
        vars(self).update(zip(_TENSORS, tensors, strict=False), quantized_tensors=None)
        return list(tensors[len(_TENSORS) :])

    def clear(self) -> None:
        """Let go of the buffers."""
        self.prepare_for_saving()

    def _fields(self) -> dict[str, Any]:
        """The keywords that construct an equal object on the same buffers."""
        names = (*_TENSORS[1:], "num_tensors", "quantizer", "offsets", "scale_inv_offsets")
        names += ("columnwise_scale_inv_offsets", "row_scaled_nvfp4", "nvfp4_use_4over6", "nvfp4_e4m3_max")
        renamed = {"data": self.rowwise_data, "shapes": self.tensor_shapes}
        renamed["with_gemm_swizzled_scales"] = self._with_gemm_swizzled_scales  # type: ignore[assignment]
        return {name: getattr(self, name) for name in names} | renamed

    def copy(self) -> Self:
        """Another object on the same buffers."""
        result = type(self)(self.logical_shape, self.fake_dtype, **self._fields())
        result.quantized_tensors, result._quantizers = self.quantized_tensors, self._quantizers
        result._packed = self._packed
        return result

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        settings = f"num_tensors={self.num_tensors}, logical_shape={self.logical_shape}, dtype={self.fake_dtype}"
        return f"{type(self).__name__}({settings}, quantizer={self.quantizer})"

    @staticmethod
    def make_tensor_offsets(split_dims: Tensor, common_dim: int) -> Tensor:
        """Where each member's elements start, and where the last one's end."""
        return torch.cat([split_dims.new_zeros(1, dtype=torch.int64), split_dims.cumsum(0) * common_dim])

    @staticmethod
    def make_grouped_tensor_with_shapes(
        num_tensors: int,
        shapes: Sequence[Sequence[int]],
        quantizer: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> Any:
        """Uninitialized members of these shapes: a tensor, or a storage if the quantizer is `internal`."""
        shapes, device, dtype = _checked_shapes(num_tensors, shapes), resolve_device(device), dtype or torch.float32
        firsts, lasts = zip(*((*shape, 1)[:2] for shape in shapes), strict=True)
        starts = _starts([Array(shape, "") for shape in shapes])
        fields: dict[str, Any] = {"num_tensors": num_tensors, "shapes": shapes, "quantizer": quantizer}
        for name, sizes in (("first_dims", firsts), ("last_dims", lasts)):
            fields |= {name: torch.tensor(sizes, device=device)} if len(set(sizes)) > 1 else {}
        fields |= {
            "offsets": starts,
            "tensor_offsets": torch.tensor(starts, device=device) if len(set(shapes)) > 1 else None,
        }
        shape = sum(firsts), lasts[0]
        if "last_dims" in fields:
            shape = (1, starts[-1]) if "first_dims" in fields else (firsts[0], sum(lasts))
        if quantizer is None:
            fields["data"] = torch.empty(starts[-1], dtype=dtype, device=device)
        else:
            fields |= _allocate(quantizer, shapes, device)
        result = _kind(getattr(quantizer, "internal", False))(shape, dtype, **fields)
        result.quantized_tensors = result.split_into_quantized_tensors()
        return result

    @staticmethod
    def make_grouped_tensor(
        num_tensors: int,
        first_dims: Tensor | None,
        last_dims: Tensor | None,
        logical_first_dim: int,
        logical_last_dim: int,
        quantizer: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> Any:
        """Uninitialized members with sizes on the device. Quantized ones need those read back, to size their scales."""
        shape, dims = (logical_first_dim, logical_last_dim), {"first_dims": first_dims, "last_dims": last_dims}
        outline = GroupedTensorStorage(shape, dtype or torch.float32, num_tensors=num_tensors, **dims)  # type: ignore[arg-type]
        device = next((x.device for x in dims.values() if x is not None), None) if device is None else device
        if outline.all_same_shape():
            return outline.make_grouped_tensor_with_shapes(num_tensors, outline._shapes(), quantizer, device, dtype)
        sizes = [size if x is None else x for size, x in zip(shape, dims.values(), strict=True)]
        outline.tensor_offsets = outline.make_tensor_offsets(sizes[0] * sizes[1], 1)  # type: ignore[arg-type]
        fields, device = outline._fields(), resolve_device(device)
        if quantizer is None:
            fields["data"] = torch.empty(math.prod(shape), dtype=outline.fake_dtype, device=device)
        else:
            shapes = outline._shapes()
            fields |= {"quantizer": quantizer, "shapes": shapes, **_allocate(quantizer, shapes, device)}
        result = _kind(getattr(quantizer, "internal", False))(shape, outline.fake_dtype, **fields)
        result.quantized_tensors = None if quantizer is None else result.split_into_quantized_tensors()
        return result

    @staticmethod
    def make_grouped_tensor_from_rowwise_data(
        *,
        num_tensors: int,
        tensor_shape: Sequence[int],
        rowwise_data: Tensor,
        dtype: torch.dtype | None = None,
        internal: bool = False,
    ) -> Any:
        """Unquantized members of one shape, on the memory of `rowwise_data`."""
        shapes, count = (
            _checked_shapes(num_tensors, [tensor_shape] * num_tensors),
            num_tensors * math.prod(tensor_shape),
        )
        if rowwise_data.numel() != count or not rowwise_data.is_contiguous() or dtype not in (None, rowwise_data.dtype):
            raise ValueError(
                f"rowwise_data is {rowwise_data.dtype}{list(rowwise_data.shape)}; "
                f"accepted: {count} contiguous elements{f' of {dtype}' if dtype else ''}"
            )
        shape, data = (num_tensors * shapes[0][0], math.prod(shapes[0][1:])), rowwise_data.detach().view(-1)
        return _kind(internal)(shape, data.dtype, num_tensors=num_tensors, shapes=shapes, data=data)

    def _shapes(self) -> list[Shape]:
        if self.tensor_shapes is not None:
            return self.tensor_shapes
        if self.all_same_shape() and self.logical_shape[0] % self.num_tensors:
            raise ValueError(f"shape is {self.logical_shape}; accepted with no sizes: {self.num_tensors} equal parts")
        common = self.logical_shape[0] // (self.num_tensors if self.all_same_shape() else 1), self.logical_shape[1]
        dims = zip(common, (self.first_dims, self.last_dims), strict=True)
        sizes = [[size] * self.num_tensors if x is None else x.tolist() for size, x in dims]
        shapes = _checked_shapes(self.num_tensors, list(zip(*sizes, strict=True)))
        if sum(map(math.prod, shapes)) > math.prod(self.logical_shape):
            raise ValueError(f"the members have shapes {shapes}; accepted: those that fit in {self.logical_shape}")
        return shapes

    def _sides(self) -> list[str]:
        if not (sides := [side for side, names in BUFFERS.items() if getattr(self, names["data"]) is not None]):
            raise RuntimeError(f"this {type(self).__name__} holds no data")
        return sides

    def _maker(self, index: int = 0) -> Any:
        """A member's quantizer, in the layout that the scales have."""
        quantizer = self._quantizers[index] if self._quantizers else self.quantizer
        if bool(quantizer.optimize_for_gemm) != self._with_gemm_swizzled_scales:
            quantizer = quantizer.copy()
            quantizer.optimize_for_gemm = self._with_gemm_swizzled_scales
        return quantizer

    def _parts(self, attribute: str, arrays: Sequence[Array]) -> list[Tensor]:
        buffer, starts = getattr(self, attribute), _starts(arrays)
        if buffer is None or buffer.numel() < starts[-1]:
            found = "is None" if buffer is None else f"has {buffer.numel()} elements"
            raise ValueError(f"{attribute} {found}; accepted: the {starts[-1]} elements of all members")
        flat = buffer.view(-1) if buffer.element_size() > 1 else buffer.view(-1).view(torch.uint8)
        return [flat[a:b].view(array.shape) for (a, b), array in zip(itertools.pairwise(starts), arrays, strict=True)]

    def split_into_quantized_tensors(self) -> list[Any]:
        """The members, as views. With no quantizer they are ordinary tensors."""
        shapes, sides = self._shapes(), self._sides()
        if self.quantizer is None:
            return self._parts("rowwise_data", [Array(shape, "") for shape in shapes])
        if self._packed:
            from tek.pytorch.tensor.grouped_copies import unpacked_members  # which imports this module

            return unpacked_members(self, shapes)
        spec, members = self._maker()._spec(), [dict[str, Any]() for _ in shapes]
        for side in sides:
            layouts = [public_arrays(spec, shape, side) for shape in shapes]
            for name in layouts[0]:
                shares = name == "scale" and not spec.block and self.scale_inv is not None
                parts = self._parts(BUFFERS["row" if shares else side][name], [layout[name] for layout in layouts])
                for member, part in zip(members, parts, strict=True):
                    member.setdefault(side, {})[name] = part
        return [self._member(index, arrays, shapes[index]) for index, arrays in enumerate(members)]

    def _member(self, index: int, arrays: dict[str, dict[str, Tensor]], shape: Shape) -> Any:
        quantizer = self._maker(index)
        member = quantizer._wrap(arrays, shape, self.fake_dtype, quantizer.internal)
        member._quantizer = quantizer  # itself, so that the member follows a module's delayed scale
        return member

    def _members(self) -> list[Any]:
        return self.quantized_tensors or self.split_into_quantized_tensors()

    def quantize(self, tensors: Sequence[Tensor], noop_flag: Tensor | None = None) -> tuple[Any, ...]:
        """Overwrite each member with a tensor's values, unless `noop_flag` is not 0, and give the members."""
        if self._packed:
            raise RuntimeError("this tensor was made by group_quantize, which has to make it anew; accepted: another")
        members, given = self._members(), [tuple(x.shape) for x in tensors]
        if given != (wanted := [tuple(member.shape) for member in members]):
            raise ValueError(f"tensors has the shapes {given}; accepted: {wanted}")
        for x, member in zip(tensors, members, strict=True):
            if self.quantizer is not None:
                member.quantize_(x.detach(), noop_flag=noop_flag)
            else:
                member.copy_(x.detach() if noop_flag is None else member.where(noop_flag.reshape(()) != 0, x.detach()))
        return tuple(members)

    def _values_shape(self) -> Shape:
        """Members of one shape are stacked."""
        return (self.num_tensors, *self._shapes()[0]) if self.all_same_shape() else self.logical_shape

    def _dequantized(self, dtype: torch.dtype) -> Tensor:
        from tek.pytorch.tensor.grouped_copies import values_of  # which imports this module

        return values_of(self, dtype)

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """The values of all members as one ordinary tensor."""
        return self._dequantized(dtype or self.fake_dtype)

    def stacked(self) -> Tensor:
        """The same without autograd. Unquantized members are not copied."""
        return self._dequantized(self.fake_dtype)

    def quantize_(self, tensor: Tensor, *, noop_flag: Tensor | None = None) -> Self:
        """The inverse of `dequantize`."""
        if tensor.shape != self._values_shape():
            raise ValueError(f"tensor has shape {tuple(tensor.shape)}; accepted: {self._values_shape()}")
        shapes = self._shapes()
        if self.all_same_first_dim() and not self.all_same_shape():
            self.quantize(tensor.split([shape[1] for shape in shapes], 1), noop_flag)
            return self
        flat, starts = tensor.reshape(-1), itertools.pairwise(_starts([Array(shape, "") for shape in shapes]))
        self.quantize([flat[a:b].view(shape) for (a, b), shape in zip(starts, shapes, strict=True)], noop_flag)
        return self


def _kind(internal: bool) -> Any:
    from tek.pytorch.tensor.grouped_tensor import GroupedTensor  # which imports this module

    return GroupedTensorStorage if internal else GroupedTensor


def format_fields(quantizer: Any) -> dict[str, Any]:
    """The constructor's keywords that describe a quantizer's format."""
    spec: QuantSpec = quantizer._spec()
    nvfp4 = {"row_scaled_nvfp4": spec.row_scaled, "nvfp4_use_4over6": bool(spec.four_over_six)}
    return {"with_gemm_swizzled_scales": spec.swizzled, "nvfp4_e4m3_max": spec.scale_max, **nvfp4}


def _allocate(quantizer: Any, shapes: Sequence[Shape], device: torch.device) -> dict[str, Any]:
    """Each copy lies in one allocation, as the grouped GEMM reads it if no member needs padding."""
    if not quantizer._has_spec():
        return {}  # the constructor refuses it
    spec, fields = quantizer._spec(), format_fields(quantizer)
    for side in quantizer._options().sides:
        layouts = [public_arrays(spec, shape, side) for shape in shapes]
        starts = {name: _starts([layout[name] for layout in layouts]) for name in layouts[0]}
        pack = Pack({name: Array((starts[name][-1],), array.dtype) for name, array in layouts[0].items()})
        views = pack.views(torch.zeros(pack.nbytes, dtype=torch.uint8, device=device))
        fields |= {BUFFERS[side][name].replace("rowwise_", ""): view for name, view in views.items()}
        fields[f"{BUFFERS[side]['scale']}_offsets"] = starts["scale"]
    if not spec.block and "scale_inv" in fields and "columnwise_scale_inv" in fields:
        fields["columnwise_scale_inv"] = fields["scale_inv"]
    return fields
