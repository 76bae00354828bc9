"""Causal grouped-query attention and the softmax in JAX, to be timed."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tek.jax as te
from tek.common.recipe import DelayedScaling
from tek.jax.attention import SequenceDescriptor
from tek.jax.flax.attention import DotProductAttention
from tek.jax.softmax import SoftmaxFusionType, softmax
from tek_perf.device import Step
from tek_perf.shapes import Attention

_FIELDS: dict[str, dict[str, Any]] = {
    "thd": {"qkv_layout": "thd_thd_thd", "attn_mask_type": "padding_causal", "max_segments_per_seq": 8},
    "padding": {"attn_mask_type": "padding_causal"},
    "mask": {"attn_mask_type": "padding_causal"},
    "sink": {"softmax_type": "learnable"},
    "dropout": {"attention_dropout": 0.1},
}


@functools.partial(jax.jit, static_argnums=(1,))
def _normal(seed: int, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def _compiled(function: Callable[..., Any], *arguments: Any, moved: int = 0) -> Step:
    program = jax.jit(function).lower(*arguments).compile()
    return Step(lambda _: program(*arguments), moved=moved)


def _training(shape: Attention, attend: Callable[..., jax.Array], others: Any = (), constants: Any = ()) -> Step:
    """`attend(q, k, v, others, constants)`, and the gradients of all but the constants."""
    counts = shape.heads, shape.heads, shape.kv_heads, shape.kv_heads
    grad, *qkv = (_normal(i, (shape.batch, shape.sequence, n, shape.head_size)) for i, n in enumerate(counts))

    def passes(leaves: Any, constants: Any, grad: jax.Array) -> Any:
        out, backward = jax.vjp(lambda *leaves: attend(*leaves, constants), *leaves)
        return out, backward(grad)

    return _compiled(passes, (*qkv, others), jax.device_put(constants), grad)


def _descriptor(shape: Attention, variant: str) -> Any:
    """Padding is described, but there is none: each variant but `thd` and `window` has the plain case's work."""
    if variant == "thd":
        ids = np.repeat(np.arange(len(shape.lengths), dtype=np.int32) + 1, shape.lengths)
        return jax.jit(SequenceDescriptor.from_segment_ids_and_pos)(ids.reshape(shape.batch, shape.sequence))
    if variant == "mask":
        return jnp.zeros((shape.batch, 1, shape.sequence, shape.sequence), bool)
    return SequenceDescriptor.from_seqlens(np.full(shape.batch, shape.sequence, np.int32))


def attention_step(shape: Attention, variant: str) -> Step:
    """`variant` is plain, thd, window, padding, mask, bias, sink, dropout or fp8."""
    window = (shape.window, 0) if variant == "window" else None
    fields = _FIELDS.get(variant, {})
    module = DotProductAttention(shape.head_size, shape.heads, shape.kv_heads, window_size=window, **fields)
    params = {"softmax_offset": jnp.zeros((1, shape.heads, 1, 1))} if variant == "sink" else {}
    bias = _normal(4, (1, shape.heads, shape.sequence, shape.sequence)) if variant == "bias" else None

    def attend(q: Any, k: Any, v: Any, others: Any, constants: Any) -> Any:
        return module.apply({"params": others[0]}, q, k, v, constants[0], others[1], rngs={"dropout": constants[1]})

    with te.autocast(variant == "fp8", DelayedScaling(fp8_dpa=True)):
        return _training(shape, attend, (params, bias), (_descriptor(shape, variant), jax.random.key(0)))


def jax_attention_step(shape: Attention) -> Step:
    """JAX's own call of cuDNN."""
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    return _training(shape, lambda q, k, v, *_: attend(q, k, v))


def softmax_step(shape: tuple[int, ...], kind: SoftmaxFusionType, direction: str) -> Step:
    """The bytes count each BF16 array once, but only the half that a causal mask shows, and a mask for all heads."""
    logits, mask = _normal(0, shape), _normal(1, (shape[0], 1, *shape[2:])) > 1
    forward = functools.partial(softmax, scale_factor=0.125, softmax_fusion_type=kind)
    if direction == "forward":
        extra = {"SCALED": 0, "SCALED_MASKED": mask.nbytes}.get(kind.name, -logits.nbytes // 2)
        return _compiled(forward, logits, mask, moved=2 * logits.nbytes + extra)
    backward = jax.jit(lambda x, mask: jax.vjp(lambda x: forward(x, mask), x)[1])(logits, mask)
    return _compiled(lambda backward, grad: backward(grad), backward, logits, moved=3 * logits.nbytes)


def copy_step(shape: tuple[int, ...]) -> Step:
    return _compiled(jnp.copy, _normal(0, shape), moved=4 * math.prod(shape))
