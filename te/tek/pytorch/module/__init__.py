"""TE's modules."""

from tek.pytorch.module.layernorm_linear import LayerNormLinear
from tek.pytorch.module.layernorm_mlp import LayerNormMLP
from tek.pytorch.module.linear import Linear
from tek.pytorch.module.normalization import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "LayerNormLinear", "LayerNormMLP", "Linear", "RMSNorm"]
