"""LayerNorm and RMSNorm along the rows of a matrix.

`NORM`, with options `Normalize`, takes x [M, K], `gamma` [K] and, for LayerNorm, `beta` [K]. It produces the normalized
matrix (`quantize.producer` says what becomes of it), and gives `stats`, float32 [1 or 2, M]: each row's reciprocal
deviation and, for LayerNorm, its mean.

`NORM_GRADIENT`, with options `NormGradient`, takes x, `grad`, `gamma`, `stats` and optionally `residual`, another
gradient of x to add. It gives `dx` and, if asked, `dgamma` and `dbeta`.
"""

from tek_kernels.norm import reference
from tek_kernels.norm.options import MAX_WIDTH, Norm, Normalize, NormGradient
from tek_kernels.norm.plan import plan_gradient, plan_norm
from tek_kernels.plan import Op

NORM = Op("norm", plan_norm, reference.normalize)
NORM_GRADIENT = Op("norm gradient", plan_gradient, reference.gradient)

__all__ = ["MAX_WIDTH", "NORM", "NORM_GRADIENT", "Norm", "NormGradient", "Normalize"]
