"""Each grouped cast, writing both copies, as a share of the bandwidth that a device copy of its input reaches."""

import pytest

from tek_perf import casts
from tek_perf.benchmarks import CONTEST
from tek_perf.benchmarks.bench_grouped_linear import split_sizes
from tek_perf.contest import COPY, OURS

pytestmark = [*CONTEST, pytest.mark.full]

#: The rows of all experts, and their width.
MATRIX = 32768, 2048
#: What is cast, the experts, their splits and the recipe.
CASES = [
    *(f"tokens-32-even-{name}" for name in ("delayed", "current", "block", "mx", "nvfp4-hadamard")),
    *(f"tokens-{splits}-{name}" for splits in ("32-skewed", "256-even") for name in ("delayed", "current")),
    *(f"weights-32-even-{name}" for name in ("delayed", "current", "block-2d")),
    *(f"{what}-32-even-{name}" for what in ("swiglu", "dswiglu") for name in ("delayed", "current", "block")),
]


@pytest.mark.parametrize("name", CASES)
def test_grouped_cast(contest, name):
    from tek_perf.steps.grouped_casts import cast_step
    from tek_perf.steps.kernels import copy_step

    (what, experts, splits, recipe), device = name.split("-", 3), contest.device
    work = casts.SPECS[recipe], what, split_sizes(MATRIX[0], int(experts), splits == "skewed"), MATRIX[1], device
    sides = {OURS: lambda: cast_step(*work), COPY: lambda: copy_step(MATRIX, device)}
    contest.run(f"grouped cast {what}-{experts}-{splits}-{recipe}", sides, kernel=True, rounds=5, calls=20)
