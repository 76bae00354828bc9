"""Checks of the arguments that the functions for experts have in common."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp


def count(name: str, value: Any, least: int = 1) -> int:
    """A number that a shape depends on, and so no traced value."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}; accepted: an integer of at least {least}")
    return int(value)


def number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{name} is {value!r}; accepted: a finite Python number")
    return float(value)


def shaped(name: str, x: Any, *shape: int | str) -> jax.Array:
    """An array of this shape, in which a word stands for any size."""
    array = None if x is None else jnp.asarray(x)
    sizes = zip(() if array is None else array.shape, shape, strict=False)
    if array is None or array.ndim != len(shape) or any(n != want and not isinstance(want, str) for n, want in sizes):
        given = "is None" if array is None else f"has shape {array.shape}"
        raise ValueError(f"{name} {given}; accepted: [{', '.join(map(str, shape))}]")
    return array


def integers(name: str, x: Any, *shape: int | str) -> jax.Array:
    """Sizes or indices, as int32. Wider values saturate, so that a wrong one cannot become a valid one."""
    array = shaped(name, x, *shape)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} has type {array.dtype}; accepted: an integer type")
    if (most := jnp.iinfo(jnp.int32).max) < (limits := jnp.iinfo(array.dtype)).max:
        array = jnp.clip(array, max(limits.min, -most), most)
    return array.astype(jnp.int32)
