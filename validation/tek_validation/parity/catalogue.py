"""The casts and recipes that are checked, and which of them are in the quick suite."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pytest

from tek.common import recipe as recipes
from tek.common.recipe import Format, MMParams, Recipe
from tek.common.scheme import resolve
from tek_kernels.dequantize import Dequantize
from tek_kernels.layout import is_flipped
from tek_kernels.quantize import Quantize
from tek_kernels.spec import QuantSpec

DEFAULT_RECIPES: dict[str, Recipe] = {
    "delayed": recipes.DelayedScaling(),
    "current": recipes.Float8CurrentScaling(),
    "block": recipes.Float8BlockScaling(),
    "mx": recipes.MXFP8BlockScaling(),
    "nvfp4": recipes.NVFP4BlockScaling(),
}
RECIPES: dict[str, Recipe] = DEFAULT_RECIPES | {
    "delayed-e4m3-margin": recipes.DelayedScaling(fp8_format=Format.E4M3, margin=2, amax_history_len=2),
    "delayed-most_recent": recipes.DelayedScaling(amax_compute_algo="most_recent", amax_history_len=4),
    "current-pow2-split": recipes.Float8CurrentScaling(use_power_2_scales=True, fp8_gemm_fprop=MMParams(True)),
    "current-high_precision": recipes.Float8CurrentScaling(backward_override="high_precision"),
    "block-f32": recipes.Float8BlockScaling(use_f32_scales=True),
    "block-hybrid-1d": recipes.Float8BlockScaling(fp8_format=Format.HYBRID, w_block_scaling_dim=1),
    "mx-2d": recipes.MXFP8BlockScaling(enable_2d_quantization=True),
    "mx-hybrid": recipes.MXFP8BlockScaling(fp8_format=Format.HYBRID),
    "mx-dequantized": recipes.MXFP8BlockScaling(backward_override="dequantized"),
    "nvfp4-plain": recipes.NVFP4BlockScaling(disable_rht=True, disable_2d_quantization=True),
    "nvfp4-row_scaled": recipes.NVFP4BlockScaling(row_scaled_activation=True),
    "nvfp4-4over6": recipes.NVFP4BlockScaling(nvfp4_4over6="all"),
}


def nvfp4(**options: Any) -> QuantSpec:
    return QuantSpec("nvfp4", "e2m1", **options)


def deterministic(recipe: Any) -> Recipe:
    """The recipe without stochastic rounding, whose seed a layer draws for itself."""
    return replace(recipe, disable_stochastic_rounding=True) if recipe.nvfp4() else recipe


@dataclass(frozen=True)
class Cast:
    """Everything about a cast that selects a compiled kernel."""

    spec: QuantSpec
    dtype: str = "bfloat16"
    sides: str = "both"  # or "row", or "col"
    dbias: bool = False
    aligned: bool = True  # whether the width is a multiple of 16

    @property
    def options(self) -> Quantize:
        return Quantize(self.spec, self.sides != "col", self.sides != "row", self.dtype if self.dbias else "")

    @property
    def label(self) -> str:
        extras = [self.sides] * (self.sides != "both") + ["dbias"] * self.dbias + ["ragged"] * (not self.aligned)
        return "-".join([self.spec.label, self.dtype, *extras])


def training_casts(recipe: Recipe) -> list[Cast]:
    """What a BF16 layer with a bias launches in one step."""
    scheme = resolve(recipe)
    return list(dict.fromkeys([Cast(scheme.x), Cast(scheme.weight), Cast(scheme.grad, dbias=True)]))


def _valid_specs(scaling: str, **choices: Iterable[Any]) -> Iterator[QuantSpec]:
    for values in itertools.product(*choices.values()):
        with contextlib.suppress(ValueError):  # options that exclude each other
            yield QuantSpec(scaling, **dict(zip(choices, values, strict=True)))


def every_spec() -> list[QuantSpec]:
    """Each valid combination of the options that change a kernel's code, and one case of those that are numbers."""
    fp8, flag = ("e4m3", "e5m2"), (False, True)
    fp4_flags = dict.fromkeys(("square", "swizzled", "hadamard", "stochastic", "row_scaled"), flag)
    return [
        *_valid_specs("delayed", fmt=fp8),
        *_valid_specs("current", fmt=fp8, pow2=flag, epsilon=(0.0, 0.3)),
        *_valid_specs("block", fmt=fp8, square=flag, pow2=flag, epsilon=(0.0, 0.3)),
        *_valid_specs("mx", fmt=fp8, square=flag, swizzled=flag, transposed=flag),
        *_valid_specs("nvfp4", fmt=("e2m1",), four_over_six=("", "mae"), **fp4_flags),
        *_valid_specs("nvfp4", fmt=("e2m1",), four_over_six=("mse",), scale_max=(256,), **fp4_flags),
        nvfp4(hadamard=True, signs=0),
    ]


#: (dtype, sides, dbias, aligned). Any two values of any two columns meet in some row.
FORMS = (
    ("bfloat16", "both", True, False),
    ("bfloat16", "row", False, True),
    ("bfloat16", "col", True, True),
    ("float16", "both", True, True),
    ("float16", "row", True, False),
    ("float16", "col", False, False),
    ("float32", "both", False, True),
    ("float32", "row", True, False),
    ("float32", "col", False, False),
)

DEFAULT_CASTS = list(dict.fromkeys(cast for recipe in DEFAULT_RECIPES.values() for cast in training_casts(recipe)))
DEFAULT_SPECS = list(dict.fromkeys(cast.spec for cast in DEFAULT_CASTS))
#: With `DEFAULT_CASTS`, these use every option, type and side at least once.
OPTION_CASTS = [
    Cast(QuantSpec("delayed"), "float16", "col", aligned=False),
    Cast(QuantSpec("current", "e5m2", pow2=True, epsilon=0.3), "float32", dbias=True, aligned=False),
    Cast(QuantSpec("block", "e5m2", epsilon=0.3), "float16", "row", aligned=False),
    Cast(QuantSpec("mx", square=True, swizzled=True)),
    Cast(QuantSpec("mx", "e5m2", transposed=False), aligned=False),
    Cast(nvfp4(row_scaled=True, swizzled=True)),
    Cast(nvfp4(four_over_six="mse", scale_max=256), "float32", "row", aligned=False),
]
QUICK_CASTS = DEFAULT_CASTS + OPTION_CASTS
ALL_CASTS = list(
    dict.fromkeys(
        [*QUICK_CASTS, *map(Cast, every_spec()), *(Cast(spec, *form) for spec in DEFAULT_SPECS for form in FORMS)]
    )
)


@dataclass(frozen=True)
class Widening:
    """One way to dequantize one copy. The defaults are what an emulated GEMM does to its operands."""

    spec: QuantSpec
    dtype: str = "bfloat16"
    side: str = "row"
    outer: bool = False

    @property
    def options(self) -> Dequantize:
        return Dequantize(self.spec, self.dtype, is_flipped(self.spec, self.side), self.outer)

    @property
    def label(self) -> str:
        return "-".join([self.spec.label, self.dtype, self.side, *["outer"] * self.outer])


#: One spec for each way that codes and scales are stored.
_STORAGES = [
    *_valid_specs("current", fmt=("e4m3", "e5m2")),
    *_valid_specs("block", square=(False, True)),
    *_valid_specs("mx", swizzled=(False, True), transposed=(True, False)),
    *_valid_specs("nvfp4", fmt=("e2m1",), swizzled=(False, True), row_scaled=(False, True)),
    nvfp4(four_over_six="mae", scale_max=256),
]
QUICK_WIDENINGS = [
    Widening(QuantSpec("current", "e5m2"), "float16", outer=True),
    Widening(QuantSpec("block"), "float32", "col", outer=True),
    Widening(QuantSpec("mx")),
    Widening(QuantSpec("mx", swizzled=True, transposed=False), "float32", "col", outer=True),
    Widening(nvfp4()),
    Widening(nvfp4(swizzled=True, row_scaled=True), "float32", "col", outer=True),
]
ALL_WIDENINGS = list(
    dict.fromkeys(
        [*QUICK_WIDENINGS, *map(Widening, _STORAGES), *(Widening(spec, "float32", "col", True) for spec in _STORAGES)]
    )
)


#: For an op that the quick suite has already run through PyTorch: XLA's compiles would double its time.
EVERY_TARGET = "interpreter", "pytorch", pytest.param("jax", marks=pytest.mark.full)
#: On a GPU, a pass by a reference would say nothing about the kernels.
NO_SLOW_FALLBACK = pytest.mark.filterwarnings("error::tek_kernels.choices.SlowFallbackWarning")


def case(label: str, *values: Any, quick: bool = True, claim: tuple[str, int | str] | None = None) -> Any:
    """A set of test parameters. `claim` is the release notes, and the bullet of them, that it is evidence for."""
    marks = [] if quick else [pytest.mark.full]
    return pytest.param(*values, id=label, marks=marks + ([pytest.mark.claim(*claim)] if claim else []))
