"""The grouped GEMM's calls for the resource gate."""

from typing import Any

from tek_kernels.grouped_gemm import GROUPED_GEMM, operand_arrays
from tek_kernels.plan import Array, Op
from tek_perf.grouped_gemm import options_for

_SIZES = [1024] * 32


def calls() -> dict[str, tuple[Op, Any, dict[str, Array]]]:
    """An odd width takes the plain kernel, on Hopper too."""
    found = {}
    for name in ("forward-current", "wgrad-current", "dgrad-block", "forward-mx-odd"):
        form, recipe, *odd = name.split("-")
        options = options_for(form, recipe, _SIZES, 2048, 1535 if odd else 1536, 132)
        inputs = operand_arrays(options) | {"splits": Array((len(_SIZES),), "int32")}
        found[f"grouped_gemm[{name}]"] = GROUPED_GEMM, options, inputs
    return found
