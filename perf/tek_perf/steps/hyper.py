"""Hyper-connections, and the queries of latent attention."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tek_perf.device import Step
from tek_perf.steps import DTYPE, normal, recipe_of, scope, submodule, training_step

#: (sequence, batch, hidden) of the four streams.
STREAMS = 4096, 2, 4096
#: DeepSeek-V3's: (sequence, rank, heads, unrotated channels, rotated ones).
LATENT = 4096, 1536, 128, 128, 64


def _one_way(function: Callable[..., Any], inputs: Sequence[Tensor], backward: bool, moved: int) -> Step:
    def forward(_: None = None) -> tuple[Any, list[Tensor]]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        return function(*leaves), leaves

    if not backward:
        return Step(forward, moved=moved)
    outputs = forward()[0]
    upstream = [torch.randn_like(y) for y in (outputs if isinstance(outputs, tuple) else (outputs,))]
    return Step(lambda made: torch.autograd.grad(made[0], made[1], upstream), forward, moved)


def mixing_step(te: ModuleType, name: str, backward: bool, device: torch.device) -> Step:
    """One op, or a `block`: all of them, around a branch that does nothing. Parameters are FP32, as in the paper."""
    mhc, (s, b, width) = submodule(te, "triton.mhc"), STREAMS

    def fp32(*sizes: int) -> Tensor:
        return torch.rand(*sizes, device=device)

    def block(x: Tensor, *parameters: Tensor) -> Tensor:
        branch, post, res = mhc.mhc_generate_mix_and_aggregate(x, *parameters)
        return mhc.mhc_fused_expand_combine(branch, None, post, x, res, 4)

    x, f, four, res = normal(device, s, b, width, 4), normal(device, s, b, width), fp32(s, b, 4), fp32(s, b, 4, 4)
    phi, alpha, beta = (fp32(24, 4 * width) - 0.5) / width**0.5, fp32(3), fp32(1, 24)
    # With how many arrays of f's size each direction must move, if it moves any.
    calls: dict[str, tuple[Callable[..., Any], Sequence[Tensor], tuple[int, int]]] = {
        "projection": (mhc.mhc_fused_projection, (x.view(s * b, -1), phi), (4, 8)),
        "scale": (lambda *given: mhc.mhc_fused_scale(*given, 4), (fp32(s * b, 32), alpha, beta, fp32(s * b)), (0, 0)),
        "sinkhorn": (mhc.mhc_fused_sinkhorn, (res,), (0, 0)),
        "aggregate": (lambda *given: mhc.mhc_fused_aggregate(*given, 4), (x, four), (5, 9)),
        "expand": (lambda f, *rest: mhc.mhc_fused_expand_combine(f, None, *rest, 4), (f, four, x, res), (9, 14)),
        "block": (block, (x, phi, alpha, beta), (18, 31)),
    }
    function, inputs, moved = calls[name]
    return _one_way(function, inputs, backward, moved[backward] * f.nbytes or (2 + backward) * inputs[0].nbytes)


def query_step(te: Any, fused: bool, quantized: bool, device: torch.device) -> Step:
    """Forward and backward. The separate steps rotate a head's first channels, which is the same work."""
    s, rank, heads, plain, rotary = LATENT
    with te.quantized_model_init(quantized, recipe=recipe_of(te, "MXFP8BlockScaling")):
        options = {"bias": False, "normalization": "RMSNorm", "params_dtype": DTYPE, "device": device}
        layer = te.LayerNormLinear(rank, heads * (plain + rotary), **options)
    x, angles = normal(device, s, 1, rank).requires_grad_(), te.RotaryPositionEmbedding(rotary)(s).to(device)
    cos, sin, quantize = angles.cos().to(DTYPE), angles.sin().to(DTYPE), te.MXFP8Quantizer(te.DType.kFloat8E4M3)
    sizes, recipe = (heads, plain + rotary, plain, rotary, s, 1), scope(te, "MXFP8BlockScaling" * quantized)

    def together() -> Tensor:
        operands = x, layer.layer_norm_weight, layer.weight, cos, sin, None, False
        return te.FusedMLAQUpProjFunction.apply(*operands, *sizes, None, False, layer.eps, "RMSNorm", False)

    def apart() -> Tensor:
        with recipe():
            y = layer(x).view(s, 1, heads, -1)
        return quantize(submodule(te, "attention.rope").apply_rotary_pos_emb(y, angles, fused=True))

    return training_step(together if fused else apart, [x, *layer.parameters()])
