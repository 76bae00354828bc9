"""Experts' linear layers and MLPs without bias, forward and backward."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import tek.pytorch
from tek_perf.device import Step
from tek_perf.steps import DTYPE, normal, scope, submodule, training_step

_STD = 0.023


def _splits(te: ModuleType, sizes: Sequence[int], device: torch.device) -> Any:
    """TE's fallback needs the sizes on the host, and would wait for a tensor of them."""
    return torch.tensor(sizes, device=device) if te is tek.pytorch else list(sizes)


def _offsets(sizes: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)


def _weights(device: torch.device, *shape: int) -> Tensor:
    return (normal(device, *shape) * _STD).requires_grad_()


def linear_step(
    te: ModuleType, sizes: Sequence[int], k: int, n: int, recipe: str, device: torch.device, *, single: bool
) -> Step:
    """`single` is the form with one weight for all experts."""
    layer = te.GroupedLinear(
        len(sizes), k, n, bias=False, params_dtype=DTYPE, device=device, single_grouped_weight=single
    )
    x, splits, context = normal(device, sum(sizes), k).requires_grad_(), _splits(te, sizes, device), scope(te, recipe)

    def forward() -> Tensor:
        with context():
            return layer(x, splits)

    return training_step(forward, [x, *layer.parameters()])


def torch_linear_step(sizes: Sequence[int], k: int, n: int, device: torch.device) -> Step:
    x, weight = normal(device, sum(sizes), k).requires_grad_(), _weights(device, len(sizes), n, k)
    offsets = _offsets(sizes, device)
    return training_step(lambda: torch._grouped_mm(x, weight.transpose(1, 2), offsets), [x, weight])


def mlp_step(
    te: ModuleType, sizes: Sequence[int], hidden: int, ffn: int, recipe: str, device: torch.device, *, single: bool
) -> Step:
    ops, options = (
        submodule(te, "ops"),
        {"bias": False, "dtype": DTYPE, "device": device, "single_grouped_weight": single},
    )
    first, second = (ops.GroupedLinear(len(sizes), *sides, **options) for sides in ((hidden, 2 * ffn), (ffn, hidden)))
    model, context = ops.Sequential(first, ops.ScaledSwiGLU(), second), scope(te, recipe)
    x, probs = (
        normal(device, sum(sizes), hidden).requires_grad_(),
        torch.rand(sum(sizes), device=device).requires_grad_(),
    )
    splits = torch.as_tensor(_splits(te, sizes, device))

    def forward() -> Tensor:
        with context():
            return model(x, splits, probs, splits)

    return training_step(forward, [x, probs, *model.parameters()])


def torch_mlp_step(sizes: Sequence[int], hidden: int, ffn: int, device: torch.device) -> Step:
    x, offsets = normal(device, sum(sizes), hidden).requires_grad_(), _offsets(sizes, device)
    first, second = _weights(device, len(sizes), 2 * ffn, hidden), _weights(device, len(sizes), hidden, ffn)
    probs = torch.rand(sum(sizes), 1, dtype=DTYPE, device=device).requires_grad_()

    def forward() -> Tensor:
        gate, up = torch._grouped_mm(x, first.transpose(1, 2), offsets).chunk(2, -1)
        return torch._grouped_mm(torch.nn.functional.silu(gate) * up * probs, second.transpose(1, 2), offsets)

    return training_step(forward, [x, probs, first, second])
