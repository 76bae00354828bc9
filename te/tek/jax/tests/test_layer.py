"""The Flax modules: their variables, what only they can compute, and their refusals. Parity has the rest."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import tek.jax as te
from tek.jax.flax import (
    LayerNorm,
    LayerNormDenseGeneral,
    LayerNormMLP,
    MultiHeadAttention,
    RelativePositionBiases,
    TransformerLayerType,
    extend_logical_axis_rules,
)
from tek.jax.tests import layers
from tek.jax.tests.layers import BATCH, ENCODED, FFN, HIDDEN, STATE, TOKENS, X, abstract, flat, layer_of, variables_of
from tek.jax.tests.support import DELAYED, error, normal

DECODER = TransformerLayerType.DECODER
full = functools.partial(pytest.param, marks=pytest.mark.full)


@pytest.fixture(autouse=True)
def _without_tf32():
    with jax.default_matmul_precision("highest"):
        yield


def shapes(tree):
    return {name: x.shape for name, x in flat(nn.unbox(tree)).items()}


def test_a_decoders_variables_have_tes_names_and_shapes():
    fields = {"low_rank_adaptation_scope": "mlp", "low_rank_adaptation_dim": 4, "softmax_type": "learnable"}
    layer = layer_of(layer_type=DECODER, enable_relative_embedding=True, output_layernorm=True, **fields)
    with te.autocast(True, DELAYED):
        variables = abstract(layer, X, ENCODED, decode=True)
    h, own, cross = HIDDEN, "self_attention/", "encoder_decoder_attention/"
    assert shapes(variables["params"]) == {
        "relpos_bias/rel_embedding": (2, 32),
        own + "qkv/kernel": (h, 3, h),
        own + "out/kernel": (h, h),
        own + "softmax_offset": (1, 2, 1, 1),
        cross + "query/scale": (h,),
        cross + "query/ln_bias": (h,),
        cross + "query/kernel": (h, h),
        cross + "kv/kernel": (h, 2, h),
        cross + "out/kernel": (h, h),
        cross + "softmax_offset": (1, 2, 1, 1),
        "mlp/scale": (h,),
        "mlp/ln_bias": (h,),
        "mlp/wi_kernel": (h, 1, FFN),
        "mlp/wo_kernel": (FFN, h),
        "mlp/wi_lora_a_kernel": (h, 1, 4),
        "mlp/wi_lora_b_kernel": (1, 4, FFN),
        "mlp/wo_lora_a_kernel": (FFN, 4),
        "mlp/wo_lora_b_kernel": (4, h),
        "output_layernorm/scale": (h,),
        "output_layernorm/ln_bias": (h,),
    }
    held = BATCH, TOKENS, 2, 16
    assert shapes(variables["cache"]) == {own + "cached_key": held, own + "cached_value": held, own + "cache_index": ()}
    gemms = [own + "qkv/x", own + "out/x", cross + "query/x", cross + "kv/x", cross + "out/x", "mlp/x_0", "mlp/x_1"]
    assert {f"{gemm}_scale" for gemm in gemms} < set(shapes(variables[STATE]))
    assert len(shapes(variables[STATE])) == 6 * len(gemms)


def test_each_stacked_matrix_starts_with_its_own_fan_in_and_queries_start_smaller():
    attention, x = MultiHeadAttention(64, 2), np.zeros((1, 1, 256), np.float32)
    kernel = jax.jit(lambda: attention.init(jax.random.key(0), x, x))()["params"]["qkv"]["kernel"].value
    np.testing.assert_allclose(np.std(np.asarray(kernel), (0, 2)), np.array([1 / 8, 1, 1]) / 16, rtol=0.03)
    assert error(kernel[:, 1], kernel[:, 2]) > 1


LORA = {"low_rank_adaptation_dim": 4, "low_rank_adaptation_alpha": 2}
LAYERS = [
    pytest.param(
        {
            "enable_relative_embedding": True,
            "use_bias": True,
            "self_attn_mask_type": "padding",
            "scale_attn_logits": False,
        },
        id="t5-encoder",
    ),
    pytest.param(
        {"layer_type": DECODER, "fuse_qkv_params": False, "enable_rotary_pos_emb": True, "use_bias": True}
        | {
            "enable_relative_embedding": True,
            "low_rank_adaptation_scope": "all",
            "rotary_pos_emb_windows": (2, 50),
            **LORA,
        },
        id="decoder-lora",
    ),
    full(layers.LLAMA | {"fuse_qkv_params": False, "use_bias": True, "window_size": (3, 0)}, id="separate-window"),
    full(layers.LLAMA | {"low_rank_adaptation_scope": "exclude_mlp", **LORA}, id="grouped-lora"),
    full({"low_rank_adaptation_scope": "qkv_proj", "output_layernorm": True, **LORA}, id="packed-lora-post_norm"),
    full({"layer_type": "decoder", "apply_residual_connection_post_layernorm": True}, id="residual_after_norm"),
    full({"softmax_type": "learnable", "mlp_activations": ("tanh", "relu", "linear")}, id="sink-three_activations"),
]


@pytest.mark.parametrize("fields", LAYERS)
def test_a_layer_and_its_gradient_equal_the_model(fields):
    layer = layer_of(**{"mlp_activations": ("silu",)} | fields)
    encoded = ENCODED if "layer_type" in fields else None
    mask = (
        (normal(BATCH, 1, TOKENS, TOKENS) > 0.5)
        & ~np.eye(TOKENS, dtype=bool)
        & (layer.self_attn_mask_type == "padding")
    )
    cross_mask = np.arange(5) >= np.array([5, 3]).reshape(2, 1, 1, 1)
    rest, params = (encoded, mask, cross_mask), variables_of(layer, X, encoded)["params"]
    y, *grads = jax.jit(lambda params: layers.passes(lambda p, x: layer.apply({"params": p}, x, *rest), params))(params)
    assert error(y, layers.model(layer, params, X, *rest)) < 1e-5

    def loss(step):
        moved = jax.tree.map(lambda a, g: a + step * np.asarray(g, np.float64), [params, X], directions)
        return (layers.model(layer, *moved, *rest) * layers.GRAD).sum()

    directions = jax.tree.map(lambda g: normal(*g.shape, seed=7) + np.sign(g), grads)
    slope = sum(np.vdot(g, d) for g, d in zip(jax.tree.leaves(grads), jax.tree.leaves(directions), strict=True))
    assert slope == pytest.approx((loss(1e-8) - loss(-1e-8)) / 2e-8, rel=1e-4)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_relative_position_biases_follow_t5s_buckets(bidirectional):
    table = normal(2, 32)
    found = jax.jit(RelativePositionBiases(32, 128, 2).apply, static_argnums=(1, 2, 3))(
        {"params": {"rel_embedding": table}}, 140, 133, bidirectional
    )
    buckets = np.array([layers.bucket(behind, bidirectional) for behind in range(-132, 140)])
    np.testing.assert_array_equal(found, table[None, :, buckets[132 + np.arange(140)[:, None] - np.arange(133)]])


DECODERS = [
    pytest.param(layers.LLAMA | {"enable_relative_embedding": True, "window_size": (4, 0)}, id="llama"),
    full({"layer_type": DECODER, "enable_rotary_pos_emb": True, "enable_relative_embedding": True}, id="decoder"),
    full({"transpose_batch_sequence": True, "self_attn_mask_type": "padding_causal"}, id="sequence_first-padded"),
]


@pytest.mark.parametrize("fields", DECODERS)
def test_decoding_a_prompt_and_then_single_tokens_equals_one_pass(fields):
    layer = layer_of(**{"mlp_activations": ("silu",)} | fields)
    encoded = ENCODED if "layer_type" in fields else None
    mask = np.arange(TOKENS) == np.array([1, 4]).reshape(2, 1, 1, 1) if "self_attn_mask_type" in fields else None

    def turn(x):
        return x.swapaxes(0, 1) if layer.transpose_batch_sequence else x

    variables = variables_of(layer, turn(X[:, :1]), encoded, decode=True, max_decode_length=TOKENS)
    step = jax.jit(lambda variables, x: layer.apply(variables, x, encoded, mask, decode=True, mutable=["cache"]))
    outputs = []
    for x in (X[:, :3], *np.split(X[:, 3:], TOKENS - 3, 1), X[:, :1]):
        y, changed = step(variables, turn(x))
        variables, outputs = variables | changed, [*outputs, turn(y)]
    expected = layers.model(layer, variables["params"], X, encoded, False if mask is None else mask)
    assert error(np.concatenate(outputs[:-1], 1), expected) < 1e-5
    assert np.isnan(outputs[-1]).all(), "a token beyond the cache's end"


def constant_branches(**fields):
    """A layer whose attention adds 1 and whose MLP adds 4, on zeros."""
    layer, x = layer_of(use_bias=True, **fields), np.zeros((64, 4, HIDDEN), np.float32)
    variables = jax.tree.map(np.zeros_like, variables_of(layer, x))
    variables["params"]["attention"]["out"]["bias"] += 1
    variables["params"]["mlp"]["wo_bias"] += 4
    run = jax.jit(lambda variables, flag: layer.apply(variables, x, deterministic=flag, rngs=rngs), static_argnums=1)
    rngs = {layer.dropout_rng_name: jax.random.key(0)}
    return np.asarray(run(variables, False)), np.asarray(run(variables, True))


@pytest.mark.parametrize(
    ("fields", "shared"),
    [
        pytest.param({"drop_path": 0.5}, (1, 2), id="drop_path"),
        full({"drop_path": 0.5, "transpose_batch_sequence": True, "dropout_rng_name": "noise"}, (0, 2), id="turned"),
        full({"hidden_dropout": 0.5, "hidden_dropout_dims": (-2,)}, (1,), id="hidden"),
    ],
)
def test_dropout_scales_what_it_keeps_and_shares_its_mask_along_some_axes(fields, shared):
    dropped, kept = constant_branches(**fields)
    assert (kept == 5).all()
    assert 1 < len(np.unique(dropped)) and set(np.unique(dropped)) <= {0, 2, 8, 10}
    assert tuple(axis for axis in range(3) if not np.ptp(dropped, axis).any()) == shared


def test_intermediate_dropout_comes_between_the_activation_and_the_second_kernel():
    mlp = LayerNormMLP(HIDDEN, activations=("silu",), intermediate_dropout_rate=0.25, return_layernorm_output=True)
    params = variables_of(mlp, X)["params"] | {"wo_kernel": np.eye(HIDDEN, dtype=np.float32)}
    y, normed = jax.jit(lambda: mlp.apply({"params": params}, X, rngs={"dropout": jax.random.key(0)}))()
    wide, kept = layers.linear(layers.norm(X, params), params, "wi_")[..., 0, :], np.asarray(y) != 0
    assert error(normed, layers.norm(X, params)) < 1e-6
    assert error(y, kept * wide / (1 + np.exp(-wide)) / 0.75) < 1e-5
    assert kept.mean() == pytest.approx(0.75, abs=0.08)


def test_norm_and_dense_has_features_of_any_rank_and_depth_scaling():
    dense = LayerNormDenseGeneral((2, 8), use_bias=True, depth_scaling=4.0)
    params = variables_of(dense, X)["params"]
    y, normed = jax.jit(dense.apply)({"params": params}, X)
    assert normed is None
    assert error(y, layers.linear(layers.norm(X, params), params) / 4) < 1e-5


def test_a_norm_starts_as_the_identity_and_keeps_the_inputs_type():
    for centered in (False, True):
        norm = LayerNorm(zero_centered_gamma=centered)
        y, _ = jax.jit(norm.init_with_output)(jax.random.key(0), x := X.astype(jnp.bfloat16))
        assert y.dtype == jnp.bfloat16
        assert error(y, layers.norm(x, {"scale": 1, "ln_bias": 0})) < 2**-8


def test_captured_intermediates_hold_each_blocks_output_without_its_residual():
    layer = layer_of(mlp_activations=("silu",))
    variables = variables_of(layer, X)
    y, found = jax.jit(lambda: layer.apply(variables, X, capture_intermediates=True))()
    blocks = [found["intermediates"][name]["__call__"][0][0] for name in ("attention", "mlp")]
    assert error(y, layers.model(layer, variables["params"], X)) < 1e-5
    assert error(X + sum(blocks), y) < 1e-6


def test_the_rules_give_parameters_the_mesh_axes_of_their_roles():
    roles = te.MeshResource(dp_resource="dp", fsdp_resource=("a", "b"), tpsp_resource="tp")
    with te.autocast(mesh_resource=roles):
        rules = extend_logical_axis_rules([("embed", None), ("nvte_head", "tp")])
        with pytest.raises(ValueError, match="rules maps 'nvte_head' to 'dp'; accepted: 'tp'"):
            extend_logical_axis_rules([("nvte_head", "dp")])
    assert rules[0] == ("embed", None) and len(dict(rules)) == len(rules)
    assert dict(rules)["nvte_batch"] == ("dp", "a", "b")
    specs = nn.logical_to_mesh(nn.get_partition_spec(abstract(layer_of(**layers.LLAMA), X)["params"]), rules)
    assert specs["attention"]["kv"]["kernel"] == specs["mlp"]["wi_kernel"] == P(("a", "b"), None, "tp")
    assert specs["attention"]["out"]["kernel"] == specs["mlp"]["wo_kernel"] == P("tp", ("a", "b"))


@pytest.mark.parametrize(
    ("old", "given", "new", "value"),
    [
        ("num_heads", 4, "num_attention_heads", 4),
        ("dropout_rate", 0.5, "attention_dropout", 0.5),
        ("output_layernorm", True, "input_layernorm", False),
        ("apply_residual_connection_post_layernorm", True, "return_layernorm_output", True),
        ("fuse_qkv", False, "fuse_qkv_params", False),
    ],
)
def test_a_deprecated_field_warns_and_sets_its_successor(old, given, new, value):
    with pytest.warns(DeprecationWarning, match=f"{old} is deprecated: use {new}={value}"):
        assert getattr(MultiHeadAttention(8, 2, **{old: given}).clone(), new) == value


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_size": 16}, r"inputs has shape \(2, 8, 32\); accepted: .*hidden_size, 16"),
        ({"num_gqa_groups": 3}, "num_gqa_groups is 3; accepted: a divisor"),
        ({"layer_type": "both"}, "layer_type is 'both'; accepted"),
        ({"layer_type": DECODER}, "encoded is None; accepted"),
        ({"layernorm_type": "batchnorm"}, "norm_type is 'batchnorm'; accepted"),
        ({"low_rank_adaptation_scope": "qkv"}, "low_rank_adaptation_scope is 'qkv'; accepted"),
        ({"enable_rotary_pos_emb": True, "rotary_pos_emb_group_method": "x"}, "group_method is 'x'; accepted"),
        ({"enable_rotary_pos_emb": True, "rotary_pos_emb_windows": (0, 1)}, r"windows is \(0, 1\); accepted"),
        ({"mlp_activations": "gelu"}, "activations is 'gelu'; accepted: a sequence"),
        ({"hidden_dropout": 1.5}, "hidden_dropout is 1.5; accepted"),
        ({"hidden_dropout_dims": (3,)}, r"hidden_dropout_dims is \(3,\); accepted"),
    ],
)
def test_a_bad_field_of_a_layer_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        abstract(layer_of(**fields), X)


def test_attention_explains_a_copy_of_its_input_and_a_cache_that_does_not_fit():
    attention = MultiHeadAttention(16, 2)
    variables = variables_of(attention, X, X, decode=True)

    def trace(*inputs, **options):
        jax.eval_shape(lambda: attention.apply(variables, *inputs, **options))

    with pytest.raises(ValueError, match="inputs_kv is not the same object as inputs_q"):
        trace(X, X.copy())
    with pytest.raises(ValueError, match=r"accepted: apply\(..., mutable=\['cache'\]\)"):
        trace(X, X, decode=True)
    with pytest.raises(ValueError, match=r"the new keys have shape \(1, 1, 2, 16\); accepted: the cache's"):
        trace(*[X[:1, :1]] * 2, decode=True, mutable=["cache"])
