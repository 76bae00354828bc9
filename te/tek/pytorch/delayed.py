"""Delayed-scaling state: records in flat device buffers, and the moments at which they advance."""

import functools
import threading
import weakref
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tek.common import environment
from tek.pytorch import backward_pass, recompute
from tek.pytorch.arrays import arrays_on
from tek.pytorch.backward_pass import same_backward as same_backward
from tek.pytorch.capture import capture
from tek.pytorch.device import arch_of
from tek.pytorch.mode import Mode
from tek.pytorch.parallel import comm
from tek.pytorch.parallel.agreement import agree
from tek.pytorch.runner import Program
from tek_kernels import host
from tek_kernels.delayed import DELAYED_UPDATE, DelayedUpdate, reference, slot_table
from tek_kernels.hardware import why_no_kernels
from tek_kernels.spec import QuantSpec

_POOL_SLOTS, _POOL_FLOATS = 4096, 1 << 22
_UNFUSED = environment.flag("NVTE_UNFUSED_FP8_UPDATE")
_lock, _here = threading.RLock(), recompute.here
_Update = tuple[Program, tuple[Tensor, ...]]


class _Pool:
    """The buffers of `tek_kernels.delayed`, for about 800 layers. They never move, and die with their last record."""

    def __init__(self, device: torch.device, length: int, width: int) -> None:
        self.device, self.length, self.used = device, length, 0
        self.capacity = max(width, min(_POOL_SLOTS, _POOL_FLOATS // length))
        # Each record fills its own part. Filling all of it here could overtake a record on another stream.
        self.scale = torch.empty(self.capacity, dtype=torch.float32, device=device)
        self.history = torch.empty(self.capacity * length, dtype=torch.float32, device=device)
        self.free: defaultdict[int, list[int]] = defaultdict(list)
        self._updates: dict[tuple[object, ...], list[_Update]] = {}

    def take(self, width: int) -> int | None:
        if self.free[width]:
            return self.free[width].pop()
        if self.used + width > self.capacity:
            return None
        self.used += width
        return self.used - width

    def update(self, options: DelayedUpdate, places: tuple[tuple[int, int], ...]) -> None:
        """One launch for any number of records. Steps repeat, so the table of their slots is kept on the device."""
        if (planned := self._updates.get((options, places))) is None:
            # The reference writes back all that it is given, so it must not be given other threads' records.
            groups = [(place,) for place in places] if why_no_kernels(arch_of(self.device)) else [places]
            planned = [self._plan(options, group) for group in groups]
            with _lock:
                if len(self._updates) >= 1024:
                    del self._updates[next(iter(self._updates))]
                self._updates[options, places] = planned
        for program, inputs in planned:
            program.call(*inputs)

    def _plan(self, options: DelayedUpdate, places: tuple[tuple[int, int], ...]) -> _Update:
        start, end = min(places)[0], sum(max(places))
        slots = slot_table((first - start, width) for first, width in places)
        inputs = {
            "slots": arrays_on(self.device).constant(slots, "int32"),
            "scale": self.scale[start:end],
            "history": self.history[start * self.length : end * self.length],
        }
        return Program(DELAYED_UPDATE, options, host.describe(inputs), self.device), tuple(inputs.values())


_pools: weakref.WeakSet[_Pool] = weakref.WeakSet()


def _reserve(device: torch.device, length: int, width: int) -> tuple[_Pool, int]:
    with _lock:
        for pool in _pools:
            if (pool.device, pool.length) == (device, length) and (first := pool.take(width)) is not None:
                return pool, first
        _pools.add(_pool := _Pool(device, length, width))
        _pool.used = width
        return _pool, 0


class Record:
    """One direction of one module: `scale` [width] and `amax_history` [length, width], as views of a pool.

    Assigning to either copies into the pool.
    """

    def __init__(self, device: torch.device, length: int, width: int) -> None:
        with torch.inference_mode(False):
            self.pool, first = _reserve(device, length, width)
            self.place = first, width
            self._scale = self.pool.scale[first : first + width].fill_(1)
            self._history = self.pool.history[first * length : (first + width) * length].view(length, width).zero_()
        weakref.finalize(self, self.pool.free[width].append, first).atexit = False

    @property
    def scale(self) -> Tensor:
        return self._scale

    @scale.setter
    def scale(self, value: Tensor) -> None:
        self._scale.copy_(value.detach())

    @property
    def amax_history(self) -> Tensor:
        return self._history

    @amax_history.setter
    def amax_history(self, value: Tensor) -> None:
        self._history.copy_(value.detach())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a snapshot of this record's values. The views would take the whole pool with them."""
        return SimpleNamespace, (), {"scale": self._scale.clone(), "amax_history": self._history.clone()}

    def slot(self, column: int) -> tuple[Tensor, Tensor]:
        """The scale and running amax of one tensor, each of shape [1]."""
        return self._scale[column : column + 1], self._history[0, column : column + 1]


def _reduce_amaxes(records: list[Record], mode: Mode, backward: bool) -> None:
    """One collective for all records."""
    rows = [record.amax_history[0] for record in records]
    joined = torch.cat([row.to(rows[0].device) for row in rows])
    what = f"the {'backward' if backward else 'forward'} pass's amax reduction"
    agree(mode.group, what, amaxes=len(joined), recipe=mode.label)
    comm.all_amax(joined, mode.group).wait()
    torch._foreach_copy_(rows, joined.split([len(row) for row in rows]))


def _per_tensor(name: str, value: Any, record: Record) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() not in (1, len(record.scale)):
        given = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ValueError(f"{name} returned {given}; accepted: a tensor of shape {tuple(record.scale.shape)}")
    return value.reshape(-1)


def _update_with_callables(record: Record, mode: Mode, spec: QuantSpec) -> None:
    rule, history, xp = mode.scheme.delayed, record.amax_history, arrays_on(record.pool.device)
    assert rule
    if rule.amax_algo:
        amax = _per_tensor("amax_compute_algo", rule.amax_algo(history), record)
    else:
        amax = history[0].clone() if rule.most_recent else history.nan_to_num(0.0, torch.inf).amax(0)
    if rule.scale_algo:
        scale = rule.scale_algo(amax, record.scale, spec.largest, mode.recipe)
        record.scale = _per_tensor("scaling_factor_compute_algo", scale, record)
    else:
        record.scale = reference.next_scale(xp, rule.update(spec).target, amax, record.scale)
    if not mode.calibrating:  # the running amax then spans every batch, however short the history
        record.amax_history = reference.roll(xp, history)


@functools.lru_cache(maxsize=256)
def _rule(mode: Mode, backward: bool) -> tuple[QuantSpec, DelayedUpdate | None, bool]:
    """The format, the options of the fused update if that serves, and whether amaxes may need reducing."""
    rule, spec = mode.scheme.delayed, mode.scheme.grad if backward else mode.scheme.x
    assert rule
    unfused = rule.amax_algo or rule.scale_algo or mode.calibrating or _UNFUSED
    return spec, None if unfused else rule.update(spec), rule.reduce_amax and dist.is_available()


class Pending(dict[Record, Mode]):
    """The records that have seen tensors since their last update. Only these advance, so models stay independent."""

    def advance(self, backward: bool) -> None:
        by_mode: dict[Mode, list[Record]] = {}
        for record, mode in self.items():
            by_mode.setdefault(mode, []).append(record)
        self.clear()
        for mode, records in by_mode.items():
            spec, options, reduces = _rule(mode, backward)
            if reduces and dist.is_initialized() and dist.get_world_size(mode.group) > 1:
                _reduce_amaxes(records, mode, backward)
            if options is None:
                for record in records:
                    _update_with_callables(record, mode, spec)
                continue
            places: dict[_Pool, list[tuple[int, int]]] = {}
            for record in records:
                places.setdefault(record.pool, []).append(record.place)
            for pool, chosen in places.items():
                pool.update(options, tuple(chosen))


class _Local(threading.local):
    def __init__(self) -> None:
        self.pending = Pending()


_forward = _Local()


def used_in_forward(record: Record, mode: Mode) -> None:
    """Called before each cast, so that a recomputed one can be given the scale that it first had."""
    if (_here.replay or _here.regions) and recompute.before_cast(record):
        return
    if capture.session:
        capture.session.use(record, mode)
    else:
        _forward.pending[record] = mode


def end_forward(advance: bool) -> None:
    """Called as the outermost enabled autocast exits. Without `advance`, amaxes wait for their module's next step."""
    advance, pending = recompute.count_exit() or advance, _forward.pending
    if not pending or _here.replay or capture.session:
        return
    if not advance:
        for record in [record for record, mode in pending.items() if not mode.calibrating]:
            del pending[record]
    pending.advance(False)


def used_in_backward(record: Record, mode: Mode) -> None:
    """Have the record advance when the running backward pass ends."""
    if capture.session:
        capture.session.use(record, mode)
    else:
        waiting_backward()[record] = mode


def waiting_backward() -> Pending:
    """The records that advance when the running backward pass ends."""
    running = backward_pass.current()
    if running.pending is None:
        with _lock:
            running.pending = Pending() if running.pending is None else running.pending
    return running.pending


def waiting_forward() -> Pending:
    """This thread's records that advance when the outermost enabled autocast exits."""
    return _forward.pending
