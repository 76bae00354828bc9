"""The converter's layouts and refusals. The parity suites show that converted modules compute the same."""

import subprocess
import sys

import numpy as np
import pytest

from tek import convert
from tek.common.recipe import DelayedScaling

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")

import flax.linen as nn  # noqa: E402

import tek.jax  # noqa: E402
import tek.pytorch  # noqa: E402

HEADS = {"num_attention_heads": 4}
ATTENTION = {"hidden_size": 32, **HEADS}
LAYER = {"ffn_hidden_size": 16, **ATTENTION}
MODULES = {
    "norm": ("LayerNorm", {"normalized_shape": 32}),
    "linear": ("Linear", {"in_features": 32, "out_features": 16}),
    "norm_linear": ("LayerNormLinear", {"in_features": 32, "out_features": 16, "normalization": "RMSNorm"}),
    "mlp": ("LayerNormMLP", {"hidden_size": 32, "ffn_hidden_size": 16, "activation": "geglu"}),
    "cross": ("MultiheadAttention", ATTENTION | {"attention_type": "cross", "softmax_type": "learnable"}),
    "concatenated": ("MultiheadAttention", ATTENTION | {"fuse_qkv_params": True, "qkv_weight_interleaved": False}),
    "split": ("TransformerLayer", LAYER | {"output_layernorm": True}),
    "decoder": ("TransformerLayer", LAYER | {"layer_type": "decoder", "num_gqa_groups": 2, "fuse_qkv_params": True}),
}
X = np.zeros((3, 2, 32), np.float32)


def random_module(name, options, dtype=torch.float32):
    module = getattr(tek.pytorch, name)(**options, params_dtype=dtype, device="cpu")
    for parameter in module.parameters():
        parameter.data.normal_()
    return module


def layout(options, *names):
    return {
        name: options[name] for name in ("num_attention_heads", "qkv_weight_interleaved", *names) if name in options
    }


@pytest.mark.parametrize(("key", "fused"), [*((key, True) for key in MODULES), ("decoder", False)])
def test_a_state_dict_becomes_the_flax_modules_parameters_and_comes_back(key, fused):
    name, options = MODULES[key]
    state = random_module(name, options, torch.bfloat16).state_dict()
    variables = convert.to_flax(state, **layout(options), fuse_qkv_params=fused)
    kind, fields = convert.flax_fields(name, **options)
    module = getattr(tek.jax.flax, kind)(**fields, dtype="bfloat16", **({} if fused else {"fuse_qkv_params": False}))
    inputs = {"cross": (X, X.copy()), "concatenated": (X, X), "decoder": (X, X)}.get(key, (X,))
    expected = nn.unbox(jax.eval_shape(lambda: module.init(jax.random.key(0), *inputs)))
    assert jax.tree.map(lambda x: (x.shape, x.dtype), variables) == jax.tree.map(lambda x: (x.shape, x.dtype), expected)
    back = convert.to_pytorch(variables, **layout(options, "fuse_qkv_params", "attention_type"))
    torch.testing.assert_close(back, dict(state), rtol=0, atol=0)


def test_interleaved_rows_keep_what_shares_a_kv_head_together():
    rows = np.arange(16, dtype=np.float32)[:, None]  # twice: two query heads, a key and a value, each two wide
    state = {"qkv.weight": rows, "proj.weight": np.zeros((1, 8), np.float32)}
    params = convert.to_flax(state, **HEADS)["params"]
    assert params["query"]["kernel"].tolist() == [[0, 1, 2, 3, 8, 9, 10, 11]]
    assert params["kv"]["kernel"].tolist() == [[[4, 5, 12, 13], [6, 7, 14, 15]]]
    assert convert.to_pytorch({"params": params}, numpy=True)["qkv.value_weight"].tolist() == [[6], [7], [14], [15]]


def test_scaling_state_goes_to_every_child_of_a_gemm_and_comes_back():
    name, options = MODULES["decoder"]
    layer, recipe, x = random_module(name, options), DelayedScaling(amax_history_len=3, margin=1), torch.randn(3, 2, 32)
    with tek.pytorch.autocast(recipe=recipe):
        y = layer(x, encoder_output=2 * x)
    y.sum().backward()
    variables = convert.to_flax(layer.state_dict(), **HEADS)
    state = variables["fp8_metas"]
    assert state["encoder_decoder_attention"]["kv"]["x_amax_history"].tolist() == [0, 0, 2 * x.abs().max()]
    assert state["mlp"]["kernel_1_amax_history"][-1] == layer.layernorm_mlp.fc2_weight.abs().max()
    assert state["self_attention"]["kv"]["grad_scale"] == state["self_attention"]["query"]["grad_scale"] != 1
    with tek.jax.autocast(True, recipe):
        module = tek.jax.flax.TransformerLayer(**convert.flax_fields(name, **options)[1])
        expected = jax.eval_shape(module.init, jax.random.key(0), X, X)["fp8_metas"]
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, expected)

    other = random_module(name, options)
    other.load_state_dict(convert.to_pytorch(variables, **HEADS, fuse_qkv_params=True, recipe=recipe))
    with tek.pytorch.autocast(recipe=recipe):
        outputs = [module.eval()(x, encoder_output=x) for module in (layer, other)]
    assert torch.equal(*outputs)
    assert "fp8_metas" not in convert.to_flax(layer.state_dict(), **HEADS, scaling=False)
    with pytest.raises(ValueError, match="accepted: None, or DelayedScaling with amax_history_len=3"):
        convert.to_pytorch(variables, recipe=DelayedScaling())


def test_a_quantized_weight_becomes_its_values():
    with tek.pytorch.quantized_model_init(recipe=DelayedScaling()):
        module = tek.pytorch.Linear(32, 16, device="cpu")
    kernel = convert.to_flax(module.state_dict())["params"]["kernel"]
    np.testing.assert_array_equal(kernel, module.weight.dequantize().detach().T)


def test_what_cannot_be_converted_is_named():
    state = dict(random_module(*MODULES["decoder"]).state_dict())
    with pytest.raises(ValueError, match="num_attention_heads is None; accepted, to place interleaved rows"):
        convert.to_flax(state)
    with pytest.raises(ValueError, match="state_dict has self_attention.q_norm.weight; accepted: only what Flax"):
        convert.to_flax(state | {"self_attention.q_norm.weight": torch.ones(8)}, **HEADS)
    with pytest.raises(ValueError, match=r"'layernorm_mlp.fc1_bias' of shape \(3,\); accepted: \(16\)"):
        convert.to_flax(state | {"layernorm_mlp.fc1_bias": torch.ones(3)}, **HEADS)
    params = convert.to_flax(state, **HEADS)["params"]
    with pytest.raises(ValueError, match="params has relpos_bias/rel_embedding; accepted: only what PyTorch"):
        convert.to_pytorch({"params": params | {"relpos_bias": {"rel_embedding": X}}})
    with pytest.raises(TypeError, match="accepted: a mapping with the collection 'params'"):
        convert.to_pytorch(params)
    with pytest.raises(ValueError, match="qk_norm_type is 'RMSNorm'; accepted: only arguments that Flax"):
        convert.flax_fields("TransformerLayer", **LAYER, qk_norm_type="RMSNorm")


def test_the_arguments_of_parallelism_are_accepted_only_where_they_divide_nothing():
    idle = {"tp_size": 1, "tp_group": None, "sequence_parallel": False, "set_parallel_mode": False}
    assert convert.flax_fields("TransformerLayer", **LAYER, **idle) == convert.flax_fields("TransformerLayer", **LAYER)
    with pytest.raises(ValueError, match="tp_size is 2; accepted"):
        convert.flax_fields("TransformerLayer", **LAYER, tp_size=2)


def test_arrays_convert_with_neither_framework_installed():
    script = """
import sys
sys.modules.update(torch=None, jax=None, flax=None)
import numpy as np
from tek.convert import to_flax, to_pytorch
variables = to_flax({"weight": np.ones((3, 2)), "_extra_state": np.empty(0, np.uint8)})
print(variables["params"]["kernel"].shape, to_pytorch(variables, numpy=True)["weight"].shape)
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.stdout == "(2, 3) (3, 2)\n", child.stderr
