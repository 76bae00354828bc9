"""Manifold-constrained hyper-connections: four residual streams x [s, b, C, 4], mixed anew for each token.

    branch_input, H_post, H_res = mhc_generate_mix_and_aggregate(x, phi, alpha, beta)
    x = mhc_fused_expand_combine(branch(branch_input), None, H_post, x, H_res, 4)

Any leading dimensions may stand for [s, b]. `use_tf32` matters only to the projection: all else is in full FP32.

`fused_grad_x_acc_buffer` is an FP32 tensor of x's size, in which backward sums x's three gradients. Give the same one
to the projection, the aggregation and the expansion of one x, or to none: the expansion overwrites it, the aggregation
adds to it, and only the projection hands the sum to autograd.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tek.common.checks import choice
from tek.pytorch.linear_function import first_order
from tek.pytorch.runner import run
from tek.pytorch.tensor.base import FLOAT_TYPES, plain
from tek.pytorch.traced import UNTRACED, Result, compilable
from tek_kernels.mhc import AGGREGATE, EXPAND, MIXES, PADDED, PROJECTION, SCALE, SINKHORN, STREAMS, Mix
from tek_kernels.plan import Op

__all__ = [
    "check_deterministic",
    "mhc_fused_aggregate",
    "mhc_fused_expand_combine",
    "mhc_fused_projection",
    "mhc_fused_scale",
    "mhc_fused_sinkhorn",
    "mhc_generate_mix_and_aggregate",
]

_DEFAULT, _SQUARE = Mix(), STREAMS**2
#: The argument that each of the ops' inputs comes from, where their names differ.
_ARGUMENTS = {"weight": "norm_weight", "h": "H", "pre": "H_pre", "post": "H_post", "res": "H_res"}
_BUFFER = "fused_grad_x_acc_buffer"

Shape = tuple[int, ...]


def _operands(**given: tuple[Any, Shape, Shape]) -> dict[str, Tensor]:
    """Each is (tensor or None, the shape that callers know it by, the op's). Tokens may come flattened."""
    operands: dict[str, Tensor] = {}
    for name, (x, shape, flat) in given.items():
        argument = _ARGUMENTS.get(name, name)
        if x is None and name in ("weight", "bias"):
            continue
        x = plain(x, argument)
        if x.dtype not in FLOAT_TYPES:
            raise TypeError(f"{argument} has type {x.dtype}; accepted: {', '.join(map(str, FLOAT_TYPES))}")
        if x.shape != shape and [size for size in x.shape if size != 1] != [size for size in flat if size != 1]:
            raise ValueError(f"{argument} has shape {tuple(x.shape)}; accepted: {tuple(shape)}")
        if operands and x.device != (device := next(iter(operands.values())).device):
            raise ValueError(f"{argument} is on {x.device}; accepted: {device}, like the other inputs")
        operands[name] = x if x.shape == flat else x.reshape(flat)
    return operands


def _tokens(name: str, x: Any, *trailing: int | str) -> tuple[Shape, int]:
    """The leading dimensions of x and their product. A trailing size that is named may be any."""
    shape, count = tuple(plain(x, name).shape), len(trailing)
    pairs = zip(shape[-count:], trailing, strict=False)
    if len(shape) < count or any(size != wanted for size, wanted in pairs if isinstance(wanted, int)):
        raise ValueError(f"{name} has shape {shape}; accepted: [..., {', '.join(map(str, trailing))}]")
    return shape[:-count], math.prod(shape[:-count])


def _buffer(buffer: Any, x: Tensor) -> Tensor | None:
    if buffer is None:
        return None
    buffer, wanted = plain(buffer, _BUFFER), (torch.float32, x.numel(), x.device)
    if (buffer.dtype, buffer.numel(), buffer.device) != wanted or not buffer.is_contiguous():
        found = f"{buffer.dtype}{list(buffer.shape)} with strides {buffer.stride()} on {buffer.device}"
        raise ValueError(f"{_BUFFER} is {found}; accepted: a contiguous float32 tensor of x's size on {x.device}")
    return buffer.detach().view(x.shape)


def _upstream(**grads: Tensor) -> dict[str, Tensor]:
    return {name: plain(grad, "the gradient") for name, grad in grads.items()}


class _Step(torch.autograd.Function):
    """One op. No result is saved, and none is a view, so callers may change them in place."""

    @staticmethod
    def forward(ctx: Any, op: Op, options: Mix, names: Any, shapes: Any, buffer: Any, *inputs: Tensor) -> Any:
        results = run(op, options, **dict(zip(names, inputs, strict=True)))
        ctx.save_for_backward(*inputs)
        ctx.facts = op, options, names, buffer, {name: x.shape for name, x in results.items()}
        return tuple(x.resize_(shape) for x, shape in zip(results.values(), shapes, strict=True))

    @staticmethod
    @first_order
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        op, options, names, buffer, shapes = ctx.facts
        inputs = dict(zip(names, ctx.saved_tensors, strict=True)) | ({} if buffer is None else {"total": buffer})
        given = {f"d{name}": grad.reshape(shapes[name]) for name, grad in zip(shapes, upstream, strict=True)}
        grads = run(op, options, **inputs, **_upstream(**given))
        if "bias" in names and ctx.needs_input_grad[5 + names.index("bias")]:
            grads["dbias"] = grads["df"].sum(0, dtype=torch.float32)
        return None, None, None, None, None, *(grads.get(f"d{name}") for name in names)


def _step(op: Op, options: Mix, operands: dict[str, Tensor], shapes: tuple[Shape, ...], buffer: Any = None) -> Any:
    buffer = None if buffer is None else _buffer(buffer, operands["x"])
    return _Step.apply(op, options, tuple(operands), shapes, buffer, *operands.values())


class _Generate(torch.autograd.Function):
    """Four ops as one node, so that the projection's kernel adds the aggregation's gradient of x to its own."""

    @staticmethod
    def forward(ctx: Any, options: Mix, lead: Shape, buffer: Any, *inputs: Tensor) -> Any:
        x, phi, alpha, beta, *weight = inputs
        projected = run(PROJECTION, options, x=x.flatten(1), phi=phi, **dict(zip(("weight",), weight, strict=False)))
        pre, post, logits = run(SCALE, _DEFAULT, **projected, alpha=alpha, beta=beta).values()
        out, res = run(AGGREGATE, _DEFAULT, x=x, pre=pre)["out"], run(SINKHORN, _DEFAULT, res=logits)["out"]
        ctx.save_for_backward(*projected.values(), pre, logits, *inputs)
        ctx.facts = options, buffer
        return out.resize_(*lead, x.shape[1]), post.resize_(*lead, STREAMS), res.resize_(*lead, STREAMS, STREAMS)

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor, dpost: Tensor, dres: Tensor) -> Any:
        (options, buffer), (h, ms, pre, logits, x, phi, alpha, beta, *weight) = ctx.facts, ctx.saved_tensors
        total = {} if buffer is None else {"total": buffer}
        mixed = run(AGGREGATE, _DEFAULT, x=x, pre=pre, **_upstream(dout=dout.reshape(x.shape[:2])), **total)
        given = run(SINKHORN, _DEFAULT, res=logits, **_upstream(dout=dres.reshape(logits.shape)))
        given |= _upstream(dpre=mixed["dpre"], dpost=dpost.reshape(pre.shape))
        scaled = run(SCALE, _DEFAULT, h=h, ms=ms, alpha=alpha, beta=beta, **given)
        given = {"dh": scaled["dh"], "dms": scaled["dms"], "total": mixed["total" if total else "dx"].flatten(1)}
        given |= dict(zip(("weight",), weight, strict=False))
        dx, dphi, *dweight = run(PROJECTION, options, x=x.flatten(1), phi=phi, **given).values()
        return None, None, None, dx.view(x.shape), dphi, scaled["dalpha"], scaled["dbeta"], *dweight


def _weights(phi: Any, norm_weight: Any, width: int) -> dict[str, tuple[Any, Shape, Shape]]:
    return {"phi": (phi, (MIXES, width), (MIXES, width)), "weight": (norm_weight, (width,), (width,))}


def _gains(alpha: Any, beta: Any) -> dict[str, tuple[Any, Shape, Shape]]:
    return {"alpha": (alpha, (3,), (3,)), "beta": (beta, (1, MIXES), (MIXES,))}


def _streams(x: Any) -> tuple[Shape, int, int, tuple[Any, Shape, Shape]]:
    lead, tokens = _tokens("x", x, "C", STREAMS)
    return lead, tokens, x.shape[-2], (x, x.shape, (tokens, x.shape[-2], STREAMS))


# What `torch.compile` is told of each call. It cannot see one backward pass hand a buffer to the next.
def _projected(x: Tensor, phi: Tensor, norm_weight: Any, exact: bool, buffer: Any) -> Any:
    results = Result((*x.shape[:-1], PADDED), torch.float32), Result(x.shape[:-1], torch.float32)
    return results if buffer is None else UNTRACED


def _scaled(h: Tensor, *_: Any) -> Any:
    return (*[Result((*h.shape[:-1], width), h.dtype) for width in (STREAMS, STREAMS, _SQUARE)],)


def _aggregated(x: Tensor, pre: Tensor, buffer: Any) -> Any:
    return Result(x.shape[:-1], x.dtype) if buffer is None else UNTRACED


def _expanded(x: Tensor, f: Tensor, bias: Any, post: Tensor, res: Tensor, buffer: Any) -> Any:
    return Result(x.shape, x.dtype) if buffer is None else UNTRACED


def _generated(x: Tensor, phi: Tensor, alpha: Tensor, beta: Tensor, norm_weight: Any, exact: bool, buffer: Any) -> Any:
    post, res = (*x.shape[:-2], STREAMS), (*x.shape[:-2], STREAMS, STREAMS)
    results = Result(x.shape[:-1], x.dtype), Result(post, torch.float32), Result(res, torch.float32)
    return results if buffer is None else UNTRACED


@compilable(_projected)
def _project(x: Tensor, phi: Tensor, norm_weight: Any, exact: bool, buffer: Any) -> Any:
    lead, tokens = _tokens("x", x, "K")
    operands = _operands(x=(x, x.shape, (tokens, x.shape[-1])), **_weights(phi, norm_weight, x.shape[-1]))
    return _step(PROJECTION, Mix(exact), operands, ((*lead, PADDED), lead), buffer)


@compilable(_scaled)
def _scale(h: Tensor, ms: Tensor, alpha: Tensor, beta: Tensor) -> Any:
    lead, tokens = _tokens("H", h, PADDED)
    operands = _operands(h=(h, h.shape, (tokens, PADDED)), ms=(ms, lead, (tokens,)), **_gains(alpha, beta))
    return _step(SCALE, _DEFAULT, operands, tuple((*lead, width) for width in (STREAMS, STREAMS, _SQUARE)))


@compilable(lambda res, _: Result(res.shape, res.dtype))
def _sinkhorn(res: Tensor, iterations: int) -> Tensor:
    operands = _operands(res=(res, res.shape, (_tokens("H_res", res, STREAMS, STREAMS)[1], _SQUARE)))
    return _step(SINKHORN, Mix(iterations=iterations), operands, (res.shape,))[0]


@compilable(_aggregated)
def _aggregate(x: Tensor, pre: Tensor, buffer: Any) -> Tensor:
    lead, tokens, width, streams = _streams(x)
    operands = _operands(x=streams, pre=(pre, (*lead, STREAMS), (tokens, STREAMS)))
    return _step(AGGREGATE, _DEFAULT, operands, ((*lead, width),), buffer)[0]


@compilable(_expanded)
def _expand(x: Tensor, f: Tensor, bias: Any, post: Tensor, res: Tensor, buffer: Any) -> Tensor:
    lead, tokens, width, streams = _streams(x)
    operands = _operands(
        x=streams,
        f=(f, (*lead, width), (tokens, width)),
        bias=(bias, (width,), (width,)),
        post=(post, (*lead, STREAMS), (tokens, STREAMS)),
        res=(res, (*lead, STREAMS, STREAMS), (tokens, _SQUARE)),
    )
    return _step(EXPAND, _DEFAULT, operands, (x.shape,), buffer)[0]


@compilable(_generated)
def _generate(x: Tensor, phi: Tensor, alpha: Tensor, beta: Tensor, norm_weight: Any, exact: bool, buffer: Any) -> Any:
    lead, _, width, streams = _streams(x)
    weights = _weights(phi, norm_weight, width * STREAMS)
    operands = _operands(x=streams, phi=weights["phi"], **_gains(alpha, beta), weight=weights["weight"])
    return _Generate.apply(Mix(exact), lead, _buffer(buffer, operands["x"]), *operands.values())


def check_deterministic(operator: str, use_split_k: bool = False) -> None:
    """TE's guard for `NVTE_ALLOW_NONDETERMINISTIC_ALGO=0`. Every operator passes: these kernels have no atomics."""
    if not isinstance(operator, str):
        raise TypeError(f"operator is {operator!r}; accepted: an op's name")


def mhc_generate_mix_and_aggregate(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    beta: Tensor,
    norm_weight: Tensor | None = None,
    use_tf32: bool = True,
    fused_grad_x_acc_buffer: Tensor | None = None,
    use_split_k: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Projection, scale, Sinkhorn and aggregation. Gives the branch's input [s, b, C], H_post and H_res."""
    return _generate(x, phi, alpha, beta, norm_weight, not use_tf32, fused_grad_x_acc_buffer)


def mhc_fused_projection(
    x: Tensor,
    phi: Tensor,
    use_tf32: bool = True,
    norm_weight: Tensor | None = None,
    fused_grad_x_acc_buffer: Tensor | None = None,
    use_split_k: bool = False,
) -> tuple[Tensor, Tensor]:
    """H [M, 32] = x [M, K]·(phi [24, K] ∘ norm_weight [K])ᵀ, padded with zeros, and the mean of x² [M]: both FP32."""
    return _project(x, phi, norm_weight, not use_tf32, fused_grad_x_acc_buffer)


def mhc_fused_scale(H: Tensor, alpha: Tensor, beta: Tensor, ms: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """With z = H·alpha/√ms + beta: H_pre [M, 4] = sigmoid(z), H_post [M, 4] = 2·sigmoid(z) and H_res [M, 16] = z."""
    choice("n", n, (STREAMS,))
    return _scale(H, ms, alpha, beta)


def mhc_fused_sinkhorn(H_res: Tensor, n: int = 4, recompute_hist: bool = True, iters: int = 20) -> Tensor:
    """exp(H_res [s, b, 4, 4]), with its rows and then its columns scaled to sum to 1, `iters` times."""
    choice("n", n, (STREAMS,))
    return _sinkhorn(H_res, iters)


def mhc_fused_aggregate(
    x: Tensor, H_pre: Tensor, n: int, use_tf32: bool = True, fused_grad_x_acc_buffer: Tensor | None = None
) -> Tensor:
    """x [s, b, C, 4]·H_pre [s, b, 4], as [s, b, C]."""
    choice("n", n, (STREAMS,))
    return _aggregate(x, H_pre, fused_grad_x_acc_buffer)


def mhc_fused_expand_combine(
    f: Tensor,
    bias: Tensor | None,
    H_post: Tensor,
    x: Tensor,
    H_res: Tensor,
    n: int,
    use_tf32: bool = True,
    fused_grad_x_acc_buffer: Tensor | None = None,
) -> Tensor:
    """(f [s, b, C] + bias [C]) ⊗ H_post [s, b, 4] + x [s, b, C, 4]·H_res [s, b, 4, 4]."""
    choice("n", n, (STREAMS,))
    return _expand(x, f, bias, H_post, H_res, fused_grad_x_acc_buffer)
