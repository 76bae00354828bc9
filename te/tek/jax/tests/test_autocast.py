"""The active recipe and mesh roles, and what the hardware has."""

from concurrent.futures import ThreadPoolExecutor

import flax.core
import jax
import pytest

import tek.jax as te
from tek.common import recipe as recipes
from tek.jax import cuda
from tek.jax.quantize import (
    QuantizerFactory,
    ScalingMode,
    get_global_quantize_recipe,
    get_supported_quantization_recipes,
    is_fp8_available,
    is_scaling_mode_supported,
    noop_quantizer_set,
)
from tek.jax.sharding import get_sharding_map_logic_axis_to_mesh_axis, global_mesh_resource, global_shard_guard
from tek.jax.tests.support import CURRENT, MX


def test_it_is_off_by_default_and_delayed_when_enabled():
    with te.autocast(recipe=MX):
        assert QuantizerFactory.create_set() is noop_quantizer_set
    with te.autocast(enabled=True):
        assert get_global_quantize_recipe() == recipes.DelayedScaling()


def test_the_innermost_decides_and_inherits_the_mesh_resource():
    roles = te.MeshResource(dp_resource="data")
    with te.autocast(True, MX, roles):
        with te.autocast(True, CURRENT):
            assert QuantizerFactory.create_set().x.scaling_mode is ScalingMode.CURRENT_TENSOR_SCALING
            assert global_mesh_resource() is roles
        with te.autocast(False):
            assert get_global_quantize_recipe() is None
        assert get_global_quantize_recipe() is MX
    assert (get_global_quantize_recipe(), global_mesh_resource()) == (None, te.MeshResource())


def test_an_exception_leaves_nothing_active():
    with pytest.raises(KeyError), te.autocast(True, MX, te.MeshResource(tp_resource="model")):
        raise KeyError
    assert (get_global_quantize_recipe(), global_mesh_resource()) == (None, te.MeshResource())


def test_other_threads_see_nothing():
    with te.autocast(True, MX, te.MeshResource(tp_resource="model")), ThreadPoolExecutor(1) as pool:
        seen = pool.submit(lambda: (get_global_quantize_recipe(), global_mesh_resource())).result()
    assert seen == (None, te.MeshResource())


def test_jit_traces_again_when_the_recipe_or_the_roles_change_and_only_then():
    traces = []

    @jax.jit
    def function():
        traces.append((repr(get_global_quantize_recipe()), global_mesh_resource().dp_resource))

    changing = recipes.DelayedScaling()
    for margin, axis in ((0, None), (0, None), (1, None), (1, "data"), (0, None)):
        changing.margin = margin
        with te.autocast(True, changing, te.MeshResource(dp_resource=axis)):
            function()
    function()
    with te.autocast(False):
        function()
    first, second = (repr(recipes.DelayedScaling(margin=margin)) for margin in (0, 1))
    assert traces == [(first, None), (second, None), (second, "data"), ("None", None)]


def test_the_old_spelling_works_and_warns():
    with pytest.warns(DeprecationWarning, match="autocast"), te.fp8_autocast(enabled=True, fp8_recipe=MX):
        assert get_global_quantize_recipe() is MX


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((MX,), TypeError, "enabled is MXFP8.*accepted: True or False"),
        ((True, "mx"), TypeError, "recipe is 'mx'; accepted: an instance of DelayedScaling"),
        ((True, MX, "data"), TypeError, "mesh_resource is 'data'; accepted: a MeshResource"),
        ((True, MX, te.MeshResource(tp_resource=2)), TypeError, "tp_resource is 2; accepted: the name"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(arguments, kind, message):
    with pytest.raises(kind, match=message), te.autocast(*arguments):
        pass
    assert (get_global_quantize_recipe(), global_mesh_resource()) == (None, te.MeshResource())


@pytest.mark.parametrize("kind", [dict, flax.core.FrozenDict])
def test_update_collections_replaces_whole_collections(kind):
    original = kind({"params": {"a": 1}, "fp8_metas": {"b": 2, "c": 3}})
    updated = te.update_collections({te.NVTE_FP8_COLLECTION_NAME: {"b": 4}}, original)
    assert type(updated) is kind and flax.core.unfreeze(updated) == {"params": {"a": 1}, "fp8_metas": {"b": 4}}
    assert original["fp8_metas"]["b"] == 2
    with pytest.raises(TypeError, match="new is a list"):
        te.update_collections([], original)


def test_the_batch_is_divided_by_the_data_and_fsdp_axes():
    with global_shard_guard(te.MeshResource(dp_resource=("a", "b"), fsdp_resource="c", tp_resource="d")):
        table = get_sharding_map_logic_axis_to_mesh_axis()
    assert [table[f"nvte_{name}"] for name in ("batch", "w_fsdp", "w_tp", "hidden")] == [
        ("a", "b", "c"),
        "c",
        "d",
        None,
    ]


@pytest.mark.parametrize(("arch", "native"), [(0, 0), (80, 0), (89, 2), (90, 2), (100, 4)])
def test_available_means_in_hardware(monkeypatch, arch, native):
    monkeypatch.setattr(cuda, "architecture", lambda index=0: arch)
    kinds = [recipes.DelayedScaling, recipes.Float8CurrentScaling, recipes.MXFP8BlockScaling, recipes.NVFP4BlockScaling]
    assert [type(recipe) for recipe in get_supported_quantization_recipes()] == kinds[:native]
    available, reason = is_fp8_available()
    assert available == bool(native) != bool(reason)
    assert is_scaling_mode_supported() == (True, "")
    assert not is_scaling_mode_supported(ScalingMode.FP8_BLOCK_1D_SCALING)[0]
