"""Calls of `DotProductAttention`, and an FP64 model of them that shares no code with it.

The model takes one sequence at a time, cut out of the batch, so it has no layouts and no padding.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tek_kernels.spec import QuantSpec
from tek_validation.parity import budgets

_CAP = 1.5


@dataclass(frozen=True)
class Case:
    queries: tuple[int, ...] = (72, 72)  # each sequence's length
    keys: tuple[int, ...] = ()  # if they differ from those
    layout: str = "bshd"
    mask: str = "causal"
    heads: tuple[int, int] = 4, 2
    sizes: tuple[int, int] = 64, 64
    dtype: str = "bfloat16"
    window: tuple[int, int] | None = None
    bottom_right: bool | None = None
    scale: float | None = None
    padding: str = "offsets"  # or by a mask: "right" or "left"
    gap: int = 0  # unused tokens after each packed sequence
    bias: str = "no_bias"
    bias_shape: str = ""  # such as "1hss"; for ALiBi's own slopes, "h" or "bh"
    softmax: str = "vanilla"
    max_logit: bool = False
    packed: tuple[str, int] | None = None  # such as ("qkv_layer", -3)
    softcap: str = ""  # a score_mod, with a "given" or a "derived" gradient

    @property
    def lengths(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.queries, self.keys or self.queries


class Softcap:
    """cap·tanh(score / cap), as callbacks for cuDNN's graph. The gradient's reuses a tensor of the forward one's."""

    tensors = {"cap": torch.full((1, 1, 1, 1), _CAP)}

    def forward(self, graph: Any, score: Any, tensors: dict[str, Any]) -> Any:
        self.ratio = graph.div(a=score, b=tensors["cap"])
        return graph.mul(a=graph.tanh(input=self.ratio), b=tensors["cap"])

    def backward(self, graph: Any, grad: Any, tensors: dict[str, Any]) -> Any:
        inner = graph.tanh_backward(loss=graph.mul(a=grad, b=tensors["cap"]), input=self.ratio)
        return graph.div(a=inner, b=tensors["cap"])


class Trial:
    """A case's tensors, drawn on the CPU. Padding holds random numbers like the rest."""

    def __init__(self, case: Case) -> None:
        self.case, self._generator = case, torch.Generator().manual_seed(0)
        (heads, groups), (qk_size, v_size), batch = case.heads, case.sizes, len(case.queries)
        self.room = [max(lengths) for lengths in case.lengths]
        self.starts = [[0, *itertools.accumulate(n + case.gap for n in lengths)] for lengths in case.lengths]
        q_tokens, kv_tokens = (
            {"thd": (starts[-1],), "bshd": (batch, room), "sbhd": (room, batch)}[case.layout]
            for starts, room in zip(self.starts, self.room, strict=True)
        )
        self.leaves = {
            "q": self._draw(*q_tokens, heads, qk_size),
            "k": self._draw(*kv_tokens, groups, qk_size),
            "v": self._draw(*kv_tokens, groups, v_size),
        }
        self.grad = self._draw(*q_tokens, heads * v_size)
        whole = batch, heads, *self.room
        if "scale" in case.bias:
            shape = (1 if letter == "1" else n for letter, n in zip(case.bias_shape, whole, strict=True))
            self.leaves["bias"] = self._draw(*shape)
        if case.softmax == "learnable":
            self.leaves["sink"] = self._draw(heads).float()
        self.slopes = self._draw(*whole[2 - len(case.bias_shape) : 2]).float().abs() / 8
        if case.mask == "arbitrary":
            self.hidden = self._draw(batch, 1, *self.room) > 0.3
            self.hidden[0, 0, 1] = True

    def _draw(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(getattr(torch, self.case.dtype))

    def _place(self, side: int, index: int) -> tuple[Any, ...]:
        """Where a sequence's queries (side 0) or keys (side 1) are."""
        case, length = self.case, self.case.lengths[side][index]
        if case.layout == "thd":
            return (slice(self.starts[side][index], self.starts[side][index] + length),)
        first = self.room[side] - length if case.padding == "left" else 0
        span = slice(first, first + length)
        return (index, span) if case.layout == "bshd" else (span, index)

    def _mask_arguments(self, device: Any) -> dict[str, Any]:
        case = self.case
        if case.mask == "arbitrary":
            return {"attention_mask": self.hidden.to(device)}
        if "padding" not in case.mask:
            return {}
        if case.padding != "offsets":
            pair = [torch.arange(max(n)) >= torch.tensor(n)[:, None, None, None] for n in case.lengths]
            pair = [(x.flip(-1) if case.padding == "left" else x).to(device) for x in pair]
            return {"attention_mask": tuple(pair) if case.keys else pair[0]}
        given: dict[str, Any] = {"max_seqlen_q": self.room[0], "max_seqlen_kv": self.room[1]}
        for side, lengths, starts in zip(("q", "kv"), case.lengths, self.starts, strict=True):
            given[f"cu_seqlens_{side}"] = torch.tensor([0, *itertools.accumulate(lengths)], device=device).int()
            if case.gap:
                given[f"cu_seqlens_{side}_padded"] = torch.tensor(starts, device=device).int()
        return given

    def _arguments(self, leaves: dict[str, Tensor], device: Any) -> dict[str, Any]:
        case = self.case
        given: dict[str, Any] = {"query_layer": leaves["q"], "key_layer": leaves["k"], "value_layer": leaves["v"]}
        if case.packed:
            name, dim = case.packed
            parts = [given.pop(key) for key in list(given)[name == "kv_layer" :]]
            given |= {name: torch.stack(parts, dim), "qkv_interleave_dim": dim}
        given |= {"core_attention_bias_type": case.bias, "core_attention_bias": leaves.get("bias")}
        if case.bias == "alibi" and case.bias_shape:
            given["alibi_slopes"] = self.slopes.to(device)
        if case.softcap:
            softcap = Softcap()
            given |= {"score_mod": softcap.forward, "score_mod_tensors": softcap.tensors}
            if case.softcap == "given":
                given |= {"score_mod_bprop": softcap.backward, "score_mod_bprop_tensors": softcap.tensors}
        return given | self._mask_arguments(device)

    def run(self, attention: Any, device: Any, **more: Any) -> dict[str, Tensor]:
        """The output and every gradient, from `attention`, a `DotProductAttention` class."""
        case = self.case
        module = attention(
            case.heads[0],
            case.sizes,
            case.heads[1],
            qkv_format=case.layout,
            attn_mask_type=case.mask,
            window_size=case.window,
            bottom_right_diagonal=case.bottom_right,
            attention_type="cross" if case.keys else "self",
            softmax_scale=case.scale,
            softmax_type=case.softmax,
            return_max_logit=case.max_logit,
        ).to(device)
        leaves = {name: x.to(device, copy=True).requires_grad_() for name, x in self.leaves.items()}
        if "sink" in leaves:
            leaves["sink"] = module.softmax_offset = torch.nn.Parameter(leaves["sink"])
        result = module(**self._arguments(leaves, device), **more)
        out, top = result if case.max_logit else (result, None)
        return self._results(out, top, leaves)

    def _results(self, out: Tensor, top: Tensor | None, leaves: dict[str, Tensor]) -> dict[str, Tensor]:
        grads = torch.autograd.grad(out, list(leaves.values()), self.grad.to(out.device, out.dtype))
        results = {"out": out, **{f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}}
        results |= {} if top is None else {"max_logit": top}
        return {name: x.detach().cpu().double() for name, x in results.items()}

    def _slopes_of(self, index: int) -> Tensor:
        if self.case.bias_shape:
            return self.slopes[index] if self.slopes.dim() == 2 else self.slopes
        heads = self.case.heads[0]
        whole = 2 ** int(math.log2(heads))
        series, finer = (2 ** (-8 * torch.arange(1, n + 1).double() / n) for n in (whole, 2 * whole))
        return torch.cat([series, finer[::2]])[:heads]

    def _scores(self, index: int, q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
        """[heads, queries, keys], with -inf where hidden."""
        case, rows, columns = self.case, len(q), len(k)
        scale = case.scale or case.sizes[0] ** -0.5
        scores = torch.einsum("qhd,khd->hqk", q, k) * scale
        corner = "bottom_right" in case.mask if "causal" in case.mask else case.bottom_right is not False
        ahead = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows) * corner
        if bias is not None:
            scores = scores + bias[index % len(bias), :, :rows, :columns] * (scale if "pre" in case.bias else 1)
        if case.bias == "alibi":
            scores = scores - self._slopes_of(index)[:, None, None] * ahead.abs()
        if case.softcap:
            scores = _CAP * (scores / _CAP).tanh()
        left, right = (math.inf if side < 0 else side for side in case.window or (-1, -1))
        hidden = (ahead < -left) | (ahead > (0 if "causal" in case.mask else right))
        return scores.masked_fill(hidden | self.hidden[index] if case.mask == "arbitrary" else hidden, -math.inf)

    def model(self) -> dict[str, Tensor]:
        case, (heads, groups) = self.case, self.case.heads
        leaves = {name: x.double().requires_grad_() for name, x in self.leaves.items()}
        # A sink of -1e4 takes no share, but lets a query that sees nothing give zeros.
        sink = leaves.get("sink", torch.full((heads,), -1e4 if case.softmax == "vanilla" else 0.0).double())
        out, tops = torch.zeros_like(self.grad, dtype=torch.float64), []
        for index in range(len(case.queries)):
            q = leaves["q"][self._place(0, index)]
            k, v = (leaves[name][self._place(1, index)].repeat_interleave(heads // groups, 1) for name in "kv")
            scores = self._scores(index, q, k, leaves.get("bias"))
            weights = torch.cat([scores, sink[:, None, None].expand(-1, len(q), 1)], -1).softmax(-1)[..., :-1]
            out[self._place(0, index)] = torch.einsum("hqk,khd->qhd", weights, v).flatten(1)
            tops.append(scores.flatten(1))
        return self._results(out, torch.cat(tops, 1).amax(1) if case.max_logit else None, leaves)


def budget(dtype: str, fp8: bool = False) -> float:
    """A bound on the RMS relative error of any result, for scores of unit size.

    The longest path rounds the output, its product with its gradient, the probabilities, the scores' gradient, each
    head's share of a gradient and their sum: twice the largest rounding error covers six independent ones. The FP32
    part is that of two sums of up to 256 terms, and of an exponential whose argument is up to 16. In FP8 the
    longest path also has four casts to E4M3 and two to E5M2.
    """
    error = 2 * budgets.ROUNDOFF[dtype] + 2 * budgets.accumulation(256, narrow=False) + 32 * budgets.ROUNDOFF["float32"]
    e4m3, e5m2 = (budgets.quantization(QuantSpec("current", fmt)) for fmt in ("e4m3", "e5m2"))
    return error + fp8 * math.sqrt(4 * e4m3**2 + 2 * e5m2**2)
