"""A whole quantized layer under JAX's transformations, in a checkpoint, in NNX, and without torch."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import print_saved_residuals

import tek.jax as te
from tek.common.recipe import CustomRecipe, Float8CurrentScaling
from tek.common.roles import DelayedScalingRequest
from tek.jax.tests import layers
from tek.jax.tests.layers import GRAD, LLAMA, STATE, X, flat, layer_of, passes, variables_of
from tek.jax.tests.support import DELAYED, RECIPES, amax, assert_close, assert_equal, error, python_on_cpus

LAYER = layer_of(**LLAMA)
NAMES = "context", "query_proj", "key_proj", "value_proj", "out_proj", "ffn1"
POLICIES = jax.checkpoint_policies
OFFLOAD = POLICIES.save_and_offload_only_these_names(
    names_which_can_be_saved=NAMES[:1],
    names_which_can_be_offloaded=NAMES[1:],
    offload_src="device",
    offload_dst="pinned_host",
)
step = jax.jit(functools.partial(passes, LAYER.apply))


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.full] * (name != "delayed")) for name in RECIPES])
def variables(request):
    """Under each recipe, which stays active. Delayed scaling has taken a step."""
    recipe = RECIPES[request.param]
    with te.autocast(True, type(recipe)(disable_stochastic_rounding=True) if recipe.nvfp4() else recipe):
        fresh = variables_of(LAYER, X)
        yield fresh | {STATE: step(fresh)[1][STATE]} if recipe.delayed() else fresh


def assert_alike(found, expected):
    """Two programs may differ in a last bit, and so in an FP8 code or a few: under a tenth of the recipe's error."""
    assert_close(found, expected, 1e-5 if jax.default_backend() == "cpu" else 8e-3)


def test_the_layer_is_near_its_model_and_the_children_of_one_gemm_share_their_state(variables):
    y, grads, _ = step(variables)
    assert 1e-3 < error(y, layers.model(LAYER, variables["params"], X)) < 0.3
    if STATE in variables:
        state = grads[STATE]["attention"]
        assert_equal(state["kv"], state["query"])
        kernels = (variables["params"]["attention"][name]["kernel"] for name in ("query", "kv"))
        assert state["kv"]["kernel_amax_history"][-1] == amax(*kernels)
        assert all(np.count_nonzero(x) == 2 for name, x in flat(grads[STATE]).items() if "history" in name)


@pytest.mark.parametrize(
    "policy",
    [
        pytest.param(None, id="everything", marks=pytest.mark.full),
        pytest.param(POLICIES.save_only_these_names(*NAMES), id="names", marks=pytest.mark.full),
        pytest.param(OFFLOAD, id="offload"),
    ],
)
def test_recomputing_changes_neither_gradients_nor_state(variables, policy):
    again = jax.jit(functools.partial(passes, jax.checkpoint(LAYER.apply, policy=policy)))
    assert_alike(again(variables), step(variables))
    if policy is OFFLOAD:
        assert "<host>" in str(again.trace(variables).jaxpr)


def test_checkpoint_names_choose_what_is_saved(capsys):
    variables = variables_of(LAYER, X)
    policy = POLICIES.save_only_these_names("query_proj", "ffn1")
    print_saved_residuals(jax.checkpoint(LAYER.apply, policy=policy), variables, X)
    made = [line for line in capsys.readouterr().out.splitlines() if not re.search("the argument|a constant", line)]
    sizes = [np.prod(list(map(int, re.match(r"f32\[([\d,]+)\]", line)[1].split(",")))) for line in made]
    assert sorted(sizes) == [X.size, 2 * layers.FFN * layers.BATCH * layers.TOKENS], made


def test_scanned_layers_equal_layers_in_turn(variables):
    class Body(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return LAYER.copy(name="layer")(x), None

    stack = nn.scan(Body, variable_axes={"params": 0, STATE: 0}, split_rngs={"params": True}, length=2)()
    both = {name: {"layer": jax.tree.map(lambda a: np.stack([a, a]), tree)} for name, tree in variables.items()}
    y, grads, dx = jax.jit(functools.partial(passes, lambda v, x: stack.apply(v, x, None)[0]))(both)
    second = step(variables, step(variables, X, GRAD)[0], GRAD)
    first = step(variables, X, second[2])
    expected = jax.tree.map(lambda *pair: np.stack(pair), first[1], second[1])
    assert_alike((y, {name: tree["layer"] for name, tree in grads.items()}, dx), (second[0], expected, first[2]))


@pytest.mark.full
def test_vmap_equals_a_loop(variables):
    batch = np.stack([X, 2 * X[::-1]])
    found = jax.jit(jax.vmap(lambda x: passes(LAYER.apply, variables, x)))(batch)
    expected = jax.tree.map(lambda *each: np.stack(each), *(step(variables, x, GRAD) for x in batch))

    def shared(path, x):
        """A state that the batch shares sees its largest amax."""
        return np.broadcast_to(x.max(0) if "history" in path[-1].key else x.min(0), x.shape)

    if STATE in variables:
        expected[1][STATE] = jax.tree.map_with_path(shared, expected[1][STATE])
    assert_alike(found, expected)


def test_vmap_of_an_unquantized_layer_equals_a_larger_batch():
    variables = variables_of(LAYER, X)
    with jax.default_matmul_precision("highest"):
        found = jax.jit(jax.vmap(lambda x: LAYER.apply(variables, x[None])[0]))(X)
    assert error(found, layers.model(LAYER, variables["params"], X)) < 1e-5


def test_a_custom_recipe_is_asked_by_path_and_keeps_state_only_where_it_requests_some():
    asked = set()

    def factory(role):
        asked.add(role.name)
        if role.name == "mlp_1" and role.tensor_type == "weight":
            return DelayedScalingRequest(amax_history_len=2)
        return None if role.name == "attention/out" else Float8CurrentScaling()

    with te.autocast(True, CustomRecipe(qfactory=factory)):
        variables = variables_of(LAYER, X)
    assert asked == {"attention/query", "attention/kv", "attention/out", "mlp_0", "mlp_1"}
    assert set(flat(variables[STATE])) == {"mlp/kernel_1_scale", "mlp/kernel_1_amax_history"}


@pytest.mark.full
def test_a_layer_called_twice_advances_once():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = LAYER.copy(name="layer")
            return layer(x) + layer(x)

    with te.autocast(True, DELAYED):
        variables = variables_of(LAYER, X)
        nested = {name: {"layer": tree} for name, tree in variables.items()}
        found = jax.jit(functools.partial(passes, Twice().apply))(nested)[1]
        assert_alike(found[STATE]["layer"], step(variables)[1][STATE])


@pytest.mark.full
@pytest.mark.parametrize("x", [X[:0], X[:, :0]], ids=["no_sequences", "no_tokens"])
def test_an_empty_input_gives_zero_gradients(x):
    with te.autocast(True, Float8CurrentScaling()):
        y, grads, _ = step(variables_of(LAYER, X), x, x)
    assert y.shape == x.shape and not any(np.any(leaf) for leaf in jax.tree.leaves(grads))


def test_a_run_resumed_from_an_orbax_checkpoint_equals_one_that_never_stopped(tmp_path):
    checkpoint = pytest.importorskip("orbax.checkpoint")

    def train(variables, gains):
        for gain in gains:
            grads = step(variables, gain * X, GRAD)[1]
            params = jax.tree.map(lambda p, g: p - 0.01 * np.asarray(g), variables["params"], grads["params"])
            variables = te.update_collections({"params": params}, grads)
        return variables

    with te.autocast(True, DELAYED), checkpoint.StandardCheckpointer() as checkpointer:
        fresh = variables_of(LAYER, X)
        checkpointer.save(tmp_path / "step", halfway := train(fresh, (1, 8)))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", fresh)
        uninterrupted = train(halfway, (2, 1))
        assert_equal(train(restored, (2, 1)), uninterrupted)
        forgetful = train(restored | {STATE: fresh[STATE]}, (2, 1))
    assert error(forgetful["params"]["mlp"]["wo_kernel"], uninterrupted["params"]["mlp"]["wo_kernel"]) > 1e-4


def test_the_nnx_example_learns_and_advances_its_state_with_torch_not_installed():
    script = """
import sys
sys.modules["torch"] = None  # as if it were not installed
import jax, numpy
from flax import nnx
from tek.jax.examples import nnx_training as example
model, losses = example.main(12)
state = jax.tree.leaves(nnx.state(model, example.ScalingState))
print(losses[-1] < losses[0] / 2, *sorted({numpy.count_nonzero(x) for x in state}), len(state))
"""
    assert python_on_cpus("-c", script).splitlines()[-1].split() == ["True", "1", "12", "24"]


@pytest.mark.full
def test_a_nan_reaches_the_output_and_the_next_step_recovers(variables):
    spoiled = X.copy()
    spoiled[0, 0, 0] = np.nan
    y, grads, _ = step(variables, spoiled, GRAD)
    assert np.isnan(y[0, 0]).all() and np.isnan(grads["params"]["mlp"]["wo_kernel"]).any()
    after = step(grads | {"params": variables["params"]}, X, GRAD)
    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves((after[0], after[1]["params"], after[2])))
