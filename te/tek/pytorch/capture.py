"""What layers report while they are warmed up for a CUDA graph or captured in one.

A replay runs no Python, so whatever a layer does on the host is noted here instead, and done around each replay.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(eq=False)
class Session:
    """One forward or backward pass."""

    graph: Any = None  # that it is captured in; None in a warm-up
    foreign: bool = False  # the caller captures by itself, between `set_capture_start` and `set_capture_end`
    #: What every layer takes for `is_first_microbatch`: True if weights are cached.
    flag: bool | None = None
    #: Shared by a capture's sessions: the running amaxes that it found, by record; and each cached weight's memory.
    amaxes: dict[Any, Tensor] = field(default_factory=dict)
    weights: dict[int, list[Tensor]] = field(default_factory=dict)

    records: dict[Any, Any] = field(default_factory=dict)  # of delayed scaling, with their modes
    caches: list[tuple[list[Tensor], list[Tensor]]] = field(default_factory=list)  # a layer's, and the graph's
    accumulated: list[tuple[Any, Tensor]] = field(default_factory=list)  # weights, and their `main_grad`
    deferred: list[tuple[Any, list[Any]]] = field(default_factory=list)  # stores, and what a pass leaves in them
    marked: list[Any] = field(default_factory=list)  # weights that get `grad_added_to_main_grad`
    placeholders: set[int] = field(default_factory=set)  # the addresses of their stand-in gradients
    kept: list[Any] = field(default_factory=list)  # whatever else must live as long as the graph

    def use(self, record: Any, mode: Any) -> None:
        if self.foreign:
            return
        self.records[record] = mode
        if self.graph is None and record not in self.amaxes:
            self.amaxes[record] = record.amax_history[0].clone()

    def cached_weight(self, copies: list[Tensor], col: bool, cast: Callable[[bool], list[Tensor]]) -> list[Tensor]:
        """A weight's copies, at addresses that all microbatches share. A replay may skip filling them."""
        if self.graph is None:
            fresh = cast(col)
            if len(fresh) > len(self.weights.get(id(copies), ())):
                self.weights[id(copies)] = [copy.clone() for copy in fresh]
            return fresh
        fixed = self.weights[id(copies)]
        with self.graph.optional():
            for target, copy in zip(fixed, cast(len(fixed) > 1), strict=True):
                target.data.copy_(copy)  # other microbatches have saved `target`, and would object to a new version
        self.caches.append((copies, fixed))
        return fixed[: 1 + col]


class _Capture:
    """For the whole process, since autograd runs backward passes on threads of its own."""

    session: Session | None = None


capture = _Capture()
