"""Softmax cross entropy with label smoothing: one pass over the logits forward, and one backward.

`CROSS_ENTROPY`, with options `CrossEntropy`, takes

    logits     [M, V] float32, bfloat16 or float16
    target     [M] int32 or int64

and gives

    loss       float32[M], or float32[1] for the mean over the targets that are not ignored, or 0 if all are
    stats      float32[M, 4]: each row's largest logit, its Σ exp(x - largest), its target's logit, and its mean logit
    counted    int32[1]: with `mean`, how many targets are not ignored

`CROSS_ENTROPY_GRADIENT` takes all five, with the loss's gradient as `upstream` in place of `loss`. It gives `gradient`
or, with `overwrite`, updates `logits`.

An ignored row is never read: its loss and gradient are zero. Any other target outside the vocabulary makes both NaN.

The loss and the gradient see the rest of a row only through `stats`. For a shard of the vocabulary, the last two fields
are its parts of sums over all shards. Given the `stats` of all shards combined, `CROSS_ENTROPY` reads no logit, and
gives the others.
"""

from tek_kernels.cross_entropy import reference
from tek_kernels.cross_entropy.options import CrossEntropy
from tek_kernels.cross_entropy.plan import plan_gradient, plan_loss
from tek_kernels.plan import Op

CROSS_ENTROPY = Op("cross entropy", plan_loss, reference.loss)
CROSS_ENTROPY_GRADIENT = Op("cross entropy gradient", plan_gradient, reference.gradient)

__all__ = ["CROSS_ENTROPY", "CROSS_ENTROPY_GRADIENT", "CrossEntropy"]
