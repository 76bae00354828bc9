"""The activations. A gated one is f(a)·b, where a is the first half of the last dimension and b the second."""

from typing import Any

import torch
from torch import Tensor

from tek.pytorch.casting import Caster
from tek.pytorch.device import dense
from tek.pytorch.fused_functions import _activation
from tek.pytorch.module import checks
from tek.pytorch.onnx import functional
from tek.pytorch.ops.basic.scaled import ScaledActivation
from tek.pytorch.ops.builtin import Builtin, floating
from tek.pytorch.runner import cached
from tek.pytorch.tensor.base import plain
from tek.pytorch.unquantized import IDENTITY
from tek_kernels.activation import ACTIVATIONS, Activation
from tek_kernels.spec import QuantSpec

kind_of = cached(Activation)
_CACHED = QuantSpec("current", "e4m3")


class ActivationOp(Builtin):
    """`cache_quantized_input` keeps the input for the backward pass in FP8, which costs the gradient some accuracy."""

    _direct = False
    _function: str
    glu_interleave_size: int | None = None

    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        super().__init__()
        self.cache_quantized_input = bool(cache_quantized_input)

    def _kind(self) -> Activation:
        return kind_of(self._function)

    def _part(self) -> str:
        return "" if self.cache_quantized_input or self.glu_interleave_size else "activation"

    def _width(self, width: int) -> int:
        """The output's last dimension."""
        parts = 1 + ACTIVATIONS[self._function][1]
        if not width or width % (multiple := parts * (self.glu_interleave_size or 1)):
            name = type(self).__name__
            raise ValueError(f"the input of {name} is {width} wide; accepted: a positive multiple of {multiple}")
        return width // parts

    def _like(self, x: Tensor, *extra: Tensor) -> Tensor:
        if not x.dim():
            raise ValueError("input has shape (); accepted: at least one dimension")
        return x.new_empty(*x.shape[:-1], self._width(x.shape[-1]), dtype=checks.autocast_type(x) or x.dtype)

    def _halves(self, x: Tensor) -> Tensor:
        """A view of x whose elements are in the order [a | b]."""
        block = self.glu_interleave_size
        return x.unflatten(-1, (x.shape[-1] // (2 * block), 2, block)).transpose(-3, -2) if block else x

    def op_onnx_forward(self, input_: Tensor, *extra: Tensor) -> Tensor:
        return functional.activate(self._kind(), self._halves(input_).reshape(input_.shape))

    def _apply_kernel(self, x: Tensor, grad: Tensor | None) -> Tensor:
        """The activation of x or, given the gradient of that, x's."""
        lead, width = x.shape[:-1], self._width(x.shape[-1])
        x = self._halves(x)
        sources = _activation(self._kind(), lead.numel(), width, x.dtype, x.device)
        if grad is None:
            return IDENTITY.produce(sources[0], (dense(x),), False, False, True, None)[0].resize_(*lead, width)
        dx = IDENTITY.produce(sources[1], (dense(x), dense(grad.to(x.dtype))), False, False, True, None)[0]
        return dx.view(x.shape).transpose(-3, -2).flatten(-3) if self.glu_interleave_size else dx.view(x.shape)

    def _forward(self, ctx: Any, x: Tensor) -> Tensor:
        if not x.dim():
            raise ValueError("input has shape (); accepted: at least one dimension")
        x = floating(x)
        y, ctx.dtype = self._apply_kernel(x, None), x.dtype
        if self.cache_quantized_input and ctx.requires_grad:
            ctx.input_shape = x.shape
            x = Caster(_CACHED, x.device).cast(x, x.shape[:-1].numel(), x.shape[-1], True, False, None)[0]
        ctx.save_for_backward(x)
        return y

    def op_backward(self, ctx: Any, grad_output: Tensor) -> tuple[Tensor, tuple[()]]:
        x = plain(ctx.saved_tensors[0], "the saved input")
        if x.dtype is torch.uint8:
            shape = ctx.input_shape
            x = Caster(_CACHED, x.device).restore(x, shape[:-1].numel(), shape[-1], ctx.dtype).view(shape)
        return self._apply_kernel(x, plain(grad_output, "the gradient")), ()


class GELU(ActivationOp):
    """GELU in its tanh form."""

    _function = "gelu"


class GEGLU(ActivationOp):
    """GELU(a)·b."""

    _function = "geglu"


class GLU(ActivationOp):
    """σ(a)·b."""

    _function = "glu"


class QGELU(ActivationOp):
    """x·σ(1.702x)."""

    _function = "qgelu"


class QGEGLU(ActivationOp):
    """QGELU(a)·b."""

    _function = "qgeglu"


class ReLU(ActivationOp):
    """max(x, 0)."""

    _function = "relu"


class ReGLU(ActivationOp):
    """ReLU(a)·b."""

    _function = "reglu"


class SReLU(ActivationOp):
    """ReLU(x)²."""

    _function = "srelu"


class ScaledSReLU(ScaledActivation, ActivationOp):
    """ReLU(x)², times a number for each row."""

    _function = "srelu"

    def __init__(self, *, activation_recompute_in_mlp: bool = False) -> None:
        super().__init__()
        self.activation_recompute_in_mlp = bool(activation_recompute_in_mlp)


class SReGLU(ActivationOp):
    """SReLU(a)·b."""

    _function = "sreglu"


class SiLU(ActivationOp):
    """x·σ(x)."""

    _function = "silu"
