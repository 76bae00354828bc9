"""Factories for `CustomRecipe`. Each but the first equals a built-in recipe with its defaults, bit for bit."""

from tek.common import recipe as recipes
from tek.common.roles import DelayedScalingRequest, QuantizerRole
from tek.common.scheme import resolve
from tek.pytorch.tensor import IdentityQuantizer, Quantizer
from tek.pytorch.tensor.specs import quantizer_for

_OPERANDS = {"weight": "weight", "grad_output": "grad", "grad_input": "grad"}


def _as_in(recipe: recipes.Recipe, role: QuantizerRole | None) -> Quantizer:
    """A tensor that is neither a weight nor a gradient is treated as an input."""
    return quantizer_for(getattr(resolve(recipe), _OPERANDS.get(role.tensor_type if role else "", "x")))


def high_precision_factory(role: QuantizerRole | None) -> Quantizer:
    """Quantizes nothing."""
    return IdentityQuantizer()


def delayed_scaling_factory(role: QuantizerRole | None) -> DelayedScalingRequest:
    return DelayedScalingRequest()


def current_scaling_factory(role: QuantizerRole | None) -> Quantizer:
    return _as_in(recipes.Float8CurrentScaling(), role)


def float8_block_scaling_factory(role: QuantizerRole | None) -> Quantizer:
    return _as_in(recipes.Float8BlockScaling(), role)


def mxfp8_factory(role: QuantizerRole | None) -> Quantizer:
    return _as_in(recipes.MXFP8BlockScaling(), role)


def nvfp4_factory(role: QuantizerRole | None) -> Quantizer:
    return _as_in(recipes.NVFP4BlockScaling(), role)
