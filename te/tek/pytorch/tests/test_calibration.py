"""Calibration, and `FP8GlobalStateManager`."""

import pytest
import torch

import tek.pytorch as te
from tek.pytorch.quantization import FP8GlobalStateManager as Manager
from tek.pytorch.tests.support import (
    RECIPES,
    WIDTH,
    assert_near,
    assert_same,
    batch,
    delayed,
    inside,
    make_layer,
    results,
    scaling_state,
    unquantized,
)


def calibrating(function, recipe=None):
    return te.autocast(enabled=False, calibrating=True, recipe=recipe or delayed())(lambda x: function(x))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_scales_follow_the_largest_of_all_batches(device, mode):
    layer, inputs = make_layer(device), [batch(device, index)[0] * 1000 for index in (3, 0, 1, 2, 4, 0)]
    with mode():
        for x in (*inputs, inputs[0] * torch.inf, inputs[0][:0]):
            calibrating(layer)(x)
    amaxes = torch.stack([inputs[0].abs().max(), layer.weight.detach().abs().max()]).float()
    assert_same(layer.fp8_meta["scaling_fwd"].scale[:2], torch.tensor(448.0, device=device) / amaxes)
    served = make_layer(device)
    served.load_state_dict(layer.state_dict())
    with torch.no_grad():  # where scales stay, and one of 1 would saturate
        y = inside(delayed(), served)(inputs[0])
    assert_near({"y": y}, {"y": unquantized(layer, inputs[0], y)["y"]}, delayed())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_transformer_layer_computes_unquantized_and_sees_every_gemm(device, dtype):
    layer = te.TransformerLayer(
        WIDTH, WIDTH, 2, hidden_dropout=0, attention_dropout=0, params_dtype=dtype, device=device
    )
    x, grad = (tensor.view(16, 2, WIDTH).to(dtype) for tensor in batch(device))
    expected, found = results(layer, layer, x, grad), results(layer, calibrating(layer, delayed(fp8_dpa=True)), x, grad)
    assert_same({name: found[name] for name in expected}, expected)
    scales = torch.cat([x for name, x in scaling_state(layer).items() if name.endswith("fwd.scale")])
    assert (scales.view(-1, 3)[:, :2] != 1).sum() == 8


def test_a_recipe_without_state_has_nothing_to_calibrate(device):
    layer, (x, _) = make_layer(device), batch(device)
    assert_same(calibrating(layer, RECIPES["current"]())(x), layer(x))
    assert not scaling_state(layer)


def test_the_manager_reports_what_is_switched_on():
    def report():
        state = Manager.quantization_state
        return state.fp8_enabled, state.fp8_calibration, state.autocast_depth, Manager.is_first_fp8_module()

    assert report() == (False, False, 0, False)
    with te.autocast(recipe=delayed(margin=2)):
        assert [report(), report()] == [(True, False, 1, True), (True, False, 1, False)]
        saved = Manager.get_autocast_state()
        with te.autocast(False, True, delayed()):
            assert report() == (False, True, 2, False)
            Manager.set_autocast_state(saved)
            assert Manager.is_fp8_enabled() and Manager.get_fp8_recipe().margin == 2
    with te.quantized_model_init(recipe=RECIPES["mxfp8"]()):
        assert Manager.with_fp8_parameters() and Manager.get_fp8_recipe().mxfp8()
    key = Manager.get_key_in_buffer(False, delayed(), None)
    assert Manager.split_key_in_buffer(key) == (False, Manager.get_unique_autocast_key(delayed()))


def test_the_manager_can_put_off_an_update_and_lend_old_scales(device):
    layer, twin, (x, _) = make_layer(device), make_layer(device), batch(device, 3)
    Manager.autocast_enter(True, fp8_recipe=delayed(), _graph=True)
    y = layer(x)
    Manager.copy_forward_fp8_meta_tensors_for_recompute(layer.fp8_meta)
    Manager.autocast_exit(True, True)
    assert (layer.fp8_meta["scaling_fwd"].scale == 1).all()
    Manager.reduce_and_update_fp8_tensors()
    Manager.get_old_fp8_meta_tensors_for_recompute(layer.fp8_meta)
    with torch.no_grad():
        assert_same(inside(delayed(), layer)(x), y)
    Manager.restore_fp8_meta_tensors(layer.fp8_meta)
    inside(delayed(), twin)(x)
    assert_same(scaling_state(layer), scaling_state(twin))
