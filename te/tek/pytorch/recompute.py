"""Make a recomputed forward pass see the recipe and the delayed scales that the first pass saw, and change neither.

torch's checkpoints tell nobody that they run. So each quantized layer, and `autocast`, looks for those around it, and
wraps the function that each will call again. Nothing in torch is patched.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch import backward_pass, rng
from tek.pytorch.capture import capture
from tek.pytorch.mode import MODES, local

_autograd: Any = torch._C._autograd
_top_hooks, _is_grad_enabled = _autograd._top_saved_tensors_default_hooks, torch.is_grad_enabled


class Region:
    """Code that runs twice: `autocast` as it stood at its start, and the scales that it met.

    An `autocast` inside it advances the scales on exit, so they are filed by the number of exits before them.
    """

    def __init__(self) -> None:
        state = local.autocast
        self.keys = *state.outer_keys, state.key
        self.exits = 0
        self._modes = [MODES[key] for key in self.keys if key]  # which keeps the keys valid
        self._scales: dict[tuple[int, Any], Tensor] = {}

    def note(self, record: Any) -> None:
        if (place := (self.exits, record)) not in self._scales:
            self._scales[place] = record.scale.clone()
            self._file(record, self._scales[place])

    def _file(self, record: Any, scale: Tensor) -> None:
        pass

    def scale_of(self, record: Any, exits: int) -> Tensor | None:
        return self._scales.get((exits, record))

    @contextlib.contextmanager
    def first_pass(self) -> Iterator[None]:
        before = here.declared
        here.declared = *before, self
        try:
            yield
        finally:
            here.declared, here.regions = before, ()

    @contextlib.contextmanager
    def second_pass(self) -> Iterator[None]:
        state, replay = local.autocast, Replay(self)
        before = state.outer_keys, state.key, here.replay
        (*state.outer_keys, state.key), here.replay = self.keys, replay
        try:
            with _drawing_nothing_if_captured():
                yield
        finally:
            state.outer_keys, state.key, here.replay = before
            replay.finish()

    def rerun(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.second_pass():
            outputs = function(*args, **kwargs)
        if backward_pass.running():
            # A reentrant checkpoint now starts a pass of its own, at whose end the gradients' scales must not advance.
            outer = weakref.ref(backward_pass.current())
            for output in outputs if isinstance(outputs, (tuple, list)) else (outputs,):
                if isinstance(output, Tensor) and output.grad_fn is not None:
                    output.grad_fn.register_prehook(functools.partial(_adopt, outer))
        return outputs


def _adopt(outer: weakref.ref[backward_pass.Pass], _: Any) -> None:
    if found := outer():
        found.adopt()


@contextlib.contextmanager
def _drawing_nothing_if_captured() -> Iterator[None]:
    """A backward graph cannot rewind a generator to where the forward graph found it."""
    session = capture.session
    if session is None or session.foreign or session.graph is not None:
        yield
        return
    before = rng.Snapshot.of_all()
    try:
        yield
    finally:
        if not before.unchanged():
            raise NotImplementedError(
                "a checkpointed function draws random numbers; accepted inside make_graphed_callables: "
                "one that draws none (or put the checkpoint around the graphed callable)"
            )


class QueuedRegion(Region):
    """For callers that mark both passes but do not say which belong together: each record's go in order."""

    _queues: weakref.WeakKeyDictionary[Any, deque[Tensor]] = weakref.WeakKeyDictionary()

    def _file(self, record: Any, scale: Tensor) -> None:
        self._queues.setdefault(record, deque()).append(scale)

    def scale_of(self, record: Any, exits: int) -> Tensor | None:
        queue = self._queues.get(record)
        return queue.popleft() if queue else None


class Replay:
    """A second pass. It lends each record its old scale, and at the end puts back the scale and the running amax."""

    def __init__(self, region: Region) -> None:
        self.region, self.exits = region, 0
        self._lent: dict[Any, int] = {}
        self._live: list[Tensor] = []
        self._saved: list[Tensor] = []

    def lend(self, record: Any) -> None:
        if self._lent.get(record) == self.exits:
            return
        if record not in self._lent:
            self._live += (live := (record.scale, record.amax_history[0]))
            self._saved += [tensor.clone() for tensor in live]
        self._lent[record] = self.exits
        if (scale := self.region.scale_of(record, self.exits)) is not None:
            record.scale = scale

    def finish(self) -> None:
        if self._live:
            torch._foreach_copy_(self._live, self._saved)


class _Local(threading.local):
    declared: tuple[Region, ...] = ()  # by `first_pass`
    regions: Sequence[Region] = ()  # those and torch's, as `look_around` last found them
    replay: Replay | None = None


here = _Local()


def _region_of(owner: Any, attribute: str) -> Region:
    """The region of a checkpoint that will call `owner.attribute` again."""
    if (region := getattr(owner, "_tek_region", None)) is None:
        region = owner._tek_region = Region()
        setattr(owner, attribute, functools.partial(region.rerun, getattr(owner, attribute)))
    return region


def _non_reentrant() -> Iterator[Any]:
    """The frames of `torch.utils.checkpoint(use_reentrant=False)`, which its hooks on saved tensors close over."""
    stack = []
    while hooks := _top_hooks(False):  # torch shows only the top
        stack.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _autograd._push_saved_tensors_default_hooks(*hooks)
    for pack, _ in stack:
        if getattr(pack, "__module__", "") == "torch.utils.checkpoint":
            contents = (cell.cell_contents for cell in pack.__closure__ or ())
            yield from (value for value in contents if hasattr(value, "recompute_fn"))


def reentrant_contexts() -> Iterator[Any]:
    """The `ctx` of each reentrant checkpoint in its first pass, innermost first.

    torch's is an autograd function with an argument `run_function`. Its many copies in other libraries are too.
    """
    if _is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:2] == ("ctx", "run_function"):
            yield frame.f_locals["ctx"]


def look_around() -> Sequence[Region]:
    """The regions whose first pass this thread is in."""
    found: Sequence[Region] = here.declared
    if _top_hooks(False):
        found = [*found, *(_region_of(frame, "recompute_fn") for frame in _non_reentrant())]
    if not _is_grad_enabled():
        contexts = (ctx for ctx in reentrant_contexts() if ctx.next_functions and hasattr(ctx, "run_function"))
        found = [*found, *(_region_of(ctx, "run_function") for ctx in contexts)]
    here.regions = found
    return found


def before_cast(record: Any) -> bool:
    """Lend a record its old scale, or note its present one. Gives whether the cast is a repeat."""
    if replay := here.replay:
        replay.lend(record)
    for region in here.regions:
        region.note(record)
    return replay is not None


def count_exit() -> bool:
    """Note that the outermost `autocast` exits. Gives whether that is in a first pass that trains under no_grad."""
    if here.replay:
        here.replay.exits += 1
    regions, here.regions = look_around(), ()
    for region in regions:
        region.exits += 1
    return bool(regions) and not _is_grad_enabled() and any(ctx.next_functions for ctx in reentrant_contexts())
