"""`runner.run` for ops that update nothing, at a fraction of its host time."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tek.pytorch.device import dense, dtype_name
from tek.pytorch.runner import Program, cached
from tek_kernels.plan import Array, Op


@cached
def call_of(op: Op, options: Any, *inputs: tuple[Any, ...]) -> Callable[..., list[Tensor]]:
    """`Program.call`, for inputs that are each a (name, shape, dtype, device)."""
    first, *_, device = inputs[0]
    for name, *_, other in inputs:
        if other != device:
            raise ValueError(f"{op.name}: {name} is on {other}; accepted: {device}, like {first}")
    arrays = {name: Array(tuple(shape), dtype_name(dtype)) for name, shape, dtype, _ in inputs}
    return Program(op, options, arrays, device).call


def launch(op: Op, options: Any, **inputs: Tensor | None) -> list[Tensor]:
    """The op's outputs, in its plan's order. An input of None is left out."""
    facts = [(name, x.shape, x.dtype, x.device) for name, x in inputs.items() if x is not None]
    return call_of(op, options, *facts)(*[dense(x) for x in inputs.values() if x is not None])
