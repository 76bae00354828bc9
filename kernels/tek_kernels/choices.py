"""A record of which backend ran each op, and why the faster ones did not."""

import logging
import warnings
from typing import NamedTuple


class Choice(NamedTuple):
    frontend: str
    op: str
    backend: str
    reason: str


class SlowFallbackWarning(UserWarning):
    """A GPU is present, but an op runs on a much slower path than it could."""


_log = logging.getLogger("tek.choices")
_log.setLevel(_log.level or logging.WARNING)  # a program that logs at INFO has not asked for these
_made: dict[Choice, None] = {}
_warned: set[tuple[str, str]] = set()


def record(frontend: str, op: str, backend: str, reason: str = "", *, slow: bool = False) -> None:
    """Note a choice. Runners call this when they plan, never per launch. `slow` warns, once for each reason."""
    if (choice := Choice(frontend, op, backend, reason)) not in _made:
        _made[choice] = None
        why = f" ({reason})" if reason and _log.isEnabledFor(logging.DEBUG) else ""
        _log.info("%s: %s -> %s%s", frontend, op, backend, why)
    if slow and (frontend, reason) not in _warned:
        _warned.add((frontend, reason))
        warnings.warn(f"tek runs {op} on its {backend}, which is slow: {reason}", SlowFallbackWarning, stacklevel=2)


def made() -> list[Choice]:
    """Every distinct choice of this process, oldest first."""
    return list(_made)
