"""The two backends that run on cuDNN: its own frontend, and torch's SDPA ops, which need nothing else installed."""

import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.attention import cudnn_graphs as graphs
from tek.pytorch.attention.flash import Forward, Gradients
from tek.pytorch.attention.problem import OFFSETS, BackwardPass, ForwardPass, Inputs, Problem, Unsupported
from tek.pytorch.device import allocator, arch_of, dense
from tek.pytorch.tensor.base import plain

#: The least batch x heads x queries x keys x head size that is worth a backward launch of its own, on an H100.
_PART = 2**36
#: A graph takes this many packed sequences, and runs again for each further group, so no count needs a new one.
_GROUP = 32


def _require(conditions: dict[str, Any]) -> None:
    for reason, holds in conditions.items():
        if not holds:
            raise Unsupported(reason)


def _check(problem: Problem, inputs: tuple[str, ...], backward: bool) -> None:
    """What both backends ask for."""
    options, operands = problem.options, problem.operands
    others = [name for name in problem.inputs if name not in inputs]
    spans = (
        sum((n - 1) * step for n, step in zip(*x, strict=True))
        for x in zip(operands.shapes, operands.strides, strict=True)
    )
    _require(
        {
            "it needs an NVIDIA GPU of sm_80 or later": arch_of(operands.device) >= 80,
            "it needs FP16 or BF16": operands.dtype is not torch.float32,
            "it is not given a score_mod": options.score_mod is None,
            f"it is not given {', '.join(others)}": not others,
            "its backward pass is not deterministic in linear memory": not (backward and problem.deterministic),
            "it does not give the largest logit": backward or not options.max_logit,
            "it has no FP8 with a 16-bit result": backward or not options.fp8,
            "it needs head sizes that are multiples of 8": not any(shape[-1] % 8 for shape in operands.shapes),
            "it needs a positive scale": (options.scale or 0) > 0,
            "it needs more than one query and key": min(operands.tokens) > 1 and all(operands.out_shape),
            "it is not given tensors of 2^31 elements": max(*spans, torch.Size(operands.out_shape).numel()) < 2**31,
        }
    )


def _bucket(count: int, least: int, step: int) -> int:
    """The next power of two, or beyond `step` its next multiple."""
    return -(-count // step) * step if count > step else max(least, 1 << (count - 1).bit_length())


def _spec(problem: Problem, backward: bool) -> graphs.Spec:
    options, operands = problem.options, problem.operands
    _check(problem, (*OFFSETS, "sink", "seed"), backward)
    lengths = [name in problem.inputs for name in OFFSETS[:2]]
    _require(
        {
            graphs.frontend()[1]: graphs.frontend()[0],
            "it needs a dropout below 1": options.dropout < 1,
            "it needs the lengths of both queries and keys": lengths[0] == lengths[1],
            "it packs sequences only on sm_90 and sm_10x": not problem.packing or 90 <= arch_of(operands.device) < 110,
        }
    )
    (q, k, v), layout = operands.shapes, operands.layout
    strides: list[Any]
    if problem.packing:
        batch = _GROUP
        seqlens = _bucket(problem.packing[1], 256, 2**30), _bucket(problem.packing[2], 256, 2**30)
        tokens = _bucket(q[0], 1024, 16384), _bucket(k[0], 1024, 16384)
        strides = [(n * s[0], s[1], s[0]) for n, s in zip((*seqlens, seqlens[1]), operands.strides, strict=True)]
    else:
        batch, seqlens, tokens = operands.batch, operands.tokens, None
        strides = [(s[layout.index("b")], s[2], s[layout.index("s")]) for s in operands.strides]
    left, right = (side if side < sum(seqlens) else -1 for side in options.window)
    return graphs.Spec(
        device=operands.device,
        dtype=operands.dtype,
        layout=layout,
        batch=batch,
        heads=(q[-2], k[-2]),
        seqlens=seqlens,
        widths=(q[-1], v[-1]),
        strides=(strides[0], strides[1], strides[2]),
        scale=options.scale_for(q[-1]),
        window=(left, right),
        bottom_right=options.bottom_right and max(left, right) >= 0 and (lengths[0] or seqlens[0] != seqlens[1]),
        dropout=options.dropout,
        padded=lengths[0],
        sink="sink" in problem.inputs and not backward,
        tokens=tokens if backward or not tokens else (1, 1),
    )


class _Extras:
    """Turns the inputs into the small tensors that a graph takes besides its operands."""

    def __init__(self, spec: graphs.Spec, problem: Problem) -> None:
        self.spec = spec
        if problem.packing:
            self._count = -(-problem.packing[0] // _GROUP) * _GROUP
            self._steps = graphs.token_steps(spec)

    def _filled(self, totals: Tensor) -> Tensor:
        """Empty sequences fill the last group. One entry more than cuDNN reads keeps each row of offsets aligned."""
        return torch.cat([totals, totals[-1:].expand(self._count + 2 - len(totals))])

    def __call__(self, inputs: Inputs) -> Iterator[dict[str, Tensor]]:
        """Those of each run of the graph."""
        made = self._of_all(inputs) if inputs else {}
        yield made
        for first in range(_GROUP, self._count if self.spec.tokens else 0, _GROUP):
            group = {name: x[first:] for name, x in made.items() if name.startswith(("offsets_", "seq_len_"))}
            if self.spec.dropout:  # or the groups would drop the same positions
                group["seed"] = made["seed"] + (first << 32)
            yield made | group

    def _of_all(self, inputs: Inputs) -> dict[str, Tensor]:
        spec, made = self.spec, {}
        if spec.tokens:
            given = [inputs.get(name, inputs[name.removesuffix("_padded")]) for name in OFFSETS]
            distinct = {x.data_ptr(): x for x in given}
            filled = {address: self._filled(x) for address, x in distinct.items()}
            q, kv, starts_q, starts_kv = (filled[x.data_ptr()] for x in given)
            starts = starts_q if starts_q is starts_kv else torch.stack([starts_q, starts_kv])[:, None]
            offsets = (self._steps * starts).flatten(0, 1).unbind()
            made = {f"offsets_{name}": row for name, row in zip(graphs.RAGGED, offsets, strict=True)}
        elif spec.padded:
            q, kv = inputs["cu_seqlens_q"], inputs["cu_seqlens_kv"]
        if spec.padded:
            made["seq_len_q"] = q.diff()
            made["seq_len_kv"] = made["seq_len_q"] if kv is q else kv.diff()
        if spec.dropout:
            made["seed"], made["offset"] = (half.long() for half in inputs["seed"])
        if spec.sink:
            made["sink"] = dense(inputs["sink"].float())
        return made


def sink_gradient(inputs: Inputs, out: Tensor, lse: Tensor, dout: Tensor, layout: str) -> Tensor | None:
    """A sink is part of `lse` and `out`, so cuDNN's backward pass need not know of it. Its own sum is far slower."""
    sink = inputs.get("sink")
    if sink is None or not sink.requires_grad:
        return None
    wide = out.float() if out.dtype is torch.float16 else out  # the product of a scaled loss would overflow
    delta = (wide * dout).unflatten(-1, (len(sink), -1)).sum(-1, dtype=torch.float32)
    lse = lse if layout == "thd" else lse.permute(0, 2, 1) if layout == "bshd" else lse.permute(2, 0, 1)
    share = (sink - lse).exp_().nan_to_num_(0.0).clamp_(max=1)  # padding's `lse` may be anything, but its `out` is 0
    return -(share * delta).flatten(0, -2).sum(0)


def frontend_forward(problem: Problem) -> ForwardPass:
    spec, operands = _spec(problem, backward=False), problem.operands
    graph, extras = graphs.forward(spec, problem.training), _Extras(spec, problem)
    rows = (operands.tokens[0], spec.heads[0]) if spec.tokens else (spec.batch, spec.heads[0], spec.seqlens[0])
    new_out = allocator(operands.out_shape, spec.dtype, spec.device)
    new_lse = allocator(rows, torch.float32, spec.device)

    def forward(q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> Forward:
        out, lse = new_out(), new_lse()
        if spec.padded:  # cuDNN leaves padding unwritten
            out.zero_()
        for more in extras(inputs):
            graph.run({"q": q, "k": k, "v": v, "out": out, "lse": lse, **more})
        return Forward(out, lse, None)

    return forward


def _with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def _in_parts(spec: graphs.Spec) -> graphs.Spec:
    """Cut a large causal pass into up to eight parts: by sequences, and then single sequences by heads."""
    # Each part of `lse` must start at a multiple of 16 bytes.
    causal = spec.window == (-1, 0) and not (spec.padded or spec.dropout or spec.seqlens[0] % 4)
    # With one hardware queue the parts would run one after another, which is slower than the whole.
    if not causal or arch_of(spec.device) != 90 or os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
        return spec
    worth = math.prod(spec.dims("q")) * spec.seqlens[1] // _PART
    count = next((count for count in (8, 4, 2) if count <= worth), 1)
    by_batch = math.gcd(count, spec.batch)
    by_heads = math.gcd(count // by_batch, spec.heads[1]) if by_batch == spec.batch else 1
    return spec._replace(parts=(by_batch, by_heads))


def frontend_backward(problem: Problem) -> BackwardPass:
    spec = _in_parts(_spec(problem, backward=True))
    graph, extras, strides = graphs.backward(spec), _Extras(spec, problem), problem.operands.strides
    new_dq, new_dk, new_dv = (allocator(tuple(shape), spec.dtype, spec.device) for shape in problem.operands.shapes)

    def backward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, inputs: Inputs) -> Gradients:
        if (q.stride(), k.stride(), v.stride()) != strides:  # offloading hands saved views back as dense copies
            q, k, v = map(_with_strides, (q, k, v), strides)
        dq, dk, dv = new_dq(), new_dk(), new_dv()
        tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dense(dout), "dq": dq, "dk": dk, "dv": dv}
        if spec.padded:
            for grad in (dq, dk, dv):
                grad.zero_()
        for more in extras(inputs):
            graph.run(tensors | more)
        return Gradients(dq, dk, dv, None, sink_gradient(inputs, out, lse, dout, spec.layout))

    return backward


def _sdpa_axes(problem: Problem, backward: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The permutations to torch's [batch, heads, tokens, size] and back."""
    options, operands = problem.options, problem.operands
    _check(problem, ("sink",) * backward, backward)
    square = operands.tokens[0] == operands.tokens[1]
    _require(
        {
            "it has no windows": options.window in ((-1, -1), (-1, 0)),
            "its diagonal is top left": square or not options.bottom_right or options.window[1] < 0,
            "it is not given head sizes above 128": max(shape[-1] for shape in operands.shapes) <= 128,
        }
    )
    there, back = ((0, 2, 1, 3),) * 2 if operands.layout == "bshd" else ((1, 2, 0, 3), (2, 0, 1, 3))
    with torch.inference_mode(False):
        head = torch.empty(128, dtype=operands.dtype, device=operands.device, requires_grad=problem.training)
        q, k, v = (head[: shape[-1]].expand(shape).permute(there) for shape in operands.shapes)
    parameters = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, options.window[1] == 0, True)
    _require({"torch declines": torch.backends.cuda.can_use_cudnn_attention(parameters)})
    return there, back


def _aligned(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else dense(plain(grad, "the gradient"))


def sdpa_forward(problem: Problem) -> ForwardPass:
    """Autograd can differentiate this pass by itself."""
    there, back = _sdpa_axes(problem, backward=False)
    causal, scale, shape = problem.options.window[1] == 0, problem.options.scale, problem.operands.out_shape

    def forward(q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> Forward:
        out, lse, *_ = torch._scaled_dot_product_cudnn_attention(
            q.permute(there), k.permute(there), v.permute(there), None, True, 0.0, causal, False, scale=scale
        )
        out = dense(out.permute(back)).view(shape)
        if out.requires_grad:  # torch would hand cuDNN a misaligned gradient as it is
            out.register_hook(_aligned)
        return Forward(out, lse.flatten(2), None)

    return forward


def sdpa_backward(problem: Problem) -> BackwardPass:
    there, back = _sdpa_axes(problem, backward=True)
    causal, scale, operands = problem.options.window[1] == 0, problem.options.scale, problem.operands
    heads, tokens = (*operands.shapes[0][:-1], -1), operands.tokens
    no_seed = torch.empty((), dtype=torch.int64, device=operands.device)
    op = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default

    def backward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, inputs: Inputs) -> Gradients:
        views = (x.permute(there) for x in (dense(dout).view(heads), q, k, v, out.view(heads)))
        grads = op(*views, lse[..., None], no_seed, no_seed, None, None, None, *tokens, 0.0, causal, scale=scale)
        dq, dk, dv = (x.permute(back) for x in grads)
        return Gradients(dq, dk, dv, None, sink_gradient(inputs, out, lse, dout, operands.layout))

    return backward
