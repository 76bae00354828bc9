"""LayerNorm and RMSNorm along the last dimension, with their custom gradient."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import custom_vjp_primal_tree_values

from tek.jax import manual
from tek.jax.autodiff import first_order, given, or_zeros
from tek.jax.custom import rounded
from tek.jax.dense import check_floats
from tek.jax.linear import fold
from tek.jax.quantize.quantizer import Quantizer
from tek.jax.quantize.tensor import static
from tek.jax.runner import run_on_tokens
from tek_kernels.norm import NORM, NORM_GRADIENT, Norm, Normalize, NormGradient


def canonicalize_norm_type(x: str) -> str:
    """Either "layernorm" or "rmsnorm", from any spelling with capitals, hyphens or underscores."""
    name = x.strip().lower().replace("-", "").replace("_", "") if isinstance(x, str) else None
    if name not in ("layernorm", "rmsnorm"):
        raise ValueError(f"norm_type is {x!r}; accepted: 'layernorm', 'rmsnorm'")
    return name


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Normalization:
    """A norm and its parameters, which have one type."""

    gamma: jax.Array
    beta: jax.Array | None
    norm: Norm = static()

    def check(self, x: jax.Array) -> None:
        check_floats(x=x)
        if x.shape[-1:] != self.gamma.shape:
            raise ValueError(f"x has shape {x.shape}; accepted: rows as long as gamma, of shape {self.gamma.shape}")


def normalization(gamma: Any, beta: Any, norm_type: str, zero_centered_gamma: bool, epsilon: float) -> Normalization:
    rms, gamma = canonicalize_norm_type(norm_type) == "rmsnorm", jnp.asarray(gamma)
    if rms != (beta is None):
        accepted = "None, since RMSNorm has no bias" if rms else "an array, for LayerNorm"
        raise ValueError(f"beta is {'an array' if rms else None}; accepted: {accepted}")
    beta = None if rms else jnp.asarray(beta)
    check_floats(gamma=gamma, beta=beta)
    if gamma.ndim != 1 or (beta is not None and beta.shape != gamma.shape):
        raise ValueError(f"gamma and beta have shapes {gamma.shape} and {jnp.shape(beta)}; accepted: one length")
    if beta is not None and beta.dtype != gamma.dtype:
        gamma, beta = gamma.astype(jnp.float32), beta.astype(jnp.float32)
    return Normalization(gamma, beta, Norm(rms, epsilon, bool(zero_centered_gamma)))


def _forward(norm: Norm, x: jax.Array, gamma: jax.Array, beta: Any) -> tuple[tuple[jax.Array, jax.Array], Any]:
    results = run_on_tokens(NORM, Normalize(norm), x.ndim - 1, {"x": x, "gamma": gamma, "beta": beta})
    return (results["out"], x), {"x": x, "gamma": gamma, "stats": results["stats"]}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(norm: Norm, x: jax.Array, gamma: jax.Array, beta: Any) -> tuple[jax.Array, jax.Array]:
    return _forward(norm, x, gamma, beta)[0]


def _backward(norm: Norm, kept: dict[str, jax.Array], upstream: tuple[Any, Any]) -> tuple[Any, ...]:
    inputs = kept | {"grad": or_zeros(upstream[0]), "residual": given(upstream[1])}
    results = run_on_tokens(NORM_GRADIENT, NormGradient(norm), kept["x"].ndim - 1, inputs)
    return results["dx"], results["dgamma"], results.get("dbeta")


_normalize.defvjp(
    lambda norm, *arrays: _forward(norm, *first_order(custom_vjp_primal_tree_values(arrays))),
    _backward,
    symbolic_zeros=True,
)


def normalize(x: jax.Array, norm: Normalization) -> tuple[jax.Array, jax.Array]:
    """The normalized x, and x itself, whose gradient the norm's kernel adds to its own."""
    norm.check(x)
    arrays = x.reshape(*fold(x.shape[:-1], ()), x.shape[-1]), norm.gamma, norm.beta
    normed, same = _normalize(norm.norm, *manual.vary(arrays, manual.varying(arrays)))
    return normed.reshape(x.shape), same.reshape(x.shape)


def layernorm(
    x: jax.Array,
    gamma: jax.Array,
    beta: jax.Array | None,
    norm_type: str,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    quantizer: Quantizer | None = None,
) -> jax.Array:
    """Normalize the last dimension of x in FP32, and give the result in the type of x. RMSNorm takes no `beta`.

    With a `quantizer`, the result holds the values of its row copy.
    """
    norm = normalization(gamma, beta, norm_type, zero_centered_gamma, epsilon)
    return rounded(normalize(jnp.asarray(x), norm)[0], quantizer)
