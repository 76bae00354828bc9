"""A transformer layer's forward and backward pass, eager and under CUDA graphs."""

import pytest

from tek_perf import shapes
from tek_perf.benchmarks import CONTEST
from tek_validation.parity.catalogue import case

pytestmark = CONTEST

QUICK = ("8b-delayed", "small-delayed")
CASES = [f"{size}-{recipe}" for size in shapes.LAYERS for recipe in shapes.RECIPES]


@pytest.mark.parametrize("name", [case(name, name, quick=name in QUICK) for name in CASES])
def test_step(contest, name):
    from tek_perf.steps import layers, on_both

    size, recipe = name.split("-")
    shape, device = shapes.LAYERS[size], contest.device
    sides = on_both(lambda te: layers.engine_step(te, shape, shapes.RECIPES[recipe], device))
    if recipe == "bf16":
        sides["torch compiled"] = lambda: layers.torch_step(shape, device, compiled=True)
    else:
        sides["torchao"] = lambda: layers.torch_step(shape, device, compiled=True, float8=True)
    sides["torch"] = lambda: layers.torch_step(shape, device)
    contest.run(f"layer {name}", sides, fallback="torch")


@pytest.mark.parametrize("name", [case(name, name, quick=False) for name in CASES if name.startswith("small")])
def test_graphed_step(contest, name):
    from tek_perf.steps import layers, on_both

    size, recipe = name.split("-")
    problem = shapes.LAYERS[size], shapes.RECIPES[recipe], contest.device
    sides = on_both(lambda te: layers.engine_step(te, *problem, graphed=True))
    sides["torch"] = lambda: layers.torch_step(shapes.LAYERS[size], contest.device)
    contest.run(f"graphed {name}", sides, fallback="torch")


@pytest.mark.full
def test_graphed_step_on_one_thread(contest):
    """Handing the backward pass to autograd's own thread can cost more host time than the step has kernels."""
    import torch

    with torch.autograd.set_multithreading_enabled(False):
        test_graphed_step(contest, "small-delayed")


@pytest.mark.full
def test_captured_step(contest):
    import tek.pytorch as te
    from tek_perf.steps import captured, layers

    problem = te, shapes.LAYERS["small"], shapes.RECIPES["delayed"], contest.device
    sides = {"tek": lambda: captured(layers.engine_step(*problem)), "eager": lambda: layers.engine_step(*problem)}
    contest.run("captured small-delayed", sides)
