"""The backward pass that is running. One that another starts, as a reentrant checkpoint does, is part of that one."""

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch

_task_id = torch._C._current_graph_task_id


class Pass:
    def __init__(self, task: int) -> None:
        self.task = task
        self.pending: Any = None  # the `delayed.Pending` that advances when it ends

    def end(self) -> None:
        if self.pending:
            self.pending.advance(True)

    def adopt(self, *_: Any) -> None:
        """Make the running pass part of this one."""
        _passes[_task_id()] = self


class _Local(threading.local):
    outer: Pass | None = None


_local, _lock = _Local(), threading.Lock()
# Autograd's callback holds the only strong reference, so a backward pass that fails leaves nothing behind.
_passes: weakref.WeakValueDictionary[int, Pass] = weakref.WeakValueDictionary()


@atexit.register
def _let_autograd_finish() -> None:
    """A GPU's autograd thread may drop its callback after `backward` has returned. That needs the interpreter, and
    aborts the process if the interpreter has begun to shut down.
    """
    deadline = time.monotonic() + 1
    while _passes and time.monotonic() < deadline:
        time.sleep(0.01)


def running() -> bool:
    return _task_id() != -1


def current() -> Pass:
    task = _task_id()
    if (found := _passes.get(task) or _local.outer) is None:
        with _lock:
            found = _passes.setdefault(task, Pass(task))
        torch.autograd.Variable._execution_engine.queue_callback(found.end)
    return found


@contextlib.contextmanager
def same_backward() -> Iterator[None]:
    """Passes that this thread starts inside belong to the one that is running, if any is."""
    before, _local.outer = _local.outer, current() if running() else None
    try:
        yield
    finally:
        _local.outer = before
