"""Quantizers, their factory, and the tensors that they make."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tek.jax.quantize import (
    NoScaleTensor,
    QuantizeLayout,
    Quantizer,
    QuantizerFactory,
    ScaledTensor1x,
    ScaledTensor2x,
    ScalingMode,
    TensorUsage,
)
from tek.jax.tests.support import DELAYED, MX, NVFP4, amax, assert_equal, error, normal, quantizers

MODES = [mode for mode in ScalingMode if mode is not ScalingMode.NO_SCALING]
create = QuantizerFactory.create


@jax.jit
def there_and_back(quantizer, x):
    tensor = quantizer.quantize(x)
    return tensor, tensor.rowwise_tensor.dequantize(), tensor.colwise_tensor.dequantize()


def budget(mode):
    """One operand's relative error: see "Rung 3" in docs/parity.md."""
    return 0.171 if mode.is_nvfp4_scaling else 0.036


@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.name)
def test_both_copies_come_back_in_their_own_orientation(mode):
    x, quantizer = normal(3, 11, 150), create(scaling_mode=mode)
    tensor, by_rows, by_cols = there_and_back(quantizer, x)
    row, col = tensor.rowwise_tensor, tensor.colwise_tensor
    turned = np.moveaxis(x, -1, 0) if mode.is_colwise_transposed else x
    assert (row.data.shape, col.data.shape, tensor.ndim) == (x.shape, turned.shape, 3)
    assert row.data_layout + col.data_layout == quantizer.get_data_layout()
    assert row.data.dtype == col.data.dtype == quantizer.q_dtype
    assert row.scale_inv.dtype == quantizer.get_scale_dtype()
    shapes = quantizer.get_scale_shapes(x.shape, False, broadcast_2d_scale_shape_to_1d=mode.is_nvfp4_scaling)
    assert (row.scale_inv.shape, col.scale_inv.shape) == shapes
    assert 0.01 < error(by_rows, x) < budget(mode) and 0.01 < error(by_cols, turned) < budget(mode)
    assert tensor.get_tensor(TensorUsage.LHS) is tensor.get_tensor(TensorUsage.RHS_TRANS) is row
    assert tensor.get_tensor(TensorUsage.RHS) is tensor.get_tensor(TensorUsage.LHS_TRANS) is col


def test_data_times_scale_is_the_value():
    x = normal(2, 32, 64) * np.exp2(np.arange(64, dtype=np.float32) // 8)
    tensor, by_rows, by_cols = there_and_back(quantizers(MX).x, x)
    for one, values, axis in ((tensor.rowwise_tensor, by_rows, 2), (tensor.colwise_tensor, by_cols, 1)):
        assert_equal(np.asarray(one.data, np.float32) * np.asarray(one.scale_inv, np.float32).repeat(32, axis), values)


@pytest.mark.parametrize(
    ("mode", "padded", "unpadded"),
    [
        (ScalingMode.CURRENT_TENSOR_SCALING, ((1,), (1,)), ((1,), (1,))),
        (ScalingMode.MXFP8_1D_SCALING, ((256, 4), (8, 128)), ((160, 3), (5, 96))),
        (ScalingMode.NVFP4_1D_SCALING, ((256, 8), (128, 12)), ((160, 6), (96, 10))),
        (ScalingMode.FP8_BLOCK_2D_SCALING, ((2, 1), (1, 2)), ((2, 1), (1, 2))),
    ],
)
def test_scale_shapes(mode, padded, unpadded):
    assert mode.get_scale_shape_2x((160, 96)) == padded
    assert mode.get_scale_shape_2x((160, 96), is_padded=False) == unpadded


@pytest.mark.parametrize("shape", [(64,), (32, 2, 64)])
@pytest.mark.parametrize("layout", ["NN", "NT"])
def test_scale_shapes_follow_the_data_layout(layout, shape):
    quantizer = create(scaling_mode=ScalingMode.MXFP8_1D_SCALING, data_layout=layout)
    tensor = jax.eval_shape(quantizer.quantize, normal(*shape))
    found = tensor.rowwise_tensor.scale_inv.shape, tensor.colwise_tensor.scale_inv.shape
    assert found == quantizer.get_scale_shapes(shape, is_padded=False)
    assert tensor.colwise_tensor.data_layout == layout[1]


def test_one_copy_with_another_flatten_axis_and_type():
    x = normal(5, 4, 8)
    quantizer = create(1, ScalingMode.CURRENT_TENSOR_SCALING, jnp.float8_e5m2, QuantizeLayout.COLWISE)
    tensor = quantizer.quantize(NoScaleTensor(x, None), dq_dtype=jnp.bfloat16, flatten_axis=1)
    assert isinstance(tensor, ScaledTensor1x) and tensor.is_colwise and tensor.data.dtype == jnp.float8_e5m2
    assert tensor.dequantize().dtype == jnp.bfloat16 and error(tensor.dequantize(), x.transpose(1, 2, 0)) < 0.072
    assert isinstance(jax.eval_shape(lambda: quantizer.quantize(x, is_rowwise=True)), ScaledTensor2x)
    with pytest.raises(ValueError, match="usage is TensorUsage.LHS; accepted: a usage of the column copy"):
        tensor.get_tensor(TensorUsage.LHS)


def test_the_hadamard_transform_is_undone_on_a_ragged_column_copy():
    x, quantizer = normal(40, 48), create(scaling_mode=ScalingMode.NVFP4_1D_SCALING, use_rht=True)
    tensor, _, by_cols = there_and_back(quantizer, x)
    assert tensor.colwise_tensor.has_rht_applied and not tensor.rowwise_tensor.has_rht_applied
    assert error(by_cols, x.T) < budget(quantizer.scaling_mode)


def test_stochastic_rounding_follows_its_key():
    mode, x = ScalingMode.NVFP4_1D_SCALING, normal(32, 32)
    rounded = jax.jit(lambda quantizer: quantizer.quantize(x).data)

    def codes(key):
        quantizer = Quantizer(jnp.float4_e2m1fn, mode, QuantizeLayout.ROWWISE, "NT", stochastic_rounding_rng_state=key)
        return np.asarray(rounded(quantizer), np.float32)

    assert_equal(codes(jax.random.key(1)), codes(jax.random.PRNGKey(1)))
    assert (codes(jax.random.key(1)) != codes(jax.random.key(2))).mean() > 0.1


def test_a_delayed_quantizer_casts_with_the_old_scale_and_then_advances():
    x = normal(16, 16)
    quantizer = create(scaling_mode=ScalingMode.DELAYED_TENSOR_SCALING, amax_history=jnp.zeros(3), margin=1)
    first = quantizer.quantize(x).rowwise_tensor
    assert_equal((first.scale_inv, first.amax), (np.ones(1), amax(x)[None]))
    scale = np.float32(224) / amax(x)
    assert_equal(quantizer.quantize(x / 2).rowwise_tensor.scale_inv, 1 / scale[None])
    assert_equal((quantizer.scale, quantizer.amax_history), (scale[None], np.array([0, amax(x), amax(x) / 2])))
    with pytest.raises(TypeError, match="x has type int32"):
        quantizer.quantize(np.ones((16, 16), np.int32))
    assert quantizer.amax_history[-1] == amax(x) / 2


def test_a_recipe_gives_each_role_its_quantizer():
    delayed, nvfp4 = quantizers(DELAYED), quantizers(NVFP4)
    assert [q.q_dtype for q in (delayed.x, delayed.kernel, delayed.dgrad)] == [jnp.float8_e4m3fn] * 2 + [
        jnp.float8_e5m2
    ]
    assert [q.scaling_mode.name[:8] for q in (nvfp4.x, nvfp4.kernel, nvfp4.dgrad)] == [
        "NVFP4_1D",
        "NVFP4_2D",
        "NVFP4_1D",
    ]


def test_a_mode_gives_independent_sets_of_the_given_types():
    first, second = QuantizerFactory.create_set(
        2, ScalingMode.DELAYED_TENSOR_SCALING, jnp.float8_e4m3fn, jnp.float8_e5m2
    )
    first.dgrad.update(2.0)
    assert (first.dgrad.scale[0], first.x.scale[0], second.dgrad.scale[0]) == (57344 / 2, 1, 1)
    assert create(scaling_mode=ScalingMode.NO_SCALING) is None


def test_quantizers_and_tensors_survive_copying_and_pickling():
    tensor, values, _ = there_and_back(quantizers(MX).x, normal(2, 32, 64))
    for clone in (copy.deepcopy, lambda tree: pickle.loads(pickle.dumps(tree))):
        assert jax.tree.structure(clone(quantizers(DELAYED))) == jax.tree.structure(quantizers(DELAYED))
        assert_equal(jax.jit(ScaledTensor2x.dequantize)(clone(tensor)), values)


@pytest.mark.parametrize(
    ("mode", "arguments", "kind", "message"),
    [
        (None, {}, TypeError, "scaling_mode is None; accepted: a ScalingMode"),
        ("MXFP8_1D", {"q_dtype": jnp.float4_e2m1fn}, ValueError, "q_dtype is .*accepted for MXFP8_1D_SCALING: float8"),
        ("MXFP8_1D", {"q_layout": "row"}, TypeError, "q_layout is 'row'; accepted"),
        ("MXFP8_1D", {"data_layout": "TN"}, ValueError, "data_layout is 'TN'; accepted"),
        ("MXFP8_1D", {"use_rht": True}, TypeError, "use_rht given for MXFP8_1D_SCALING; accepted keywords"),
        ("MXFP8_1D", {"n_quantizers": 0}, ValueError, "n_quantizers is 0; accepted"),
        ("MXFP8_1D", {"n_groups": 0}, ValueError, "n_groups is 0; accepted: an integer of at least 1"),
        ("DELAYED_TENSOR", {"scale": np.ones(2)}, ValueError, r"scale has shape \(2,\); accepted: \(1,\)"),
        ("DELAYED_TENSOR", {"amax_compute_algo": "mean"}, ValueError, "amax_compute_algo is 'mean'; accepted"),
        ("NVFP4_1D", {"stochastic_rounding_rng_state": 7}, ValueError, r"rng_state is int32\[\]; accepted: one key"),
    ],
)
def test_the_factory_names_a_bad_argument(mode, arguments, kind, message):
    with pytest.raises(kind, match=message):
        create(scaling_mode=mode and ScalingMode[f"{mode}_SCALING"], **arguments)


def test_a_recipe_excludes_a_mode_and_types():
    with pytest.raises(ValueError, match="scaling_mode and fp8_recipe are both given"):
        QuantizerFactory.create_set(scaling_mode=ScalingMode.MXFP8_1D_SCALING, fp8_recipe=MX)
    with pytest.raises(ValueError, match="fwd_dtype given without scaling_mode"):
        QuantizerFactory.create_set(fwd_dtype=jnp.float8_e5m2, fp8_recipe=MX)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"flatten_axis": 2}, ValueError, r"flatten_axis is 2; accepted: an axis of shape \(4, 4\)"),
        ({"is_rowwise": False, "is_colwise": False}, ValueError, "is_rowwise and is_colwise are both False"),
        ({"dq_dtype": jnp.int8}, TypeError, "dq_dtype is int8; accepted: float32"),
        ({"group_sizes": [4]}, TypeError, "quantize got group_sizes; accepted"),
    ],
)
def test_quantize_names_a_bad_argument(arguments, kind, message):
    with pytest.raises(kind, match=message):
        quantizers(MX).x.quantize(normal(4, 4), **arguments)
