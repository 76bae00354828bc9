"""Data, recipes and comparisons that the tests share."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import subjaxprs

from tek.common import recipe as recipes
from tek.jax.dense import dense
from tek.jax.quantize import QuantizerFactory

RECIPES = {
    "delayed": recipes.DelayedScaling(amax_history_len=4),
    "current": recipes.Float8CurrentScaling(),
    "block": recipes.Float8BlockScaling(),
    "mx": recipes.MXFP8BlockScaling(),
    "nvfp4": recipes.NVFP4BlockScaling(),
}
DELAYED, CURRENT, MX, NVFP4 = (RECIPES[name] for name in ("delayed", "current", "mx", "nvfp4"))
#: M, K and N of most tests, so that they share compiled programs.
SIZES = 24, 40, 56


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def problem(m=SIZES[0], k=SIZES[1], n=SIZES[2]):
    """x, the kernel, the bias and the gradient of the output."""
    return normal(m, k), normal(k, n, seed=1), normal(n, seed=2), normal(m, n, seed=3)


def quantizers(recipe):
    return QuantizerFactory.create_set(fp8_recipe=recipe)


def layer(x, kernel, bias, q):
    return dense(x, kernel, bias, quantizer_set=q)


def passes(function, x, kernel, bias, grad, q):
    """The output, the three gradients, and the next state (which is empty unless scaling is delayed)."""
    y, backward = jax.vjp(function, x, kernel, bias, q)
    *gradients, after = backward(grad)
    return y, *gradients, [leaf for leaf in jax.tree.leaves(after) if leaf.dtype == jnp.float32]


step = jax.jit(functools.partial(passes, layer))


def exact(x, kernel, bias, grad):
    x, kernel, bias, grad = (np.asarray(a, np.float64) for a in (x, kernel, bias, grad))
    return x @ kernel + bias, grad @ kernel.T, x.T @ grad, grad.sum(0)


def rounding(recipe):
    """The relative error that a recipe's formats may give a product: see "Rung 3" in docs/parity.md."""
    return 0.29 if recipe.nvfp4() else 0.081


def error(found, expected):
    found, expected = (np.asarray(a, np.float64) for a in (found, expected))
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1)


def assert_close(found, expected, budget):
    errors = [error(a, b) for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)]
    assert errors and all(e <= budget for e in errors), errors


def assert_same(found, expected):
    """Equal but for the order of sums, which the GPU's FP8 tensor cores keep in 14 bits."""
    assert_close(found, expected, 1e-5 if jax.default_backend() == "cpu" else 2e-3)


def assert_equal(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(a, np.float64), np.asarray(b, np.float64), strict=True)


def amax(*arrays):
    return max(np.abs(np.asarray(a)).max() for a in arrays)


def equations(jaxpr):
    """At any depth. A jaxpr's text will not do: it prints a repeated part only once."""
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def count_calls(jaxpr, *names):
    """tek's calls whose names start so."""
    return sum(str(eqn.params.get("call")).startswith(names) for eqn in equations(jaxpr))


def python_on_cpus(*arguments, devices=1):
    """What a new Python process prints. A process chooses its devices once, and this one may have done so."""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # nearly all of its time goes to compiling
    child = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, f"exit status {child.returncode}\n{child.stderr}"
    return child.stdout
