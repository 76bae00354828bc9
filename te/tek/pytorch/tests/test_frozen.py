"""Frozen weights and `no_grad`: no column copy is made in the forward pass, or kept."""

import functools

import pytest
import torch

import tek.pytorch as te
from tek.common import recipe as recipes
from tek.pytorch.tests.support import WIDTH, assert_same, batch, delayed, inside, make_layer, scaling_state, step
from tek.pytorch.tests.test_model_init import KINDS, build, held_bytes

MODULES = {
    "Linear": functools.partial(te.Linear, WIDTH, WIDTH),
    "parts": functools.partial(te.Linear, WIDTH, WIDTH, parameters_split=("a", "b")),
    "LayerNormMLP": functools.partial(te.LayerNormMLP, WIDTH, WIDTH, activation="swiglu", bias=False),
}


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "identity"])
def test_a_frozen_weight_keeps_nothing_and_gives_the_same_bits(device, kind, module):
    recipe = KINDS[kind]()
    frozen, trained = (build(recipe, device, MODULES[module], enabled=False) for _ in range(2))
    frozen.requires_grad_(False)
    for index in range(3):
        if index == 1:  # so that the scale of the backward pass's moment is not that of the forward pass
            for parameter in (*frozen.parameters(), *trained.parameters()):
                parameter.data.mul_(1.7)
        found, expected = (step(model, recipe, *batch(device, index)) for model in (frozen, trained))
        assert_same(found, {name: expected[name] for name in found})
    saved, x = [], batch(device)[0].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        inside(recipe, frozen)(x)
    assert not [x for x in saved if x.dtype is torch.uint8]
    own = {x.data_ptr() for x in (x, *frozen.parameters())}
    assert module == "LayerNormMLP" or {x.data_ptr() for x in saved} <= own


@pytest.mark.parametrize("part", ["a_weight", "b_weight"])
def test_a_write_before_the_backward_pass_is_refused(device, part):
    layer, (x, grad) = build(delayed(), device, MODULES["parts"], enabled=False).requires_grad_(False), batch(device)
    y = inside(delayed(), layer)(x.requires_grad_())
    layer.get_parameter(part).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(grad)


def test_a_weight_of_inference_mode_gives_its_input_a_gradient(device):
    with torch.inference_mode():
        loaded = make_layer(device).requires_grad_(False)
    assert_same(*(step(layer, delayed(), *batch(device))["x"] for layer in (loaded, make_layer(device))))


def test_a_cached_frozen_weight_keeps_its_scale_and_no_column_copy(device, recipe):
    frozen, trained = make_layer(device).requires_grad_(False), make_layer(device)
    for index, first in enumerate((True, False, False)):
        found, expected = (step(m, recipe, *batch(device, index), is_first_microbatch=first) for m in (frozen, trained))
        assert_same(found["x"], expected["x"])
    assert len(frozen._state._bound[2][0][False].weight._copies) == 1


@pytest.mark.parametrize("way", ["compiled", "checkpoint"])
def test_the_forward_scale_survives_replays_and_recomputing(device, way):
    frozen, trained = make_layer(device).requires_grad_(False), make_layer(device).requires_grad_(False)
    checkpointed = functools.partial(te.checkpoint, frozen, use_reentrant=False)
    forward = torch.compile(frozen, fullgraph=True, backend="aot_eager") if way == "compiled" else checkpointed
    for index in range(6):
        x, grad = batch(device, index)
        for layer in (frozen, trained):
            layer.weight.mul_(1.3)
        found = [
            torch.autograd.grad(inside(delayed(), call)(x.requires_grad_()), x, grad) for call in (forward, trained)
        ]
        assert_same(*found)
    assert_same(scaling_state(frozen), scaling_state(trained))


def _frozen_after_training(layer, run, x):
    run(x).sum().backward()
    layer.requires_grad_(False)
    run(x)


def _frozen_outside_autocast(layer, run, x):
    layer.requires_grad_(False)(x)


def _frozen_then_loaded(layer, run, x):
    state = {name: value.clone() for name, value in layer.state_dict().items()}
    layer.requires_grad_(False)
    run(x)
    layer.load_state_dict(state)


@pytest.mark.parametrize("kind", ["mxfp8", "nvfp4-1d", "hybrid"])
@pytest.mark.parametrize(
    "events",
    [
        _frozen_after_training,
        _frozen_outside_autocast,
        _frozen_then_loaded,
        torch.no_grad()(lambda layer, run, x: run(x)),
        torch.inference_mode()(lambda layer, run, x: run(x)),
        lambda layer, run, x: layer.requires_grad_(False).to("meta").to_empty(device=x.device),
    ],
)
def test_a_stored_weight_takes_one_byte_in_any_order_of_events(device, kind, events):
    recipe = KINDS[kind]()
    layer = build(recipe, device, functools.partial(te.Linear, WIDTH, 256))
    both = held_bytes(layer.weight)
    events(layer, inside(recipe, layer), batch(device)[0])
    assert layer.weight.get_usages() == {"rowwise": True, "columnwise": False}
    assert held_bytes(layer.weight) < min(1.1 * layer.weight.numel(), 0.7 * both)


def test_parts_of_a_stored_weight_have_no_column_copy(device):
    layer = build(recipes.MXFP8BlockScaling(), device, MODULES["parts"])
    assert not (layer.a_weight._has("col") or layer.b_weight._has("col"))


@pytest.mark.parametrize("before", ["trained", "loaded"])
def test_evaluating_changes_no_later_step(device, before):
    recipe = recipes.MXFP8BlockScaling()
    layers = [build(recipe, device) for _ in range(2)]
    for layer in layers:
        step(layer, recipe, *batch(device)) if before == "trained" else layer.load_state_dict(layers[1].state_dict())
    with torch.no_grad():
        inside(recipe, layers[0])(batch(device)[0])
    assert_same(*(step(layer, recipe, *batch(device, 1)) for layer in layers))


@pytest.mark.gpu
def test_the_gated_gemm_reads_a_frozen_weights_copy_too(device):
    make = functools.partial(te.LayerNormMLP, 4096, 4096, activation="swiglu", bias=False)
    frozen, trained = (build(delayed(), device, make, enabled=False) for _ in range(2))
    frozen.fc2_weight.requires_grad_(False)
    x, grad = torch.randn(2, 4096, 4096, dtype=torch.bfloat16, device=device)
    for _ in range(2):
        found, expected = (step(model, delayed(), x, grad) for model in (frozen, trained))
        assert_same(found, {name: expected[name] for name in found})
