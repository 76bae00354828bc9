"""`FakeQuant`."""

from typing import Any

import torch
from torch import Tensor

from tek.debug.features.api import Answer, Config, TEConfigAPIMapper, api_method
from tek.debug.pytorch.statistics import new_quantizer
from tek.pytorch.constants import DType
from tek.pytorch.tensor.base import plain

_FORMATS = {
    "FP8E4M3": ("fp8_current_scaling", DType.kFloat8E4M3),
    "FP8E5M2": ("fp8_current_scaling", DType.kFloat8E5M2),
    "MXFP8E4M3": ("mxfp8", DType.kFloat8E4M3),
    "MXFP8E5M2": ("mxfp8", DType.kFloat8E5M2),
}


def fake_quantize(tensor: Tensor, fp8_format: str, out: Tensor | None = None) -> Tensor | None:
    """The values that `tensor` has in a format, in its own type; or None, having written them to `out`."""
    if not isinstance(fp8_format, str) or fp8_format not in _FORMATS:
        raise ValueError(f"fp8_format is {fp8_format!r}; accepted: {', '.join(_FORMATS)}")
    tensor = plain(tensor, "tensor")
    values = new_quantizer(*_FORMATS[fp8_format], tensor.device, "row")(tensor).dequantize()
    if out is None:
        return values
    out.copy_(values)
    return None


class FakeQuant(TEConfigAPIMapper):
    """Runs the listed `gemms` in high precision, with the listed `tensors` rounded to `quant_format`.

    The formats are FP8E4M3 and FP8E5M2, scaled by the tensor's amax, and MXFP8E4M3 and MXFP8E5M2.
    """

    @api_method
    def fp8_gemm_enabled(self, config: Config, layer_name: str, gemm: str, iteration: int) -> Answer:
        return False, None

    @api_method
    def modify_tensor_enabled(
        self, config: Config, layer_name: str, tensor_name: str, gemm: str, iteration: int
    ) -> Answer:
        if (given := config.get("quant_format")) not in tuple(_FORMATS):
            raise ValueError(f"quant_format is {given!r}; accepted: {', '.join(_FORMATS)}")
        return True, None

    @api_method
    def modify_tensor(
        self,
        config: Config,
        layer_name: str,
        gemm: str,
        tensor_name: str,
        tensor: Tensor,
        iteration: int,
        default_quantizer: Any,
        out: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor | None:
        values = fake_quantize(tensor, config.get("quant_format", ""), out)
        return values if values is None or dtype is None else values.to(dtype)
