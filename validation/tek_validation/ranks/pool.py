"""The checks' side: post a task, and collect what each rank made of it."""

import collections
import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest
import torch.distributed as dist

from tek_validation.evidence import Evidence
from tek_validation.processes import describe_exit, log_tail, python_child
from tek_validation.ranks import mail
from tek_validation.results import Measurement

#: For a task without and with a GPU, where its first run compiles kernels.
LIMIT_SECONDS = {False: 120.0, True: 300.0}
#: When one rank has failed, the others may wait for it for ever.
_GRACE_SECONDS = 3.0
#: After so many tasks in a row have run out of time, a node is lost or the network hangs. Trying all would take days.
_MOST_OVERDUE = 2
#: With fewer cards than this, ranks share them.
FEWEST_SLOTS = 4


@dataclass
class Outcome:
    """What one rank made of a task. `error` holds an exception, the death of the process, or that it gave no answer."""

    value: Any = None
    error: str = ""
    detail: str = ""
    skipped: str = ""
    seconds: float = 0.0
    facts: dict[str, Any] = field(default_factory=dict)
    errors: list[Any] = field(default_factory=list)


class Pool:
    def __init__(self, address: mail.Address, use_gpu: bool, trouble: Callable[[], str] = lambda: "") -> None:
        self.slots, self._local, self.use_gpu, self._trouble = address.slots, bool(address.file), use_gpu, trouble
        #: The largest world worth timing: a rank for each card, where there are several.
        self.everyone = address.slots
        self._store = address.connect()
        self._generation: mail.Generation | None = None
        self._count = 0
        self._overdue: collections.Counter[tuple[int, bool]] = collections.Counter()

    def _prepare(self, size: int, nccl: bool, module: str, variables: dict[str, str]) -> mail.Generation:
        wanted = mail.Generation(size, 1 if self._local else self.slots // size, self.use_gpu, nccl, module, variables)
        if not self._generation or self._generation._replace(preload=module) != wanted:
            self._generation, self._count = wanted, 0
            number = self._store.add(mail.GENERATION, 0) + 1
            mail.post(self._store, f"{mail.GENERATION}/{number}", self._generation)
            self._store.add(mail.GENERATION, 1)
            self._mail = dist.PrefixStore(str(number), self._store)
        return self._generation

    def _outcome(self, slot: int) -> Outcome | None:
        if result := mail.peek(self._mail, f"result/{self._count}/{slot}"):
            return Outcome(**result)
        how = mail.peek(self._mail, f"died/{slot}")
        return Outcome(error=f"its process {how}", detail=self._trouble()) if how else None

    def perform(
        self, size: int, task: dict[str, Any], variables: dict[str, str], limit: float, failing: bool
    ) -> list[list[Outcome]]:
        """The outcomes of each world. After a failure the ranks are out of step, so the next task gets new ones."""
        kind, grace = (size, self.use_gpu and not failing), limit if failing else _GRACE_SECONDS
        if self._overdue[kind] >= _MOST_OVERDUE:
            return [[Outcome(error=f"not tried: {_MOST_OVERDUE} checks in a row on {size} ranks got no answer")] * size]
        generation = self._prepare(*kind, task["module"], variables)
        self._count += 1
        mail.post(self._mail, f"task/{self._count}", task)
        found: dict[int, Outcome] = {}
        started = time.monotonic()
        deadline = started + limit

        def ended() -> bool:
            nonlocal deadline
            for slot in generation.slots:
                if slot not in found and (outcome := self._outcome(slot)):
                    found[slot] = outcome
                    if outcome.error or outcome.skipped:
                        deadline = min(deadline, time.monotonic() + grace)
            return len(found) == len(generation.slots) or time.monotonic() > deadline or not self._alive()

        try:
            mail.until(ended)
        finally:
            if len(found) < len(generation.slots) or any(outcome.error for outcome in found.values()):
                self._generation = None
        self._overdue[kind] = self._overdue[kind] + 1 if time.monotonic() > started + limit else 0
        silent = Outcome(error=f"no answer in {time.monotonic() - started:.0f} s", detail=self._trouble())
        return [
            [found.get(slot, silent) for slot in generation.slots[world :: generation.worlds]]
            for world in range(generation.worlds)
        ]

    def _alive(self) -> bool:
        return not self._trouble().startswith(_AGENT_GONE)


_AGENT_GONE = "The agent "


@contextlib.contextmanager
def opened(use_gpu: bool, cards: int) -> Iterator[Pool]:
    """On the agents that a launcher started, or else on one of its own."""
    if text := os.environ.get(mail.ADDRESS_VARIABLE):
        yield Pool(mail.Address.parse(text), use_gpu)
        return
    slots = max(FEWEST_SLOTS, cards if use_gpu else 0)
    with tempfile.TemporaryDirectory(prefix="tek-ranks-", ignore_cleanup_errors=True) as folder:
        address, log = mail.Address(slots, file=os.path.join(folder, "store")), Path(folder, "agent.log")
        seats = [f"{slot},{slot}" for slot in range(slots)]
        variables = {"OMP_NUM_THREADS": "1", **({"GLOO_SOCKET_IFNAME": "lo"} if os.uname().sysname == "Linux" else {})}
        with python_child(["-m", "tek_validation.ranks.agent", str(address), *seats], log, variables) as agent:
            pool = Pool(address, use_gpu, lambda: _trouble(agent, log))
            pool.everyone = cards if use_gpu and cards > 1 else slots
            yield pool


def _trouble(agent: subprocess.Popen[bytes], log: Path) -> str:
    status = agent.poll()
    return ("" if status is None else f"{_AGENT_GONE}{describe_exit(status)}.\n") + log_tail(log, 3000)


@dataclass
class Ranks:
    """The value of the `ranks` fixture: worlds of one size.

    A task is a function at the top of its module. It gets a `rank.Rank` and the arguments, and those and its result
    are JSON. `variables` are set in the ranks before they join, and `limit` is in seconds.
    """

    pool: Pool
    size: int
    evidence: Evidence
    variables: dict[str, str] = field(default_factory=dict)
    limit: float = 0.0

    def __post_init__(self) -> None:
        self.limit = self.limit or LIMIT_SECONDS[self.pool.use_gpu]

    def _perform(self, task: Callable[..., Any], arguments: Any, options: Any, failing: bool) -> list[list[Outcome]]:
        if self.size > self.pool.slots:
            pytest.skip(f"needs {self.size} ranks, and the launcher started {self.pool.slots}")
        message = {"module": task.__module__, "name": task.__name__, "arguments": arguments, "options": options}
        json.dumps(message)  # refuse before any rank is involved
        worlds = self.pool.perform(self.size, message, self.variables, self.limit, failing)
        outcomes = [outcome for world in worlds for outcome in world]
        worst: dict[str, Measurement] = {}
        for error in (Measurement(*fields) for outcome in outcomes for fields in outcome.errors):
            worst[error.name] = max(worst.get(error.name, error), error, key=lambda error: error.share)
        self.evidence.errors += worst.values()
        self.evidence.note(**outcomes[0].facts, ranks=self.size, worlds=len(worlds))
        self.evidence.used_gpu |= outcomes[0].facts.get("device", "CPU") != "CPU"
        if reason := next((outcome.skipped for outcome in outcomes if outcome.skipped), ""):
            pytest.skip(reason)
        return worlds

    def run(self, task: Callable[..., Any], /, *arguments: Any, **options: Any) -> list[Any]:
        """The results of the first world, by rank. It fails if any rank of any world does."""
        __tracebackhide__ = True
        worlds = self._perform(task, arguments, options, failing=False)
        failed = [
            (f"rank {index}" + (f" of world {number}" if len(worlds) > 1 else ""), outcome)
            for number, world in enumerate(worlds)
            for index, outcome in enumerate(world)
            if outcome.error
        ]
        if failed:
            failed.sort(key=lambda pair: (not pair[1].seconds, pair[1].error.startswith("RankError")))  # causes first
            lines = [f"{who}: {outcome.error}" for who, outcome in failed[:8]]
            raise AssertionError("\n".join([*lines, failed[0][1].detail]))
        return [outcome.value for outcome in worlds[0]]

    def attempt(self, task: Callable[..., Any], /, *arguments: Any, **options: Any) -> list[Outcome]:
        """For a task that is meant to fail: each rank of the first world has until `limit` to end.

        It runs under gloo. Under NCCL, a rank that waits for its GPU hears of nothing until the group's timeout.
        """
        return self._perform(task, arguments, options, failing=True)[0]
