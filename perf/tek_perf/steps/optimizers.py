"""An optimizer's step over the parameters of a whole model."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch.nn import Parameter

from tek_perf.device import Step
from tek_perf.steps import submodule

_MASTERS: dict[str, Any] = {"master_weights": True}
#: The type of the parameters and gradients, FusedAdam's options, and the bytes that each element must move.
ADAMS = {
    "fp32": (torch.float32, {}, 28),
    "masters": (torch.bfloat16, _MASTERS, 28),
    "remainders": (torch.bfloat16, _MASTERS | {"store_param_remainders": True}, 26),
    "bf16-moments": (
        torch.bfloat16,
        _MASTERS | dict.fromkeys(("exp_avg_dtype", "exp_avg_sq_dtype"), torch.bfloat16),
        20,
    ),
    # A scale needs the amax of the new moments, so the gradient and the old ones are read twice.
    "fp8-moments": (torch.bfloat16, _MASTERS | dict.fromkeys(("exp_avg_dtype", "exp_avg_sq_dtype"), torch.uint8), 20),
}


def _parameters(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, device: torch.device) -> list[Parameter]:
    parameters = [Parameter(torch.randn(shape, dtype=dtype, device=device)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def _step(make: Any, name: str, shapes: Sequence[tuple[int, ...]], device: torch.device, **options: Any) -> Step:
    """As is usual, norms and biases are a group of their own, with no weight decay."""
    dtype, _, moved = ADAMS[name]
    parameters = _parameters(shapes, dtype, device)
    matrices, vectors = ([p for p in parameters if p.dim() == dim] for dim in (2, 1))
    optimizer = make([{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}], **options)
    return Step(lambda _: optimizer.step(), moved=moved * sum(p.numel() for p in parameters))


def adam_step(te: ModuleType, name: str, shapes: Sequence[tuple[int, ...]], device: torch.device) -> Step:
    return _step(submodule(te, "optimizers").FusedAdam, name, shapes, device, **ADAMS[name][1])


def torch_adam_step(shapes: Sequence[tuple[int, ...]], device: torch.device) -> Step:
    return _step(torch.optim.AdamW, "fp32", shapes, device, fused=True)


def norm_step(te: ModuleType, shapes: Sequence[tuple[int, ...]], device: torch.device) -> Step:
    """The norm of every gradient, as clipping takes it."""
    library, flag = submodule(te, "optimizers"), torch.zeros(1, dtype=torch.int32, device=device)
    grads = [torch.randn(shape, device=device) for shape in shapes]
    return Step(
        lambda _: library.multi_tensor_applier(library.multi_tensor_l2norm, flag, [grads], False),
        moved=sum(grad.nbytes for grad in grads),
    )
