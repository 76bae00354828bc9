"""Cross entropy and its gradient, against an FP64 model."""

import numpy as np
import pytest

from tek_kernels.arrays import NUMPY
from tek_kernels.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_GRADIENT, CrossEntropy
from tek_kernels.hardware import ARCHITECTURES
from tek_kernels.plan import Array
from tek_validation.parity.budgets import ROUNDOFF
from tek_validation.parity.catalogue import case
from tek_validation.suites.test_compile import LOCAL, expect_builds

#: (options, rows, vocabulary, type, the targets' type)
SMOOTHED = CrossEntropy(0.1), 9, 8301, "bfloat16", "int64"
PROBLEMS = {
    "smoothed": SMOOTHED,
    "mean-overwrite": (CrossEntropy(0.0, True, 3, True), 9, 37, "float32", "int32"),
    "gpt2": (CrossEntropy(0.0, overwrite=True), 9, 50257, "bfloat16", "int64"),
    "aligned": (CrossEntropy(1.0, True), 5, 16384, "float16", "int64"),
    "narrower-than-a-vector": (CrossEntropy(0.1), 11, 3, "bfloat16", "int64"),
    "one-class": (CrossEntropy(0.1), 1, 1, "bfloat16", "int64"),
    "no-tokens": (CrossEntropy(0.1), 0, 50, "bfloat16", "int64"),
}
QUICK = ("smoothed", "mean-overwrite")
TARGETS = pytest.mark.parametrize("target", ("interpreter", "pytorch"), indirect=True)
#: exp(x) takes the rounding of x·log₂e, and logits here span up to 32. Its own error and the sums' are smaller.
ARITHMETIC = 64 * ROUNDOFF["float32"]


def draw(options, rows, vocab, dtype):
    rng = np.random.default_rng(vocab)
    logits = rng.uniform(-8, 8, (rows, vocab)) + rng.uniform(-100, 100, (rows, 1))
    labels = rng.integers(0, vocab, rows)
    labels[1::4], labels[2::4], labels[3::8] = 0, vocab - 1, options.ignore_idx  # the first two fall in the fringe
    upstream = rng.uniform(0.5, 2, 1 if options.mean else rows).astype(np.float32)
    return NUMPY.astype(logits.astype(np.float32), dtype), labels, upstream


def model(options, logits, labels, upstream):
    """The loss, its gradient, and the size of the terms of each element of that."""
    x, counts = logits.astype(np.float64), labels != options.ignore_idx
    log_p = x - np.logaddexp.reduce(x, 1, keepdims=True)
    wanted = np.full(x.shape, options.label_smoothing / x.shape[1])
    wanted[counts, labels[counts]] += 1 - options.label_smoothing
    weight = counts / (counts.sum() if options.mean else 1)
    losses = -(wanted * np.where(wanted > 0, log_p, 0)).sum(1) * weight
    weight = (weight * upstream)[:, None]
    p = np.exp(log_p)
    return losses.sum(keepdims=True) if options.mean else losses, (p - wanted) * weight, (p + wanted) * weight


def both_ways(run, options, logits, labels, upstream):
    saved = run(CROSS_ENTROPY, options, logits=logits, target=labels)
    loss = saved.pop("loss")
    result = run(CROSS_ENTROPY_GRADIENT, options, logits=logits, target=labels, upstream=upstream, **saved)
    return loss, result["logits" if options.overwrite else "gradient"]


def expect_near(evidence, options, got, logits, labels, upstream):
    loss, gradient, terms = model(options, logits, labels, upstream)
    assert (got[0].shape, got[1].shape, got[1].dtype) == (loss.shape, logits.shape, logits.dtype)
    # Only the mean logit is summed at the logits' own size, and not relative to the largest.
    size = 1 + loss + options.label_smoothing * 100
    evidence.error("loss", (np.abs(got[0] - loss) / size).max(initial=0), ARITHMETIC)
    least = 2.0**-25 if logits.dtype == np.float16 else 2.0**-126  # what underflow may lose
    excess = np.abs(got[1].astype(np.float64) - gradient) - ROUNDOFF[logits.dtype.name] * np.abs(gradient) - least
    evidence.error("gradient", (excess / np.maximum(terms, 1e-300)).max(initial=0), ARITHMETIC)


@pytest.mark.claim("tek", "cross-entropy")
@TARGETS
@pytest.mark.parametrize(
    "options, rows, vocab, dtype, index", [case(name, *p, quick=name in QUICK) for name, p in PROBLEMS.items()]
)
def test_cross_entropy(target, options, rows, vocab, dtype, index, evidence):
    logits, labels, upstream = draw(options, rows, vocab, dtype)
    got = both_ways(target.run, options, logits, labels.astype(index), upstream)
    expect_near(evidence, options, got, logits, labels, upstream)


@TARGETS
@pytest.mark.full
def test_masked_logits(target, evidence):
    options = CrossEntropy()
    logits, labels, upstream = draw(options, *SMOOTHED[1:4])
    kept = logits[range(9), labels % 8301]
    logits[:, :8250], logits[4], logits[5] = -np.inf, -np.inf, -3e38
    logits[range(9), labels % 8301] = kept
    got = both_ways(target.run, options, logits, labels, upstream)
    expect_near(evidence, options, got, logits, labels, upstream)


@TARGETS
def test_bad_rows_are_not_finite_and_spoil_no_other(target):
    options = SMOOTHED[0]
    logits, labels, upstream = draw(*SMOOTHED[:4])
    clean = both_ways(target.run, options, logits, labels, upstream)
    labels[[0, 1, 2, 4]] = 8301, -1, 2**32 + 5, 2**32 - 100
    logits[5, 4000], logits[6, -1], logits[7, 77] = np.nan, np.nan, np.inf
    logits[3], upstream[3] = np.nan, np.inf  # this row is ignored
    bad = np.isin(range(9), (3, 8), invert=True)
    for got, want in zip(both_ways(target.run, options, logits, labels, upstream), clean, strict=True):
        assert np.isnan(got[bad].astype(np.float32)).all()
        np.testing.assert_array_equal(got[~bad], want[~bad])


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.parametrize("frontend", ["pytorch"], indirect=True)
@pytest.mark.usefixtures("in_turn")
def test_beyond_32_bit_offsets(frontend, evidence):
    """A prime number of distinct rows, over and over, so that an offset which wraps around finds other values."""
    options, index = CrossEntropy(0.1, overwrite=True), np.arange(2**31 // 50257 + 26, dtype=np.int32) % 13
    logits, labels, upstream = draw(options, 13, 50257, "bfloat16")
    inputs = (frontend.put(x)[frontend.put(index)] for x in (logits, labels, upstream))
    got = [frontend.get(x[-13:]) for x in both_ways(frontend.launch, options, *inputs)]
    expect_near(evidence, options, got, *(x[index[-13:]] for x in (logits, labels, upstream)))


@pytest.mark.parametrize(
    "arch, options, rows, vocab, dtype, index",
    [
        case(f"sm_{arch}-{name}", arch, *PROBLEMS[name], quick=(arch, name) == (LOCAL, "smoothed"))
        for arch in ARCHITECTURES
        for name in QUICK
    ],
)
def test_builds(arch, options, rows, vocab, dtype, index, evidence):
    inputs = {"logits": Array((rows, vocab), dtype), "target": Array((rows,), index)}
    expect_builds(evidence, arch, CROSS_ENTROPY, options, inputs)
    saved = dict(CROSS_ENTROPY.plan(options, inputs, arch).outputs)
    expect_builds(evidence, arch, CROSS_ENTROPY_GRADIENT, options, {"upstream": saved.pop("loss"), **inputs, **saved})
