"""An MLP's activation, plain or gated, with its custom gradient."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tek.jax.autodiff import first_order
from tek.jax.custom import rounded
from tek.jax.dense import check_floats
from tek.jax.linear import fold
from tek.jax.quantize.quantizer import Quantizer
from tek.jax.runner import run_on_tokens
from tek_kernels.activation import ACTIVATION, Activate, Activation

ActivationType = Sequence[str | Callable[..., Any]]

#: For each function that the kernels have, its name there alone, and times a second, linear half.
_KERNELS = {
    "gelu": ("gelu", "geglu"),
    "quick_gelu": ("qgelu", "qgeglu"),
    "relu": ("relu", "reglu"),
    "squared_relu": ("srelu", "sreglu"),
    "silu": ("silu", "swiglu"),
    "swish": ("silu", "swiglu"),
    "sigmoid": ("", "glu"),
}
_PARAMS = ("limit", "alpha", "glu_linear_offset")


def parts_of(activation_type: ActivationType | str) -> tuple[Any, ...]:
    parts = (activation_type,) if isinstance(activation_type, str) or callable(activation_type) else activation_type
    if not isinstance(parts, Sequence) or not parts or not all(isinstance(p, str) or callable(p) for p in parts):
        raise ValueError(f"activation_type is {activation_type!r}; accepted: a sequence of names or functions")
    return tuple(part.lower() if isinstance(part, str) else part for part in parts)


def kernel_of(parts: tuple[Any, ...], params: Mapping[str, float] | None) -> Activation | None:
    """The activation that the kernels compute for these parts; None if they have none."""
    if params is not None and not (isinstance(params, Mapping) and set(params) <= set(_PARAMS)):
        raise ValueError(f"the activation's parameters are {params!r}; accepted: a dict of {', '.join(_PARAMS)}")
    if parts == ("clamped_silu", "clamped_linear"):
        return Activation("clamped_swiglu", **(params or {}))
    name = _KERNELS.get(parts[0], ("", ""))[len(parts) - 1] if parts[1:] in ((), ("linear",)) else ""
    return Activation(name) if name else None


def _run(kind: Activation, x: jax.Array, grad: jax.Array | None = None) -> jax.Array:
    return run_on_tokens(ACTIVATION, Activate(kind), x.ndim - 1 - kind.gated, {"x": x, "grad": grad})["out"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _activate(kind: Activation, x: jax.Array) -> jax.Array:
    return _run(kind, x)


_activate.defvjp(
    lambda kind, x: (_run(kind, first_order(x)), x), lambda kind, x, grad: (_run(kind, *first_order((x, grad))),)
)


def _apply(part: Any, x: jax.Array) -> jax.Array:
    """One factor of a product that the kernels do not have as a whole."""
    if callable(part):
        return part(x)
    if part == "linear":
        return x
    if kernel_of((part,), None):
        return activation(x[..., None, :], (part,))
    if not callable(function := getattr(jax.nn, part, None)):
        accepted = f"{', '.join(_KERNELS)}, linear, clamped_silu with clamped_linear, a name in jax.nn, or a function"
        raise ValueError(f"activation_type has {part!r}; accepted: {accepted}")
    return function(x)


def activation(
    x: jax.Array,
    activation_type: ActivationType,
    quantizer: Quantizer | None = None,
    act_params: Mapping[str, float] | None = None,
) -> jax.Array:
    """For x[..., n, F] and n functions, the product of each function of its own slice: [..., F].

    A single function also takes x[..., F]. `act_params` are clamped SwiGLU's. With a `quantizer`, the result holds the
    values of its row copy.
    """
    x, parts = jnp.asarray(x), parts_of(activation_type)
    check_floats(x=x)
    if x.ndim and len(parts) == 1 and x.shape[-2:-1] != (1,):
        x = x[..., None, :]
    if x.shape[-2:-1] != (len(parts),):
        raise ValueError(f"x has shape {x.shape}; accepted for {len(parts)} functions: [..., {len(parts)}, features]")
    if kind := kernel_of(parts, act_params):
        tokens, cols = x.shape[:-2], x.shape[-1 - kind.gated :]
        y = _activate(kind, x.reshape(fold(tokens, ()) + cols)).reshape(*tokens, x.shape[-1])
    else:
        y = functools.reduce(operator.mul, (_apply(part, x[..., i, :]) for i, part in enumerate(parts))).astype(x.dtype)
    return rounded(y, quantizer)
