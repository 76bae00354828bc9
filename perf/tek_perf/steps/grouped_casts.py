"""The casts of all experts' tokens, weights and activations."""

from collections.abc import Sequence

import torch

from tek.pytorch.grouped_casting import GroupedCaster
from tek_kernels.activation import Activation
from tek_kernels.spec import QuantSpec
from tek_perf.device import Step
from tek_perf.steps import normal


def cast_step(spec: QuantSpec, what: str, sizes: Sequence[int], cols: int, device: torch.device) -> Step:
    """Both copies. The inputs count once even where amax needs a pass of its own, so that finding them in L2 shows."""
    groups, rows, splits = len(sizes), sum(sizes), torch.tensor(sizes, device=device)
    state = torch.full((groups,), spec.largest / 8, device=device), torch.zeros(groups, device=device)
    caster, x = GroupedCaster(spec, device, groups, state * (spec.scaling == "delayed")), normal(device, rows, cols)
    written = 2 * x.numel() * (9 / 16 if spec.fmt == "e2m1" else 1)
    if what == "tokens":
        return Step(lambda _: caster.cast(x, splits, rows, cols, True, True, None), moved=int(x.nbytes + written))
    if what == "weights":
        weights = list(x.chunk(groups))
        return Step(lambda _: caster.cast_weights(weights, True, True), moved=int(x.nbytes + written))
    grad, probs = normal(device, rows, cols // 2) if what == "dswiglu" else None, torch.rand(rows, device=device)
    arguments = Activation("swiglu"), x, splits, probs, grad, True, True, False, None
    moved = x.nbytes + (written / 2 if grad is None else written + grad.nbytes)
    return Step(lambda _: caster.activate(*arguments), moved=int(moved))
