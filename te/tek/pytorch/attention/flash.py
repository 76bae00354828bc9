"""The kernel library's flash attention on torch tensors, without autograd. `tek_kernels.attention` lists the inputs.

Views are read where they lie. Only q, k, v, out or dout whose heads are not contiguous and aligned is copied.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.pytorch.device import dtype_name
from tek.pytorch.runner import Program, cached
from tek_kernels.attention import ATTENTION, ATTENTION_BACKWARD, Attention
from tek_kernels.attention.problem import GRADIENTS, reads_in_place
from tek_kernels.plan import Array, Op


class Forward(NamedTuple):
    out: Tensor  # dense, in q's format
    lse: Tensor  # FP32 [batch, heads, queries], or [tokens, heads] for thd
    max_logit: Tensor | None  # FP32 [heads]


class Gradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None  # like the bias, with `bias_grad`
    dsink: Tensor | None  # like the sink


@cached
def _program(op: Op, options: Attention, layouts: tuple[Any, ...]) -> tuple[Program, tuple[str, ...]]:
    """The program for tensors that lie so, and which of them it needs dense copies of."""
    inputs, strides, copied, first = {}, [], [], layouts[0][4]
    for name, shape, stride, dtype, device, offset in layouts:
        if device != first:
            raise ValueError(f"attention: {name} is on {device}; accepted: {first}, like q")
        inputs[name] = Array(tuple(shape), dtype_name(dtype))
        if reads_in_place(name, inputs[name], stride, offset):
            strides.append((name, stride))
        else:
            copied.append(name)
    return Program(op, replace(options, strides=tuple(strides)), inputs, first), tuple(copied)


def _longest(options: Attention, tensors: dict[str, Tensor]) -> Attention:
    """Spare the reference the padding of every packed sequence to the length of the whole array."""
    offsets = [tensors.get(name) for name in ("cu_seqlens_q", "cu_seqlens_kv")]
    q, kv = (0 if x is None or x.dim() != 1 or len(x) < 2 else max(int(x.diff().max()), 0) for x in offsets)
    return replace(options, longest=(q, kv))


def _run(op: Op, options: Attention, given: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {name: x for name, x in given.items() if x is not None and name != "hidden"}
    if tensors["q"].is_cpu and "thd" in (options.q_format, options.kv_format):
        options = _longest(options, tensors)
    layouts = [(name, x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15) for name, x in tensors.items()]
    program, copied = _program(op, options, tuple(layouts))
    for name in copied:
        tensors[name] = tensors[name].detach().clone(memory_format=torch.contiguous_format)
    results = dict(zip(program.results, program.call(*tensors.values()), strict=True))
    for name in program.plan.updated:
        results[name] = given[name].copy_(tensors[name]) if name in copied else given[name]
    return results


def _other_axes(rows: Tensor) -> tuple[int, ...]:
    """Those of an array shaped like `lse`, but for the heads."""
    return (0, 2) if rows.dim() == 3 else (0,)


def _forward(results: dict[str, Tensor], hidden: Tensor | None) -> Forward:
    top = results.get("row_max")
    if top is not None:
        top = top if hidden is None else top.masked_fill(hidden, -torch.inf)
        top = top.amax(_other_axes(top)) if top.numel() else top.new_full(top.shape[1:2], -torch.inf)
    return Forward(results["out"], results["lse"], top)


def forward(options: Attention, q: Tensor, k: Tensor, v: Tensor, **inputs: Tensor | None) -> Forward:
    """Inputs that are None are left out. `hidden`, which broadcasts to `lse`, marks queries that have no logits."""
    return _forward(_run(ATTENTION, options, {"q": q, "k": k, "v": v, **inputs}), inputs.get("hidden"))


def forward_rounded(
    options: Attention, q: Tensor, k: Tensor, v: Tensor, **inputs: Tensor | None
) -> tuple[Forward, list[Tensor]]:
    """With `options.rounded`: also q, k and v as FP8 rounded them, dense, to save for a 16-bit backward pass."""
    results = _run(ATTENTION, options, {"q": q, "k": k, "v": v, **inputs})
    return _forward(results, inputs.get("hidden")), [results[f"{name}_rounded"] for name in "qkv"]


def backward(
    options: Attention, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, **inputs: Any
) -> Gradients:
    """Takes the forward pass's inputs, and may take `dq`, `dk` and `dv` to write into, such as views of one buffer."""
    given = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout, **inputs}
    results = _run(ATTENTION_BACKWARD, options, given)
    dbias, dsink = results.get("dbias"), results.get("dsink")
    if dbias is not None:
        dbias = dbias.sum_to_size(inputs["bias"].shape).to(inputs["bias"].dtype)
    if dsink is not None:
        dsink = dsink.sum(_other_axes(dsink)).to(inputs["sink"].dtype)
    dq, dk, dv = (results[name] for name in GRADIENTS)
    return Gradients(dq, dk, dv, dbias, dsink)
