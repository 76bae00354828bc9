"""A norm, alone and in front of a dense layer or an MLP."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name

from tek.jax import fused
from tek.jax.activation import activation
from tek.jax.dense import normalize_axes
from tek.jax.flax import checks
from tek.jax.flax.base import (
    DEFAULT_KERNEL_INIT,
    Axes,
    Initializer,
    Projection,
    TransformerEngineBase,
    dropped,
    parameter,
    projection,
    stacked,
)
from tek.jax.layernorm import Normalization, canonicalize_norm_type, layernorm, normalization
from tek.jax.sharding import with_sharding_constraint_by_logical_axes

#: A module's output, and its normalized input if that was asked for.
Outputs = tuple[jax.Array, jax.Array | None]


def _norm_arguments(module: Any, width: int, bias: str) -> tuple[Any, ...]:
    """Declare a norm's parameters, and give `layernorm`'s arguments. The fields of its bias start with `bias`."""
    kind, centered = canonicalize_norm_type(module.layernorm_type), module.zero_centered_gamma
    init = module.scale_init or (nn.initializers.zeros if centered else nn.initializers.ones)
    gamma, beta = parameter(module, "scale", init, (width,), "scale_axes"), None
    if kind == "layernorm":
        beta = parameter(module, "ln_bias", getattr(module, f"{bias}_init"), (width,), f"{bias}_axes")
    return gamma, beta, kind, centered, module.epsilon


def _input_norm(module: Any, x: jax.Array) -> Normalization | None:
    if normalize_axes("axis", module.axis, x.ndim) != (x.ndim - 1,):
        raise ValueError(f"axis is {module.axis!r}; accepted: the last axis, which is the one that is normalized")
    return normalization(*_norm_arguments(module, x.shape[-1], "ln_bias")) if module.enable_layernorm else None


def _first_projection(module: Any, x: jax.Array, norm: Any, first: Projection, tokens: fused.Tokens) -> Outputs:
    keep = norm is not None and (module.return_layernorm_output or first.low_rank is not None)
    y, normed = fused.norm_dense(x, norm, first.dense, tokens, keep_normed=keep)
    normed = x if norm is None else normed
    return first.adapted(y, normed), normed


class LayerNorm(nn.Module):
    """Normalizes the last dimension, in the input's type. "rmsnorm" subtracts no mean and has no `ln_bias`."""

    epsilon: float = 1e-6
    layernorm_type: str = "layernorm"
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ("embed",)
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = checks.floats("x", x)
        return layernorm(x, *_norm_arguments(self, x.shape[-1], "bias"))


class LayerNormDenseGeneral(TransformerEngineBase):
    """A norm, whose kernel also does the cast, and then what `DenseGeneral` does, divided by any `depth_scaling`."""

    features: Sequence[int] | int
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: Axes = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes: Axes = ()
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ()
    return_layernorm_output: bool = False
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: Sequence[int] | int = -1
    dtype: Any = jnp.float32
    layernorm_input_axes: Axes | None = None
    dot_input_axes: Axes | None = None
    depth_scaling: float | None = None
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def _parts(self, x: jax.Array) -> tuple[Normalization | None, Projection]:
        """The variables, which a parent may run its own way."""
        norm, features = _input_norm(self, x), checks.sizes("features", self.features)
        return norm, projection(self, x.shape[-1:], features, self.kernel_init or DEFAULT_KERNEL_INIT)

    def __call__(self, inputs: jax.Array) -> Outputs:
        x, depth = checks.floats("inputs", inputs), self.depth_scaling
        if depth is not None and not (isinstance(depth, numbers.Real | jax.Array) and (jnp.ndim(depth) == 0)):
            raise ValueError(f"depth_scaling is {depth!r}; accepted: None or a number")
        tokens = fused.Tokens(self.layernorm_input_axes, self.dot_input_axes, not self.transpose_batch_sequence)
        y, normed = _first_projection(self, x, *self._parts(x), tokens)
        return y if depth is None else (y / depth).astype(y.dtype), normed if self.return_layernorm_output else None


class LayerNormMLP(TransformerEngineBase):
    """A norm, `wi_kernel` [hidden, activations, intermediate], the product of the activations, and `wo_kernel`."""

    intermediate_dim: int = 2048
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: Axes = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes_1: Axes = ("embed", "act", "mlp")
    kernel_axes_2: Axes = ("mlp", "embed")
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes_1: Axes = ("act", "mlp")
    bias_axes_2: Axes = ("embed",)
    return_layernorm_output: bool = False
    activations: Sequence[str | Callable[..., Any]] = ("gelu",)
    activation_params: Mapping[str, float] | None = None
    intermediate_dropout_rng_name: str = "dropout"
    intermediate_dropout_rate: float = 0.0
    intermediate_hidden_dropout_dims: Sequence[int] = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: Sequence[int] | int = -1
    dtype: Any = jnp.float32
    layernorm_input_axes: Axes | None = None
    dot_1_input_axes: Axes | None = None
    dot_2_input_axes: Axes | None = None
    ffn1_ckpt_name: str = "ffn1"
    ffn2_ckpt_name: str = "ffn2"
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    def __call__(self, inputs: jax.Array, deterministic: bool = False) -> Outputs:
        return self._run(inputs, deterministic)

    @nn.compact
    def _run(self, inputs: jax.Array, deterministic: bool, add_input: bool = False) -> Outputs:
        """With `add_input`, the last GEMM adds the residual."""
        x, kinds = checks.floats("inputs", inputs), self.activations
        if isinstance(kinds, str) or not isinstance(kinds, Sequence) or not kinds:
            raise ValueError(f"activations is {kinds!r}; accepted: a sequence of names or functions, such as ('gelu',)")
        width, init = checks.size("intermediate_dim", self.intermediate_dim), self.kernel_init or DEFAULT_KERNEL_INIT
        drop = checks.dropout(self, "intermediate_dropout_rate", "intermediate_hidden_dropout_dims", x.ndim)
        norm = _input_norm(self, x)
        first = projection(self, x.shape[-1:], (len(kinds), width), stacked(*[init] * len(kinds)), "wi_", "_1", "_0")
        second = projection(self, (width,), x.shape[-1:], init, "wo_", "_2", "_1")
        tokens = fused.Tokens(self.layernorm_input_axes, self.dot_1_input_axes, not self.transpose_batch_sequence)
        if (drops := drop[0] and not deterministic) or self.enable_low_rank_adaptation:
            wide, normed = _first_projection(self, x, norm, first, tokens)
            hidden = activation(checkpoint_name(wide, self.ffn1_ckpt_name), kinds, act_params=self.activation_params)
            hidden = dropped(self, self.intermediate_dropout_rng_name, hidden, *drop) if drops else hidden
            hidden = with_sharding_constraint_by_logical_axes(hidden, self.dot_2_input_axes)
            y = second.adapted(fused.project(hidden, second.dense, tokens, x if add_input else None), hidden)
            y = checkpoint_name(y, self.ffn2_ckpt_name)
        else:
            y, normed = fused.mlp(
                x,
                norm,
                first.dense,
                second.dense,
                kinds,
                self.activation_params,
                tokens,
                hidden_axes=self.dot_2_input_axes,
                add_input=add_input,
                keep_normed=norm is not None and self.return_layernorm_output,
                names=(self.ffn1_ckpt_name, self.ffn2_ckpt_name),
            )
        return y, (x if norm is None else normed) if self.return_layernorm_output else None
