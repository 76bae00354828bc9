"""Training steps of experts in JAX, to be timed: ours, and the same in BF16 on `jax.lax.ragged_dot`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tek.common.recipe import Recipe
from tek.jax.dense import grouped_dense
from tek.jax.moe import moe
from tek.jax.quantize import QuantizerFactory, noop_quantizer_set
from tek_perf.device import Step


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], gain: float = 1.0) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) * gain


def _step(function: Callable[..., jax.Array], arrays: Any, fixed: Any, grad: jax.Array, sets: Any) -> Step:
    """The output and every gradient of `function(arrays, fixed, sets)`. Any scaling state advances."""

    @jax.jit
    def passes(arrays: Any, fixed: Any, sets: Any, grad: jax.Array) -> Any:
        y, backward = jax.vjp(lambda arrays, sets: function(arrays, fixed, sets), arrays, sets)
        return y, *backward(grad)

    def step(_: None) -> Any:
        nonlocal sets
        *results, sets = passes(arrays, fixed, sets, grad)
        return results

    return Step(step)


def _quantizers(recipe: Recipe | None, experts: int) -> Any:
    return QuantizerFactory.create_set(fp8_recipe=recipe, n_groups=experts) if recipe else noop_quantizer_set


def linear_step(recipe: Recipe | None, sizes: Sequence[int], k: int, n: int, plain: bool = False) -> Step:
    def layer(arrays: Any, sizes: jax.Array, q: Any) -> jax.Array:
        x, kernel = arrays
        return lax.ragged_dot(x, kernel, sizes) if plain else grouped_dense(x, kernel, sizes, quantizer_set=q)

    arrays = _normal(0, (sum(sizes), k)), _normal(1, (len(sizes), k, n), k**-0.5)
    return _step(layer, arrays, jnp.array(sizes), _normal(2, (sum(sizes), n)), _quantizers(recipe, len(sizes)))


def _plain_block(x: jax.Array, gate_kernel: jax.Array, wi: jax.Array, wo: jax.Array, topk: int) -> jax.Array:
    logits, chosen = lax.top_k(jnp.dot(x, gate_kernel, preferred_element_type=jnp.float32), topk)
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=len(wi))
    rows = jnp.repeat(x, topk, 0).at[order].get(unique_indices=True)
    gate, up = jnp.split(lax.ragged_dot(rows, wi, sizes), 2, 1)
    rows = lax.ragged_dot(jax.nn.silu(gate) * up, wo, sizes).at[jnp.argsort(order)].get(unique_indices=True)
    return (rows.reshape(len(x), topk, -1) * jax.nn.softmax(logits)[..., None]).sum(1).astype(x.dtype)


def block_step(
    recipe: Recipe | None, tokens: int, hidden: int, width: int, experts: int, topk: int, plain: bool = False
) -> Step:
    def block(arrays: Any, _: None, sets: Any) -> jax.Array:
        if plain:
            return _plain_block(**arrays, topk=topk)
        return moe(**arrays, num_experts=experts, num_experts_per_tok=topk, quantizer_sets=sets, ep_axis=None)[0]

    shapes = {"gate_kernel": (hidden, experts), "wi": (experts, hidden, 2 * width), "wo": (experts, width, hidden)}
    arrays = {name: _normal(seed, shape, shape[-2] ** -0.5) for seed, (name, shape) in enumerate(shapes.items())}
    x, grad = (_normal(seed, (tokens, hidden)) for seed in (3, 4))
    return _step(block, arrays | {"x": x}, None, grad, (_quantizers(recipe, experts), _quantizers(recipe, experts)))
