"""A delayed-scaling state that several uses share advances once, by the largest amax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import PartitionSpec

import tek.jax as te
from tek.common.recipe import DelayedScaling
from tek.jax.flax import DenseGeneral

STATE = te.NVTE_FP8_COLLECTION_NAME
RECIPE = DelayedScaling(amax_history_len=4)
FACTORS = np.array([1, 4, 2], np.float32)
X = np.random.default_rng(0).standard_normal((8, 16), np.float32)


class Block(nn.Module):
    @nn.compact
    def __call__(self, total, factor):
        return total + DenseGeneral(16, name="dense")(X * factor), None


class Repeated(nn.Module):
    how: str = "calls"

    @nn.compact
    def __call__(self, factors):
        kind, total = nn.remat(Block) if "remat" in self.how else Block, jnp.zeros_like(X)
        if "scan" in self.how:
            scanned = nn.scan(kind, variable_broadcast=["params", STATE], split_rngs={"params": False})
            return scanned(name="block")(total, factors)[0]
        block = kind(name="block")
        for factor in factors:
            if self.how == "cond":
                total = nn.cond(factor > 0, lambda m, t, f: m(t, f)[0], lambda m, t, f: t, block, total, factor)
            else:
                total = block(total, factor)[0]
        return total


def once(variables, factor):
    return Repeated().apply(variables, factor[None])


def scanned(variables, factors):
    return jax.lax.scan(lambda total, factor: (total + once(variables, factor), None), jnp.zeros_like(X), factors)[0]


def on_shards(variables, factors):
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(scanned, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec())(variables, factors)


def calls_of(transform):
    """JAX traces the function once, and reuses that for the other calls."""

    def calls(variables, factors):
        function = transform(lambda factor: once(variables, factor))
        return sum(function(factor) for factor in factors)

    return calls


WAYS = {
    "jit": calls_of(jax.jit),
    "checkpoint": calls_of(jax.checkpoint),
    "vmap-of-nn.remat": lambda v, f: jax.vmap(Repeated("remat").apply, (None, 0))(v, f[None])[0],
    "applies": lambda variables, factors: sum(once(variables, factor) for factor in factors),
    "lax.scan": scanned,
    "lax.scan-in-jit": jax.jit(scanned),
    "lax.scan-in-shard_map": on_shards,
    "lax.map-and-a-call": lambda v, f: jax.lax.map(lambda factor: once(v, factor), f[1:]).sum(0) + once(v, f[0]),
    "fori_loop": lambda v, f: jax.lax.fori_loop(0, 3, lambda i, total: total + once(v, f[i]), jnp.zeros_like(X)),
    **{f"nn.{how}": Repeated(how).apply for how in ("scan", "remat", "scan-remat", "cond")},
}
QUICK = "applies", "jit", "lax.scan", "nn.scan"


def two_steps(model, variables, factors):
    step = jax.jit(jax.grad(lambda variables, factors: (model(variables, factors) * X).sum()))
    with te.autocast(True, RECIPE), jax.checking_leaks():
        return step(variables | {STATE: step(variables, factors)[STATE]}, factors / 2)


@pytest.fixture(scope="module")
def start():
    with te.autocast(True, RECIPE):
        variables = jax.jit(Repeated().init)(jax.random.key(0), FACTORS[:1])
    return variables, two_steps(Repeated().apply, variables, FACTORS)


@pytest.mark.parametrize("way", [way if way in QUICK else pytest.param(way, marks=pytest.mark.full) for way in WAYS])
def test_every_way_of_repeating_a_layer_gives_the_state_of_plain_calls(start, way):
    variables, expected = start
    largest = 4 * np.abs(X).max()
    np.testing.assert_array_equal(expected[STATE]["block"]["dense"]["x_amax_history"], [0, 0, largest, largest / 2])
    grads = two_steps(WAYS[way], variables, FACTORS)
    jax.tree.map(np.testing.assert_array_equal, grads[STATE], expected[STATE])
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), grads["params"], expected["params"])


def test_a_loop_of_no_iterations_leaves_a_fresh_state(start):
    grads = two_steps(scanned, start[0], FACTORS[:0])
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(grads[STATE]))


def test_a_state_that_the_model_replaces_is_the_one_used(start):
    """Its scale is so small that every code is 0."""

    def vanishing(collections):
        return jax.tree.map(lambda x: jnp.full_like(x, 2.0**-30), collections)

    class Holder(nn.Module):
        def setup(self):
            self.block = Block()

    class Replacing(nn.Module):
        @nn.compact
        def __call__(self, bound):
            mapped = nn.map_variables(nn.remat(Block), STATE, vanishing)(name="block")
            return mapped(0, 1)[0], bound(0, 1)[0]

    def outputs(variables):
        return Replacing().apply(variables, Holder().bind(variables | {STATE: vanishing(variables[STATE])}).block)

    with te.autocast(True, RECIPE):
        assert not np.any(jax.jit(outputs)(start[0]))


def test_without_jit(start):
    with te.autocast(True, RECIPE), jax.checking_leaks():
        state = jax.grad(lambda v: WAYS["applies"](v, FACTORS[:2]).sum())(start[0])[STATE]["block"]["dense"]
    np.testing.assert_array_equal(state["x_scale"], np.float32(448) / (4 * np.abs(X).max()))
