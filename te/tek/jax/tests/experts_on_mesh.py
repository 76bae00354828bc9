"""Checks of experts on eight devices. `test_experts_on_mesh` runs them in a process of their own."""

import collections
import functools
import json
import math
import re
import sys
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tek.jax as te
from tek.common.recipe import NVFP4BlockScaling
from tek.jax import cuda, ep, exchange
from tek.jax import permutation as p
from tek.jax.moe import record_ep_bootstrap_signature_for_moe
from tek.jax.router import fused_moe_aux_loss, fused_topk_with_score_function
from tek.jax.tests import experts, support
from tek.jax.tests.experts import EXPERTS, TOPK, block, passes, sets, step, weights
from tek.jax.tests.on_mesh import outcome
from tek.jax.tests.support import CURRENT, DELAYED, MX, assert_close, assert_equal, assert_same, normal
from tek_kernels.plan import Plan

#: For each scheme, its mesh. "e" and "f" divide the experts, "d" the batch, and "t" nothing that the block has.
MESHES = {
    "experts": {"e": 8},
    "data": {"d": 2, "e": 4},
    "orthogonal": {"e": 4, "t": 2},
    "all": {"e": 2, "t": 2, "d": 2},
    "tuple": {"f": 2, "t": 2, "e": 2},
    "replicas": {"d": 4, "t": 2},
}
RECIPES = support.RECIPES | {"nvfp4": NVFP4BlockScaling(disable_stochastic_rounding=True)}
TOKENS, HIDDEN, WIDTH = (8, 6), 32, 16
_ITEMSIZE = {"f32": 4, "s32": 4, "bf16": 2}
_COLLECTIVE = re.compile(r"= (\(.*?\)|\S+) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\(")


def mesh_of(scheme, kind=AxisType.Auto):
    """The mesh, its expert axes and its data-parallel axes."""
    sizes = MESHES[scheme]
    mesh = Mesh(np.reshape(jax.devices(), tuple(sizes.values())), tuple(sizes), axis_types=(kind,) * len(sizes))
    return mesh, *(tuple(name for name in names if name in sizes) for names in ("ef", "d"))


def moved(program):
    """For each kind of collective, the bytes of its results on one device."""
    found = collections.Counter()
    for shapes, kind in _COLLECTIVE.findall(program.as_text()):
        for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", shapes):
            found[kind] += _ITEMSIZE[dtype] * math.prod(int(size) for size in dims.split(",") if size)
    return found


def specs_of(arrays, inner, data):
    divided = len(arrays["x"]) % 8 == 0
    own = {"x": P(data + inner) if divided else P(), "gate_kernel": P(), "expert_bias": P()}
    return {name: own.get(name, P(inner or None)) for name in arrays}


def compiled(scheme, arrays, quantizers, kind=AxisType.Auto, **options):
    mesh, inner, data = mesh_of(scheme, kind)
    function = functools.partial(passes, functools.partial(block, ep_axis=inner, data_parallelism_axes=data, **options))
    with jax.set_mesh(mesh):
        state = jax.tree.map(lambda _: P(inner or None), quantizers)
        arguments = jax.device_put((arrays, quantizers), (specs_of(arrays, inner, data), state))
        program = jax.jit(function).lower(*arguments).compile()
        return program, program(*arguments)


def expect_one_device(found, expected, budget=1e-5):
    """Outputs, gradients and scales; and in all, the ranks were sent every route."""
    assert_close(found[:3], expected[:3], budget)
    assert np.asarray(found[3]).sum() == expected[3].item()


def divided(scheme, name, kind=AxisType.Auto, tokens=TOKENS, bias=True, **options):
    arguments, options = (weights(tokens, bias=bias), sets(RECIPES.get(name))), {"aux_loss_coeff": 0.1} | options
    found, expected = compiled(scheme, *arguments, kind, **options)[1], step(*arguments, **options)
    if "d" in MESHES[scheme] and name in ("block", "mx", "nvfp4"):
        # Each replica starts the blocks of a column copy afresh, which only the kernels' gradients read.
        for kernel in ("wi", "wo"):
            assert_close(found[1].pop(kernel), expected[1].pop(kernel), support.rounding(RECIPES[name]))
    expect_one_device(found, expected)


def one_expert_takes_all():
    """Six of the eight ranks receive nothing."""
    arrays = weights(TOKENS) | {"expert_bias": np.float32([0, 9, 0, 0, 0, 0, 0, 9])}
    found = compiled("experts", arrays, sets(CURRENT), score_function="sigmoid")[1]
    expect_one_device(found, step(arrays, sets(CURRENT), score_function="sigmoid"))
    assert found[3].ravel().tolist() == [0, 48, 0, 0, 0, 0, 0, 48]


def stochastic():
    """Ranks draw other bits than one device does, which only gradients see."""
    options = {"fp8_recipe": support.NVFP4, "stochastic_rounding_rng_state": jax.random.key(0)}
    arguments = weights(TOKENS), te.quantize.QuantizerFactory.create_set(2, **options)
    function, expected = functools.partial(block, ep_axis="e"), step(*arguments)
    with jax.set_mesh(mesh_of("orthogonal")[0]):
        found = jax.jit(functools.partial(passes, function))(*arguments)
    assert_same(found[0], expected[0])
    assert 0.01 < support.error(found[1]["wo"], expected[1]["wo"]) < 2**0.5 * support.rounding(support.NVFP4)


def reduced_capacity():
    arguments = weights(TOKENS), sets(MX)
    whole = compiled("orthogonal", *arguments)[1]
    most = int(whole[3].max())
    assert most < math.prod(TOKENS)
    assert_same(compiled("orthogonal", *arguments, recv_capacity_per_rank=most)[1], whole)
    (y, _), *_, received = compiled("orthogonal", *arguments, recv_capacity_per_rank=most - 1)[1]
    assert_equal(received, whole[3])
    assert np.isnan(np.asarray(y)).any(-1).sum() == (np.asarray(received) == most).sum()


def counted(scheme, capacity=None):
    """The formulas of docs/jax-experts.md, in FP32 under current scaling."""
    sizes, tokens = MESHES[scheme], math.prod(TOKENS)
    ranks, replicas = sizes["e"], sizes.get("d", 1)
    each, local = tokens // (ranks * replicas), EXPERTS // ranks
    slots = min(each * TOPK, capacity or ranks * each * min(TOPK, local))
    program = compiled(scheme, weights(TOKENS), sets(CURRENT), recv_capacity_per_rank=capacity)[0]
    shared = (replicas > 1) * local * (3 * HIDDEN * WIDTH + 4)
    offsets = moved(program)["all-to-all"] - 4 * ranks * slots * HIDDEN * 4
    assert 2 * 4 * EXPERTS <= offsets <= 4 * 4 * EXPERTS, moved(program)  # XLA may send a repeated one once
    expected = {"all-gather": 4 * ranks * EXPERTS, "all-reduce": 4 * (HIDDEN * EXPERTS + shared)}
    assert {kind: size for kind, size in moved(program).items() if kind != "all-to-all"} == expected, moved(program)


def lowered_for_gpus():
    """Four ragged exchanges, and kernels that see one rank's rows."""
    if reason := cuda.why_no_launch(Plan({}, {}, ()), 90):
        pytest.skip(reason)
    function = functools.partial(passes, functools.partial(block, ep_axis="e", recv_capacity_per_rank=20))
    with mock.patch.object(cuda, "architecture", lambda index=0: 90), jax.set_mesh(mesh_of("experts")[0]):
        text = jax.jit(function).trace(weights(TOKENS), sets(None)).lower(lowering_platforms=("cuda",)).as_text()
    shapes = re.findall(r"@ragged_all_to_all.* : \(tensor<(\d+)x32xf32>, tensor<(\d+)x32xf32>", text)
    assert sorted(shapes) == [("12", "20")] * 2 + [("20", "12")] * 2 and "stablehlo.all_to_all" not in text
    assert "tensor<48x" not in "\n".join(line for line in text.splitlines() if cuda.TARGET in line)


def by_hand(check_vma=True):
    """Inside the caller's own `shard_map`."""
    (mesh, inner, data), arguments = mesh_of("data"), (weights(TOKENS), sets(CURRENT))
    options = {"aux_loss_coeff": 0.1, "num_experts": EXPERTS}
    own = functools.partial(block, ep_axis=inner, data_parallelism_axes=data, **options)
    specs = {
        "in_specs": (specs_of(arguments[0], inner, data), P()),
        "out_specs": (P(data + inner), P(), P(data + inner)),
    }
    function = jax.shard_map(own, mesh=mesh, check_vma=check_vma, **specs)
    expect_one_device(jax.jit(functools.partial(passes, function))(*arguments), step(*arguments, **options))


def module(legacy=False):
    model, x = te.flax._MoEBlock(intermediate_size=WIDTH, use_ffn_bias=True), normal(*TOKENS, HIDDEN)
    function = functools.partial(passes, lambda params, state: model.apply({"params": params, **state}, x))
    with te.autocast(True, DELAYED):
        variables = jax.jit(model.init)(jax.random.key(0), x)
        params, state = nn.unbox(variables["params"]), {"fp8_metas": variables["fp8_metas"]}
        expected, mesh = jax.jit(function)(params, state), mesh_of("all")[0]
    rules, roles = (("exp", "e"), ("mlp", "t")), te.MeshResource(fsdp_resource="d", tp_resource="t", ep_resource="e")
    placed = nn.logical_to_mesh_sharding(nn.get_partition_spec(variables["params"]), mesh, rules)
    with mesh if legacy else jax.set_mesh(mesh), te.autocast(True, DELAYED, roles), nn.logical_axis_rules(rules):
        found = jax.jit(function)(jax.device_put(params, placed), state)
    assert found[3].shape == (4, 1) and found[1]["wi"].sharding.is_equivalent_to(placed["wi"], 3)
    expect_one_device(found, expected)


def _dispatched(ids, x, probs, ranks, capacity, align):
    """Each rank's rows, weights and counts, and the capacity that it needed, by a loop over the routes."""
    local, rows, sizes, wanted = EXPERTS // ranks[1], [], [], []
    for tokens in np.split(np.arange(len(x)), ranks[0]):
        for first in range(0, EXPERTS, local):
            routes, ends = [], [0]
            for expert in range(first, first + local):
                routes += [np.append(x[t], probs[t, j]) for t in tokens for j in np.flatnonzero(ids[t] == expert)]
                routes += [np.zeros(HIDDEN + 1)] * (-len(routes) % align)
                ends.append(min(len(routes), capacity))
            rows.append((routes + [np.zeros(HIDDEN + 1)] * capacity)[:capacity])
            sizes.append(np.diff(ends))
            wanted.append([len(routes)])
    return np.array(rows)[..., :-1], np.array(rows)[..., -1], np.array(sizes), np.array(wanted)


def dispatch_and_combine(scheme, capacity, align=0, kind=AxisType.Auto):
    (mesh, inner, data), config = mesh_of(scheme, kind), ep.EpLayerConfig(TOPK, align)
    ids = np.random.default_rng(0).integers(-1, EXPERTS + 1, (48, TOPK), np.int32)
    ids[:12], x, probs = -1, normal(48, HIDDEN), normal(48, TOPK)  # the first rank sends nothing
    ranks = [math.prod(mesh.shape[name] for name in axes) for axes in (data, inner)]
    expected = _dispatched(ids, x, probs, ranks, capacity, align or 1)
    kept = np.isin(probs, expected[1])
    assert (kept == ((ids >= 0) & (ids < EXPERTS))).all() == (expected[3].max() <= capacity) == (capacity > 20)

    def trip(x, probs):
        rows, carried, handle, *sizes = ep.ep_dispatch(config, ids, x, probs, capacity)
        y = ep.ep_combine(config, handle, sizes[0], rows * carried[..., None], (8, 6), (data + inner, None, None))
        return jnp.square(y).sum() / 2, (y, rows, carried, *sizes)

    roles = te.MeshResource(dp_resource=data, ep_resource=inner, tp_resource="t")
    with jax.set_mesh(mesh), te.autocast(mesh_resource=roles):
        ep.ep_bootstrap(8, 0, EXPERTS, 12, 64, HIDDEN, jnp.float32, drop_on_overflow=True)
        try:
            grads, (y, *found) = jax.jit(jax.grad(trip, (0, 1), has_aux=True))(
                *jax.device_put((x, probs), P(data + inner))
            )
        finally:
            ep.ep_finalize()
    assert_equal(found, expected)
    gain = (probs * kept).sum(1, keepdims=True)
    assert_same((y, *grads), ((x * gain).reshape(y.shape), x * gain**2, kept * gain * (x * x).sum(1, keepdims=True)))


def guards():
    config, x, ids = ep.EpLayerConfig(TOPK), normal(48, HIDDEN), np.zeros((48, TOPK), np.int32)
    good = {"world_size": 8, "rank": 0, "num_experts": 8, "max_tokens_per_rank": 6, "recv_capacity_per_rank": 9}
    good |= {"hidden_dim": HIDDEN, "max_token_dtype": jnp.float32}
    dispatch = functools.partial(jax.eval_shape, lambda: ep.ep_dispatch(config, ids, x, x[:, :TOPK], 9))
    refused = {"world_size": 3, "rank": 8, "num_experts": 6, "hidden_dim": 0}
    limits = {"max_tokens_per_rank": 5, "recv_capacity_per_rank": 8, "hidden_dim": 16, "max_token_dtype": jnp.bfloat16}
    with pytest.raises(ValueError, match="world_size is 8 and no mesh is active"):
        ep.ep_bootstrap(**good)
    with jax.set_mesh(mesh_of("data")[0]):
        with pytest.raises(ValueError, match="ep_resource is None"):
            ep.ep_bootstrap(**good)
        with pytest.raises(ValueError, match=r"ep_axis is \('x',\); accepted: among the mesh's axes"):
            block(weights(), sets(None), "x")
        with te.autocast(mesh_resource=te.MeshResource(dp_resource="d", ep_resource="e")):
            for name, value in refused.items():
                with pytest.raises(ValueError, match=f"{name} is {value}; accepted"):
                    ep.ep_bootstrap(**good | {name: value})
            for name, value in limits.items():
                ep.ep_bootstrap(**good | {name: value})
                with pytest.raises((TypeError, ValueError), match="^(tokens has|recv_capacity_per_rank is)"):
                    dispatch()
            ep.ep_bootstrap(**good)
        record_ep_bootstrap_signature_for_moe(8, 6, 9, HIDDEN, ep_size=4)
        with pytest.raises(ValueError, match="ep_size is 8; accepted: 4"):
            record_ep_bootstrap_signature_for_moe(8, 6, 9, HIDDEN, ep_size=8)
        rows, _, handle, counts, _ = dispatch()
        with pytest.raises(ValueError, match=r"expert_out has shape \(8, 8, 32\); accepted: \[8, 9, hidden\]"):
            jax.eval_shape(lambda *own: ep.ep_combine(config, *own[:2], own[2][:, :8], 48), handle, counts, rows)
        ep.ep_finalize()
        with pytest.raises(RuntimeError, match="ep_bootstrap first"):
            dispatch()


def sent_rows():
    """A ragged exchange carries each route once, whatever the capacity, and what is sent is what is received."""
    counts = np.random.default_rng(0).integers(0, 9, (4, 8), np.int32)
    out, back, *_ = jax.jit(jax.vmap(lambda shard: exchange.plan_traffic(jnp.asarray(counts), shard, 999, 4)))(
        np.arange(4)
    )
    assert_equal((out.send_sizes, back.recv_sizes), (counts, counts))
    assert_equal((out.recv_sizes, back.send_sizes), [counts.reshape(4, 4, 2).swapaxes(0, 1).reshape(4, 8)] * 2)


def routing_under_jit(kind=AxisType.Auto):
    """The router keeps its tokens divided, and the moves their hidden dimension."""

    def loss(logits, x):
        probs, chosen = fused_topk_with_score_function(logits, 2)
        rows, _, row_id_map, offsets, counts = p.token_dispatch(x, chosen, 96, None, 4)
        y = p.token_combine(rows, row_id_map, probs, offsets)
        return jnp.square(y).sum() + fused_moe_aux_loss(probs, counts, 2, 1e3)

    arguments, function = (normal(48, EXPERTS), normal(48, HIDDEN)), jax.jit(jax.value_and_grad(loss, (0, 1)))
    with jax.set_mesh(mesh_of("data", kind)[0]):
        placed = jax.device_put(arguments, (P("d"), P(None, "e")))
        program = function.lower(*placed).compile()
        found = program(*placed)
        alone = jax.jit(functools.partial(fused_topk_with_score_function, topk=2)).lower(placed[0]).compile()
    assert_same(found, function(*arguments))
    assert not moved(alone) and f"f32[48,{HIDDEN}]" not in program.as_text()


def features_under_jit(name, kind=AxisType.Auto):
    """Each device multiplies by its own columns of the kernels."""
    arguments = *experts.problem(n=512), experts.quantizers(RECIPES.get(name))
    function = jax.jit(functools.partial(support.passes, experts.layer))
    with jax.set_mesh(mesh_of("data", kind)[0]):
        placed = *jax.device_put(arguments[:4], (P(), P(None, None, "e"), P(None, "e"), P(None, "e"))), arguments[4]
        program = function.lower(*placed).compile()
        found = program(*placed)
    assert_same(found, function(*arguments))
    assert found[0].sharding.shard_shape(found[0].shape)[1] == 128


def groups_under_jit():
    """A stack of kernels is cast where it lies."""
    quantizer, kernel = experts.quantizers(DELAYED, 4).kernel, normal(4, 40, 56)
    function = jax.jit(lambda q, x: (q.quantize(x).rowwise_tensor.data, q))
    placed = jax.device_put((quantizer, kernel), NamedSharding(mesh_of("data")[0], P("e")))
    found = function(*placed)
    assert_equal(found, function(quantizer, kernel))
    assert found[0].sharding.shard_shape(found[0].shape)[0] == 1


def fsdp():
    """Two replicas with the same rows each hold half of the kernels."""
    (x, kernel, bias, grad), q = experts.problem(), experts.quantizers(CURRENT)
    own = functools.partial(experts.layer, kernel_fsdp_info=("d", 1))
    specs = {"in_specs": (P("d"), P(None, "d"), P(), P()), "out_specs": P("d")}
    function = functools.partial(support.passes, jax.shard_map(own, mesh=mesh_of("data")[0], **specs))
    found = jax.jit(function)(np.tile(x, (2, 1)), kernel, bias, np.tile(grad, (2, 1)), q)
    y, dx, dkernel, dbias, _ = jax.jit(functools.partial(support.passes, experts.layer))(x, kernel, bias, grad, q)
    assert_same(found, (np.tile(y, (2, 1)), np.tile(dx, (2, 1)), 2 * dkernel, 2 * dbias))


def experts_by_hand():
    """Shards with different kernels and sizes share no amax."""
    (x, kernel, bias, _), q = experts.problem(), experts.quantizers(CURRENT)
    parts = (x, kernel, bias, q, experts.SIZES), (9 * x, 5 * kernel, bias, q, experts.SIZES[::-1])
    joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    function = jax.shard_map(experts.layer, mesh=mesh_of("all")[0], in_specs=P("e"), out_specs=P("e"))
    assert_same(jax.jit(function)(*joined), np.concatenate([jax.jit(experts.layer)(*part) for part in parts]))


def across_processes():
    """For each of two processes, between which the experts are divided. A bootstrap that differs fails in both."""
    arguments, index = (weights(TOKENS), sets(DELAYED)), jax.process_index()
    function = functools.partial(passes, functools.partial(block, ep_axis="e", data_parallelism_axes=("d",)))
    with jax.set_mesh(mesh_of("all")[0]), te.autocast(mesh_resource=te.MeshResource("d", ep_resource="e")):
        with pytest.raises(ValueError, match=r"hidden_dim is \[32, 33\] in the processes"):
            ep.ep_bootstrap(2, index, EXPERTS, 12, 64, HIDDEN + index)
        found = jax.jit(function, out_shardings=P())(*arguments)
    expect_one_device(found, step(*arguments))


def transformed():
    """`vmap`, `remat` and `scan` around the exchanges."""

    def function(arrays, quantizers):
        mapped = jax.checkpoint(jax.vmap(lambda x: block(arrays | {"x": x}, quantizers, "e")))
        stack = jnp.stack([arrays["x"], -arrays["x"]])[None]
        return jax.tree.map(lambda leaf: leaf[0, 0], jax.lax.scan(lambda _, x: (None, mapped(x)), None, stack)[1])

    arguments = weights(TOKENS), sets(None)
    with jax.set_mesh(mesh_of("orthogonal")[0]):
        found = jax.jit(functools.partial(passes, function))(*arguments)
    expect_one_device(found, step(*arguments))


def in_a_stage():
    """In a pipeline's `shard_map`, a stage shares no amax with the other, whose input is larger."""
    arguments, own = (weights(TOKENS), sets(DELAYED)), functools.partial(block, ep_axis="e")

    def stage(*stacked):
        return jax.tree.map(lambda leaf: leaf[None], own(*jax.tree.map(lambda leaf: leaf[0], stacked)))

    def function(arrays, quantizers):
        first = jax.tree.map(jax.lax.stop_gradient, (arrays | {"x": 9 * arrays["x"]}, quantizers))
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), first, (arrays, quantizers))
        specs = dict.fromkeys(arrays, P("t", "e")) | {"gate_kernel": P("t")}, P("t", "e")
        results = jax.shard_map(stage, in_specs=specs, out_specs=P("t", "e"))(*stacked)
        return jax.tree.map(lambda leaf: leaf[1], results)

    with jax.set_mesh(mesh_of("orthogonal")[0]), te.autocast(mesh_resource=te.MeshResource(pp_resource="t")):
        found = jax.jit(functools.partial(passes, function))(*arguments)
    expect_one_device(found, step(*arguments))


def on_mock_gpus():
    """One GPU compiles the block for eight."""
    jax.config.update("mock_num_gpu_processes", 8)
    mesh, inner, data = mesh_of("data")
    arrays = weights((8, 256), 256, 128)
    types = {
        name: jax.ShapeDtypeStruct(arrays[name].shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))
        for name, spec in specs_of(arrays, inner, data).items()
    }
    own = functools.partial(block, ep_axis=inner, data_parallelism_axes=data, recv_capacity_per_rank=768)
    with jax.set_mesh(mesh):
        text = jax.jit(functools.partial(passes, own)).lower(types, sets(CURRENT)).compile().as_text()
    # Each mock GPU is a host of its own, so XLA adds steps of other sizes to the four exchanges.
    exchanges = re.findall(r"bf16\[(\d+),256\]\S* ragged-all-to-all(?:-start)?\(", text)
    assert (exchanges.count("768"), exchanges.count("512")) == (2, 2), exchanges
    kernels = "\n".join(line for line in text.splitlines() if cuda.TARGET in line)
    assert "bf16[768,256]" in kernels and "bf16[2048," not in kernels


_EXPLICIT = AxisType.Explicit
QUICK = {
    "all-delayed": functools.partial(divided, "all", "delayed"),
    "dispatch-orthogonal": functools.partial(dispatch_and_combine, "all", 64, 4),
    "dispatch-overflow": functools.partial(dispatch_and_combine, "data", 8),
    "bytes-data": functools.partial(counted, "data"),
    "rows-sent": sent_rows,
    "guards": guards,
}
FULL = {
    **{f"{s}-{name}": functools.partial(divided, s, name) for s in ("experts", "data") for name in ("plain", *RECIPES)},
    "tuple-early": functools.partial(divided, "tuple", "mx", bias=False, apply_topk_weights_early=True),
    "replicas": functools.partial(divided, "replicas", "current"),
    "explicit-axes": functools.partial(divided, "all", "delayed", _EXPLICIT),
    "ranks-with-no-tokens": functools.partial(divided, "experts", "current", tokens=(1, 3)),
    "no-tokens": functools.partial(divided, "data", "plain", tokens=(8, 0)),
    "ranks-with-no-rows": one_expert_takes_all,
    "reduced-capacity": reduced_capacity,
    "bytes-experts": functools.partial(counted, "experts"),
    "bytes-reduced": functools.partial(counted, "orthogonal", 20),
    "lowered-for-gpus": lowered_for_gpus,
    "shard_map": by_hand,
    "shard_map-unchecked": functools.partial(by_hand, check_vma=False),
    "transformed": transformed,
    "in-a-stage": in_a_stage,
    "stochastic": stochastic,
    "module": module,
    "module-with-mesh": functools.partial(module, legacy=True),
    "dispatch-explicit-axes": functools.partial(dispatch_and_combine, "tuple", 12, 4, _EXPLICIT),
    "routing": routing_under_jit,
    "routing-explicit-axes": functools.partial(routing_under_jit, _EXPLICIT),
    **{f"features-{name}": functools.partial(features_under_jit, name) for name in ("plain", "current", "block", "mx")},
    "features-explicit-axes": functools.partial(features_under_jit, "delayed", _EXPLICIT),
    "groups": groups_under_jit,
    "fsdp": fsdp,
    "experts-by-hand": experts_by_hand,
}

if __name__ == "__main__":
    print(json.dumps({name: outcome((QUICK | FULL)[name]) for name in sys.argv[1:]}))
