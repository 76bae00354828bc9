"""What the modules share: the state of their quantizers, and how they declare parameters."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from tek.common.recipe import Recipe
from tek.jax import sharding
from tek.jax.dense import dense
from tek.jax.flax import checks
from tek.jax.fused import Dense
from tek.jax.placement import on_any_mesh, spec_of
from tek.jax.quantize import NVTE_FP8_COLLECTION_NAME, QuantizerFactory, QuantizerSet
from tek.jax.quantize.quantizer import DelayedScaleQuantizer
from tek.jax.quantize.reuse import for_one_use

Initializer = Callable[..., Any]
Axes = Sequence[str | None]

#: For each member of a `QuantizerSet`, how the names of its variables start.
_PREFIXES = {"x": "x", "kernel": "kernel", "dgrad": "grad"}
_RNG_STREAM = "sr_rng"
DEFAULT_KERNEL_INIT = nn.initializers.variance_scaling(1.0, "fan_in", "truncated_normal")


class TransformerEngineBase(nn.Module):
    """The parent of modules that quantize."""

    def generate_quantizer_set(
        self,
        postfix: str = "",
        variable_collection: str | None = None,
        quantization_checkpoint_name: str | None = None,
        fp8_recipe: Recipe | None = None,
        n_groups: int | None = None,
    ) -> QuantizerSet:
        """The quantizers of one GEMM, by `fp8_recipe` or else the active recipe.

        Delayed scaling keeps `{x,kernel,grad}<postfix>_{scale,amax_history}` in `variable_collection`, by default
        `fp8_metas`. Stochastic rounding draws a key from the stream `sr_rng`, if there is one.
        """
        create = functools.partial(
            QuantizerFactory.create_set,
            fp8_recipe=fp8_recipe,
            n_groups=n_groups,
            checkpoint_name=quantization_checkpoint_name,
            name="/".join(self.path) + postfix,
        )
        quantizers = create()
        specs = [getattr(getattr(quantizers, member), "spec", None) for member in _PREFIXES]
        if self.has_rng(_RNG_STREAM) and any(spec and spec.stochastic for spec in specs):
            quantizers = create(stochastic_rounding_rng_state=self.make_rng(_RNG_STREAM))
        return self._with_state(quantizers, variable_collection or NVTE_FP8_COLLECTION_NAME, postfix)

    @nn.nowrap
    def _with_state(self, fresh: QuantizerSet, collection: str, postfix: str) -> QuantizerSet:
        stored: dict[str, Any] = {}
        for member, prefix in _PREFIXES.items():
            if not isinstance(quantizer := getattr(fresh, member), DelayedScaleQuantizer):
                continue
            if not (
                self.is_mutable_collection(collection) or self.has_variable(collection, f"{prefix}{postfix}_scale")
            ):
                raise ValueError(
                    f"the variables have no {collection!r} for {'/'.join(self.path) or type(self).__name__}; accepted "
                    "under delayed scaling: all the collections of an `init` that ran under the same recipe"
                )
            state = {
                part: self.variable(collection, f"{prefix}{postfix}_{part}", getattr, quantizer, part).value
                for part in ("scale", "amax_history")
            }
            for part, x in state.items():
                outer = self._before_lifting(collection).get(f"{prefix}{postfix}_{part}")
                if isinstance(outer, jax.core.Tracer) and jax.typeof(outer) == jax.typeof(x):
                    state[part] = outer
            stored[member] = replace(quantizer, **state)
        return for_one_use(replace(fresh, **stored)) if stored else fresh

    @nn.nowrap
    def _before_lifting(self, collection: str) -> Mapping[str, Any]:
        """This module's variables as they were outside the lifted transformations that only pass them on.

        Only there can the uses in several calls of such a transformation meet.
        """
        assert self.scope is not None
        root = self.scope.root
        for module in reversed(nn.module._context.module_stack):
            if not root.path or module is None or module.scope is None:
                break
            outer = module.scope.root
            if self.path[: len(outer.path)] == outer.path and _barriers(outer) == _barriers(root):
                root = outer
        found: Any = root.variables().get(collection, {})
        for name in self.path[len(root.path) :]:
            found = found.get(name, {})
        return found


def _barriers(scope: Any) -> int:
    """How many lifted transformations around a scope may change its variables, or like `nn.jit` keep their trace."""
    lifts = re.findall(r"(\w*)\(", "/".join(scope.debug_path))
    return sum(name not in ("remat", "scan", "cond", "switch", "vmap") for name in lifts)


class Labelled(nn.LogicallyPartitioned):
    """A parameter with its logical axes, which NNX can take even where no mesh and rules can place it."""

    __eq__ = nn.LogicallyPartitioned.__eq__

    def unbox(self, apply_constraint: bool = True) -> Any:
        """Flax's own constraint refuses manual mesh axes, and on explicit ones it only asserts."""
        mesh = sharding.active_mesh()
        if not (apply_constraint and (mesh.explicit_axes or mesh.manual_axes)):
            return super().unbox(apply_constraint)
        placeable = isinstance(self.value, jax.Array) and divides(self.names)
        return sharding.with_sharding_constraint_by_logical_axes(self.value, self.names if placeable else None)

    def to_nnx_metadata(self) -> dict[str, Any]:
        ruled = {None, *(name for name, _ in nn.get_logical_axis_rules())}
        placeable = sharding.is_mesh_available() and ruled.issuperset(self.names)
        return super().to_nnx_metadata() | ({} if placeable else {"eager_sharding": False})


def labelled(init: Initializer, axes: Sequence[str | None]) -> Initializer:
    return lambda *arguments: Labelled(init(*arguments), tuple(axes))


def parameter(module: Any, name: str, init: Initializer, shape: tuple[int, ...], field: str = "") -> jax.Array:
    """A parameter in the module's `dtype`, labelled with the logical axes in its `field`."""
    if axes := field and getattr(module, field):
        if len(axes) != len(shape):
            raise ValueError(f"{field} is {axes}; accepted: a name for each dimension of {shape}")
        init = labelled(init, axes)
    return module.param(name, init, shape, module.dtype)


def divides(axes: Sequence[str | None] | None) -> bool:
    """Whether any of these logical names is an axis of the active mesh.

    Names that nothing resolves still label a parameter, for `nn.get_partition_spec`.
    """
    known = {None, *sharding.get_sharding_map_logic_axis_to_mesh_axis()}
    if not axes or not (nn.get_logical_axis_rules() or known.issuperset(axes)):
        return False
    return any(sharding.resolve_logical_axes(axes, len(axes)) or ())


def stacked(*inits: Initializer) -> Initializer:
    """For a kernel [inputs, matrices, features], each of whose matrices starts as it would alone."""

    def init(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        keys = jax.random.split(key, len(inits))
        return jnp.stack([one(keys[i], (*shape[:-2], shape[-1]), dtype) for i, one in enumerate(inits)], -2)

    return init


def dropped(module: nn.Module, stream: str, x: jax.Array, rate: float, dims: tuple[int, ...]) -> jax.Array:
    """Dropout whose mask is the same along `dims`. Flax's own fails on explicit mesh axes."""
    shape = [1 if axis in dims else size for axis, size in enumerate(x.shape)]
    kept = jax.random.bernoulli(module.make_rng(stream), 1 - rate, shape)
    return jnp.where(kept, x.astype(jnp.float32) / (1 - rate or 1), 0).astype(x.dtype)


class LowRank(NamedTuple):
    """The unquantized term x · a · b · gain. All features but the last are separate projections."""

    a: jax.Array
    b: jax.Array
    gain: float | None


class Projection(NamedTuple):
    dense: Dense
    low_rank: LowRank | None

    def adapted(self, y: jax.Array, x: Any, axis: tuple[int, ...] = (-1,)) -> jax.Array:
        """The product y of x and the kernel, plus any low-rank term."""
        if self.low_rank is None:
            return y
        a, b, gain = self.low_rank

        def add(y: jax.Array, hidden: jax.Array, b: jax.Array) -> jax.Array:
            term = jnp.einsum("...r,...rf->...f", hidden, b.astype(x.dtype))
            return y + (term if gain is None else term * gain)

        return on_any_mesh(add, spec_of(y), y, dense(x, a, contracting_dims=(axis, tuple(range(len(axis))))), b)


def projection(
    module: Any,
    summed: tuple[int, ...],
    features: tuple[int, ...],
    init: Initializer,
    prefix: str = "",
    fields: str = "",
    postfix: str = "",
) -> Projection:
    """Declare one GEMM's variables. Its parameters start with `prefix`, and its `*_axes` fields end in `fields`."""
    kernel = parameter(module, f"{prefix}kernel", init, summed + features, f"kernel_axes{fields}")
    if divides(axes := getattr(module, f"kernel_axes{fields}")):
        kernel = sharding.with_sharding_constraint_by_logical_axes(kernel, axes)
    bias = low_rank = None
    if module.use_bias:
        bias = parameter(module, f"{prefix}bias", module.bias_init, features, f"bias_axes{fields}")
    if module.enable_low_rank_adaptation:
        rank, alpha = (
            checks.size("low_rank_adaptation_dim", module.low_rank_adaptation_dim),
            module.low_rank_adaptation_alpha,
        )
        a = parameter(module, f"{prefix}lora_a_kernel", init, (*summed, *features[:-1], rank))
        b = parameter(module, f"{prefix}lora_b_kernel", nn.initializers.zeros, (*features[:-1], rank, features[-1]))
        low_rank = LowRank(a, b, None if alpha is None else alpha / rank)
    named = {"postfix": postfix} if postfix else {}  # a subclass's method may have a default of its own
    quantizers = module.generate_quantizer_set(
        **named, quantization_checkpoint_name=module.quantization_checkpoint_name
    )
    return Projection(Dense(jnp.asarray(kernel), bias, quantizers), low_rank)
