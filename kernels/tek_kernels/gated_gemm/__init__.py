"""An MLP's first GEMM on per-tensor FP8, with its gated activation and that result's cast.

`GATED_GEMM`, with options `GatedGemm`, takes

    a_data, b_data    uint8[M, K] and uint8[2F, K]: FP8 codes, with K a multiple of 16 and F of 128
    a_scale, b_scale  float32[1]: their inverse scales

and the state of `quantize.producer`. It gives `x` = A·Bᵀ, which the backward pass needs, and the copies that
`ACTIVATION` would make of x. Products are summed as the tensor cores do, with no promotion to FP32.
"""

from tek_kernels.gated_gemm import reference
from tek_kernels.gated_gemm.options import GatedGemm
from tek_kernels.gated_gemm.plan import plan_gated_gemm
from tek_kernels.plan import Op

GATED_GEMM = Op("gated gemm", plan_gated_gemm, reference.gated_gemm)

__all__ = ["GATED_GEMM", "GatedGemm"]
