"""`fused_attn`: Transformer Engine's arguments, checked and resolved into a call of attention."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tek.common import environment
from tek.common import score_mod as callbacks
from tek.jax import cuda
from tek.jax.attention import checks, sequences
from tek.jax.attention.function import attention
from tek.jax.attention.kinds import AttnBiasType, AttnMaskType, AttnSoftmaxType, CPStrategy, QKVLayout, member
from tek.jax.attention.parallel import attend_in_context, context_of
from tek.jax.attention.sequences import SequenceDescriptor
from tek.jax.attention.settings import Named, Settings
from tek.jax.quantize.helper import get_global_quantize_recipe
from tek_kernels import host
from tek_kernels.attention import ATTENTION, Attention
from tek_kernels.attention import expression as ex
from tek_kernels.plan import Array, Plan

_TF32 = ("tensorfloat32", "high", "TF32_TF32_F32")


def _unstacked(qkv: Any, layout: QKVLayout) -> list[jax.Array]:
    stacks = (3,) if layout.is_qkvpacked() else (1, 2) if layout.is_kvpacked() else (1, 1, 1)
    if not isinstance(qkv, tuple | list) or len(qkv) != len(stacks):
        given = f"{len(qkv)} arrays" if isinstance(qkv, tuple | list) else f"a {type(qkv).__name__}"
        raise ValueError(f"qkv is {given}; accepted: a tuple of {len(stacks)}, with {layout}")
    parts: list[jax.Array] = []
    for index, count in enumerate(stacks):
        x = checks.array(f"qkv[{index}]", qkv[index], checks.FLOATS)
        if x.ndim != 4 + (count > 1) or (count > 1 and x.shape[2] != count) or 0 in x.shape[-2:]:
            accepted = f"[batch, tokens, {f'{count}, ' * (count > 1)}heads, size]"
            raise ValueError(f"qkv[{index}] has shape {x.shape}; accepted: {accepted}, with {layout}")
        parts += jnp.unstack(x, axis=2) if count > 1 else [x]
    return parts


def _operands(qkv: Any, layout: QKVLayout) -> Named:
    q, k, v = _unstacked(qkv, layout)
    batch, _, heads, size = q.shape
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"qkv has types {q.dtype}, {k.dtype} and {v.dtype}; accepted: one type for all")
    if (k.shape[0], k.shape[3]) != (batch, size) or heads % k.shape[2]:
        raise ValueError(f"the key in qkv has shape {k.shape}; accepted: ({batch}, keys, a divisor of {heads}, {size})")
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"the value in qkv has shape {v.shape}; accepted: the key's {k.shape[:3]}, and any size")
    return {"q": q, "k": k, "v": v}


def _is_given(x: Any) -> bool:
    """TE's callers also pass an empty vector for an absent array."""
    return x is not None and getattr(x, "shape", None) != (0,)


def _bias(bias: Any, kind: AttnBiasType, scores: tuple[int, ...]) -> Named:
    if kind is not AttnBiasType.NO_BIAS:
        return {"bias": checks.like_scores("bias", bias, checks.FLOATS, scores)}
    if _is_given(bias):
        raise ValueError(f"bias is given with {kind}; accepted: None, or another attn_bias_type")
    return {}


def _sink(offset: Any, kind: AttnSoftmaxType, heads: int) -> Named:
    if kind is not AttnSoftmaxType.LEARNABLE_SOFTMAX:
        if _is_given(offset):
            raise ValueError(f"softmax_offset is given with {kind}; accepted: None, or a learnable softmax_type")
        return {} if kind is AttnSoftmaxType.VANILLA_SOFTMAX else {"sink": jnp.zeros(heads, jnp.float32)}
    offset = checks.array("softmax_offset", offset, checks.FLOATS)
    if offset.shape not in ((1, heads, 1, 1), (heads,)):
        raise ValueError(f"softmax_offset has shape {offset.shape}; accepted: {(1, heads, 1, 1)} or {(heads,)}")
    return {"sink": offset.reshape(heads)}


def _seed(seed: Any) -> jax.Array:
    """The first 64 bits. TE takes a key for each device, where ours serves them all."""
    if jax.dtypes.issubdtype(getattr(seed, "dtype", bool), jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    if not hasattr(seed, "dtype") or jnp.asarray(seed).dtype.name not in ("uint32", "int32") or seed.size < 2:
        raise TypeError(f"seed is {seed!r}; accepted: a PRNG key, since there is dropout")
    return lax.bitcast_convert_type(jnp.ravel(seed)[:2], jnp.int32)


def _score_mod(arguments: tuple[Any, ...], scores: tuple[int, ...]) -> tuple[Any, Any, Named]:
    def prepare(name: str, x: Any) -> jax.Array:
        x = jnp.asarray(x) if isinstance(x, bool | int | float) else x
        x = checks.like_scores(name, x, ("bool", *checks.INTEGERS, *checks.FLOATS), scores)
        return lax.stop_gradient(x.astype(jnp.int32) if x.dtype.name in checks.INTEGERS else x)

    modified, gradient, tensors = callbacks.trace(arguments, scores, prepare)
    # A shard counts its sequences and heads from 0, so their numbers travel with them as arrays.
    for leaf, name, shape in ((ex.BATCH, "sequence", (scores[0], 1, 1, 1)), (ex.HEAD, "head", (1, scores[1], 1, 1))):
        modified, gradient = (x and ex.substitute(x, leaf, ex.tensor(name)) for x in (modified, gradient))
        if name in ex.tensors_of(modified) | ex.tensors_of(gradient):
            tensors[name] = jnp.arange(max(shape), dtype=jnp.int32).reshape(shape)
    return modified, gradient, tensors


def _needs_whole_rows(options: Attention, tensors: Named) -> bool:
    """Whether a score depends on where in the batch its segment lies."""
    expressions = [x for x in (options.score_mod, options.score_grad) if x]
    indexed = any(ex.substitute(x, leaf, ex.SCORE) != x for x in expressions for leaf in (ex.ROW, ex.COLUMN))
    return indexed or "bias" in tensors or any((x.shape[0], *x.shape[2:]) != (1, 1, 1) for x in tensors.values())


def _options(mask: AttnMaskType, window_size: Any, tokens: int, **more: Any) -> Attention:
    left, right = (side if side < tokens else -1 for side in checks.window(window_size))
    recipe = get_global_quantize_recipe()
    return Attention(
        window=(left, 0 if mask.is_causal() else right),
        bottom_right=mask.is_bottom_right(),
        fp8=bool(getattr(recipe, "fp8_dpa", False) or getattr(recipe, "fp8_mha", False)),
        tf32=jax.config.jax_default_matmul_precision in _TF32,  # type: ignore[attr-defined]
        **more,
    )


def fused_attn(
    qkv: Sequence[Any],
    bias: Any,
    sequence_descriptor: Any,
    seed: Any,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    qkv_layout: QKVLayout,
    softmax_type: AttnSoftmaxType,
    scaling_factor: float,
    dropout_probability: float,
    is_training: bool,
    max_segments_per_seq: int = 1,
    window_size: tuple[int, int] | None = None,
    context_parallel_strategy: CPStrategy = CPStrategy.DEFAULT,
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_axis: str = "",
    context_checkpoint_name: str = "context",
    softmax_offset: Any = None,
    stripe_size: int | None = None,
    score_mod: Callable[..., Any] | None = None,
    score_mod_bprop: Callable[..., Any] | None = None,
    score_mod_tensors: Mapping[str, Any] | None = None,
    score_mod_bprop_tensors: Mapping[str, Any] | None = None,
    return_max_logit: bool = False,
) -> Any:
    """softmax(q·kᵀ `scaling_factor` + bias)·v as [batch, queries, heads, size], and if asked each head's largest score.

    `qkv` holds one, two or three arrays, as `qkv_layout` says. `sequence_descriptor` is a `SequenceDescriptor`, a mask
    that is nonzero where it hides, or None. Only the THD layouts and the padding mask types read it.
    """
    layout, mask = member(QKVLayout, "qkv_layout", qkv_layout), member(AttnMaskType, "attn_mask_type", attn_mask_type)
    inputs = _operands(qkv, layout)
    division = context_parallel_strategy, context_parallel_causal_load_balanced, context_parallel_axis, stripe_size
    context = context_of(inputs["q"], layout.is_thd(), *division)
    batch, queries, heads, _ = inputs["q"].shape
    scores = batch, heads, queries, inputs["k"].shape[1]
    arguments = score_mod, score_mod_bprop, score_mod_tensors, score_mod_bprop_tensors
    modified, gradient, tensors = _score_mod(arguments, scores)
    tensors |= _bias(bias, member(AttnBiasType, "attn_bias_type", attn_bias_type), scores)
    options = _options(
        mask,
        window_size,
        sum(scores[2:]) * (context.order.ranks if context and context.manual else 1),
        scale=checks.number("scaling_factor", scaling_factor),
        dropout=checks.number("dropout_probability", dropout_probability, 0, 1) * bool(is_training),
        pre_scale_bias=attn_bias_type is AttnBiasType.PRE_SCALE_BIAS,
        max_logit=bool(return_max_logit),
        score_mod=modified,
        score_grad=gradient,
    )
    inputs |= tensors | _sink(softmax_offset, member(AttnSoftmaxType, "softmax_type", softmax_type), heads)
    inputs |= {"seed": _seed(seed)} if options.dropout else {}
    slots = checks.count("max_segments_per_seq", max_segments_per_seq) if layout.is_thd() else 0
    runs = slots * (context.order.ranks * context.order.pieces if context else 1)  # of ids, as the ranks hold them
    inputs |= sequences.inputs_of(sequence_descriptor, scores, runs) if slots or mask.is_padding() else {}
    slots = slots if inputs.keys() & {"ids_q", "starts_q"} else 0
    if slots and not _needs_whole_rows(options, tensors):
        options = replace(options, q_format="thd", kv_format="thd")
    switches = environment.flag("NVTE_FUSED_ATTN"), not environment.flag("NVTE_ALLOW_NONDETERMINISTIC_ALGO")
    settings = Settings(options, slots, *switches, host.interpreting, context_checkpoint_name)
    out, top = attend_in_context(settings, inputs, context) if context else attention(settings, inputs)
    return (out, top) if return_max_logit else out


def fused_attn_thd(
    qkv: Sequence[Any],
    bias: Any,
    q_seq_lens: Any,
    kv_seq_lens: Any,
    q_seq_offsets: Any,
    kv_seq_offsets: Any,
    seed: Any,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    qkv_layout: QKVLayout,
    scaling_factor: float,
    dropout_probability: float,
    is_training: bool,
    max_segments_per_seq: int = 1,
    window_size: tuple[int, int] | None = None,
    context_parallel_strategy: CPStrategy = CPStrategy.DEFAULT,
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_axis: str = "",
    softmax_offset: Any = None,
    return_max_logit: bool = False,
) -> Any:
    """The old spelling of `fused_attn` with `SequenceDescriptor.from_seqlens_and_offsets`."""
    warnings.warn("fused_attn_thd is deprecated: use fused_attn with a SequenceDescriptor", DeprecationWarning, 2)
    if not member(QKVLayout, "qkv_layout", qkv_layout).is_thd():
        raise ValueError(f"qkv_layout is {qkv_layout}; accepted: T3HD, THD_T2HD or THD_THD_THD")
    return fused_attn(
        qkv,
        bias,
        SequenceDescriptor.from_seqlens_and_offsets((q_seq_lens, kv_seq_lens), (q_seq_offsets, kv_seq_offsets)),
        seed,
        attn_bias_type,
        attn_mask_type,
        qkv_layout,
        AttnSoftmaxType.LEARNABLE_SOFTMAX if _is_given(softmax_offset) else AttnSoftmaxType.VANILLA_SOFTMAX,
        scaling_factor,
        dropout_probability,
        is_training,
        max_segments_per_seq,
        window_size,
        context_parallel_strategy,
        context_parallel_causal_load_balanced,
        context_parallel_axis,
        softmax_offset=softmax_offset,
        return_max_logit=return_max_logit,
    )


def is_fused_attn_kernel_available(
    is_training: bool,
    q_dtype: Any,
    kv_dtype: Any,
    qkv_layout: QKVLayout,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    softmax_type: AttnSoftmaxType,
    dropout_probability: float,
    q_num_heads: int,
    kv_num_heads: int,
    q_max_seqlen: int,
    kv_max_seqlen: int,
    head_dim_qk: int,
    head_dim_v: int,
    window_size: tuple[int, int] | None = None,
    return_max_logit: bool = False,
) -> bool:
    """Whether a GPU kernel takes this case here. Only the types and sizes matter, and `fused_attn` needs no GPU."""
    member(QKVLayout, "qkv_layout", qkv_layout)
    member(AttnBiasType, "attn_bias_type", attn_bias_type)
    member(AttnMaskType, "attn_mask_type", attn_mask_type)
    member(AttnSoftmaxType, "softmax_type", softmax_type)
    checks.number("dropout_probability", dropout_probability, 0, 1)
    checks.window(window_size)
    arch, keys = cuda.architecture(), (1, kv_max_seqlen, kv_num_heads)
    inputs = {
        "q": Array((1, q_max_seqlen, q_num_heads, head_dim_qk), jnp.dtype(q_dtype).name),
        "k": Array((*keys, head_dim_qk), jnp.dtype(kv_dtype).name),
        "v": Array((*keys, head_dim_v), jnp.dtype(kv_dtype).name),
    }
    try:
        ATTENTION.plan(Attention(), inputs, arch)
    except ValueError:
        return False
    return bool(arch) and not cuda.why_no_launch(Plan({}, {}, ()), arch)
