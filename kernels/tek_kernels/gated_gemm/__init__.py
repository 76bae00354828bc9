"""An FP8 GEMM of an MLP, with the gated activation that follows it and that result's cast.

`GATED_GEMM`, with options `GatedGemm`, takes

    a_data, b_data    uint8[M, K] and uint8[N, K]: FP8 codes, with K a multiple of 16
    a_scale, b_scale  their inverse scales, as `layout.copy_arrays` lays them out

and the state of `quantize.producer`. With N = 2F, it gives `x` = A·Bᵀ, which the backward pass needs, and the copies
that `ACTIVATION` would make of x. Given `x` [M, 2F], with N = F, A·Bᵀ is the activation's gradient instead, and it
gives the copies of the gradient of x. F is a multiple of 128.

Forward with per-tensor scales, products are summed as the tensor cores do. Otherwise each 128 are added up in FP32.
"""

from tek_kernels.gated_gemm import reference
from tek_kernels.gated_gemm.options import GatedGemm
from tek_kernels.gated_gemm.plan import plan_gated_gemm
from tek_kernels.plan import Op

GATED_GEMM = Op("gated gemm", plan_gated_gemm, reference.gated_gemm)

__all__ = ["GATED_GEMM", "GatedGemm"]
