"""`fp8_output` and `fp8_grad`: quantized tensors at a module's boundary, in the formats of its input and gradient."""

from typing import Any

import torch
from torch import Tensor

from tek.pytorch.mode import MODES, untraced
from tek.pytorch.state import LayerState
from tek.pytorch.tensor import Float8CurrentScalingQuantizer
from tek.pytorch.tensor.base import plain


def _quantize(x: Tensor, state: LayerState, key: str, slot: str) -> Tensor:
    used = getattr(state.caster(MODES[key], slot, x.device), "used", None)
    if used:
        used()
    quantizer = state.public_quantizer(key, slot, x.device)
    with quantizer._only(True, False):
        result = quantizer.quantize(x)
    if used:
        # Later writes, such as autograd's sums, must neither reach the module's slot nor saturate at its scale.
        result.update_quantizer(Float8CurrentScalingQuantizer(result._fp8_dtype, x.device, columnwise=False))
    return result


class _QuantizedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, state: LayerState, key: str) -> Tensor:
        ctx.state, ctx.key = state, key
        return plain(x, "inp").detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _quantize(grad, ctx.state, ctx.key, "grad_input"), None, None


@untraced
def quantize_output(y: Tensor, state: LayerState, key: str) -> Tensor:
    return y if MODES[key].calibrating else _quantize(y, state, key, "output")


@untraced
def quantize_gradient(x: Tensor, state: LayerState, key: str) -> Tensor:
    """x, unchanged, but its gradient arrives quantized."""
    return x if MODES[key].calibrating else _QuantizedGradient.apply(x, state, key)
