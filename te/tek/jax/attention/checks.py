"""Checks of attention's arguments. Each gives the value in the form that the rest of the package takes."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tek_kernels.formats import FLOAT_MAX

FLOATS = tuple(FLOAT_MAX)
INTEGERS = ("int32", "int64", "int16", "int8", "uint32", "uint64", "uint16", "uint8")


def count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{name} is {value!r}; accepted: an integer of 1 or more")
    return int(value)


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    """Kernels take it as an argument of their launch, so it cannot be traced."""
    concrete = isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer)
    given = value.item() if concrete and not value.shape else value
    if not isinstance(given, numbers.Real) or not math.isfinite(given) or not least <= float(given) <= most:
        accepted = f"a number from {least} to {most}" if math.isfinite(most) else "a finite number"
        raise ValueError(f"{name} is {value!r}; accepted: {accepted}, which is not traced")
    return float(given)


def window(value: Any) -> tuple[int, int]:
    sides = (-1, -1) if value is None else value if isinstance(value, tuple | list) else ()
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) and int(side) >= -1 for side in sides):
        raise ValueError(f"window_size is {value!r}; accepted: None or (left, right), each -1 for no limit, or more")
    return int(sides[0]), int(sides[1])


def array(name: str, x: Any, dtypes: Sequence[str]) -> jax.Array:
    is_array = hasattr(x, "dtype") and hasattr(x, "shape")
    if not is_array or (x := jnp.asarray(x)).dtype.name not in dtypes:
        given = f"has type {x.dtype}" if is_array else "is None" if x is None else f"is a {type(x).__name__}"
        raise TypeError(f"{name} {given}; accepted: an array of {', '.join(dtypes)}")
    return x


def like_scores(name: str, x: Any, dtypes: Sequence[str], scores: tuple[int, ...]) -> jax.Array:
    """With four dimensions."""
    x = array(name, x, dtypes)
    shape = (1,) * (4 - x.ndim) + x.shape
    if len(shape) != 4 or any(size not in (1, whole) for size, whole in zip(shape, scores, strict=True)):
        raise ValueError(
            f"{name} has shape {x.shape}; accepted: one that broadcasts to [batch, heads, queries, keys], {scores}"
        )
    return x.reshape(shape)
