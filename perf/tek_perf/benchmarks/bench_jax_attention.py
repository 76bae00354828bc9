"""JAX's causal attention, forward and backward, and each pass of its softmax."""

import pytest

from tek_perf import shapes
from tek_perf.benchmarks import CONTEST
from tek_perf.contest import COPY, OURS

pytestmark = [*CONTEST, pytest.mark.full]

VARIANTS = ("plain", "thd", "window", "padding", "mask", "bias", "sink", "dropout", "fp8")
#: The sequence with a bias, which is then 1 GiB.
BIASED = 4096
#: [batch, heads, queries, keys]: as many elements as the matrix of the other memory-bound kernels.
SCORES = 2, 16, 2048, 2048


@pytest.mark.parametrize("variant", VARIANTS)
def test_module(jax_contest, variant):
    from tek_perf.jax_attention import attention_step, jax_attention_step

    shape = shapes.ATTENTION._replace(sequence=BIASED) if variant == "bias" else shapes.ATTENTION
    sides = {OURS: lambda: attention_step(shape, variant), "jax.nn, plain": lambda: jax_attention_step(shape)}
    jax_contest.run(f"jax attention {variant}", sides)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("kind", ["scaled", "scaled_masked", "scaled_upper_triang_masked"])
def test_softmax(jax_contest, kind, direction):
    from tek.jax.softmax import SoftmaxFusionType
    from tek_perf.jax_attention import copy_step, softmax_step

    sides = {OURS: lambda: softmax_step(SCORES, SoftmaxFusionType(kind), direction), COPY: lambda: copy_step(SCORES)}
    jax_contest.run("kernel", sides, kernel=True, rounds=15, calls=50)
