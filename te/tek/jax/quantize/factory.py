"""Build quantizers from a recipe or a scaling mode."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from tek.common import scheme
from tek.common.recipe import CustomRecipe, DelayedScaling, Recipe
from tek.common.roles import DelayedScalingRequest, QuantizerRole
from tek.jax import checks
from tek.jax.quantize.helper import get_global_quantize_recipe
from tek.jax.quantize.misc import QuantizeLayout
from tek.jax.quantize.quantizer import (
    DelayedScaleQuantizer,
    Quantizer,
    QuantizerSet,
    Rounding,
    as_seed,
    noop_quantizer_set,
)
from tek.jax.quantize.scaling_modes import ScalingMode
from tek_kernels.formats import FORMATS

_TENSORS = ("input", "weight", "grad_output")
_RECIPE_FIELDS = ("margin", "amax_compute_algo")
_KEYWORDS = {
    "delayed": ("scale", "amax_history", *_RECIPE_FIELDS),
    "nvfp4": ("use_rht", "stochastic_rounding_rng_state"),
}


def _several(name: str, count: int, n_groups: int | None, make: Any) -> Any:
    if n_groups is not None:
        checks.count("n_groups", n_groups)
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"{name} is {count!r}; accepted: a positive integer")
    return make() if count == 1 else tuple(make() for _ in range(count))


def _check_keywords(mode: Any, keywords: dict[str, Any]) -> None:
    if not isinstance(mode, ScalingMode):
        raise TypeError(f"scaling_mode is {mode!r}; accepted: a ScalingMode")
    accepted = ("data_layout", "spec", *(_KEYWORDS.get(mode.spec.scaling, ()) if mode.spec else ()))
    if unknown := [name for name in keywords if name not in accepted]:
        raise TypeError(f"{', '.join(unknown)} given for {mode.name}; accepted keywords: {', '.join(accepted)}")


def _quantizer(mode: Any, q_dtype: Any, q_layout: Any, checkpoint_name: str | None, **options: Any) -> Quantizer | None:
    if mode.spec is None:
        return None
    q_dtype = getattr(jnp, FORMATS[mode.spec.fmt].dtype) if q_dtype is None else q_dtype
    data_layout = options.pop("data_layout", "NT" if mode.is_colwise_transposed else "NN")
    arguments = q_dtype, mode, q_layout or QuantizeLayout.ROWWISE_COLWISE, data_layout, checkpoint_name
    if mode is ScalingMode.DELAYED_TENSOR_SCALING:
        if "settings" not in options:
            given = {name: options.pop(name) for name in _RECIPE_FIELDS if name in options}
            history = options.get("amax_history")
            length = DelayedScaling.amax_history_len if history is None else jnp.atleast_1d(history).shape[-1]
            options["settings"] = scheme.settings(DelayedScaling(amax_history_len=length, **given))
        return DelayedScaleQuantizer(*arguments, **options)
    hadamard = bool(options.pop("use_rht", False))
    quantizer = Quantizer(*arguments, **options)
    return replace(quantizer, spec=replace(quantizer.spec, hadamard=True)) if hadamard else quantizer


def _set_of_recipe(recipe: Recipe, layout: QuantizeLayout, name: str | None, key: Any) -> QuantizerSet:
    resolved = scheme.resolve(recipe)
    quantizers = []
    for index, spec in enumerate((resolved.x, resolved.weight, resolved.grad)):
        options: dict[str, Any] = {"spec": spec}
        if resolved.delayed:
            history = jnp.zeros(resolved.delayed.length, jnp.float32)
            options |= {"settings": scheme.settings(recipe), "amax_history": history}
        if spec.stochastic and key is not None:
            # The gradient, usually alone in rounding so, takes the key as it is.
            options["stochastic_rounding_rng_state"] = as_seed(key) ^ (2 - index)
        dtype = getattr(jnp, FORMATS[spec.fmt].dtype)
        quantizers.append(_quantizer(ScalingMode.of(spec), dtype, layout, name, **options))
    x, kernel, dgrad = quantizers
    return QuantizerSet(x, kernel, dgrad, fast=resolved.fast, backward_override=resolved.backward_override)


def _answer(recipe: CustomRecipe, role: QuantizerRole, layout: QuantizeLayout, name: str | None, key: Any) -> Any:
    """The member of a set that a `CustomRecipe`'s factory asks for."""
    answer, index = recipe.qfactory(role), _TENSORS.index(role.tensor_type)
    if isinstance(answer, DelayedScalingRequest | Recipe) and not isinstance(answer, CustomRecipe):
        quantizers = _set_of_recipe(answer if isinstance(answer, Recipe) else answer.recipe(), layout, name, key)
        return (quantizers.x, quantizers.kernel, quantizers.dgrad)[index]
    if isinstance(answer, Quantizer):
        if type(answer).quantize is not Quantizer.quantize:
            return Rounding(lambda matrix: answer.quantize(matrix, is_rowwise=True, is_colwise=False).dequantize())
        seed = as_seed(key) ^ (2 - index) if key is not None and answer.spec.stochastic else None
        changes: dict[str, Any] = {} if seed is None else {"stochastic_rounding_rng_state": seed}
        return replace(answer, checkpoint_name=answer.checkpoint_name or name, **changes)
    if answer is None or callable(answer):
        return answer and Rounding(answer)
    raise TypeError(
        f"qfactory gave {answer!r} for {role}; accepted in JAX: a Quantizer of tek.jax, a DelayedScalingRequest, "
        "a built-in recipe, a function that rounds a matrix, or None"
    )


def _custom_set(recipe: CustomRecipe, layer: str, *options: Any) -> QuantizerSet:
    x, kernel, dgrad = (_answer(recipe, QuantizerRole("linear", tensor, layer), *options) for tensor in _TENSORS)
    return QuantizerSet(x, kernel, dgrad, backward_override=recipe.backward_override, custom=True)


class QuantizerFactory:
    """Each method returns one object, or a tuple when asked for several."""

    @staticmethod
    def create(
        n_quantizers: int = 1,
        scaling_mode: ScalingMode | None = None,
        q_dtype: Any = None,
        q_layout: QuantizeLayout | None = None,
        n_groups: int | None = None,
        checkpoint_name: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """A quantizer of a mode, or None for `NO_SCALING`. With `n_groups`, it scales each group alone.

        Keywords: `data_layout` and `spec`; for delayed scaling `scale`, `amax_history`, `margin` and
        `amax_compute_algo`; for NVFP4 `use_rht`, and `stochastic_rounding_rng_state`, which turns that rounding on.
        """
        _check_keywords(scaling_mode, kwargs)

        def make() -> Quantizer | None:
            return _quantizer(scaling_mode, q_dtype, q_layout, checkpoint_name, n_groups=n_groups, **kwargs)

        return _several("n_quantizers", n_quantizers, n_groups, make)

    @staticmethod
    def create_set(
        n_quantizer_sets: int = 1,
        scaling_mode: ScalingMode | None = None,
        fwd_dtype: Any = None,
        bwd_dtype: Any = None,
        is_2x2x: bool | None = None,
        n_groups: int | None = None,
        checkpoint_name: str | None = None,
        fp8_recipe: Recipe | None = None,
        **kwargs: Any,
    ) -> Any:
        """The quantizers of a dense layer: by `scaling_mode` and the types, or `fp8_recipe`, or the active recipe.

        With a mode, keywords are those of `create`. With a recipe, they are `stochastic_rounding_rng_state`, and the
        layer's `name` for a `CustomRecipe`'s factory.
        """
        layout = QuantizeLayout.ROWWISE_COLWISE if is_2x2x in (None, True) else QuantizeLayout.ROWWISE

        def by_mode() -> QuantizerSet:
            if fp8_recipe is not None:
                raise ValueError("scaling_mode and fp8_recipe are both given; accepted: one of them")
            _check_keywords(scaling_mode, kwargs)
            forward = {name: value for name, value in kwargs.items() if name != "stochastic_rounding_rng_state"}
            weight = {name: value for name, value in forward.items() if name != "use_rht"}
            roles = (fwd_dtype, forward), (fwd_dtype, weight), (bwd_dtype, kwargs)
            x, kernel, dgrad = (
                _quantizer(scaling_mode, t, layout, checkpoint_name, n_groups=n_groups, **given) for t, given in roles
            )
            return QuantizerSet(x, kernel, dgrad)

        def by_recipe() -> QuantizerSet:
            others = {"fwd_dtype": fwd_dtype, "bwd_dtype": bwd_dtype, **kwargs}
            key = others.pop("stochastic_rounding_rng_state", None)
            layer = others.pop("name", "")
            if given := [name for name, value in others.items() if value is not None]:
                raise ValueError(
                    f"{', '.join(given)} given without scaling_mode; accepted: None, as the recipe decides"
                )
            recipe = get_global_quantize_recipe() if fp8_recipe is None else fp8_recipe
            if isinstance(recipe, CustomRecipe):
                return _custom_set(recipe, layer, layout, checkpoint_name, key).grouped(n_groups)
            if recipe is None:
                return noop_quantizer_set
            return _set_of_recipe(recipe, layout, checkpoint_name, key).grouped(n_groups)

        return _several("n_quantizer_sets", n_quantizer_sets, n_groups, by_recipe if scaling_mode is None else by_mode)
