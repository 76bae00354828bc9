"""The gated delta rule, with the L2 norm of q and k."""

import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tek_perf import peers
from tek_perf.device import Step
from tek_perf.shapes import Attention
from tek_perf.steps import normal, training_step


def _step(rule: Callable[..., Tensor], shape: Attention, variant: str, device: torch.device) -> Step:
    """`variant` is forward, training or thd, which trains too. A packed batch has a first dimension of 1."""
    tokens = (1, sum(shape.lengths)) if variant == "thd" else (shape.batch, shape.sequence)
    operands = [normal(device, *tokens, shape.heads, shape.head_size) for _ in "qkv"]
    operands += [factor * torch.rand(*tokens, shape.heads, device=device) for factor in (-0.1, 1.0)]
    arguments: dict[str, Any] = {"use_qk_l2norm_in_kernel": True}
    if variant == "thd":
        arguments["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(shape.lengths)], device=device).int()
    if variant == "forward":
        return Step(lambda _: rule(*operands, **arguments))
    return training_step(lambda: rule(*operands, **arguments), [x.requires_grad_() for x in operands])


def engine_step(te: ModuleType, shape: Attention, variant: str, device: torch.device) -> Step:
    module = te.GatedDeltaNetAttention(shape.heads, shape.head_size, "thd" if variant == "thd" else "bshd")

    def packed(*operands: Tensor, **arguments: Any) -> Tensor:
        return module(*(x.squeeze(0) for x in operands), **arguments)

    return _step(packed if variant == "thd" else module, shape, variant, device)


def fla_step(shape: Attention, variant: str, device: torch.device) -> Step:
    rule = peers.fla().chunk_gated_delta_rule
    return _step(lambda *operands, **arguments: rule(*operands, **arguments)[0], shape, variant, device)


def softmax_step(te: ModuleType, shape: Attention, variant: str, device: torch.device) -> Step:
    """Causal attention on the same q, k and v: what the rule replaces in a model."""
    layout = "thd" if variant == "thd" else "bshd"
    module, longest = te.DotProductAttention(shape.heads, shape.head_size, qkv_format=layout), max(shape.lengths)

    def attend(*operands: Tensor, cu_seqlens: Tensor | None = None, **_: Any) -> Tensor:
        if cu_seqlens is None:
            return module(*operands[:3])
        offsets = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_kv": cu_seqlens}
        return module(*(x.squeeze(0) for x in operands[:3]), **offsets, max_seqlen_q=longest, max_seqlen_kv=longest)

    return _step(attend, shape, variant, device)
