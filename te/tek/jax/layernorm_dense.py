"""A norm and the dense layer that it feeds."""

import jax
import jax.numpy as jnp

from tek.jax.fused import Dense, Tokens, norm_dense
from tek.jax.layernorm import normalization
from tek.jax.quantize.quantizer import QuantizerSet, noop_quantizer_set
from tek.jax.quantize.tensor import LogicalAxes
from tek.jax.sharding import with_sharding_constraint_by_logical_axes


def layernorm_dense(
    x: jax.Array,
    kernel: jax.Array,
    gamma: jax.Array,
    beta: jax.Array | None,
    bias: jax.Array | None = None,
    norm_type: str = "layernorm",
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    transpose_batch_sequence: bool = False,
    layernorm_input_axes: LogicalAxes = None,
    dot_input_axes: LogicalAxes = None,
    kernel_axes: LogicalAxes = None,
    quantizer_set: QuantizerSet = noop_quantizer_set,
) -> jax.Array:
    """norm(x[..., K]) · kernel[K, *features] + bias, in the type of x. The norm's kernel makes the quantized copies."""
    norm = normalization(gamma, beta, norm_type, zero_centered_gamma, epsilon)
    x = with_sharding_constraint_by_logical_axes(jnp.asarray(x), layernorm_input_axes)
    layer = Dense(with_sharding_constraint_by_logical_axes(jnp.asarray(kernel), kernel_axes), bias, quantizer_set)
    return norm_dense(x, norm, layer, Tokens(layernorm_input_axes, dot_input_axes, not transpose_batch_sequence))[0]
