"""`GatedDeltaNetAttention`, on the shape of the attention benchmarks with a key head for each query head."""

import pytest

from tek_perf import shapes
from tek_perf.benchmarks import CONTEST

pytestmark = [*CONTEST, pytest.mark.full]


@pytest.mark.parametrize("variant", ("forward", "training", "thd"))
def test_module(contest, variant):
    import tek.pytorch
    from tek_perf.steps import gated_delta, on_both

    arguments = shapes.ATTENTION, variant, contest.device
    sides = on_both(lambda te: gated_delta.engine_step(te, *arguments))
    sides["fla"] = lambda: gated_delta.fla_step(*arguments)
    sides["softmax attention"] = lambda: gated_delta.softmax_step(tek.pytorch, *arguments)
    contest.run(f"gated delta {variant}", sides)
