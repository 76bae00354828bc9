"""`grouped_dense`, grouped quantizers, and the hook for ragged dots."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tek.common import recipe as recipes
from tek.jax import grouped
from tek.jax.dense import grouped_dense
from tek.jax.flax import make_grouped_dense_cls
from tek.jax.quantize import QuantizerFactory, ScalingMode, TensorUsage
from tek.jax.tests import support
from tek.jax.tests.experts import ROWS, SIZES, layer, problem, quantizers
from tek.jax.tests.support import CURRENT, DELAYED, MX, RECIPES, assert_close, assert_equal, assert_same, normal, passes
from tek_kernels import host
from tek_kernels.hardware import why_no_triton

step = jax.jit(functools.partial(passes, layer))
RUNS = [slice(0, 19), slice(19, 19), slice(19, 24)]
full = functools.partial(pytest.param, marks=pytest.mark.full)


def group_by_group(recipe, x, kernel, bias, grad):
    """The results of `dense` on each group, joined."""
    q = support.quantizers(recipe) if recipe else quantizers(None)
    with jax.default_matmul_precision("highest"):
        parts = [support.step(x[run], kernel[g], bias[g], grad[run], q) for g, run in enumerate(RUNS)]
    y, dx, dkernel, dbias, state = zip(*parts, strict=True)
    y, dx = (np.pad(np.concatenate(rows), ((0, ROWS - SIZES.sum()), (0, 0))) for rows in (y, dx))
    return (
        y,
        dx,
        np.stack(dkernel),
        np.stack(dbias),
        [np.stack(leaves).squeeze() for leaves in zip(*state, strict=True)],
    )


def _mixed(role):
    answers = {"input": MX, "weight": lambda x: x.astype(jnp.bfloat16).astype(x.dtype), "grad_output": DELAYED}
    return answers[role.tensor_type]


def _rounding(role):
    return lambda x: jnp.round(x * 4) / 4 if role.tensor_type != "weight" else x


@pytest.mark.parametrize(
    "recipe",
    [
        None,
        DELAYED,
        *map(full, (CURRENT, MX, RECIPES["block"], recipes.NVFP4BlockScaling(disable_stochastic_rounding=True))),
        full(recipes.MXFP8BlockScaling(backward_override="dequantized")),
        full(recipes.Float8CurrentScaling(backward_override="high_precision")),
        full(recipes.DelayedScaling(amax_history_len=3, amax_compute_algo=lambda history: 2 * history.max())),
        full(recipes.CustomRecipe(_mixed)),
        full(recipes.CustomRecipe(_rounding)),
    ],
    ids=lambda recipe: type(recipe).__name__,
)
def test_each_group_is_a_layer_of_its_own(recipe):
    x, kernel, bias, grad = problem()
    expected = group_by_group(recipe, x, kernel, bias, grad)
    x[SIZES.sum() :] = grad[SIZES.sum() :] = np.nan  # rows of no group are never read
    assert_same(step(x, kernel, bias, grad, quantizers(recipe)), expected)


def test_other_sizes_need_no_other_program():
    (x, kernel, bias, _), function = problem(), jax.jit(layer)
    for sizes in ([0, ROWS, 0], [0, 0, 0], [20, 2**31 - 1, 5], [-4, 3, 1]):
        owner = np.searchsorted(np.cumsum(np.maximum(sizes, 0)), np.arange(ROWS), "right")
        expected = [row @ kernel[g] + bias[g] if g < 3 else 0 * bias[0] for row, g in zip(x, owner, strict=True)]
        assert_same(function(x, kernel, bias, quantizers(None), np.int32(sizes)), np.stack(expected))
    assert function._cache_size() == 1


@pytest.mark.parametrize("recipe", [None, full(MX)])
def test_a_transposed_kernel(recipe):
    (x, kernel, bias, grad), q = problem(), quantizers(recipe)

    def turned(x, kernel, bias, q):
        return layer(x, kernel.mT, bias, q, contracting_dims=((1,), (2,)))

    assert_same(jax.jit(functools.partial(passes, turned))(x, kernel, bias, grad, q), step(x, kernel, bias, grad, q))


@pytest.mark.full
def test_no_rows(recipe):
    _, kernel, bias, _ = problem()
    y, dx, dkernel, dbias, _ = step(normal(0, 40), kernel, bias, normal(0, 56), quantizers(recipe))
    assert (y.shape, dx.shape) == ((0, 56), (0, 40)) and not dkernel.any() and not dbias.any()


def test_an_offset_picks_the_groups():
    (x, kernel, bias, _), sizes = problem(), np.int32([3, 7, 9, 6])
    function = functools.partial(layer, x, kernel[:2], bias[:2], quantizers(None), sizes)
    expected = np.zeros((ROWS, 56), np.float32)
    expected[3:10], expected[10:19] = x[3:10] @ kernel[0] + bias[0], x[10:19] @ kernel[1] + bias[1]
    assert_same(jax.jit(lambda offset: function(group_offset=offset))(np.int32([1])), expected)


@pytest.mark.parametrize("recipe", [None, full(CURRENT), full(RECIPES["nvfp4"])])
def test_types(recipe):
    x, kernel, bias, grad = problem()
    wide = functools.partial(passes, functools.partial(layer, preferred_element_type=jnp.float32))
    arguments = x.astype(jnp.bfloat16), kernel, bias.astype(np.float16), grad
    found = jax.jit(wide)(*arguments, quantizers(recipe))[:4]
    assert [a.dtype.name for a in found] == ["float32", "bfloat16", "float32", "float16"]
    assert_close(found, step(*problem(), quantizers(None))[:4], support.rounding(recipe) if recipe else 0.01)


def _scanned(x, kernel, bias, q):
    stacked = jax.tree.map(lambda leaf: leaf[None], (kernel, bias, q))
    return jax.lax.scan(lambda _, own: (None, layer(x, *own)), None, stacked)[1][0]


def _mapped(x, kernel, bias, q):
    return jax.vmap(layer, (0, None, None, None))(jnp.stack([x, x]), kernel, bias, q)[0]


@pytest.mark.parametrize("function", [full(jax.checkpoint(layer)), full(_scanned), _mapped])
def test_transformations_change_nothing(function):
    arguments = *problem(), quantizers(DELAYED)
    assert_same(jax.jit(functools.partial(passes, function))(*arguments), step(*arguments))


@pytest.mark.full
def test_a_state_that_is_used_twice_advances_once():
    def twice(x, kernel, bias, q):
        return layer(x, kernel, bias, q) + layer(x / 2, kernel, bias, q)

    arguments = *problem(), quantizers(DELAYED)
    assert_equal(jax.jit(functools.partial(passes, twice))(*arguments)[-1], step(*arguments)[-1])


def test_a_frozen_kernel_keeps_no_column_copy():
    x, kernel, bias, _ = problem()
    kept = jax.eval_shape(lambda x: jax.vjp(lambda x: layer(x, kernel, bias, quantizers(CURRENT)), x)[1], x)
    assert [leaf.shape for leaf in jax.tree.leaves(kept) if leaf.dtype == jnp.uint8] == [(3, 48, 64)]


@pytest.mark.full
@pytest.mark.skipif(bool(why_no_triton()) or jax.default_backend() != "cpu", reason="needs the interpreter")
def test_the_kernels_in_the_interpreter():
    arguments = *problem(), quantizers(DELAYED)
    with host.interpreter():
        found = jax.jit(lambda *arguments: passes(layer, *arguments))(*arguments)
    assert_same(found, step(*arguments))


@pytest.mark.parametrize(
    "mode, options",
    [
        (ScalingMode.MXFP8_1D_SCALING, {}),
        full(ScalingMode.DELAYED_TENSOR_SCALING, {"scale": np.float32([7.0])}),
        full(ScalingMode.CURRENT_TENSOR_SCALING, {}),
        full(ScalingMode.FP8_BLOCK_1D_SCALING, {}),
        full(ScalingMode.NVFP4_2D_SCALING, {}),
        full(ScalingMode.NVFP4_1D_SCALING, {"use_rht": True}),
    ],
)
def test_grouped_tensors(mode, options):
    (x, kernel, *_), single = problem(), QuantizerFactory.create(scaling_mode=mode, **options)

    @jax.jit
    def values(quantizer, x, **sizes):
        tensor = quantizer.quantize(x, **sizes)
        copies = [tensor.get_tensor(usage) for usage in (TensorUsage.LHS, TensorUsage.RHS)]
        if quantizer.n_groups:
            assert tuple(copy.scale_inv.shape for copy in copies) == mode.get_grouped_scale_shape_2x(x.shape, 3)
        return [c.dequantize().T if c.data_layout == "T" and not quantizer.n_groups else c.dequantize() for c in copies]

    grouped = QuantizerFactory.create(scaling_mode=mode, n_groups=3, **options)
    ragged, stacked = values(grouped, x, group_sizes=SIZES), values(grouped, kernel)
    assert_same([copy[:19] for copy in ragged], values(single, x[:19]))
    assert_same([copy[19:24] for copy in ragged], values(single, x[19:24]))
    assert_same([copy[2] for copy in stacked], values(single, kernel[2]))
    assert not np.any([copy[24:] for copy in ragged])


def test_each_group_has_its_own_state():
    quantizer, x = quantizers(DELAYED).x, problem()[0]
    after = jax.jit(lambda q: (q.quantize(x, group_sizes=SIZES), q)[1])(quantizer)
    amaxes = np.float32([support.amax(x[:19]), 0, support.amax(x[19:24])])
    assert_equal(after.amax_history[:, -1], amaxes)
    assert_equal(after.scale, np.float32(448) / np.where(amaxes, amaxes, 448))


def test_scale_shapes():
    assert ScalingMode.CURRENT_TENSOR_SCALING.get_grouped_scale_shape_2x((256, 64), 4) == ((4,), (4,))
    assert ScalingMode.NO_SCALING.get_grouped_scale_shape((256, 64), 4, False) == (0,)
    assert ScalingMode.MXFP8_1D_SCALING.get_grouped_scale_shape_2x((256, 40), 4, False) == ((256 * 2,), (40 * 8,))
    assert ScalingMode.NVFP4_2D_SCALING.get_grouped_scale_shape((4, 32, 64), 4, True, False) == (4 * 2 * 4,)


def test_the_hook_for_ragged_dots():
    cls, (x, kernel, _, _) = make_grouped_dense_cls(DELAYED), problem()

    class Both(nn.Module):
        @nn.compact
        def __call__(self, x):
            return cls()(x, kernel, SIZES), cls(x, kernel, SIZES)

    variables = jax.jit(Both().init)(jax.random.key(0), x)
    assert [state["x_amax_history"].shape for state in variables["_overwrite_with_gradient"].values()] == [(3, 4)] * 2
    expected = jax.jit(layer)(x, kernel, None, quantizers(DELAYED))
    assert_same(jax.jit(Both().apply)(variables, x), (expected, expected))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"x": normal(2, 14, 40)}, r"x has shape \(2, 14, 40\); accepted: \[rows, features\]"),
        ({"x": np.ones((ROWS, 40), np.int32)}, "x has type int32"),
        ({"kernel": normal(3, 41, 56)}, "accepted: axes of equal sizes"),
        ({"contracting_dims": ((0,), (0,)), "x": normal(3, 40)}, r"accepted: \(\(1,\), \(1,\)\)"),
        ({"group_sizes": SIZES[:2]}, r"group_sizes has shape \(2,\); accepted: \[3\]"),
        ({"group_sizes": SIZES * 1.0}, "group_sizes has type float32"),
        ({"bias": normal(56)}, r"bias has shape \(56,\); accepted: \[3, 56\]"),
        ({"precision": "exact"}, "precision is 'exact'"),
        ({"preferred_element_type": jnp.int32}, "preferred_element_type is"),
        ({"quantizer_set": support.quantizers(DELAYED)}, "n_groups is None; accepted: 3"),
        ({"kernel_fsdp_info": ("fsdp", 1)}, "an axis of an enclosing shard_map"),
    ],
)
def test_bad_arguments(changes, message):
    x, kernel, *_ = problem()
    with pytest.raises((TypeError, ValueError), match=message):
        grouped_dense(**{"x": x, "kernel": kernel, "group_sizes": SIZES} | changes)


@pytest.mark.parametrize(
    "recipe, tf32",
    [
        (None, [True] * 3),
        (recipes.Float8CurrentScaling(backward_override="high_precision"), [False] * 2),
        (recipes.CustomRecipe(_rounding), [False] * 3),
    ],
    ids=["unquantized", "override", "custom"],
)
def test_only_an_unquantized_layer_follows_jaxs_default_to_tf32(monkeypatch, recipe, tf32):
    """A CPU has no TF32, so this reads what the GEMMs of FP32 values are asked for."""
    asked, run = {}, grouped.run

    def watched(op, options, **inputs):
        if op is grouped.GROUPED_GEMM and "a_scale" not in inputs:
            asked[options.form] = options.fast
        return run(op, options, **inputs)

    monkeypatch.setattr(grouped, "run", watched)
    jax.eval_shape(functools.partial(passes, functools.partial(layer, precision=None)), *problem(), quantizers(recipe))
    assert list(asked.values()) == tf32
