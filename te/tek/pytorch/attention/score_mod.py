"""The tensors of `score_mod` callbacks, which `tek.common.score_mod` traces."""

from typing import Any

import torch
from torch import Tensor

from tek.common import score_mod
from tek.pytorch.attention.inputs import check_tensor
from tek.pytorch.attention.problem import Inputs
from tek.pytorch.tensor.base import FLOAT_TYPES
from tek_kernels.attention.expression import Expr

_DTYPES = *FLOAT_TYPES, torch.int32, torch.int64, torch.bool


def trace(arguments: tuple[Any, ...], scores: Any, device: torch.device) -> tuple[Expr | None, Expr | None, Inputs]:
    """The expressions of `score_mod` and `score_mod_bprop`, and the tensors that they read."""

    def prepare(label: str, x: Any) -> Tensor:
        if isinstance(x, Tensor) and x.requires_grad:
            raise ValueError(f"{label} requires a gradient; accepted: a constant (core_attention_bias gets gradients)")
        if isinstance(x, Tensor) and x.is_cpu and x.numel() == 1:  # cuDNN passes these by value
            x = torch.full(x.shape, x.item(), dtype=x.dtype, device=device)
        return check_tensor(label, x, _DTYPES, scores, device)

    return score_mod.trace(arguments, scores, prepare)
