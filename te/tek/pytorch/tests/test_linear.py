"""`Linear`'s options, its life as a module, and its refusals."""

import contextlib
import copy
import io
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

import tek.pytorch as te
from tek.common.recipe import DelayedScaling, Float8CurrentScaling
from tek.pytorch import casting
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
    step,
    unquantized,
)

STATELESS = [name for name in RECIPES if name != "delayed"]


def test_outside_autocast_it_is_torchs_linear(device):
    layer, (x, _) = make_layer(device), batch(device)
    with te.autocast(recipe=delayed()), te.autocast(enabled=False):
        assert_same(layer(x), functional.linear(x, layer.weight, layer.bias))
    assert layer.state_dict()["_extra_state"].numel() == 0


def test_parameters_start_as_in_te(device):
    layer = te.Linear(256, 512, device=device)
    assert list(layer.state_dict()) == ["weight", "bias", "_extra_state"]
    assert layer.weight.std().item() == pytest.approx(0.023, rel=0.02)
    assert not layer.bias.any()
    without = te.Linear(16, 16, bias=False, device=device)
    assert list(without.state_dict()) == ["weight", "_extra_state"]
    assert without.bias.shape == (0,)


def test_init_method_runs_inside_the_rng_tracker(device):
    events = []

    class Tracker:
        @contextlib.contextmanager
        def fork(self, name):
            events.append(name)
            yield
            events.append("left")

    def init(weight):
        events.append(tuple(weight.fill_(2).shape))

    layer = te.Linear(16, 32, get_rng_state_tracker=Tracker, rng_tracker_name="a", init_method=init, device=device)
    assert events == ["a", (32, 16), "left"]
    assert (layer.weight == 2).all()


def test_split_parameters_act_as_one_weight(device, recipe):
    split, whole = make_layer(device, parameters_split={"query_": 48, "key": 16}), make_layer(device)
    assert list(split.state_dict()) == ["query_weight", "key_weight", "query_bias", "key_bias", "_extra_state"]
    whole.load_state_dict(
        {n: torch.cat([getattr(split, p + n) for p in ("query_", "key_")]) for n in ("weight", "bias")}
    )
    actual, expected = step(split, recipe, *batch(device)), step(whole, recipe, *batch(device))
    for name in ("weight", "bias"):
        actual[name] = torch.cat([actual.pop(f"query_{name}"), actual.pop(f"key_{name}")])
    assert_same(actual, expected)


def test_return_bias_leaves_the_bias_to_the_caller(device, recipe):
    layer, (x, _) = make_layer(device, return_bias=True), batch(device)
    y, bias = inside(recipe, layer)(x)
    assert_same(y, inside(recipe, make_layer(device, bias=False))(x))
    assert bias is layer.bias


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_other_float_types_work(device, recipe, dtype):
    layer, (x, grad) = make_layer(device, dtype=dtype), (tensor.to(dtype) for tensor in batch(device))
    actual = step(layer, recipe, x, grad)
    assert {actual[name].dtype for name in ("y", "x", "weight", "bias")} == {dtype}
    assert_near(actual, unquantized(layer, x, grad), recipe)


def test_torch_autocast_sets_the_output_type(device, recipe):
    layer, (x, grad) = make_layer(device, dtype=torch.float32), batch(device)
    actual = results(layer, torch.autocast(device.type, torch.bfloat16)(inside(recipe, layer)), x, grad)
    assert [actual[name].dtype for name in ("y", "x", "weight", "bias")] == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert_near(actual, unquantized(layer, x, grad), recipe)


@pytest.mark.parametrize("rows", [32, 5])
def test_the_output_may_be_changed_in_place(device, recipe, rows):
    x, grad = batch(device, rows=rows)
    found = []
    for activation in (torch.relu_, torch.relu):
        layer = make_layer(device)
        torch.manual_seed(0)
        found.append(results(layer, lambda x, f=activation, m=layer: f(inside(recipe, m)(x)), x, grad))
    assert_same(*found)


@pytest.mark.parametrize("name", STATELESS)
def test_high_precision_backward_uses_the_original_operands(device, name):
    layer, (x, grad) = make_layer(device), batch(device)
    actual = step(layer, RECIPES[name](backward_override="high_precision"), x, grad)
    assert_same(actual["y"], step(layer, RECIPES[name](), x, grad)["y"])
    assert_same([actual["x"], actual["weight"]], [grad @ layer.weight, grad.T @ x])
    torch.testing.assert_close(actual["bias"], grad.sum(0))


@pytest.mark.parametrize("name", STATELESS)
def test_dequantized_backward_uses_the_forward_operands(device, name):
    e4m3, row = te.DType.kFloat8E4M3, {"rowwise": True, "columnwise": False}
    quantizers = {
        "current": [te.Float8CurrentScalingQuantizer(e4m3, device, **row)] * 2,
        "block": [te.Float8BlockQuantizer(e4m3, block_scaling_dim=dim, **row) for dim in (1, 2)],
        "mxfp8": [te.MXFP8Quantizer(e4m3, **row)] * 2,
        "nvfp4": [te.NVFP4Quantizer(with_2d_quantization=square, **row) for square in (False, True)],
    }[name]
    layer, (x, grad) = make_layer(device), batch(device, rows=21)
    actual = step(layer, RECIPES[name](backward_override="dequantized"), x, grad)
    x, weight = (quantize(t.detach()).dequantize() for quantize, t in zip(quantizers, (x, layer.weight), strict=True))
    assert_same([actual["x"], actual["weight"]], [grad @ weight, grad.T @ x])


def test_fp8_output_and_fp8_grad_are_quantized_tensors(device, recipe):
    layer, twin, (x, grad) = make_layer(device), make_layer(device), batch(device)
    y = inside(recipe, layer)(x.requires_grad_(), fp8_output=True, fp8_grad=True)
    torch.manual_seed(0)
    dx, dw = torch.autograd.grad(y, (x, layer.weight), grad)
    expected = step(twin, recipe, x, grad)
    assert isinstance(y, te.QuantizedTensor) and isinstance(dx, te.QuantizedTensor)
    assert_near({"y": y.dequantize(), "x": dx.dequantize()}, {name: expected[name] for name in ("y", "x")}, recipe)
    assert_same(dw, expected["weight"])
    if recipe.delayed():
        assert layer.fp8_meta["scaling_fwd"].amax_history[-1, 2] == expected["y"].abs().max()
        assert layer.fp8_meta["scaling_bwd"].amax_history[-1, 1] == expected["x"].abs().max()


def test_writing_to_an_fp8_output_leaves_the_scaling_state_alone(device):
    layer = make_layer(device)
    y = inside(delayed(), layer)(batch(device)[0], fp8_output=True).detach()
    before = scaling_state(layer)
    y.mul_(2)
    assert_same(scaling_state(layer), before)


def test_quantized_inputs_and_gradients_count_as_their_values(device, recipe):
    def run(convert):
        model = torch.nn.ModuleList([make_layer(device), make_layer(device, seed=1)])

        def forward(x):
            y = model[0](x, fp8_output=True)
            y.register_hook(convert)
            return model[1](convert(y), fp8_grad=True)

        torch.manual_seed(0)
        return results(model, inside(recipe, forward), *batch(device))

    assert_same(run(lambda tensor: tensor), run(lambda tensor: tensor.dequantize()))


@pytest.mark.parametrize(
    ("x_needs", "weight_needs", "grad_mode"), [(True, False, True), (False, True, True), (True, True, False)]
)
def test_column_copies_are_made_only_for_gradients(device, recipe, monkeypatch, x_needs, weight_needs, grad_mode):
    layer, (x, grad), columns = make_layer(device), batch(device), []
    cast = casting.Caster.cast
    monkeypatch.setattr(casting.Caster, "cast", lambda self, *args: columns.append(args[4]) or cast(self, *args))
    layer.requires_grad_(weight_needs)
    with torch.set_grad_enabled(grad_mode):
        y = inside(recipe, layer)(x.requires_grad_(x_needs), is_first_microbatch=True)
    assert columns == [weight_needs and grad_mode, False]
    if grad_mode:
        (saved,) = [saved for saved in y.grad_fn.saved_tensors if saved is not None]
        assert saved.dtype is torch.uint8 or saved is layer.weight
        torch.manual_seed(0)
        y.backward(grad)
        name, leaf = ("x", x) if x_needs else ("weight", layer.weight)
        assert_same(leaf.grad, step(make_layer(device), recipe, x, grad)[name])


def test_only_the_bias_may_need_a_gradient(device, recipe):
    layer, (x, grad) = make_layer(device), batch(device)
    layer.weight.requires_grad_(False)
    inside(recipe, layer)(x).backward(grad)
    torch.testing.assert_close(layer.bias.grad, grad.sum(0))


def test_a_second_derivative_is_refused(device):
    layer, (x, _) = make_layer(device), batch(device)
    (dx,) = torch.autograd.grad(inside(delayed(), layer)(x.requires_grad_()).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dx.sum().backward()


def through_torch_save(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), through_torch_save])
def test_a_copy_continues_alike_and_apart(device, recipe, clone):
    layer = make_layer(device)
    step(layer, recipe, *batch(device), is_first_microbatch=True)
    twin = clone(layer)
    expected = [step(layer, recipe, *batch(device, index)) for index in (1, 2)]
    assert_same([step(twin, recipe, *batch(device, index)) for index in (1, 2)], expected)
    assert len(pickle.dumps(layer)) < 2 * layer.weight.nbytes  # none of the buffers that layers share


def test_state_follows_the_module_through_to(device, recipe):
    layer, twin = make_layer(device), make_layer(device)
    for module in (layer, twin):
        step(module, recipe, *batch(device))
    layer.to("cpu", torch.float32)
    with torch.no_grad():  # zeros add nothing to the next amax
        assert inside(recipe, layer)(torch.zeros(1, WIDTH)).dtype == torch.float32
    layer.to(device, torch.bfloat16)
    assert_same(step(layer, recipe, *batch(device, 1)), step(twin, recipe, *batch(device, 1)))


@pytest.mark.parametrize("how", ["to_empty", "assign"])
def test_a_meta_layer_takes_a_checkpoint(device, recipe, how):
    trained = make_layer(device)
    step(trained, recipe, *batch(device))
    with torch.device("meta"):
        layer = te.Linear(WIDTH, WIDTH, params_dtype=torch.bfloat16)
        y = inside(recipe, layer)(torch.empty(3, 5, WIDTH, dtype=torch.bfloat16))
    assert layer.weight.is_meta and y.is_meta and y.shape == (3, 5, WIDTH)
    if how == "to_empty":
        layer.to_empty(device=device)
    layer.load_state_dict(copy.deepcopy(trained.state_dict()), assign=how == "assign")
    assert_same(step(layer, recipe, *batch(device, 1)), step(trained, recipe, *batch(device, 1)))


def test_a_meta_layer_is_initialized_by_reset_parameters(device):
    layer = te.Linear(WIDTH, WIDTH, init_method=torch.nn.init.ones_, device="meta").to_empty(device=device)
    layer.reset_parameters()
    assert (layer.weight == 1).all() and not layer.bias.any()


WITHOUT_A_GPU = """
import sys, pytest, torch, tek.pytorch as te
layer, other = te.Linear(16, 16), te.Linear(16, 16)
with te.autocast():
    layer(torch.ones(1, 16)).sum().backward()
other.load_state_dict(layer.state_dict())
assert other.weight.device.type == "cpu" and other.fp8_meta["scaling_fwd"].scale[0] == 448
assert te.is_fp8_available(return_reason=True) == (False, "FP8 needs sm_89 or later, and there is no GPU")
assert not {"jax", "torch._dynamo"} & set(sys.modules)
with pytest.raises(RuntimeError, match="device is 'cuda', but torch sees no GPU; accepted: 'cpu'"):
    te.Linear(16, 16, device="cuda")
"""


def test_with_no_gpu_everything_runs_on_the_cpu():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", WITHOUT_A_GPU], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"in_features": 0}, ValueError),
        ({"out_features": 2.5}, ValueError),
        ({"params_dtype": torch.float64}, TypeError),
        ({"parallel_mode": "rows"}, ValueError),
        ({"parameters_split": ("a", "b", "c")}, ValueError),
        ({"parameters_split": {"a": 8, "a_": 8}}, ValueError),
        ({"parameters_split": {"a": 8.5, "b": 7.5}}, ValueError),
        ({"parameters_split": "ab"}, ValueError),
        ({"parameters_split": 2}, ValueError),
        ({"init_method": "normal"}, TypeError),
        ({"get_rng_state_tracker": 1}, TypeError),
        ({"tp_size": 0, "parallel_mode": "row"}, ValueError),
    ],
    ids=str,
)
def test_a_wrong_option_is_named(options, error):
    name, value = next(iter(options.items()))
    with pytest.raises(error, match="; accepted: ") as raised:
        te.Linear(**{"in_features": 16, "out_features": 16, "device": "cpu"} | options)
    assert str(raised.value).startswith(f"{name} is {value!r}")


WRONG_CALLS = {
    "width": (lambda x: (x[:, 1:],), ValueError, r"inp has shape \(32, 63\); accepted: \(\.\.\., 64\)"),
    "scalar": (lambda x: (x[0, 0],), ValueError, r"inp has shape \(\); accepted"),
    "mixed types": (lambda x: (x.float(),), TypeError, "inp has type torch.float32; accepted.*torch.bfloat16"),
    "integers": (lambda x: (x.long(),), TypeError, "inp has type torch.int64.*accepted: torch.float32"),
    "device": (lambda x: (x.to("meta"),), ValueError, "inp is on meta; accepted: (cpu|cuda:0)"),
    "list": (lambda x: (x.tolist(),), TypeError, "inp is a list; accepted: a torch.Tensor"),
    "flag": (lambda x: (x, "yes"), TypeError, "is_first_microbatch is 'yes'; accepted: None, True, False"),
}


@pytest.mark.parametrize(("arguments", "error", "message"), WRONG_CALLS.values(), ids=WRONG_CALLS)
def test_a_wrong_call_is_named_and_changes_nothing(device, recipe, arguments, error, message):
    layer, twin = make_layer(device), make_layer(device)
    for module in (layer, twin):
        step(module, recipe, *batch(device), is_first_microbatch=True)
    for context in (te.autocast(recipe=recipe), te.autocast(recipe=DelayedScaling()), contextlib.nullcontext()):
        with pytest.raises(error, match=message), context:
            layer(*arguments(batch(device, 3)[0]))
    assert_same(*(step(module, recipe, *batch(device, 1), is_first_microbatch=False) for module in (layer, twin)))


def changed(recipe, **attributes):
    vars(recipe).update(attributes)
    return recipe


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"enabled": DelayedScaling()}, TypeError, "enabled is DelayedScaling.*accepted: True or False"),
        ({"recipe": "delayed"}, TypeError, "recipe is 'delayed'; accepted: an instance of DelayedScaling"),
        ({"recipe": DelayedScaling}, TypeError, "recipe is <class.*accepted: an instance of"),
        ({"recipe": changed(DelayedScaling(), amax_history_len=0)}, ValueError, "amax_history_len is 0; accepted"),
        ({"recipe": changed(DelayedScaling(), margin=[1])}, ValueError, r"margin is \[1\]; accepted"),
        ({"recipe": changed(Float8CurrentScaling(), fp8_quant_fwd_inp=1)}, ValueError, "fp8_quant_fwd_inp is 1; acc"),
        ({"amax_reduction_group": [0, 1]}, TypeError, r"amax_reduction_group is \[0, 1\]; accepted"),
        ({"calibrating": "yes"}, TypeError, "calibrating is 'yes'; accepted: True or False"),
    ],
)
def test_a_wrong_autocast_is_named_and_never_entered(device, options, error, message):
    layer, (x, _) = make_layer(device), batch(device)
    with pytest.raises(error, match=message), te.autocast(**options):
        pytest.fail("it was entered")
    assert_same(layer(x), functional.linear(x, layer.weight, layer.bias))
