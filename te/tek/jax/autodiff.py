"""What the custom gradients have in common."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import Zero, instantiate_zeros


@jax.custom_jvp
def _mark(x: jax.Array) -> jax.Array:
    return x


@_mark.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError("a layer of tek's is differentiated twice; accepted: first derivatives, in reverse mode")


def first_order(tree: Any) -> Any:
    """Mark what a rule gives to kernels. Their derivative is zero, so a second derivative would be silently wrong."""
    # A `custom_jvp` fails on a NumPy array that `vmap` has wrapped. The copy, which compiles to nothing, unwraps it.
    return jax.tree.map(lambda x: _mark(jnp.copy(x)) if isinstance(x, jax.core.Tracer) else x, tree)


def given(grad: Any) -> Any:
    """An output's gradient, or None if the loss does not depend on that output."""
    return None if isinstance(grad, SymbolicZero) else first_order(grad)


def or_zeros(grad: Any) -> jax.Array:
    return first_order(instantiate_zeros(Zero(grad.aval)) if isinstance(grad, SymbolicZero) else grad)
