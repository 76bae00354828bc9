"""Choosing who runs each pass of an attention call, and the autograd node that joins the two."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.pytorch.attention import cudnn, flash
from tek.pytorch.attention.flash import Forward, Gradients
from tek.pytorch.attention.problem import BackwardPass, ForwardPass, Inputs, Operands, Problem, Unsupported
from tek.pytorch.attention.settings import Settings
from tek.pytorch.compiled import replay
from tek.pytorch.device import arch_of, current_index, dense
from tek.pytorch.linear_function import fast_apply, first_order
from tek.pytorch.module import checks
from tek.pytorch.runner import cached
from tek.pytorch.tensor.base import plain
from tek_kernels import choices
from tek_kernels.hardware import has_gluon, why_no_kernels

_RoundingPass = Callable[[Tensor, Tensor, Tensor, Inputs], tuple[Forward, Sequence[Tensor]]]


def _flash_forward(problem: Problem) -> ForwardPass:
    def forward(q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> Forward:
        with torch._C._DisableAutocast():  # the reference's products are FP32
            out, lse, top = flash.forward(problem.options, q, k, v, **inputs)
        return Forward(out.flatten(-2), lse, top)

    return forward


def _flash_backward(problem: Problem) -> BackwardPass:
    heads = problem.operands.shapes[0][-2], problem.operands.shapes[2][-1]

    def backward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, inputs: Inputs) -> Gradients:
        if problem.options.kv_format == "paged":
            raise NotImplementedError("a call with inference_params has no gradient; accepted: inference_params=None")
        with torch._C._DisableAutocast():
            out, dout = out.unflatten(-1, heads), dout.unflatten(-1, heads)
            return flash.backward(problem.options, q, k, v, out, lse, dout, **inputs)

    return backward


class Backend(NamedTuple):
    """Each function gives a pass for a problem, or raises `Unsupported`."""

    title: str
    forward: Callable[[Problem], ForwardPass]
    backward: Callable[[Problem], BackwardPass]


#: Fastest first, but see `_candidates`. The last can run anything, as Triton kernels or as the reference.
BACKENDS = {
    "cudnn": Backend("cuDNN frontend", cudnn.frontend_forward, cudnn.frontend_backward),
    "sdpa": Backend("cuDNN through SDPA", cudnn.sdpa_forward, cudnn.sdpa_backward),
    "triton": Backend("kernel library", _flash_forward, _flash_backward),
}
allowed: tuple[str, ...] = tuple(BACKENDS)
#: On packed sequences up to this long, cuDNN's passes before and after its main kernels cost more than it gains.
_SHORT = 1024
#: cuDNN builds a graph for each dense length. Lengths that are not multiples of this are taken to vary.
_ROUND = 128
#: From this length on, and this many queries over all heads, the Gluon kernel's causal forward pass beats cuDNN's.
_LONG, _MANY = 4096, 2**18


@contextlib.contextmanager
def only(*names: str) -> Iterator[None]:
    """Try these backends alone, in this order and in every thread. A call that none of them can run raises."""
    global allowed
    before, allowed = allowed, tuple(checks.choice("the backend", name, tuple(BACKENDS)) for name in names)
    try:
        replay.forget()
        yield
    finally:
        allowed = before
        replay.forget()


class Plan(NamedTuple):
    forward: ForwardPass
    backward: BackwardPass | None  # None if there is no need for one
    gpu: int | None
    #: Takes `forward`'s place under FP8, and also gives q, k and v as it rounded them. With the originals, the backward
    #: pass's scores would not be those that `lse` sums, and large ones would be off by whole factors.
    rounding: _RoundingPass | None = None
    native: bool = False  # autograd can differentiate `forward` by itself, in less host time than our node takes


def _first(names: tuple[str, ...], attempt: Callable[[Backend], Any], label: str) -> tuple[Backend, Any]:
    reasons: list[str] = []
    for backend in map(BACKENDS.__getitem__, names):
        try:
            result = attempt(backend)
        except Unsupported as error:
            reasons.append(f"{backend.title}: {error}")
        else:
            choices.record("pytorch", label, backend.title, "; ".join(reasons))
            return backend, result
    raise NotImplementedError(f"no allowed backend can run {label}. {'; '.join(reasons)}")


def _candidates(problem: Problem, names: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The backends to try for the forward and the backward pass: the kernel library alone, where it is the fastest."""
    operands, arch, own = problem.operands, arch_of(problem.operands.device), ("triton",)
    if "triton" not in names or why_no_kernels(arch):
        return names, names
    if problem.packing and max(problem.packing[1:]) <= _SHORT:
        return own, own
    if names == tuple(BACKENDS) and not problem.packing and any(count % _ROUND for count in operands.tokens):
        return own, own
    q, _, v = operands.shapes
    causal = not problem.inputs and problem.options.window == (-1, 0) and q[-1] == v[-1] == 128
    large = operands.tokens[0] == operands.tokens[1] >= _LONG and q[:-1].numel() >= _MANY
    return own if causal and large and arch == 90 and has_gluon() else names, names


def _rounding_forward(problem: Problem) -> _RoundingPass:
    options = replace(problem.options, rounded=True)

    def forward(q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> tuple[Forward, Sequence[Tensor]]:
        with torch._C._DisableAutocast():
            (out, lse, top), rounded = flash.forward_rounded(options, q, k, v, **inputs)
        return Forward(out.flatten(-2), lse, top), rounded

    return forward


def _after_fp8(problem: Problem, bf16_backward: bool) -> Problem:
    """The backward pass's problem, whose q, k and v are the dense copies that `_rounding_forward` gives."""
    strides = tuple(torch.empty(shape, device="meta").stride() for shape in problem.operands.shapes)
    options = replace(problem.options, fp8=not bf16_backward)
    return problem._replace(options=options, operands=replace(problem.operands, strides=strides))


def _with_finite_lse(backward: BackwardPass) -> BackwardPass:
    """Our forward pass gives -inf for a query that sees no key, which cuDNN would subtract from scores of -inf."""
    return lambda q, k, v, out, lse, dout, inputs: backward(
        q, k, v, out, lse.nan_to_num(torch.nan, torch.inf, 0.0), dout, inputs
    )


@cached
def plan(
    settings: Settings,
    operands: Operands,
    inputs: tuple[str, ...],
    packing: tuple[int, int, int] | None,
    changes: tuple[tuple[str, Any], ...],
    training: bool,
    deterministic: bool,
    bf16_backward: bool,
    names: tuple[str, ...],
) -> Plan:
    """`changes` are options that depend on the tensors, and `names` the backends to try."""
    options = replace(settings.options, **dict(changes))
    if options.dropout and not training:  # a checkpoint's first pass must draw the mask that its second will
        both = plan(settings, operands, inputs, packing, changes, True, deterministic, bf16_backward, names)
        return Plan(both.forward, None, both.gpu)
    problem = Problem(options, operands, inputs, packing, training, deterministic)
    label, gpu = f"DotProductAttention {options.label}", operands.device.index
    forward_names, names = _candidates(problem, names)
    if not training:
        return Plan(_first(forward_names, lambda one: one.forward(problem), f"{label} forward")[1], None, gpu)
    rounding = _rounding_forward(problem) if options.fp8 and options.kv_format != "paged" else None
    later = _after_fp8(problem, bf16_backward) if rounding else problem
    if options.dropout:  # each backend has its own way from a seed to a mask
        _, (forward, backward) = _first(names, lambda one: (one.forward(problem), one.backward(later)), label)
        return Plan(forward, backward, gpu, rounding)
    first, forward = _first(forward_names, lambda one: one.forward(problem), f"{label} forward")
    second, backward = _first(names, lambda one: one.backward(later), f"{label} backward")
    if first is BACKENDS["triton"] is not second and (inputs or operands.tokens[0] != operands.tokens[1]):
        backward = _with_finite_lse(backward)
    return Plan(forward, backward, gpu, rounding, first is second is BACKENDS["sdpa"])


class _Attention(torch.autograd.Function):
    """Takes the inputs twice: by name, and as arguments that autograd can see."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, inputs: Inputs, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Any:
        if plan.rounding:
            (out, lse, top), (q, k, v) = plan.rounding(q, k, v, inputs)
        else:
            out, lse, top = plan.forward(q, k, v, inputs)
        ctx.save_for_backward(q, k, v, out, lse, *others)
        ctx.run, ctx.names = plan.backward, tuple(inputs)
        if top is not None:
            ctx.mark_non_differentiable(top)
        return out, top

    @staticmethod
    @first_order
    def backward(ctx: Any, dout: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *others = ctx.saved_tensors
        if type(dout) is not Tensor or not dout.data_ptr():
            dout = dense(plain(dout, "the gradient"))
        dq, dk, dv, dbias, dsink = ctx.run(q, k, v, out, lse, dout, dict(zip(ctx.names, others, strict=True)))
        return None, None, dq, dk, dv, *map({"bias": dbias, "sink": dsink}.get, ctx.names)


_apply = fast_apply(_Attention)


def attend(plan: Plan, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
    """The output, and the largest logits if the plan gives them."""
    if q.is_cuda and plan.gpu != current_index():
        with torch.cuda.device(plan.gpu):
            return attend(plan, q, k, v, inputs)
    if plan.backward and not plan.native:
        return _apply(plan, inputs, q, k, v, *inputs.values())
    out, _, top = plan.forward(q, k, v, inputs)
    return out, top
