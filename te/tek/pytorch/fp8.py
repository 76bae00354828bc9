"""TE's older path to `tek.pytorch.quantization`."""

import warnings

from tek.pytorch.quantization import (
    FP8GlobalStateManager,
    check_fp8_block_scaling_support,
    check_fp8_support,
    check_mxfp8_support,
    check_nvfp4_support,
    fp8_autocast,
    fp8_model_init,
)
from tek.pytorch.quantization import get_default_recipe as get_default_fp8_recipe

__all__ = [
    "FP8GlobalStateManager",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_fp8_recipe",
]

warnings.warn("tek.pytorch.fp8 is deprecated: use tek.pytorch.quantization", DeprecationWarning, stacklevel=2)
