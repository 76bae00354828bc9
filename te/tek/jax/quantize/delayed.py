"""Advance one tensor's delayed-scaling state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from tek.common.recipe import Recipe
from tek.common.scheme import DelayedRule
from tek.jax import manual
from tek.jax.arrays import JAX
from tek.jax.runner import run
from tek_kernels.delayed import DELAYED_UPDATE, slot_table
from tek_kernels.delayed.reference import next_scale, roll
from tek_kernels.spec import QuantSpec


@jax.custom_batching.custom_vmap
def _observe(history: jax.Array, amax: jax.Array) -> jax.Array:
    """The history with `amax` merged into its first entry: elementwise, which is one launch, and keeping any NaN."""
    old, new = (JAX.bitcast(x, "int32") & 0x7FFFFFFF for x in (history, amax))
    first = jnp.pad(new[:, None], ((0, 0), (0, old.shape[-1] - 1))).reshape(old.shape)
    return JAX.bitcast(jnp.maximum(old, first), "float32")


@_observe.def_vmap
def _observe_batch(size: int, batched: list[bool], history: jax.Array, amax: jax.Array) -> tuple[jax.Array, bool]:
    """A state that the batch shares sees the largest amax. One next state for each element would be summed."""
    if not batched[0]:
        return _observe(history, JAX.amax(amax, (0,))[0]), False
    amax = jnp.broadcast_to(amax, (size, amax.shape[-1]))
    return jax.lax.map(lambda pair: _observe(*pair), (history, amax)), True


def _by_callables(
    spec: QuantSpec, rule: DelayedRule, recipe: Recipe | None, scale: jax.Array, history: jax.Array
) -> tuple[jax.Array, jax.Array]:
    def scalar(name: str, value: Any) -> jax.Array:
        if jnp.size(value) != 1:
            raise ValueError(f"{name} returned shape {jnp.shape(value)}; accepted: one number")
        return jnp.asarray(value, jnp.float32).reshape(1)

    if rule.amax_algo:
        amax = scalar("amax_compute_algo", rule.amax_algo(history))
    else:
        amax = history[:1] if rule.most_recent else JAX.amax(jnp.where(jnp.isnan(history), 0.0, history), (0,))
    if rule.scale_algo:
        scale = scalar("scaling_factor_compute_algo", rule.scale_algo(amax, scale, spec.largest, recipe))
    else:
        scale = next_scale(JAX, rule.update(spec).target, amax, scale)
    return scale, roll(JAX, history)


def advance(
    spec: QuantSpec, rule: DelayedRule, recipe: Recipe | None, scale: jax.Array, history: jax.Array, amax: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The scale and history after a step whose largest magnitude was `amax`. Shards that share them agree on it.

    G groups have G scales and amaxes, and a history [G, L].
    """
    history = _observe(history, manual.largest(amax, manual.varying(amax) - manual.varying(history)))
    if rule.amax_algo or rule.scale_algo:
        one = functools.partial(_by_callables, spec, rule, recipe)
        after, history = jax.vmap(one)(scale[:, None], history) if history.ndim == 2 else one(scale, history)
        return after.reshape(scale.shape), history
    slots = jnp.array(slot_table((group, 1) for group in range(len(scale))), jnp.int32)
    state = run(DELAYED_UPDATE, rule.update(spec, roll_idle=True), slots=slots, scale=scale, history=history.ravel())
    return state["scale"], state["history"].reshape(history.shape)
