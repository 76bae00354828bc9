"""Ranks that disagree, or are gone, end in an error that says so.

A collective whose ranks pass different sizes hangs, aborts or gives garbage, so ranks compare notes first, through the
group's store. A rank does that only when a call differs from its last one of that name. That is enough: ranks that
agreed then and differ now include one that changed. Those that did not change are in the collective by then, and a
thread answers for them. So a steady step sends nothing, and nothing waits for the GPU.
"""

import atexit
import collections
import contextlib
import json
import math
import os
import threading
import time
import weakref
from typing import Any

import torch.distributed as dist

LIMIT_VARIABLE = "TEK_RANK_TIMEOUT"
#: NCCL's own default in torch.
_DEFAULT_LIMIT = 600.0
_ANSWER_SECONDS = 1.0
#: How many calls a rank may be ahead of one that asks about them.
_REMEMBERED = 4096
_ASKED = "tek/asked"

Call = tuple[str, dict[str, Any]]


class RankError(RuntimeError):
    """The ranks of a group disagree, or one of them does not answer."""


def time_limit() -> float:
    """For how many seconds a rank waits for the others."""
    text = os.environ.get(LIMIT_VARIABLE, "").strip()
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text or _DEFAULT_LIMIT)) < math.inf:
            return seconds
    raise ValueError(f"{LIMIT_VARIABLE} is {text!r}; accepted: a number of seconds above 0")


def _plain(value: Any) -> str:
    return str(tuple(value) if isinstance(value, tuple | list) else value)


def _difference(one: str, other: str) -> str:
    """Each is what `Ledger._post` sends."""
    (rank, what, facts), (other_rank, other_what, other_facts) = sorted(map(json.loads, (one, other)))
    if what != other_what:
        return f"rank {rank} is in {what}, and rank {other_rank} in {other_what}"
    parts = [
        f"{name} is {facts.get(name)} on rank {rank} and {other_facts.get(name)} on rank {other_rank}"
        for name in facts | other_facts
        if facts.get(name) != other_facts.get(name)
    ]
    return f"in {what}, {'; '.join(parts)}" if parts else ""


class Ledger:
    """One rank's numbered calls on one group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.ranks = dist.get_process_group_ranks(group)
        self.limit, self.failure = time_limit(), ""
        self._rank, self._store = dist.get_rank(), group.get_group_store()
        self._agreed: dict[str, dict[str, Any]] = {}
        self._recent: collections.deque[tuple[int, Call]] = collections.deque(maxlen=_REMEMBERED)
        self._count = self._asking = self._settled = 0

    def agree(self, what: str, facts: dict[str, Any]) -> None:
        self.check()
        self._count += 1
        if self._agreed.get(what) == facts:
            self._recent.append((self._count, (what, facts)))
            return
        try:
            problem = self._ask(self._count, (what, facts))
        except RankError:
            raise
        except RuntimeError as error:
            raise self.fail(f"{what} lost the store that joins ranks {self.ranks}: has its host died?") from error
        if problem:
            raise RankError(f"Ranks disagree: {problem}; accepted: the same on every rank of the group")
        self._agreed[what] = facts

    def check(self) -> None:
        if self.failure:
            raise RankError(self.failure)

    def fail(self, message: str) -> RankError:
        """The group is out of step from here on."""
        self.failure = self.failure or message
        return RankError(self.failure)

    def _post(self, number: int, call: Call) -> None:
        """Compare with whoever came first, so that the store's work is linear in the ranks."""
        key, (what, facts) = f"tek/{number}", call
        mine = json.dumps([self._rank, what, {name: _plain(value) for name, value in facts.items()}])
        if problem := _difference(self._store.compare_set(f"{key}/first", "", mine).decode(), mine):
            self._store.set(f"{key}/problem", problem)
        self._store.set(f"{key}/{self._rank}", "1")
        self._store.add(f"{key}/count", 1)

    def _problem(self, number: int) -> str:
        key = f"tek/{number}/problem"
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def _ask(self, number: int, call: Call) -> str:
        self._post(number, call)
        started, asked = time.monotonic(), False
        while self._store.add(f"tek/{number}/count", 0) < len(self.ranks):
            self.check()
            if (waited := time.monotonic() - started) > self.limit:
                absent = [rank for rank in self.ranks if not self._store.check([f"tek/{number}/{rank}"])]
                raise self.fail(
                    f"Ranks {absent} did not reach {call[0]} within {self.limit:g} s ({LIMIT_VARIABLE}): "
                    "they have died, hang, or make other calls"
                )
            # A rank that has run ahead may ask about a later call, which this one cannot answer.
            if waited > _ANSWER_SECONDS and (not asked or int(self._store.get(_ASKED)) > number):
                asked = True
                self._store.set(_ASKED, str(number))
            time.sleep(min(waited / 10, 0.05))
        self._forget(self._settled)  # every rank has come this far, and so has read it
        self._settled = number
        return self._problem(number)

    def _forget(self, number: int) -> None:
        shared = ("first", "count", "problem") if self._rank == self.ranks[0] else ()
        for part in (self._rank, *shared) if number else ():
            self._store.delete_key(f"tek/{number}/{part}")

    def answer(self) -> None:
        """Post a call that this rank thought needed no comparing, if another rank waits for it."""
        if self.failure or not self._store.check([_ASKED]):
            return
        number = int(self._store.get(_ASKED))
        if number != self._asking and (call := dict(self._recent.copy()).get(number)):
            self._asking = number
            self._post(number, call)
            if problem := self._problem(number):
                self.fail(f"Ranks disagree: {problem}; accepted: the same on every rank of the group")


_ledgers: "weakref.WeakKeyDictionary[dist.ProcessGroup, Ledger]" = weakref.WeakKeyDictionary()
_answerers: dict[int, threading.Thread] = {}  # by process id, since a fork has none of its parent's threads
_exiting = threading.Event()


def _answer() -> None:
    while not _exiting.wait(_ANSWER_SECONDS):
        with contextlib.suppress(RuntimeError):  # a group was added or destroyed meanwhile
            for ledger in list(_ledgers.values()):
                with contextlib.suppress(RuntimeError):
                    ledger.answer()


@atexit.register
def _stop() -> None:
    """A thread that is inside torch when the interpreter ends aborts the process."""
    _exiting.set()
    if thread := _answerers.get(os.getpid()):
        thread.join(_ANSWER_SECONDS)


def ledger_of(group: dist.ProcessGroup) -> Ledger:
    if (ledger := _ledgers.get(group)) is None:
        ledger = _ledgers[group] = Ledger(group)
        if os.getpid() not in _answerers:
            thread = _answerers[os.getpid()] = threading.Thread(target=_answer, name="tek ranks", daemon=True)
            thread.start()
    return ledger


def agree(group: dist.ProcessGroup | None, what: str, /, **facts: Any) -> None:
    """Raise `RankError` unless every rank of the group makes this call, with these facts.

    `what` names the layer by what never changes, such as "Linear(1024, 4096)". The facts are compared with `==`, and
    among ranks as text, so they are values that do not change in place and print alike everywhere.
    """
    group = group or dist.group.WORLD
    if group is not None and group.size() > 1:
        ledger_of(group).agree(what, facts)
