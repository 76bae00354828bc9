"""`DenseGeneral`, and the hooks that quantize Flax's own layers. The modules with a norm are found here too."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from tek.common.recipe import Recipe
from tek.jax.dense import dense, grouped_dense, normalize_axes
from tek.jax.flax import checks
from tek.jax.flax.base import DEFAULT_KERNEL_INIT, Projection, TransformerEngineBase, projection
from tek.jax.flax.normed import LayerNorm, LayerNormDenseGeneral, LayerNormMLP
from tek.jax.quantize import QuantizerSet, noop_quantizer_set

__all__ = [
    "DenseGeneral",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "TransformerEngineBase",
    "make_dot_general_cls",
    "make_grouped_dense_cls",
    "wrap_function_in_te_state_module",
]


class DenseGeneral(TransformerEngineBase):
    """Sums the input times `kernel` over `axis`, giving new last dimensions `features`, in the input's type.

    `dtype` is the type of the parameters. The `*_axes` are logical names. Low-rank adaptation adds the unquantized
    term input · `lora_a_kernel` · `lora_b_kernel`, times alpha / dim when alpha is given, and starts at zero.
    """

    features: Sequence[int] | int
    kernel_init: Callable[..., Any] | None = None
    kernel_axes: tuple[str | None, ...] = ()
    use_bias: bool = True
    bias_init: Callable[..., Any] = nn.initializers.zeros
    bias_axes: tuple[str | None, ...] = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: Sequence[int] | int = -1
    dtype: Any = jnp.float32
    input_axes: tuple[str | None, ...] = ()
    transpose_batch_sequence: bool = False
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def _parts(self, summed: tuple[int, ...]) -> Projection:
        """The variables, for inputs whose summed dimensions have these sizes. A parent may run them its own way."""
        return projection(
            self, summed, checks.sizes("features", self.features), self.kernel_init or DEFAULT_KERNEL_INIT
        )

    def __call__(self, inputs: jax.Array) -> jax.Array:
        inputs = checks.floats("inputs", inputs)
        axis = normalize_axes("axis", self.axis, inputs.ndim)
        parts = self._parts(tuple(inputs.shape[i] for i in axis))
        kernel, bias, quantizers = parts.dense
        y = dense(
            inputs,
            kernel,
            bias,
            contracting_dims=(axis, tuple(range(len(axis)))),
            transpose_batch_sequence=self.transpose_batch_sequence,
            input_axes=self.input_axes,
            quantizer_set=quantizers,
        )
        return parts.adapted(y, inputs, axis)


def wrap_function_in_te_state_module(
    f: Callable[..., Any],
    quantization_recipe: Recipe | None,
    name: str | None = None,
    quantization_checkpoint_name: str | None = None,
) -> type[TransformerEngineBase]:
    """A module class whose call is `f(generate_quantizer_set, *args, **kwargs)`.

    Its state is in the collection `_overwrite_with_gradient`, which Flax's `TrainState` replaces with its gradient.
    """

    class Wrapper(TransformerEngineBase):
        @nn.compact
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            def generate_quantizer_set(postfix: str = "", n_groups: int | None = None) -> QuantizerSet:
                collection = nn.fp8_ops.OVERWRITE_WITH_GRADIENT
                return self.generate_quantizer_set(
                    postfix, collection, quantization_checkpoint_name, quantization_recipe, n_groups
                )

            return f(generate_quantizer_set, *args, **kwargs)

    Wrapper.__name__ = Wrapper.__qualname__ = f"TEWrapper_{name or getattr(f, '__name__', 'function')}"
    return Wrapper


def make_dot_general_cls(quantization_recipe: Recipe | None) -> type[TransformerEngineBase]:
    """A class for the `dot_general_cls` of Flax's own `Dense` and `DenseGeneral`. The recipe decides the precision."""

    def dot_general(
        generate_quantizer_set: Callable[[], QuantizerSet],
        lhs: jax.Array,
        rhs: jax.Array,
        dimension_numbers: Any,
        precision: Any = None,
        preferred_element_type: Any = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        contracting, batch = dimension_numbers
        if any(len(axes) for axes in batch):
            raise ValueError(f"dimension_numbers has batch dimensions {batch}; accepted: none")
        dtype = lhs.dtype if preferred_element_type is None else preferred_element_type
        if (quantizers := generate_quantizer_set()) is noop_quantizer_set:
            arguments = lhs, rhs, dimension_numbers, precision, preferred_element_type
            return jax.lax.dot_general(*arguments, out_sharding=out_sharding)
        lhs = lhs.astype(jnp.promote_types(lhs.dtype, dtype))  # `dense` rounds its sums to this operand's type
        y = dense(lhs, rhs, contracting_dims=contracting, quantizer_set=quantizers).astype(dtype)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)

    return wrap_function_in_te_state_module(dot_general, quantization_recipe, "dot_general")


def make_grouped_dense_cls(
    quantization_recipe: Recipe | None, quantization_checkpoint_name: str | None = None
) -> type[TransformerEngineBase]:
    """A class whose instances are called as `jax.lax.ragged_dot` is. Inside a module, so may the class itself be."""

    def ragged_dot(
        generate_quantizer_set: Callable[..., QuantizerSet],
        lhs: jax.Array,
        rhs: jax.Array,
        group_sizes: jax.Array,
        precision: Any = None,
        preferred_element_type: Any = None,
        group_offset: jax.Array | None = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        quantizers = generate_quantizer_set(n_groups=len(checks.floats("rhs", rhs, 3)))
        arguments = precision, preferred_element_type, group_offset, quantizers
        y = grouped_dense(lhs, rhs, group_sizes, ((1,), (1,)), None, *arguments)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return cls()(*args, **kwargs) if args else object.__new__(cls)

    cls: Any = wrap_function_in_te_state_module(ragged_dot, quantization_recipe, None, quantization_checkpoint_name)
    cls.__new__ = staticmethod(new)
    return cls
