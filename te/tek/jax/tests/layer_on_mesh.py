"""Checks of a layer and of the helpers that need four devices. `test_layer_on_mesh` runs them on simulated CPUs."""

import functools
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tek.jax as te
from tek.jax import sharding
from tek.jax.debug.experimental import inspect_array, load_array_dump
from tek.jax.layernorm import layernorm
from tek.jax.tests.layers import HIDDEN, LLAMA, abstract, layer_of, passes, variables_of
from tek.jax.tests.support import CURRENT, DELAYED, assert_close, assert_equal, normal

X, GRAD = normal(4, 32, HIDDEN), normal(4, 32, HIDDEN, seed=1)
BOTH = "a", "b"


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), BOTH, (kind, kind))


@functools.cache
def unsharded(name):
    layer, recipe = layer_of(**LLAMA | {"num_gqa_groups": 2}), {"delayed": DELAYED, "current": CURRENT}[name]
    with te.autocast(True, recipe):
        variables = variables_of(layer, X)
        return layer, recipe, variables, jax.jit(functools.partial(passes, layer.apply))(variables, X, GRAD)


def in_shard_map(name):
    """The batch is divided over a tuple of axes, and the gradient is taken outside."""
    layer, recipe, variables, expected = unsharded(name)
    with jax.set_mesh(mesh_of()), te.autocast(True, recipe, te.MeshResource(dp_resource=BOTH)):
        apply = jax.shard_map(layer.apply, in_specs=(P(), P(BOTH)), out_specs=P(BOTH))
        assert_close(jax.jit(functools.partial(passes, apply))(variables, X, GRAD), expected, 1e-5)


def by_logical_axes(roles, tokens, **fields):
    layer, recipe, variables, expected = unsharded("delayed")
    layer, mesh = layer.copy(**fields), mesh_of()
    with (
        jax.set_mesh(mesh),
        te.autocast(True, recipe, roles),
        nn.logical_axis_rules(te.flax.extend_logical_axis_rules(())),
    ):
        placed = jax.device_put(variables, nn.logical_to_mesh_sharding(nn.get_partition_spec(abstract(layer, X)), mesh))
        found = jax.jit(functools.partial(passes, layer.apply))(placed, *jax.device_put((X, GRAD), tokens))
    assert found[0].sharding.is_equivalent_to(NamedSharding(mesh, tokens), 3)
    assert_close(found, expected, 1e-5)


def on_explicit_axes():
    """With dropout, whose mask does not depend on the mesh."""
    layer = layer_of(**LLAMA | {"num_gqa_groups": 2}, hidden_dropout=0.5, enable_sequence_parallel=True)
    run = jax.jit(functools.partial(passes, functools.partial(layer.apply, rngs={"dropout": np.uint32([0, 1])})))
    variables = variables_of(layer, X)
    expected, roles = run(variables, X, GRAD), te.MeshResource(fsdp_resource="a", tpsp_resource="b")
    with jax.set_mesh(mesh_of(AxisType.Explicit)), te.autocast(mesh_resource=roles):
        found = run(variables, *jax.device_put((X, GRAD), P(*BOTH)))
    assert_close(found, expected, 1e-5)


def unevenly(kind, enter):
    """One axis of four, for two KV groups and, by Flax's rules, for the heads of the relative bias."""
    layer = layer_of(num_attention_heads=4, num_gqa_groups=2, enable_relative_embedding=True, use_bias=True)
    mesh, data = jax.make_mesh((4,), ("a",), (kind,)), (X[:2, :6], GRAD[:2, :6])
    with te.autocast(True, CURRENT):
        variables, run = variables_of(layer, X), jax.jit(functools.partial(passes, layer.apply))
        expected = run(variables, *data)
    with enter(mesh), te.autocast(True, CURRENT, te.MeshResource(tpsp_resource="a")):
        with nn.logical_axis_rules(te.flax.extend_logical_axis_rules([("heads", "a")])):
            layer = layer.copy(enable_sequence_parallel=True)  # which cannot divide six tokens
            specs = nn.logical_to_mesh_sharding(nn.get_partition_spec(abstract(layer, X)), mesh)
            placed = jax.device_put(variables, specs), *jax.device_put(data, NamedSharding(mesh, P()))
            assert_close(jax.jit(functools.partial(passes, layer.apply))(*placed), expected, 1e-5)


def on_part_of_an_axis():
    """The reshape leaves each row on half of the axis, which a `PartitionSpec` cannot say."""
    gamma, mesh = normal(HIDDEN), jax.make_mesh((4,), ("a",), (AxisType.Auto,))
    run = jax.jit(lambda x: layernorm(x.reshape(2, 2, HIDDEN), gamma, None, "rmsnorm"))
    assert_close(run(jax.device_put(X[:, 0], NamedSharding(mesh, P("a")))), run(X[:, 0]), 1e-6)


def started_without_jit():
    """On one sequence, which the batch's axes do not divide."""
    layer = te.flax.DenseGeneral(8, input_axes=(sharding.BATCH_AXES, None), kernel_axes=(None, sharding.W_TP_AXES))
    for kind in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(mesh_of(kind)), te.autocast(mesh_resource=te.MeshResource(dp_resource="a", tp_resource="b")):
            with nn.logical_axis_rules(te.flax.extend_logical_axis_rules(())):
                y, variables = layer.init_with_output(jax.random.key(0), X[0, :1])
        assert_close(y, X[0, :1] @ np.asarray(variables["params"]["kernel"].value), 1e-5)


def traced_with_rules():
    """Boxed parameters, LoRA under sequence parallelism and a cache, on axes whose types JAX checks as it traces."""
    layer, key = layer_of(low_rank_adaptation_scope="all", enable_sequence_parallel=True), jax.random.key(0)

    def decode(x):
        return layer.apply(layer.init(key, x, decode=True), x[:, :2], decode=True, mutable="cache")[0]

    roles = te.MeshResource(fsdp_resource="a", tpsp_resource="b")
    with jax.set_mesh(mesh_of(AxisType.Explicit)), te.autocast(mesh_resource=roles):
        with nn.logical_axis_rules(te.flax.extend_logical_axis_rules(())):
            x = jax.device_put(X, P("a"))
            assert jax.jit(decode).eval_shape(x).sharding.spec == P("a", None, None)
            manual = jax.shard_map(lambda x: layer.init_with_output(key, x)[0], out_specs=P("a"))
            assert jax.jit(manual).eval_shape(x).shape == X.shape


def placed_by_nnx():
    layer, roles = layer_of(enable_relative_embedding=True), te.MeshResource(fsdp_resource="a", tp_resource="b")
    with jax.set_mesh(mesh_of()), te.autocast(mesh_resource=roles):
        with nn.logical_axis_rules(te.flax.extend_logical_axis_rules(())):
            model = nnx.jit(lambda: nnx.bridge.ToNNX(layer, rngs=nnx.Rngs(0)).lazy_init(X))()
    assert model.mlp["wi_kernel"].get_value().sharding.spec == P("a", None, "b")


def sizes_and_ranks():
    mesh = mesh_of()
    with te.autocast(mesh_resource=te.MeshResource(fsdp_resource=BOTH, tpsp_resource="b")):
        assert (sharding.tpsp_axis_size(), sharding.get_num_devices_in_mesh(), sharding.num_of_devices()) == (1, 1, 4)
        with jax.set_mesh(mesh):
            assert (sharding.tpsp_axis_size(), sharding.dp_or_fsdp_axis_size(), sharding.ep_axis_size()) == (2, 4, 1)
            assert [*map(sharding.get_active_resource_axis, ("tpsp_resource", "dp_resource"))] == ["b", None]
            ranks = jax.shard_map(
                lambda: sharding.get_mesh_axis_rank(("b", "a"))[None], in_specs=(), out_specs=P(BOTH)
            )()
    assert ranks.tolist() == [0, 2, 1, 3]
    turned = jax.sharding.Mesh(np.array(jax.devices())[[1, 2, 0, 3]].reshape(2, 2), BOTH)
    assert [sharding.get_mesh_axis_rank_host(axis, turned) for axis in ("a", "b", BOTH, None)] == [1, 0, 2, 0]
    with pytest.raises(ValueError, match="axis is 'c'; accepted"):
        sharding.get_mesh_axis_size("c", mesh)


def reductions():
    mesh = mesh_of()
    functions = (
        sharding.all_reduce_sum_along_dp_fsdp,
        sharding.all_reduce_sum_along_dp_fsdp_tpsp,
        sharding.all_reduce_max_along_all_axes_except_PP,
    )
    with te.autocast(mesh_resource=te.MeshResource(fsdp_resource="a", tpsp_resource="b", pp_resource="a")):
        reduce = jax.shard_map(
            lambda x: [f(x, mesh) for f in functions], mesh=mesh, in_specs=P(BOTH), out_specs=P(BOTH)
        )
        assert [x.tolist() for x in jax.jit(reduce)(jnp.arange(4))] == [[2, 4, 2, 4], [6] * 4, [1, 1, 3, 3]]


def dumps():
    x, spec, before = normal(4, 6), P("b", "a"), Path.cwd()
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = mesh_of(kind)
        programs = {
            "jit": jax.jit(lambda x: inspect_array(x, "jit")),
            "eager": lambda x: inspect_array(x, "eager"),
            "manual": jax.jit(
                jax.shard_map(lambda x: inspect_array(x, "manual"), mesh=mesh, in_specs=spec, out_specs=spec)
            ),
        }
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            for name, program in programs.items():
                assert_equal(program(jax.device_put(x, NamedSharding(mesh, spec))), x)
                jax.effects_barrier()
                for device, (a, b) in enumerate(np.ndindex(2, 2)):
                    shard = load_array_dump(f"{name}_device{device}.bin", (2, 3), x.dtype)
                    assert_equal(shard, x[2 * b : 2 * b + 2, 3 * a : 3 * a + 3])
            os.chdir(before)


QUICK = {
    "sizes_and_ranks": sizes_and_ranks,
    "reductions": reductions,
    "dumps": dumps,
    "part-of-an-axis": on_part_of_an_axis,
    "without-jit": started_without_jit,
    "shard_map-delayed": lambda: in_shard_map("delayed"),
}
FULL = {
    "explicit": on_explicit_axes,
    "uneven": lambda: unevenly(AxisType.Auto, jax.set_mesh),
    "uneven-in-a-legacy-explicit-mesh": lambda: unevenly(AxisType.Explicit, lambda mesh: mesh),
    "traced-with-rules": traced_with_rules,
    "nnx": placed_by_nnx,
    "shard_map-current": lambda: in_shard_map("current"),
    "tuple-of-fsdp-axes": lambda: by_logical_axes(te.MeshResource(fsdp_resource=BOTH), P(BOTH)),
    "tensor": lambda: by_logical_axes(te.MeshResource(dp_resource="a", tp_resource="b"), P("a")),
    "sequence": lambda: by_logical_axes(
        te.MeshResource(fsdp_resource="a", tpsp_resource="b"), P("a", "b"), enable_sequence_parallel=True
    ),
}


def outcome(name):
    try:
        (QUICK | FULL)[name]()
    except Exception:
        return traceback.format_exc()
    return "passed"


if __name__ == "__main__":
    print(json.dumps({name: outcome(name) for name in sys.argv[1:]}))
