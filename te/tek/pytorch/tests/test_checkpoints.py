"""State dicts: resuming, TE's and tek's stored `_extra_state`, and payloads that must be refused."""

import copy
import io
import os
import pickle
import pickletools
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import tek.pytorch as te
from tek.common import recipe as recipes
from tek.pytorch.tests.support import (
    WIDTH,
    assert_same,
    batch,
    delayed,
    inside,
    make_layer,
    make_model,
    scaling_state,
    step,
    train,
)

TE_RECIPES = "transformer_engine.common.recipe"


def through_torch_save(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("store", [through_torch_save, through_safetensors])
def test_a_resumed_run_continues_bit_for_bit(device, recipe, store):
    batches, model = [batch(device, index) for index in range(8)], make_model(device)
    train(model, inside(recipe, model), batches[:5])
    resumed = make_model(device)
    resumed.load_state_dict(store(model.state_dict()))
    assert_same(*(train(module, inside(recipe, module), batches[5:]) for module in (resumed, model)))
    assert bool(model.state_dict()["0._extra_state"].numel()) == recipe.delayed()


def test_loading_rewinds_a_model_that_has_moved_on(device):
    layer = make_layer(device)
    step(layer, delayed(), *batch(device))
    saved, expected = copy.deepcopy(layer.state_dict()), step(layer, delayed(), *batch(device, 1))
    layer.load_state_dict(saved)
    assert_same(step(layer, delayed(), *batch(device, 1)), expected)


def test_state_dicts_pass_to_and_from_torchs_linear(device):
    model, theirs = make_model(device, 1), torch.nn.Sequential(torch.nn.Linear(64, 64, dtype=torch.bfloat16))
    assert theirs.load_state_dict(make_model(device, 1).state_dict(), strict=False).unexpected_keys == [
        "0._extra_state"
    ]
    theirs[0].reset_parameters()
    model.load_state_dict(theirs.state_dict())
    assert_same(model[0].weight.cpu(), theirs[0].weight)
    with pytest.raises(RuntimeError, match='Missing key.*"0.bias"'):
        model.load_state_dict({"0.weight": theirs[0].weight})


def as_payload(data):
    return torch.tensor(list(data), dtype=torch.uint8)


def as_bytes(payload):
    return payload.numpy().tobytes()


@pytest.fixture
def layer(device):
    """One that has state to lose."""
    layer = make_layer(device)
    step(layer, delayed(), *batch(device))
    return layer


STATELESS = [None, b"", pickle.dumps(None), pickle.dumps({"recipe": recipes.Float8BlockScaling()})]


@pytest.mark.parametrize("data", STATELESS, ids=["None", "empty", "pickled None", "stateless recipe"])
def test_a_payload_without_state_changes_nothing(layer, data):
    before = scaling_state(layer)
    layer.load_state_dict(layer.state_dict() | {"_extra_state": None if data is None else as_payload(data)})
    assert_same(scaling_state(layer), before)


@pytest.fixture(scope="module")
def recorded():
    """What Transformer Engine 2.19.0 saved after five steps."""
    return safetensors.torch.load(
        (resources.files("tek_validation.suites") / "data/fp8_delayed.safetensors").read_bytes()
    )


def test_tes_checkpoint_loads_with_its_scales(device, recorded):
    layer = te.Linear(64, 32, device=device)
    weights = {name: recorded[f"state/{name}"] for name in ("weight", "bias")}
    layer.load_state_dict(weights | {"_extra_state": recorded["final/_extra_state"]})
    assert layer.fp8_meta["recipe"] == recipes.DelayedScaling(amax_history_len=3)
    for side in ("fwd", "bwd"):
        for name in ("scale", "amax_history"):
            assert_same(getattr(layer.fp8_meta[f"scaling_{side}"], name).cpu(), recorded[f"want/{name}_{side}"])


class AsTE(pickle.Unpickler):
    """Plain unpickling, in which only TE's module has the recipes."""

    def find_class(self, module, name):
        assert not module.startswith("tek")
        return super().find_class(recipes.__name__ if module == TE_RECIPES else module, name)


def unpickled(payload):
    return AsTE(io.BytesIO(as_bytes(payload))).load()


def test_tek_writes_what_te_wrote_and_a_version(device, recorded):
    layer = te.Linear(64, 32, device=device)
    layer.set_extra_state(recorded["final/_extra_state"])
    ours, theirs = unpickled(layer.get_extra_state()), unpickled(recorded["final/_extra_state"])
    assert ours.pop("tek_version") == 1
    del theirs["recipe"]._cached_repr
    assert vars(ours.pop("recipe")) == vars(theirs.pop("recipe"))
    assert ours.pop("extra_fp8_variables") == theirs.pop("extra_fp8_variables")
    assert_same(ours, theirs)

    def opcodes(payload):
        return {opcode.name for opcode, _, _ in pickletools.genops(as_bytes(payload))}

    assert opcodes(layer.get_extra_state()) <= opcodes(recorded["final/_extra_state"])


def test_a_checkpoint_of_version_1_still_loads(device):
    """Never write this file again: it stands for those that users have stored. A new version gets a file of its own."""
    layer = te.Linear(4, 2, device=device)
    layer.load_state_dict(safetensors.torch.load_file(Path(__file__).parent / "data/linear_v1.safetensors"))
    assert layer.weight.tolist() == [[1, 2, 3, 4], [-5, -6, -7, 0]] and layer.bias.tolist() == [0.5, -0.5]
    assert layer.fp8_meta["recipe"] == recipes.DelayedScaling(margin=1, amax_history_len=3)
    assert {name: value.tolist() for name, value in scaling_state(layer).items()} == {
        ".scaling_fwd.scale": [56, 32, 1],
        ".scaling_fwd.amax_history": [[0, 0, 0], [4, 7, 0], [2, 7, 0]],
        ".scaling_bwd.scale": [57344, 1],
        ".scaling_bwd.amax_history": [[0, 0], [0.25, 0], [0.5, 0]],
    }


def test_any_accepted_recipe_can_be_saved_and_read_back(device):
    options = {"margin": np.float32(0.5), "amax_history_len": np.int64(2), "reduce_amax": np.False_}
    algorithms = {
        "amax_compute_algo": lambda history: history[0],
        "scaling_factor_compute_algo": lambda a, s, *_: s + a,
    }
    layer, other = make_layer(device), make_layer(device)
    step(layer, recipes.DelayedScaling(**options, **algorithms), *batch(device))
    other.load_state_dict(layer.state_dict())
    assert other.fp8_meta["recipe"] == recipes.DelayedScaling(**options)
    assert_same(scaling_state(other), scaling_state(layer))


def assert_refused(layer, payload, message):
    """The error names the entry, and neither the weights nor the scales change."""
    before = [layer.weight.clone(), scaling_state(layer)]
    state = {"0.weight": torch.zeros_like(layer.weight), "0.bias": layer.bias, "0._extra_state": payload}
    with pytest.raises(RuntimeError, match=r"^0\._extra_state .*" + message):
        torch.nn.Sequential(layer).load_state_dict(state)
    assert_same([layer.weight, scaling_state(layer)], before)


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def edited(layer, **entries):
    saved = unpickled(layer.get_extra_state()) | entries
    return as_payload(pickle.dumps({key: value for key, value in saved.items() if value is not None}))


@pytest.mark.parametrize("place", ["whole", "entry", "recipe", "tensor"])
def test_a_pickle_that_names_anything_else_is_refused_unrun(layer, tmp_path, place):
    call = Call(os.mkdir, str(tmp_path / "ran"))
    recipe = delayed()
    recipe.margin = call
    torch.save(call, inner := io.BytesIO(), _use_new_zipfile_serialization=False)
    payload = {
        "whole": as_payload(pickle.dumps(call)),
        "entry": edited(layer, extra_fp8_variables=call),
        "recipe": edited(layer, recipe=recipe),
        "tensor": edited(layer, scale_fwd=Call(torch.storage._load_from_bytes, inner.getvalue())),
    }[place]
    assert_refused(layer, payload, "accepted: recipes and tensors only")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name",
    ["builtins\ngetattr", "torch\nload", f"{TE_RECIPES}\nos", f"{TE_RECIPES}\nDelayedScaling.__init__", "this\ns"],
)
def test_no_other_name_is_even_looked_up(layer, capsys, name):
    assert_refused(layer, as_payload(f"c{name}\n.".encode()), "names " + name.replace("\n", "."))
    assert not capsys.readouterr().out  # as importing `this` would print


def test_a_pickle_cannot_alter_the_formats_that_it_names(layer):
    hybrid = pickle.dumps(recipes.Format.HYBRID, protocol=2)[:-1]
    attributes = pickle.dumps({"planted": 1}, protocol=2)[2:-1]
    assert_refused(layer, as_payload(hybrid + attributes + pickle.BUILD + pickle.STOP), "cannot be read")
    assert not hasattr(recipes.Format.HYBRID, "planted")


def bad_recipe():
    recipe = delayed()
    recipe.amax_history_len = -1
    return recipe


DAMAGED = {
    "later version": ({"tek_version": 2}, "has tek_version 2; accepted: up to 1"),
    "missing entry": ({"scale_bwd": None}, "lacks the entry 'scale_bwd'"),
    "two GEMMs": ({"scale_fwd": torch.ones(6)}, r"scale_fwd is not a tensor of shape \[3\]"),
    "lengths differ": ({"amax_history_bwd": torch.ones(5, 2)}, r"amax_history_bwd is not a tensor of shape \[4, 2\]"),
    "no history": ({"amax_history_fwd": torch.ones(0, 3)}, "history has 0 entries"),
    "huge history": ({"amax_history_fwd": torch.ones(1, 3).expand(1 << 40, 3)}, "holds a tensor of shape"),
    "list": ({"scale_fwd": [1.0] * 3}, "scale_fwd is not a tensor"),
    "other type": ({"scale_fwd": torch.ones(3).double()}, "DoubleStorage, not float32"),
    "not a recipe": ({"recipe": "delayed"}, "its recipe is not a recipe"),
    "bad recipe": ({"recipe": bad_recipe()}, "amax_history_len is -1"),
}


@pytest.mark.parametrize(("entries", "message"), DAMAGED.values(), ids=DAMAGED)
def test_wrong_contents_are_refused(layer, entries, message):
    assert_refused(layer, edited(layer, **entries), message)


def test_a_wrong_container_is_refused(layer):
    payload = layer.get_extra_state()
    for wrong in (payload.bfloat16(), payload[None], io.BytesIO(as_bytes(payload)), {"scale_fwd": 1}):
        assert_refused(layer, wrong, "accepted: None or a 1-D uint8 tensor")
    assert_refused(layer, payload.to("meta"), "is on the meta device")
    assert_refused(layer, as_payload(pickle.dumps([1])), "holds a list, not a dict")
    assert_refused(layer, payload[:1].expand(1 << 30), "accepted: at most")


def test_a_payload_cut_anywhere_is_refused(layer):
    payload = layer.get_extra_state()
    for length in range(1, len(payload), 29):
        assert_refused(layer, payload[:length], "cannot be read")


def test_a_changed_byte_is_refused_or_gives_well_formed_state():
    """The format has no checksum, so a changed number cannot be noticed."""
    layer, refused = make_layer("cpu"), 0
    step(layer, delayed(), *batch("cpu"))
    good, expected = layer.get_extra_state(), scaling_state(layer)
    for index in range(0, len(good), 5):
        payload = good.clone()
        payload[index] ^= 1 << index % 8
        try:
            layer.set_extra_state(payload)
        except RuntimeError as error:
            refused += 1
            assert str(error).startswith("_extra_state ")
            assert_same(scaling_state(layer), expected)
        else:
            assert [x.shape for x in scaling_state(layer).values()] == [x.shape for x in expected.values()]
            layer.set_extra_state(good)
    assert refused > len(good) // 10


def test_a_subclass_may_wrap_the_extra_state(device):
    class Wrapping(te.Linear):
        def get_extra_state(self):
            return {"inner": super().get_extra_state()}

        def set_extra_state(self, state):
            super().set_extra_state(state["inner"])

    trained, fresh = (Wrapping(WIDTH, WIDTH, params_dtype=torch.bfloat16, device=device) for _ in range(2))
    step(trained, delayed(), *batch(device))
    fresh.load_state_dict(trained.state_dict())
    assert_same(scaling_state(fresh), scaling_state(trained))


def test_a_load_hook_may_replace_the_payload(device):
    trained, fresh = make_layer(device), make_layer(device, seed=1)
    step(trained, delayed(), *batch(device))
    payloads = {"older": trained.get_extra_state()}
    fresh.register_load_state_dict_pre_hook(
        lambda _, state, *rest: state.update(_extra_state=payloads[state["_extra_state"]])
    )
    fresh.load_state_dict({**trained.state_dict(), "_extra_state": "older"})
    assert_same(scaling_state(fresh), scaling_state(trained))


def test_a_module_pickled_by_the_first_release_loads():
    saved = torch.load(Path(__file__).parent / "data" / "linear_module_v1.pt", weights_only=False)
    with te.autocast(recipe=delayed(amax_history_len=2)):
        torch.testing.assert_close(saved["module"](saved["x"]), saved["y"])
    saved["module"].reset_parameters()
    assert not saved["module"].need_backward_dw()
