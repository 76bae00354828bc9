"""The permutations against a device copy, and the router against Transformer Engine's, host time included."""

import pytest

from tek_perf import casts
from tek_perf.benchmarks import CONTEST

pytestmark = [*CONTEST, pytest.mark.full]

#: The permuted rows and their width.
ROWS = 32768, 2048
#: By the number of experts, how many each token goes to.
TOPK = {8: 2, 32: 4, 256: 8}
LOADS = [f"{experts}-{load}" for experts in TOPK for load in ("even", "skewed")]


def against_copy(contest, case, load, build):
    from tek_perf.contest import COPY
    from tek_perf.steps import on_both
    from tek_perf.steps.kernels import copy_step
    from tek_perf.steps.routing import Routing

    experts, kind, *form = load.split("-")
    routing = Routing(*ROWS, int(experts), TOPK[int(experts)], kind == "skewed", *form)
    sides = {COPY: lambda: copy_step(casts.MATRIX.shape, contest.device)}
    sides |= on_both(lambda te: build(te, routing, contest.device))
    contest.run(f"{case} {experts}", sides, kernel=True)


@pytest.mark.parametrize("load", [*LOADS, "32-even-index"])
def test_permute(contest, load):
    """With the building of the map."""
    from tek_perf.steps.routing import permute_step

    against_copy(contest, "permute", load, permute_step)


@pytest.mark.parametrize("load", [*LOADS, "32-even-index"])
def test_unpermute(contest, load):
    from tek_perf.steps.routing import unpermute_step

    against_copy(contest, "unpermute", load, unpermute_step)


@pytest.mark.parametrize("work", ["softmax-8", "softmax-32", "sigmoid-256", "balance-32"])
def test_router(contest, work):
    from tek_perf.steps import on_both, routing

    kind, experts = work.split("-")
    shape, topk = (ROWS[0] // TOPK[int(experts)], int(experts)), TOPK[int(experts)]
    sides = on_both(lambda te: routing.router_step(te, kind, shape, topk, contest.device))
    sides["torch"] = lambda: routing.torch_router_step(kind, shape, topk, contest.device)
    contest.run("router", sides, fallback="torch", rounds=32, calls=20)
