"""The calls of the grouped casts whose kernels are gated."""

from typing import Any

from tek_kernels.activation import Activation
from tek_kernels.grouped_quantize import (
    GROUPED_DEQUANTIZE,
    GROUPED_QUANTIZE,
    SCALED_ACTIVATION,
    GroupedDequantize,
    ScaledActivate,
)
from tek_kernels.grouped_quantize.layout import ragged_arrays
from tek_kernels.grouped_quantize.plan import own_state
from tek_kernels.plan import Array, Op
from tek_kernels.quantize import Output, Quantize
from tek_perf.casts import SPECS

_GROUPS, _TOKENS, _HIDDEN, _BF16 = 32, 32768, 2048, "bfloat16"


def calls() -> dict[str, tuple[Op, Any, dict[str, Array]]]:
    splits, delayed, mx = {"splits": Array((_GROUPS,), "int64")}, SPECS["delayed"], SPECS["mx"]
    ragged, weights = {"x": Array((_TOKENS, _HIDDEN), _BF16)} | splits, {"x": Array((_GROUPS, 1536, _HIDDEN), _BF16)}
    gradient = ragged | {"probs": Array((_TOKENS,), "float32"), "grad": Array((_TOKENS, _HIDDEN // 2), _BF16)}
    swiglu = ScaledActivate(Activation("swiglu"), Output(Quantize(delayed), plain=False))
    copy = ragged_arrays(mx, _GROUPS, _TOKENS, _HIDDEN, "row") | splits
    return {
        "grouped_quantize[current-dbias]": (GROUPED_QUANTIZE, Quantize(SPECS["current"], dbias=_BF16), ragged),
        "grouped_quantize[block-2d-weights]": (GROUPED_QUANTIZE, Quantize(SPECS["block-2d"]), weights),
        "scaled_activation_gradient[swiglu-delayed]": (
            SCALED_ACTIVATION,
            swiglu,
            gradient | own_state(delayed, _GROUPS),
        ),
        "grouped_dequantize[mx]": (GROUPED_DEQUANTIZE, GroupedDequantize(mx, _BF16, outer=False), copy),
    }
