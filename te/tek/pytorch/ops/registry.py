"""Users' fusions."""

from collections.abc import Callable, Sequence
from typing import Any

from tek.pytorch.compiled import replay
from tek.pytorch.ops.node import Schedule

#: Takes a list of ops and the keyword `recipe`, and gives the list with some runs replaced by fused ops.
Fusion = Callable[..., list[Any]]


class Registry:
    def __init__(self) -> None:
        self.fusions: dict[str, list[Fusion]] = {"both": [], "forward": [], "backward": []}
        self.any = False
        #: Plans that were made under another are stale. A change of channels counts too.
        self.version = 0

    def add(self, direction: str, fusion: Fusion, prepend: bool) -> None:
        if not callable(fusion):
            raise TypeError(f"op_fusion_func is {fusion!r}; accepted: a function of a list of ops and keywords")
        fusions = self.fusions[direction]
        fusions.insert(0 if prepend else len(fusions), fusion)
        self.any = True
        replay.forget()
        self.version += 1

    def _rewritten(self, direction: str, ops: Sequence[Any], basic_ops: Sequence[Any], recipe: Any) -> list[Any]:
        ops = list(ops)
        for fusion in self.fusions[direction]:
            ops = fusion(ops, recipe=recipe)
            listed = isinstance(ops, (list, tuple)) and all(hasattr(op, "is_fused_op") for op in ops)
            if not listed or list(map(id, flattened(ops))) != list(map(id, basic_ops)):
                name = getattr(fusion, "__qualname__", fusion)
                found = [type(op).__name__ for op in ops] if isinstance(ops, (list, tuple)) else ops
                raise RuntimeError(f"{name} returned {found}; accepted: ops for the same basic ops, in the same order")
            ops = list(ops)
        return ops

    def schedules(self, basic_ops: Sequence[Any], recipe: Any) -> tuple[Schedule, Schedule]:
        """What runs in each direction, both in the order of the forward pass."""
        joint = self._rewritten("both", basic_ops, basic_ops, recipe)
        forward, backward = (self._rewritten(side, joint, basic_ops, recipe) for side in ("forward", "backward"))
        return _positioned(forward), _positioned(backward)


def flattened(ops: Sequence[Any]) -> list[Any]:
    return [basic for op in ops for basic in (flattened(op.basic_ops) if op.is_fused_op else (op,))]


def _positioned(ops: Sequence[Any]) -> Schedule:
    schedule, start = [], 0
    for op in ops:
        schedule.append((op, list(range(start, start := start + len(flattened([op]))))))
    return schedule


REGISTRY = Registry()


def register_forward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """Have `op_fusion_func(ops, recipe=...)` rewrite the forward pass of every pipeline, from its next call on.

    Its fused ops implement `fuser_forward`, and fill each basic op's context as that op's backward pass expects.
    """
    REGISTRY.add("forward", op_fusion_func, prepend)


def register_backward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """The same for the backward pass, and `fuser_backward`. The list is in the order of the forward pass."""
    REGISTRY.add("backward", op_fusion_func, prepend)


def register_forward_backward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """The same for fused ops that implement both passes, and so may save what they like. These are applied first."""
    REGISTRY.add("both", op_fusion_func, prepend)
