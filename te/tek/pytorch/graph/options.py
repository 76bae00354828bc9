"""The checked arguments of `make_graphed_callables`: capture-time hooks, and the order of a pipeline's passes."""

import itertools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

_KINDS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")


class Hooks:
    """One callable's `capture_time_hooks`. They are laid out like a module's own, but take the callable alone."""

    def __init__(self, given: Any, owner: Callable[..., Any], name: str) -> None:
        given = {} if given is None else given
        if not isinstance(given, Mapping):
            raise TypeError(f"{name} is a {type(given).__name__}; accepted: None or a dict")
        for kind, hooks in given.items():
            if kind not in _KINDS:
                raise ValueError(f"{name} has the key {kind!r}; accepted: {', '.join(_KINDS)}")
            if not isinstance(hooks, Mapping) or not all(map(callable, hooks.values())):
                raise TypeError(f"{name}[{kind!r}] is {hooks!r}; accepted: a dict of ids to hooks")
        self._given, self._owner, self._name = given, owner, name

    def run(self, kind: str) -> None:
        for hook in self._given.get(kind, {}).values():
            if hook(self._owner) is not None:
                raise RuntimeError(
                    f"{self._name}[{kind!r}] returned a value; accepted: None, as a replay would not see the change"
                )


class Stage(NamedTuple):
    kind: str  # "forward", "backward" or "wgrad"
    samples: Sequence[int]  # in the order in which they run


def _layer_counts(given: Any, chunks: int, callables: int) -> list[int]:
    counts = [callables // chunks] * chunks if given is None else given
    whole = isinstance(counts, Sequence) and all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in counts)
    if not whole or len(counts) != chunks or sum(counts) != callables:
        raise ValueError(
            f"_num_layers_per_chunk is {given!r}; accepted: a count for each of the {chunks} chunks of _order, "
            f"which add up to the {callables} modules"
        )
    return list(counts)


def _kind(entry: Any) -> tuple[str, int]:
    """c is a forward pass of chunk c, which counts from 1; -c is a backward pass; -c - 0.5 its weight gradients."""
    value = float(entry) if isinstance(entry, numbers.Real) else 0.0
    if abs(value) >= 1 and value % 1 == 0:
        return "forward" if value > 0 else "backward", int(abs(value)) - 1
    if value < -1 and value % 1 == 0.5:
        return "wgrad", -math.ceil(value) - 1
    raise ValueError(f"_order holds {entry!r}; accepted: c, -c or -c - 0.5 for a chunk c from 1 on")


def schedule(order: Any, layers_per_chunk: Any, callables: int) -> tuple[list[int], list[Stage]]:
    """The callable of each sample, and the stages. Samples go by chunk, then by microbatch, then by layer."""
    if order is None:
        if layers_per_chunk is not None:
            raise ValueError(f"_num_layers_per_chunk is {layers_per_chunk!r}; accepted without _order: None")
        return list(range(callables)), [Stage("forward", range(callables)), Stage("backward", range(callables)[::-1])]
    if not isinstance(order, Sequence) or not order:
        raise ValueError(f"_order is {order!r}; accepted: None or a list of chunks' numbers")
    entries = [_kind(entry) for entry in order]
    chunks, microbatches = 1 + max(chunk for _, chunk in entries), entries.count(("forward", 0))
    passes = itertools.product(("forward", "backward"), range(chunks))
    if not microbatches or any(entries.count(entry) != microbatches for entry in passes):
        raise ValueError(f"_order is {order!r}; accepted: equally many forward and backward passes of every chunk")
    counts = _layer_counts(layers_per_chunk, chunks, callables)
    starts = [0, *itertools.accumulate(counts)]
    done = {kind: [0] * chunks for kind in ("forward", "backward", "wgrad")}
    stages = []
    for kind, chunk in entries:
        first = starts[chunk] * microbatches + done[kind][chunk] * counts[chunk]
        done[kind][chunk] += 1
        if not done["wgrad"][chunk] <= done["backward"][chunk] <= done["forward"][chunk]:
            raise ValueError(f"_order has a {kind} pass of chunk {chunk + 1} too early; accepted: one after its input")
        stages.append(Stage(kind, range(first, first + counts[chunk])[:: 1 if kind == "forward" else -1]))
    layers = (range(start, end) for start, end in itertools.pairwise(starts))
    return [index for chunk in layers for _ in range(microbatches) for index in chunk], stages
