"""Quantize G groups at once, each as if it were a tensor of its own. `layout` says where the results lie.

`GROUPED_QUANTIZE`, with options `Quantize`, takes

    x, splits     [M, K] and its groups' sizes, int32 or int64 [G]; or x [G, N, K] alone; or `x.0`, `x.1`, ... [N, K]
    scale, amax   delayed scaling: float32[(G - 1)·stride + 1], with group g's at g·stride; amax is updated
    amax, amax_t  current scaling and NVFP4, optional: what `GROUPED_AMAX` gave, perhaps reduced over ranks
    seed          stochastic rounding: int32[2]. A group's `origin` is its first row in the spread matrix

and gives `row_*` and `col_*` for the arrays of `layout`, and `dbias` [G, K]. `GROUPED_AMAX` takes the same matrices.

`GROUPED_DEQUANTIZE`, with options `GroupedDequantize`, takes one copy's arrays, and `splits` if it is ragged. It gives
`values`, with an element for each code, and zeros where no group is.

`GROUPED_SUM`, with options `GroupedSum`, takes x, splits and optionally `probs` [M], which weights the rows, and gives
`dbias` [G, K].

`SCALED_ACTIVATION`, with options `ScaledActivate`, is `ACTIVATION` times `probs` [M]. It takes `splits`, and gives
ragged copies, `out` and `dbias` [G, ·]. Given `grad`, it produces the gradient of x, and also gives `dprobs`. Rows of
no group are zeros. With no `probs` they are 1, and with no `splits` all rows are one group, which is not quantized.

No op takes more than five launches, whatever G is.
"""

from tek_kernels.grouped_quantize import plan, reference
from tek_kernels.grouped_quantize.options import GroupedDequantize, GroupedSum, ScaledActivate
from tek_kernels.plan import Op

GROUPED_AMAX = Op("grouped_amax", plan.plan_amax, reference.measure)
GROUPED_QUANTIZE = Op("grouped_quantize", plan.plan_quantize, reference.quantize)
GROUPED_DEQUANTIZE = Op("grouped_dequantize", plan.plan_dequantize, reference.dequantize)
GROUPED_SUM = Op("grouped_sum", plan.plan_sum, reference.column_sums)
SCALED_ACTIVATION = Op("scaled_activation", plan.plan_activation, reference.scaled_activation)

__all__ = [
    "GROUPED_AMAX",
    "GROUPED_DEQUANTIZE",
    "GROUPED_QUANTIZE",
    "GROUPED_SUM",
    "SCALED_ACTIVATION",
    "GroupedDequantize",
    "GroupedSum",
    "ScaledActivate",
]
