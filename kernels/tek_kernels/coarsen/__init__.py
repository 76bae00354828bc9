"""Round to the four significant bits of E4M3, and keep the type and its range.

That is what a cast to E4M3 with a power-of-two scale does to every element that does not underflow, whatever the scale.
`COARSEN`, with options `Coarsen`, takes `x` of any shape and gives `y`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.formats import FLOAT_MAX
from tek_kernels.plan import Array, Launch, Op, Plan, cdiv

_BLOCK = 4096


@dataclass(frozen=True)
class Coarsen:
    label = "e4m3"


def _plan(options: Coarsen, inputs: Mapping[str, Array], arch: int) -> Plan:
    if inputs.keys() != {"x"} or inputs["x"].dtype not in FLOAT_MAX:
        raise ValueError(f"coarsen: the inputs are {dict(inputs)}; accepted: x alone, of {', '.join(FLOAT_MAX)}")
    count = math.prod(inputs["x"].shape)
    launch = Launch(
        "tek_kernels.coarsen.kernel:coarsen_kernel",
        grid=cdiv(count or 1, _BLOCK),
        warps=8,
        reads=("x",),
        updates=(),
        writes=("y",),
        sizes={},
        strides={"count": count},
        constants={"BLOCK": _BLOCK, "ARCH": arch},
        multiples=() if count % 16 else ("count",),
    )
    return Plan(inputs, {"y": inputs["x"]}, (launch,))


def _reference(xp: Arrays, options: Coarsen, x: Tensor) -> dict[str, Tensor]:
    wide = xp.astype(x, "float32")
    bits = xp.bitcast(wide, "int32")
    rounded = xp.bitcast((bits + 0x7FFFF + ((bits >> 20) & 1)) & -0x100000, "float32")
    return {"y": xp.astype(xp.where(xp.isnan(wide), wide, rounded), xp.dtype_name(x))}


COARSEN = Op("coarsen", _plan, _reference)

__all__ = ["COARSEN", "Coarsen"]
