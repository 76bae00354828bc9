"""`torch.compile(fullgraph=True)` gives what eager mode gives, bit for bit, and compiles once."""

import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tek.pytorch as te
from tek.common.recipe import Float8CurrentScaling, MXFP8BlockScaling
from tek.pytorch.tests.support import (
    RECIPES,
    assert_same,
    batch,
    delayed,
    inside,
    make_layer,
    make_model,
    results,
    scaling_state,
    train,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def counter():
    return CompileCounterWithBackend("aot_eager")


def assert_trains_as_eager(device, recipe, backend, where, rows, **options):
    batches = [batch(device, index, count) for index, count in enumerate(rows)]
    eager, model = make_model(device), make_model(device)
    compiled = functools.partial(torch.compile, fullgraph=True, backend=backend, **options)
    forward = inside(recipe, compiled(model)) if where == "outside" else compiled(inside(recipe, model))
    assert_same(train(model, forward, batches), train(eager, inside(recipe, eager), batches))
    return model


@pytest.mark.parametrize("where", ["outside", "inside"])
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_delayed_scaling_equals_eager_over_ten_steps(device, backend, where):
    counter = CompileCounterWithBackend(backend)
    model = assert_trains_as_eager(device, delayed(), counter, where, [32] * 10)
    assert counter.frame_count == 1
    for layer in model:
        assert (layer.fp8_meta["scaling_fwd"].scale[:2] != 1).all()
        assert layer.fp8_meta["scaling_bwd"].scale[0] != 1


@pytest.mark.parametrize("where", ["outside", "inside"])
@pytest.mark.parametrize("name", [name for name in RECIPES if name != "delayed"])
def test_other_recipes_equal_eager(device, counter, name, where):
    assert_trains_as_eager(device, RECIPES[name](), counter, where, [32] * 2)
    assert counter.frame_count == 1


def test_one_graph_serves_every_row_count(device, counter, recipe):
    assert_trains_as_eager(device, recipe, counter, "outside", [40, 7, 130, 64, 257], dynamic=True)
    assert counter.frame_count == 1


def test_inductor_takes_a_changing_row_count(device):
    counter = CompileCounterWithBackend("inductor")
    assert_trains_as_eager(device, delayed(), counter, "inside", [32, 7, 130, 257])
    assert counter.frame_count == 2  # the first size, then any size


def test_one_graph_serves_every_layer(device, counter):
    def chain(layers, call):
        return inside(delayed(), lambda x: functools.reduce(lambda y, layer: call(layer, y), layers, x))

    batches = [batch(device, index) for index in range(3)]
    eager, model = make_model(device, 10), make_model(device, 10)
    call = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend=counter)
    assert_same(train(model, chain(model, call), batches), train(eager, inside(delayed(), eager), batches))
    assert counter.frame_count == 1


def test_a_compiled_model_follows_the_recipe_that_is_active(device, counter):
    eager, model = make_model(device), make_model(device)
    compiled, (x, grad) = torch.compile(model, fullgraph=True, backend=counter), batch(device)
    for recipe in [delayed(), MXFP8BlockScaling(), None] * 2:
        context = te.autocast(recipe is not None, recipe=recipe)
        assert_same(results(model, context(compiled.forward), x, grad), results(eager, context(eager.forward), x, grad))
    assert counter.frame_count == 3


def test_changing_a_recipe_reaches_a_compiled_autocast(device, counter):
    recipe, layers = delayed(), (make_layer(device), make_layer(device))
    forwards = torch.compile(inside(recipe, layers[0]), fullgraph=True, backend=counter), inside(recipe, layers[1])
    for index, recipe.margin in enumerate((0, 3)):
        assert_same(*(results(*pair, *batch(device, index)) for pair in zip(layers, forwards, strict=True)))


@pytest.mark.parametrize(
    "make",
    [te.autocast, lambda: te.autocast(recipe=Float8CurrentScaling()), te.fp8_autocast],
    ids=["default", "new", "old"],
)
@pytest.mark.filterwarnings("ignore:fp8_autocast is deprecated")
def test_autocast_may_be_built_in_compiled_code(device, counter, make):
    def forward(layer, x):
        with make():
            return layer(x)

    layer, eager = make_layer(device), make_layer(device)
    compiled = functools.partial(torch.compile(forward, fullgraph=True, backend=counter), layer)
    batches = [batch(device, index) for index in range(2)]
    assert_same(train(layer, compiled, batches), train(eager, functools.partial(forward, eager), batches))
    assert counter.frame_count == 1


def test_a_layer_called_twice_on_one_input_is_not_merged_or_reordered(device):
    def twice(layer):
        return inside(delayed(), lambda x: layer(x) + layer(layer(x)))

    layer, eager = make_layer(device), make_layer(device)
    compiled = torch.compile(twice(layer), fullgraph=True, backend="aot_eager")
    for index in range(3):
        actual, expected = (
            results(*pair, *batch(device, index)) for pair in ((layer, compiled), (eager, twice(eager)))
        )
        assert_same(actual, expected)


def test_the_cached_weight_works_in_compiled_code(device, counter):
    layer, eager = make_layer(device), make_layer(device)
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for index, first in enumerate((True, False, False, True, False)):
        actual, expected = (
            train(module, functools.partial(inside(delayed(), call), is_first_microbatch=first), [batch(device, index)])
            for module, call in ((layer, compiled), (eager, eager))
        )
        assert_same(actual, expected)
    assert counter.frame_count == 2


@pytest.mark.parametrize("override", ["high_precision", "dequantized"])
def test_backward_override_equals_eager(device, counter, override):
    assert_trains_as_eager(device, Float8CurrentScaling(backward_override=override), counter, "outside", [32])


def test_compiled_inference_advances_nothing(device, counter):
    layer, eager, (x, _) = make_layer(device), make_layer(device), batch(device)
    with torch.no_grad():
        compiled = torch.compile(inside(delayed(), layer), fullgraph=True, backend=counter)
        assert_same(compiled(x), inside(delayed(), eager)(x))
    assert_same(scaling_state(layer), scaling_state(eager))
    assert (layer.fp8_meta["scaling_fwd"].scale == 1).all()


def test_a_graph_break_inside_autocast_changes_nothing(device):
    def broken(model):
        def forward(x):
            with te.autocast(recipe=recipe):
                y = model[0](x)
                torch._dynamo.graph_break()
                return model[1](y)

        return forward

    recipe, model, eager = delayed(), make_model(device), make_model(device)
    batches = [batch(device, index) for index in range(3)]
    compiled = torch.compile(broken(model), backend="aot_eager")
    assert_same(train(model, compiled, batches), train(eager, broken(eager), batches))
