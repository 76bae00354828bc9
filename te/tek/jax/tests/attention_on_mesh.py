"""Checks of attention that need eight devices. `test_attention_sharding` runs them on simulated CPUs."""

import collections
import functools
import json
import re
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tek.jax as te
from tek.common.recipe import DelayedScaling
from tek.jax import cuda
from tek.jax.attention import SequenceDescriptor, cudnn
from tek.jax.flax.attention import DotProductAttention
from tek.jax.softmax import SoftmaxFusionType, softmax
from tek.jax.tests.attention_support import BATCH, HEADS, IDS, SIZE, THD, TOKENS, arrays, attend, passes, run, visible
from tek.jax.tests.on_mesh import outcome
from tek.jax.tests.support import assert_same, normal
from tek_kernels.plan import Plan

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
#: The mesh axes of the batch and of the heads.
BATCH_TUPLE, HEADS_TUPLE = (("a", "b"), "c"), ("a", ("b", "c"))
SHARED = {"bias": (1, HEADS, TOKENS, TOKENS), "sink": (1, HEADS, 1, 1)}
PACKED = functools.partial(attend, **THD)


def mesh_of(kind=AUTO):
    return jax.make_mesh((2, 2, 2), ("a", "b", "c"), (kind,) * 3)


def specs(tree, axes):
    """An array is divided along each of the batch and the heads that it has enough of."""
    (batch, heads), shards = axes, 2 ** len(axes[1]) if isinstance(axes[1], tuple) else 2

    def spec(path, x):
        name = jax.tree_util.keystr(path)
        if any(f"'{key}'" in name for key in "qkv"):
            return P(batch, None, None if x.shape[2] % shards else heads)
        return P(batch if len(x) == BATCH else None, *[heads] * (x.ndim == 4 and x.shape[1] == HEADS))

    return jax.tree.map_with_path(spec, tree)


def placed(tree, mesh, axes):
    return jax.tree.map(lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), tree, specs(tree, axes))


def collectives(program):
    """How many arrays each kind moves. XLA may join several in one instruction."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    found = re.findall(rf" ({kinds})(?:-start)?\((.*?)\)", program.as_text())
    return collections.Counter(kind for kind, operands in found for _ in operands.split(","))


def divided(function, arguments, axes=BATCH_TUPLE, kind=AUTO, sums=0):
    """Under `jit`, nothing crosses between shards but `sums` arrays that several of them add to."""
    expected, mesh = run(function, *arguments), mesh_of(kind)
    with jax.set_mesh(mesh):
        given = placed(arguments, mesh, axes)
        program = jax.jit(functools.partial(passes, function)).lower(*given).compile()
        assert_same(program(*given), expected)
    assert collectives(program) == collections.Counter({"all-reduce": sums}), collectives(program)


def with_everything(x, ids):
    return PACKED(x, ids, seed=jax.random.key(1), dropout_probability=0.3, return_max_logit=True)


def by_index(graph, score, tensors):
    place = graph.add(a=graph.gen_index(input=score, axis=0), b=graph.gen_index(input=score, axis=1))
    return graph.mul(a=score, b=graph.cos(input=place))


def fp8_with_shared_keys(groups, sums):
    with te.autocast(True, DelayedScaling(fp8_dpa=True)):
        divided(attend, (arrays(groups),), HEADS_TUPLE, sums=sums)


def an_axis_longer_than_the_key_heads(kind):
    x, mesh = arrays(groups=2), jax.make_mesh((2, 4), ("a", "b"), (kind, kind))
    expected = run(attend, x)
    with jax.set_mesh(mesh):
        given = jax.device_put(x, {"q": P("a", None, "b"), "k": P("a"), "v": P("a")})
        program = jax.jit(functools.partial(passes, attend)).lower(given).compile()
        assert_same(program(given), expected)
    assert collectives(program) == {"all-reduce": 2}, collectives(program)


def mapped(check_vma):
    """With `check_vma`, the gradient is taken outside. Without, inside."""
    arguments, mesh = (arrays(**SHARED), IDS), mesh_of()
    layout, heads = specs(arguments, BATCH_TUPLE), P(("a", "b"), None, "c")

    def local(x, ids):
        out, grads = passes(PACKED, x, ids)
        return out, grads | jax.lax.psum({name: grads[name] for name in SHARED}, ("a", "b"))

    if check_vma:
        function = functools.partial(passes, jax.shard_map(PACKED, mesh=mesh, in_specs=layout, out_specs=heads))
    else:
        function = jax.shard_map(local, mesh=mesh, in_specs=layout, out_specs=(heads, layout[0]), check_vma=False)
    program = jax.jit(function).lower(*placed(arguments, mesh, BATCH_TUPLE)).compile()
    assert_same(program(*placed(arguments, mesh, BATCH_TUPLE)), run(PACKED, *arguments))
    assert collectives(program) == {"all-reduce": 2}, collectives(program)


def mapped_eagerly():
    x, heads = arrays(), P(("a", "b"), None, "c")
    assert_same(jax.shard_map(attend, mesh=mesh_of(), in_specs=heads, out_specs=heads)(x), jax.jit(attend)(x))


def partly_mapped():
    """The batch's axes are manual, and that of the heads is not."""
    rows = P(("a", "b"))
    function = jax.shard_map(PACKED, mesh=mesh_of(), in_specs=rows, out_specs=rows, axis_names={"a", "b"})
    assert_same(run(function, *placed((arrays(), IDS), mesh_of(), BATCH_TUPLE)), run(PACKED, arrays(), IDS))


def mapped_over_a_divided_axis(kind):
    """As a pipeline maps its stages."""
    x, mesh = {name: np.stack([x, x[::-1]]) for name, x in arrays().items()}, mesh_of(kind)
    function = functools.partial(passes, jax.vmap(attend))
    expected = jax.jit(function)(x)
    with jax.set_mesh(mesh):
        given = jax.device_put(x, P("a", "b", None, "c"))
        program = jax.jit(function).lower(given).compile()
        assert_same(program(given), expected)
    assert not collectives(program), collectives(program)


def gathered(kind):
    """Tokens that are divided are gathered, as are keys that lie otherwise than the queries."""
    x, mesh, layout = arrays(), mesh_of(kind), {"q": P("a", "b"), "k": P(None, None, "c"), "v": P()}
    expected = run(attend, x)
    with jax.set_mesh(mesh):
        assert_same(run(attend, jax.device_put(x, layout)), expected)


def context_parallelism():
    module, x = DotProductAttention(SIZE, HEADS, context_parallel_axis="b"), arrays()
    with jax.set_mesh(jax.make_mesh((8, 1), ("a", "b"), (AUTO, AUTO))):
        jax.eval_shape(lambda: module.apply({}, *x.values()))
    with mesh_of(), pytest.raises(ValueError, match="12 queries and 12 keys; accepted: multiples of 8"):
        module.copy(context_parallel_axis=("a", "b"), context_parallel_causal_load_balanced=True).apply({}, *x.values())


def lowered_for_cuda(function, target):
    """The lines of a `shard_map`'s two passes that call `target`."""
    x, mesh = arrays(dtype="bfloat16"), mesh_of()
    layout, heads = specs((x, IDS), BATCH_TUPLE), P(("a", "b"), None, "c")
    step = jax.jit(functools.partial(passes, jax.shard_map(function, mesh=mesh, in_specs=layout, out_specs=heads)))
    with mock.patch.object(cuda, "architecture", lambda index=0: 90):
        text = step.trace(x, IDS).lower(lowering_platforms=("cuda",)).as_text()
    return [line for line in text.splitlines() if "custom_call" in line and target in line]


def cudnn_on_shards():
    with mock.patch.object(cudnn, "_version", lambda: 91900):
        calls = lowered_for_cuda(functools.partial(attend, mask="causal"), "__cudnn$fmhaSoftmax")
    assert len(calls) == 2 and all(f"<1x{TOKENS}x4x{SIZE}xbf16>, tensor<1x{TOKENS}x2x{SIZE}x" in x for x in calls)


def kernels_on_shards():
    if cuda.why_no_launch(Plan({}, {}, ()), 90):
        pytest.skip()
    calls = lowered_for_cuda(PACKED, cuda.TARGET)
    assert len(calls) == 3 and all(f"<{TOKENS}x4x{SIZE}xbf16>, tensor<{TOKENS}x2x{SIZE}x" in x for x in calls)


def masked_softmax(x, mask):
    return softmax(x["logits"], mask, 0.5, SoftmaxFusionType.SCALED_MASKED)


def causal_softmax_of_divided_rows(kind):
    x = {"logits": normal(2, 2, 4, 4)}

    def function(x):
        return softmax(x["logits"], None, 0.5, SoftmaxFusionType.SCALED_UPPER_TRIANG_MASKED)

    expected = run(function, x)
    with jax.set_mesh(mesh_of(kind)):
        assert_same(run(function, jax.device_put(x, P("a", None, "b", "c"))), expected)


_LENGTHS = SequenceDescriptor.from_seqlens(np.int32([12, 5, 0, 9]))
_LOGITS = {"logits": normal(BATCH, HEADS, TOKENS, TOKENS)}, ~visible()
_SINK = arrays(sink=SHARED["sink"]), IDS
#: Each is a function and its arguments.
CHECKS = {
    "jit-causal": (divided, functools.partial(attend, mask="causal"), (arrays(),)),
    "jit-packed-dropout-sink-max-logit": (divided, with_everything, _SINK, HEADS_TUPLE, AUTO, 2),
    "jit-two-key-heads-on-four-shards": (an_axis_longer_than_the_key_heads, AUTO),
    "explicit-bias-sink-mask": (divided, attend, (arrays(**SHARED), ~visible()), BATCH_TUPLE, EXPLICIT, 2),
    "shard_map": (mapped, True),
    "shard_map-cudnn-lowering": (cudnn_on_shards,),
    "context-parallelism": (context_parallelism,),
}
MORE_CHECKS = {
    "jit-lengths-bias": (divided, attend, (arrays(bias=(BATCH, 1, TOKENS, TOKENS)), _LENGTHS), HEADS_TUPLE, AUTO, 1),
    "jit-bias-sink-mask": (divided, attend, (arrays(**SHARED), ~visible()), BATCH_TUPLE, AUTO, 2),
    "jit-score-mod": (divided, functools.partial(attend, score_mod=by_index), (arrays(groups=8),)),
    "jit-fp8-one-key-head": (fp8_with_shared_keys, 1, 2),
    "jit-fp8-two-key-heads": (fp8_with_shared_keys, 2, 4),  # the rounded keys and values are put together too
    "explicit-packed-dropout-sink-max-logit": (divided, with_everything, _SINK, HEADS_TUPLE, EXPLICIT, 2),
    "explicit-two-key-heads-on-four-shards": (an_axis_longer_than_the_key_heads, EXPLICIT),
    "shard_map-unchecked": (mapped, False),
    "shard_map-eager": (mapped_eagerly,),
    "shard_map-some-axes": (partly_mapped,),
    "shard_map-kernel-lowering": (kernels_on_shards,),
    **{f"{kind.name.lower()}-vmap": (mapped_over_a_divided_axis, kind) for kind in (AUTO, EXPLICIT)},
    **{f"{kind.name.lower()}-gathered": (gathered, kind) for kind in (AUTO, EXPLICIT)},
    **{f"{x.name.lower()}-softmax-gathered": (causal_softmax_of_divided_rows, x) for x in (AUTO, EXPLICIT)},
    **{f"{x.name.lower()}-softmax": (divided, masked_softmax, _LOGITS, BATCH_TUPLE, x) for x in (AUTO, EXPLICIT)},
}

if __name__ == "__main__":
    print(json.dumps({name: outcome(functools.partial(*(CHECKS | MORE_CHECKS)[name])) for name in sys.argv[1:]}))
