"""The basic ops."""

from tek.pytorch.ops.basic.activation import (
    GEGLU,
    GELU,
    GLU,
    QGEGLU,
    QGELU,
    ReGLU,
    ReLU,
    ScaledSReLU,
    SiLU,
    SReGLU,
    SReLU,
)
from tek.pytorch.ops.basic.add_extra_input import AddExtraInput
from tek.pytorch.ops.basic.all_gather import AllGather
from tek.pytorch.ops.basic.all_reduce import AllReduce
from tek.pytorch.ops.basic.basic_linear import BasicLinear
from tek.pytorch.ops.basic.bias import Bias
from tek.pytorch.ops.basic.constant_scale import ConstantScale
from tek.pytorch.ops.basic.dropout import Dropout
from tek.pytorch.ops.basic.grouped_linear import GroupedLinear, is_op_fuser_grouped_tensor_path_supported
from tek.pytorch.ops.basic.identity import Identity
from tek.pytorch.ops.basic.l2normalization import L2Normalization
from tek.pytorch.ops.basic.layer_norm import LayerNorm
from tek.pytorch.ops.basic.make_extra_output import MakeExtraOutput
from tek.pytorch.ops.basic.quantize import Quantize
from tek.pytorch.ops.basic.reduce_scatter import ReduceScatter
from tek.pytorch.ops.basic.reshape import Reshape
from tek.pytorch.ops.basic.rmsnorm import RMSNorm
from tek.pytorch.ops.basic.swiglu import ClampedSwiGLU, ScaledClampedQGeGLU, ScaledSwiGLU, SwiGLU

__all__ = [
    "GEGLU", "GELU", "GLU", "QGEGLU", "QGELU", "AddExtraInput", "AllGather", "AllReduce", "BasicLinear", "Bias",
    "ClampedSwiGLU", "ConstantScale", "Dropout", "Identity", "L2Normalization", "LayerNorm", "MakeExtraOutput",
    "Quantize", "RMSNorm", "ReGLU", "ReLU", "ReduceScatter", "Reshape", "SReGLU", "SReLU", "SiLU", "SwiGLU",
    "GroupedLinear", "ScaledClampedQGeGLU", "ScaledSReLU", "ScaledSwiGLU", "is_op_fuser_grouped_tensor_path_supported",
]  # fmt: skip
