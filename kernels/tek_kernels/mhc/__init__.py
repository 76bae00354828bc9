"""Manifold-constrained hyper-connections (mHC, arXiv:2512.24880): four residual streams, mixed anew for each token.

Each op takes options `Mix`. Given the gradients of its results, named `d` and the result's name, it gives those of its
inputs instead, named likewise. Any array may be of any float type, and all arithmetic is in FP32.

    PROJECTION  x [M, K], phi [24, K], optional weight [K]    h [M, 32] = x·(phi ∘ weight)ᵀ and zeros; ms = mean x²
    SCALE       h, ms [M], alpha [3], beta [24]               z = h·alpha/√(ms + ε) + beta, as
                                                              pre [M, 4] = sigmoid, post = 2·sigmoid, res [M, 16] = z
    SINKHORN    res [M, 16]                                   out: exp(res), with rows then columns normalized, in turns
    AGGREGATE   x [M, C, 4], pre                              out [M, C] = x·pre
    EXPAND      x, f [M, C], optional bias [C], post, res     out [M, C, 4] = (f + bias) ⊗ post + x·res

Three gradients of x meet. Given `total`, an array like x of any float type, `EXPAND` overwrites it with its own and
`AGGREGATE` adds to it, and neither gives `dx`. `PROJECTION` adds it to `dx`. `EXPAND` gives no gradient of the bias,
which is the column sums of `df`.
"""

from tek_kernels.mhc import plan, reference
from tek_kernels.mhc.options import MIXES, PADDED, STREAMS, Mix
from tek_kernels.plan import Op

PROJECTION = Op("mhc projection", plan.projection, reference.projection)
SCALE = Op("mhc scale", plan.scale, reference.scale)
SINKHORN = Op("mhc sinkhorn", plan.sinkhorn, reference.sinkhorn)
AGGREGATE = Op("mhc aggregate", plan.aggregate, reference.aggregate)
EXPAND = Op("mhc expand", plan.expand, reference.expand)

__all__ = ["AGGREGATE", "EXPAND", "MIXES", "PADDED", "PROJECTION", "SCALE", "SINKHORN", "STREAMS", "Mix"]
