"""A scaled and masked softmax along the keys, and its gradient.

`SOFTMAX`, with options `Softmax`, takes x [batch, heads, queries, keys] and perhaps a boolean `mask`, in which any of
the first three sizes may be 1 and True hides. It gives `out`, like x, with zeros in a row that is all hidden.
Given `grad` instead of a mask, x is that result, and `out` is the gradient of the logits.
"""

from tek_kernels.plan import Op
from tek_kernels.softmax.plan import Softmax, plan_softmax
from tek_kernels.softmax.reference import softmax

SOFTMAX = Op("softmax", plan_softmax, softmax)

__all__ = ["SOFTMAX", "Softmax"]
