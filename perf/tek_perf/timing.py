"""Time two things in turns, so that a drifting clock or a busy host affects both alike."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple


class Work(NamedTuple):
    """`call` queues one step on the device, and `wait` blocks until the step that gave its argument is over."""

    call: Callable[[], Any]
    wait: Callable[[Any], Any]

    def repeat(self, calls: int) -> float:
        """Seconds per step over `calls` steps in a row, which keep the device's queue as full as training does."""
        start = time.perf_counter()
        for _ in range(calls - 1):
            self.call()
        self.wait(self.call())
        return (time.perf_counter() - start) / calls


class Stopwatch:
    """A timer for pytest-benchmark that moves only when told, so that it records times taken on the device."""

    __name__ = "device_seconds"

    def __init__(self) -> None:
        self._seconds = 0.0

    def advance(self, seconds: float) -> None:
        self._seconds += seconds

    def __call__(self) -> float:
        return self._seconds


STOPWATCH = Stopwatch()


def in_turns(benchmark: Any, ours: Work, theirs: Work, calls: int, rounds: int = 15) -> tuple[float, float]:
    """The median seconds per step of each. pytest-benchmark records our rounds, each of which is `calls` steps."""
    for work in (ours, theirs):
        work.repeat(calls)  # compiles, and fills the allocator's pool
    mine: list[float] = []
    others: list[float] = []
    benchmark.pedantic(
        lambda: mine.append(ours.repeat(calls)), setup=lambda: others.append(theirs.repeat(calls)), rounds=rounds
    )
    benchmark.extra_info["steps_per_round"] = calls
    return statistics.median(mine), statistics.median(others)


def _report(benchmark: Any, ratio: float, against: str, target: float | None, higher: bool, **figures: Any) -> None:
    benchmark.extra_info.update(ratio=ratio, against=against, target=target, higher_is_better=higher, **figures)


def report_bandwidth(benchmark: Any, ours: float, copy: float, target: float | None) -> None:
    """Rates are in bytes a second."""
    _report(benchmark, ours / copy, "device copy", target, True, value=ours / 1e9, reference=copy / 1e9, unit="GB/s")


def report_speedup(benchmark: Any, ours: float, theirs: float, against: str, target: float | None) -> None:
    _report(benchmark, theirs / ours, against, target, True, value=ours * 1e3, reference=theirs * 1e3, unit="ms")


def report_cost(benchmark: Any, ours: float, theirs: float, against: str, target: float | None) -> None:
    _report(benchmark, ours / theirs, against, target, False, value=ours * 1e3, reference=theirs * 1e3, unit="ms")
