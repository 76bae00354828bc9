"""What Transformer Engine's modules compute, in plain torch and with none of tek's code.

A model takes the module's constructor arguments, and its parameters under the names of its state dict.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tek_validation.parity.noise import Exact

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x) ** 2,
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
}
_GATES = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu", "glu": "sigmoid"}


def activate(x: Tensor, name: str, limit: float = 7.0, alpha: float = 1.702, glu_linear_offset: float = 1.0) -> Tensor:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](x)
    gate, value = x.chunk(2, -1)
    if name in _GATES:
        return _FUNCTIONS[_GATES[name]](gate) * value
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (value.clamp(-limit, limit) + glu_linear_offset)


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Each pair of the first channels of x [batch, sequence, heads, size], as a complex number times exp(i·angle)."""
    width = angles.shape[-1]
    pairs = torch.arange(width).view(-1, 2).T if interleaved else torch.arange(width).view(2, -1)
    turned = torch.complex(x[..., pairs[0]], x[..., pairs[1]]) * torch.exp(1j * angles[: x.shape[1], 0][..., pairs[0]])
    rotated = torch.cat([turned.real, turned.imag], -1)[..., pairs.flatten().argsort()]
    return torch.cat([rotated, x[..., width:]], -1)


class Model:
    """Each module is the method of its name. `at` is the prefix of a submodule's parameters."""

    def __init__(self, options: Mapping[str, Any], parameters: Mapping[str, Tensor], arithmetic: Exact) -> None:
        self.option: Callable[..., Any] = options.get
        self.arithmetic, self.stored = arithmetic, arithmetic.stored
        self.parameters = {name: arithmetic.parameter(x) for name, x in parameters.items()}
        self.layout = self.option("attn_input_format", self.option("qkv_format", "sbhd"))
        self.eps = self.option("eps", self.option("layernorm_epsilon", 1e-5))

    def _norm(self, x: Tensor, at: str, eps: float) -> Tensor:
        """LayerNorm if there is a bias, and RMSNorm if not."""
        bias = self.parameters.get(at + "bias")
        x = self.stored(x)
        x = x if bias is None else x - x.mean(-1, keepdim=True)
        gain = self.parameters[at + "weight"] + self.option("zero_centered_gamma", False)
        x = x * gain / (self.arithmetic.summed(x.square().mean(-1, keepdim=True), x.shape[-1]) + eps).sqrt()
        return self.stored(x if bias is None else x + bias)

    def _linear(self, x: Tensor, at: str) -> Tensor:
        parts = [at + part for part in ("", "query_", "key_", "value_") if at + part + "weight" in self.parameters]
        y = self.stored(self.arithmetic.linear(x, torch.cat([self.parameters[part + "weight"] for part in parts])))
        if parts[0] + "bias" not in self.parameters:
            return y
        return self.stored(y + torch.cat([self.parameters[part + "bias"] for part in parts]))

    def _norm_linear(self, x: Tensor, at: str) -> tuple[Tensor, Tensor]:
        normalized = self._norm(x, at + "layer_norm_", self.eps)
        return self._linear(normalized, at), normalized

    def _mlp(self, x: Tensor, at: str) -> tuple[Tensor, Tensor]:
        normalized = self._norm(x, at + "layer_norm_", self.eps)
        wide = self._linear(normalized, at + "fc1_")
        active = activate(wide, self.option("activation", "gelu"), **self.option("activation_params", {}))
        return self._linear(self.stored(active), at + "fc2_"), normalized

    def _heads(self, x: Tensor, counts: tuple[int, ...]) -> tuple[Tensor, ...]:
        """A projection's parts, each [..., heads, size]. Interleaved rows keep what shares a KV head together."""
        groups = counts[-1] if self.option("fuse_qkv_params") and self.option("qkv_weight_interleaved", True) else 1
        grouped = x.unflatten(-1, (groups, sum(counts) // groups, -1))
        return tuple(part.flatten(-3, -2) for part in grouped.split([count // groups for count in counts], -2))

    def _prepared(self, x: Tensor, at: str, angles: Tensor | None) -> Tensor:
        """Queries or keys after RoPE and their norm, in the order asked for."""
        kind, eps = self.option("qk_norm_type"), self.option("qk_norm_eps", 1e-6)

        def normalized(x: Tensor) -> Tensor:
            if kind == "L2Normalization":
                return self.stored(x / (x.square().sum(-1, keepdim=True) + eps).sqrt())
            return self._norm(x, at, eps) if kind else x

        def rotated(x: Tensor) -> Tensor:
            return x if angles is None else self.stored(rotate(x, angles, self.option("rotary_pos_interleaved", False)))

        return rotated(normalized(x)) if self.option("qk_norm_before_rope") else normalized(rotated(x))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, at: str, causal: bool, angles: Tensor | None) -> Tensor:
        """For q, k and v as [batch, sequence, heads, size]."""
        q, k = self._prepared(q, at + "q_norm.", angles), self._prepared(k, at + "k_norm.", angles)
        k, v = (self.stored(x.repeat_interleave(q.shape[2] // x.shape[2], 2)) for x in (k, v))
        scores = self.arithmetic.summed(torch.einsum("bqhd,bkhd->bhqk", q, k), q.shape[-1]) / math.sqrt(q.shape[-1])
        hidden = torch.tensor(False)
        if causal:
            behind = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
            window = self.option("window_size", (k.shape[1], 0))[0]
            hidden = (behind < 0) | (behind > window)
        weights = self.stored(scores.masked_fill(hidden, -math.inf).softmax(-1))
        exact = torch.einsum("bhqk,bkhd->bqhd", weights, v)
        context = self.stored(self.arithmetic.summed(exact, k.shape[1]))
        # A flash backward pass takes Σ p·dp from the rounded output. This zero has that error as its gradient.
        zero = torch.einsum("bhqk,bhqk->bqh", weights.detach(), scores - scores.detach())
        return (context - zero[..., None] * (context - exact).detach()).flatten(2)

    def _attention(
        self, x: Tensor, at: str, mask: str, memory: Tensor | None, arguments: Mapping[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """The result, and x as it was normalized. Keys and values come from `memory` if there is one."""
        heads = self.option("num_attention_heads")
        groups = self.option("num_gqa_groups", heads)
        with_norm, without = ("layernorm_qkv.", "qkv.") if memory is None else ("layernorm_query.", "query_layer.")
        if at + with_norm + "layer_norm_weight" in self.parameters:
            projected, x = self._norm_linear(x, at + with_norm)
        else:
            projected = self._linear(x, at + without)
        if memory is None:
            qkv = self._heads(projected, (heads, groups, groups))
        else:
            keys_and_values = self._heads(self._linear(memory, at + "key_value."), (groups, groups))
            qkv = projected.unflatten(-1, (heads, -1)), *keys_and_values

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return self._attend(q, k, v, at, "causal" in mask, arguments.get("rotary_pos_emb"))

        if self.layout == "thd":
            sequences = (part[None].split(arguments["cu_seqlens_q"].diff().tolist(), 1) for part in qkv)
            context = torch.cat(list(map(attend, *sequences)), 1)[0]
        else:
            batch = self.layout.index("b")
            context = attend(*(part.movedim(batch, 0) for part in qkv)).movedim(0, batch)
        return self._linear(context, at + "proj."), x

    def LayerNorm(self, x: Tensor) -> Tensor:
        return self._norm(x, "", self.eps)

    RMSNorm = LayerNorm

    def LayerNormLinear(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        both = self._norm_linear(x, "")
        return both if self.option("return_layernorm_output") else both[0]

    def LayerNormMLP(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        both = self._mlp(x, "")
        return both if self.option("return_layernorm_output") else both[0]

    def MultiheadAttention(self, x: Tensor, encoder_output: Tensor | None = None, **arguments: Any) -> Tensor:
        return self._attention(x, "", self.option("attn_mask_type", "causal"), encoder_output, arguments)[0]

    def TransformerLayer(self, x: Tensor, encoder_output: Tensor | None = None, **arguments: Any) -> Tensor:
        after_norm, mask = self.option("apply_residual_connection_post_layernorm"), self.option("self_attn_mask_type")
        attended, normalized = self._attention(x, "self_attention.", mask or "causal", None, arguments)
        if self.option("parallel_attention_mlp"):
            return self.stored(x + self.stored(attended + self._mlp(x, "layernorm_mlp.")[0]))
        x = self.stored((normalized if after_norm else x) + attended)
        if encoder_output is not None:
            x = self.stored(x + self._attention(x, "inter_attention.", "no_mask", encoder_output, arguments)[0])
        transformed, normalized = self._mlp(x, "layernorm_mlp.")
        x = self.stored((normalized if after_norm else x) + transformed)
        return self._norm(x, "layernorm.", self.eps) if self.option("output_layernorm") else x
