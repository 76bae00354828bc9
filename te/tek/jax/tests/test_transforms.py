"""A quantized layer under JAX's transformations gives what it gives under plain `jit`."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tek.jax.quantize import QuantizerFactory
from tek.jax.tests.support import (
    CURRENT,
    DELAYED,
    NVFP4,
    assert_equal,
    assert_same,
    count_calls,
    layer,
    passes,
    problem,
    quantizers,
    step,
)

# One recipe with state, and one with block scales, a pass for the amax and random bits.
two_recipes = pytest.mark.parametrize("recipe", [DELAYED, NVFP4], ids=["delayed", "nvfp4"])


def jitted(function):
    return jax.jit(functools.partial(passes, function))


def test_without_jit():
    found, expected = passes(layer, *problem(), quantizers(DELAYED)), step(*problem(), quantizers(DELAYED))
    assert_same(found, expected)
    with jax.disable_jit():
        assert_same(layer(*problem()[:3], quantizers(DELAYED)), expected[0])


@two_recipes
def test_remat_in_a_scan_over_layers(recipe):
    def scanned(x, kernel, bias, q):
        stacked = jax.tree.map(lambda a: a[None], (kernel, bias, q))
        return jax.lax.scan(jax.checkpoint(lambda x, one: (x, layer(x, *one))), x, stacked)[1][0]

    assert_same(jitted(scanned)(*problem(), quantizers(recipe)), step(*problem(), quantizers(recipe)))


def test_an_iteration_of_a_loop_sees_no_amax_of_the_last(recipe):
    x, kernel, bias, grad = problem()
    gains, q = np.float32([7, 1, 0.3]), quantizers(recipe)
    xs, grads = (gains[:, None, None] * array for array in (x, grad))
    looped = jax.jit(lambda *arrays: jax.lax.map(lambda one: step(one[0], kernel, bias, one[1], q), arrays))(xs, grads)
    for index in range(len(gains)):
        assert_same(jax.tree.map(operator.itemgetter(index), looped), step(xs[index], kernel, bias, grads[index], q))


@two_recipes
def test_vmap_scales_each_element_by_itself(recipe):
    """A state that the batch shares advances once, by the largest amax."""
    x, kernel, bias, grad = problem()
    batched = jitted(jax.vmap(layer, (1, None, None, None)))
    found = batched(np.stack([x, 3 * x], 1), kernel, bias, np.stack([grad, 5 * grad]), quantizers(recipe))
    small, large = (step(a * x, kernel, bias, b * grad, quantizers(recipe)) for a, b in ((1, 1), (3, 5)))
    stacks = np.stack([small[0], large[0]]), np.stack([small[1], large[1]], 1)
    assert_same(found[:4], (*stacks, small[2] + large[2], small[3] + large[3]))
    assert_equal(found[4], large[4])


def test_vmap_over_models_keeps_their_states_apart():
    first = *problem(), quantizers(DELAYED)
    second = jax.tree.map(lambda a: 2 * a, first)

    def stack(*trees):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

    assert_same(jitted(jax.vmap(layer))(*stack(first, second)), stack(step(*first), step(*second)))


@pytest.mark.parametrize(("saved", "casts"), [("quantized", 3), ("other", 5)])
def test_a_checkpoint_name_saves_the_casts_from_being_recomputed(saved, casts):
    q = QuantizerFactory.create_set(fp8_recipe=CURRENT, checkpoint_name="quantized")
    recomputed = jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names(saved))
    program = jax.make_jaxpr(functools.partial(passes, recomputed))(*problem(), q)
    assert count_calls(program, "quantize") == casts
