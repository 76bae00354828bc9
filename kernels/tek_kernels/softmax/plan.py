"""The options and plan of the softmax."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tek_kernels.formats import FLOAT_MAX
from tek_kernels.plan import MAX_DIM, Array, Launch, Plan, cdiv, check_inputs

#: So that the columns of a row's last tile cannot overflow.
MAX_KEYS = 2**30
#: A tile has at least this many elements, and a row longer than `_WIDEST` is read twice.
_TILE, _WIDEST = 2048, 16384
#: A warp's elements. Reading half, the causal softmax is bound by instructions, and fewer warps reduce a row in fewer.
#: That was measured for aligned rows of these widths. Unaligned ones would need up to 248 registers.
_PER_WARP, _PER_CAUSAL_WARP, _CAUSAL_WIDTHS = 512, 2048, range(512, 8193)


@dataclass(frozen=True)
class Softmax:
    scale: float = 1.0
    causal: bool = False  # hides each key after the query

    @property
    def label(self) -> str:
        return "causal" if self.causal else "rows"


def _expected(inputs: Mapping[str, Array]) -> dict[str, Array]:
    x = inputs["x"]
    if x.dtype not in FLOAT_MAX or len(x.shape) != 4 or math.prod(x.shape[:3]) > MAX_DIM or x.shape[3] > MAX_KEYS:
        accepted = f"{', '.join(FLOAT_MAX)} in four dimensions, with up to {MAX_DIM} rows of up to {MAX_KEYS}"
        raise ValueError(f"softmax: x is {x.dtype}{list(x.shape)}; accepted: {accepted}")
    if "grad" in inputs or "mask" not in inputs:
        return {"x": x} | ({"grad": x} if "grad" in inputs else {})
    given = (*inputs["mask"].shape, 0, 0, 0)
    shape = (*(1 if size == 1 else whole for size, whole in zip(given, x.shape[:3], strict=False)), x.shape[3])
    return {"x": x, "mask": Array(shape, "bool")}


def plan_softmax(options: Softmax, inputs: Mapping[str, Array], arch: int) -> Plan:
    reads = _expected(inputs)
    check_inputs("softmax", inputs, reads)
    batch, heads, queries, keys = inputs["x"].shape
    width = min(max(1 << max(keys - 1, 0).bit_length(), 64), _WIDEST if arch else 64)
    height, rows = max(_TILE // width, 1), batch * heads * queries
    shape = inputs.get("mask", inputs["x"]).shape
    steps = [math.prod(shape[axis + 1 : 3]) * (shape[axis] > 1) for axis in range(3)]
    sizes = {"rows": rows, "keys": keys, "heads": heads, "queries": queries}
    few_warps = options.causal and "grad" not in inputs and keys % 16 == 0 and width in _CAUSAL_WIDTHS
    launch = Launch(
        "tek_kernels.softmax.kernel:softmax_kernel",
        grid=cdiv(rows, height),
        warps=height * width // (_PER_CAUSAL_WARP if few_warps else _PER_WARP),
        reads=tuple(reads),
        updates=(),
        writes=("out",),
        sizes=sizes | dict(zip(("mask_batch", "mask_head", "mask_query"), steps, strict=True)),
        scalars={"scale": options.scale},
        constants={"CAUSAL": options.causal, "ROWS": height, "WIDTH": width, "LONG": keys > width, "ARCH": arch},
        multiples=() if keys % 16 else ("keys",),
        fused=True,
    )
    return Plan(inputs, {"out": inputs["x"]}, (launch,) if rows and keys else ())
