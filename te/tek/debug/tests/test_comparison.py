"""`compare`."""

import copy
import dataclasses
import math
import re
import subprocess
import sys

import pytest
import torch
import torch.utils.checkpoint

import tek.pytorch as te
from tek.common.recipe import DelayedScaling
from tek.debug import compare
from tek.debug.features.fake_quant import fake_quantize
from tek.pytorch.tests.support import RECIPES, WIDTH, assert_same, batch, inside, make_layer, randn, scaling_state, step
from tek.pytorch.watch import watch


def mixed(device):
    """Seven linear layers of four kinds."""
    options = {"device": device, "params_dtype": torch.bfloat16}
    plain = torch.nn.Linear(WIDTH, WIDTH, device=device, dtype=torch.bfloat16)
    layers = [make_layer(device), torch.nn.ReLU(inplace=True), plain, torch.nn.Dropout(0.1)]
    layers += [te.LayerNormMLP(WIDTH, WIDTH, **options), te.LayerNormLinear(WIDTH, WIDTH, **options)]
    return torch.nn.Sequential(*layers, make_layer(device, seed=1), make_layer(device, seed=2))


@pytest.mark.parametrize(
    ("planted", "weight"), [("0", "0.weight"), ("2", "2.weight"), ("4.fc2", "4.fc2_weight"), ("7", "7.weight")]
)
def test_a_layer_with_a_planted_outlier_ranks_first(device, planted, weight):
    model = mixed(device)
    model.get_parameter(weight).data[3, 5] = 1e5
    result = compare(model, batch(device)[0])
    assert sorted(layer.name for layer in result.layers) == ["0", "2", "4.fc1", "4.fc2", "5", "6", "7"]
    first, second, *_ = result.layers
    assert first.name == planted and first.errors["current"] > 3 * second.errors["current"]
    assert first.errors["mxfp8"] < first.errors["current"] / 5  # its blocks confine the damage


@pytest.mark.parametrize("by", ["layer", "output"])
def test_a_layer_fed_an_outlier_channel_ranks_first_by_either_measure(device, by):
    model = mixed(device)
    model[6].bias.data[0] = 1e6
    model[7].weight.data[:, 0] /= 1e6
    result = compare(model, batch(device)[0], ["current"], by=by)
    assert result.layers[0].name == "7" and result.output["current"] > 0.5


def test_the_figures_are_the_errors_of_the_rounded_products(device):
    layer, (x, grad) = torch.nn.Linear(WIDTH, WIDTH, bias=False, device=device), batch(device)
    result = compare(layer, x, {"mine": RECIPES["current"]()}, loss=lambda y: (y * grad).sum())
    exact = x.float(), layer.weight.detach(), grad.float()
    rounded = [fake_quantize(one, name) for one, name in zip(exact, ("FP8E4M3", "FP8E4M3", "FP8E5M2"), strict=True)]
    pairs = zip(*((x @ w.T, g @ w, g.T @ x) for x, w, g in (rounded, exact)), strict=True)
    errors = [float((a - b).norm() / b.norm()) for a, b in pairs]
    assert list(result.layers[0].gemms["mine"]) == ["fprop", "dgrad", "wgrad"]
    assert list(result.layers[0].gemms["mine"].values()) == pytest.approx(errors, rel=0.05)
    assert result.output["mine"] == pytest.approx(errors[0], rel=0.01)


def test_delayed_scaling_is_measured_once_its_scales_have_settled(device):
    result = compare(make_layer(device), batch(device)[0] * 1e4, ["delayed", "current"], loss=lambda y: y.mean() / 1e9)
    assert result.layers[0].gemms["delayed"] == pytest.approx(result.layers[0].gemms["current"], rel=0.01)
    assert result.output["delayed"] == pytest.approx(result.output["current"], rel=0.01)


def test_the_model_the_batch_and_the_generators_are_untouched(device):
    model, (x, grad) = mixed(device).append(torch.nn.BatchNorm1d(WIDTH, device=device).bfloat16()), batch(device)
    model.insert(0, torch.nn.ReLU(inplace=True))
    step(model[1:], RECIPES["delayed"](), x, grad)

    def state():
        generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if x.is_cuda else [])]
        gradients = [parameter.grad for parameter in model.parameters()]
        return copy.deepcopy([[*model.parameters(), *model.buffers()], scaling_state(model), gradients, x, generators])

    before = state()
    with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
        first = compare(model, x, ["delayed", "nvfp4"], loss=lambda y: y.sin().sum())
    assert_same(state(), before)
    assert model.training and watch.wrap is None and not model[3]._forward_hooks and model[1].name is None
    assert compare(model, x, ["delayed", "nvfp4"], loss=lambda y: y.sin().sum()) == first
    assert first.output["delayed"] < 0.15  # another dropout mask would give 0.45


class Language(torch.nn.Module):
    def __init__(self, device, reentrant):
        super().__init__()
        self.embedding, self.reentrant = torch.nn.Embedding(32, WIDTH, device=device), reentrant
        self.block = te.TransformerLayer(WIDTH, WIDTH, 1, device=device, hidden_dropout=0, attention_dropout=0)
        self.head = torch.nn.Linear(WIDTH, 32, bias=False, device=device)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        self.kept = torch.utils.checkpoint.checkpoint(self.block, self.embedding(tokens), use_reentrant=self.reentrant)
        return {"logits": self.head(self.kept), "tokens": tokens}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_language_model_with_keywords_tied_weights_and_a_checkpoint(device, reentrant):
    model, tokens = Language(device, reentrant), torch.arange(32, device=device).view(16, 2)
    model(tokens)
    result = compare(model, {"tokens": tokens}, "current", loss=lambda out: out["logits"].logsumexp(-1).mean())
    assert len(result.layers) == 5 and "block.layernorm_mlp.fc2" in result.table()
    assert all(0 < layer.gemms["current"][gemm] < 0.2 for layer in result.layers for gemm in ("fprop", "wgrad"))


def test_stored_fp8_weights_and_main_grad_are_handled_on_the_copy(device):
    with te.quantized_model_init(recipe=RECIPES["current"]()):
        layer = te.Linear(WIDTH, WIDTH, device=device, fuse_wgrad_accumulation=True)
    layer.weight.main_grad = torch.zeros(WIDTH, WIDTH, device=device)
    result = compare(layer, None, "mxfp8", loss=torch.sum, forward=lambda m, _: m(batch(device)[0].float()))
    assert 0.01 < result.layers[0].gemms["mxfp8"]["fprop"] < 0.1 and not layer.weight.main_grad.any()


def test_a_nan_ranks_first_and_is_drawn(device, tmp_path):
    model = torch.nn.Sequential(make_layer(device), make_layer(device))
    model[1].weight.data[0, 0] = math.nan
    result = compare(model, batch(device)[0], "current")
    assert result.layers[0].name == "1" and "nan%" in result.table()
    pytest.importorskip("matplotlib")
    assert result.plot().axes[0].get_yticklabels()[0].get_text() == "1 (not finite)"


def test_the_table_and_the_plot_show_the_ranking(device, tmp_path):
    model = torch.nn.Sequential(make_layer(device))
    model.add_module("$odd^{", make_layer(device))
    model[1].weight.data[0, 0] = 1e6
    result = compare(model, batch(device)[0], ["current", "mxfp8"])
    _, head, first, second, whole = str(result).splitlines()
    assert head.split() == ["layer", "current", "mxfp8"] and second.split()[:2] == ["2", "0"]
    assert first.split() == ["1", "$odd^{", *(f"{error:.2%}" for error in result.layers[0].errors.values())]
    assert whole.endswith(f"{result.output['mxfp8']:.2%}") and len(result.table(top=1).splitlines()) == 4
    assert result.to_dict()["layers"][0]["errors"] == result.layers[0].errors
    pytest.importorskip("matplotlib")
    (axes,) = result.plot(tmp_path / "plot.png").axes
    assert [bar.get_width() for bar in axes.containers[0]] == [layer.errors["current"] for layer in result.layers]
    assert [path.read_bytes()[:4] for path in tmp_path.iterdir()] == [b"\x89PNG"]
    with pytest.raises(ValueError, match=r"ends in \.png"):
        result.plot(tmp_path / "plot.txt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "gpt"}, "model is a str"),
        ({"model": torch.nn.ReLU()}, "ran no linear layer"),
        ({"model": torch.nn.Linear(4, 4, device="meta")}, "weight is on the meta device"),
        ({"recipes": []}, "recipes is []"),
        ({"recipes": ["fp8"]}, "recipes has 'fp8'; accepted: a recipe, or one of delayed"),
        ({"by": "size"}, "by is 'size'"),
        ({"loss": lambda y: y}, "loss returned shape (32, 64)"),
    ],
)
def test_bad_arguments_are_named(device, change, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        compare(**{"model": make_layer(device), "batch": randn(32, WIDTH, device=device), **change})
    assert watch.wrap is None


def test_it_refuses_to_disturb_an_open_autocast(device):
    with pytest.raises(RuntimeError, match="inside autocast"):
        inside(RECIPES["delayed"](), compare)(make_layer(device), batch(device)[0])


def test_it_ignores_the_configured_features_and_leaves_them_running(session, device):
    session.start(DisableQuantizationLayer={}, LogTensorStats={"tensors": ["weight"], "stats": ["max"]})
    layer = make_layer(device, name="layer")
    assert compare(layer, batch(device)[0], "current").output["current"] > 0.01 and not session.step()
    layer(batch(device)[0])
    assert list(session.step()) == ["layer_weight_max"]


def test_it_needs_neither_nvdlfw_inspect_nor_matplotlib():
    script = (
        "import sys; sys.modules.update(nvdlfw_inspect=None, matplotlib=None); import tek, torch\n"
        "import tek.debug.features.log_nvfp4_tensor_stats, tek.debug.features.dump_tensors\n"
        "print(tek.debug.compare(torch.nn.Linear(16, 16), torch.ones(16, 16), 'mxfp8'))"
    )
    assert "1  Linear" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout


class _Around(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.layer, self.call = torch.nn.Linear(32, 32), call
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.call(self, x)


def _with_own_recipe(model, x):
    with te.autocast(recipe=DelayedScaling()):
        return model.layer(x)


@dataclasses.dataclass(frozen=True)
class _Box:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("call", "pack"),
    [
        (_with_own_recipe, torch.clone),
        (lambda model, x: model.layer(x) * model.calls.add_(1), torch.clone),
        (lambda model, box: {"result": _Box(model.layer(box.x))}, _Box),
    ],
    ids=["own autocast", "changing buffer", "dataclasses"],
)
def test_what_surrounds_a_layer_does_not_change_the_outputs_error(call, pack):
    model, x, recipes = _Around(call).bfloat16(), torch.randn(32, 32).bfloat16(), ["delayed", "current", "nvfp4"]
    assert compare(model, pack(x), recipes).output == pytest.approx(compare(model.layer, x, recipes).output)


def test_a_loss_that_uses_the_models_parameters_leaves_their_gradients():
    model = torch.nn.Linear(32, 32)
    model.bias.grad = torch.ones(32)
    compare(model, torch.randn(8, 32), ["current"], loss=lambda y: model(y).sum())
    assert model.weight.grad is None
    assert model.bias.grad.eq(1).all()


def test_torchs_encoder_with_padding():
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 1).eval()
    batch = {"src": torch.randn(2, 8, 32), "src_key_padding_mask": torch.arange(8) >= torch.tensor([[8], [5]])}
    assert 0 < compare(model, batch, ["current"]).output["current"] < 0.1
    assert torch.backends.mha.get_fastpath_enabled()
