"""Operands and steps that the tests of experts share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tek.jax.dense import grouped_dense
from tek.jax.moe import moe
from tek.jax.quantize import QuantizerFactory, noop_quantizer_set
from tek.jax.tests.support import normal

#: An empty group, and rows past the last one.
SIZES, ROWS = np.int32([19, 0, 5]), 28
EXPERTS, TOPK = 8, 2


def quantizers(recipe, groups=3):
    return QuantizerFactory.create_set(fp8_recipe=recipe, n_groups=groups) if recipe else noop_quantizer_set


def problem(k=40, n=56):
    """x, the kernel, the bias and the gradient of the output."""
    return normal(ROWS, k), normal(3, k, n, seed=1), normal(3, n, seed=2), normal(ROWS, n, seed=3)


def layer(x, kernel, bias, q, sizes=SIZES, **options):
    return grouped_dense(x, kernel, sizes, bias=bias, quantizer_set=q, **{"precision": "highest"} | options)


def weights(tokens=(2, 12), hidden=32, width=16, experts=EXPERTS, bias=False):
    """The arguments of `moe`, by name."""
    shapes = {"gate_kernel": (hidden, experts), "wi": (experts, hidden, 2 * width), "wo": (experts, width, hidden)}
    if bias:
        shapes |= {"wi_0_bias": (experts, width), "wi_1_bias": (experts, width), "wo_bias": (experts, hidden)}
    found = {name: normal(*shape, seed=seed) / 4 for seed, (name, shape) in enumerate(shapes.items())}
    return found | {"x": normal(*tokens, hidden, seed=9)}


def sets(recipe, experts=EXPERTS):
    return quantizers(recipe, experts), quantizers(recipe, experts)


def block(weights, sets, ep_axis=None, **options):
    options = {"num_experts": weights["gate_kernel"].shape[1], "num_experts_per_tok": TOPK} | options
    return moe(**weights, quantizer_sets=sets, ep_axis=ep_axis, **options)


def passes(function, weights, sets):
    """The output and the loss; every gradient; the next scaling state; and the rows that each rank was sent."""

    def objective(weights, sets):
        y, loss, received = function(weights, sets)
        grad = normal(*y.shape, seed=7)
        return (y.astype(jnp.float32) * grad).sum() + (0 if loss is None else 50 * loss), ((y, loss), received)

    with jax.default_matmul_precision("highest"):
        (grads, after), (outputs, received) = jax.grad(objective, (0, 1), has_aux=True, allow_int=True)(weights, sets)
    return outputs, grads, [leaf for leaf in jax.tree.leaves(after) if leaf.dtype == jnp.float32], received


def step(weights, sets, **options):
    return jax.jit(functools.partial(passes, functools.partial(block, **options)))(weights, sets)
