"""From Flax's variables to a PyTorch state dict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tek.convert import scaling as delayed
from tek.convert.entries import ATTENTION, Entries, as_numpy, as_tensor, flattened, interleave, kv_groups

_QKV = "query", "key", "value"
#: What each child of `MultiHeadAttention` projects to.
_CHILDREN = {"qkv": _QKV, "query": _QKV[:1], "kv": _QKV[1:], "key": _QKV[1:2], "value": _QKV[2:]}


@dataclass
class _Writer:
    """Each method converts one kind of module, from the prefix `at` of the variables to the prefix `to`."""

    source: Entries
    state: Entries
    heads: int | None
    interleaved: bool
    fused: bool
    recipe: Any
    out: dict[str, np.ndarray] = field(default_factory=dict)

    def scaling(self, children: Sequence[str], to: str, postfixes: Sequence[str] = ("",)) -> None:
        self.out[to + "_extra_state"] = delayed.write(delayed.gather(self.state, children, postfixes), self.recipe)

    def norm(self, at: str, to: str) -> None:
        self.out[to + "weight"] = gain = self.source.take(at + "scale", None)
        if at + "ln_bias" in self.source:
            self.out[to + "bias"] = self.source.take(at + "ln_bias", len(gain))

    def input_norm(self, at: str, to: str) -> None:
        if at + "scale" in self.source:
            self.norm(at, to + "layer_norm_")

    def rows(self, at: str, *features: int | None) -> dict[str, np.ndarray]:
        """The weight and any bias, with a row for each feature."""
        kernel = self.source.take(at + "kernel", None, *features)
        found: dict[str, np.ndarray] = {"weight": kernel.reshape(len(kernel), -1).T}
        if at + "bias" in self.source:
            found["bias"] = self.source.take(at + "bias", *kernel.shape[1:]).reshape(-1)
        return found

    def linear(self, at: str, to: str, *features: int | None) -> None:
        self.out |= {to + kind: x for kind, x in self.rows(at, *features).items()}

    def dense(self, at: str, to: str) -> None:
        self.input_norm(at, to)
        self.linear(at, to, None)
        self.scaling([at], to)

    def mlp(self, at: str, to: str) -> None:
        self.norm(at, to + "layer_norm_")
        self.linear(at + "wo_", to + "fc2_", None)
        self.linear(at + "wi_", to + "fc1_", None, self.out[to + "fc2_weight"].shape[1])
        self.scaling([at], to, ("_0", "_1"))

    def attention(self, at: str, to: str, cross: bool) -> None:
        children = {f"{at}{child}/": names for child, names in _CHILDREN.items() if self.source.under(f"{at}{child}/")}
        if (held := sum(children.values(), ())) != _QKV or (cross and at + "qkv/" in children):
            accepted = f"{'' if cross else 'qkv; '}query and kv; query, key and value"
            raise ValueError(f"variables has the projections {list(children)}; accepted: {accepted}")
        parts: dict[str, dict[str, np.ndarray]] = {name: {} for name in held}
        for child, names in children.items():
            for kind, x in self.rows(child, *[len(names)] * (len(names) > 1), None).items():
                for name, part in zip(names, np.split(x, len(names)), strict=True):
                    parts[name][kind] = part
        normed = (first := next(iter(children))) + "scale" in self.source
        modules: dict[str, Sequence[str]] = {"layernorm_qkv." if normed else "qkv.": _QKV}
        if cross:
            modules = {"layernorm_query." if normed else "query_layer.": _QKV[:1], "key_value.": _QKV[1:]}
        self.input_norm(first, to + next(iter(modules)))
        sizes = [len(parts[name]["weight"]) for name in _QKV[:2]]
        groups = kv_groups(self.heads, *sizes) if self.fused and self.interleaved else 1
        for module, members in modules.items():
            for kind in parts[members[0]]:
                if self.fused or module == "query_layer.":
                    self.out[to + module + kind] = interleave([parts[name][kind] for name in members], groups)
                else:
                    self.out |= {f"{to}{module}{name}_{kind}": parts[name][kind] for name in members}
            self.scaling([child for child, names in children.items() if names[0] in members], to + module)
        if (offset := at + "softmax_offset") in self.source:
            self.out[to + "core_attention.softmax_offset"] = self.source.take(offset, 1, self.heads, 1, 1).reshape(-1)
        self.stateless(to + "core_attention.")
        self.dense(at + "out/", to + "proj.")

    def stateless(self, to: str) -> None:
        self.out[to + "_extra_state"] = np.empty(0, np.uint8)

    def layer(self) -> None:
        for cross, (at, to) in enumerate(ATTENTION[self.source.under("self_attention/")].items()):
            self.attention(at, to, bool(cross))
        self.mlp("mlp/", "layernorm_mlp.")
        if self.source.under("output_layernorm/"):
            self.norm("output_layernorm/", "layernorm.")
            self.stateless("layernorm.")


def to_pytorch(
    variables: Mapping[str, Any],
    *,
    num_attention_heads: int | None = None,
    qkv_weight_interleaved: bool = True,
    fuse_qkv_params: bool = False,
    attention_type: str = "self",
    scaling: bool = True,
    recipe: Any = None,
    numpy: bool = False,
) -> dict[str, Any]:
    """The state dict of the PyTorch module that corresponds to a Flax one: tensors, or with `numpy`, arrays.

    The first four options describe the PyTorch module. `num_attention_heads` is needed to interleave fused projections,
    and `attention_type` only for attention outside a layer. With `scaling`, any `fp8_metas` become `_extra_state`,
    which also records `recipe`.
    """
    if not isinstance(variables, Mapping) or not isinstance(variables.get("params"), Mapping):
        given = list(variables) if isinstance(variables, Mapping) else f"a {type(variables).__name__}"
        raise TypeError(f"variables is {given}; accepted: a mapping with the collection 'params'")
    if attention_type not in ("self", "cross"):
        raise ValueError(f"attention_type is {attention_type!r}; accepted: 'self', 'cross'")
    source = Entries("params", flattened(variables["params"]))
    state = Entries(delayed.COLLECTION, flattened(variables.get(delayed.COLLECTION, {}) if scaling else {}))
    writer = _Writer(source, state, num_attention_heads, qkv_weight_interleaved, fuse_qkv_params, recipe)
    if source.under("mlp/"):
        writer.layer()
    elif source.under("out/"):
        writer.attention("", "", attention_type == "cross")
    elif source.under("wi_"):
        writer.mlp("", "")
    elif "kernel" in source:
        writer.dense("", "")
    else:
        writer.norm("", "")
        writer.stateless("")
    for entries in (source, state):
        entries.expect_empty("PyTorch")
    return {name: (as_numpy if numpy else as_tensor)(np.array(x, order="C")) for name, x in writer.out.items()}
