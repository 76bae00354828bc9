"""Cross entropy over an array namespace."""

import math
from typing import Any

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.cross_entropy.options import CrossEntropy
from tek_kernels.formats import FP32_MAX


def _labels(xp: Arrays, options: CrossEntropy, target: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """Each row's label, and whether the row counts. It is `vocab` in another shard, and -1 outside the vocabulary."""
    own = target - options.shard * vocab
    label = xp.where((own >= 0) & (own < vocab), own, vocab)
    return xp.where((target >= 0) & (target < options.shards * vocab), label, -1), target != options.ignore_idx


def _stats(xp: Arrays, options: CrossEntropy, logits: Tensor, label: Tensor) -> tuple[Tensor, ...]:
    (rows, vocab), x = logits.shape, xp.astype(logits, "float32")
    largest = xp.lib.amax(x, 1)
    largest = xp.where(largest == -math.inf, -FP32_MAX, largest)  # a shard may be masked whole
    total = xp.exp(x - largest[:, None]).sum(1)
    picked = xp.where(label < 0, math.nan, xp.where(label == vocab, 0.0, x[xp.arange(rows), label % vocab]))
    average = (x * (1 / (options.shards * vocab))).sum(1) if options.label_smoothing else xp.zeros_like(total)
    return largest, total, picked, average


def loss(xp: Arrays, options: CrossEntropy, logits: Tensor, target: Tensor, stats: Tensor = None) -> dict[str, Any]:
    smoothing, (label, counts) = options.label_smoothing, _labels(xp, options, target, logits.shape[1])
    largest, total, picked, average = _stats(xp, options, logits, label) if stats is None else stats.T
    losses = xp.log(total) + (1 - smoothing) * (largest - picked) + smoothing * (largest - average)
    losses = xp.where(counts, losses, 0.0)
    found = {"stats": xp.where(counts[:, None], xp.stack((largest, total, picked, average), 1), 0.0)}
    found = found if stats is None else {}
    if not options.mean:
        return found | {"loss": losses}
    counted = xp.astype(counts.sum(), "int32").reshape(1)
    return found | {"loss": losses.sum() / xp.astype(counted + (counted == 0), "float32"), "counted": counted}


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
    surplus = xp.exp(xp.astype(logits, "float32") - stats[:, :1]) / stats[:, 1:2] - smoothing / (options.shards * vocab)
    surplus = xp.where(xp.arange(vocab)[None, :] == label[:, None], surplus - (1 - smoothing), surplus)
    result = xp.astype(xp.where(counts[:, None], surplus * weight[:, None], 0.0), xp.dtype_name(logits))
    return {"logits" if options.overwrite else "gradient": result}
