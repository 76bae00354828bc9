"""The public quantizer that does what a spec says."""

from typing import Any

import torch
from torch import Tensor

from tek.pytorch.constants import FORMAT_NAMES
from tek.pytorch.tensor.float8_blockwise_tensor import Float8BlockQuantizer
from tek.pytorch.tensor.float8_tensor import Float8CurrentScalingQuantizer, Float8Quantizer
from tek.pytorch.tensor.mxfp8_tensor import MXFP8Quantizer
from tek.pytorch.tensor.nvfp4_tensor import NVFP4Quantizer
from tek.pytorch.tensor.quantizer import Quantizer
from tek_kernels.spec import QuantSpec

_DTYPES = {name: dtype for dtype, name in FORMAT_NAMES.items()}


def quantizer_for(spec: QuantSpec, device: torch.device | None = None, state: tuple[Tensor, ...] = ()) -> Quantizer:
    """It makes both copies, with unswizzled scales. Delayed scaling needs `state`: a scale and an amax."""
    dtype = _DTYPES[spec.fmt]
    rounding: dict[str, Any] = {"force_pow_2_scales": spec.pow2, "amax_epsilon": spec.epsilon}
    if spec.scaling == "delayed":
        return Float8Quantizer(state[0], state[1], dtype)
    if spec.scaling == "current":
        return Float8CurrentScalingQuantizer(dtype, device, **rounding)
    if spec.scaling == "block":
        return Float8BlockQuantizer(dtype, rowwise=True, columnwise=True, block_scaling_dim=1 + spec.square, **rounding)
    if spec.scaling == "mx":
        return MXFP8Quantizer(dtype, with_2d_quantization=spec.square)
    return NVFP4Quantizer(
        with_rht=spec.hadamard,
        with_post_rht_amax=spec.hadamard,
        with_2d_quantization=spec.square,
        stochastic_rounding=spec.stochastic,
        row_scaled_nvfp4=spec.row_scaled,
        nvfp4_use_4over6=bool(spec.four_over_six),
        nvfp4_e4m3_max=spec.scale_max,
        nvfp4_4over6_err_mode=spec.four_over_six.upper() or "MAE",
        with_random_sign_mask=bool(spec.signs),
    )
