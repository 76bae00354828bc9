"""Checks of context parallelism and of collective GEMMs. `test_parallel` runs them on eight simulated CPUs."""

import collections
import functools
import json
import math
import re
import sys
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tek.jax as te
from tek.common.recipe import DelayedScaling, NVFP4BlockScaling
from tek.jax import cublas
from tek.jax.attention import CPStrategy, QKVLayout, ReorderStrategy, SequenceDescriptor, reorder_causal_load_balancing
from tek.jax.cpp_extensions import CollectiveOp, CollectiveOpSet
from tek.jax.dense import dense
from tek.jax.layernorm_mlp import layernorm_mlp
from tek.jax.tests import experts_on_mesh, layers
from tek.jax.tests.attention_support import attend
from tek.jax.tests.on_mesh import outcome
from tek.jax.tests.support import RECIPES, assert_close, normal, quantizers
from tek_kernels.choices import SlowFallbackWarning

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
BATCH, TOKENS, HEADS, GROUPS, SIZE = 2, 32, 4, 2, 8
IDS = np.int32([[1] * 5 + [2] * 18 + [0] * 2 + [3] * 6 + [0], [0] * 3 + [4] + [9] * 28])
LENGTHS = SequenceDescriptor.from_seqlens((np.int32([29, 3]), np.int32([32, 11])))
PACKED = {"qkv_layout": QKVLayout.THD_THD_THD, "max_segments_per_seq": 3}
#: With no stochastic rounding, whose draws depend on the shard.
EXACT_RECIPES = RECIPES | {"nvfp4": NVFP4BlockScaling(disable_stochastic_rounding=True), "plain": None}
_COLLECTIVE = re.compile(r"= (\(.*?\)|\S+) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\(")


def mesh_of(kind=AUTO, **sizes):
    """Of several processes, neighbours are in different ones."""
    dealt = np.reshape(jax.devices(), (jax.process_count(), -1)).T.ravel()
    devices = dealt[: math.prod(sizes.values())].reshape(tuple(sizes.values()))
    return Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


def fetched(tree):
    return multihost_utils.process_allgather(tree, tiled=True) if jax.process_count() > 1 else tree


def moved(program, least_rank=3):
    """By kind, the bytes of the arrays that collectives give one device. Arrays of fewer dimensions are left out."""
    total = collections.Counter()
    for shapes, kind in _COLLECTIVE.findall(program.as_text()):
        for bits, sizes in re.findall(r"[a-z]+(\d+)\w*\[([\d,]+)\]", shapes):
            if sizes.count(",") + 1 >= least_rank:
                total[kind] += math.prod(map(int, sizes.split(","))) * int(bits) // 8
    return dict(total)


class Case:
    """A call of attention, and the same with its tokens dealt to the ranks of the mesh axis `c`."""

    def __init__(self, ring, order="", told=None, keys=TOKENS, extra=(), **options):
        shapes = {"q": (BATCH, TOKENS, HEADS, SIZE), **dict.fromkeys("kv", (BATCH, keys, GROUPS, SIZE)), **dict(extra)}
        self.x = {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
        self.grad, self.told, self.order = normal(*shapes["q"], seed=9), told, order
        self.options = {"mask": "causal"} | options
        self.division = {
            "context_parallel_strategy": CPStrategy.RING if ring else CPStrategy.ALL_GATHER,
            "context_parallel_causal_load_balanced": bool(order),
            "context_parallel_axis": "c",
            "stripe_size": None if order in ("", "swap") or (order == 1 and "qkv_layout" in options) else order,
        }

    def dealt(self, tree, ranks):
        """The arrays that have tokens, in the ranks' order."""
        how = (
            (ReorderStrategy.DualChunkSwap, ranks, 1)
            if self.order == "swap"
            else (ReorderStrategy.Striped, ranks, 1, self.order)
        )

        def deal(x):
            return np.asarray(reorder_causal_load_balancing(x, *how)) if self.order and has_tokens(x) else x

        return jax.tree.map(deal, tree)

    def function(self, x, told, **division):
        return attend(x, told, **self.options, **division)

    def passes(self, function, x, told, grad):
        results, backward = jax.vjp(lambda x: function(x, told), x)
        return results, backward((grad, jnp.zeros(HEADS)) if isinstance(results, tuple) else grad)

    def check(self, mesh, axis="c", spec=(None, "c"), wrap=lambda function: function, budget=1e-5):
        arguments, ranks = (self.x, self.told, self.grad), te.sharding.get_mesh_axis_size(axis, mesh)
        expected = self.dealt(jax.jit(functools.partial(self.passes, self.function))(*arguments), ranks)
        function = wrap(functools.partial(self.function, **self.division | {"context_parallel_axis": axis}))

        def place(x):
            return jax.device_put(x, NamedSharding(mesh, P(*spec[: x.ndim]) if has_tokens(x) else P()))

        with jax.set_mesh(mesh):
            arguments = jax.tree.map(place, self.dealt(arguments, ranks))
            program = jax.jit(functools.partial(self.passes, function)).lower(*arguments).compile()
            assert_close(fetched(program(*arguments)), expected, budget)
        return program


def has_tokens(x):
    return x.ndim in (2, 4) and x.shape[1] >= 16


def attention(ring, *arguments, hops=3, **options):
    """On four ranks, beside two shards of the heads. The bytes are those of docs/jax-parallel.md."""
    case = Case(ring, *arguments, **options)
    program = case.check(mesh_of(c=4, t=2), spec=P(None, "c", "t"))
    shard = 2 * case.x["k"].nbytes // 8
    by_gather = {"all-gather": 2 * 4 * shard, "reduce-scatter": shard}
    assert moved(program) == ({"collective-permute": (3 * hops + 1) * shard} if ring else by_gather), moved(program)


def in_fp8():
    """Shards round the probabilities against other maxima. Each of the two errs by at most E4M3's RMS step."""
    with te.autocast(True, DelayedScaling(fp8_dpa=True)):
        program = Case(True, "swap").check(mesh_of(c=4), budget=2**-3 / 6**0.5)
    elements = 2 * BATCH * TOKENS // 4 * GROUPS * SIZE
    assert moved(program) == {"collective-permute": 6 * (elements + 4 * elements // SIZE) + 16 * elements}, moved(
        program
    )


def gathered(kind=AUTO, **options):
    with pytest.warns(SlowFallbackWarning, match="gathered tokens"):
        Case(True, "swap", **options).check(mesh_of(kind, c=2))


def in_shard_map(check_vma):
    tokens = P(None, "c")
    specs = {"in_specs": (dict.fromkeys("qkv", tokens) | {"sink": P()}, tokens), "out_specs": tokens}
    case = Case(True, 1, IDS, extra={"sink": (1, HEADS, 1, 1)}, window_size=(20, 0), **PACKED)
    case.check(mesh_of(c=4), wrap=lambda function: jax.shard_map(function, **specs, check_vma=check_vma))


def transformed(function):
    def mapped(x, told):
        return jax.vmap(jax.checkpoint(function), (0, None))(jax.tree.map(lambda a: jnp.stack([-a, a]), x), told)[1]

    return mapped


def layer(recipe, roles, tokens=256, **sizes):
    """A Flax layer divided by its roles alone."""
    mesh, roles, hidden = mesh_of(**sizes), te.MeshResource(**roles), 128
    widths = {"hidden_size": hidden, "mlp_hidden_size": 2 * hidden, "num_attention_heads": 4, "num_gqa_groups": 2}
    model = layers.layer_of(**layers.LLAMA | widths, enable_sequence_parallel=bool(roles.tpsp_resource))
    x, grad = (normal(2, tokens, hidden, seed=seed) for seed in range(2))
    with te.autocast(bool(recipe), recipe):
        arguments = layers.variables_of(model, x), x, grad
        expected = jax.jit(functools.partial(layers.passes, model.apply))(*arguments)
    with jax.set_mesh(mesh), te.autocast(bool(recipe), recipe, roles):
        names = nn.get_partition_spec(jax.eval_shape(model.init, jax.random.key(0), x))
        placed = nn.logical_to_mesh_sharding(names, mesh, te.flax.extend_logical_axis_rules(()))
        own = NamedSharding(
            mesh, P(roles.fsdp_resource, te.sharding.axis_names(roles.cp_resource, roles.tpsp_resource))
        )
        shardings = {"in_shardings": (placed, own, own), "out_shardings": (own, placed, own)}
        program = jax.jit(functools.partial(layers.passes, model.apply), **shardings).lower(*arguments).compile()
        # Sums in another order round a few values to the next code, and later casts see those.
        assert_close(fetched(program(*arguments)), expected, 1e-2 if recipe else 1e-5)
    if roles.cp_resource:  # no device ever holds the queries or the hidden states of a whole sequence
        assert not re.search(rf"f32\[\d+,{tokens},({hidden}|\d+,{hidden // 4})\]", program.as_text())


GATHER, SCATTER = map(CollectiveOpSet.create, (CollectiveOp.ALL_GATHER, CollectiveOp.REDUCE_SCATTER))
#: The bytes of one element of a copy, with its share of the block scales.
COPY_BYTES = {"plain": 4, "delayed": 1, "current": 1, "block": 1 + 4 / 128, "mx": 1 + 1 / 32, "nvfp4": 1 / 2 + 1 / 16}


def two_layers(x, w1, w2, sets, order):
    axes = {"contracting_dims": ((2,), (0,)), "transpose_batch_sequence": order < 0}
    hidden = dense(x, w1[:, 0], collective_op_set=GATHER, quantizer_set=sets[0], **axes)
    return dense(jnp.tanh(hidden), w2, collective_op_set=SCATTER, quantizer_set=sets[1], **axes)


def fused_mlp(x, w1, w2, sets, order):
    options = {"activation_type": ("silu", "linear"), "collective_op_sets": (GATHER, SCATTER), "quantizer_sets": sets}
    gamma = np.ones(x.shape[-1], np.float32)
    return layernorm_mlp(x, gamma, None, (w1, w2), None, "rmsnorm", transpose_batch_sequence=order < 0, **options)


def collective_gemm(block, name, kind=AUTO, order=1, fsdp=False, tokens=128, hidden=128, rings=True):
    """Four shards of the sequence, and two of the batch. The bytes are those of docs/jax-parallel.md."""
    mesh, batch, recipe = mesh_of(kind, d=2, t=4), "d" if fsdp else None, EXACT_RECIPES[name]
    x, grad = (normal(*(2, tokens)[::order], hidden, seed=seed) for seed in range(2))
    weights = normal(hidden, 2, 4 * hidden) / hidden**0.5, normal(4 * hidden, hidden) / hidden**0.5
    sets = tuple(quantizers(recipe) if recipe else te.quantize.noop_quantizer_set for _ in range(2))

    def passes(x, w1, w2, grad, sets):
        y, backward = jax.vjp(functools.partial(block, order=order), x, w1, w2, sets)
        *gradients, after = backward(grad)
        return y, *gradients, [leaf for leaf in jax.tree.leaves(after) if leaf.dtype == jnp.float32]

    expected = jax.jit(passes)(x, *weights, grad, sets)
    own, first, second = P(*("d", "t")[::order]), P(batch, None, "t"), P("t", batch)
    roles = te.MeshResource(tpsp_resource="t", **{"fsdp_resource" if fsdp else "dp_resource": "d"})
    with jax.set_mesh(mesh), te.autocast(mesh_resource=roles):
        arguments = *jax.device_put((x, *weights, grad), (own, first, second, own)), jax.device_get(sets)
        program = jax.jit(passes, out_shardings=(own, own, first, second, None)).lower(*arguments).compile()
        assert_close(fetched(program(*arguments)), expected, 3e-3 if recipe else 1e-5)
    found, chunk = moved(program, 2), x.size // 8
    if rings:
        assert found["collective-permute"] == 3 * chunk * (4 * COPY_BYTES[name] + 2 * 4), found
        assert fsdp or found.keys() <= {"collective-permute", "all-reduce"}, found
        assert "all-to-all" not in found, found


def any_pair_of_collectives():
    """They are hints, so those that make no sense for a layer change no value."""
    x, weights = normal(2, 8, 16), (normal(16, 1, 16), normal(16, 16, seed=1))
    twice = CollectiveOpSet(CollectiveOp.ALL_GATHER, CollectiveOp.ALL_GATHER)

    def loss(x, sets):
        y = layernorm_mlp(x, np.ones(16, np.float32), None, weights, None, "rmsnorm", collective_op_sets=sets)
        return jnp.square(dense(y, weights[1], None, ((2,), (0,)), collective_op_set=twice)).sum()

    expected = jax.jit(jax.grad(loss), static_argnums=1)(x, (GATHER, SCATTER))
    with jax.set_mesh(mesh_of(t=2)), te.autocast(mesh_resource=te.MeshResource(tpsp_resource="t")):
        assert_close(jax.jit(jax.grad(loss), static_argnums=1)(x, (SCATTER, twice)), expected, 1e-5)


def unusable_context_axes():
    """A layer leaves its tokens whole if the axis is not in the mesh, or has another role."""
    model, x = te.flax.TransformerLayer(16, 16, 2, enable_relative_embedding=False), normal(8, 2, 16)
    for roles in ({"cp_resource": "absent", "tp_resource": "t"}, {"cp_resource": "t", "dp_resource": "t"}):
        with jax.set_mesh(mesh_of(t=2)), te.autocast(mesh_resource=te.MeshResource(**roles)):
            run = functools.partial(model.init_with_output, jax.random.key(0), deterministic=True)
            assert jax.eval_shape(run, x)[0].shape == x.shape


def as_one_of_two_processes(port, index):
    """Each has four devices, and every step of a ring crosses between them."""
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, index, initialization_timeout=300, coordinator_bind_address=address)
    te.cpp_extensions.collective_gemm_bootstrap(jax.device_count(), 4, index, 4)
    assert (jax.process_count(), jax.device_count()) == (2, 8)
    Case(True, 1, IDS, **PACKED).check(mesh_of(t=2, c=4), spec=(None, "c", "t"))
    collective_gemm(two_layers, "delayed", fsdp=True)
    experts_on_mesh.across_processes()
    jax.distributed.shutdown()


def unhidden(text, work):
    """The transfers of a scheduled GPU program during which no call of `work` runs."""
    waiting, exposed = {}, []
    for line in text[text.index("ENTRY") :].splitlines():
        name = line.partition("=")[0].strip()
        if work in line:
            waiting = dict.fromkeys(waiting, True)
        elif " collective-permute-start(" in line:
            waiting[name] = False
        elif done := re.search(r" collective-permute-done\((\S+?)\)", line):
            exposed += [name] * (not waiting.pop(done[1]))
        elif " collective-permute(" in line:
            exposed.append(name)
    return exposed


def on_mock_gpus():
    """One GPU compiles for eight. Kernels see one rank's tokens, and a GEMM runs while FP8 codes travel."""
    jax.config.update("mock_num_gpu_processes", 8)

    def compiled(function, *arguments):
        shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=spec) for shape, spec in arguments]
        step = jax.grad(lambda *x: jnp.square(function(*x)).sum().astype(jnp.float32), range(len(shapes)))
        return jax.jit(step).lower(*shapes).compile().as_text()

    def attention(*qkv):
        return Case(True, "swap").function(dict(zip("qkv", qkv, strict=True)), None, **Case(True, "swap").division)

    with jax.set_mesh(mesh_of(c=4, t=2)):
        text = compiled(attention, *[((1, 32768, 8, 128), P(None, "c", "t"))] * 3)
    assert text.count('"__cudnn$fmha') == 18 and "32768" not in re.sub(r"metadata=.*|backend_config=.*", "", text)
    assert "collective-permute" in text and "all-gather" not in text and " conditional(" not in text
    assert not unhidden(text[: text.index('"__cudnn$fmhaSoftmaxBackward')], '"__cudnn$fmha')  # of the forward pass

    sets = [quantizers(RECIPES["current"])] * 2
    operands = ((2, 4096, 1024), P("d", "t")), ((1024, 2, 4096), P(None, None, "t")), ((4096, 1024), P("t"))
    with jax.set_mesh(mesh_of(d=2, t=4)), te.autocast(mesh_resource=te.MeshResource("d", tpsp_resource="t")):
        text = compiled(lambda *x: fused_mlp(*x, sets, 1), *operands)
    assert text.count(f'"{cublas.FP8_CALL}"') == 6 * 4 and "all-gather" not in text and "reduce-scatter" not in text
    assert not unhidden(text, cublas.FP8_CALL)


partial = functools.partial
_SINK = {"extra": {"sink": (1, HEADS, 1, 1)}, "return_max_logit": True}
_PADDED = {"told": LENGTHS, "mask": "padding_causal"}
_OFFSETS = SequenceDescriptor.from_seqlens_and_offsets(
    (np.int32([[9, 20], [30, -1]]), np.int32([[13, 12], [7, -1]])),
    (np.int32([[0, 11, -1], [1, -1, -1]]), np.int32([[2, 15, -1], [20, -1, -1]])),
)
_TP_CP, _FSDP_TP = {"cp_resource": "c", "tpsp_resource": "t"}, {"fsdp_resource": "f", "tpsp_resource": "t"}
CHECKS = {
    "ring-swapped-sink": partial(attention, True, "swap", extra=_SINK["extra"]),
    "all-gather-packed-striped": partial(attention, False, 1, IDS, **PACKED),
    "gemm-delayed": partial(collective_gemm, two_layers, "delayed"),
}
FULL = {
    "ring": partial(attention, True),
    "ring-window": partial(attention, True, window_size=(5, 0), hops=1),
    "ring-swapped-window": partial(attention, True, "swap", window_size=(3, 0), hops=2),
    "ring-swapped-padded": partial(attention, True, "swap", **_PADDED),
    "ring-bottom-right-padded": partial(attention, True, told=LENGTHS, mask="padding_causal_bottom_right"),
    "ring-striped": partial(attention, True, 1),
    "ring-packed-striped-window": partial(attention, True, 1, IDS, window_size=(6, 0), **PACKED),
    "ring-packed-offsets": partial(attention, True, "", _OFFSETS, mask="padding_causal_bottom_right", **PACKED),
    "all-gather-swapped": partial(attention, False, "swap"),
    "all-gather-no-mask": partial(attention, False, mask="no_mask"),
    "all-gather-two-sided-window": partial(attention, False, "swap", mask="no_mask", window_size=(7, 2)),
    "all-gather-more-keys": partial(attention, False, "swap", keys=48, mask="causal_bottom_right"),
    "all-gather-packed-wide-stripes": partial(attention, False, 4, IDS, window_size=(9, 0), **PACKED),
    "max-logit": lambda: Case(True, "swap", **_SINK, **_PADDED).check(mesh_of(d=2, c=2), spec=P("d", "c")),
    "fp8": in_fp8,
    "tuple-of-axes": lambda: Case(True, "swap").check(mesh_of(a=2, b=2), ("a", "b"), P(None, ("a", "b"))),
    "explicit": lambda: Case(True, 1, IDS, **PACKED).check(mesh_of(EXPLICIT, c=2, t=2), spec=P(None, "c", "t")),
    "vmap-remat": lambda: Case(True, "swap").check(mesh_of(c=2), wrap=transformed),
    "shard_map": partial(in_shard_map, True),
    "shard_map-unchecked": partial(in_shard_map, False),
    "gathered-bias": partial(gathered, extra={"bias": (1, HEADS, TOKENS, TOKENS)}),
    "gathered-dropout": partial(gathered, EXPLICIT, seed=np.uint32([1, 2]), dropout_probability=0.3),
    **{f"tp-cp-{k}": partial(layer, r, _TP_CP, c=4, t=2) for k, r in EXACT_RECIPES.items() if k != "block"},
    "tp-cp-block": partial(layer, RECIPES["block"], _TP_CP, 512, c=2, t=2),
    "fsdp-tp-cp": partial(layer, RECIPES["current"], _TP_CP | _FSDP_TP, f=2, c=2, t=2),
    **{f"fsdp-tp-{k}": partial(layer, EXACT_RECIPES[k], _FSDP_TP, f=2, t=2) for k in ("block", "mx", "nvfp4")},
    **{f"gemm-{name}": partial(collective_gemm, two_layers, name) for name in ("plain", "current", "mx", "nvfp4")},
    "gemm-block": partial(collective_gemm, two_layers, "block", tokens=512, hidden=512),
    "gemm-sequence-first": partial(collective_gemm, two_layers, "current", order=-1),
    "gemm-explicit": partial(collective_gemm, two_layers, "current", EXPLICIT),
    "gemm-split-blocks": partial(collective_gemm, two_layers, "mx", tokens=64, rings=False),
    **{f"mlp-{name}": partial(collective_gemm, fused_mlp, name) for name in ("plain", "delayed", "mx")},
    "any-pair-of-collectives": any_pair_of_collectives,
    "unusable-context-axes": unusable_context_axes,
    "mlp-fsdp": partial(collective_gemm, fused_mlp, "current", fsdp=True),
}

if __name__ == "__main__":
    warnings.simplefilter("error", SlowFallbackWarning)
    print(json.dumps({name: outcome((CHECKS | FULL)[name]) for name in sys.argv[1:]}))
