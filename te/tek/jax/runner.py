"""Run any op of `tek_kernels` on JAX arrays: its kernels on CUDA, and elsewhere its reference or the interpreter."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from tek.jax import cuda, manual, private
from tek.jax.arrays import JAX, Sharing
from tek.jax.partition import Problem, Results, Share, results_of
from tek.jax.primitive import bind
from tek_kernels import choices, host
from tek_kernels.plan import Array, Op

__all__ = ["Results", "run", "run_on_tokens"]


def run(op: Op, options: Any, **inputs: Any) -> Results:
    """The outputs of the op's plan, and the new value of each input that it updates. Nothing is differentiated."""
    return run_on_tokens(op, options, 0, inputs)


def run_on_tokens(op: Op, options: Any, lead: int, inputs: Mapping[str, Any], axes: Sequence[str] = ()) -> Results:
    """`run`, where a matrix's rows are `lead` dimensions and its columns the others: see `rules`.

    The shards along the manual mesh `axes` cast with the largest of their amaxes.
    """
    arrays = {name: x if hasattr(x, "dtype") else jnp.asarray(x) for name, x in sorted(inputs.items()) if x is not None}
    call = _OpCall(op, options, lead, tuple(arrays), tuple(axes), host.interpreting)
    names = Problem(op, options, lead, arrays).results
    return dict(zip(names, bind(call, *arrays.values()), strict=True))


def _label(op: Op, options: Any) -> str:
    return f"{op.name} {getattr(options, 'label', '')}".strip()


def _reference(op: Op, options: Any, inputs: Results, share: Share | None) -> Results:
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):  # references follow NumPy
        values = op.reference(Sharing(share) if share else JAX, options, **inputs)
    # Otherwise XLA folds a copy's transpose into the next BF16 product, which its CPU backend cannot run.
    return jax.tree.map(jax.lax.optimization_barrier, values)


def _compiled(on_cuda: bool, op: Op, options: Any, inputs: Results, share: Share | None) -> Results:
    """The op as part of XLA's program: its kernels if they can run, else its reference."""
    arch = cuda.architecture() if on_cuda else 0
    plan = op.plan(options, host.describe(inputs), arch)
    reason = cuda.why_no_launch(plan, arch) if on_cuda else "the arrays are not on an NVIDIA GPU"
    backend = "reference" if reason else "Triton kernel"
    choices.record("jax", _label(op, options), backend, reason, slow=on_cuda and bool(reason))
    with jax.named_scope(f"tek.{op.name}"):  # XLA puts it in the names of its NVTX ranges
        return _reference(op, options, inputs, share) if reason else cuda.launch_plan(plan, arch, inputs, share)


def _interpreted(op: Op, options: Any, inputs: Results, share: Share | None) -> Results:
    def interpret(values: Results) -> dict[str, np.ndarray]:
        return host.run_interpreter(op, options, **{name: np.asarray(x) for name, x in values.items()})

    choices.record("jax", _label(op, options), "interpreter")
    plan, amaxes = op.plan(options, host.describe(inputs), 0), dict[str, jax.Array]()
    if share:  # shards cannot meet inside a callback, so the reference finds their amaxes
        _reference(op, options, inputs, lambda name, amax: amaxes.setdefault(name, share(name, amax)))
    shapes = {name: jax.ShapeDtypeStruct(*array) for name, array in results_of(plan).items()}
    return jax.pure_callback(interpret, shapes, inputs | amaxes)


@dataclass(frozen=True)
class _OpCall:
    """A `primitive.Call`. Operands and results are each sorted by name."""

    op: Op
    options: Any
    lead: int
    names: tuple[str, ...]
    axes: tuple[str, ...]
    interpreting: bool

    def __repr__(self) -> str:
        return _label(self.op, self.options)

    def _problem(self, operands: Sequence[Any]) -> tuple[Problem, dict[str, Any]]:
        inputs = dict(zip(self.names, operands, strict=True))
        return Problem(self.op, self.options, self.lead, inputs), inputs

    def _share(self, _: str, amax: jax.Array) -> jax.Array:
        with private.untyped_shards():
            return manual.largest(amax, self.axes)

    def results(self, operands: Sequence[Any]) -> list[tuple[Array, PartitionSpec]]:
        problem, types = self._problem(operands)
        division = problem.division(types)
        return [(array, problem.spec(name, division)) for name, array in problem.results.items()]

    def whole(self, operands: Sequence[jax.Array], on_cuda: bool) -> list[jax.Array]:
        problem, inputs = self._problem(operands)
        body = _interpreted if self.interpreting and not on_cuda else functools.partial(_compiled, on_cuda)
        return jax.tree.leaves(problem.whole(body, inputs, self._share if self.axes else None))

    def divided(self, operands: Sequence[jax.Array], on_cuda: bool) -> list[jax.Array]:
        problem, inputs = self._problem(operands)
        # A callback inside `custom_partitioning` is a segfault.
        if (self.interpreting and not on_cuda) or not problem.units:
            return self.whole(operands, on_cuda)
        return jax.tree.leaves(problem.divided(functools.partial(_compiled, on_cuda), inputs))
