"""`TransformerLayer`. The modules that it is made of are found here too."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from tek.jax import sharding
from tek.jax.flax import cache, checks
from tek.jax.flax.attention import DotProductAttention
from tek.jax.flax.base import Initializer, dropped
from tek.jax.flax.multi_head import MultiHeadAttention, dense_fields, norm_fields, token_axes, tokens_of
from tek.jax.flax.normed import LayerNorm, LayerNormMLP
from tek.jax.flax.positions import RelativePositionBiases
from tek.jax.sharding import W_FSDP_AXES, W_JOINED_AXES, W_NO_SHARD_AXES, W_TP_AXES, MeshAxis

__all__ = [
    "DotProductAttention",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "TransformerLayer",
    "TransformerLayerType",
    "extend_logical_axis_rules",
]

#: The fields that a layer hands to its attention blocks as they are.
_SHARED = (
    *("num_attention_heads", "num_gqa_groups", "attention_dropout", "dropout_rng_name", "layernorm_type"),
    *("layernorm_epsilon", "zero_centered_gamma", "use_bias", "bias_init", "enable_rotary_pos_emb", "dtype"),
    *("rotary_pos_emb_windows", "rotary_pos_emb_group_method", "low_rank_adaptation_scope", "low_rank_adaptation_dim"),
    *("low_rank_adaptation_alpha", "fuse_qkv_params", "transpose_batch_sequence", "enable_sequence_parallel"),
    *("scale_attn_logits", "scaled_query_init", "softmax_type"),
)


def extend_logical_axis_rules(rules: Sequence[tuple[str, MeshAxis]]) -> tuple[tuple[str, MeshAxis], ...]:
    """Flax's logical axis rules, followed by those that the active `MeshResource` gives the modules' own axes."""
    table = sharding.get_sharding_map_logic_axis_to_mesh_axis()
    for rule in (rules := tuple(rules)):
        if not isinstance(rule, tuple | list) or len(rule) != 2 or not isinstance(rule[0], str):
            raise ValueError(f"rules holds {rule!r}; accepted: pairs of a logical name and its mesh axis")
        name, axis = rule
        if name in table and sharding.axis_names(axis) != sharding.axis_names(table[name]):
            raise ValueError(f"rules maps {name!r} to {axis!r}; accepted: {table[name]!r}, as the MeshResource does")
    given = {name for name, _ in rules}
    return *rules, *((name, axis) for name, axis in table.items() if name not in given)


class TransformerLayerType(Enum):
    ENCODER = "encoder"
    DECODER = "decoder"


class TransformerLayer(nn.Module):
    """Self attention, attention to `encoded` in a decoder, and an MLP, each with its norm, dropout and residual."""

    hidden_size: int = 512
    mlp_hidden_size: int = 2048
    num_attention_heads: int = 8
    num_gqa_groups: int | None = None
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    hidden_dropout: float = 0.1
    hidden_dropout_dims: Sequence[int] = ()
    attention_dropout: float = 0.1
    intermediate_dropout: float = 0.0
    intermediate_dropout_dims: Sequence[int] = ()
    dropout_rng_name: str = "dropout"
    mha_kernel_init: Initializer | None = None
    mlp_kernel_init: Initializer | None = None
    mlp_activations: Sequence[str | Callable[..., Any]] = ("gelu",)
    mlp_activation_params: Mapping[str, float] | None = None
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    apply_residual_connection_post_layernorm: bool = False
    output_layernorm: bool = False
    float32_attention_logits: bool = False
    layer_type: TransformerLayerType | str = TransformerLayerType.ENCODER
    self_attn_mask_type: str = "causal"
    self_attn_bias_type: str | None = None
    enable_relative_embedding: bool = True
    relative_embedding: nn.Module | None = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: tuple[float, float] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Any = jnp.float32
    drop_path: float = 0.0
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool = False
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    window_size: tuple[int, int] | None = None
    softmax_type: str = "vanilla"
    score_mod: Callable[..., Any] | None = None
    score_mod_bprop: Callable[..., Any] | None = None

    @nn.compact
    def __call__(
        self,
        inputs: jax.Array,
        encoded: jax.Array | None = None,
        attention_mask: Any = None,
        encoder_decoder_mask: Any = None,
        deterministic: bool = False,
        decode: bool = False,
        max_decode_length: int | None = None,
        score_mod_tensors: Mapping[str, Any] | None = None,
        score_mod_bprop_tensors: Mapping[str, Any] | None = None,
    ) -> jax.Array:
        x, kind = checks.floats("inputs", inputs, 3), getattr(self.layer_type, "value", self.layer_type)
        decoder = checks.choice("layer_type", kind, ("encoder", "decoder")) == "decoder"
        if x.shape[-1] != checks.size("hidden_size", self.hidden_size):
            raise ValueError(
                f"inputs has shape {x.shape}; accepted: a last dimension of hidden_size, {self.hidden_size}"
            )
        name, axis = "self_attention" if decoder else "attention", int(not self.transpose_batch_sequence)
        held = self.get_variable(cache.COLLECTION, name) if decode else None
        start, bias = cache.start_of(held), self._bias((held["cached_key"] if held else x).shape[axis], not decoder)
        own = self._attention(
            name,
            input_layernorm=not self.output_layernorm,
            attn_mask_type=self.self_attn_mask_type,
            attn_bias_type=self.self_attn_bias_type,
            **{field: getattr(self, field) for field in ("window_size", "score_mod", "score_mod_bprop")},
        )
        options: dict[str, Any] = {
            "score_mod_tensors": score_mod_tensors,
            "score_mod_bprop_tensors": score_mod_bprop_tensors,
        }
        if decode:
            capacity = None if max_decode_length is None else checks.size("max_decode_length", max_decode_length)
            options |= {"decode": True, "capacity": capacity}
        x = self._block(own, deterministic, True, x, x, attention_mask, bias, **options)
        if decoder:
            cross = self._attention("encoder_decoder_attention", attn_mask_type="padding")
            arguments = x, checks.floats("encoded", encoded, 3), encoder_decoder_mask
            x = self._block(cross, deterministic, False, *arguments, **({"query_start": start} if decode else {}))
        x = self._block(self._mlp(), deterministic, True, x)
        if self.output_layernorm:
            x = LayerNorm(**norm_fields(self), bias_axes=(W_NO_SHARD_AXES,), dtype=self.dtype, name="output_layernorm")(
                x
            )
        return x

    @nn.nowrap
    def _bias(self, length: int, bidirectional: bool) -> jax.Array | None:
        if not self.enable_relative_embedding:
            return None
        biases = self.relative_embedding
        if biases is None:
            init = nn.initializers.variance_scaling(1.0, "fan_avg", "uniform")
            biases = RelativePositionBiases(
                32, 128, self.num_attention_heads, init, dtype=self.dtype, name="relpos_bias"
            )
        return biases(length, length, bidirectional)

    @nn.nowrap
    def _attention(self, name: str, **fields: Any) -> MultiHeadAttention:
        if self.hidden_size < checks.size("num_attention_heads", self.num_attention_heads):
            raise ValueError(f"num_attention_heads is {self.num_attention_heads}; accepted: at most {self.hidden_size}")
        return MultiHeadAttention(
            self.hidden_size // self.num_attention_heads,
            kernel_init=self.mha_kernel_init,
            float32_logits=self.float32_attention_logits,
            return_layernorm_output=self.apply_residual_connection_post_layernorm,
            name=name,
            **{field: getattr(self, field) for field in _SHARED},
            **fields,
        )

    @nn.nowrap
    def _mlp(self) -> LayerNormMLP:
        tokens, (rate, dims) = (
            tokens_of(self),
            checks.dropout(self, "intermediate_dropout", "intermediate_dropout_dims", 3),
        )
        return LayerNormMLP(
            checks.size("mlp_hidden_size", self.mlp_hidden_size),
            kernel_init=self.mlp_kernel_init,
            activations=self.mlp_activations,
            activation_params=self.mlp_activation_params,
            intermediate_dropout_rng_name=self.dropout_rng_name,
            intermediate_dropout_rate=rate,
            intermediate_hidden_dropout_dims=dims,
            return_layernorm_output=self.apply_residual_connection_post_layernorm,
            ln_bias_axes=(W_NO_SHARD_AXES,),
            kernel_axes_1=(W_FSDP_AXES, W_JOINED_AXES, W_TP_AXES),
            kernel_axes_2=(W_TP_AXES, W_FSDP_AXES),
            bias_axes_1=(W_JOINED_AXES, W_TP_AXES),
            bias_axes_2=(W_NO_SHARD_AXES,),
            layernorm_input_axes=tokens.outer,
            dot_1_input_axes=tokens.inner,
            dot_2_input_axes=token_axes(self, sharding.HIDDEN_TP_AXES),
            name="mlp",
            **norm_fields(self),
            **dense_fields(self, "mlp"),
        )

    @nn.nowrap
    def _block(
        self, module: Any, deterministic: bool, skippable: bool, x: jax.Array, *rest: Any, **options: Any
    ) -> jax.Array:
        """A module and its residual, which its last GEMM adds unless something comes between them.

        Drop path skips a `skippable` module for whole sequences.
        """
        drops = [checks.dropout(self, "hidden_dropout", "hidden_dropout_dims", 3)]
        drops += [
            (checks.probability("drop_path", self.drop_path), (int(not self.transpose_batch_sequence), 2))
        ] * skippable
        drops = [drop for drop in drops if drop[0] and not deterministic]
        # Flax captures what `__call__` returns, but that cannot take a cache's size or position.
        if self.is_mutable_collection("intermediates") and not options.keys() & {"capacity", "query_start"}:
            y, normed = module(x, *rest, deterministic=deterministic, **options)
        else:
            fuse = not (drops or self.apply_residual_connection_post_layernorm)
            y, normed = module._run(x, *rest, deterministic=deterministic, add_input=fuse, **options)
            if fuse:
                return y
        for drop in drops:
            y = dropped(self, self.dropout_rng_name, y, *drop)
        return sharding.with_sharding_constraint_by_logical_axes(
            y + (x if normed is None else normed), tokens_of(self).outer
        )
