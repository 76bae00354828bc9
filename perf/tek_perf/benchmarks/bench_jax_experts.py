"""JAX's `grouped_dense` and `moe`, forward and backward, beside `jax.lax.ragged_dot` and our own kernels in BF16."""

import functools

import pytest

from tek_perf.benchmarks import CONTEST
from tek_perf.benchmarks.bench_grouped_linear import LINEAR, split_sizes
from tek_perf.contest import OURS
from tek_validation.parity.catalogue import DEFAULT_RECIPES, case

pytestmark = CONTEST

#: Tokens, hidden size, each expert's width, experts and routes: the first GEMM is that of `LINEAR`.
BLOCK = 8192, 2048, 768, 32, 4


def compare(contest, label, recipe, build):
    sides = {
        OURS: lambda: build(recipe),
        "ragged_dot BF16": lambda: build(None, True),
        "tek in BF16": lambda: build(None),
    }
    contest.run(label, sides, rounds=5)


@pytest.fixture(scope="module")
def steps():
    """XLA takes seconds to tune `ragged_dot`'s programs, so neighbouring cases share them."""

    @functools.lru_cache(maxsize=4)
    def build(splits, name, plain=False):
        from tek_perf.jax_experts import block_step, linear_step

        if splits is None:
            return block_step(DEFAULT_RECIPES.get(name), *BLOCK, plain)
        return linear_step(
            DEFAULT_RECIPES.get(name), split_sizes(LINEAR[0], 32, splits == "skewed"), *LINEAR[1:], plain
        )

    yield build
    build.cache_clear()


@pytest.mark.parametrize(
    "name", [case(name, name, quick=False) for name in ("even-delayed", "even-current", "even-block", "skewed-delayed")]
)
def test_linear(jax_contest, steps, name):
    splits, recipe = name.split("-")
    compare(jax_contest, f"jax grouped {name}", recipe, functools.partial(steps, splits))


@pytest.mark.parametrize("name", [case(name, name, quick=False) for name in ("delayed", "current", "block")])
def test_block(jax_contest, steps, name):
    compare(jax_contest, f"jax moe {name}", name, functools.partial(steps, None))
