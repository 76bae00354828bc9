"""A scaled and masked softmax over the last axis."""

import functools
import math
from enum import Enum
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tek.jax import manual
from tek.jax.attention import checks
from tek.jax.attention.kinds import member
from tek.jax.autodiff import first_order
from tek.jax.runner import run
from tek_kernels.softmax import SOFTMAX, Softmax


class SoftmaxFusionType(Enum):
    """What is hidden: nothing, what the mask says, or every key after the query."""

    SCALED = "scaled"
    SCALED_MASKED = "scaled_masked"
    SCALED_UPPER_TRIANG_MASKED = "scaled_upper_triang_masked"


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _softmax(options: Softmax, logits: jax.Array, mask: jax.Array | None) -> jax.Array:
    return run(SOFTMAX, options, x=logits, mask=mask)["out"]


def _forward(options: Softmax, logits: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Only the result is kept, in the logits' type."""
    return (_softmax(options, first_order(logits), mask),) * 2


def _backward(options: Softmax, result: jax.Array, grad: jax.Array) -> tuple[jax.Array, None]:
    return run(SOFTMAX, options, x=result, grad=first_order(grad))["out"], None


_softmax.defvjp(_forward, _backward)


def _in_four_dimensions(x: jax.Array) -> jax.Array:
    return lax.collapse(x, 0, x.ndim - 3) if x.ndim > 4 else lax.expand_dims(x, range(4 - x.ndim))


def _mask(mask: Any, shape: tuple[int, ...]) -> jax.Array:
    """With every key, and with all or none of the dimensions that are joined into the first."""
    mask = checks.array("mask", mask, ("bool", *checks.INTEGERS, *checks.FLOATS))
    padded = (1,) * (len(shape) - mask.ndim) + mask.shape
    if len(padded) > len(shape) or any(size not in (1, whole) for size, whole in zip(padded, shape, strict=True)):
        raise ValueError(f"mask has shape {mask.shape}; accepted: one that broadcasts to the logits' {shape}")
    first = padded[:-3] if math.prod(padded[:-3]) == 1 else shape[:-3]
    return _in_four_dimensions(jnp.broadcast_to(mask.astype(bool), (*first, *padded[-3:-1], shape[-1])))


def softmax(
    logits: Any,
    mask: Any = None,
    scale_factor: float = 1.0,
    softmax_fusion_type: SoftmaxFusionType = SoftmaxFusionType.SCALED,
) -> jax.Array:
    """Computed in FP32, and given in the logits' type. Only `SCALED_MASKED` reads the mask, which hides where not 0."""
    kind = member(SoftmaxFusionType, "softmax_fusion_type", softmax_fusion_type)
    logits, causal = checks.array("logits", logits, checks.FLOATS), kind is SoftmaxFusionType.SCALED_UPPER_TRIANG_MASKED
    if logits.ndim < 1 + causal:
        raise ValueError(f"logits has shape {logits.shape}; accepted: [..., queries, keys]")
    options = Softmax(checks.number("scale_factor", scale_factor), causal)
    hidden = _mask(mask, logits.shape) if kind is SoftmaxFusionType.SCALED_MASKED else None
    sharding = jax.typeof(logits).sharding
    if any(sharding.spec[-1 - causal :]):  # on explicit axes, the gradient must have the sharding of what is given
        logits = jax.sharding.reshard(logits, sharding.update(spec=sharding.spec[: -1 - causal]))
    arrays = _in_four_dimensions(logits), hidden
    return _softmax(options, *manual.vary(arrays, manual.varying(arrays))).reshape(logits.shape)
