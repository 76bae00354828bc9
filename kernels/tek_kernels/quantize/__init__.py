"""Quantize a matrix under any recipe: both copies, amax and the bias gradient in one pass.

`QUANTIZE`, with options `Quantize`, takes

    x        [M, K] float32, bfloat16 or float16
    scale    float32[1]  delayed scaling: the scale to cast with
    amax     float32[1]  delayed scaling: updated to max(amax, max|x|)
    amax, amax_t         current scaling and NVFP4, optional: what `AMAX` gave, perhaps reduced over ranks
    seed     int32[2]    stochastic rounding: the key
    origin   int32[2]    stochastic rounding, optional: where a shard starts in the whole matrix, in multiples of 16

and gives `row_*` and `col_*` for the arrays of `layout.copy_arrays`, and `dbias` [K], the column sums of x.

`AMAX`, with the same options, takes x and gives `amax`, and `amax_t` if the column copy has its own.

Other ops end in the same store: see `producer`.
"""

from tek_kernels.plan import Op
from tek_kernels.quantize import reference
from tek_kernels.quantize.options import Output, Quantize
from tek_kernels.quantize.plan import plan_amax, plan_quantize

AMAX = Op("amax", plan_amax, reference.measure)
QUANTIZE = Op("quantize", plan_quantize, reference.quantize)

__all__ = ["AMAX", "QUANTIZE", "Output", "Quantize"]
