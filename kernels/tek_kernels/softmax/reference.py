"""The definition of the softmax and of its gradient."""

import math

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.softmax.plan import Softmax


def softmax(xp: Arrays, options: Softmax, x: Tensor, mask: Tensor = None, grad: Tensor = None) -> dict[str, Tensor]:
    values, (queries, keys) = xp.astype(x, "float32"), x.shape[2:]
    if grad is not None:
        dp = xp.astype(grad, "float32")
        values = values * (dp - (values * dp).sum(-1)[..., None]) * options.scale
    elif keys:
        scores = values * options.scale if mask is None else xp.where(mask, -math.inf, values * options.scale)
        if options.causal:
            scores = xp.where(xp.arange(keys) > xp.arange(queries)[:, None], -math.inf, scores)
        top = xp.lib.amax(scores, -1)[..., None]
        weights = xp.exp(scores - xp.where(top == -math.inf, 0.0, top))
        total = weights.sum(-1)[..., None]
        values = weights / xp.where(total == 0, 1.0, total)
    return {"out": xp.astype(values, xp.dtype_name(x))}
