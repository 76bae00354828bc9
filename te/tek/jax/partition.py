"""How an op divides over a mesh under `jit`: each shard runs it on its own part, by the op's rule.

A factor stays divided when each shard's part is whole blocks. Otherwise XLA gathers it first, as it gathers the inputs
of an op that has no rule. Only amaxes and the gradients of parameters cross between shards.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule
from jax.sharding import NamedSharding, PartitionSpec

from tek.jax import manual, rules
from tek.jax.arrays import JAX
from tek.jax.primitive import partitioned, without_mesh
from tek.jax.sharding import axis_names, get_padded_spec
from tek_kernels import host
from tek_kernels.dequantize import DEQUANTIZE
from tek_kernels.layout import scale_array
from tek_kernels.norm import NORM_GRADIENT
from tek_kernels.plan import Array, Op, Plan

Results = dict[str, jax.Array]
#: Gives the amax to cast with, from its name and a shard's own.
Share = Callable[[str, jax.Array], jax.Array]
Run = Callable[[Op, Any, Results, Share | None], Results]
#: For each divided factor, its mesh axes.
Division = dict[str, tuple[str, ...]]

_SUMS = ("dbias", "dgamma", "dbeta", "dweights", "loss")


def results_of(plan: Plan) -> dict[str, Array]:
    return {name: plan.arrays[name] for name in sorted((*plan.outputs, *plan.updated))}


class Problem:
    """An op on operands of given types, whose rows are their first `lead` dimensions. With 0, they are the plan's."""

    def __init__(self, op: Op, options: Any, lead: int, operands: Mapping[str, Any]) -> None:
        self.op, self.options, self.inputs = op, options, host.describe(operands)
        plain = None if lead else op.plan(options, self.inputs, 0)  # which refuses a bad shape, before a rule meets it
        self.rule = rule = rules.rule_of(op, options, {name: x.shape for name, x in self.inputs.items()}, lead or 1)
        flat = {name: Array(rule.flat(name, x.shape), x.dtype) for name, x in self.inputs.items()}
        self.plan = plain or op.plan(options, flat, 0)
        self.results = {name: rule.spread(name, array) for name, array in results_of(self.plan).items()}
        self.arrays = self.inputs | self.results
        self.units = rules.units(rule, self.arrays)

    def _factors(self, name: str) -> str:
        return self.rule.factors(name, len(self.arrays[name].shape))

    def _flatten(self, inputs: Results) -> Results:
        return {name: x.reshape(self.rule.flat(name, x.shape)) for name, x in inputs.items()}

    def whole(self, run: Run, inputs: Results, share: Share | None = None) -> Results:
        results = run(self.op, self.options, self._flatten(inputs), share)
        return {name: results[name].reshape(array.shape) for name, array in self.results.items()}

    def division(self, types: Mapping[str, Any]) -> Division:
        """What can be kept of the operands' shardings."""
        division: Division = {}
        for name in (name for name in self.rule.dims if name in types):
            sharding, factors = types[name].sharding, self._factors(name)
            for factor, entry in zip(
                factors, get_padded_spec(getattr(sharding, "spec", ()), len(factors)), strict=True
            ):
                if factor in self.units and factor not in division:
                    axes = tuple(axis for axis in axis_names(entry) if axis not in axis_names(*division.values()))
                    while axes and self.units[factor] % math.prod(sharding.mesh.shape[axis] for axis in axes):
                        axes = axes[:-1]
                    division[factor] = axes
        return {factor: axes for factor, axes in division.items() if axes}

    def spec(self, name: str, division: Division) -> PartitionSpec:
        return PartitionSpec(*map(division.get, self._factors(name)))

    def _propagation(self) -> SdyShardingRule:
        """Tell Shardy that the arrays share each factor's count of units."""
        sizes: dict[str, int] = {}
        alone: set[str] = set()

        def factor(own: str, size: int, shared: str) -> Any:
            if shared not in self.units:
                return own
            if size == self.units[shared]:
                alone.add(shared)
                return shared
            sizes.update({shared: self.units[shared], own: size // self.units[shared]})
            return CompoundFactor(shared, own)

        def mapping(role: str, name: str) -> ArrayMapping:
            dims = enumerate(zip(self.arrays[name].shape, self._factors(name), strict=True))
            return ArrayMapping(*(factor(f"{role}_{name}_{axis}", *dim) for axis, dim in dims))

        operands = tuple(mapping("in", name) for name in sorted(self.inputs))
        results = tuple(mapping("out", name) for name in self.results)
        given: dict[str, Any] = {name: size for name, size in sizes.items() if name not in alone}
        return SdyShardingRule(operands, results, **given)

    def _origin(self, division: Division, counts: Mapping[str, int]) -> jax.Array:
        """Where a shard would start if each lay in one piece, as it does when only a leading factor is divided."""
        starts = []
        for dim in self.rule.matrix:
            axes = axis_names(*map(division.get, dim))
            size = math.prod(self.rule.sizes[f] // counts.get(f, 1) for f in dim) if axes else 0
            starts.append(lax.axis_index(axes) * size if axes else 0)
        return jnp.array(starts, jnp.int32)

    def _on_shard(self, run: Run, division: Division, counts: Mapping[str, int], inputs: Results) -> Results:
        def others(name: str) -> tuple[str, ...]:
            own = "".join(self.rule.dims.get(name, ()))
            return axis_names(*(axes for factor, axes in division.items() if factor not in own))

        def share(name: str, amax: jax.Array) -> jax.Array:
            return manual.largest(amax, others(name))

        op, options, spec, inputs = self.op, self.options, self.rule.spec, self._flatten(inputs)
        if "seed" in inputs and spec:
            inputs["origin"] = inputs.get("origin", 0) + self._origin(division, counts)
        if op is NORM_GRADIENT:
            inputs["gamma"] = inputs["gamma"].astype(jnp.float32)
        if op is DEQUANTIZE and spec and spec.block:  # a shard's scales have padding of their own
            rows, cols = inputs["data"].shape
            step = -1 if options.flipped else 1
            shape = scale_array(spec, *(rows, cols * (1 + (spec.fmt == "e2m1")))[::step]).shape
            inputs["scale"] = JAX.pad(inputs["scale"], *shape[::step])
        found, results = run(op, rules.on_shard(op, options, counts), inputs, share), {}
        for name, (shape, dtype) in self.results.items():
            part = tuple(size // counts.get(factor, 1) for size, factor in zip(shape, self._factors(name), strict=True))
            x = found[name][tuple(map(slice, self.rule.flat(name, part)))].reshape(part)
            if name in _SUMS:
                x = lax.psum(x, others(name)).astype(dtype)
            results[name] = share(name, x) if name in ("amax", "amax_t") else x
        return results

    def divided(self, run: Run, inputs: Results) -> Results:
        """`whole`, in a form that XLA's partitioner turns into one call on each shard."""

        def partition(mesh: Any, shapes: tuple[dict[str, Any]], _: Any) -> tuple[Any, ...]:
            division = self.division(shapes[0])
            counts = {f: math.prod(mesh.shape[axis] for axis in axes) for f, axes in division.items()}
            operands, results = (
                {name: NamedSharding(mesh, self.spec(name, division)) for name in names}
                for names in (self.inputs, self.results)
            )
            return mesh, without_mesh(lambda local: self._on_shard(run, division, counts, local)), results, (operands,)

        # `custom_partitioning` refuses array constants, such as the Hadamard transform's signs. `jit` hides them.
        whole = jax.jit(lambda arrays: self.whole(run, arrays))
        return partitioned(whole, partition, sharding_rule=self._propagation())(inputs)
