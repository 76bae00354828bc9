"""A norm's two directions on torch tensors, alone or as the first step of a fused layer."""

import functools
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.casting import Source
from tek.pytorch.device import dense, dtype_name
from tek.pytorch.linear_function import fast_apply, first_order
from tek.pytorch.runner import Program, cached
from tek.pytorch.tensor.base import plain
from tek.pytorch.unquantized import IDENTITY
from tek_kernels.norm import NORM, NORM_GRADIENT, Norm, Normalize, NormGradient
from tek_kernels.plan import Array


class Normalizer:
    """A norm on fixed shapes, over the trailing dimensions that its parameters have. Any strides will do."""

    def __init__(
        self,
        norm: Norm,
        shape: torch.Size,
        weight_shape: torch.Size,
        dtype: torch.dtype,
        weight_dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._norm, self._device, cols = norm, device, weight_shape.numel()
        self._weight_dtype = weight_dtype
        rows = shape.numel() // cols
        self._shapes = {"out": shape, "dx": shape, "dgamma": weight_shape, "dbeta": weight_shape}
        self._x, self._weight = Array((rows, cols), dtype_name(dtype)), Array((cols,), dtype_name(weight_dtype))
        inputs = {"x": self._x, "gamma": self._weight} | ({} if norm.rms else {"beta": self._weight})
        self._source = Source(NORM, functools.partial(Normalize, norm), inputs, device, ("stats",), self._shapes)
        self._gradients: dict[tuple[bool, bool], Any] = {}

    def forward(
        self, caster: Any, x: Tensor, gamma: Tensor, beta: Any, row: bool, col: bool, out: bool
    ) -> list[Tensor]:
        """Those of the row copy, the column copy and the normalized x that are asked for, and the statistics."""
        inputs = (dense(x), dense(gamma)) if beta is None else (dense(x), dense(gamma), dense(beta))
        return caster.produce(self._source, inputs, row, col, out, None)

    def backward(
        self, x: Tensor, grad: Tensor, gamma: Tensor, stats: Tensor, residual: Tensor | None, parameters: bool
    ) -> tuple[Any, Any, Any]:
        """The gradients of x, with `residual` added, and if `parameters`, those of gamma and beta."""
        if gamma.dtype is not self._weight_dtype or gamma.device != self._device:
            found, wanted = f"{gamma.dtype} on {gamma.device}", f"{self._weight_dtype} on {self._device}"
            raise RuntimeError(f"the norm's weight is now {found}; accepted: {wanted}, as in the forward pass")
        key = parameters, residual is not None
        call = self._gradients.get(key) or self._gradients.setdefault(key, self._plan_gradient(*key))
        inputs = dense(x), dense(grad), dense(gamma), stats
        dx, *sums = call(*inputs) if residual is None else call(*inputs, dense(plain(residual, "the gradient")))
        return dx, *sums, *[None] * (2 - len(sums))  # type: ignore[return-value]

    def _plan_gradient(self, parameters: bool, residual: bool) -> Any:
        stats = Array((1 if self._norm.rms else 2, self._x.shape[0]), "float32")
        inputs = {"x": self._x, "grad": self._x, "gamma": self._weight, "stats": stats}
        inputs |= {"residual": self._x} if residual else {}
        return Program(NORM_GRADIENT, NormGradient(self._norm, parameters), inputs, self._device, (), self._shapes).call


_normalizer = cached(Normalizer)


def normalizer(norm: Norm, x: Tensor, gamma: Tensor) -> Normalizer:
    return _normalizer(norm, x.shape, gamma.shape, x.dtype, gamma.dtype, x.device)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor | None, norm: Normalizer) -> Tensor:
        out, stats = norm.forward(IDENTITY, x, gamma, beta, False, False, True)
        ctx.save_for_backward(x, gamma, stats)
        ctx.norm = norm
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, gamma, stats), needed = ctx.saved_tensors, ctx.needs_input_grad
        return *ctx.norm.backward(x, plain(grad, "the gradient"), gamma, stats, None, needed[1] or needed[2]), None


_apply = fast_apply(_Norm)


def normalize(norm: Norm, x: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
    """Normalize over the trailing dimensions that gamma has."""
    return _apply(x, gamma, beta, normalizer(norm, x, gamma))
