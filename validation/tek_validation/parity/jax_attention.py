"""The problems of `flash_model`, put to JAX's `fused_attn` in Transformer Engine's terms."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tek.jax as te
from tek.common.recipe import DelayedScaling
from tek.jax.attention import (
    AttnBiasType,
    AttnSoftmaxType,
    QKVLayout,
    SequenceDescriptor,
    canonicalize_attn_mask_type,
    fused_attn,
)
from tek_validation.parity.flash_model import Arrays, Case, Problem

_CAP = 1.5


def capped(scores: np.ndarray, *_: Any) -> np.ndarray:
    return _CAP * np.tanh(scores / _CAP)


class _Softcap:
    """`capped`, as callbacks for cuDNN's graph. The gradient's reuses a tensor of the forward one's."""

    def forward(self, graph: Any, score: Any, tensors: dict[str, Any]) -> Any:
        self.ratio = graph.div(a=score, b=tensors["cap"])
        return graph.mul(a=graph.tanh(input=self.ratio), b=tensors["cap"])

    def backward(self, graph: Any, grad: Any, _: Any) -> Any:
        return graph.tanh_backward(loss=grad, input=self.ratio)


def _alibi(graph: Any, score: Any, tensors: dict[str, Any]) -> Any:
    distance = graph.abs(
        input=graph.sub(a=graph.gen_index(input=score, axis=2), b=graph.gen_index(input=score, axis=3))
    )
    return graph.sub(a=score, b=graph.mul(a=distance, b=tensors["slopes"]))


@dataclass(frozen=True)
class Call:
    """A packed case is one row. Its bias is laid along the diagonal, a copy for each sequence."""

    case: Case
    told_by: str = "lengths"  # or "ids", or "mask"
    stacked: int = 0  # 3 for one array of q, k and v; 2 for one of k and v
    bprop: bool = False  # `score_mod` comes with its gradient
    off_by_one: bool = False


class Trial:
    def __init__(self, call: Call) -> None:
        self.call, self.case, self.problem = call, call.case, Problem(call.case)
        self.packed = call.case.options.q_format == "thd"
        if call.off_by_one:
            self.problem.inputs["sink"] *= 0

    def _rows(self, x: np.ndarray) -> np.ndarray:
        return x[None] if self.packed else x

    def _spans(self, side: str) -> list[tuple[int, int, int]]:
        """Each sequence's row, start and length."""
        inputs, lengths = self.problem.inputs, self.case.queries if side == "q" else self.case.keys
        starts = inputs.get(f"cu_seqlens_{side}_padded", inputs.get(f"cu_seqlens_{side}"))
        return [(i, 0, n) if starts is None else (0, starts[i], n) for i, n in enumerate(lengths)]

    def _labels(self, side: str) -> tuple[np.ndarray, np.ndarray]:
        """Each token's sequence, counted from 1, and its place there."""
        ids, places = np.zeros((2, *self._rows(self.problem.inputs[side[0]]).shape[:2]), np.int32)
        for index, (row, start, length) in enumerate(self._spans(side), 1):
            ids[row, start : start + length], places[row, start : start + length] = index, np.arange(length)
        return ids, places

    def descriptor(self) -> Any:
        inputs, (ids, places) = self.problem.inputs, zip(self._labels("q"), self._labels("kv"), strict=True)
        if self.call.told_by == "mask":
            return (ids[0] == 0)[:, None, :, None] | (ids[1] == 0)[:, None, None] | inputs.get("mask", False)
        if self.call.told_by == "ids":
            return SequenceDescriptor.from_segment_ids_and_pos(ids, places)
        _, starts, lengths = np.array([self._spans("q"), self._spans("kv")], np.int32).transpose(2, 0, 1)
        if not self.packed:
            return SequenceDescriptor.from_seqlens(tuple(lengths)) if not all(x.all() for x in ids) else None
        starts, lengths = (
            tuple(np.pad(x[:, None], ((0, 0), (0, 0), (0, 1)), constant_values=-1)) for x in (starts, lengths)
        )
        return SequenceDescriptor.from_seqlens_and_offsets(lengths, starts)

    def _score_mod(self) -> dict[str, Any]:
        if "slopes" in self.problem.inputs:
            return {
                "score_mod": _alibi,
                "score_mod_tensors": {"slopes": self.problem.inputs["slopes"][..., None, None]},
            }
        softcap = _Softcap()
        given = {"score_mod": softcap.forward, "score_mod_tensors": {"cap": np.float32(_CAP)}} if self.case.mod else {}
        return given | ({"score_mod_bprop": softcap.backward} if self.call.bprop else {})

    def _attend(self, leaves: dict[str, jax.Array], descriptor: Any) -> tuple[jax.Array, Any]:
        options, layout = self.case.options, QKVLayout.T3HD if self.packed else QKVLayout.BS3HD
        qkv, single = [self._rows(leaves[name]) for name in "qkv"], 3 - self.call.stacked  # type: ignore[arg-type]
        bias, sink = leaves.get("bias"), leaves.get("sink")
        if bias is not None and self.packed:
            bias = bias[..., self._labels("q")[1][0], :][..., self._labels("kv")[1][0]]
        causal = options.window[1] == 0
        mask = ["padding"] * (descriptor is not None) + ["causal"] * causal + ["bottom_right"] * options.bottom_right
        result = fused_attn(
            (*qkv[:single], jnp.stack(qkv[single:], 2)) if self.call.stacked else qkv,
            bias,
            descriptor,
            self.problem.inputs.get("seed"),
            AttnBiasType(0 if bias is None else 1 if options.pre_scale_bias else 2),
            canonicalize_attn_mask_type("_".join(mask) or "no_mask"),
            {3: layout, 2: layout.to_kvpacked(), 0: layout.to_separate()}[self.call.stacked],
            AttnSoftmaxType(1 if self.call.off_by_one else 0 if sink is None else 2),
            options.scale_for(self.case.sizes[0]),
            options.dropout,
            True,
            len(self.case.queries),
            options.window,
            softmax_offset=None if sink is None else sink[None, :, None, None],
            return_max_logit=options.max_logit,
            **self._score_mod(),
        )
        out, top = result if options.max_logit else (result, None)
        return out[0] if self.packed else out, top

    def run(self, put: Any) -> Arrays:
        """The output and every gradient. `put` moves an array to the device."""

        def passes(leaves: dict[str, jax.Array], descriptor: Any, dout: jax.Array) -> dict[str, jax.Array]:
            out, backward, top = jax.vjp(lambda leaves: self._attend(leaves, descriptor), leaves, has_aux=True)
            results = {"out": out, **{f"d{name}": x for name, x in backward(dout)[0].items()}}
            return results | ({} if top is None else {"max_logit": top})

        names = {"q", "k", "v", "bias", *["sink"] * (not self.call.off_by_one)}
        leaves = {name: x for name, x in self.problem.inputs.items() if name in names}
        with te.autocast(self.case.options.fp8, DelayedScaling(fp8_dpa=True)):
            found = jax.jit(passes)(*jax.tree.map(put, (leaves, self.descriptor(), self.problem.dout)))
        return {name: np.array(x) for name, x in found.items()}

    def expected(self) -> tuple[Arrays, dict[str, float]]:
        """Also the size of the terms of a sink's gradient. They cancel, so its error follows theirs."""
        want, others = self.problem.expected(), (0,) if self.packed else (0, 2)
        if (bias := self.problem.inputs.get("bias")) is not None:
            want["dbias"] = want["dbias"].sum(tuple(np.flatnonzero(np.equal(bias.shape, 1))), keepdims=True)
        floors = {"dsink": float(np.linalg.norm(want["dsink"]))}
        return want | {"dsink": want["dsink"].sum(others), "max_logit": want["row_max"].max(others)}, floors
