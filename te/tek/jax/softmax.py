"""A scaled and masked softmax over the last axis. XLA makes one kernel of each pass."""

import functools
import math
from enum import Enum
from typing import Any

import jax
import jax.numpy as jnp

from tek.jax import manual
from tek.jax.attention import checks
from tek.jax.attention.kinds import member


class SoftmaxFusionType(Enum):
    """What is hidden: nothing, what the mask says, or every key after the query."""

    SCALED = "scaled"
    SCALED_MASKED = "scaled_masked"
    SCALED_UPPER_TRIANG_MASKED = "scaled_upper_triang_masked"


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _softmax(logits: jax.Array, hidden: jax.Array | None, scale: float) -> jax.Array:
    scores = logits.astype(jnp.float32) * scale
    scores = scores if hidden is None else jnp.where(hidden, -math.inf, scores)
    # The floors leave a row that is all hidden with zeros. Any other row's sum is at least 1.
    weights = jnp.exp(scores - scores.max(-1, keepdims=True, initial=-math.inf).clip(jnp.finfo(jnp.float32).min))
    return (weights / weights.sum(-1, keepdims=True).clip(1)).astype(logits.dtype)


def _forward(logits: jax.Array, hidden: jax.Array | None, scale: float) -> tuple[jax.Array, jax.Array]:
    """Only the result is kept, in the logits' type."""
    return (_softmax(logits, hidden, scale),) * 2


def _backward(scale: float, result: jax.Array, grad: jax.Array) -> tuple[jax.Array, None]:
    p, dp = result.astype(jnp.float32), grad.astype(jnp.float32)
    return (p * (dp - (p * dp).sum(-1, keepdims=True)) * scale).astype(result.dtype), None


_softmax.defvjp(_forward, _backward)


def _hidden(kind: SoftmaxFusionType, mask: Any, shape: tuple[int, ...]) -> jax.Array | None:
    if kind is SoftmaxFusionType.SCALED:
        return None
    if kind is SoftmaxFusionType.SCALED_UPPER_TRIANG_MASKED:
        return ~jnp.tri(shape[-2], shape[-1], dtype=bool).reshape((1,) * (len(shape) - 2) + shape[-2:])
    mask = checks.array("mask", mask, ("bool", *checks.INTEGERS, *checks.FLOATS))
    padded = (1,) * (len(shape) - mask.ndim) + mask.shape
    if len(padded) > len(shape) or any(size not in (1, whole) for size, whole in zip(padded, shape, strict=True)):
        raise ValueError(f"mask has shape {mask.shape}; accepted: one that broadcasts to the logits' {shape}")
    return mask.reshape(padded).astype(bool)


def softmax(
    logits: Any,
    mask: Any = None,
    scale_factor: float = 1.0,
    softmax_fusion_type: SoftmaxFusionType = SoftmaxFusionType.SCALED,
) -> jax.Array:
    """Computed in FP32, and given in the logits' type. Only `SCALED_MASKED` reads the mask, which hides where not 0."""
    kind, logits = (
        member(SoftmaxFusionType, "softmax_fusion_type", softmax_fusion_type),
        checks.array("logits", logits, checks.FLOATS),
    )
    if logits.ndim < 1 + (kind is SoftmaxFusionType.SCALED_UPPER_TRIANG_MASKED):
        raise ValueError(f"logits has shape {logits.shape}; accepted: [..., queries, keys]")
    arrays = logits, _hidden(kind, mask, logits.shape)
    return _softmax(*manual.vary(arrays, manual.varying(arrays)), checks.number("scale_factor", scale_factor))
