"""A linear layer's three GEMMs for G experts at once, with the split sizes on the device.

`GROUPED_GEMM`, with options `GroupedGemm`, has three forms. The rows of x[M, K] and g[M, N] are G consecutive groups,
and w is [G, N, K].

    form      a                  b                  out
    forward   x, its row copy    w, its row copy    [M, N]
    dgrad     g, its row copy    w, its col copy    [M, K]
    wgrad     g, its col copy    x, its col copy    [G, N, K]

Copies lie as `grouped_quantize.layout` says, and unquantized operands as they are. The inputs are

    a_data, a_scale, a_amax, b_data, b_scale, b_amax    as `operand_arrays` gives them
    splits        int32 or int64 [G]: the groups' sizes
    bias          optional, not for wgrad: [G, columns of out]
    bias_scale    optional: [M], which multiplies each row's bias
    out           optional: written, or with `accumulate` added to, in place

An unquantized w may be G arrays, `b_data.0` and so on, and so may wgrad's `out`. The product is zero in rows past the
last group, and for an empty group's weight. It takes one launch, but for MXFP8 and NVFP4 on Hopper: see `widening`.
"""

from tek_kernels.grouped_gemm import reference
from tek_kernels.grouped_gemm.options import GroupedGemm, operand_arrays
from tek_kernels.grouped_gemm.plan import plan_grouped_gemm
from tek_kernels.plan import Op

GROUPED_GEMM = Op("grouped gemm", plan_grouped_gemm, reference.grouped_gemm)

__all__ = ["GROUPED_GEMM", "GroupedGemm", "operand_arrays"]
