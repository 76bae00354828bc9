"""Cross entropy over an array namespace."""

import math
from typing import Any

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.cross_entropy.options import CrossEntropy


def _labels(xp: Arrays, options: CrossEntropy, target: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """Each row's label, which is -1 if it is outside the vocabulary, and whether the row counts."""
    return xp.where((target >= 0) & (target < vocab), target, -1), target != options.ignore_idx


def loss(xp: Arrays, options: CrossEntropy, logits: Tensor, target: Tensor) -> dict[str, Any]:
    (rows, vocab), smoothing = logits.shape, options.label_smoothing
    x, (label, counts) = xp.astype(logits, "float32"), _labels(xp, options, target, vocab)
    largest = xp.lib.amax(x, 1)
    total = xp.exp(x - largest[:, None]).sum(1)
    picked = xp.where(label < 0, math.nan, x[xp.arange(rows), label])
    average = (x * (1 / vocab)).sum(1) if smoothing else xp.zeros_like(total)
    losses = xp.log(total) + (1 - smoothing) * (largest - picked) + smoothing * (largest - average)
    losses = xp.where(counts, losses, 0.0)
    stats = xp.where(counts[:, None], xp.stack((largest, total, picked, average), 1), 0.0)
    if not options.mean:
        return {"stats": stats, "loss": losses}
    counted = xp.astype(counts.sum(), "int32").reshape(1)
    return {"stats": stats, "loss": losses.sum() / xp.astype(counted + (counted == 0), "float32"), "counted": counted}


def gradient(
    xp: Arrays,
    options: CrossEntropy,
    logits: Tensor,
    target: Tensor,
    stats: Tensor,
    upstream: Tensor,
    counted: Tensor = None,
) -> dict[str, Any]:
    vocab, smoothing = logits.shape[1], options.label_smoothing
    label, counts = _labels(xp, options, target, vocab)
    weight = xp.where(label < 0, math.nan, upstream / xp.astype(counted, "float32") if options.mean else upstream)
    surplus = xp.exp(xp.astype(logits, "float32") - stats[:, :1]) / stats[:, 1:2] - smoothing / vocab
    surplus = xp.where(xp.arange(vocab)[None, :] == label[:, None], surplus - (1 - smoothing), surplus)
    result = xp.astype(xp.where(counts[:, None], surplus * weight[:, None], 0.0), xp.dtype_name(logits))
    return {"logits" if options.overwrite else "gradient": result}
