"""Cross entropy that keeps no copy of the logits."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tek.pytorch.device import dense, dtype_name
from tek.pytorch.parallel import comm
from tek.pytorch.parallel.agreement import agree
from tek.pytorch.parallel.tensor import is_several, ranks_of
from tek.pytorch.runner import Program, cached, run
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


def _across_shards(options: CrossEntropy, logits: Tensor, target: Tensor, own: Tensor, group: Any) -> list[Tensor]:
    """The loss and what to save, from this rank's `stats`. Every rank combines them in one order, to the same bits."""
    stats = comm.all_gather(own[None], group).wait()
    largest = stats[..., 0].amax(0)
    stats[..., 1] *= (stats[..., 0] - largest).exp()
    stats = stats.sum(0)
    stats[:, 0] = largest
    found = run(CROSS_ENTROPY, options, logits=logits, target=target.view(-1), stats=stats)
    return [found.pop("loss"), stats, *found.values()]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inp: Tensor, target: Tensor, options: CrossEntropy, group: Any) -> Tensor:
        logits, target = dense(inp), target.contiguous()
        array = Array((target.numel(), inp.shape[-1]), dtype_name(inp.dtype))
        forward, ctx.gradient = _programs(options, array, target.dtype, inp.device)
        loss, *saved = forward(logits, target)
        if group is not None:
            loss, *saved = _across_shards(options, logits.view(array.shape), target, saved[0], group)
        ctx.overwrite = options.overwrite
        ctx.save_for_backward(logits, target, *saved)
        # In place, since autograd forbids changing a view that a function returned, and callers do scale their loss.
        return loss if options.mean else loss.resize_(inp.shape[:-1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        logits, target, *saved = ctx.saved_tensors
        results = ctx.gradient()(logits, target, upstream.contiguous(), *saved)
        if ctx.overwrite:  # so that anything else that saved the logits raises, and does not use their gradient
            torch.autograd.graph.increment_version(logits)
        return logits.detach() if ctx.overwrite else results[0].view(logits.shape), None, None, None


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
def _loss(
    inp: Tensor, target: Tensor, smoothing: float, mean: bool, ignored: int, overwrite: bool, group: str
) -> Tensor:
    """`group` is the name of a process group, which a compiled graph can hold, or empty."""
    # Under saved-tensor hooks, as in a checkpoint, autograd cannot notice that another user's logits were overwritten.
    overwrite = overwrite and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    target, options, ranks = _checked_target(inp, target), CrossEntropy(smoothing, mean, ignored, overwrite), None
    if group:
        ranks = torch.distributed.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
        agree(ranks, "parallel_cross_entropy", shape=inp.shape, label_smoothing=smoothing, ignore_idx=ignored)
        options = replace(options, shard=ranks.rank(), shards=ranks.size())
    return _CrossEntropy.apply(inp, target, options, ranks)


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

    With `dist_process_group`, each rank has an equal part of the vocabulary, in order, and all have the whole target.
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
    divided = dist_process_group is not None and is_several(ranks_of(dist_process_group, name="dist_process_group"))
    inp, target = plain(inp if _input is None else _input, "inp"), plain(target, "target")
    overwrite, group = bool(overwrite_input) and not compiling, dist_process_group.group_name if divided else ""
    return _loss(inp, target, label_smoothing, bool(reduce_loss), ignore_idx, overwrite, group)
