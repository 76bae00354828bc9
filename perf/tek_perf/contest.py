"""Time tek and its rivals at the same work, in turns, and report the ratios."""

import math
import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from tek_perf import peers
from tek_perf.device import Meter, Step
from tek_perf.targets import target_for
from tek_perf.timing import STOPWATCH
from tek_validation.evidence import Evidence
from tek_validation.results import Speed, Status

OURS, COPY = "tek", "device copy"
_WARM_UP_STEPS = 3
#: A round is long enough for the clocks to follow its power draw. Short kernels draw little, and each queued
#: backward pass holds its forward's results.
_ROUND_SECONDS, _FEWEST_STEPS, _MOST_STEPS, _KERNEL_STEPS = 0.05, 3, 50, 6
#: Before a profile, so that every side's kernels start on a rested card and run back to back. Otherwise the first
#: side, and any that the host keeps up with, would show its GEMMs at lower clocks.
_REST_SECONDS = 0.25

Builders = Mapping[str, Callable[[], Step]]


@dataclass
class Side:
    name: str
    step: Step
    calls: int = _KERNEL_STEPS
    head_start: float = 0.0
    rounds: list[float] = field(default_factory=list)
    host: list[float] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    def to_json(self) -> dict[str, Any]:
        timing = {"seconds": self.seconds, "host_seconds": statistics.median(self.host), "rounds": self.rounds}
        return {"name": self.name, "status": Status.PASSED, **timing, "bytes_moved": self.step.moved, **self.details}


@dataclass
class Contest:
    """The value of the benchmarks' `contest` fixture."""

    benchmark: Any
    evidence: Evidence
    device: torch.device
    arch: int
    gpu: str
    #: The peers that were asked for.
    against: Collection[str] = ()
    rounds: int = 8
    #: Whether to list kernels and measure memory too.
    profiled: bool = False

    def run(self, case: str, builders: Builders, *, kernel: bool = False, fallback: str = "") -> None:
        """Time every side that can run. One whose name starts with a peer's runs only if that peer was asked for.

        `case` selects the targets. A `kernel` is timed without its host time. `fallback` runs if no other rival does.
        """
        sides, absent = self._enter(builders, fallback)
        if self.benchmark.disabled:  # as under xdist, which is how caches are warmed
            self.evidence.not_applicable("ran without being timed")
        meter = Meter(self.device)
        for side in sides:
            seconds, host = meter.seconds(side.step, 2)
            if kernel:
                side.head_start = 1.5 * host * (side.calls + 1)
            else:
                side.calls = min(max(math.ceil(_ROUND_SECONDS / seconds), _FEWEST_STEPS), _MOST_STEPS)
        self.benchmark.pedantic(lambda: _one_round(meter, sides), rounds=self.rounds)
        if self.profiled:
            for side in sides:
                side.details["peak_bytes"] = meter.peak_bytes(side.step)
                side.details["kernels"] = meter.kernels(side.step, 0.0 if kernel else _REST_SECONDS)
        ours, *rivals = sides
        ratios = [self._ratio(case, ours, rival) for rival in rivals]
        self.benchmark.extra_info.update(asdict(min(ratios, key=lambda speed: (not speed.missed, not speed.goal))))
        if self.profiled:
            ratios += [speed for rival in rivals if (speed := self._memory_ratio(case, ours, rival))]
            self.evidence.note(torch=torch.__version__, cudnn=_cudnn_version())
            self.evidence.note(sides=[side.to_json() for side in sides] + absent, ratios=list(map(asdict, ratios)))

    def _enter(self, builders: Builders, fallback: str) -> tuple[list[Side], list[dict[str, Any]]]:
        """The sides that work, warmed up and ours first, and why each other peer does not."""
        sides, absent = [self._warmed(OURS, builders)], []
        for name in builders:
            if (peer := name.split()[0]) not in peers.NAMES and name != OURS:
                sides.append(self._warmed(name, builders))
            elif peer in self.against:
                try:
                    sides.append(self._warmed(name, builders))
                except Exception as error:  # peers refuse with errors of any class
                    absent.append({"name": name, "status": Status.NOT_RUN, "reason": _reason(error)})
        return sides if len(sides) > 1 else [*sides, self._warmed(fallback, builders)], absent

    def _warmed(self, name: str, builders: Builders) -> Side:
        """Compiles, fills the allocator's pool, and gives delayed scaling its scales."""
        torch.manual_seed(0)
        step = builders[name]()
        for _ in range(_WARM_UP_STEPS):
            step.call(step.prepare())
        Meter(self.device).wait()
        return Side(name, step)

    def _target(self, case: str, against: str) -> float | None:
        return target_for(f"{case} / {against}", self.arch, self.gpu)

    def _ratio(self, case: str, ours: Side, rival: Side) -> Speed:
        """Round by round, since the card's clocks drift between rounds more than within one."""
        target = self._target(case, rival.name)
        speedup = statistics.median(theirs / mine for mine, theirs in zip(ours.rounds, rival.rounds, strict=True))
        if rival.name == COPY:
            mine, ceiling = (side.step.moved / side.seconds / 1e9 for side in (ours, rival))
            return Speed(speedup * ours.step.moved / rival.step.moved, COPY, target, True, mine, ceiling, "GB/s")
        return Speed(speedup, rival.name, target, True, 1e3 * ours.seconds, 1e3 * rival.seconds, "ms")

    def _memory_ratio(self, case: str, ours: Side, rival: Side) -> Speed | None:
        against = f"{rival.name}'s memory"
        if (target := self._target(case, against)) is None:
            return None
        mine, theirs = (side.details["peak_bytes"] / 2**20 for side in (ours, rival))
        return Speed(mine / theirs, against, target, False, mine, theirs, "MiB")


def _one_round(meter: Meter, sides: list[Side]) -> None:
    """Each round starts one side later, so that none always inherits a cool card."""
    first = len(sides[0].rounds) % len(sides)
    for side in sides[first:] + sides[:first]:
        seconds, host = meter.seconds(side.step, side.calls, side.head_start)
        side.rounds.append(seconds)
        side.host.append(host)
    STOPWATCH.advance(sides[0].rounds[-1])


def _cudnn_version() -> int | str | None:
    try:
        return torch.backends.cudnn.version()
    except RuntimeError as error:  # an older one than torch was built with has been loaded
        return _reason(error)


def _reason(error: Exception) -> str:
    line = next(iter(str(error).strip().splitlines()), "")[:300]
    return line if isinstance(error, peers.Unavailable) else f"{type(error).__name__}: {line}"
