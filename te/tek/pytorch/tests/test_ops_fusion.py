"""The built-in fusions against the modules, and extra inputs and outputs."""

import functools

import pytest
import torch

import tek.pytorch as te
from tek.common.recipe import CustomRecipe
from tek.pytorch import ops, runner
from tek.pytorch.custom_recipes.quantizer_factories import current_scaling_factory, delayed_scaling_factory
from tek.pytorch.gemm import Gemm
from tek.pytorch.tests.ops_support import Gate, apart, filled, make_mlp, nodes
from tek.pytorch.tests.support import RECIPES, WIDTH, assert_same, batch, delayed, inside, randn, results, step, train
from tek.pytorch.unquantized import PlainGemm

CUSTOM = {"custom": current_scaling_factory, "custom delayed": delayed_scaling_factory}
MODES = {
    "unquantized": lambda: None,
    **RECIPES,
    **{name: functools.partial(CustomRecipe, factory) for name, factory in CUSTOM.items()},
    "high-precision backward": functools.partial(RECIPES["current"], backward_override="high_precision"),
}


def under(recipe, function):
    return function if recipe is None else inside(recipe, function)


def values(history):
    """Outputs and gradients by position, since ops and modules name their parameters differently."""
    return [[x for name, x in found.items() if "scaling_" not in name] for found in history]


@pytest.fixture
def launches(monkeypatch):
    """Every kernel program and GEMM that runs."""
    log = []

    def logged(label, function):
        return lambda *arguments: log.append(label(*arguments)) or function(*arguments)

    def initialize(program, *args, original=runner.Program.__init__, **kwargs):
        original(program, *args, **kwargs)
        program.call = logged(lambda *_: program.label, program.call)

    monkeypatch.setattr(runner.Program, "__init__", initialize)
    for kind in (Gemm, PlainGemm):
        monkeypatch.setattr(kind, "multiply", logged(lambda _, a, b, shape, k, *rest: (shape, k), kind.multiply))
    runner.clear_cache()
    yield log
    runner.clear_cache()


def compare(launches, recipe, model, module, batches):
    found = []
    for side in (model, module):
        launches.clear()
        history = values(train(side, under(recipe, side), batches))
        # Without kernels, each record's scales are updated by a call of its own.
        found.append((history, [x for x in launches if torch.cuda.is_available() or "delayed_update" not in str(x)]))
    assert_same(found[0][0], found[1][0])
    assert found[0][1] == found[1][1] != []


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bias, norm, activation", [(False, "RMSNorm", "SwiGLU"), (True, "LayerNorm", "GELU")])
def test_an_mlp_launches_what_the_module_does_and_gives_its_bits(device, launches, mode, bias, norm, activation):
    options = {"normalization": norm, "activation": activation.lower(), "zero_centered_gamma": True, "bias": bias}
    module = filled(te.LayerNormMLP(WIDTH, WIDTH, params_dtype=torch.bfloat16, device=device, **options))
    batches = [batch(device, index) for index in range(3 if "delayed" in mode else 1)]
    compare(launches, MODES[mode](), make_mlp(device, bias, norm, activation), module, batches)


@pytest.mark.gpu
def test_a_large_mlp_launches_the_gated_gemm_as_the_module_does(device, launches):
    place = {"dtype": torch.bfloat16, "device": device}
    linears = ops.BasicLinear(1024, 8192, **place), ops.BasicLinear(4096, 1024, **place)
    model = filled(ops.Sequential(ops.RMSNorm(1024, **place), linears[0], ops.SwiGLU(), linears[1]))
    options = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "params_dtype": torch.bfloat16}
    module = filled(te.LayerNormMLP(1024, 4096, device=device, **options))
    compare(launches, delayed(), model, module, [[randn(8448, 1024, device=device, seed=i) for i in (0, 1)]] * 2)
    assert any("gated gemm" in str(x).lower() for x in launches) == (te.get_device_compute_capability() == (9, 0))


@pytest.mark.parametrize("mode", ["unquantized", "delayed", "nvfp4"])
def test_a_norm_and_a_linear_layer_are_the_modules(device, launches, mode):
    place, batches = {"params_dtype": torch.bfloat16, "device": device}, [batch(device, 0), batch(device, 1)]
    linear = functools.partial(ops.Linear, WIDTH, WIDTH, dtype=torch.bfloat16, device=device)
    model = filled(ops.Sequential(te.LayerNorm(WIDTH, **place), linear()))
    compare(launches, MODES[mode](), model, filled(te.LayerNormLinear(WIDTH, WIDTH, **place)), batches)
    if mode != "unquantized":
        compare(launches, MODES[mode](), filled(linear()), filled(te.Linear(WIDTH, WIDTH, **place)), batches)


def test_quantized_weights_are_the_modules(device, launches, recipe):
    with te.quantized_model_init(recipe=recipe):
        model = make_mlp(device)
        options = {"normalization": "RMSNorm", "activation": "swiglu", "zero_centered_gamma": True}
        module = te.LayerNormMLP(WIDTH, WIDTH, params_dtype=torch.bfloat16, device=device, **options)
    for side in (model, module):
        with torch.no_grad():  # delayed scaling remembers the weights that were first drawn
            for layer in side.modules():
                getattr(layer, "reset_fp8_meta_tensors", lambda: None)()
        filled(side)
    assert type(model[1].weight) is type(module.fc1_weight) and isinstance(model[1].weight, te.QuantizedTensor)
    compare(launches, recipe, model, module, [batch(device)])


def named(channel, to_caller=False):
    branch = ops.MakeExtraOutput().set_extra_output_channel(0, channel, output_to_caller=to_caller)
    return branch, ops.AddExtraInput().set_extra_input_channel(0, channel)


def gradients(model, forward, *inputs):
    """Of a loss in which each output has its own weights."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = forward(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = sum((y * randn(*y.shape, device=y.device, seed=70 + i).float()).sum() for i, y in enumerate(outputs))
    return *outputs, *torch.autograd.grad(loss, [*inputs, *model.parameters()])


def assert_alike(model, reference, *inputs):
    got, want = gradients(model, model, *inputs), gradients(model, reference, *inputs)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.fixture
def x(device):
    return randn(3, 5, WIDTH, device=device, dtype=torch.float32)


@pytest.mark.claim("te-2.19", 3320)
@pytest.mark.parametrize("to_caller", [False, True])
@pytest.mark.parametrize("norm", ["LayerNorm", None])
def test_a_residual_through_a_channel_joins_the_mlps_node(device, x, norm, to_caller):
    inner, (branch, add) = make_mlp(device, norm=norm, dtype=torch.float32), named("residual", to_caller)
    model = ops.Sequential(branch, *inner, add)
    assert_alike(model, lambda x: (x + apart(inner)(x), x)[: 1 + to_caller], x)
    assert nodes(model(x)[0] if to_caller else model(x)) == ["MLP"]


@pytest.mark.claim("te-2.19", 3320)
def test_a_channel_feeds_several_ops_and_skips_the_callers_inputs(device, x):
    gate = Gate().set_extra_input_channel(0, "a").set_extra_output_channel(0, "b", output_to_caller=False)
    model = ops.Sequential(named("a")[0], ops.AddExtraInput(), gate, ops.MakeExtraOutput(), named("b")[1])
    model.extend([named("a")[1], torch.nn.Tanh(), ops.AddExtraInput()])

    def reference(x, first, last):
        y = x + first
        return (y * x + (y + x) + x).tanh() + last, y.argmax(-1), y * x

    assert_alike(model, reference, x, x.roll(1), x.roll(2))
    gate.set_extra_output_channel(0, "b")
    assert len(model(x, x, x)) == 4
    gate.set_extra_input_channel(0, None)
    assert_same(model(x, x, torch.zeros_like(x), x)[1], 2 * x)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: named("a")[::-1], "has channel 'a'"),
        (lambda: (named("a")[0], torch.nn.ReLU(), named("a")[1]), "has channel 'a'"),
        (lambda: (named("a")[0], *named("a")), "two producers"),
        (lambda: named(""), "channel is ''"),
    ],
)
def test_a_channel_needs_one_earlier_producer(x, build, message):
    with pytest.raises(ValueError, match=message):
        ops.Sequential(*build())(x)


@pytest.mark.parametrize("whole", [False, True], ids=["norm and linear", "mlp"])
def test_branches_around_the_norm_are_fused(device, x, whole):
    norm, *rest = make_mlp(device, dtype=torch.float32)[: 4 if whole else 2]
    model = ops.Sequential(ops.MakeExtraOutput(), norm, ops.MakeExtraOutput(), *rest)
    assert_alike(model, lambda x: (apart(rest)(norm(x)), x, norm(x)), x)
    assert {node for y in model(x.requires_grad_()) for node in nodes(y)} == {"MLP" if whole else "NormLinear"}


@pytest.mark.parametrize("shape", [(3, 5, WIDTH), (WIDTH,)], ids=["by the gemm", "broadcast"])
def test_a_residual_is_added_after_a_linear_op_or_an_mlp(device, x, shape):
    inner, extra = make_mlp(device, dtype=torch.float32), randn(*shape, device=device, seed=4, dtype=torch.float32)
    for model in (inner[3:], inner):
        assert_alike(model + [ops.AddExtraInput()], lambda x, extra, model=model: apart(model)(x) + extra, x, extra)
    assert (nodes((inner[3:] + [ops.AddExtraInput()])(x, extra)) == ["Linear"]) == (len(shape) == 3)


CHANGES = {
    "type": lambda model: model.half(),
    "eps": lambda model: setattr(model[0], "eps", 0.5),
    "limit": lambda model: setattr(model[2], "limit", 0.1),
    "thawed": lambda model: model[3].weight.requires_grad_(),
    "shape": lambda model: [setattr(p, "data", p.data[:16]) for p in model[3].parameters()],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_followed(device, change):
    used, fresh = (make_mlp(device, activation="ClampedSwiGLU") for _ in range(2))
    for model in (used, fresh):
        model[3].weight.requires_grad_(False)
    x, grad = batch(device)
    step(used, RECIPES["current"](), x, grad)
    for model in (used, fresh):
        CHANGES[change](model)
    x, grad = x.to(used[1].weight.dtype), grad[:, : len(used[3].weight)].to(used[1].weight.dtype)
    assert_same(*(step(model, RECIPES["current"](), x, grad) for model in (used, fresh)))


def test_parameters_of_mixed_types_are_not_fused(device):
    model, given = make_mlp(device), batch(device)
    model[0].float()
    assert_same(step(model, RECIPES["current"](), *given), step(apart(model), RECIPES["current"](), *given))


@pytest.mark.parametrize("frozen", [("0", "1"), ("1", "3"), ("0", "3"), ("0", "1", "3")])
def test_frozen_ops_leave_the_other_gradients_as_they_were(device, frozen):
    model, (x, grad) = make_mlp(device), batch(device)
    forward = inside(RECIPES["current"](), model)
    expected = results(model, forward, x, grad)
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    model.zero_grad()
    assert (y := forward(x)).requires_grad == (len(frozen) < 3)
    if y.requires_grad:
        y.backward(grad)
    for name, parameter in model.named_parameters():
        assert_same(parameter.grad, None if name[0] in frozen else expected[name])


@pytest.mark.parametrize("part", [slice(None), slice(3, None)], ids=["mlp", "linear"])
def test_gradients_accumulate_into_main_grad(device, part):
    model, recipe = make_mlp(device, dtype=torch.float32, accumulate_into_main_grad=True)[part], RECIPES["current"]()
    given = [x.float() for x in batch(device)]
    expected = step(make_mlp(device, dtype=torch.float32)[part], recipe, *given)
    weights = {name: weight for name, weight in model.named_parameters() if weight.dim() == 2}
    for weight in weights.values():
        weight.main_grad = torch.ones_like(weight)
    found = step(model, recipe, *given)
    for name, weight in weights.items():
        assert found.pop(name) is None
        torch.testing.assert_close(weight.main_grad, 1 + expected.pop(name))
    assert_same(found, expected)
