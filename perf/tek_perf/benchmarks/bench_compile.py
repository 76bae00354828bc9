"""A transformer layer's forward and backward pass under `torch.compile`, beside the same layer in eager mode."""

import pytest

from tek_perf import shapes
from tek_perf.benchmarks import CONTEST
from tek_validation.parity.catalogue import case

pytestmark = CONTEST

CASES = [f"{size}-{recipe}" for size in shapes.LAYERS for recipe in ("delayed", "current")]


@pytest.mark.parametrize("name", [case(name, name, quick=False) for name in CASES])
def test_compiled_step(contest, name):
    import tek.pytorch
    from tek_perf.steps import layers
    from tek_perf.steps.compiled import compiled_step

    size, recipe = name.split("-")
    work = shapes.LAYERS[size], shapes.RECIPES[recipe], contest.device
    sides = {"tek": lambda: compiled_step(*work), "eager": lambda: layers.engine_step(tek.pytorch, *work)}
    contest.run("compiled", sides, rounds=12)
