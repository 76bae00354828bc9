"""The core of attention as a Flax module."""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from tek.jax.attention import (
    AttnBiasType,
    AttnSoftmaxType,
    CPStrategy,
    QKVLayout,
    SequenceDescriptor,
    canonicalize_attn_mask_type,
    checks,
    fused_attn,
)
from tek.jax.attention.kinds import named
from tek.jax.flax.base import labelled
from tek.jax.sharding import HEAD_AXES


class DotProductAttention(nn.Module):
    """`fused_attn`, with its options as fields. A learnable softmax has the FP32 parameter `softmax_offset`.

    Scores are FP32 whatever `float32_logits` says, and the output has the inputs' type whatever `dtype` says.
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    attn_mask_type: str = "causal"
    attn_bias_type: Any = None
    dtype: Any = None
    dropout_rng_name: str = "dropout"
    float32_logits: bool = False
    qkv_layout: str = "bshd_bshd_bshd"
    scale_factor: float | None = None
    transpose_batch_sequence: bool | None = None
    window_size: tuple[int, int] | None = None
    max_segments_per_seq: int = 1
    context_parallel_causal_load_balanced: bool = False
    context_parallel_axis: Any = ""
    context_parallel_strategy: str = "DEFAULT"
    context_checkpoint_name: str = "context"
    softmax_type: str = "vanilla"
    score_mod: Callable[..., Any] | None = None
    score_mod_bprop: Callable[..., Any] | None = None
    return_max_logit: bool = False

    def _operands(self, layout: QKVLayout, **given: Any) -> list[jax.Array]:
        """Those that the layout uses, with the batch first."""
        names = list(given)[: 1 if layout.is_qkvpacked() else 2 if layout.is_kvpacked() else 3]
        size, heads = checks.count("head_dim", self.head_dim), self.num_attention_heads
        counts = {"query": checks.count("num_attention_heads", heads)}
        if self.num_gqa_groups is not None:
            counts["key"] = checks.count("num_gqa_groups", self.num_gqa_groups)
        arrays = {name: checks.array(name, given[name], checks.FLOATS) for name in names}
        in_shard = bool(jax.sharding.get_abstract_mesh().manual_axes)  # which may hold only some of the heads
        for name, x in arrays.items():
            stack = 0 if layout.is_separate() or name != names[-1] else 4 - len(names)
            count, end = counts.get(name), "size" if name == "value" else size
            fits = x.ndim == 4 + bool(stack) and 0 not in x.shape[-2:] and end in ("size", x.shape[-1])
            if not fits or (count and (count % x.shape[-2] if in_shard else count != x.shape[-2])):
                tokens = "tokens, batch" if self.transpose_batch_sequence else "batch, tokens"
                accepted = f"[{tokens}, {f'{stack}, ' * bool(stack)}{count or 'heads'}, {end}]"
                raise ValueError(f"{name} has shape {x.shape}; accepted: {accepted}")
        return [self._swapped(x) for x in arrays.values()]

    def _swapped(self, x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1) if self.transpose_batch_sequence else x

    def _softmax_offset(self, kind: AttnSoftmaxType, heads: int) -> Any:
        if kind is not AttnSoftmaxType.LEARNABLE_SOFTMAX:
            return None
        zeros = labelled(nn.initializers.zeros, (None, HEAD_AXES, None, None))
        return self.param("softmax_offset", zeros, (1, heads, 1, 1), jnp.float32)

    def _descriptor(self, given: Any, batch: int) -> Any:
        """MaxText initializes the module on one row of zeros, with a descriptor of its whole batch."""
        if not (self.is_initializing() and isinstance(given, SequenceDescriptor)):
            return given
        return jax.tree.map(lambda x: x[:batch] if getattr(x, "ndim", 0) and len(x) > batch else x, given)

    @nn.compact
    def __call__(
        self,
        query: jax.Array,
        key: jax.Array | None,
        value: jax.Array | None,
        sequence_descriptor: Any = None,
        bias: jax.Array | None = None,
        *,
        deterministic: bool = False,
        mask: jax.Array | None = None,
        score_mod_tensors: Mapping[str, Any] | None = None,
        score_mod_bprop_tensors: Mapping[str, Any] | None = None,
    ) -> Any:
        """With a stacked layout, `query` holds all three, or `key` the keys and values."""
        if mask is not None and sequence_descriptor is not None:
            raise ValueError("both sequence_descriptor and mask are given; accepted: one of them")
        layout = named(QKVLayout, "qkv_layout", self.qkv_layout)
        softmax_type = AttnSoftmaxType.from_str(self.softmax_type)
        qkv = self._operands(layout, query=query, key=key, value=value)
        bias_type = self.attn_bias_type or ("no_bias" if bias is None else "post_scale_bias")
        dropout = checks.number("attention_dropout", self.attention_dropout, 0, 1)
        scale = self.head_dim**-0.5 if self.scale_factor is None else checks.number("scale_factor", self.scale_factor)
        result = fused_attn(
            qkv,
            bias,
            self._descriptor(sequence_descriptor if mask is None else mask, len(qkv[0])),
            self.make_rng(self.dropout_rng_name) if dropout and not deterministic else None,
            named(AttnBiasType, "attn_bias_type", bias_type),
            canonicalize_attn_mask_type(self.attn_mask_type),
            layout,
            softmax_type,
            scale,
            dropout,
            not deterministic,
            self.max_segments_per_seq,
            self.window_size,
            named(CPStrategy, "context_parallel_strategy", self.context_parallel_strategy),
            self.context_parallel_causal_load_balanced,
            self.context_parallel_axis,
            self.context_checkpoint_name,
            self._softmax_offset(softmax_type, qkv[0].shape[-2]),
            score_mod=self.score_mod,
            score_mod_bprop=self.score_mod_bprop,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
            return_max_logit=self.return_max_logit,
        )
        return (self._swapped(result[0]), result[1]) if self.return_max_logit else self._swapped(result)
