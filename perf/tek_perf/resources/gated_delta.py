"""The gated delta rule's calls whose kernels are gated."""

from typing import Any

from tek_kernels.gated_delta import GATED_DELTA, GATED_DELTA_BACKWARD, GatedDelta
from tek_kernels.plan import Array

_HEADS, _GATES = Array((2, 4096, 32, 128), "bfloat16"), Array((2, 4096, 32), "float32")
_INPUTS, _OPTIONS = dict.fromkeys("qkv", _HEADS) | dict.fromkeys(("g", "beta"), _GATES), GatedDelta(normalize=True)

#: The arguments of `builds.Build`.
CALLS: dict[str, tuple[Any, ...]] = {
    "gated_delta": (GATED_DELTA, _OPTIONS, _INPUTS),
    "gated_delta_backward": (GATED_DELTA_BACKWARD, _OPTIONS, _INPUTS | {"dout": _HEADS}),
}
