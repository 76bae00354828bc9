"""The features that change what a layer computes, and users' own."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tek.pytorch as te
from tek.debug.features.disable_fp8_gemm import DisableFP8GEMM
from tek.debug.features.fake_quant import fake_quantize
from tek.debug.features.per_tensor_scaling import per_tensor_cast
from tek.debug.pytorch.debug_state import TEDebugState
from tek.pytorch.constants import DType
from tek.pytorch.tests.support import RECIPES, WIDTH, assert_same, batch, inside, make_layer, randn, results, step

RESULTS = {"fprop": "y", "dgrad": "x", "wgrad": "weight"}
OPERANDS = ["activation", "weight", "gradient"]
current = RECIPES["current"]


def assert_exact(actual, expected):
    """Within one rounding to BF16, which is a sixteenth of FP8's."""
    assert (actual.double() - expected).norm() < 2**-8 * expected.norm()


def products(x, weight, grad):
    x, weight, grad = x.double(), weight.double(), grad.double()
    return {"y": x @ weight.T, "x": grad @ weight, "weight": grad.T @ x}


@pytest.mark.parametrize("gemm", RESULTS)
def test_one_gemm_is_switched_off_and_the_others_are_as_they_were(session, device, recipe, gemm):
    (x, grad), name = batch(device, rows=40), RESULTS[gemm]
    quantized = step(make_layer(device, bias=False), recipe, x, grad)
    session.start(DisableQuantizationGEMM={"gemms": [gemm]})
    found = step(layer := make_layer(device, bias=False), recipe, x, grad)
    assert_exact(found.pop(name), products(x, layer.weight, grad)[name])
    quantized.pop(name)
    assert_same(found, quantized)


def test_only_the_chosen_layer_is_switched_off(session, device, recipe):
    mlp, (x, grad) = te.LayerNormMLP(WIDTH, WIDTH, device=device, name="mlp").bfloat16(), batch(device)
    plain, other = results(mlp, mlp, x, grad), step(make_layer(device, name="other"), recipe, x, grad)
    session.start("mlp", DisableQuantizationLayer={})
    found = step(mlp, recipe, x, grad)
    assert_same({name: found[name] for name in plain}, plain)
    assert_same(step(make_layer(device, name="other"), recipe, x, grad), other)


def test_a_cached_weight_serves_the_backward_gemm_alone(session, device):
    layer, (x, grad) = make_layer(device), batch(device)
    expected = step(layer, RECIPES["mxfp8"](), x, grad)["x"]
    session.start(DisableQuantizationGEMM={"gemms": ["fprop"]})
    for first in (True, False):
        assert_same(step(layer, RECIPES["mxfp8"](), x, grad, is_first_microbatch=first)["x"], expected)


@pytest.mark.parametrize(("feature", "keys"), [("DisableFP8GEMM", {"gemms": ["fprop"]}), ("DisableFP8Layer", {})])
def test_old_names_work_and_warn_when_they_are_used(session, device, recwarn, feature, keys):
    session.start(**{feature: keys})
    assert not [warning for warning in recwarn if "DisableFP8" in str(warning.message)]
    layer, (x, grad) = make_layer(device, bias=False), batch(device)
    with pytest.warns(DeprecationWarning, match=f"{feature} is deprecated: use DisableQuantization"):
        assert_exact(step(layer, current(), x, grad)["y"], products(x, layer.weight, grad)["y"])
    with pytest.warns(DeprecationWarning):
        DisableFP8GEMM()


@pytest.mark.parametrize("name", ["FP8E4M3", "FP8E5M2", "MXFP8E4M3", "MXFP8E5M2"])
def test_fake_quantize_rounds_as_the_format_does(device, name):
    x, kind = randn(8, WIDTH, device=device, dtype=torch.float32), name[-4:].lower()
    kind, largest = (ml_dtypes.float8_e4m3fn, 448) if kind == "e4m3" else (ml_dtypes.float8_e5m2, 57344)
    blocks = x.cpu().numpy().reshape((-1, 32) if name.startswith("MX") else (1, -1))
    scale = np.float32(largest) / np.abs(blocks).max(1, keepdims=True)
    scale = 2 ** np.floor(np.log2(scale)) if name.startswith("MX") else scale
    expected = torch.tensor((blocks * scale).astype(kind).astype(np.float32) / scale, device=device).view(x.shape)
    torch.testing.assert_close(fake_quantize(x, name), expected)
    assert fake_quantize(x, name, out=(out := torch.empty_like(x))) is None
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("quantized", [False, True])
def test_fake_quantization_reaches_the_listed_tensors_of_the_listed_gemms(session, device, quantized):
    layer, (x, grad) = make_layer(device, bias=False), batch(device)
    forward = inside(current(), layer) if quantized else layer
    usual = results(layer, forward, x, grad)
    fprop = {"gemm": "fprop", "tensors": ["activation"], "quant_format": "MXFP8E5M2"}
    dgrad = {"gemm": "dgrad", "tensors_struct": [{"tensor": "weight", "quant_format": "FP8E4M3"}]}
    session.start(FakeQuant={"gemms_struct": [fprop, dgrad]})
    found, weight = results(layer, forward, x, grad), layer.weight.detach()
    assert_exact(found["y"], products(fake_quantize(x, "MXFP8E5M2"), weight, grad)["y"])
    assert_exact(found["x"], products(x, fake_quantize(weight, "FP8E4M3"), grad)["x"])
    torch.testing.assert_close(found["weight"], usual["weight"])


def test_a_changed_weight_gradient_is_added_to_main_grad(session, device):
    layer, (x, grad) = make_layer(device, fuse_wgrad_accumulation=True), batch(device)
    layer.weight.main_grad = torch.ones(WIDTH, WIDTH, device=device)
    session.start(FakeQuant={"gemms": ["wgrad"], "tensors": ["wgrad"], "quant_format": "MXFP8E5M2"})
    layer(x).backward(grad)
    exact = products(x, layer.weight, grad)["weight"].float()
    assert (layer.weight.main_grad - 1 - fake_quantize(exact, "MXFP8E5M2")).norm() < 0.01 * exact.norm()
    assert (layer.weight.main_grad - 1 - exact).norm() > 0.03 * exact.norm()


def test_per_tensor_scaling_of_everything_is_current_scaling(session, device):
    x, grad = batch(device, 3)
    expected = step(make_layer(device), current(), x, grad)
    session.start(PerTensorScaling={"gemms": list(RESULTS), "tensors": OPERANDS})
    found = step(make_layer(device), RECIPES["delayed"](), x, grad)
    assert_same({name: found[name] for name in expected}, expected)


def test_per_tensor_scaling_of_one_operand_mixes_with_blocks(session, device):
    session.start(PerTensorScaling={"gemms": ["fprop"], "tensors": ["activation"]})
    layer, (x, grad) = make_layer(device, bias=False), batch(device)
    rounded = per_tensor_cast(x, DType.kFloat8E4M3).float(), fake_quantize(layer.weight.detach(), "MXFP8E4M3")
    assert_exact(step(layer, RECIPES["mxfp8"](), x, grad)["y"], products(*rounded, grad)["y"])


def test_the_calls_can_be_made_directly(session):
    session.start("attention", FakeQuant={"gemms": ["dgrad"], "tensors": ["weight"], "quant_format": "FP8E5M2"})
    calls = session.api.transformer_engine
    assert calls.fp8_gemm_enabled("attention", gemm="dgrad", iteration=0) == (False, None)
    assert calls.fp8_gemm_enabled("attention", gemm="fprop", iteration=0) == (True, None)
    assert calls.fp8_gemm_enabled("mlp", gemm="dgrad", iteration=0) == (True, None)
    with pytest.raises(ValueError, match="gemm is 'forward'"):
        calls.fp8_gemm_enabled("mlp", gemm="forward", iteration=0)
    session.step()
    assert TEDebugState.debug_enabled and TEDebugState.get_iteration() == 1


FEATURE = """
from nvdlfw_inspect.logging import MetricLogger
from nvdlfw_inspect.registry import Registry, api_method
from tek.debug.features.api import TEConfigAPIMapper

@Registry.register_feature(namespace="transformer_engine")
class Own(TEConfigAPIMapper):
    @api_method
    def modify_tensor_enabled(self, config, layer_name, gemm, tensor_name, iteration):
        return iteration == 1

    @api_method
    def modify_tensor(self, config, layer_name, tensor, default_quantizer):
        return %s

    @api_method
    def inspect_tensor_postquantize_enabled(self, config, layer_name, gemm, tensor_name, iteration):
        return True, None

    @api_method
    def inspect_tensor_postquantize(self, config, layer_name, tensor_name, tensor, iteration, rowwise):
        MetricLogger.log_scalar(f"{type(tensor).__name__} {rowwise}", tensor.abs().max().item(), iteration)
"""


def start_own(session, tmp_path, result):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/own.py").write_text(FEATURE % result)
    session.start(folders=[str(tmp_path / "own")], Own={"gemms": ["fprop"], "tensors": ["activation"], "factor": 2})


def test_a_users_feature_gets_its_keys_and_the_layers_quantizer(session, device, tmp_path):
    start_own(session, tmp_path, "default_quantizer(tensor * config['factor'])")
    layer, x = make_layer(device, bias=False), torch.ones(32, WIDTH, dtype=torch.bfloat16, device=device)
    layer.weight.data.fill_(1)
    for iteration, factor in enumerate((1, 2, 1)):
        with te.autocast(recipe=RECIPES["delayed"](margin=2)):
            assert layer(x).unique().item() == WIDTH * factor
        assert layer.fp8_meta["scaling_fwd"].amax_history[-1, 0] == factor
        assert session.logged["Float8Tensor True", iteration] == factor
        assert session.logged["Float8Tensor False", iteration] == 1
        session.step()


@pytest.mark.parametrize(("result", "error"), [("tensor[1:]", ValueError), ("None", TypeError)])
def test_a_wrong_result_of_a_users_feature_reaches_no_kernel(session, device, tmp_path, result, error):
    start_own(session, tmp_path, result)
    session.step()
    with pytest.raises(error, match="modify_tensor returned .* for activation; accepted"):
        make_layer(device)(batch(device)[0])
