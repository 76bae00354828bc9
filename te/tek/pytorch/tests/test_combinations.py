"""Graphs, checkpoints, offload and calibration, around each kind of layer, weight and recipe."""

import functools

import pytest
import torch
import torch.utils.checkpoint

import tek.pytorch as te
from tek.common.recipe import CustomRecipe
from tek.pytorch.tests import recorder
from tek.pytorch.tests.support import RECIPES, WIDTH, assert_same, batch, delayed, inside, make_layer, results, train

pytestmark = pytest.mark.full


class Wrapped(torch.nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def mlp(device, dtype=torch.bfloat16):
    return te.LayerNormMLP(WIDTH, WIDTH, params_dtype=dtype, device=device)


def fusible(device):
    place, ops = {"dtype": torch.bfloat16, "device": device}, te.ops
    first = ops.LayerNorm(WIDTH, **place), ops.Linear(WIDTH, 2 * WIDTH, **place), ops.SwiGLU()
    return ops.Sequential(*first, ops.Dropout(0.25), ops.Linear(WIDTH, WIDTH, **place))


def stored(name, device):
    with te.quantized_model_init(recipe=RECIPES[name]()):
        return mlp(device)


def mixed_precision(device):
    call = torch.autocast(device.type, torch.bfloat16)(lambda x, first, second: second(first(x)))
    return Wrapped(call, mlp(device, torch.float32), torch.nn.Linear(WIDTH, WIDTH, device=device))


def boundaries(device):
    layers = make_layer(device), make_layer(device, seed=1)
    return Wrapped(lambda x, first, second: second(first(x, fp8_output=True), fp8_grad=True), *layers)


def attention(device):
    module = te.MultiheadAttention(WIDTH, 2, params_dtype=torch.bfloat16, device=device)
    return Wrapped(lambda x, module: module(x.view(16, 2, WIDTH)).view(x.shape), module)


def factory(role):
    if role and role.tensor_type == "weight":
        return te.MXFP8Quantizer(te.DType.kFloat8E4M3)
    return te.DelayedScalingRequest(amax_history_len=4)


MODELS = {
    "ops": (fusible, delayed),
    "stored": (functools.partial(stored, "delayed"), delayed),
    "mixed-precision": (mixed_precision, delayed),
    "boundaries": (boundaries, delayed),
    "stored-mxfp8": (functools.partial(stored, "mxfp8"), RECIPES["mxfp8"]),
    "custom": (mlp, lambda: CustomRecipe(qfactory=factory)),
    "fp8-attention": (attention, lambda: delayed(fp8_dpa=True)),
}


def graphed(model, recipe, x, cached=False):
    te.make_graphed_callables(model, (x,), 1, enabled=True, recipe=recipe, cache_quantized_params=cached)
    return lambda x: model(x, is_first_microbatch=cached or None).clone()


def offloaded(function):
    context, synchronize = te.get_cpu_offload_context(True, 1, 2)
    return lambda x: synchronize(context(torch.clone)(synchronize(context(lambda x: function(x))(x))))


WAYS = {
    "graphed": graphed,
    "graphed-cached": functools.partial(graphed, cached=True),
    "reentrant": lambda model, *_: functools.partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=True),
    "recomputed": lambda model, *_: functools.partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=False),
    "offloaded": lambda model, *_: offloaded(model),
    "offloaded-recomputed": lambda model, *_: offloaded(functools.partial(te.checkpoint, model, use_reentrant=False)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", MODELS)
def test_training_equals_eager_training(device, monkeypatch, kind, way):
    recorder.stand_in(monkeypatch)
    (build, recipe), batches, found = MODELS[kind], [batch(device, index) for index in range(3)], []
    for wrap in (WAYS[way], lambda model, *_: model):
        torch.manual_seed(0)
        model = build(device)
        forward = wrap(model, recipe(), batches[0][0].clone().requires_grad_())
        found.append(train(model, inside(recipe(), forward), batches))
    assert_same(*found)


@pytest.mark.parametrize("kind", list(MODELS)[:4])
def test_calibration_changes_no_result(device, kind):
    model, found = MODELS[kind][0](device), []
    for calibrating in (False, True):
        torch.manual_seed(0)
        with te.autocast(False, calibrating, delayed()):
            step = results(model, model, *batch(device))
        found.append({name: x for name, x in step.items() if "scaling" not in name})
    assert_same(*found)
    assert all(x.fp8_meta["scaling_fwd"].scale[0] != 1 for x in model.modules() if hasattr(x, "weight_names"))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("late", [True, False])
def test_a_weight_in_two_checkpoints_overwrites_main_grad_once(device, reentrant, late):
    def run(call):
        layer = make_layer(device, fuse_wgrad_accumulation=True, delay_wgrad_compute=late)
        layer.weight.main_grad = torch.ones_like(layer.weight, dtype=torch.float32)
        first = functools.partial(call, layer, is_first_microbatch=True)
        found = results(layer, inside(delayed(), lambda x: first(first(x))), *batch(device))
        layer.backward_dw()
        layer.backward_dw()
        return found, layer.weight.main_grad

    assert_same(run(functools.partial(te.checkpoint, use_reentrant=reentrant)), run(torch.nn.Module.__call__))
