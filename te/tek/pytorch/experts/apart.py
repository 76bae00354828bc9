"""Experts that run one by one, each with the quantizers of a plain linear layer.

This serves what no grouped kernel can: calibration, `tek.debug`, and custom recipes with quantizers of their own or
with formats that differ. It reads the split sizes on the host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch import linear_function
from tek.pytorch.casting import Quantizers
from tek.pytorch.device import is_dense
from tek.pytorch.experts.gemm import Stack
from tek.pytorch.experts.layer import GroupedLayer
from tek.pytorch.experts.quantizers import group_sums
from tek.pytorch.experts.splits import on_host
from tek.pytorch.tensor.base import plain


class _Handover:
    """A `Sink` that leaves each expert's GEMM undone, for the sink of them all."""

    def take(self, compute: Callable[..., Tensor], operands: Sequence[Tensor], joins: bool) -> Any:
        return compute, operands


def _each(weights: Stack) -> Sequence[Tensor]:
    return weights if isinstance(weights, list) else plain(weights, "weight").unbind()


def _gradients(
    computes: Sequence[Any], like: Tensor, shape: Any, dtype: torch.dtype, out: Any = None, accumulate: bool = False
) -> Stack:
    """What the grouped GEMM would do. A frozen expert has no GEMM."""
    out = like.new_empty(shape, dtype=dtype) if out is None else out
    for compute, part in zip(computes, out, strict=True):
        if compute and is_dense(part):
            compute(dtype, None, part if accumulate else None, part)
        elif compute:
            (part.add_ if accumulate else part.copy_)(compute(dtype, None, None))
    return out


class LayersApart(GroupedLayer):
    """`saved` holds nothing at the place of x, and ends in what each expert keeps of x and of its weight."""

    def divide(self, each: Sequence[Quantizers], parameters: Sequence[Tensor], splits: Tensor) -> None:
        if splits.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "the experts run one by one, on sizes that are read from the GPU; accepted in a CUDA graph: a built-in "
                "recipe or its quantizers, without calibration or tek.debug"
            )
        self._rows = on_host(splits, self.m)
        weights, sink = (
            _each(parameters[0] if self.p.single_weight else list(parameters[: self.p.weights])),
            _Handover(),
        )
        self._layers = [
            linear_function.describe(q, (rows,), self.x_dtype, weight, None, self.dtype, sink)  # type: ignore[arg-type]
            for q, rows, weight in zip(each, self._rows, weights, strict=False)
        ]

    def _groups(self, x: Tensor) -> Sequence[Tensor]:
        return x.reshape(self.m, x.shape[-1]).split(self._rows)[:-1]

    def _joined(self, results: list[Tensor], out: Tensor | None) -> Tensor:
        width = results[0].shape[-1]
        joined = torch.cat([*results, results[0].new_zeros(self._rows[-1], width)]).resize_(*self.sizes[0], width)
        return joined if out is None else out.copy_(joined)

    def cast(self, x: Tensor, splits: Tensor) -> list[Tensor]:
        return [plain(x, "inp")]

    def forward(
        self, copies: list[Tensor], parameters: Sequence[Tensor], splits: Tensor, scales: Any, out: Any
    ) -> tuple[Tensor, list[Any]]:
        weights, bias = self._split(parameters)
        results, kept = [], []
        factors = None if scales is None else self._groups(scales.reshape(-1, 1))
        for index, (layer, x, weight) in enumerate(
            zip(self._layers, self._groups(copies[0]), _each(weights), strict=True)
        ):
            y, *own = linear_function._forward(x, weight, None if bias is None or factors else bias[index], None, layer)
            results.append(y.addcmul_(factors[index], bias[index]) if factors and bias is not None else y)
            kept += own
        return self._joined(results, out), [splits, scales, bias if self.scales_dtype else None, None, *kept]

    def cast_grad(self, grad: Tensor, saved: Sequence[Any]) -> list[Any]:
        grad = plain(grad, "the gradient")
        grads: list[Any] = [layer.cast_grad(part) for layer, part in zip(self._layers, self._groups(grad), strict=True)]
        return [*grads, group_sums(grad, saved[0], saved[1], self.bias_dtype)] if self.bias_dtype else grads

    def input_gradient(self, grads: list[Any], saved: Sequence[Any]) -> Any:
        if self.x_dtype is None:
            return None
        each = zip(self._layers, grads, saved[5::2], strict=False)
        return self._joined([layer.input_gradient(own, weight) for layer, own, weight in each], self.dgrad_out)

    def _weight_gradient(self, grads: list[Any], saved: Sequence[Any]) -> tuple[Any, Sequence[Tensor]]:
        each = zip(self._layers, grads, saved[4::2], strict=False)
        jobs = [layer.parameter_gradients(own, x)[0] or (None, ()) for layer, own, x in each]
        compute = functools.partial(_gradients, [compute for compute, _ in jobs], saved[0], self.sizes[1:])
        return compute, [x for _, operands in jobs for x in operands]
