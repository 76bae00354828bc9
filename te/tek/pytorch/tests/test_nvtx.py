"""NVTX ranges: there when asked for, and leaving no trace otherwise."""

import sys

import pytest
import torch

import tek.pytorch as te
from tek.common.recipe import DelayedScaling
from tek.pytorch import nvtx, utils


class Recorder:
    def __init__(self):
        self.stack, self.paths = [], []

    def push(self, name):
        self.stack.append(name)
        self.paths.append(tuple(self.stack))

    def pop(self):
        self.stack.pop()


@pytest.fixture
def recorder(monkeypatch):
    nvtx.disable()
    recorder = Recorder()
    # Plain functions, as the real ones are: torch 2.10 cannot trace a closure that holds a method.
    monkeypatch.setattr(nvtx, "_library", lambda: (lambda name: recorder.push(name), lambda: recorder.pop()))
    yield recorder
    nvtx.disable()


@pytest.fixture
def step(device):
    layer = te.TransformerLayer(64, 128, 2, hidden_dropout=0, attention_dropout=0, params_dtype=torch.bfloat16)
    x, recipe = torch.randn(16, 2, 64, dtype=torch.bfloat16, device=device), DelayedScaling()

    def run():
        with te.autocast(enabled=True, recipe=recipe):
            y = layer(x)
        torch.autograd.grad(y.sum(), list(layer.parameters()))

    return run


def python_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code) if event == "call" else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    return [code for code in calls if "tek" in code.co_filename]


def test_a_layer_that_already_ran_gains_ranges_for_modules_gemms_attention_and_kernels(recorder, step):
    step()
    assert not recorder.paths
    nvtx.enable()
    step()
    assert not recorder.stack
    assert ("tek.TransformerLayer", "tek.MLP forward", "tek.gemm delayed-e4m3 x delayed-e4m3") in recorder.paths
    assert ("tek.MLP backward", "tek.gemm delayed-e5m2 x delayed-e4m3") in recorder.paths
    assert ("tek.MLP backward", "tek.quantize delayed-e5m2") in recorder.paths
    assert {"tek.DotProductAttention", "tek.Attention backward", "tek.scale update"} <= {p[-1] for p in recorder.paths}


def test_a_gemm_outside_autocast_is_named_by_its_type(recorder, device):
    nvtx.enable()
    te.LayerNormMLP(32, 64, params_dtype=torch.bfloat16)(torch.randn(4, 32, dtype=torch.bfloat16, device=device))
    assert ("tek.LayerNormMLP", "tek.MLP forward", "tek.gemm bfloat16") in recorder.paths


def test_a_step_makes_the_same_calls_before_ranges_are_enabled_and_after_they_are_disabled(recorder, step):
    step(), step()
    before = python_calls(step)
    nvtx.enable()
    assert any(code.co_filename == nvtx.__file__ for code in python_calls(step))
    nvtx.disable()
    step()
    assert python_calls(step) == before
    assert not any(code.co_filename == nvtx.__file__ for code in before)


def test_ranges_change_no_result_and_close_after_an_error(recorder, device):
    layer, x = te.Linear(32, 32, name="head"), torch.randn(4, 32, device=device)
    expected = layer(x)
    nvtx.enable()
    nvtx.enable()
    assert torch.equal(layer(x), expected)
    assert recorder.paths == [("tek.Linear head",)]
    with pytest.raises(ValueError):
        layer(x[:, :7])
    assert not recorder.stack


def test_ranges_do_not_break_a_compiled_graph(recorder, device):
    layer, x = te.Linear(32, 32), torch.randn(16, 32, device=device, requires_grad=True)
    nvtx.enable()
    with te.autocast(enabled=True, recipe=DelayedScaling()):
        y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    y.sum().backward()
    assert ("tek.Linear backward", "tek.gemm delayed-e5m2 x delayed-e4m3") in recorder.paths


def test_a_frameworks_own_ranges_follow_the_switch(recorder):
    utils.nvtx_range_push("off")
    utils.nvtx_range_pop()
    nvtx.enable()
    utils.nvtx_range_push("on")
    utils.nvtx_range_pop("on")
    assert (recorder.paths, recorder.stack) == ([("on",)], [])


def test_with_no_nvtx_library_enabling_warns(recorder, monkeypatch):
    monkeypatch.setattr(nvtx, "_library", lambda: None)
    with pytest.warns(UserWarning, match="package nvtx"):
        nvtx.enable()
