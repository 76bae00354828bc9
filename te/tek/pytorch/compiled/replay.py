"""Repeat a call's launches without the Python that led to them.

Most of a small layer's host time goes to checks, plans, allocations and autograd. So a call that has come up before is
recorded, with its backward pass. While the shapes and the modules stay the same, later calls run that script. Unlike a
CUDA graph, it works on any addresses and holds no memory between calls.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch import backward_pass, delayed, recompute
from tek.pytorch.capture import capture
from tek.pytorch.compiled.recorder import Recording, recorder
from tek.pytorch.compiled.script import Memory, Part, Script
from tek.pytorch.compiled.site import Site
from tek.pytorch.compiled.tape import Nested, Tape
from tek.pytorch.device import current_index, dense
from tek.pytorch.handle import handle_of
from tek.pytorch.runner import cached
from tek.pytorch.watch import watch

_MOST_CALLS = 16  # that a module remembers
_WARM_UP = 2  # calls that create state and plans, before one is recorded
_RETRY = 32  # calls until the next recording, if the last one's backward pass has not come
_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks
#: Changes when plans are dropped.
_generation = cached(object)


def forget() -> None:
    """Have no script so far run again."""
    _generation.cache_clear()  # type: ignore[attr-defined]


class _Snapshot:
    """The attributes of a module and of those inside it, and the quantizers that each had resolved."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._modules = []
        for module in root.modules():
            copied = {
                name: value.copy() if isinstance(value, dict | list) and name != "_parameters" else value
                for name, value in vars(module).items()
            }
            if "_handle" in copied:  # which holds this
                copied["_handle"] = weakref.proxy(copied["_handle"])
            state: Any = copied.get("_state")
            self._modules.append((weakref.ref(module), copied, state, state and state._bound))

    def holds(self) -> bool:
        try:
            for module, attributes, state, bound in self._modules:
                if getattr(module(), "__dict__", None) != attributes or (state and state._bound is not bound):
                    return False
        except RuntimeError:  # a tensor was replaced
            return False
        return True


class _Call:
    """What a module knows of calls from one site on one layout of tensors."""

    def __init__(self) -> None:
        self.count, self.refused = 0, False
        self.snapshot: _Snapshot | None = None
        self.script: Script | None = None
        self.records: list[dict[Any, Any]] = []  # of delayed scaling, with their modes, that each pass uses
        self.outputs: list[Tensor | None] = []  # on the meta device, those that have a gradient

    def complete(self, grads: Mapping[int, Tensor], device: torch.device) -> dict[int, Tensor]:
        """A script is for one set of gradients, in one layout."""
        return {
            index: dense(grads[index]) if index in grads else torch.zeros_like(like, device=device)
            for index, like in enumerate(self.outputs)
            if like is not None
        }


@contextlib.contextmanager
def _noting(pending: dict[Any, Any], records: list[dict[Any, Any]]) -> Iterator[None]:
    """Append to `records` all that is added to `pending` inside, even what it held already."""
    before = dict(pending)
    pending.clear()
    try:
        yield
    finally:
        records.append(dict(pending))
        pending.clear()
        pending.update(before | records[-1])


class _Recorded(Nested):
    """An ordinary call, which leaves a script behind."""

    def __init__(self, site: Site, call: _Call) -> None:
        super().__init__(site)
        self._call, self._recording = call, Recording()
        self._parts: list[Part] = []
        self._records: list[dict[Any, Any]] = []

    def _record(self, given: Sequence[Tensor], pending: Any, run: Any, last: bool) -> list[Any]:
        recording = self._recording
        numbers, start = [recording.add("given", x) for x in given], len(recording.events)
        with _noting(pending, self._records), recorder.into(recording):
            results = run()
        views = [None if x is None else recording.view(x) for x in results]
        self._parts.append(Part(numbers, recording.events[start:], views))
        self._call.refused = recording.refused
        if last and not recording.refused:
            self._call.script, self._call.records = Script(recording, self._parts, self._device), self._records
        return results

    def forward(self, tensors: Sequence[Tensor], objects: Sequence[Any], numbers: Sequence[int]) -> list[Tensor]:
        site, run, self._device = self._site, super().forward, tensors[0].device
        pending = delayed.waiting_forward()
        outputs = self._record(tensors, pending, lambda: run(tensors, objects, numbers), not site.training)
        pairs = zip(outputs, site.results, strict=False)
        self._call.outputs = [
            torch.empty(x.shape, dtype=x.dtype, device="meta") if one.smooth else None for x, one in pairs
        ]
        return outputs

    def backward(self, grads: Mapping[int, Tensor], kept: Sequence[Tensor], retain: bool) -> list[Any]:
        run, running = super().backward, backward_pass.current()
        if len(self._parts) > 1:
            return run(grads, kept, retain)
        running.pending = delayed.Pending() if running.pending is None else running.pending
        # Copies, since a gradient that is also an input or another gradient now may not be so next time.
        whole = {index: grad.clone() for index, grad in self._call.complete(grads, self._device).items()}
        return self._record(list(whole.values()), running.pending, lambda: run(whole, kept, retain), True)


class _Replayed:
    def __init__(self, call: _Call, script: Script, memory: Memory, device: torch.device) -> None:
        self._call, self._script, self._memory, self._device = call, script, memory, device

    def backward(self, grads: Mapping[int, Tensor], kept: Sequence[Tensor], retain: bool) -> list[Any]:
        for record, mode in self._call.records[1].items():
            delayed.used_in_backward(record, mode)
        given = list(self._call.complete(grads, self._device).values())
        return self._script.run(1, given, self._script.memory(self._memory) if retain else self._memory)


def _undisturbed(x: Tensor) -> bool:
    """Whether nothing is on that needs the modules' own code, or autograd's."""
    here = recompute.here
    if watch.wrap or capture.session or here.replay or here.declared or _top_hooks(False) or recorder.active:
        return False
    return not x.is_cuda or x.get_device() == current_index()


def _hooked(root: torch.nn.Module) -> bool:
    """Dynamo does not notice hooks that are added after it has compiled."""
    return any(child._forward_hooks or child._forward_pre_hooks for child in root.modules() if child is not root)


def _known(site: Site, tensors: list[Tensor], calls: dict[Any, _Call], numbers: list[int]) -> _Call:
    addresses = [x.data_ptr() for x in tensors]  # one tensor may be given twice
    layouts = [
        (x.shape, x.stride(), x.dtype, at & 15, addresses.index(at)) for x, at in zip(tensors, addresses, strict=True)
    ]
    flags = torch._C._get_deterministic_algorithms(), torch._C._get_fp32_precision_getter("cuda", "matmul")
    key = site, _generation(), *flags, *numbers, *layouts
    if (call := calls.get(key)) is None or (call.snapshot and not call.snapshot.holds()):
        if call or len(calls) >= _MOST_CALLS:
            calls.clear()
        call = calls[key] = _Call()
    return call


def run(
    site: Site, tensors: list[Tensor], handles: list[Tensor], numbers: list[int], sizes: list[int]
) -> tuple[list[Tensor], Tape | None]:
    """Make a call. Gives its outputs and, in training, what gives its gradients."""
    objects: list[Any] = [handle_of(x).owner() for x in handles]
    call = None
    if site.replayable and _undisturbed(tensors[0]) and (site.training or not recompute.look_around()):
        call = _known(site, tensors, objects[0]._handle.replays, numbers)
        if script := call.script:
            recompute.here.regions = ()
            for record, mode in call.records[0].items():
                delayed.used_in_forward(record, mode)
            outputs = script.run(0, tensors, memory := script.memory())
            return outputs, _Replayed(call, script, memory, tensors[0].device) if site.training else None
        call.count += 1
    due = (
        call and call.count % _RETRY == _WARM_UP + 1 and call.snapshot and not call.refused and not _hooked(objects[0])
    )
    tape = _Recorded(site, call) if call and due else Nested(site)
    site.check(outputs := tape.forward(tensors, objects, numbers), sizes)
    if call and call.count == _WARM_UP:
        call.snapshot = _Snapshot(objects[0])
    return outputs, tape if site.training else None
