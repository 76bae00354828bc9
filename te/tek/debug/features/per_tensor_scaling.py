"""`PerTensorScaling`."""

from typing import Any

import torch
from torch import Tensor

from tek.debug.features.api import Answer, Config, TEConfigAPIMapper, api_method
from tek.debug.pytorch.statistics import fp8_type, skip
from tek.pytorch.constants import DType
from tek.pytorch.tensor import Float8CurrentScalingQuantizer
from tek.pytorch.tensor.base import plain


def per_tensor_cast(tensor: Tensor, fp8_dtype: DType, out: Any = None) -> Any:
    """A `Float8Tensor` scaled by the tensor's own amax; or None, having overwritten `out`."""
    tensor = plain(tensor, "tensor")
    result = Float8CurrentScalingQuantizer(fp8_dtype, tensor.device).quantize(tensor, out=out)
    return result if out is None else None


class PerTensorScaling(TEConfigAPIMapper):
    """Casts the listed `tensors` of the listed `gemms` with current scaling, whatever the recipe."""

    @api_method
    def fp8_gemm(self, config: Config, layer_name: str, gemm: str, iteration: int) -> Answer:
        """No layer makes this call."""
        return False, None

    @api_method
    def modify_tensor_enabled(
        self, config: Config, layer_name: str, tensor_name: str, gemm: str, iteration: int
    ) -> Answer:
        if unknown := sorted(config.keys() - {"gemm", "tensor", "enabled"}):
            raise ValueError(f"PerTensorScaling has the key {unknown[0]!r}; accepted: enabled, gemms, tensors")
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
        out: Any = None,
        dtype: torch.dtype | None = None,
    ) -> Any:
        if default_quantizer is None:
            skip(self, layer_name, tensor_name, "it is not quantized")
            return tensor
        return per_tensor_cast(tensor, fp8_type(default_quantizer), out)
