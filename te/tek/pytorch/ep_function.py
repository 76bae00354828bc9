"""Dispatch and combination, each as the other's gradient."""

from typing import Any

import torch
from torch import Tensor

from tek.pytorch.arrays import arrays_on
from tek.pytorch.ep_routes import Routes
from tek.pytorch.linear_function import first_order
from tek.pytorch.tensor.base import plain
from tek.pytorch.tensor.grouped_tensor import GroupedTensor
from tek.pytorch.tensor.mxfp8_tensor import MXFP8Quantizer


def _into(buffer: Tensor | None, x: Tensor) -> Tensor:
    """An alias with the buffer's version, so that autograd notices if a later call overwrites what it saved."""
    return x if buffer is None else buffer.detach().copy_(x.view(buffer.shape))


def _delivered(routes: Routes, x: Tensor, weights: Tensor | None, quantizer: MXFP8Quantizer | None) -> list[Tensor]:
    """An MXFP8 block lies within a token, so quantizing before the journey gives the bytes that after it would."""
    if quantizer is None:
        return routes.spread(x, weights)
    arrays, width = quantizer.quantize_impl(x)._arrays("row"), x.shape[1]
    data, *carried, scales = routes.spread(arrays["data"], weights, arrays["scale"][: len(x), : width // 32])
    scales = arrays_on(x.device).pad(scales, len(scales), arrays["scale"].shape[1])
    rows = GroupedTensor(
        (routes.rows, width),
        x.dtype,
        num_tensors=len(routes.counts),
        quantizer=quantizer,
        data=data.view(-1),
        scale_inv=scales.view(-1),
        first_dims=routes.counts,
    )
    return [rows, *carried]


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, routes: Routes, quantizer: Any, outs: tuple[Tensor | None, Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        ctx.routes = routes
        rows, carried = _delivered(routes, x, weights, quantizer)
        return _into(outs[0], rows), _into(outs[1], carried)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, dweights: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.routes.collect(plain(grad, "the gradient"), dweights), None, None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, routes: Routes, quantizer: Any, outs: tuple[Tensor | None]) -> Tensor:
        ctx.routes, ctx.quantizer, (ctx.out,) = routes, quantizer, outs
        return routes.collect(rows)[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = _delivered(ctx.routes, plain(grad, "the gradient"), None, ctx.quantizer)
        _into(ctx.out, rows)  # not returned: autograd might keep it as a `.grad`, or to add to, while others reuse it
        return rows, None, None, None
