"""Checks that need four devices. `test_sharding` runs them in a process of their own, on simulated CPUs."""

import functools
import json
import re
import traceback
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tek.jax as te
from tek.common.recipe import NVFP4BlockScaling
from tek.jax import cublas
from tek.jax.dense import dense
from tek.jax.flax import DenseGeneral
from tek.jax.product import product
from tek.jax.quantize import QuantizeLayout, QuantizerFactory, ScalingMode
from tek.jax.tests.support import (
    CURRENT,
    DELAYED,
    RECIPES,
    assert_equal,
    assert_same,
    layer,
    normal,
    passes,
    problem,
    quantizers,
    step,
)
from tek_kernels import host
from tek_kernels.hardware import why_no_triton

#: The mesh axes of M, K and N.
ROWS_AND_COLUMNS, SUMMED, TUPLE = ("a", None, "b"), ("a", "b", None), (("a", "b"), None, None)


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind))


def specs(m, k, n):
    return P(m, k), P(k, n), P(n), P(m, n)


def uneven(m=256, k=256, n=256):
    """Every operand has its amax in one shard, so that a scale from one shard alone shows."""
    x, kernel, bias, grad = problem(m, k, n)
    x[-1, -1], kernel[0, 0], grad[0, -1] = 23, 19, 29
    return x, kernel, bias, grad


def placed(arrays, mesh, axes):
    return [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip(arrays, specs(*axes), strict=True)]


def gathers(program):
    return re.findall(r"\S+ all-gather(?:-start)?\(", program.as_text())


def divided(recipe, axes):
    """Under `jit`, each shard casts its own part: nothing is gathered."""
    arrays = uneven(k=512) if recipe.float8_block_scaling() else uneven()  # the whole has tiles in fours
    arguments = *placed(arrays, mesh_of(), axes), quantizers(recipe)
    program = step.lower(*arguments).compile()
    assert_same(program(*arguments), step(*arrays, quantizers(recipe)))
    assert not gathers(program)


def ragged(recipe):
    """A shard that would split a block is gathered."""
    arrays = uneven(24, 40, 56)
    assert_same(step(*placed(arrays, mesh_of(), SUMMED), quantizers(recipe)), step(*arrays, quantizers(recipe)))


def padded_scales():
    """Six 128x128 tiles have eight scales, which two shards of three cannot make."""
    quantize, x = (
        jax.jit(quantizers(RECIPES["block"]).kernel.quantize),
        normal(128, 768) * 2.0 ** (np.arange(768) // 128),
    )
    assert_equal(quantize(jax.device_put(x.astype("float32"), NamedSharding(mesh_of(), P(None, "a")))), quantize(x))


def explicit():
    expected, mesh = step(*uneven(), quantizers(DELAYED)), mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        arrays = placed(uneven(), mesh, ROWS_AND_COLUMNS)
        found = step(*arrays, quantizers(DELAYED))
        tensor = jax.jit(lambda x: quantizers(CURRENT).x.quantize(x))(arrays[3])
    assert_same(found, expected)
    assert jax.typeof(found[0]).sharding.spec == jax.typeof(tensor.rowwise_tensor.data).sharding.spec == P("a", "b")


def mapped(recipe, axes):
    *operands, result = specs(*axes)
    function = jax.shard_map(layer, mesh=mesh_of(), in_specs=(*operands, P()), out_specs=result)
    found = jax.jit(functools.partial(passes, function))(*uneven(), quantizers(recipe))
    assert_same(found, step(*uneven(), quantizers(recipe)))


def mapped_unchecked(recipe):
    """Data parallelism with the gradient taken inside, and no types to say what varies."""

    def local(*arguments):
        y, dx, dkernel, dbias, state = passes(layer, *arguments)
        return y, dx, *jax.lax.psum((dkernel, dbias), ("a", "b")), state

    rows = P(("a", "b"))
    layout = {"in_specs": (*specs(*TUPLE), P()), "out_specs": (rows, rows, P(), P(), P())}
    function = jax.shard_map(local, mesh=mesh_of(), check_vma=False, **layout)
    assert_same(jax.jit(function)(*uneven(), quantizers(recipe)), step(*uneven(), quantizers(recipe)))


def fp8_products(kind, axes):
    """The rule that divides cuBLASLt's GEMM, around a product that the CPU can run."""

    def widened(operands, *_):
        a, b, scale, *bias = (x.astype("float32") for x in operands)
        return a @ b.T * scale + sum(x[None] for x in bias)

    def function(x, kernel, bias):
        a, b = (matrix.astype("float8_e4m3fn") for matrix in (x, kernel.T))
        return product(a, b, 1, "float32", False, jax.numpy.float32(2), bias)

    with mock.patch.object(cublas, "fp8_gemm", widened):
        expected, mesh = jax.jit(function)(*uneven()[:3]), mesh_of(kind)
        with jax.set_mesh(mesh):
            arrays = placed(uneven(), mesh, axes)[:3]
            inside = jax.sharding.auto_axes(function, out_sharding=specs(*axes)[3]) if mesh.explicit_axes else function
            program = jax.jit(inside).lower(*arrays).compile()
    assert_same(program(*arrays), expected)
    assert not gathers(program)


def interpreted():
    if why_no_triton():
        pytest.skip()
    arrays = uneven(32, 32, 32)
    expected = jax.jit(layer)(*arrays[:3], quantizers(CURRENT))
    with host.interpreter():
        found = jax.jit(functools.partial(layer))(*placed(arrays, mesh_of(), SUMMED)[:3], quantizers(CURRENT))
    assert_same(found, expected)


def logical_axes():
    """By the `MeshResource` in force at each call, or by Flax's rules."""
    x, kernel, bias, _ = uneven()
    function, mesh = jax.jit(functools.partial(dense, output_axes=("nvte_batch", "nvte_hidden_tp"))), mesh_of()

    def expect(y, spec):
        assert y.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2), y.sharding

    with jax.set_mesh(mesh):
        for roles, spec in (
            ({"dp_resource": "a", "tp_resource": "b"}, P("a", "b")),
            ({"dp_resource": ("b", "a")}, P(("b", "a"))),
        ):
            with te.autocast(mesh_resource=te.MeshResource(**roles)):
                expect(function(x, kernel), spec)
        model = DenseGeneral(256, kernel_axes=(None, "mlp"), input_axes=("batch", None))
        with nn.logical_axis_rules((("batch", "b"), ("mlp", "a"))):
            expect(jax.jit(model.apply)({"params": {"kernel": kernel, "bias": bias}}, x), P("b", "a"))
        with pytest.raises(ValueError, match="the logical axis 'batch' has no Flax rule"):
            dense(x, kernel, input_axes=("batch", None))


def users_own_rule():
    """Shardy accepts the factors of every mode, and carries a sharding through them to both copies."""

    def zeros(shapes, _):
        return [*map(jax.numpy.zeros, shapes)]

    x = jax.device_put(normal(128, 256), NamedSharding(mesh_of(), P("a", "b")))
    for mode in (ScalingMode.CURRENT_TENSOR_SCALING, ScalingMode.MXFP8_1D_SCALING, ScalingMode.NVFP4_2D_SCALING):
        cast = jax.eval_shape(QuantizerFactory.create(scaling_mode=mode).quantize, x)
        results = [a for copy in (cast.rowwise_tensor, cast.colwise_tensor) for a in (copy.data, copy.scale_inv)]
        *specs, sizes = mode.get_shardy_sharding_rules(x.shape, "q", -1, QuantizeLayout.ROWWISE_COLWISE, True)
        given = []

        def partition(mesh, operands, found, given=given):
            given += [result.sharding.spec for result in found]
            parts = [result.sharding.shard_shape(result.shape) for result in found]
            return mesh, functools.partial(zeros, parts), [a.sharding for a in found], (operands[0].sharding,)

        call = custom_partitioning(lambda x: zeros([a.shape for a in results], x))  # noqa: B023
        mappings = [ArrayMapping(*spec) for spec in specs]
        call.def_partition(partition, sharding_rule=SdyShardingRule((mappings[0],), tuple(mappings[1:]), **sizes))
        jax.jit(call).lower(x).compile()
        row, col = P("a", "b"), P("b", "a") if mode.is_colwise_transposed else P("a", "b")
        assert given[::2] == [row, col] and (mode.is_tensor_scaling() or given[1::2] == [row, col]), given


_AXES = {"delayed": ROWS_AND_COLUMNS, "current": TUPLE, "block": SUMMED, "mx": ROWS_AND_COLUMNS, "nvfp4": SUMMED}
CHECKS = {
    **{f"jit-{name}": functools.partial(divided, RECIPES[name], axes) for name, axes in _AXES.items()},
    "jit-ragged": functools.partial(ragged, RECIPES["mx"]),
    "jit-padded-scales": padded_scales,
    "jit-explicit-axes": explicit,
    "jit-fp8-gemm": functools.partial(fp8_products, AxisType.Auto, ROWS_AND_COLUMNS),
    "jit-fp8-gemm-summed": functools.partial(fp8_products, AxisType.Explicit, SUMMED),
    "jit-interpreter": interpreted,
    "shard_map-delayed": functools.partial(mapped, DELAYED, ROWS_AND_COLUMNS),
    "shard_map-current": functools.partial(mapped, CURRENT, TUPLE),
    "shard_map-nvfp4": functools.partial(mapped, NVFP4BlockScaling(disable_stochastic_rounding=True), ROWS_AND_COLUMNS),
    "shard_map-unchecked-delayed": functools.partial(mapped_unchecked, DELAYED),
    "shard_map-unchecked-current": functools.partial(mapped_unchecked, CURRENT),
    "users-own-rule": users_own_rule,
    "logical-axes": logical_axes,
}


def outcome(check):
    try:
        check()
    except pytest.skip.Exception:
        return "skipped"
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return "passed"


if __name__ == "__main__":
    print(json.dumps({name: outcome(check) for name, check in CHECKS.items()}))
