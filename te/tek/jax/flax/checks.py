"""Checks of the modules' fields and inputs."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tek.common.checks import choice as choice
from tek.common.checks import probability as probability
from tek.jax.dense import normalize_axes


def size(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}; accepted: an integer of at least {least}")
    return int(value)


def sizes(name: str, value: Any) -> tuple[int, ...]:
    given = tuple(value) if isinstance(value, Sequence) else (value,)
    if not given or not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in given):
        raise ValueError(f"{name} is {value!r}; accepted: a size, or a sequence of sizes")
    return given


def floats(name: str, x: Any, ndim: int | None = None) -> jax.Array:
    if x is None:
        raise ValueError(f"{name} is None; accepted: an array")
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} has type {x.dtype}; accepted: a floating-point type")
    if x.ndim != (ndim or x.ndim or 1):
        raise ValueError(f"{name} has shape {x.shape}; accepted: {ndim or 'one or more'} dimensions")
    return x


def dropout(module: Any, rate: str, dims: str, ndim: int) -> tuple[float, tuple[int, ...]]:
    """A module's fields of those names: a rate, and the dimensions along which the mask is the same."""
    return probability(rate, getattr(module, rate)), normalize_axes(dims, getattr(module, dims), ndim)
