"""`MultiheadAttention` and `TransformerLayer`. The parity suite compares their numbers with an independent model."""

import copy
import functools
import pickle

import pytest
import torch

import tek.pytorch as te
from tek.common import recipe as recipes
from tek.pytorch.dropout import DropPath, dropout_add
from tek.pytorch.tests.support import WIDTH, assert_same, inside, randn, results

LLAMA = {
    "normalization": "RMSNorm",
    "activation": "swiglu",
    "bias": False,
    "fuse_qkv_params": True,
    "num_gqa_groups": 2,
}
OPTIONS = {
    "default": {},
    "llama": LLAMA,
    "dropout": {"hidden_dropout": 0.3, "drop_path_rate": 0.3},
    "decoder": {"layer_type": "decoder"},
    "post-norm": {"output_layernorm": True},
    "normed residual": {"apply_residual_connection_post_layernorm": True, "layer_type": "decoder"},
    "qk norm": {"qk_norm_type": "L2Normalization", "qk_norm_before_rope": True},
}


def make(device, dtype=torch.float32, layout="bshd", **options):
    torch.manual_seed(0)
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, **options}
    layer = te.TransformerLayer(WIDTH, 128, 4, params_dtype=dtype, device=device, attn_input_format=layout, **options)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += torch.randn_like(parameter) / 8
    return layer


def inputs(device, dtype=torch.float32):
    return [randn(3, 16, WIDTH, device=device, seed=seed, dtype=dtype) for seed in range(2)]


def angles(device):
    return te.RotaryPositionEmbedding(WIDTH // 4)(16).to(device)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", OPTIONS)
def test_hooks_see_each_module_and_change_no_result(name, device):
    layer, seen = make(device, **OPTIONS[name]), {}
    encoded = {"encoder_output": randn(3, 9, WIDTH, device=device).float()} if layer.layer_type == "decoder" else {}

    def forward(x):
        torch.manual_seed(1)
        return layer(x, rotary_pos_emb=angles(device), **encoded)

    fused = results(layer, forward, *inputs(device))
    children = {path: module for path, module in layer.named_modules() if path}
    for path, module in children.items():
        module.register_forward_hook(lambda module, arguments, output, path=path: seen.update({path: output}))
    assert_close(results(layer, forward, *inputs(device)), fused)
    assert seen.keys() == children.keys()


def test_a_replaced_projection_is_called(device):
    layer = make(device, **LLAMA)

    class Silent(torch.nn.Module):
        def forward(self, x, is_first_microbatch):
            return x * 0, x.new_empty(0)

    layer.self_attention.proj, x = Silent(), inputs(device)[0]
    assert_close(layer(x), x + layer.layernorm_mlp(x)[0])


@pytest.mark.parametrize("paged", [False, True])
@torch.no_grad()
def test_decoding_step_by_step_equals_one_pass(paged, device):
    layer, x = make(device, **LLAMA, self_attn_mask_type="padding_causal").eval(), inputs(device)[0]
    want = layer(x, rotary_pos_emb=angles(device), self_attn_mask_type="causal")
    pages = {"is_paged": True, "total_num_pages": 12, "page_size": 4} if paged else {}
    cache, got = te.InferenceParams(3, 16, 2, WIDTH // 4, torch.float32, **pages), []
    for part in x.split([13, 1, 2], 1):
        cache.pre_step(dict.fromkeys(range(3), part.shape[1]))
        got.append(layer(part, rotary_pos_emb=angles(device), inference_params=cache))
    assert_close(torch.cat(got, 1), want)


def test_a_layer_trains_alike_in_each_layout(recipe, device):
    x, grad = inputs(device, torch.bfloat16)
    bounds = torch.arange(0, 49, 16, dtype=torch.int32, device=device)
    packing = {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds, "self_attn_mask_type": "padding_causal"}
    found = []
    for layout, shape, options in (("bshd", x.shape, {}), ("thd", (48, WIDTH), packing)):
        layer = make(device, torch.bfloat16, layout, **LLAMA)
        forward = functools.partial(inside(recipe, layer), rotary_pos_emb=angles(device), **options)
        found.append(results(layer, forward, x.view(shape), grad.view(shape)))
    for name, want in found[0].items():  # the attention backends may differ, and then so do a few codes
        assert (found[1][name].flatten() - want.flatten()).float().norm() <= 2**-3 * want.float().norm(), name


def test_a_compiled_or_copied_layer_gives_the_same(device):
    layer, recipe = make(device, torch.bfloat16, **LLAMA), recipes.Float8CurrentScaling()
    x, _ = inputs(device, torch.bfloat16)
    want = inside(recipe, layer)(x)
    for other in (copy.deepcopy(layer), torch.compile(layer, backend="eager")):
        assert_same(inside(recipe, other)(x), want)


def test_dropout_has_one_mask_for_both_directions(device):
    x, residual = (torch.ones(200, 3, WIDTH, device=device, requires_grad=True) for _ in range(2))
    out = dropout_add(x, residual, 0.25)
    out.backward(torch.ones_like(out))
    assert_close(x.grad, out.detach() - 1)
    assert_close(x.grad.unique(), torch.tensor([0, 4 / 3], device=device))
    assert abs(x.grad.mean() - 1) < 0.02 and residual.grad.eq(1).all()
    assert not torch.equal(dropout_add(x, residual, 0.25), out)


def test_only_training_drops(device):
    x, _ = inputs(device)
    layer, without = make(device, **OPTIONS["dropout"]), make(device)
    assert not torch.allclose(layer(x), without(x))
    assert_same(layer.eval()(x), without(x))


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
def test_drop_path_drops_whole_sequences(layout, device):
    x, bounds = torch.ones(400, 5, 8, device=device), torch.arange(0, 2001, 5, dtype=torch.int32, device=device)
    if layout == "sbhd":
        out = DropPath(0.75)(x.transpose(0, 1), layout).transpose(0, 1)
    else:
        out = DropPath(0.75)(x.flatten(0, 1), layout, bounds).view_as(x) if layout == "thd" else DropPath(0.75)(x)
    assert_same(out, out[:, :1, :1].expand_as(x))
    assert out.unique().tolist() == [0, 4] and abs(out.mean() - 1) < 0.35


@pytest.mark.parametrize(
    "options, call, name",
    [
        ({"layer_type": "both"}, {}, "layer_type"),
        ({"hidden_dropout": 2}, {}, "hidden_dropout"),
        ({"qk_norm_type": "l2"}, {}, "qk_norm_type"),
        ({"num_gqa_groups": 3}, {}, "num_gqa_groups"),
        ({"tp_size": 0}, {}, "tp_size"),
        ({"parallel_attention_mlp": True, "output_layernorm": True}, {}, "parallel_attention_mlp"),
        ({"layer_type": "decoder"}, {}, "encoder_output"),
        ({"layout": "thd"}, {}, "hidden_states"),
        ({}, {"rotary_pos_emb": (None,) * 3}, "rotary_pos_emb"),
    ],
    ids=str,
)
def test_bad_input_is_named(options, call, name, device):
    with pytest.raises((ValueError, NotImplementedError), match=f"{name} .*; accepted"):
        make(device, **options)(inputs(device)[0], **call)


@pytest.mark.parametrize("change", [lambda x: x[:1], torch.Tensor.float], ids=["shape", "type"])
def test_a_residual_that_does_not_fit_the_gemm_is_added_apart(change, device):
    proj, (x, residual) = make(device, torch.bfloat16).self_attention.proj, inputs(device, torch.bfloat16)
    assert_same(proj._run(x, None, True, change(residual)), change(residual) + proj._run(x, None, True))


def test_attributes_are_read_on_each_call(device):
    layer, other = make(device), make(device, self_attn_mask_type="no_mask", window_size=(2, 2), activation="relu")
    layer.self_attn_mask_type, layer.window_size, layer.layernorm_mlp.activation = "no_mask", (2, 2), "relu"
    assert_same(layer(inputs(device)[0]), other(inputs(device)[0]))


@torch.no_grad()
def test_a_pickled_cache_decodes_on(device):
    layer, x = make(device, **LLAMA).eval(), inputs(device)[0]
    cache = te.InferenceParams(3, 16, 2, WIDTH // 4, torch.float32)
    cache.pre_step(dict.fromkeys(range(3), 15))
    layer(x[:, :15], inference_params=cache)
    cache = pickle.loads(pickle.dumps(cache))
    cache.pre_step(dict.fromkeys(range(3), 1))
    assert_close(layer(x[:, 15:], inference_params=cache), layer(x)[:, 15:])
