"""The mHC ops against TE's, by device time, and latent attention's fused queries against tek's separate steps."""

import pytest

from tek_perf import casts
from tek_perf.benchmarks import CONTEST

pytestmark = [*CONTEST, pytest.mark.full]


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("name", ["projection", "aggregate", "expand", "scale", "sinkhorn", "block"])
def test_mhc(contest, name, direction):
    from tek_perf.contest import COPY
    from tek_perf.steps import hyper, kernels, on_both

    sides = on_both(lambda te: hyper.mixing_step(te, name, direction == "backward", contest.device))
    sides[COPY] = lambda: kernels.copy_step(casts.MATRIX.shape, contest.device)
    contest.run("mhc", sides, kernel=True)


@pytest.mark.parametrize("weight", ["bf16", "mx"])
def test_mla_query(contest, weight):
    """TE's own runs only on Blackwell."""
    import tek.pytorch as te
    from tek_perf.steps.hyper import query_step

    where = weight == "mx", contest.device
    contest.run("mla", {"tek": lambda: query_step(te, True, *where), "separate": lambda: query_step(te, False, *where)})
