"""Dropout, with a residual added in the same pass.

`DROPOUT`, with options `Dropout`, takes x [M, K], `seed` int32[2] and optionally `residual` [M, K], and gives `out`.
The mask depends on the seed and each element's place alone, so the same call on a gradient is the backward pass.
"""

from tek_kernels.dropout.plan import Dropout, plan_dropout
from tek_kernels.dropout.reference import drop
from tek_kernels.plan import Op

DROPOUT = Op("dropout", plan_dropout, drop)

__all__ = ["DROPOUT", "Dropout"]
