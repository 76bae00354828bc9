"""`MultiHeadAttention`."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name

from tek.jax import fused, sharding
from tek.jax.attention import AttnSoftmaxType, canonicalize_attn_mask_type
from tek.jax.flax import cache, checks
from tek.jax.flax.attention import DotProductAttention
from tek.jax.flax.base import Axes, Initializer, divides, stacked
from tek.jax.flax.module import DenseGeneral
from tek.jax.flax.normed import LayerNormDenseGeneral, Outputs
from tek.jax.flax.positions import rotary_angles
from tek.jax.placement import split_last
from tek.jax.rope import rotate
from tek.jax.sharding import W_FSDP_AXES, W_JOINED_AXES, W_NO_SHARD_AXES, W_TP_AXES

_ADAPTABLE = ("qkv_proj", "output_proj", "mlp")
_SCOPES = {"none": (), "all": _ADAPTABLE} | {
    scope: parts
    for part in _ADAPTABLE
    for scope, parts in ((part, (part,)), (f"exclude_{part}", tuple(set(_ADAPTABLE) - {part})))
}
#: Each deprecated field, and the one that took its place.
_DEPRECATED = {
    "num_heads": "num_attention_heads",
    "dropout_rate": "attention_dropout",
    "output_layernorm": "input_layernorm",
    "apply_residual_connection_post_layernorm": "return_layernorm_output",
    "fuse_qkv": "fuse_qkv_params",
}
_DEFAULT_INIT = nn.initializers.variance_scaling(1.0, "fan_in", "normal")


def dense_fields(module: Any, part: str) -> dict[str, Any]:
    """The fields that every projection takes from an attention block or a layer. `part` is its name in LoRA's scope."""
    scope = checks.choice("low_rank_adaptation_scope", str(module.low_rank_adaptation_scope).lower(), _SCOPES)
    names = "use_bias", "bias_init", "dtype", "low_rank_adaptation_dim", "low_rank_adaptation_alpha"
    return {name: getattr(module, name) for name in names} | {
        "enable_low_rank_adaptation": part in _SCOPES[scope],
        "transpose_batch_sequence": bool(module.transpose_batch_sequence),
    }


def norm_fields(module: Any) -> dict[str, Any]:
    names = "layernorm_type", "zero_centered_gamma"
    fields = {"epsilon": module.layernorm_epsilon, "scale_axes": (W_NO_SHARD_AXES,)}
    return fields | {name: getattr(module, name) for name in names}


def token_axes(module: Any, *features: str | None, outer: bool = False) -> Axes | None:
    """The logical axes of a block's activations. Only `outer` ones, between blocks, are sequence-parallel.

    With no roles there are none, since a constraint would then gather whatever the caller has divided.
    """
    names = sharding.SEQLEN_AXES, sharding.SEQLEN_TP_AXES
    if sharding.context_axes():
        names = sharding.SEQLEN_CP_AXES, sharding.SEQLEN_CP_TP_AXES
    if not any(divides([name]) for name in (sharding.BATCH_AXES, names[1], sharding.HEAD_AXES)):
        return None
    sequence = names[outer and bool(module.enable_sequence_parallel)]
    return *(sharding.BATCH_AXES, sequence)[:: -1 if module.transpose_batch_sequence else 1], *features


def tokens_of(module: Any) -> fused.Tokens:
    outer, inner = (token_axes(module, sharding.HIDDEN_AXES, outer=flag) for flag in (True, False))
    return fused.Tokens(outer, inner, not module.transpose_batch_sequence)


class MultiHeadAttention(nn.Module):
    """An optional norm, the projections to queries, keys and values, RoPE, `DotProductAttention`, and `out`.

    It is self attention if `inputs_q` and `inputs_kv` are the same object. Then one GEMM makes all three projections,
    whichever children hold their parameters.
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    dropout_rng_name: str = "dropout"
    input_layernorm: bool = True
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    return_layernorm_output: bool = False
    zero_centered_gamma: bool = False
    kernel_init: Initializer | None = None
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    attn_mask_type: str = "causal"
    attn_bias_type: str | None = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: tuple[float, float] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Any = jnp.float32
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool | None = None
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    float32_logits: bool = False
    window_size: tuple[int, int] | None = None
    softmax_type: str = "vanilla"
    score_mod: Callable[..., Any] | None = None
    score_mod_bprop: Callable[..., Any] | None = None
    num_heads: int | None = None
    dropout_rate: float | None = None
    output_layernorm: bool | None = None
    apply_residual_connection_post_layernorm: bool | None = None
    fuse_qkv: bool | None = None

    def __post_init__(self) -> None:
        for old, new in _DEPRECATED.items():
            if (value := getattr(self, old)) is not None:
                value = not value if old == "output_layernorm" else value
                warnings.warn(f"{old} is deprecated: use {new}={value!r}", DeprecationWarning, stacklevel=3)
                setattr(self, new, value)
                setattr(self, old, None)  # or each of the copies that Flax makes would warn again
        super().__post_init__()

    def __call__(
        self,
        inputs_q: jax.Array,
        inputs_kv: jax.Array,
        mask: Any = None,
        bias: jax.Array | None = None,
        *,
        decode: bool = False,
        deterministic: bool = False,
        score_mod_tensors: Mapping[str, Any] | None = None,
        score_mod_bprop_tensors: Mapping[str, Any] | None = None,
    ) -> Outputs:
        tensors: Any = {"score_mod_tensors": score_mod_tensors, "score_mod_bprop_tensors": score_mod_bprop_tensors}
        return self._run(inputs_q, inputs_kv, mask, bias, decode=decode, deterministic=deterministic, **tensors)

    @nn.compact
    def _run(
        self,
        inputs_q: jax.Array,
        inputs_kv: jax.Array,
        mask: Any = None,
        bias: jax.Array | None = None,
        *,
        decode: bool = False,
        add_input: bool = False,
        capacity: int | None = None,
        query_start: Any = 0,
        **options: Any,
    ) -> Outputs:
        """With `add_input`, `out` adds the residual. `capacity` sizes a new cache, and `options` go to the core."""
        x, axis = checks.floats("inputs_q", inputs_q, 3), int(not self.transpose_batch_sequence)
        memory = None if inputs_kv is inputs_q else checks.floats("inputs_kv", inputs_kv, 3).astype(x.dtype)
        if memory is not None and memory.shape[1 - axis] != x.shape[1 - axis]:
            raise ValueError(f"inputs_kv has shape {memory.shape}; accepted: the batch size of inputs_q {x.shape}")
        start = cache.start_of(self.variables.get(cache.COLLECTION)) if decode else 0
        q_angles = self._angles(start + query_start, x.shape[axis])
        children = self._children(memory is None)
        if memory is None and not children[0].enable_low_rank_adaptation:
            q, k, v, normed, x = self._together(children, x, q_angles)
        else:
            k_angles = self._angles(start, (x if memory is None else memory).shape[axis])
            q, k, v, normed = self._in_turn(children, x, memory, q_angles, k_angles)
        q, k, v = map(checkpoint_name, (q, k, v), ("query_proj", "key_proj", "value_proj"))
        k, v, step = cache.extend(self, k, v, axis, capacity) if decode else (k, v, None)
        context = self._attend(q, k, v, mask, bias, step, options).reshape(*x.shape[:2], q.shape[2] * q.shape[3])
        out = DenseGeneral(
            x.shape[-1],
            kernel_init=self.kernel_init or _DEFAULT_INIT,
            kernel_axes=(W_TP_AXES, W_FSDP_AXES),
            bias_axes=(W_NO_SHARD_AXES,),
            name="out",
            **dense_fields(self, "output_proj"),
        )._parts(context.shape[-1:])
        y = out.adapted(fused.project(context, out.dense, tokens_of(self), x if add_input else None), context)
        return checkpoint_name(y, "out_proj"), normed if self.return_layernorm_output else None

    @nn.nowrap
    def _head_counts(self) -> tuple[int, int]:
        heads = checks.size("num_attention_heads", self.num_attention_heads)
        groups = heads if self.num_gqa_groups is None else checks.size("num_gqa_groups", self.num_gqa_groups)
        if heads % groups:
            raise ValueError(f"num_gqa_groups is {groups}; accepted: a divisor of the {heads} heads")
        return heads, groups

    @nn.nowrap
    def _interleaved(self) -> bool:
        method = str(self.rotary_pos_emb_group_method).lower().strip()
        return checks.choice("rotary_pos_emb_group_method", method, ("consecutive", "alternate")) == "consecutive"

    @nn.nowrap
    def _angles(self, start: Any, count: int) -> jax.Array | None:
        if not self.enable_rotary_pos_emb:
            return None
        positions, width = start + jnp.arange(count or 1), checks.size("head_dim", self.head_dim)
        return rotary_angles(positions, width, self.rotary_pos_emb_windows, self._interleaved())

    @nn.nowrap
    def _children(self, own: bool) -> list[Any]:
        """The modules that hold the three projections, in order. The first has the norm."""
        (heads, groups), width = self._head_counts(), checks.size("head_dim", self.head_dim)
        init, tokens = self.kernel_init or _DEFAULT_INIT, tokens_of(self)
        if not own and self.has_variable("params", "qkv"):
            raise ValueError("inputs_kv is not the same object as inputs_q; accepted with the parameters 'qkv': that")

        def query_init(*arguments: Any) -> jax.Array:
            return init(*arguments) / (math.sqrt(width) if self.scaled_query_init else 1)

        def fields(name: str, count: int, *inits: Initializer) -> dict[str, Any]:
            joined = len(inits) > 1
            axes = (W_JOINED_AXES,) * joined + (W_TP_AXES,)
            return dense_fields(self, "qkv_proj") | {
                "name": name,
                "features": (len(inits), count * width) if joined else count * width,
                "kernel_init": stacked(*inits) if joined else inits[0],
                "kernel_axes": (W_FSDP_AXES, *axes),
                "bias_axes": axes,
            }

        packed = self.fuse_qkv_params and own and heads == groups
        first = LayerNormDenseGeneral(
            **(fields("qkv", heads, query_init, init, init) if packed else fields("query", heads, query_init)),
            **norm_fields(self),
            ln_bias_axes=(W_NO_SHARD_AXES,),
            enable_layernorm=self.input_layernorm,
            return_layernorm_output=self.return_layernorm_output or (own and not packed),
            layernorm_input_axes=tokens.outer,
            dot_input_axes=tokens.inner,
        )
        others = {} if packed else {"kv": (init, init)} if self.fuse_qkv_params else {"key": (init,), "value": (init,)}
        return [first, *(DenseGeneral(**fields(name, groups, *inits)) for name, inits in others.items())]

    @nn.nowrap
    def _by_head(self, child: Any, x: Any) -> list[Any]:
        """Each projection's part of a child's kernel, bias or output, with its last dimension split into heads."""
        count = 1 if isinstance(child.features, int) else child.features[0]
        if x is None:
            return [None] * count
        x = split_last(x, self.head_dim)
        return [x] if count == 1 else list(jnp.unstack(x, axis=-3))

    @nn.nowrap
    def _together(self, children: list[Any], x: jax.Array, angles: jax.Array | None) -> tuple[Any, ...]:
        norm, first = children[0]._parts(x)
        projections = []
        for child in children:
            kernel, bias, quantizers = (first if child is children[0] else child._parts(x.shape[-1:])).dense
            parts = zip(self._by_head(child, kernel), self._by_head(child, bias), strict=True)
            projections += [fused.Dense(*part, quantizers) for part in parts]
        keep = norm is not None and self.return_layernorm_output
        interleaved = angles is not None and self._interleaved()
        q, k, v, normed, x = fused.qkv(x, norm, tuple(projections), tokens_of(self), angles, interleaved, keep)
        return q, k, v, x if norm is None else normed, x

    @nn.nowrap
    def _in_turn(self, children: list[Any], x: jax.Array, memory: Any, *angles: Any) -> tuple[Any, ...]:
        first, normed = children[0](x)
        outputs = first, *(child(normed if memory is None else memory) for child in children[1:])
        q, k, v = (part for child, y in zip(children, outputs, strict=True) for part in self._by_head(child, y))
        if self.enable_rotary_pos_emb:
            order = self._interleaved(), not self.transpose_batch_sequence
            q, k = rotate(q, angles[0], *order), rotate(k, angles[1], *order)
        return q, k, v, normed

    @nn.nowrap
    def _attend(self, q: Any, k: Any, v: Any, mask: Any, bias: Any, step: cache.Step | None, options: Any) -> Any:
        mask_type, window = self.attn_mask_type, self.window_size
        if step:
            if self.score_mod is not None:
                raise ValueError(
                    "decode is True with a score_mod, whose positions know no cache; accepted: one of them"
                )
            kind = canonicalize_attn_mask_type(mask_type)
            hidden, bias = step.hidden(kind.is_causal(), window), step.rows("bias", bias)
            mask = hidden | (step.rows("mask", mask) != 0) if kind.is_padding() and mask is not None else hidden
            mask_type, window = "padding", None
        in_shard = bool(sharding.active_mesh().manual_axes)  # where RoPE would not know a token's position
        shared = "attention_dropout", "attn_bias_type", "dropout_rng_name", "float32_logits", "softmax_type"
        core = DotProductAttention(
            self.head_dim,
            *self._head_counts(),
            attn_mask_type=mask_type,
            window_size=window,
            context_parallel_axis="" if step or in_shard else sharding.context_axes(),
            scale_factor=1 / math.sqrt(self.head_dim) if self.scale_attn_logits else 1.0,
            transpose_batch_sequence=bool(self.transpose_batch_sequence),
            **{name: getattr(self, name) for name in (*shared, "score_mod", "score_mod_bprop")},
        )
        if AttnSoftmaxType.from_str(self.softmax_type) is AttnSoftmaxType.LEARNABLE_SOFTMAX:
            nn.share_scope(self, core)  # `softmax_offset` is this module's own parameter
        context: Any = core(q, k, v, mask, bias, **options)
        # Whether the cache is full is known only on the device, where nothing can raise.
        return jnp.where(step.fits, context, jnp.nan) if step else context
