"""An MLP built from fusible ops, beside `LayerNormMLP`."""

import pytest

from tek_perf import shapes
from tek_perf.benchmarks import CONTEST
from tek_validation.parity.catalogue import case

pytestmark = CONTEST

CASES = [f"{size}-{recipe}" for size in shapes.LAYERS for recipe in ("bf16", "delayed", "current", "block")]


@pytest.mark.parametrize("name", [case(name, name, quick=False) for name in CASES])
def test_mlp(contest, name):
    import tek.pytorch
    from tek_perf.steps import on_both
    from tek_perf.steps.ops import mlp_step

    size, recipe = name.split("-")
    work = shapes.LAYERS[size], shapes.RECIPES[recipe], contest.device
    sides = on_both(lambda te: mlp_step(te, *work, pipeline=True))
    sides["LayerNormMLP"] = lambda: mlp_step(tek.pytorch, *work, pipeline=False)
    # The small one waits for the host, whose speed wanders by more than the target allows, so it takes many turns.
    contest.run("ops mlp", sides, **{"rounds": 24, "calls": 20} if size == "small" else {"rounds": 6})
