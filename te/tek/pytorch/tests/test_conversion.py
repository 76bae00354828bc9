"""`convert` on plain torch models. Hugging Face's are in `tek_validation.outside`."""

import copy
import functools
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import tek.pytorch as te
from tek.pytorch.tests.support import (
    WIDTH,
    assert_same,
    batch,
    delayed,
    inside,
    make_model,
    results,
    scaling_state,
    step,
    train,
)

DATA = Path(__file__).parent / "data"


def plain(device):
    """The weights of `make_model`, in torch's layers."""
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, device=device, dtype=torch.bfloat16) for _ in range(2)))
    model.load_state_dict(dict(make_model(device).named_parameters()))
    return model


def converted(model, **options):
    te.convert(model, **{"min_features": 0, **options})
    return model


def history(model, device, start=0, steps=2):
    return train(model, inside(delayed(), model), [batch(device, index) for index in range(start, start + steps)])


def test_inside_autocast_a_layer_is_teks(device, recipe):
    expected = step(make_model(device), recipe, *batch(device))
    assert_same(step(converted(plain(device)), recipe, *batch(device)), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_outside_autocast_a_layer_is_what_it_was(device, dtype):
    before, after = plain(device).to(dtype), converted(plain(device)).to(dtype)
    x, grad = (one.to(dtype) for one in batch(device))
    assert_same(results(after, after, x, grad), results(before, before, x, grad))
    assert_same(after[0](input=x), before[0](x))


def test_fp32_weights_work_under_torch_autocast(device):
    found = []
    for model in (converted(plain(device)).float(), make_model(device).float()):
        forward = torch.autocast(device.type, torch.bfloat16)(inside(delayed(), model))
        found.append(results(model, forward, *batch(device)))
    assert_same(*found)
    assert (found[0]["y"].dtype, found[0]["0.weight"].dtype) == (torch.bfloat16, torch.float32)


def test_parameters_hooks_modes_and_the_generator_are_kept(device):
    model, seen = plain(device).eval(), []
    model[0].requires_grad_(False)
    model[1].register_forward_hook(lambda *_: seen.append("forward"))
    model[1].weight.register_hook(lambda _: seen.append("gradient"))
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), copy.deepcopy(model.state_dict())
    objects, generator = [*model.modules(), *model.parameters()], torch.get_rng_state()
    converted(model)
    assert list(map(id, objects)) == list(map(id, [*model.modules(), *model.parameters()]))
    assert torch.equal(generator, torch.get_rng_state()) and not model[1].training
    assert isinstance(model[1], nn.Linear) and isinstance(model[1], te.Linear) and not vars(model[1].weight)
    step(model, delayed(), *batch(device))
    optimizer.step()
    assert seen == ["forward", "gradient"]
    assert [name for name, x in model.state_dict().items() if not x.equal(before[name])] == ["1.weight", "1.bias"]


def test_a_shared_layer_and_a_tied_weight_stay_so(device):
    def tied(model):
        model[1].weight = model[0].weight
        return nn.Sequential(*model, model[0])

    model = tied(plain(device))
    assert te.convert(model, min_features=0).converted == ["0", "1"]
    assert_same(step(model, delayed(), *batch(device)), step(tied(make_model(device)), delayed(), *batch(device)))


def test_a_model_on_the_meta_device_gets_its_weights_later(device):
    for load in ("to_empty", "assign"):
        model = converted(plain(device).to("meta"))
        if load == "to_empty":
            model.to_empty(device=device)
        model.load_state_dict(plain(device).state_dict(), assign=load == "assign")
        assert_same(history(model, device), history(make_model(device), device))


def test_a_layer_is_built_and_initialized_as_its_first_class_would():
    layers = []
    for kind in (nn.Linear, type(converted(nn.Linear(4, 4)))):
        torch.manual_seed(0)
        layers.append(kind(8, 4, bias=False))
        layers[-1].reset_parameters()
    assert_same(*(layer.state_dict() for layer in layers))
    assert repr(layers[1]) == "ConvertedLinear(in_features=8, out_features=4, bias=False)"
    layers[1].bias = nn.Parameter(torch.ones(4))
    assert_same(inside(delayed(), layers[1])(torch.zeros(2, 8)), torch.ones(2, 4))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Zeroed(nn.Linear):
    def reset_parameters(self):
        nn.init.zeros_(self.weight)


class Counting(nn.Linear):
    def get_extra_state(self):
        return 1


def test_the_result_says_what_was_left_and_why():
    replaced = nn.Linear(64, 64)
    replaced.forward = torch.relu
    layers = {
        "own forward": (Doubling(64, 64), "Doubling has a forward of its own"),
        "own state": (Counting(64, 64), "extra state"),
        "replaced": (replaced, "has been replaced"),
        "parametrized": (nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)), "parametrized"),
        "lazy": (nn.LazyLinear(64), "UninitializedParameter"),
        "fp64": (nn.Linear(64, 64).double(), "torch.float64"),
        "narrow": (nn.Linear(4096, 16), "16x4096 has a harmonic mean of 31, and min_features is 64"),
    }
    model = nn.ModuleDict({name: layer for name, (layer, _) in layers.items()})
    model.update({"attention": nn.MultiheadAttention(64, 2), "zeroed": Zeroed(64, 64), "oblong": nn.Linear(48, 96)})
    kinds = {name: type(layer) for name, layer in model.named_modules()}
    result = te.convert(model, min_features=64)
    assert [name for name, x in model.named_modules() if type(x) is not kinds[name]] == ["zeroed", "oblong"]
    assert result.converted == ["zeroed", "oblong"] and isinstance(model["zeroed"], Zeroed)
    assert all(words in result.left[name] for name, (_, words) in layers.items()), result
    assert "2 of 10" in str(result) and "left attention.out_proj: its parent reads" in str(result)


def test_by_default_only_large_layers_change():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(1024, 4096), nn.Linear(4096, 8))
    assert te.convert(model).converted == ["0"]
    with pytest.warns(UserWarning, match="changed no layer.*too small"):
        te.convert(model[1])


def blocks():
    layers = nn.ModuleList(nn.ModuleDict({"up": nn.Linear(4, 8), "down": nn.Linear(8, 4)}) for _ in range(11))
    return nn.ModuleDict({"layers": layers, "head": nn.Linear(4, 4)})


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        (lambda _: "head", ["head"]),
        (lambda _: "layers.1", ["layers.1.up", "layers.1.down"]),
        (lambda _: ("10.up", "layers.[12].d*"), ["layers.1.down", "layers.2.down", "layers.10.up"]),
        (lambda model: [model.head, model.layers[0]], ["layers.0.up", "layers.0.down", "head"]),
        (lambda _: nn.ModuleList, [f"layers.{index}.{name}" for index in range(11) for name in ("up", "down")]),
        (lambda model: model.layers[-1:], ["layers.10.up", "layers.10.down"]),
        (lambda _: lambda name, layer: layer.in_features == layer.out_features, ["head"]),
    ],
    ids=["name", "block", "patterns", "modules", "class", "slice", "function"],
)
def test_skip(skip, left):
    model = blocks()
    assert te.convert(model, skip=skip(model), min_features=0).left == dict.fromkeys(left, "chosen by skip")
    assert [name for name, layer in model.named_modules() if type(layer) is nn.Linear] == left


@pytest.mark.parametrize(
    "options",
    [
        {"skip": ["head", "lm_head"]},
        {"skip": nn.Linear(4, 4)},
        {"skip": 3},
        {"min_features": -1},
        {"min_features": float("nan")},
        {"min_features": "64"},
        {"recipe": "delayed"},
        {"extra_state": "no"},
        {"model": {}},
    ],
    ids=str,
)
def test_a_bad_argument_is_named_and_changes_nothing(options):
    model = blocks()
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} .*accepted"):
        te.convert(**{"model": model, "min_features": 0, **options})
    assert not any(isinstance(layer, te.Linear) for layer in model.modules())


def test_converting_again_adds_layers_and_keeps_scales(device):
    model = converted(plain(device), skip="1")
    history(model, device)
    before = scaling_state(model)
    assert te.convert(model, min_features=0, extra_state=True).converted == ["0", "1"]
    assert_same(scaling_state(model), before)
    assert {"0._extra_state", "1._extra_state"} < model.state_dict().keys()


def test_converting_again_keeps_the_keys_and_says_what_skip_cannot_undo(device):
    model = converted(plain(device), extra_state=True)
    with pytest.warns(UserWarning, match="skip chooses 1, which is tek's already"):
        converted(model, skip="1", recipe=delayed())
    assert {"0._extra_state", "1._extra_state"} < model.state_dict().keys()
    assert "0._extra_state" not in converted(model, extra_state=False).state_dict()


@pytest.mark.parametrize("holder", [nn.ModuleList, lambda layers: nn.ModuleDict({"first": layers[0]})])
def test_a_recipe_is_refused_for_a_container_that_is_never_called(holder):
    model = holder([layer := nn.Linear(4, 4)])
    with pytest.raises(ValueError, match="recipe is given for a Module(List|Dict).*accepted"):
        converted(model, recipe=delayed())
    assert not isinstance(layer, te.Linear)
    assert te.convert(model, min_features=0).converted and isinstance(layer, te.Linear)


def test_with_a_recipe_the_model_quantizes_while_it_trains(device):
    model = converted(converted(plain(device), recipe=te.get_default_recipe()), recipe=delayed())
    batches = [batch(device, index) for index in range(2)]
    for one in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert_same(train(one, one, batches), history(make_model(device), device))
    original = plain(device)
    original.load_state_dict(model.state_dict())
    assert_same(model.eval()(batches[0][0]), original(batches[0][0]))


def test_a_recipe_applies_whatever_has_become_of_the_last_one(device):
    for wrapped in (False, True):
        model = converted(plain(device), recipe=te.get_default_recipe())
        model.forward = functools.partial(model.forward) if wrapped else model.forward.__wrapped__
        converted(model, recipe=delayed())
        batches = [batch(device, index) for index in range(2)]
        assert_same(train(model, model, batches), history(make_model(device), device))


def test_data_parallel_is_refused_a_model_with_a_recipe():
    with pytest.raises(RuntimeError, match="DataParallel.*accepted: DDP"):
        converted(nn.Linear(4, 4), recipe=delayed())._replicate_for_data_parallel()


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("loads_keys", [False, True])
@pytest.mark.parametrize(("saves_keys", "store"), [(False, through_torch), (True, through_safetensors)])
def test_delayed_scaling_resumes_bit_for_bit(device, saves_keys, store, loads_keys):
    first, second = (converted(plain(device), extra_state=keys) for keys in (saves_keys, loads_keys))
    history(first, device)
    second.load_state_dict(store(first.state_dict()))
    assert_same(history(second, device, 2), history(first, device, 2))


def test_checkpoints_pass_between_converted_and_plain_models(device):
    model, original = converted(plain(device)), plain(device)
    history(model, device)
    original.load_state_dict(through_torch(model.state_dict()))
    assert_same(original.state_dict(), model.state_dict())
    for keys in (False, True):
        fresh = converted(plain(device), extra_state=keys)
        fresh.load_state_dict(original.state_dict())
        assert_same(dict(fresh.named_parameters()), dict(original.named_parameters()))


def test_copies_take_the_scales_and_share_nothing(device):
    model = converted(plain(device))
    history(model, device)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    expected = history(model, device, 2)
    for one in copies:
        assert_same(history(one, device, 2), expected)


def test_the_stored_sample_loads():
    """A pickled layer and its state dict, after one step whose input was all 2."""
    sample = torch.load(DATA / "converted_v1.pt", weights_only=False)
    layer = converted(nn.Linear(4, 2))
    layer.load_state_dict(sample["state_dict"])
    for one in (layer, sample["layer"]):
        assert one.fp8_meta["scaling_fwd"].scale[0] == 448 / 2
    assert_same(*(inside(delayed(), one)(torch.ones(4)) for one in (layer, sample["layer"])))


@pytest.mark.full
def test_transformers_is_not_imported():
    program = "import sys, torch, tek.pytorch as te; te.convert(torch.nn.Linear(4, 4), min_features=0)"
    subprocess.run([sys.executable, "-c", program + "; sys.exit('transformers' in sys.modules)"], check=True)
