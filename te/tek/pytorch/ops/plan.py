"""How a run of basic ops is executed: users' fusions first, then the built-in ones on what those leave."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.mode import MODES, local
from tek.pytorch.ops import fused
from tek.pytorch.ops.node import Schedule, Span
from tek.pytorch.ops.registry import REGISTRY
from tek.pytorch.ops.wiring import Link, wire
from tek.pytorch.tensor.base import plain
from tek.pytorch.traced import UNTRACED, Result

Keywords = Sequence[dict[str, Any]] | None


def _spans(forward: Schedule, backward: Schedule) -> list[tuple[Schedule, Schedule]]:
    """Both schedules, cut wherever neither has a fused op across the cut."""
    ends = sorted({positions[-1] for _, positions in forward} & {positions[-1] for _, positions in backward})
    return [
        ([e for e in forward if last < e[1][-1] <= end], [e for e in backward if last < e[1][-1] <= end])
        for last, end in zip([-1, *ends], ends, strict=False)
    ]


class Plan:
    """It holds for one `version` of the registry and, if users' fusions have seen it, one recipe."""

    def __init__(self, ops: Sequence[Any]) -> None:
        self.version, self.key = REGISTRY.version, local.autocast.key
        self.wiring = wire(ops)
        self.forward, self.backward = REGISTRY.schedules(ops, MODES[self.key].recipe if self.key else None)
        links, self.steps = self.wiring.links, []
        self.fixed: list[int] = []  # the positions of built-in ops, whose keywords are checked here
        pending: list[int] = []
        for forward, backward in _spans(self.forward, self.backward):
            op, positions = forward[0]
            if op._built_in and not any(other.is_fused_op for other, _ in forward + backward):
                pending += positions
                continue
            self.steps += [*self._fuse(links, pending), Span(links, forward, backward)]
            pending = []
        self.steps += self._fuse(links, pending)

    def _fuse(self, links: list[Link], positions: list[int]) -> list[Any]:
        self.fixed += positions
        return fused.steps(links, positions)

    def run(self, x: Tensor, extra_inputs: Sequence[Tensor], kwargs: Keywords) -> Any:
        wiring, x = self.wiring, x if isinstance(x, Tensor) else plain(x, "input")
        slots = wiring.slots(extra_inputs) if wiring.size or extra_inputs else []
        if kwargs is not None:
            self._check(kwargs)
        for step in self.steps:
            x = step.run(x, slots, kwargs)
        return (x, *[slots[slot] for slot in wiring.returned]) if wiring.returned else x

    def _check(self, kwargs: Sequence[dict[str, Any]]) -> None:
        links = self.wiring.links
        if len(kwargs) != len(links):
            raise ValueError(f"basic_op_kwargs has {len(kwargs)} entries; accepted: {len(links)}, one per basic op")
        for position in self.fixed:
            if kwargs[position] and not (op := links[position].op)._keywords.issuperset(kwargs[position]):
                accepted = ", ".join(sorted(op._keywords)) or "no keywords"
                raise TypeError(f"{type(op).__name__} was given {list(kwargs[position])}; accepted: {accepted}")


def _one_by_one(method: str, ops: Sequence[Any], x: Tensor, extra_inputs: Sequence[Tensor], kwargs: Keywords) -> Any:
    """The outputs, by a method of each op that gives its own; or None if one gives None."""
    wiring = wire(ops)
    slots = wiring.slots(extra_inputs)
    for position, (op, inputs, outputs) in enumerate(wiring.links):
        found = getattr(op, method)(x, (*[slots[slot] for slot in inputs],), kwargs[position] if kwargs else {})
        if found is None:
            return None
        x = found[0]
        for slot, output in zip(outputs, found[1:], strict=True):
            slots[slot] = output
    return x, *[slots[slot] for slot in wiring.returned]


def results(ops: Sequence[Any], x: Tensor, extra_inputs: Sequence[Tensor], kwargs: Keywords) -> Any:
    """The shapes and types that these ops give, for `torch.compile`, which traces this."""
    with torch.no_grad():
        outputs = _one_by_one("_rehearse", ops, x, extra_inputs, kwargs)
    if outputs is None:
        return UNTRACED
    promised = (*[Result(y.shape, y.dtype, y.is_floating_point()) for y in outputs],)
    return promised if len(promised) > 1 else promised[0]


def exported(ops: Sequence[Any], x: Tensor, extra_inputs: Sequence[Tensor], kwargs: Keywords) -> Any:
    """The same ops in torch's own, for `onnx_export`."""
    outputs = _one_by_one("_export", ops, x, extra_inputs, kwargs)
    return outputs if len(outputs) > 1 else outputs[0]
