"""The grouped GEMMs that are timed, for either framework."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tek.common import recipe as recipes
from tek.common.scheme import resolve
from tek_kernels.grouped_gemm import GroupedGemm
from tek_kernels.grouped_gemm.options import Form
from tek_kernels.grouped_quantize import GROUPED_QUANTIZE
from tek_kernels.quantize import Quantize
from tek_perf.shapes import RECIPES

FORMS = "forward", "dgrad", "wgrad"


def options_for(form: str, recipe: str, sizes: Sequence[int], k: int, n: int, programs: int) -> GroupedGemm:
    """With the formats and the accumulation that the recipe has by default."""
    forms: tuple[Form, Form, Form] = ("bfloat16",) * 3
    fast = False
    if RECIPES[recipe]:
        scheme = resolve(getattr(recipes, RECIPES[recipe])())
        forms, fast = (scheme.x, scheme.weight, scheme.grad), scheme.fast[FORMS.index(form)]
    x, w, g = forms
    a, b = {"forward": (x, w), "dgrad": (g, w), "wgrad": (g, x)}[form]
    return GroupedGemm(form, a, b, len(sizes), sum(sizes), n, k, "bfloat16", fast, programs=programs)


def inputs_for(
    options: GroupedGemm,
    sizes: Sequence[int],
    normal: Callable[[tuple[int, ...]], Any],
    put: Callable[[np.ndarray], Any],
    run: Callable[..., dict[str, Any]],
) -> dict[str, Any]:
    """Normal values, cast on the device by the framework's runner. The recipe may not be delayed scaling."""
    inputs = {"splits": put(np.array(sizes, np.int32))}
    for name, (form, side, shape) in options.operands.items():
        if isinstance(form, str):
            inputs[f"{name}_data"] = normal(shape)
            continue
        given = {"splits": inputs["splits"]} if len(shape) == 2 else {}
        given |= {"seed": put(np.array([1, 2], np.int32))} if form.stochastic else {}
        copy = run(GROUPED_QUANTIZE, Quantize(form, side == "row", side == "col"), x=normal(shape), **given)
        inputs |= {key.replace(side, name, 1): x for key, x in copy.items()}
    return inputs
