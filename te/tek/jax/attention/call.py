"""One pass of attention as a call of tek's primitive. Its backend is chosen as it is lowered, for each shard."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from tek.jax import cuda, private
from tek.jax.attention import context, cudnn, library
from tek.jax.attention.division import Layout
from tek.jax.attention.settings import Named, Settings, results_of
from tek.jax.primitive import bind, partitioned, without_mesh
from tek_kernels import choices
from tek_kernels.plan import Array


def attend(settings: Settings, inputs: Named, backward: bool) -> Named:
    """The results that `results_of` lists. Nothing is differentiated."""
    names = tuple(sorted(inputs))
    found = bind(_Pass(settings, names, backward), *(inputs[name] for name in names))
    return dict(zip(results_of(settings.options, inputs, backward), found, strict=True))


@dataclass(frozen=True)
class _Pass:
    """A `primitive.Call`. Operands and results are each sorted by name."""

    settings: Settings
    names: tuple[str, ...]
    backward: bool

    def __repr__(self) -> str:
        return f"fused_attn {self.settings.options.label} {'backward' if self.backward else 'forward'}"

    def _named(self, operands: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Array]]:
        inputs = dict(zip(self.names, operands, strict=True))
        return inputs, results_of(self.settings.options, inputs, self.backward)

    def _run(self, on_cuda: bool, inputs: Named) -> Named:
        if inputs["q"].ndim > 4:
            return self._mapped(on_cuda, inputs)
        if self.settings.context:
            with private.untyped_shards():
                return context.on_shard(attend, self.settings, inputs, self.backward)
        reason = cudnn.why_not(self.settings, inputs, self.backward, cuda.architecture() if on_cuda else 0)
        choices.record("jax", repr(self), "kernel library" if reason else "cuDNN", reason and f"cuDNN: {reason}")
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return (library if reason else cudnn).attend(self.settings, inputs, self.backward)

    def _alone(self, on_cuda: bool, inputs: Named) -> Named:
        """On one device, which plays every rank of a context that is not manual."""
        if not (own := self.settings.context) or own.manual:
            return self._run(on_cuda, inputs)
        if inputs["q"].ndim > 4:
            return lax.map(functools.partial(self._alone, on_cuda), inputs)
        settings = replace(self.settings, context=replace(own, axes=("tek_ranks",)))
        return context.on_one_device(
            functools.partial(replace(self, settings=settings)._run, on_cuda), settings, inputs
        )

    def _mapped(self, on_cuda: bool, inputs: Named) -> Named:
        """Under `vmap`: one larger batch if every array has the batch, and otherwise one element after another."""
        leading, layout = inputs["q"].shape[:2], Layout(inputs)
        if not all("b" in roles for roles in layout.roles.values()):
            return lax.map(functools.partial(self._run, on_cuda), inputs)
        results = self._run(on_cuda, {name: lax.collapse(x, 0, 2) for name, x in inputs.items()})
        return {name: x.reshape(*leading, *x.shape[1:]) for name, x in results.items()}

    def results(self, operands: Sequence[Any]) -> list[tuple[Array, PartitionSpec]]:
        inputs, results = self._named(operands)
        layout = Layout(inputs | results, self.settings.context)
        specs = layout.specs(layout.division(inputs["q"].sharding, typed=True))
        return [(array, specs[name]) for name, array in results.items()]

    def batched(self, operands: Sequence[jax.Array], dims: Sequence[int | None]) -> tuple[Any, list[int]]:
        """The mapped dimension leads every array, where a mesh can divide it like the batch."""
        count = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
        leading = (
            jnp.broadcast_to(x, (count, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)
            for x, dim in zip(operands, dims, strict=True)
        )
        results = bind(self, *leading)
        return results, [0] * len(results)

    def whole(self, operands: Sequence[jax.Array], on_cuda: bool) -> list[jax.Array]:
        return jax.tree.leaves(self._alone(on_cuda, self._named(operands)[0]))

    def divided(self, operands: Sequence[jax.Array], on_cuda: bool) -> list[jax.Array]:
        if self.settings.interpreting and not on_cuda:  # a callback inside `custom_partitioning` is a segfault
            return self.whole(operands, on_cuda)
        inputs, results = self._named(operands)
        layout, run = Layout(inputs | results, self.settings.context), functools.partial(self._run, on_cuda)

        def choose(shapes: tuple[dict[str, Any]]) -> tuple[Any, ...]:
            sharding = shapes[0]["q"].sharding
            specs = layout.specs(division := layout.division(sharding))
            return division, *(
                {name: NamedSharding(sharding.mesh, specs[name]) for name in x} for x in (inputs, results)
            )

        def partition(mesh: Any, shapes: tuple[dict[str, Any]], _: Any) -> tuple[Any, ...]:
            division, taken, given = choose(shapes)
            return mesh, without_mesh(functools.partial(layout.on_shard, division, run)), given, (taken,)

        # `custom_partitioning` refuses array constants. `jit` keeps them inside.
        whole = jax.jit(functools.partial(self._alone, on_cuda))
        call = partitioned(whole, partition, sharding_rule=layout.rule(list(inputs), list(results)))
        return jax.tree.leaves(call(inputs))
