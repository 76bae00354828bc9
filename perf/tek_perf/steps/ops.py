"""A Llama MLP with its RMSNorm, as a module and as a pipeline of fusible ops."""

from types import ModuleType
from typing import Any

import torch

from tek_perf.device import Step
from tek_perf.shapes import Layer
from tek_perf.steps import DTYPE, normal, scope, submodule, training_step


def mlp_step(te: ModuleType, shape: Layer, recipe: str, device: torch.device, *, pipeline: bool) -> Step:
    """Both forms get the module's weights, since the power that a GEMM draws depends on its values."""
    options = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "params_dtype": DTYPE}
    model = te.LayerNormMLP(shape.hidden, shape.ffn, device=device, **options)
    if pipeline:
        ops, weights = submodule(te, "ops"), list(model.parameters())
        place: dict[str, Any] = {"dtype": DTYPE, "device": "meta"}
        model = ops.Sequential(
            ops.RMSNorm(shape.hidden, **place),
            ops.Linear(shape.hidden, 2 * shape.ffn, bias=False, **place),
            ops.SwiGLU(),
            ops.Linear(shape.ffn, shape.hidden, bias=False, **place),
        )
        model[0].weight, model[1].weight, model[3].weight = weights
    x, context = normal(device, shape.batch, shape.sequence, shape.hidden).requires_grad_(), scope(te, recipe)

    def forward() -> torch.Tensor:
        with context():
            return model(x)

    return training_step(forward, [x, *model.parameters()])
