"""Exported models use standard ONNX operators, and in ONNX Runtime give what the modules give."""

import contextlib

import pytest
import torch

import tek.pytorch as te
from tek.common.recipe import CustomRecipe, Float8BlockScaling, Float8CurrentScaling, NVFP4BlockScaling
from tek.pytorch.export import assert_warmed_up, is_in_onnx_export_mode, te_translation_table
from tek.pytorch.tests.support import RECIPES, WIDTH, assert_same, delayed, randn, scaling_state
from tek_kernels.activation.options import ACTIVATIONS

full = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def floats(*shape, device, seed=0):
    return randn(*shape, device=device, seed=seed, dtype=torch.float32)


def shaken(module):
    """With biases and norms that are not zeros and ones."""
    with torch.no_grad():
        for index, parameter in enumerate(module.parameters()):
            parameter += floats(*parameter.shape, device=parameter.device, seed=100 + index) / 8
    return module.eval()


def scope(recipe):
    return te.autocast(recipe=recipe) if recipe else contextlib.nullcontext()


def warm_up(module, recipe, *args, **kwargs):
    with scope(recipe):
        module(*args, **kwargs)


def exported(module, recipe, *args, dynamic_shapes=None, **kwargs):
    """A function that runs the module in ONNX Runtime, and the model's operators."""
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    pytest.importorskip("onnxscript")
    options = {"dynamo": True, "custom_translation_table": te_translation_table, "dynamic_shapes": dynamic_shapes}
    with torch.no_grad(), scope(recipe), te.onnx_export(True):
        model = torch.onnx.export(module, args, kwargs=kwargs, verbose=False, **options).model_proto
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    session = runtime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])

    def run(*tensors):
        feed = {given.name: x.cpu().numpy() for given, x in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.from_numpy(x) for x in session.run(None, feed)]

    return run, {node.op_type for node in model.graph.node}


def outputs_of(module, recipe, *args, **kwargs):
    with torch.no_grad(), scope(recipe):
        outputs = module(*args, **kwargs)
    return [x.cpu() for x in (outputs if isinstance(outputs, tuple) else (outputs,)) if x is not None]


def assert_within(actual, expected, budget):
    for found, wanted in zip(actual, expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        assert (found.double().cpu() - wanted.double()).norm() <= budget * wanted.double().norm()


#: Sums in FP32. A GPU's FP8 GEMMs keep about 14 bits of theirs.
EXACT, SUMMED = 2**-17, 2**-11 if torch.cuda.is_available() else 2**-17
VARIANTS = {
    **RECIPES,
    "powers of two": lambda: Float8CurrentScaling(use_power_2_scales=True),
    "square input": lambda: Float8BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1, use_f32_scales=True),
    "4over6": lambda: NVFP4BlockScaling(nvfp4_4over6="all", row_scaled_activation=True),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[full] * (x not in ("delayed", "nvfp4"))) for x in VARIANTS])
def test_a_linear_layer_rounds_as_its_recipe_does_for_any_row_count(device, name):
    layer, recipe = shaken(te.Linear(200, 40, device=device)), VARIANTS[name]()
    x = floats(140, 200, device=device) * 3
    warm_up(layer, recipe, x)
    before = scaling_state(layer)
    run, operators = exported(layer, recipe, x, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert {"QuantizeLinear", "DequantizeLinear"} <= operators
    assert_same(scaling_state(layer), before)
    for given in (x, x[:9] * 2):  # the second overflows a delayed scale
        assert_within(run(given), outputs_of(layer, recipe, given), SUMMED)


@pytest.mark.parametrize("name", [pytest.param(x, marks=[full] * (x != "current")) for x in (None, *RECIPES)])
def test_a_transformer_layer_runs_at_any_length(device, name):
    options = {"num_gqa_groups": 1, "activation": "swiglu", "normalization": "RMSNorm", "attn_input_format": "bshd"}
    layer, recipe = shaken(te.TransformerLayer(WIDTH, WIDTH, 2, **options, device=device)), name and RECIPES[name]()
    x, angles = floats(2, 12, WIDTH, device=device), te.RotaryPositionEmbedding(32)(32).to(device)
    warm_up(layer, recipe, x, rotary_pos_emb=angles)
    sizes = {"hidden_states": dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC), "rotary_pos_emb": None}
    run, _ = exported(layer, recipe, x, rotary_pos_emb=angles, dynamic_shapes=sizes)
    x = floats(3, 20, WIDTH, device=device, seed=1)
    expected, unquantized = (outputs_of(layer, one, x, rotary_pos_emb=angles) for one in (recipe, None))
    # A last bit decides a few roundings the other way, but most of the recipe's error must be the same in both.
    error = float((expected[0] - unquantized[0]).norm() / expected[0].norm())
    assert_within(run(x, angles), expected, max(error / 2, EXACT))


@full
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", [None, "delayed"])
def test_narrow_types_run(device, dtype, name):
    class Wide(torch.nn.Module):  # NumPy has no BF16 to feed
        def __init__(self):
            super().__init__()
            self.layer = te.TransformerLayer(WIDTH, WIDTH, 2, params_dtype=dtype, device=device)

        def forward(self, x):
            return self.layer(x.to(dtype)).float()

    model, recipe, x = shaken(Wide()), name and RECIPES[name](), floats(8, 2, WIDTH, device=device)
    warm_up(model, recipe, x)
    budget = 2**-4 if recipe else 2 * torch.finfo(dtype).eps
    assert_within(exported(model, recipe, x)[0](x), outputs_of(model, recipe, x), budget)


def _padding(device):
    return (torch.arange(8, device=device) >= torch.tensor([[8], [5]], device=device)).view(2, 1, 1, 8)


def _bounds(device, *totals):
    return dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), torch.tensor(totals, dtype=torch.int32, device=device))


BOTH = {"return_bias": True, "return_layernorm_output": True}
#: A module, and the keywords of its call.
CASES = {
    "LayerNorm": (lambda: te.LayerNorm(WIDTH, zero_centered_gamma=True), lambda _: {}),
    "RMSNorm": (lambda: te.RMSNorm(WIDTH), lambda _: {}),
    "LayerNormLinear": (lambda: te.LayerNormLinear(WIDTH, 48, parameters_split=("a", "b"), **BOTH), lambda _: {}),
    **{x: (lambda x=x: te.LayerNormMLP(WIDTH, 32, activation=x, **BOTH), lambda _: {}) for x in ACTIVATIONS},
    "window and sink": (
        lambda: te.MultiheadAttention(WIDTH, 4, window_size=(3, 0), softmax_type="learnable", qk_norm_type="RMSNorm"),
        lambda _: {"core_attention_bias_type": "alibi"},
    ),
    "padding": (
        lambda: te.MultiheadAttention(WIDTH, 2, attn_mask_type="padding_causal", softmax_type="off-by-one"),
        lambda device: {"attention_mask": _padding(device)},
    ),
    "lengths": (
        lambda: te.MultiheadAttention(WIDTH, 2, attn_mask_type="padding", qk_norm_type="L2Normalization"),
        lambda device: _bounds(device, 0, 3, 11),
    ),
    "mask and bias": (
        lambda: te.MultiheadAttention(WIDTH, 2, attn_mask_type="arbitrary", fuse_qkv_params=True),
        lambda device: {
            "attention_mask": floats(2, 1, 8, 8, device=device) > 0,
            "core_attention_bias_type": "pre_scale_bias",
            "core_attention_bias": floats(1, 2, 8, 8, device=device),
        },
    ),
    "packed": (
        lambda: te.MultiheadAttention(
            WIDTH, 2, attn_mask_type="padding_causal", qkv_format="thd", rotary_pos_interleaved=True
        ),
        lambda device: _bounds(device, 0, 3, 3, 16) | {"rotary_pos_emb": floats(16, 1, 1, 16, device=device)},
    ),
    "decoder": (
        lambda: te.TransformerLayer(WIDTH, 32, 2, layer_type="decoder", output_layernorm=True),
        lambda device: {"encoder_output": floats(5, 2, WIDTH, device=device, seed=3)},
    ),
    "parallel": (lambda: te.TransformerLayer(WIDTH, 32, 2, parallel_attention_mlp=True), lambda _: {}),
}


def _case(name, device):
    module, keywords = shaken(CASES[name][0]().to(device)), CASES[name][1](device)
    x = floats(*((16,) if name == "packed" else (8, 2)), WIDTH, device=device)
    return module, x, keywords, outputs_of(module, None, x, **keywords)


@pytest.mark.parametrize("name", CASES)
def test_the_exported_operations_equal_the_module(device, name):
    module, x, keywords, expected = _case(name, device)
    with te.onnx_export(True):
        assert_within(outputs_of(module, None, x, **keywords), expected, EXACT)


@full
@pytest.mark.parametrize("name", CASES)
def test_each_module_runs_in_onnx_runtime(device, name):
    module, x, keywords, expected = _case(name, device)
    keywords = {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in keywords.items()}
    run, _ = exported(module, None, x, **keywords)
    assert_within(run(x, *[value for value in keywords.values() if isinstance(value, torch.Tensor)]), expected, EXACT)


def test_fp8_attention_and_the_largest_logit(device):
    module, recipe = te.DotProductAttention(2, 32, return_max_logit=True), delayed(fp8_dpa=True)
    qkv = [randn(8, 2, 2, 32, device=device, seed=seed) for seed in range(3)]
    expected, unquantized = (outputs_of(module, one, *qkv) for one in (recipe, None))
    with te.onnx_export(True):
        actual = outputs_of(module, recipe, *qkv)
    assert_within(actual, expected, 2**-5)  # the probabilities are not rounded
    assert (actual[0] - expected[0]).norm() < (unquantized[0] - expected[0]).norm()


def test_the_mode_nests_and_ends_with_an_exception():
    with pytest.raises(KeyError), te.onnx_export(True):
        with te.onnx_export():
            assert not is_in_onnx_export_mode()
        assert is_in_onnx_export_mode()
        raise KeyError
    assert not is_in_onnx_export_mode()


def test_a_module_must_have_run(device):
    model, x = torch.nn.Sequential(te.Linear(WIDTH, WIDTH, device=device)), floats(4, WIDTH, device=device)
    with pytest.raises(AssertionError, match="a Linear has never run"):
        assert_warmed_up(model)
    with pytest.raises(AssertionError, match="a Linear has never run"), te.onnx_export(True):
        model(x)
    model(x)
    assert_warmed_up(model)


def test_what_cannot_be_exported_says_so(device):
    layer, x = te.Linear(WIDTH, WIDTH, device=device), floats(4, WIDTH, device=device)
    layer(x)
    with te.onnx_export(True):
        with pytest.raises(NotImplementedError, match="fp8_output is True"):
            layer(x, fp8_output=True)
        unquantized = te.autocast(recipe=CustomRecipe(qfactory=lambda role: te.IdentityQuantizer()))
        with pytest.raises(NotImplementedError, match="custom quantizers"), unquantized:
            layer(x)
