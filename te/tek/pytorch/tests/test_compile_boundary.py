"""Quantized tensors into a compiled graph, inside it and out of it."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tek.pytorch as te
from tek.common.recipe import CustomRecipe, DelayedScaling, Float8CurrentScaling
from tek.pytorch.custom_recipes.quantizer_factories import delayed_scaling_factory
from tek.pytorch.tensor.specs import quantizer_for
from tek.pytorch.tests.support import RECIPES, WIDTH, assert_same, batch, delayed, inside, randn, scaling_state
from tek.pytorch.tests.test_compile import _fresh_compiler  # noqa: F401
from tek_kernels.spec import QuantSpec

BOTH = {"fp8_output": True, "fp8_grad": True}


def layers(device, *kinds):
    torch.manual_seed(0)
    return torch.nn.ModuleList(kind(WIDTH, WIDTH, params_dtype=torch.bfloat16, device=device) for kind in kinds)


def described(x):
    """A tensor's values and, if it is quantized, its bytes."""
    if not isinstance(x, te.QuantizedTensor):
        return {"values": x}
    return {"values": x.dequantize().detach(), type(x).__name__: x._arrays("row")}


def assert_equals_eager(make, call, recipe, batches, backend="aot_eager", frames=1, prepare=None, **options):
    counter, found = CompileCounterWithBackend(backend), []
    for wrap in (functools.partial(torch.compile, backend=counter, **{"fullgraph": True, **options}), lambda f: f):
        model, history = make(), []
        forward = inside(recipe, wrap(functools.partial(call, model)))
        for x, grad in batches:
            torch.manual_seed(0)
            x = x.detach().requires_grad_()
            y = forward(prepare(x) if prepare else x)
            dx, *others = torch.autograd.grad(y, [x, *model.parameters()], grad)
            history.append([described(y), described(dx), others, scaling_state(model)])
        found.append(history)
    assert_same(*found)
    assert frames in (None, counter.frame_count)
    return found[0][0]


@pytest.mark.parametrize("name", [*RECIPES, "custom"])
def test_the_output_and_the_gradient_leave_the_graph_quantized(device, name):
    recipe = RECIPES[name]() if name in RECIPES else CustomRecipe(delayed_scaling_factory)
    make, batches = functools.partial(layers, device, te.Linear), [batch(device, index) for index in range(4)]
    y, dx, *_ = assert_equals_eager(make, lambda model, x: model[0](x, **BOTH), recipe, batches)
    assert len(y) == len(dx) == 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_they_pass_between_modules_and_through_torchs_ops_for_any_row_count(device, backend):
    def call(model, x):
        y = model[0](x * 2, **BOTH)
        return model[2](model[1](y.view(-1, 1, WIDTH), **BOTH), fp8_grad=True)[:, 0] * 2

    make = functools.partial(layers, device, te.Linear, te.LayerNormLinear, te.Linear)
    batches = [batch(device, index, rows) for index, rows in enumerate([40, 7, 130])]
    assert_equals_eager(make, call, delayed(), batches, backend, dynamic=True)


@pytest.mark.parametrize(
    "spec",
    [QuantSpec("current"), QuantSpec("block"), QuantSpec("mx"), QuantSpec("nvfp4", "e2m1", hadamard=True)],
    ids=lambda spec: spec.scaling,
)
def test_an_input_may_be_quantized(device, spec):
    make, batches = functools.partial(layers, device, te.LayerNormMLP), [batch(device, index) for index in range(2)]
    call, quantizer = lambda model, x: model[0](x), quantizer_for(spec, device)
    assert_equals_eager(make, call, Float8CurrentScaling(), batches, prepare=quantizer)


def test_a_gradient_may_be_quantized(device):
    (x, grad), quantizer = batch(device), quantizer_for(QuantSpec("current"), device)
    make = functools.partial(layers, device, te.Linear)
    assert_equals_eager(make, lambda model, x: model[0](x) * 2, delayed(), [(x, quantizer(grad))])


def test_attention_takes_and_gives_quantized_tensors(device):
    def make():
        return te.DotProductAttention(2, 32)

    batches = [(randn(16, 2, 2, 32, device=device, seed=i), randn(16, 2, 64, device=device, seed=9)) for i in range(2)]
    recipe, quantizer = DelayedScaling(fp8_dpa=True, amax_history_len=2), quantizer_for(QuantSpec("current"), device)
    y, *_ = assert_equals_eager(
        make, lambda module, x: module(x, x * 2, x * 4, fp8_output=True), recipe, batches, prepare=quantizer
    )
    assert "Float8Tensor" in y


def test_a_write_to_a_quantized_tensor_breaks_the_graph_and_equals_eager(device):
    def call(model, x):
        y = model[0](x, fp8_output=True)
        return y * y.detach().clone().mul_(3)

    make = functools.partial(layers, device, te.Linear)
    assert_equals_eager(make, call, delayed(), [batch(device)], frames=None, fullgraph=False)
