"""Norms, linear layers, activations and RoPE. They compute in FP32, as ONNX Runtime has few BF16 operators."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tek.pytorch.mode import MODES, local
from tek.pytorch.onnx.rounding import rounded
from tek_kernels.activation import Activation
from tek_kernels.rope import Rope
from tek_kernels.spec import QuantSpec


def result_type(x: Tensor, otherwise: torch.dtype) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else otherwise


def add(a: Tensor, b: Tensor) -> Tensor:
    return (a.float() + b.float()).to(torch.promote_types(a.dtype, b.dtype))


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool) -> Tensor:
    """RMSNorm if there is no bias. The result has the weight's type, or that of `torch.autocast`."""
    wide, gamma = x.float(), weight.float() + 1 if zero_centered else weight.float()
    if bias is None:
        out = wide * (wide.square().mean(tuple(range(-weight.dim(), 0)), keepdim=True) + eps).rsqrt() * gamma
    else:
        out = F.layer_norm(wide, weight.shape, gamma, bias.float(), eps)
    return out.to(result_type(x, weight.dtype))


def _casts(module: Any, device: torch.device, gemm: int) -> list[tuple[QuantSpec, float | None]]:
    """The specs of the input and the weight, each with its delayed scale as that stands. Empty if they are not cast."""
    if not (key := local.autocast.key) or getattr(MODES[key], "calibrating", False):
        return []
    with _disable_current_modes(), torch._C.DisableTorchFunction():  # the state is real, and no part of the model
        quantizers = module._state.quantizers(key, device, None, gemm)
        casters = quantizers.x, quantizers.weight
        if any(getattr(caster, "spec", None) is None for caster in casters):
            raise NotImplementedError("a layer has custom quantizers; accepted in onnx_export: built-in ones")
        return [(caster.spec, float(caster.state[0]) if caster.state else None) for caster in casters]


def linear(module: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gemm: int = 0) -> Tensor:
    """A module's linear layer number `gemm`, on operands rounded by the active recipe."""
    dtype, casts = result_type(x, weight.dtype), _casts(module, x.device, gemm)
    inner = dtype if dtype is torch.float16 and not casts else torch.float32
    operands = [x.to(inner), weight.to(inner)]
    for index, (spec, scale) in enumerate(casts):
        # ONNX Runtime 1.30 takes a MatMul of two DequantizeLinear nodes for one of integers, and rejects the model.
        operands[index] = rounded(spec, operands[index], scale, paired=index == 0)
    return F.linear(operands[0], operands[1], None if bias is None else bias.to(inner)).to(dtype)


def activate(kind: Activation, x: Tensor) -> Tensor:
    a, b = x.float().chunk(2, -1) if kind.gated else (x.float(), None)
    if kind.function == "clamped" and b is not None:
        a, b = a.clamp(max=kind.limit), b.clamp(-kind.limit, kind.limit) + kind.glu_linear_offset
    if kind.function in ("relu", "srelu"):
        out = a.relu() if kind.function == "relu" else a.relu().square()
    elif kind.function == "gelu":
        out = F.gelu(a, approximate="tanh")
    else:
        out = a.sigmoid() if kind.function == "sigmoid" else a * (a * kind.slope).sigmoid()
    return (out if b is None else out * b).to(x.dtype)


def places(tokens: int, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """The sequence of each packed token, and its position there."""
    token = torch.arange(tokens, device=bounds.device)
    sequence = (token[:, None] >= bounds[1:-1]).long().sum(1)
    return sequence, token - bounds[sequence]


def _angles(options: Rope, x: Tensor, freqs: Tensor, bounds: Any, starts: Tensor | None) -> Tensor:
    if options.cp_size != 1:
        raise NotImplementedError(f"cp_size is {options.cp_size}; accepted in onnx_export: 1")
    if options.tensor_format == "thd":
        sequence, position = places(x.shape[0], bounds)
        position = position.clamp(max=freqs.shape[0] - 1)  # padding may follow the last sequence
    else:
        indices = torch.arange(x.shape[0], device=x.device)[:, None], torch.arange(x.shape[1], device=x.device)[None]
        position, sequence = indices if options.tensor_format == "sbhd" else indices[::-1]
    return freqs.float()[:, 0][position if starts is None else position + starts[sequence]]


def _rotate(options: Rope, x: Tensor, angles: Tensor) -> Tensor:
    rotary, wide = angles.shape[-1], x.float()
    head = wide[..., :rotary]
    if options.interleaved:
        turned = torch.stack((-head[..., 1::2], head[..., ::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-head[..., rotary // 2 :], head[..., : rotary // 2]), -1)
    head = head * angles.cos() + turned * angles.sin()
    return (head if rotary == x.shape[-1] else torch.cat((head, wide[..., rotary:]), -1)).to(x.dtype)


def split(options: Rope, qkv: Tensor, q_freqs: Any, k_freqs: Any, bounds: Any, starts: Any) -> tuple[Tensor, ...]:
    """See `rope.QKVSplit`."""
    lead, parts = qkv.shape[: options.token_axes], []
    for part, freqs in zip(options.parts.values(), (q_freqs, k_freqs, None), strict=False):
        runs = qkv.reshape(*lead, part.heads // part.run, part.stride)
        x = runs[..., part.first : part.first + part.run * part.width].reshape(*lead, part.heads, part.width)
        parts.append(x if freqs is None else _rotate(options, x, _angles(options, x, freqs, bounds, starts)))
    return tuple(parts)
