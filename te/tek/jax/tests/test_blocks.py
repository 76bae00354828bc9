"""Norms, activations and the fused blocks, against jax.numpy and against their own parts."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tek.jax as te
from tek.common import recipe as recipes
from tek.common.roles import DelayedScalingRequest
from tek.jax import chain, fused
from tek.jax.activation import activation
from tek.jax.dense import dense
from tek.jax.layernorm import canonicalize_norm_type, layernorm
from tek.jax.layernorm_dense import layernorm_dense
from tek.jax.quantize import QuantizerFactory, ScalingMode
from tek.jax.tests import blocks, support
from tek.jax.tests.blocks import sets, step
from tek.jax.tests.support import CURRENT, DELAYED, MX, amax, assert_close, assert_equal, assert_same, normal, rounding
from tek_kernels import host
from tek_kernels.hardware import why_no_triton

#: XLA's own FP32 products on a GPU are TF32.
EXACT = 1e-5 if jax.default_backend() == "cpu" else 2e-3


def gradients(function, *arguments):
    def run(*arguments):
        y, backward = jax.vjp(function, *arguments)
        return y, backward(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    return jax.jit(run)(*arguments)


@pytest.mark.parametrize(
    ("kind", "centered", "tokens"), [("LayerNorm", False, (2, 5)), ("rms_norm", True, (3,)), ("layer-norm", True, ())]
)
def test_a_norm_and_its_gradients(kind, centered, tokens):
    arrays = 3 + normal(*tokens, 37), normal(37, seed=1), None if "rms" in kind else normal(37, seed=2)
    found = gradients(lambda *a: layernorm(*a, kind, centered, 1e-3), *arrays)
    assert_close(found, gradients(lambda x, g, b: blocks.norm_model(x, g + centered, b, 1e-3), *arrays), 1e-5)


def _clamped(a, b):
    a = jnp.minimum(a, 0.5)
    return a * jax.nn.sigmoid(2 * a) * (jnp.clip(b, -0.5, 0.5) + 1)


ACTIVATIONS = {
    ("gelu",): jax.nn.gelu,
    ("SiLU", "linear"): lambda a, b: jax.nn.silu(a) * b,
    ("sigmoid", "linear"): lambda a, b: jax.nn.sigmoid(a) * b,
    ("quick_gelu", "linear"): lambda a, b: a * jax.nn.sigmoid(1.702 * a) * b,
    ("squared_relu",): lambda a: jax.nn.relu(a) ** 2,
    ("clamped_silu", "clamped_linear"): _clamped,
    ("linear", "relu", "tanh", jnp.sin): lambda a, b, c, d: a * jax.nn.relu(b) * jnp.tanh(c) * jnp.sin(d),
}


@pytest.mark.parametrize("parts", ACTIVATIONS, ids=lambda parts: parts[0])
def test_an_activation_and_its_gradient(parts):
    x = normal(2, 3, len(parts), 21)
    found = gradients(lambda x: activation(x, parts, act_params={"limit": 0.5, "alpha": 2}), x)
    assert_close(found, gradients(lambda x: ACTIVATIONS[parts](*jnp.unstack(x, axis=-2)), x), 1e-5)


def test_no_tokens_give_no_values_and_zero_gradients():
    y, found, _ = step(blocks.mlp, blocks.mlp_weights() | {"x": normal(2, 0, 40)}, sets(CURRENT))
    assert y.shape == (2, 0, 40) and not any(np.any(gradient) for gradient in found.values())
    assert activation(layernorm(normal(0, 3, 8), normal(8), None, "rmsnorm"), ("gelu",)).shape == (0, 3, 8)


def test_a_quantizer_rounds_the_result_and_its_gradient_is_its_next_state():
    x, gamma, quantizer = normal(3, 5, 32), normal(32), sets(DELAYED, 1).x
    function = functools.partial(layernorm, beta=None, norm_type="rmsnorm")
    y, (dx, after) = gradients(lambda x, q: function(x, gamma, quantizer=q), x, quantizer)
    plain, (plain_dx,) = gradients(lambda x: function(x, gamma), x)
    assert_equal((y, dx), (quantizer.quantize(plain).dequantize(), plain_dx))
    assert_equal(after, quantizer)  # `quantize` has advanced it in place


@pytest.mark.parametrize("block", ["mlp", "attention"])
def test_an_unquantized_block_is_the_model(block):
    arguments = getattr(blocks, f"{block}_weights")(), sets(None)
    assert_close(step(getattr(blocks, block), *arguments), step(getattr(blocks, f"{block}_model"), *arguments), EXACT)


def _in_parts(block, weights, q, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fused, "_fusible", lambda *_: False)
        return step(block, weights, q)


@pytest.mark.parametrize(("block", "tokens"), [("mlp", (2, 12)), ("attention", (4, 32))])
def test_a_fused_block_is_its_parts_and_near_the_model(recipe, block, tokens, monkeypatch):
    """Four GEMMs lie between the input and a gradient. Delayed scaling casts unrounded values, which FP32 ones are."""
    arguments = getattr(blocks, f"{block}_weights")(tokens), sets(recipe)
    found = step(getattr(blocks, block), *arguments)
    assert_close(found, _in_parts(getattr(blocks, block), *arguments, monkeypatch), max(EXACT, 3e-3))
    assert_close(found[:2], step(getattr(blocks, f"{block}_model"), *arguments)[:2], 2 * rounding(recipe))


def test_a_norm_and_dense_with_several_features():
    w, q = blocks.mlp_weights(), sets(MX, 1)
    arrays = w["x"], w["w1"], w["gamma"], w["beta"], w["b1"]

    def parts(x, kernel, gamma, beta, bias):
        return dense(layernorm(x, gamma, beta, "layernorm"), kernel, bias, ((2,), (0,)), quantizer_set=q)

    assert_same(gradients(functools.partial(layernorm_dense, quantizer_set=q), *arrays), gradients(parts, *arrays))


@pytest.mark.parametrize("recipe", [DELAYED, CURRENT], ids=["delayed", "current"])
def test_the_gated_gemm_gives_what_the_library_and_the_activation_give(recipe, monkeypatch):
    weights = jax.tree.map(lambda a: a.astype(jnp.bfloat16), blocks.mlp_weights((2, 128), 128, 256, bias=False))
    expected = step(blocks.mlp, weights, sets(recipe))
    monkeypatch.setattr(chain, "is_faster", lambda *_, **__: True)
    program = jax.make_jaxpr(functools.partial(blocks.passes, blocks.mlp))(weights, sets(recipe))
    assert support.count_calls(program, "gated gemm") == 2
    assert_close(step(blocks.mlp, weights, sets(recipe)), expected, 1e-2)  # two roundings to BF16, and their recasts


@pytest.mark.skipif(bool(why_no_triton()), reason=why_no_triton())
@pytest.mark.parametrize("block", ["mlp", "attention"])
def test_the_kernels_give_what_the_references_give(block):
    arguments = getattr(blocks, block), getattr(blocks, f"{block}_weights")(), sets(CURRENT)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = step(*arguments)
        with host.interpreter():
            assert_close(step(*arguments), expected, 3e-3)


POLICIES = jax.checkpoint_policies
OFFLOAD = POLICIES.save_and_offload_only_these_names(
    names_which_can_be_saved=[], names_which_can_be_offloaded=["ffn1"], offload_src="device", offload_dst="pinned_host"
)


@pytest.mark.parametrize("gated", [False, True])
def test_a_policy_that_keeps_the_first_product_spares_its_gemm(gated, monkeypatch):
    monkeypatch.setattr(chain, "is_faster", lambda *_, **__: gated)
    weights = jax.tree.map(lambda a: a.astype(jnp.bfloat16), blocks.mlp_weights((2, 64), 32, 128, bias=False))

    def gemms(policy):
        block = jax.checkpoint(blocks.mlp, policy=policy) if policy else blocks.mlp
        program = jax.make_jaxpr(functools.partial(blocks.passes, block))(weights, sets(DELAYED))
        return support.count_calls(program, "gated gemm", "_Product")

    assert gemms(POLICIES.nothing_saveable) > gemms(None)
    assert gemms(POLICIES.save_only_these_names("ffn1")) == gemms(OFFLOAD) == gemms(None)


def test_scan_remat_offload_and_vmap_change_no_number():
    def scanned(w, q):
        one = jax.checkpoint(lambda _, layer: (None, blocks.mlp(*layer)), policy=OFFLOAD)
        return jax.lax.scan(one, None, jax.tree.map(lambda a: a[None], (w, q)))[1][0]

    def mapped(w, q):
        return jax.vmap(lambda x: blocks.mlp(w | {"x": x}, q))(w["x"][None])[0]

    arguments = blocks.mlp_weights(), sets(DELAYED)
    expected = step(blocks.mlp, *arguments)
    assert_same(step(scanned, *arguments), expected)
    assert_same(step(mapped, *arguments), expected)


def test_frozen_weights_get_no_column_copy_and_no_product():
    w, q = blocks.mlp_weights(), sets(CURRENT)
    program = jax.make_jaxpr(jax.grad(lambda x: blocks.mlp(w | {"x": x}, q).sum()))(w["x"])
    everything = jax.make_jaxpr(functools.partial(blocks.passes, blocks.mlp))(w, q)
    assert 6 * support.count_calls(program, "_Product") == 4 * support.count_calls(everything, "_Product") > 0


@pytest.mark.parametrize("function", [lambda x: layernorm(x, x[0], None, "rmsnorm"), lambda x: activation(x, ["gelu"])])
def test_a_second_derivative_is_refused(function):
    with pytest.raises(NotImplementedError, match="differentiated twice"):
        jax.grad(lambda x: jax.grad(lambda x: function(x).sum())(x).sum())(normal(2, 8))


W = blocks.mlp_weights()
BAD = {
    "norm_type is 'batchnorm'": lambda: canonicalize_norm_type("batchnorm"),
    "beta is an array": lambda: layernorm(W["x"], W["gamma"], W["beta"], "rmsnorm"),
    "beta is None": lambda: layernorm(W["x"], W["gamma"], None, "layernorm"),
    r"x has shape \(2, 12, 39\)": lambda: layernorm(W["x"][..., 1:], W["gamma"], None, "rmsnorm"),
    "x has type int32": lambda: activation(jnp.ones((2, 8), "int32"), ("gelu",)),
    "accepted for 2 functions": lambda: activation(W["x"], blocks.SWIGLU),
    "activation_type has 'gleu'": lambda: activation(W["x"], ("gleu",)),
    "parameters are {'beta': 1}": lambda: activation(W["x"], ("gelu",), act_params={"beta": 1}),
    r"first kernel has shape \(40, 2, 24\)": lambda: blocks.mlp(W, sets(None), ("gelu",)),
    r"second kernel has shape \(23, 40\)": lambda: blocks.mlp(W | {"w2": W["w2"][1:]}, sets(MX)),
    "bias of the first kernel": lambda: blocks.mlp(W | {"b1": W["b2"]}, sets(None)),
    "quantizer_sets is a QuantizerSet": lambda: blocks.mlp(W, sets(MX, 1)),
    "tensor_parallel_size is 3": lambda: te.cpp_extensions.gemm.collective_gemm_bootstrap(8, 1, 0, 3),
    "qfactory gave 8": lambda: sets(recipes.CustomRecipe(lambda role: 8)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message]()


def custom(factory, **options):
    return support.step(*support.problem(), sets(recipes.CustomRecipe(factory, **options), 1))


@pytest.mark.parametrize(("answer", "recipe"), [(DelayedScalingRequest(amax_history_len=4), DELAYED), (MX, MX)])
def test_a_custom_recipe_can_equal_a_built_in_one(answer, recipe):
    assert_equal(custom(lambda role: answer), support.step(*support.problem(), sets(recipe, 1)))


def test_a_custom_recipe_mixes_formats_functions_and_high_precision():
    def coarse(matrix):
        step = jnp.abs(matrix).max(1, keepdims=True) / 4
        return jnp.round(matrix / step) * step

    mx = QuantizerFactory.create(scaling_mode=ScalingMode.MXFP8_1D_SCALING)
    found = custom(lambda role: {"input": mx, "weight": coarse}.get(role.tensor_type))
    x, kernel, bias, grad = support.problem()
    rows, cols = (np.asarray(mx.quantize(a).dequantize()) for a in (x, x.T))
    expected = rows @ np.asarray(coarse(kernel.T)).T + bias, grad @ np.asarray(coarse(kernel)).T, cols @ grad
    assert_close(found[:4], (*expected, grad.sum(0)), 1e-5)


def test_a_mixture_keeps_delayed_state_and_undoes_the_hadamard_transform():
    answers = {"input": recipes.NVFP4BlockScaling(), "grad_output": DelayedScalingRequest(amax_history_len=2)}
    *found, (scale, history) = custom(lambda role: answers.get(role.tensor_type))
    assert_close(found, support.exact(*support.problem()), rounding(support.NVFP4))
    assert history[-1] == amax(support.problem()[3]) and scale == np.float32(57344) / history[-1]


def test_a_custom_recipe_knows_the_layers_of_a_flax_model_by_name():
    asked, model = set(), te.flax.LayerNormMLP(24, name="mlp")

    def factory(role):
        asked.add((role.module_type, role.tensor_type, role.name))
        return DelayedScalingRequest() if role.tensor_type == "weight" else None

    with te.autocast(True, recipes.CustomRecipe(factory)):
        variables = jax.eval_shape(model.init, jax.random.key(0), W["x"])
    assert len(asked) == 6 and {kind for kind, *_ in asked} == {"linear"}
    assert len(variables["fp8_metas"]) == 4 and all(name.startswith("kernel") for name in variables["fp8_metas"])


def test_backward_override_reaches_a_whole_mlp():
    weights = blocks.mlp_weights()
    overridden = tuple(replace(q, backward_override="high_precision") for q in sets(CURRENT))
    found, quantized = step(blocks.mlp, weights, overridden), step(blocks.mlp, weights, sets(CURRENT))
    exact = step(blocks.mlp_model, weights, ())
    assert_same(found[0], quantized[0])
    assert support.error(found[1]["x"], exact[1]["x"]) < support.error(quantized[1]["x"], exact[1]["x"]) / 2
