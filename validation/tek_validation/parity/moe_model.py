"""A mixture of experts as a loop over them in FP64, with none of tek's code; and the same block from tek's PyTorch."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tek.pytorch as te
from tek.common.recipe import Recipe
from tek.common.scheme import resolve
from tek.pytorch.router import fused_topk_with_score_function
from tek_validation.parity import budgets
from tek_validation.parity.compare import relative_error
from tek_validation.parity.noise import Exact, Noisy
from tek_validation.parity.targets import Batch, Frontend, Step

Arrays = dict[str, np.ndarray]
_RUNS = 8


def _block(arithmetic: Exact, a: dict[str, Tensor], options: Mapping[str, Any]) -> Tensor:
    x = arithmetic.parameter(a["x"])
    logits = arithmetic.summed(arithmetic.parameter(x) @ arithmetic.parameter(a["gate_kernel"]), x.shape[1])
    scores = logits.exp() if options["score_function"] == "softmax" else logits.sigmoid()
    chosen = (a["x"] @ a["gate_kernel"]).topk(options["num_experts_per_tok"]).indices
    weights, y = scores.gather(1, chosen), torch.zeros_like(x)
    weights = weights / weights.sum(1, keepdim=True) * options["scaling_factor"]
    for expert in range(options["num_experts"]):
        tokens, slots = torch.where(chosen == expert)
        wi, wo, *biases = (
            arithmetic.parameter(a[name][expert]) for name in ("wi", "wo", "wi_0_bias", "wi_1_bias", "wo_bias")
        )
        hidden = arithmetic.linear(arithmetic.parameter(x[tokens]), wi.T) + torch.cat(biases[:2])
        gate, up = arithmetic.stored(hidden).chunk(2, 1)
        out = arithmetic.linear(arithmetic.stored(gate * gate.sigmoid() * up), wo.T) + biases[2]
        y = y.index_add(0, tokens, arithmetic.stored(out) * weights[tokens, slots, None])
    return arithmetic.stored(y)


def modelled(
    recipe: Recipe | None, arrays: Arrays, grad: np.ndarray, options: Mapping[str, Any], arch: int
) -> tuple[Arrays, dict[str, float]]:
    """The exact output and gradients, and how far rounding may move each."""

    def run(arithmetic: Exact) -> Arrays:
        leaves = {name: torch.tensor(x.astype(np.float64), requires_grad=True) for name, x in arrays.items()}
        y = _block(arithmetic, leaves, options)
        grads = torch.autograd.grad(y, list(leaves.values()), torch.tensor(grad.astype(np.float64)))
        return {name: x.detach().numpy() for name, x in zip(("y", *leaves), (y, *grads), strict=True)}

    exact, scheme = run(Exact()), resolve(recipe) if recipe else None
    noisy = [run(Noisy(grad.dtype.name, scheme, arch, seed)) for seed in range(_RUNS)]
    distances = {name: [relative_error(one[name], x) for one in noisy] for name, x in exact.items()}
    return exact, {name: budgets.propagated(distances[name], x.size) for name, x in exact.items()}


def _layer(frontend: Frontend, weight: np.ndarray, bias: np.ndarray) -> Any:
    """A `GroupedLinear` with the weight [G, N, K]."""
    weights, biases = frontend.put(np.ascontiguousarray(weight)), frontend.put(bias)
    groups, n, k = weight.shape
    layer = te.GroupedLinear(groups, k, n, params_dtype=weights.dtype, device=weights.device)
    for name, parameter in layer.named_parameters():
        parameter.data.copy_((weights if name.startswith("weight") else biases)[int(name.lstrip("weightbas"))])
    return layer


def _gradients(frontend: Frontend, layer: Any, kind: str) -> np.ndarray:
    return np.stack([frontend.get(getattr(layer, f"{kind}{index}").grad) for index in range(layer.num_gemms)])


def _autocast(recipe: Recipe | None) -> Any:
    return te.autocast(enabled=True, recipe=recipe) if recipe else contextlib.nullcontext()


def grouped_in_pytorch(
    frontend: Frontend, recipe: Recipe, weight: np.ndarray, bias: np.ndarray, sizes: list[int], batches: list[Batch]
) -> list[Step]:
    layer, steps = _layer(frontend, weight, bias), []
    for batch in batches:
        x = frontend.put(batch.x).requires_grad_()
        layer.zero_grad()
        with _autocast(recipe):
            y = layer(x, sizes)
        y.backward(frontend.put(batch.grad))
        results = {
            "y": frontend.get(y.detach()),
            "dx": frontend.get(x.grad),
            "dw": _gradients(frontend, layer, "weight"),
        }
        steps.append(Step(results, {}))
    return steps


def block_in_pytorch(
    frontend: Frontend, recipe: Recipe | None, arrays: Arrays, grad: np.ndarray, options: Mapping[str, Any]
) -> Arrays:
    bias, topk = np.concatenate([arrays["wi_0_bias"], arrays["wi_1_bias"]], 1), options["num_experts_per_tok"]
    first = _layer(frontend, arrays["wi"].swapaxes(1, 2), bias)
    second = _layer(frontend, arrays["wo"].swapaxes(1, 2), arrays["wo_bias"])
    for _ in range(3 if recipe and recipe.delayed() else 1):
        x, gate = (frontend.put(arrays[name]).requires_grad_() for name in ("x", "gate_kernel"))
        first.zero_grad()
        second.zero_grad()
        choice = topk, False, None, None, options["scaling_factor"], options["score_function"], None
        probs, chosen = fused_topk_with_score_function(x.float() @ gate.float(), *choice)
        rows, row_id_map = te.moe_permute(x, chosen, len(x) * topk)
        with _autocast(recipe):
            a, b = first(rows, chosen.sum(0)).float().chunk(2, 1)
            rows = second((torch.nn.functional.silu(a) * b).to(x.dtype), chosen.sum(0))
        y = te.moe_unpermute(rows, row_id_map, probs, x.shape)
        y.backward(frontend.put(grad))
    kernels = {
        name: _gradients(frontend, own, "weight").swapaxes(1, 2) for name, own in (("wi", first), ("wo", second))
    }
    return kernels | {"y": frontend.get(y.detach()), "x": frontend.get(x.grad), "gate_kernel": frontend.get(gate.grad)}
