"""FP8 with one scale per tensor."""

import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor

from tek.pytorch.arrays import arrays_on
from tek.pytorch.constants import FORMAT_NAMES, DType, quantized_dtype
from tek.pytorch.device import resolve_device
from tek.pytorch.tensor.base import QuantizedTensor, plain
from tek.pytorch.tensor.quantizer import Quantizer
from tek.pytorch.tensor.storage import QuantizedTensorStorage, Shape
from tek_kernels.quantize import Quantize
from tek_kernels.quantize.reference import scale_from_amax
from tek_kernels.spec import QuantSpec


class Float8TensorStorage(QuantizedTensorStorage):
    """`_data`, its `_transpose`, and the `_scale_inv` of both."""

    _COPIES: ClassVar = {
        "row": {"data": "_data", "scale": "_scale_inv"},
        "col": {"data": "_transpose", "scale": "_scale_inv"},
    }
    _SETTINGS = ("fp8_dtype",)
    _KEYWORDS: ClassVar = {"_scale_inv": "fp8_scale_inv", "_transpose": "data_transpose"}

    def __init__(
        self,
        *,
        data: Tensor | None,
        fp8_scale_inv: Tensor,
        fp8_dtype: DType,
        fake_dtype: torch.dtype | None = None,
        data_transpose: Tensor | None = None,
        quantizer: Quantizer | None = None,
    ) -> None:
        self._data, self._transpose, self._scale_inv = data, data_transpose, fp8_scale_inv
        self._fp8_dtype = quantized_dtype("fp8_dtype", fp8_dtype)
        self._fake_dtype, self._quantizer = fake_dtype, quantizer

    def _spec(self) -> QuantSpec:
        return QuantSpec("current", FORMAT_NAMES[self._fp8_dtype])

    def _derive(self, side: str) -> None:
        setattr(self, self._COPIES[side]["data"], self._transposed(side))

    @property
    def _transpose_invalid(self) -> bool:
        """A transpose is dropped rather than kept stale."""
        return self._transpose is None

    @_transpose_invalid.setter
    def _transpose_invalid(self, invalid: bool) -> None:
        if invalid and self._data is not None:
            self._transpose = None

    def _create_transpose(self) -> None:
        self._derive("col")

    def _reset_caches(self) -> None:
        self._transpose_invalid = True

    remove_caches = _reset_caches


class Float8Tensor(QuantizedTensor, Float8TensorStorage):
    """Per-tensor FP8 as a tensor."""

    @classmethod
    def make_like(
        cls,
        tensor: QuantizedTensor,
        *,
        shape: Shape | None = None,
        dtype: torch.dtype | None = None,
        requires_grad: bool = False,
        data: Tensor | None = None,
        **fields: Any,
    ) -> Any:
        """The old transpose is kept unless `data` or `data_transpose` is given. The latter may be given as None."""
        if data is not None:
            fields = {"data": data, "data_transpose": None, **fields}
        return super().make_like(tensor, shape=shape, dtype=dtype, requires_grad=requires_grad, **fields)


def _show_keyword(function: Any, name: str) -> None:
    """Put in a signature one of its `**` keywords, for which None is not the same as leaving it out."""
    *named, rest = (signature := inspect.signature(function)).parameters.values()
    keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
    function.__signature__ = signature.replace(parameters=[*named, keyword, rest])


_show_keyword(vars(Float8Tensor)["make_like"].__func__, "data_transpose")


class _PerTensorQuantizer(Quantizer):
    _TENSOR, _STORAGE = Float8Tensor, Float8TensorStorage

    def __init__(self, scale: Tensor, amax: Tensor, fp8_dtype: DType, rowwise: bool, columnwise: bool) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        for name, value in (("scale", scale), ("amax", amax)):
            if not isinstance(value, Tensor) or value.dtype is not torch.float32 or value.numel() != 1:
                raise ValueError(f"{name} is {value!r}; accepted: a float32 tensor with one element")
        self.scale, self.amax, self.dtype = scale, amax, quantized_dtype("fp8_dtype", fp8_dtype)

    def _settings(self) -> dict[str, Any]:
        return {"fp8_dtype": self.dtype}

    def create_tensor_from_data(
        self, data: Tensor, fake_dtype: torch.dtype = torch.float32, requires_grad: bool = False, internal: bool = False
    ) -> Any:
        """Wrap bytes that were cast with this quantizer's `scale`."""
        arrays = {"row": {"data": data.view(torch.uint8), "scale": self.scale.reshape(1).reciprocal().to(data.device)}}
        result = self._wrap(arrays, data.shape, fake_dtype, internal)
        return result if internal else result.requires_grad_(requires_grad)


class Float8Quantizer(_PerTensorQuantizer):
    """Casts with a given `scale`, and raises `amax` to the largest magnitude that it has seen."""

    def __init__(
        self, scale: Tensor, amax: Tensor, fp8_dtype: DType, *, rowwise: bool = True, columnwise: bool = True
    ) -> None:
        super().__init__(scale, amax, fp8_dtype, rowwise, columnwise)

    def _spec(self) -> QuantSpec:
        return QuantSpec("delayed", FORMAT_NAMES[self.dtype])

    def _state(self, options: Quantize, x: Tensor) -> dict[str, Tensor]:
        return {"scale": self.scale.view(1), "amax": self.amax.view(1)}

    def calibrate(self, tensor: Tensor) -> None:
        if tensor.numel():
            self.amax.copy_(torch.maximum(self.amax, plain(tensor, "tensor").detach().abs().max().float()))


class Float8CurrentScalingQuantizer(_PerTensorQuantizer):
    """Measures amax, then casts. `amax` and `scale` hold those of the last tensor; `use_existing_amax` reads `amax`."""

    def __init__(
        self,
        fp8_dtype: DType,
        device: torch.device | str | None,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        use_existing_amax: bool = False,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
        scale: Tensor | None = None,
        amax: Tensor | None = None,
    ) -> None:
        place: dict[str, Any] = {"dtype": torch.float32, "device": resolve_device(device)}
        scale = torch.ones(1, **place) if scale is None else scale
        super().__init__(scale, torch.zeros(1, **place) if amax is None else amax, fp8_dtype, rowwise, columnwise)
        self.use_existing_amax = use_existing_amax
        self.with_amax_reduction, self.amax_reduction_group = with_amax_reduction, amax_reduction_group
        self.force_pow_2_scales, self.amax_epsilon = force_pow_2_scales, amax_epsilon
        self._spec()

    def _spec(self) -> QuantSpec:
        fmt = FORMAT_NAMES[self.dtype]
        return QuantSpec("current", fmt, pow2=bool(self.force_pow_2_scales), epsilon=float(self.amax_epsilon))

    def _state(self, options: Quantize, x: Tensor) -> dict[str, Tensor]:
        if self.use_existing_amax:
            return {"amax": self._reduced(self.amax.view(1).to(x.device))}
        amax = self._measure(options, x)["amax"]
        self.amax.view(1).copy_(amax)
        return {"amax": amax}

    def update_quantized(self, src: Tensor, dst: Any, *, noop_flag: Tensor | None = None) -> Any:
        before = (
            [] if noop_flag is None else [(x, x.clone(), noop_flag.reshape(()) != 0) for x in (self.scale, self.amax)]
        )
        super().update_quantized(src, dst, noop_flag=noop_flag)
        for state, old, skipped in before:
            state.copy_(old.where(skipped, state))
        return dst

    def quantize_impl(self, tensor: Tensor) -> Any:
        result = super().quantize_impl(tensor)
        self.scale.view(1).copy_(scale_from_amax(arrays_on(self.amax.device), self._spec(), self.amax.view(1)))
        return result
