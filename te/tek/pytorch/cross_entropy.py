"""Cross entropy that keeps no copy of the logits."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tek.pytorch.device import dense, dtype_name
from tek.pytorch.runner import Program, cached
from tek.pytorch.tensor.base import plain
from tek.pytorch.traced import Result, compilable
from tek_kernels.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_GRADIENT, CrossEntropy
from tek_kernels.plan import Array

__all__ = ["parallel_cross_entropy"]

_Call = Callable[..., list[Tensor]]
_is_compiling = torch.compiler.is_dynamo_compiling


@cached
def _programs(
    options: CrossEntropy, logits: Array, index: torch.dtype, device: torch.device
) -> tuple[_Call, Callable[[], _Call]]:
    """The loss, and a way to get its gradient, which evaluation never compiles."""
    inputs = {"logits": logits, "target": Array(logits.shape[:1], dtype_name(index))}
    forward = Program(CROSS_ENTROPY, options, inputs, device)
    saved = {"upstream" if name == "loss" else name: array for name, array in forward.plan.outputs.items()}
    return forward.call, functools.cache(lambda: Program(CROSS_ENTROPY_GRADIENT, options, inputs | saved, device).call)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inp: Tensor, target: Tensor, options: CrossEntropy) -> Tensor:
        logits, target = dense(inp), target.contiguous()
        array = Array((target.numel(), inp.shape[-1]), dtype_name(inp.dtype))
        forward, ctx.gradient = _programs(options, array, target.dtype, inp.device)
        loss, *saved = forward(logits, target)
        ctx.overwrite = options.overwrite
        ctx.save_for_backward(logits, target, *saved)
        # In place, since autograd forbids changing a view that a function returned, and callers do scale their loss.
        return loss if options.mean else loss.resize_(inp.shape[:-1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        logits, target, *saved = ctx.saved_tensors
        results = ctx.gradient()(logits, target, upstream.contiguous(), *saved)
        if ctx.overwrite:  # so that anything else that saved the logits raises, and does not use their gradient
            torch.autograd.graph.increment_version(logits)
        return logits.detach() if ctx.overwrite else results[0].view(logits.shape), None, None


def _checked_target(inp: Tensor, target: Tensor) -> Tensor:
    if not inp.dim():
        raise ValueError("inp is a scalar; accepted: logits [..., vocabulary]")
    if target.is_floating_point() or target.is_complex() or target.dtype is torch.bool:
        raise TypeError(f"target has type {target.dtype}; accepted: an integer type")
    tokens = [size for size in inp.shape[:-1] if size != 1]
    if [size for size in target.shape if size != 1] not in (tokens, [math.prod(tokens)]):
        raise ValueError(
            f"target has shape {tuple(target.shape)}; accepted: {tuple(inp.shape[:-1])}, or that flattened"
        )
    if target.device != inp.device:
        raise ValueError(f"target is on {target.device}; accepted: {inp.device}, like inp")
    return target if target.dtype in (torch.int32, torch.int64) else target.long()


def _result(inp: Tensor, target: Tensor, smoothing: float, mean: bool, *_: Any) -> Result:
    return Result((1,) if mean else inp.shape[:-1], torch.float32)


@compilable(_result)
def _loss(inp: Tensor, target: Tensor, smoothing: float, mean: bool, ignored: int, overwrite: bool) -> Tensor:
    # Under saved-tensor hooks, as in a checkpoint, autograd cannot notice that another user's logits were overwritten.
    overwrite = overwrite and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    return _CrossEntropy.apply(inp, _checked_target(inp, target), CrossEntropy(smoothing, mean, ignored, overwrite))


def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Any = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    overwrite_input: bool = False,
    _input: Tensor | None = None,
) -> Tensor:
    """The FP32 loss of each token of `inp` [..., vocabulary] or, with `reduce_loss`, their mean, of shape [1].

    The mean leaves out ignored targets, and is 0 if there are no others. A target that is neither in the vocabulary nor
    `ignore_idx` makes its token's loss and gradient NaN. With `overwrite_input`, backward writes the gradient over
    `inp`, and so can run only once; under saved-tensor hooks or `torch.compile` it does not. `is_cg_capturable` and
    `_input`, the old name of `inp`, are deprecated.
    """
    compiling = _is_compiling()  # a warning would break the graph
    if _input is not None and not compiling:
        warnings.warn("_input is deprecated: use inp", FutureWarning, stacklevel=2)
    if is_cg_capturable and not compiling:
        warnings.warn(
            "is_cg_capturable is deprecated: a CUDA graph can always capture this", FutureWarning, stacklevel=2
        )
    if dist_process_group is not None and (ranks := torch.distributed.get_world_size(dist_process_group)) != 1:
        raise NotImplementedError(f"dist_process_group has {ranks} ranks; accepted: None or a group of one")
    inp, target = plain(inp if _input is None else _input, "inp"), plain(target, "target")
    return _loss(inp, target, label_smoothing, bool(reduce_loss), ignore_idx, bool(overwrite_input) and not compiling)
