"""From a PyTorch state dict to Flax's variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tek.convert import scaling as delayed
from tek.convert.entries import ATTENTION, Entries, kv_groups, nested, separate

_EXTRA = "_extra_state"


@dataclass
class _Reader:
    """Each method converts one kind of module, from the prefix `at` of the state dict to the prefix `to`."""

    source: Entries
    payloads: dict[str, Any]
    heads: int | None
    interleaved: bool
    fused: bool
    params: dict[str, np.ndarray] = field(default_factory=dict)
    state: dict[str, np.ndarray] = field(default_factory=dict)

    def scaling(self, at: str, children: Sequence[str], postfixes: Sequence[str] = ("",)) -> None:
        for name, value in delayed.read(self.payloads.get(at + _EXTRA), postfixes).items():
            self.state |= {child + name: value for child in children}

    def norm(self, at: str, to: str) -> None:
        self.params[to + "scale"] = gain = self.source.take(at + "weight", None)
        if at + "bias" in self.source:
            self.params[to + "ln_bias"] = self.source.take(at + "bias", len(gain))

    def input_norm(self, at: str, to: str) -> None:
        if at + "layer_norm_weight" in self.source:
            self.norm(at + "layer_norm_", to)

    def linear(self, at: str, to: str, *shape: int | None) -> int:
        """Returns the width of its input."""
        weight = self.source.take(at + "weight", *(shape or (None, None)))
        self.params[to + "kernel"] = weight.T
        if at + "bias" in self.source:
            self.params[to + "bias"] = self.source.take(at + "bias", len(weight))
        return weight.shape[1]

    def dense(self, at: str, to: str) -> int:
        self.input_norm(at, to)
        self.scaling(at, [to])
        return self.linear(at, to)

    def mlp(self, at: str, to: str) -> None:
        self.input_norm(at, to)
        self.scaling(at, [to], ("_0", "_1"))
        width = self.linear(at + "fc2_", to + "wo_")
        gated = self.source.shape(at + "fc1_weight")[:1] == (2 * width,)
        self.linear(at + "fc1_", to + "wi_", (1 + gated) * width, self.params[to + "wo_kernel"].shape[1])
        for name in self.params.keys() & {to + "wi_kernel", to + "wi_bias"}:
            self.params[name] = self.params[name].reshape(*self.params[name].shape[:-1], 1 + gated, width)

    def parts(self, at: str, names: Sequence[str], query: int) -> dict[str, dict[str, np.ndarray]]:
        """The kernel and any bias of each of the projections in one module."""
        split = f"{at}{names[-1]}_weight" in self.source
        rows = self.source.shape(f"{at}{names[-1]}_weight" if split else at + "weight")[:1] or (0,)
        kv = rows[0] if split else (rows[0] - query * ("query" in names)) // 2
        sizes = [query if name == "query" else kv for name in names]
        found: dict[str, dict[str, np.ndarray]] = {name: {} for name in names}
        for kind, theirs, rest in (("kernel", "weight", [None]), ("bias", "bias", [])):
            if kind == "bias" and (f"{at}{names[0]}_bias" if split else at + "bias") not in self.source:
                continue
            if split:
                parts = [
                    self.source.take(f"{at}{n}_{theirs}", size, *rest) for n, size in zip(names, sizes, strict=True)
                ]
            else:
                joined = self.source.take(at + theirs, sum(sizes), *rest)
                groups = kv_groups(self.heads, query, kv) if self.interleaved and len(names) > 1 else 1
                parts = separate(joined, sizes, groups)
            for name, part in zip(names, parts, strict=True):
                found[name][kind] = part.T
        return found

    def attention(self, at: str, to: str) -> None:
        width = self.dense(at + "proj.", to + "out/")
        if self.source.under(at + "key_value."):
            first = "layernorm_query." if self.source.under(at + "layernorm_query.") else "query_layer."
            modules = {at + first: ["query"], at + "key_value.": ["key", "value"]}
        else:
            first = "layernorm_qkv." if self.source.under(at + "layernorm_qkv.") else "qkv."
            modules = {at + first: ["query", "key", "value"]}
        parts = {name: x for module, names in modules.items() for name, x in self.parts(module, names, width).items()}
        children = {name: [name] for name in parts}
        if self.fused:
            packed = len(modules) == 1 and parts["key"]["kernel"].shape[1] == width
            children = {"qkv": list(parts)} if packed else {"query": ["query"], "kv": ["key", "value"]}
        for child, names in children.items():
            for kind in parts[names[0]]:
                arrays = [parts[name][kind] for name in names]
                self.params[f"{to}{child}/{kind}"] = np.stack(arrays, -2) if len(names) > 1 else arrays[0]
        self.input_norm(at + first, f"{to}{next(iter(children))}/")
        for module, names in modules.items():
            self.scaling(module, [f"{to}{child}/" for child, held in children.items() if held[0] in names])
        if (offset := at + "core_attention.softmax_offset") in self.source:
            self.params[to + "softmax_offset"] = self.source.take(offset, self.heads).reshape(1, -1, 1, 1)

    def layer(self) -> None:
        for to, at in ATTENTION[self.source.under("inter_attention.")].items():
            self.attention(at, to)
        self.mlp("layernorm_mlp.", "mlp/")
        if self.source.under("layernorm."):
            self.norm("layernorm.", "output_layernorm/")


def to_flax(
    state_dict: Mapping[str, Any],
    *,
    num_attention_heads: int | None = None,
    qkv_weight_interleaved: bool = True,
    fuse_qkv_params: bool = True,
    scaling: bool = True,
) -> dict[str, Any]:
    """The variables, as NumPy arrays, of the Flax module that corresponds to a PyTorch one.

    `qkv_weight_interleaved` describes the PyTorch module, and matters only if its projections are fused: then
    `num_attention_heads` is needed to place their rows. `fuse_qkv_params` describes the Flax module. With `scaling`,
    any delayed-scaling state becomes `fp8_metas`.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict is a {type(state_dict).__name__}; accepted: a mapping of names to tensors")
    source = Entries("state_dict", state_dict)
    payloads = {name: source.pop(name) for name in state_dict if name.endswith(_EXTRA)}
    reader = _Reader(source, payloads if scaling else {}, num_attention_heads, qkv_weight_interleaved, fuse_qkv_params)
    if source.under("self_attention."):
        reader.layer()
    elif source.under("proj."):
        reader.attention("", "")
    elif source.under("fc1_"):
        reader.mlp("", "")
    elif len(source.shape("weight")) == 1:
        reader.norm("", "")
    else:
        reader.dense("", "")
    source.expect_empty("Flax")
    return {"params": nested(reader.params)} | ({delayed.COLLECTION: nested(reader.state)} if reader.state else {})
