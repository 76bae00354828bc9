"""Checks of arguments that the modules of both frontends take."""

import numbers
from collections.abc import Collection
from typing import Any, TypeVar

_T = TypeVar("_T")


def choice(name: str, value: _T, accepted: Collection[Any]) -> _T:
    if value not in tuple(accepted):  # a dict would raise its own error for an unhashable value
        raise ValueError(f"{name} is {value!r}; accepted: {', '.join(map(repr, accepted))}")
    return value


def probability(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} is {value!r}; accepted: a number from 0 to 1")
    return float(value)
