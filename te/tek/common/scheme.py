"""What a recipe means for a linear layer. Layers see only this, so they hold no recipe branches."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tek.common import recipe as recipes
from tek.common.recipe import Format, QParams, Recipe
from tek_kernels.delayed import DelayedUpdate
from tek_kernels.spec import QuantSpec

_FP8_PARAMS = ("fp8_quant_fwd_inp", "fp8_quant_fwd_weight", "fp8_quant_bwd_grad")
_FP4_PARAMS = ("fp4_quant_fwd_inp", "fp4_quant_fwd_weight", "fp4_quant_bwd_grad")
_FP8_OPTIONS = ("power_2_scale", "amax_epsilon")
_FP4_OPTIONS = ("random_hadamard_transform", "stochastic_rounding", "fp4_2d_quantization")


@dataclass(frozen=True)
class DelayedRule:
    """How delayed scales advance. The callables are the recipe's own, and None when the fused update serves."""

    margin: float
    length: int
    most_recent: bool
    reduce_amax: bool
    amax_algo: Callable[..., Any] | None
    scale_algo: Callable[..., Any] | None

    def update(self, spec: QuantSpec, roll_idle: bool = False) -> DelayedUpdate:
        return DelayedUpdate(spec.largest * 2.0**-self.margin, self.length, self.most_recent, roll_idle)


@dataclass(frozen=True)
class Scheme:
    x: QuantSpec
    weight: QuantSpec
    grad: QuantSpec
    fast: tuple[bool, bool, bool] = (False, False, False)  # fast accumulation in fprop, dgrad and wgrad
    delayed: DelayedRule | None = None
    backward_override: str | None = None
    #: A `CustomRecipe`'s. Each layer then asks it, and the specs above describe FP8 attention only.
    factory: Callable[..., Any] | None = None


def _formats(recipe: Any) -> tuple[str, str, str]:
    return "e4m3", "e4m3", "e5m2" if recipe.fp8_format is Format.HYBRID else "e4m3"


def _delayed(recipe: recipes.DelayedScaling) -> Scheme:
    algo = recipe.amax_compute_algo
    rule = DelayedRule(
        float(recipe.margin),
        int(recipe.amax_history_len),
        algo == "most_recent",
        bool(recipe.reduce_amax),
        algo if callable(algo) else None,
        recipe.scaling_factor_compute_algo,
    )
    x, weight, grad = (QuantSpec("delayed", fmt) for fmt in _formats(recipe))
    return Scheme(x, weight, grad, (True, False, False), rule)


def _from_amax(recipe: Any, scaling: str, dims: tuple[int, int, int]) -> Scheme:
    params: list[QParams] = [getattr(recipe, name) for name in _FP8_PARAMS]
    x, weight, grad = (
        QuantSpec(scaling, fmt, square=dim == 2, pow2=bool(p.power_2_scale), epsilon=float(p.amax_epsilon))
        for fmt, dim, p in zip(_formats(recipe), dims, params, strict=True)
    )
    fprop, dgrad, wgrad = (
        not gemm.use_split_accumulator for gemm in (recipe.fp8_gemm_fprop, recipe.fp8_gemm_dgrad, recipe.fp8_gemm_wgrad)
    )
    return Scheme(x, weight, grad, (fprop, dgrad, wgrad), None, recipe.backward_override)


def _current(recipe: recipes.Float8CurrentScaling) -> Scheme:
    return _from_amax(recipe, "current", (1, 1, 1))


def _block(recipe: recipes.Float8BlockScaling) -> Scheme:
    dims = recipe.x_block_scaling_dim, recipe.w_block_scaling_dim, recipe.grad_block_scaling_dim
    return _from_amax(recipe, "block", dims)


def _mx(recipe: recipes.MXFP8BlockScaling) -> Scheme:
    squares = False, bool(recipe.enable_2d_quantization), False
    x, weight, grad = (QuantSpec("mx", fmt, square) for fmt, square in zip(_formats(recipe), squares, strict=True))
    return Scheme(x, weight, grad, backward_override=recipe.backward_override)


def _nvfp4(recipe: recipes.NVFP4BlockScaling) -> Scheme:
    def spec(operand: str, params: QParams, hadamard: bool, row_scaled: bool = False) -> QuantSpec:
        four_over_six = operand != "gradients" and recipe.nvfp4_4over6 in (operand, "all")
        return QuantSpec(
            "nvfp4",
            "e2m1",
            square=bool(params.fp4_2d_quantization),
            hadamard=hadamard and not (row_scaled or four_over_six),
            stochastic=bool(params.stochastic_rounding),
            row_scaled=row_scaled,
            four_over_six=recipe.nvfp4_4over6_err_mode.lower() if four_over_six else "",
            scale_max=256 if four_over_six and recipe.nvfp4_4over6_e4m3_use_256 in (operand, "all") else 448,
        )

    x_params, weight_params, grad_params = (getattr(recipe, name) for name in _FP4_PARAMS)
    # The transform cancels in the weight gradient only if both of its operands have it, and in no other GEMM.
    hadamard = bool(x_params.random_hadamard_transform)
    if weight_params.random_hadamard_transform or hadamard != bool(grad_params.random_hadamard_transform):
        raise ValueError(
            "NVFP4BlockScaling: random_hadamard_transform is accepted on fp4_quant_fwd_inp and fp4_quant_bwd_grad "
            "together, or on no operand"
        )
    x = spec("activations", x_params, hadamard, bool(recipe.row_scaled_activation))
    weight, grad = spec("weights", weight_params, False), spec("gradients", grad_params, x.hadamard)
    return Scheme(x, weight, grad, backward_override=recipe.backward_override)


def _custom(recipe: recipes.CustomRecipe) -> Scheme:
    x, weight, grad = (QuantSpec("current", fmt) for fmt in _formats(recipe))
    return Scheme(x, weight, grad, backward_override=recipe.backward_override, factory=recipe.qfactory)


#: For each kind of recipe, its resolver and the attributes that it reads besides the fields.
_KINDS: tuple[tuple[type[Recipe], Callable[[Any], Scheme], tuple[str, ...]], ...] = (
    (recipes.DelayedScaling, _delayed, ()),
    (recipes.Float8CurrentScaling, _current, _FP8_PARAMS),
    (recipes.Float8BlockScaling, _block, _FP8_PARAMS),
    (recipes.MXFP8BlockScaling, _mx, ()),
    (recipes.NVFP4BlockScaling, _nvfp4, _FP4_PARAMS),
    (recipes.CustomRecipe, _custom, ()),
)


def settings(recipe: Recipe) -> tuple[Any, ...]:
    """A snapshot of everything in a recipe that its scheme depends on."""
    for index, (kind, _, derived) in enumerate(_KINDS):
        if isinstance(recipe, kind):
            return (index, *[getattr(recipe, name) for name in (*kind._rules, *derived)])
    names = ", ".join(kind.__name__ for kind, _, _ in _KINDS)
    raise TypeError(f"recipe is {recipe!r}; accepted: an instance of {names}")


def rebuild(snapshot: tuple[Any, ...]) -> Recipe:
    """A checked recipe of the built-in class, from `settings`."""
    kind, _, derived = _KINDS[snapshot[0]]
    count = len(kind._rules)
    recipe = kind(*snapshot[1 : 1 + count])
    for name, params in zip(derived, snapshot[1 + count :], strict=True):
        if not isinstance(params, QParams):
            raise ValueError(f"{kind.__name__}: {name} is {params!r}; accepted: a QParams")
        accepted = _FP4_OPTIONS if name in _FP4_PARAMS else _FP8_OPTIONS
        if idle := [option for option, value in vars(params).items() if value and option not in accepted]:
            raise ValueError(f"{kind.__name__}: {name} sets {idle[0]}; accepted: {', '.join(accepted)}")
        setattr(recipe, name, params)
    return recipe


@functools.lru_cache(maxsize=256)
def scheme_of(snapshot: tuple[Any, ...]) -> Scheme:
    return _KINDS[snapshot[0]][1](rebuild(snapshot))


def resolve(recipe: Recipe) -> Scheme:
    """The scheme of a recipe as it is now. Raises `ValueError` if it was changed to something invalid."""
    if isinstance(recipe, recipes.CustomRecipe):
        raise NotImplementedError("recipe is a CustomRecipe, which has a scheme per layer; accepted: a built-in recipe")
    return scheme_of(settings(recipe))


def default_recipe(arch: int) -> Recipe:
    if arch >= 120:
        return recipes.Float8CurrentScaling()
    return recipes.MXFP8BlockScaling() if arch >= 100 else recipes.DelayedScaling()
