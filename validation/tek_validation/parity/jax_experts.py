"""JAX's grouped layer and mixture of experts, behind NumPy."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tek.common.recipe import Recipe
from tek.common.scheme import resolve
from tek.jax.dense import grouped_dense
from tek.jax.moe import moe
from tek.jax.quantize import QuantizerFactory
from tek.jax.router import fused_topk_with_score_function
from tek_kernels.grouped_quantize import GROUPED_QUANTIZE
from tek_validation.parity.on_jax import Adapter
from tek_validation.parity.recordings import Recording
from tek_validation.parity.targets import Batch, Step

Arrays = dict[str, np.ndarray]


def _trained(frontend: Adapter, recipe: Recipe | None, function: Any, sets: Any, steps: Any) -> list[tuple[Any, ...]]:
    """For each (arguments, gradient): the output, the arguments' gradients, and the quantizers after the step."""

    @jax.jit
    def step(arguments: Any, sets: Any, grad: jax.Array) -> tuple[Any, ...]:
        y, backward = jax.vjp(function, arguments, sets)
        return y, *backward(grad)

    results = []
    for arguments, grad in steps:
        y, grads, after = step(jax.tree.map(frontend.put, arguments), sets, frontend.put(grad))
        sets = after if recipe and recipe.delayed() else sets
        results.append((*jax.tree.map(frontend.get, (y, grads)), sets))
    if recipe:
        frontend.expect_kernel(GROUPED_QUANTIZE, resolve(recipe).x.label)
    return results


def train_grouped(
    frontend: Adapter,
    recipe: Recipe | None,
    weight: np.ndarray,
    bias: np.ndarray,
    sizes: Sequence[int],
    batches: Sequence[Batch],
) -> list[Step]:
    """`Frontend.train` for a weight [G, N, K]. Each array of the state has a first dimension G."""

    def layer(arguments: Any, q: Any) -> jax.Array:
        x, kernel, bias = arguments
        return grouped_dense(x, kernel, jnp.array(sizes), bias=bias, quantizer_set=q)

    def state(q: Any) -> Arrays:
        members, parts = (q.x, q.kernel, q.dgrad), {"scale": "scale", "history": "amax_history"}
        delayed = parts if recipe and recipe.delayed() else {}
        return {key: np.stack([getattr(member, part) for member in members], -1) for key, part in delayed.items()}

    with frontend.training(recipe):
        steps = [((batch.x, weight.swapaxes(1, 2), bias), batch.grad) for batch in batches]
        found = _trained(frontend, recipe, layer, QuantizerFactory.create_set(n_groups=len(sizes)), steps)
    return [Step({"y": y, "dx": dx, "dw": dw.swapaxes(1, 2), "db": db}, state(q)) for y, (dx, dw, db), q in found]


def train_block(
    frontend: Adapter, recipe: Recipe | None, arrays: Arrays, grad: np.ndarray, options: Mapping[str, Any]
) -> Arrays:
    """The output and each argument's gradient, once delayed scaling has seen the data."""

    def block(arrays: Any, sets: Any) -> jax.Array:
        return moe(**arrays, quantizer_sets=sets, ep_axis=None, **options)[0]

    with frontend.training(recipe), jax.default_matmul_precision("highest"):
        sets = QuantizerFactory.create_set(2, n_groups=options["num_experts"])
        steps = [(arrays, grad)] * (3 if recipe and recipe.delayed() else 1)
        y, grads, _ = _trained(frontend, recipe, block, sets, steps)[-1]
    return {"y": y, **grads}


def replay_router(frontend: Adapter, recording: Recording) -> Arrays:
    """PyTorch's function takes the same arguments in the same order."""
    options: list[Any]
    logits, *options = (recording.arrays[a["tensor"]] if isinstance(a, dict) else a for a in recording.case["args"])

    @jax.jit
    def passes(logits: jax.Array, grad: jax.Array) -> dict[str, jax.Array]:
        probs, backward, chosen = jax.vjp(lambda z: fused_topk_with_score_function(z, *options), logits, has_aux=True)
        return {"out0": probs, "out1": chosen, "grad/arg0": backward(grad)[0]}

    return jax.tree.map(frontend.get, passes(frontend.put(logits), frontend.put(recording.arrays["grad_out0"])))


def last_tokens(frontend: Adapter, recipe: Recipe, arrays: Arrays, copies: int, options: Mapping[str, Any]) -> Arrays:
    """The block on that many copies of x, with x as the gradient too: the last copy's results, and the mean dwi."""

    @functools.partial(jax.jit, static_argnums=1)
    def passes(arrays: Any, count: int) -> dict[str, jax.Array]:
        def block(x: jax.Array, wi: jax.Array) -> jax.Array:
            sets = QuantizerFactory.create_set(2)
            return moe(**arrays | {"x": x, "wi": wi}, quantizer_sets=sets, ep_axis=None, **options)[0]

        x, last = jnp.tile(arrays["x"], (count, 1)), slice(-len(arrays["x"]), None)
        y, backward = jax.vjp(block, x, arrays["wi"])
        dx, dwi = backward(x)
        return {"y": y[last], "dx": dx[last], "dwi": dwi / count}

    with frontend.training(recipe):
        return jax.tree.map(frontend.get, passes(jax.tree.map(frontend.put, arrays), copies))
