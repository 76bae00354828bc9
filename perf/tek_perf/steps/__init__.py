"""The PyTorch work that contests time. Where a function takes `te`, that is tek's interface or NVIDIA's."""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import tek.pytorch
from tek_perf import peers
from tek_perf.contest import OURS
from tek_perf.device import Step

DTYPE = torch.bfloat16


def normal(device: torch.device, *shape: int) -> Tensor:
    """Zeros would draw less power, and so run at a higher clock."""
    return torch.randn(*shape, dtype=DTYPE, device=device)


def on_both(build: Callable[[ModuleType], Step]) -> dict[str, Callable[[], Step]]:
    """The same code as two sides: on tek, and on Transformer Engine."""
    return {OURS: lambda: build(tek.pytorch), "te": lambda: build(_fresh_peer())}


def _fresh_peer() -> ModuleType:
    """TE would go on updating the scales of earlier cases' modules."""
    te = peers.transformer_engine()
    submodule(te, "quantization").FP8GlobalStateManager.reset()
    return te


def submodule(te: ModuleType, name: str) -> ModuleType:
    return importlib.import_module(f"{te.__name__}.{name}")


def recipe_of(te: ModuleType, name: str, **options: Any) -> Any:
    recipes = importlib.import_module(f"{te.__name__.partition('.')[0]}.common.recipe")
    return getattr(recipes, name)(**options)


def scope(te: ModuleType, recipe: str, **options: Any) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """What to run a forward pass in, under the recipe of that class name. An empty one quantizes nothing."""
    if not recipe:
        return contextlib.nullcontext
    chosen = recipe_of(te, recipe, **options)
    return lambda: te.autocast(enabled=True, recipe=chosen)


def captured(step: Step) -> Step:
    """All of a step as one CUDA graph, so that its replay does not go through autograd."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step.call(None)
    with torch.cuda.graph(graph, stream=stream):
        step.call(None)
    return Step(lambda _: graph.replay(), lambda: step)  # which keeps the tensors that the graph reads


def training_step(forward: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Step:
    """Forward and backward, into gradients that are freed first, as `zero_grad` does."""
    upstream: list[Tensor] = []

    def call(_: None) -> None:
        for leaf in leaves:
            leaf.grad = None
        y = forward()
        if not upstream:
            upstream.append(torch.randn_like(y))
        y.backward(upstream[0])

    return Step(call)
