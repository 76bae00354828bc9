"""Quantizers and quantized tensors, as pytrees."""

from tek.jax.quantize.factory import QuantizerFactory
from tek.jax.quantize.grouped import GroupedScaledTensor1x
from tek.jax.quantize.helper import (
    NVTE_FP8_COLLECTION_NAME,
    autocast,
    fp8_autocast,
    get_global_quantize_recipe,
    get_supported_quantization_recipes,
    is_fp8_available,
    is_scaling_mode_supported,
    update_collections,
)
from tek.jax.quantize.misc import QuantizeLayout, TensorUsage
from tek.jax.quantize.quantizer import Quantizer, QuantizerSet, noop_quantizer_set
from tek.jax.quantize.scaling_modes import ScalingMode
from tek.jax.quantize.tensor import NoScaleTensor, ScaledTensor, ScaledTensor1x, ScaledTensor2x

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "GroupedScaledTensor1x",
    "NoScaleTensor",
    "QuantizeLayout",
    "Quantizer",
    "QuantizerFactory",
    "QuantizerSet",
    "ScaledTensor",
    "ScaledTensor1x",
    "ScaledTensor2x",
    "ScalingMode",
    "TensorUsage",
    "autocast",
    "fp8_autocast",
    "get_global_quantize_recipe",
    "get_supported_quantization_recipes",
    "is_fp8_available",
    "is_scaling_mode_supported",
    "noop_quantizer_set",
    "update_collections",
]
