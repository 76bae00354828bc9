"""Tokens to rows in the order of their experts, and back. Each move is the other's gradient."""

import functools
from typing import Any, NamedTuple

import jax

from tek.jax import manual
from tek.jax.autodiff import first_order
from tek.jax.runner import run
from tek_kernels.permute import PERMUTE, UNPERMUTE, Move


class Routes(NamedTuple):
    """A map in one of the forms of `tek_kernels.permute`."""

    row_id_map: jax.Array
    pad_offsets: jax.Array | None = None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _spread(form: str, x: jax.Array, probs: Any, routes: Routes, used: jax.Array) -> tuple[jax.Array, Any]:
    results = run(PERMUTE, Move(form), x=x, probs=probs, used=used, **routes._asdict())
    return results["out"], results.get("out_probs")


def _spread_backward(form: str, routes: Routes, upstream: Any) -> tuple[Any, ...]:
    grad, probs = first_order(upstream)
    results = run(UNPERMUTE, Move(form), x=grad, probs=probs, **routes._asdict())
    return results["out"], results.get("out_probs"), None, None


_spread.defvjp(lambda form, x, probs, routes, used: (_spread(form, x, probs, routes, used), routes), _spread_backward)


def spread(form: str, x: jax.Array, routes: Routes, used: jax.Array, probs: Any = None) -> tuple[jax.Array, Any]:
    """A row for each route of x[T, H], and the entry of `probs` that goes with each. Rows not `used` are zeros."""
    return _spread(form, *manual.vary((x, probs), manual.varying(x, probs, routes, used)), routes, used)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _merge(form: str, rows: jax.Array, weights: Any, routes: Routes) -> jax.Array:
    return run(UNPERMUTE, Move(form), x=rows, weights=weights, **routes._asdict())["out"]


def _merge_forward(form: str, rows: jax.Array, weights: Any, routes: Routes) -> tuple[jax.Array, Any]:
    rows, weights = first_order((rows, weights))
    results = run(UNPERMUTE, Move(form, mark=True), x=rows, weights=weights, **routes._asdict())
    weighted = {} if weights is None else {"rows": rows, "weights": weights}
    return results["out"], {"used": results["used"], **weighted, **routes._asdict()}


def _merge_backward(form: str, kept: Any, grad: jax.Array) -> tuple[Any, ...]:
    results = run(PERMUTE, Move(form), x=first_order(grad), **kept)
    return results["out"], results.get("dweights"), None


_merge.defvjp(_merge_forward, _merge_backward)


def merge(form: str, rows: jax.Array, routes: Routes, weights: Any = None) -> jax.Array:
    """The sum of each token's rows, in FP32 and then rounded, each times its weight if there are any."""
    return _merge(form, *manual.vary((rows, weights), manual.varying(rows, weights, routes)), routes)
