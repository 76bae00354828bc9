"""One delayed-scaling state, used several times in a step.

The next state travels back as a gradient, and JAX adds the gradients of a value that is used twice. So each use takes
a branch of the state, and leaves another branch for the next use. Where branches meet, next states are merged.
A staged function has one branch for all its runs: a loop's iterations, or the calls of what `jit` or `remat` has traced
once. So that branch has a type whose gradients JAX combines by their maximum.
"""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from tek.jax.arrays import JAX
from tek.jax.private import in_trace_of, is_staging, notes_on, same_trace, traces_inside
from tek.jax.quantize.quantizer import DelayedScaleQuantizer, QuantizerSet

#: A scale and an amax history.
State = tuple[jax.Array, jax.Array]


@jax.custom_vjp
def _fork(state: State) -> tuple[State, State]:
    return state, state


def _merge(_: None, states: tuple[State, State]) -> tuple[State]:
    """The smaller scale and the larger amaxes. A branch that the loss does not depend on gives zeros."""
    (scale, history), (other_scale, other_history) = states
    if isinstance(scale, SymbolicZero) or isinstance(other_scale, SymbolicZero):
        return (states[isinstance(scale, SymbolicZero)],)
    both = (scale != 0) & (other_scale != 0)
    scale = jnp.where(both, jnp.minimum(scale, other_scale), scale + other_scale)
    return ((scale, JAX.amax(jnp.stack([history, other_history]), (0,))[0]),)


_fork.defvjp(lambda state: ((custom_vjp_primal_tree_values(state),) * 2, None), _merge, symbolic_zeros=True)


def _converted(state: State, dtype: Any) -> State:
    return jax.lax.convert_element_type(state[0], dtype), jax.lax.convert_element_type(state[1], dtype)


@jax.custom_vjp
def _before_loop(state: State) -> State:
    from flax.linen.fp8_ops import fp32_max_grad

    return _converted(state, fp32_max_grad)


@jax.custom_vjp
def _in_loop(state: State) -> State:
    return _converted(state, jnp.float32)


def _negated(_: None, state: State) -> tuple[State]:
    """The smallest scale becomes the largest. A use that the loss does not depend on takes no part."""
    return (_before_loop((jnp.where(state[0] == 0, -jnp.inf, -state[0]), state[1])),)


def _restored(_: None, state: State) -> tuple[State]:
    scale, history = _in_loop(state)
    return ((jnp.where(scale == -jnp.inf, 0.0, -scale), jnp.maximum(history, 0.0)),)


_before_loop.defvjp(lambda state: (_before_loop(state), None), _restored)
_in_loop.defvjp(lambda state: (_in_loop(state), None), _negated)


def _branched(quantizer: DelayedScaleQuantizer) -> DelayedScaleQuantizer:
    """The fork is made where the state was, so that uses in different inner transformations share their spare."""
    state = scale, history = quantizer.scale, quantizer.amax_history
    if not isinstance(scale, jax.core.Tracer) or not same_trace(scale, history):
        return quantizer
    inside, mesh = traces_inside(scale), jax.sharding.get_abstract_mesh()
    if inside and mesh.manual_axes != jax.typeof(scale).sharding.mesh.manual_axes:
        return quantizer  # the state comes from outside a `shard_map`, where its type differs
    notes, looped = notes_on(scale), any(map(is_staging, inside))
    if "spare" in notes and notes["history"]() is history:
        state = notes["spare"]
    with in_trace_of(scale):
        state, notes["spare"] = _fork(state)
        notes["history"] = weakref.ref(history)
        state = _before_loop(state) if looped else state
    scale, history = _in_loop(state) if looped else state
    return replace(quantizer, scale=scale, amax_history=history)


def for_one_use(quantizers: QuantizerSet) -> QuantizerSet:
    """The set with a branch of each state."""
    branched: dict[str, Any] = {
        role: _branched(quantizer)
        for role in ("x", "kernel", "dgrad")
        if isinstance(quantizer := getattr(quantizers, role), DelayedScaleQuantizer)
    }
    return replace(quantizers, **branched) if branched else quantizers


@jax.custom_vjp
def _mirror(leader: list[jax.Array], followers: list[list[jax.Array]]) -> list[jax.Array]:
    return leader


_mirror.defvjp(lambda leader, followers: (leader, [None] * len(followers)), lambda n, after: (after, [after] * len(n)))


def mirrored(leader: QuantizerSet, followers: Sequence[QuantizerSet]) -> QuantizerSet:
    """The set for one GEMM that does the work of several. Delayed quantizers of the `followers` get its next state."""
    changed: dict[str, Any] = {}
    for role in ("x", "kernel", "dgrad"):
        kind: Any
        state, kind = jax.tree.flatten(getattr(leader, role))
        others = [getattr(follower, role) for follower in followers]
        alike = [jax.tree.leaves(other) for other in others if jax.tree.structure(other) == kind]
        if alike and isinstance(getattr(leader, role), DelayedScaleQuantizer):
            changed[role] = kind.unflatten(_mirror(state, alike))
    return replace(leader, **changed) if changed else leader
