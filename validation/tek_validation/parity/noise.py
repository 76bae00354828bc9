"""FP64 arithmetic that is exact, or that adds each format's rounding error wherever an implementation may round.

How far that noise moves a model's results is their budget: docs/parity.md has the argument.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tek.common.scheme import Scheme
from tek_validation.parity import budgets
from tek_validation.parity.models import Gemm, gemms


class Exact:
    def stored(self, x: Tensor) -> Tensor:
        """A result that may be rounded to the working type, as may its gradient."""
        return x

    def parameter(self, x: Tensor) -> Tensor:
        """A value that is exact in the working type, to which its gradient is rounded."""
        return x

    def summed(self, x: Tensor, terms: int) -> Tensor:
        """The result of FP32 sums, which is not rounded any further."""
        return x

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """x·Wᵀ, whose operands the recipe quantizes."""
        return x @ weight.T


class Noisy(Exact):
    def __init__(self, dtype: str, scheme: Scheme | None, arch: int, seed: int) -> None:
        self._rounding, self._arch, self.gemms = budgets.elementwise(dtype), arch, gemms(scheme)
        self._generator = torch.Generator().manual_seed(seed)

    def blur(self, x: Tensor, error: float) -> Tensor:
        """With independent, uniform relative errors of that root mean square."""
        noise = torch.rand(x.shape, generator=self._generator).sub_(0.5)
        return x + x * noise * (math.sqrt(12) * error)

    def product(self, gemm: Gemm, a: Tensor, b: Tensor) -> Tensor:
        narrow = budgets.is_narrow(gemm.a, self._arch) and budgets.is_narrow(gemm.b, self._arch)
        exact = self.blur(a, budgets.quantization(gemm.a)) @ self.blur(b, budgets.quantization(gemm.b))
        return self.blur(exact, budgets.accumulation(len(b), narrow=narrow, fast=gemm.fast))

    def stored(self, x: Tensor) -> Tensor:
        return _Blur.apply(x, self, self._rounding, self._rounding)

    def parameter(self, x: Tensor) -> Tensor:
        return _Blur.apply(x, self, 0.0, self._rounding)

    def summed(self, x: Tensor, terms: int) -> Tensor:
        error = budgets.accumulation(terms, narrow=False)
        return _Blur.apply(x, self, error, error)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return _Product.apply(x.flatten(0, -2), weight, self).unflatten(0, x.shape[:-1])


class _Blur(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, noisy: Noisy, forward: float, backward: float) -> Tensor:
        ctx.noisy, ctx.error = noisy, backward
        return noisy.blur(x, forward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.noisy.blur(grad, ctx.error), None, None, None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, noisy: Noisy) -> Tensor:
        ctx.noisy = noisy
        ctx.save_for_backward(x, weight)
        return noisy.product(noisy.gemms["y"], x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), noisy = ctx.saved_tensors, ctx.noisy
        return noisy.product(noisy.gemms["dx"], grad, weight), noisy.product(noisy.gemms["dw"], grad.T, x), None
