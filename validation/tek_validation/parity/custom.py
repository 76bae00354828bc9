"""One step of PyTorch's `Linear` under a `CustomRecipe`, or with a quantized weight."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import tek.pytorch as te
from tek.common.recipe import CustomRecipe, Recipe
from tek.pytorch.tensor.specs import quantizer_for
from tek_kernels.spec import QuantSpec
from tek_validation.parity.on_pytorch import without_tf32
from tek_validation.parity.problems import Problem


def hybrid_recipe(copies: Mapping[str, tuple[QuantSpec | None, QuantSpec | None]]) -> Recipe:
    """From the row and column formats of each tensor type. None is high precision."""

    def factory(role: Any) -> te.Quantizer:
        row, col = (quantizer_for(spec) if spec else te.IdentityQuantizer() for spec in copies[role.tensor_type])
        return te.HybridQuantizer(rowwise_quantizer=row, columnwise_quantizer=col)

    return CustomRecipe(factory)


def first_step(frontend: Any, recipe: Recipe, problem: Problem, stored: bool) -> dict[str, np.ndarray]:
    """The three products of the first batch. With `stored`, the layer keeps only a quantized weight."""
    weight, bias, x, grad = map(frontend.put, (problem.weight, problem.bias, *problem.batches[0]))
    with te.quantized_model_init(stored, recipe):
        layer = te.Linear(weight.shape[1], len(weight), device=weight.device, params_dtype=weight.dtype)
    layer.load_state_dict({"weight": weight, "bias": bias})
    if isinstance(layer.weight, te.QuantizedTensor) != stored:
        raise AssertionError(f"the weight is a {type(layer.weight).__name__}")
    with without_tf32():
        with te.autocast(recipe=recipe):
            y = layer(x.requires_grad_())
        y.backward(grad)
    return {"y": frontend.get(y), "dx": frontend.get(x.grad), "dw": frontend.get(layer.weight.grad)}
