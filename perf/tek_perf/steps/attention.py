"""Causal grouped-query attention, forward and backward."""

import itertools
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tek_perf.device import Step
from tek_perf.shapes import Attention
from tek_perf.steps import normal, scope, training_step


def _operands(shape: Attention, device: torch.device, packed: bool = False) -> list[Tensor]:
    tokens = (sum(shape.lengths),) if packed else (shape.batch, shape.sequence)
    heads = shape.heads, shape.kv_heads, shape.kv_heads
    return [normal(device, *tokens, count, shape.head_size).requires_grad_() for count in heads]


def engine_step(te: ModuleType, shape: Attention, variant: str, device: torch.device) -> Step:
    """`variant` is plain, thd, window, sink or fp8."""
    options: dict[str, Any] = {"num_gqa_groups": shape.kv_heads, "qkv_format": "bshd", "attn_mask_type": "causal"}
    arguments: dict[str, Any] = {}
    if variant == "thd":
        options |= {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
        starts = torch.tensor([0, *itertools.accumulate(shape.lengths)], dtype=torch.int32, device=device)
        longest = max(shape.lengths)
        arguments = {"cu_seqlens_q": starts, "cu_seqlens_kv": starts, "max_seqlen_q": longest, "max_seqlen_kv": longest}
    elif variant == "window":
        options["window_size"] = shape.window, 0
    elif variant == "sink":
        options["softmax_type"] = "learnable"
    attention = te.DotProductAttention(shape.heads, shape.head_size, **options).to(device)
    context = scope(te, "DelayedScaling" if variant == "fp8" else "", fp8_dpa=True)
    operands = _operands(shape, device, variant == "thd")

    def forward() -> Tensor:
        with context():
            return attention(*operands, **arguments)

    return training_step(forward, [*operands, *attention.parameters()])


def sdpa_flash_step(shape: Attention, device: torch.device) -> Step:
    """torch's own FlashAttention 2."""
    operands = _operands(shape, device)

    def forward() -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in operands)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    return training_step(forward, operands)
