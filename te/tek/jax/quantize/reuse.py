"""One delayed-scaling state, used several times in a step.

The next state travels back as a gradient, and JAX adds the gradients of a value that is used twice. So each use takes
a branch of the state, and leaves another branch for the next use. Where branches meet, next states are merged.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from tek.jax.arrays import JAX
from tek.jax.private import in_trace_of, is_innermost, same_trace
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


def _branched(quantizer: DelayedScaleQuantizer, owner: object) -> DelayedScaleQuantizer:
    """The fork is made where the state was, so that uses in different inner transformations share their spare."""
    origin = scale, history = quantizer.scale, quantizer.amax_history
    if not isinstance(scale, jax.core.Tracer) or not same_trace(scale, history):
        return quantizer
    if jax.sharding.get_abstract_mesh().manual_axes and not is_innermost(scale):
        return quantizer  # the state may come from outside a `shard_map`, where its type differs
    spares: dict[Any, tuple[State, State]] = vars(owner).setdefault("_spare_states", {})
    key = tuple(map(id, origin))  # the entry keeps these arrays alive
    with in_trace_of(scale):
        (scale, history), spare = _fork(spares[key][1] if key in spares else origin)
    spares[key] = origin, spare
    return replace(quantizer, scale=scale, amax_history=history)


def for_one_use(quantizers: QuantizerSet, owner: object = None) -> QuantizerSet:
    """The set with a branch of each state. `owner`, or else each quantizer, keeps the spare branches."""
    branched: dict[str, Any] = {
        role: _branched(quantizer, quantizer if owner is None else owner)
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
