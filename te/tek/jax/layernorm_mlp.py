"""A norm and the MLP that it feeds."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tek.jax.activation import ActivationType
from tek.jax.cpp_extensions import CollectiveOp, CollectiveOpSet, noop_collective_op_set
from tek.jax.fused import Dense, Tokens, mlp
from tek.jax.layernorm import normalization
from tek.jax.quantize.quantizer import QuantizerSet, noop_quantizer_set
from tek.jax.quantize.tensor import LogicalAxes
from tek.jax.sharding import with_sharding_constraint_by_logical_axes


def layernorm_mlp(
    x: jax.Array,
    gamma: jax.Array,
    beta: jax.Array | None,
    kernels: Sequence[jax.Array],
    biases: Sequence[jax.Array | None],
    norm_type: str,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    transpose_batch_sequence: bool = False,
    norm_input_axes: LogicalAxes = None,
    dot_1_input_axes: LogicalAxes = None,
    dot_2_input_axes: LogicalAxes = None,
    kernel_1_axes: LogicalAxes = None,
    kernel_2_axes: LogicalAxes = None,
    ffn1_ckpt_name: str = "ffn1",
    ffn2_ckpt_name: str = "ffn2",
    activation_type: ActivationType = ("gelu",),
    activation_params: Mapping[str, float] | None = None,
    collective_op_sets: Sequence[CollectiveOpSet] = (noop_collective_op_set, noop_collective_op_set),
    quantizer_sets: Sequence[QuantizerSet] = (noop_quantizer_set, noop_quantizer_set),
) -> jax.Array:
    """activation(norm(x) · kernels[0] + biases[0]) · kernels[1] + biases[1], in the type of x.

    The kernels are [K, len(activation_type), F] and [F, N]. `jax.checkpoint` policies know the two products by the
    `*_ckpt_name`s. `collective_op_sets` overlap the first with an all-gather and the second with a reduce-scatter.
    """
    biases = (None, None) if biases is None else biases
    pairs = {
        "kernels": kernels,
        "biases": biases,
        "collective_op_sets": collective_op_sets,
        "quantizer_sets": quantizer_sets,
    }
    for name, pair in pairs.items():
        if not isinstance(pair, Sequence) or len(pair) != 2:
            size = f" of {len(pair)}" if isinstance(pair, Sequence) else ""
            raise ValueError(f"{name} is a {type(pair).__name__}{size}; accepted: one for each of the two layers")
    if not all(isinstance(ops, CollectiveOpSet) for ops in collective_op_sets):
        raise TypeError(f"collective_op_sets is {collective_op_sets!r}; accepted: two CollectiveOpSets")
    useful = zip(collective_op_sets, (CollectiveOp.ALL_GATHER, CollectiveOp.REDUCE_SCATTER), strict=True)
    collectives = [ops if ops.forward is op else noop_collective_op_set for ops, op in useful]
    norm = normalization(gamma, beta, norm_type, zero_centered_gamma, epsilon)
    x = with_sharding_constraint_by_logical_axes(jnp.asarray(x), norm_input_axes)
    first, second = (
        Dense(with_sharding_constraint_by_logical_axes(jnp.asarray(kernel), axes), bias, quantizers)
        for kernel, axes, bias, quantizers in zip(
            kernels, (kernel_1_axes, kernel_2_axes), biases, quantizer_sets, strict=True
        )
    )
    tokens, names = (
        Tokens(norm_input_axes, dot_1_input_axes, not transpose_batch_sequence),
        (ffn1_ckpt_name, ffn2_ckpt_name),
    )
    options: Any = {"hidden_axes": dot_2_input_axes, "names": names, "collectives": collectives}
    return mlp(x, norm, first, second, activation_type, activation_params, tokens, **options)[0]
