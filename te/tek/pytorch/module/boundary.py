"""`fp8_output` and `fp8_grad`: quantized tensors at a module's boundary, in the formats of its input and gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.compiled import ops
from tek.pytorch.handle import handle_of
from tek.pytorch.mode import MODES, run_while_tracing, untraced
from tek.pytorch.parallel.shared import Shared
from tek.pytorch.state import SLOTS, LayerState
from tek.pytorch.tensor import Float8CurrentScalingQuantizer
from tek.pytorch.tensor.base import QuantizedTensor, StraightThrough, plain
from tek.pytorch.tensor.specs import quantizer_for
from tek.pytorch.tensor.storage import public_arrays
from tek.pytorch.traced_tensor import FORMATS, format_of, is_traceable

_is_compiling = torch.compiler.is_dynamo_compiling


def _quantize(x: Tensor, state: LayerState, key: str, slot: str) -> Any:
    caster = state.caster(MODES[key], slot, x.device)
    if used := getattr(caster, "used", None):
        used()
    quantizer = state.public_quantizer(key, slot, x.device)
    if pooled := type(caster) is Shared and not (MODES[key].scheme.factory or caster.spec.row_scaled):
        quantizer.with_amax_reduction, quantizer.amax_reduction_group = True, state.divisions[0].group
    with quantizer._only(True, False):
        result = quantizer.quantize(x)
    if pooled:  # a later write is one rank's affair
        result._quantizer.with_amax_reduction, result._quantizer.amax_reduction_group = False, None
    if used:
        # Later writes, such as autograd's sums, must neither reach the module's slot nor saturate at its scale.
        result.update_quantizer(Float8CurrentScalingQuantizer(result._fp8_dtype, x.device, columnwise=False))
    return result


class _QuantizedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, quantize: Callable[..., Tensor], *arguments: Any) -> Tensor:
        ctx.quantize, ctx.arguments = quantize, arguments
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.quantize(grad, *ctx.arguments), None, *[None] * len(ctx.arguments)


@untraced
def quantize_output(y: Tensor, state: LayerState, key: str) -> Tensor:
    return y if MODES[key].calibrating else _quantize(y, state, key, "output")


@untraced
def quantize_gradient(x: Tensor, state: LayerState, key: str) -> Tensor:
    """x, unchanged, but its gradient arrives quantized."""
    return (
        x if MODES[key].calibrating else _QuantizedGradient.apply(plain(x, "inp"), _quantize, state, key, "grad_input")
    )


def _buffers(x: Tensor, handle: Tensor, key: str, slot: str, name: str) -> list[Tensor]:
    state = handle_of(handle).owner()._state  # type: ignore[union-attr]
    if slot == "output":
        state.quantizers(key, x.device)  # attention has not yet noted the recipe
    result = _quantize(x.detach(), state, key, slot)
    if (found := format_of(result)) != name:
        raise RuntimeError(f"a module's {slot} is now {found}; accepted in this compiled graph: {name}")
    return [ops.own(getattr(result, buffer)) for buffer in FORMATS[name].buffers]


def _fake_buffers(x: Tensor, handle: Tensor, key: str, slot: str, name: str) -> list[Tensor]:
    arrays = public_arrays(FORMATS[name].keywords["quantizer"]._spec(), x.shape, "row").values()
    return [x.new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in arrays]


_ARGUMENTS = "(Tensor x, Tensor handle, str key, str slot, str name)"
_OPS = {
    slot: ops.define(f"quantize_{slot}{_ARGUMENTS} -> Tensor[]", _buffers, _fake_buffers)
    for slot in ("output", "grad_input")
}


def _traced_quantize(x: Tensor, handle: Tensor, key: str, slot: str, name: str) -> Tensor:
    x = x.dequantize() if isinstance(x, QuantizedTensor) else x
    return FORMATS[name].tensor(_OPS[slot](x, handle, key, slot, name), x.shape, x.dtype)


def _traced_boundary(x: Tensor, *arguments: Any) -> Tensor:
    if arguments[2] == "output":
        return StraightThrough.apply(x, lambda x: _traced_quantize(x, *arguments))
    return _QuantizedGradient.apply(x, _traced_quantize, *arguments)


_boundary = ops.composite(f"boundary{_ARGUMENTS} -> Tensor", _traced_boundary)


@run_while_tracing
def _mode_facts(key: str) -> tuple[bool, bool]:
    return MODES[key].calibrating, MODES[key].scheme.factory is not None


@run_while_tracing
def _format(handle: Tensor | None, key: str, slot: str, device: torch.device) -> str:
    """The format of a slot's tensors; empty if a graph cannot hold them. Only a factory needs to know the module."""
    if handle is None:
        state = tuple(torch.ones(2, 1, dtype=torch.float32, device=device))
        quantizer = quantizer_for(getattr(MODES[key].scheme, SLOTS[slot][2]), device, state)
    else:
        quantizer = handle_of(handle).owner()._state.public_quantizer(key, slot, device)  # type: ignore[union-attr]
    if (
        not quantizer._has_spec()
        or quantizer.internal
        or not type(quantizer).__module__.startswith("tek.pytorch.tensor")
    ):
        return ""
    with quantizer._only(True, False):
        sample = quantizer.make_empty((32, 32), device=device)
    return format_of(sample) if is_traceable(sample) else ""


def at_boundary(x: Tensor, module: Any, key: str, slot: str) -> Tensor:
    """`quantize_output` for the slot "output", and `quantize_gradient` for "grad_input". Dynamo can trace it."""
    if _is_compiling():
        calibrating, custom = _mode_facts(key)
        if calibrating:
            return x
        if custom:
            id(module)  # Dynamo then guards its identity, since a factory may answer each module differently
        if name := _format(module._handle.tensor if custom else None, key, slot, x.device):
            return _boundary(plain(x, "inp"), module._handle.tensor, key, slot, name)
    return (quantize_output if slot == "output" else quantize_gradient)(x, module._state, key)


def with_quantized_output(outputs: Any, module: Any, key: str) -> Any:
    """A module's outputs, with the first quantized."""
    if isinstance(outputs, tuple):
        return with_quantized_output(outputs[0], module, key), *outputs[1:]
    return outputs if outputs.is_meta else at_boundary(outputs, module, key, "output")
