"""The layer of `layers`, compiled whole."""

import torch
from torch import Tensor

import tek.pytorch as te
from tek_perf.device import Step
from tek_perf.shapes import Layer
from tek_perf.steps import scope, training_step
from tek_perf.steps.layers import engine_layer


def compiled_step(shape: Layer, recipe: str, device: torch.device) -> Step:
    (layer, x, angles), context = engine_layer(te, shape, device), scope(te, recipe)
    torch.compiler.reset()  # or this graph would wait behind the guards of earlier cases
    compiled = torch.compile(layer, fullgraph=True, dynamic=False)

    def forward() -> Tensor:
        with context():
            return compiled(x, rotary_pos_emb=angles)

    step = training_step(forward, [x, *layer.parameters()])
    for _ in range(2):  # with a contest's own warm-up, enough to record the layer's launches
        step.call(None)
    return step
