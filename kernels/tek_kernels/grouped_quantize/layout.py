"""How the quantized copies of G groups lie in memory.

*Ragged*: x[M, K] holds G consecutive groups, whose sizes are on the device. Imagine it *spread* to [capacity, K], with
each group starting at its *slot*, a multiple of 128, and followed by zeros. The copies are `layout`'s of the spread
matrix, except that the row copy's `data` keeps x's own rows, and that each group has its own tensor-wide numbers.
What belongs to no group (rows past the sum of the sizes, slots past the last group) is left unwritten.

*Stacked*: x[G, N, K]. Each array is the stack of `layout`'s arrays for the G matrices.

In both, a tensor-wide `scale` or `amax` is a vector of G.
"""

from typing import NamedTuple

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.layout import copy_arrays, padded
from tek_kernels.plan import Array
from tek_kernels.spec import QuantSpec

#: The rows of a *stripe*. A group takes whole stripes of the spread matrix.
STRIPE = 128
MAX_GROUPS = 4096
#: Words between the amaxes of a launch that measures and casts: a cache line for each, with its count of tiles to go.
APART = 32
#: Among up to this many groups, a warp finds a stripe's own by itself, which saves a launch.
SEARCHED = 32


def capacity(rows: int, groups: int) -> int:
    """The rows of the spread matrix: enough for any sizes."""
    return max((rows + (STRIPE - 1) * min(groups, rows)) // STRIPE, 1) * STRIPE


def ragged_arrays(spec: QuantSpec, groups: int, rows: int, cols: int, side: str) -> dict[str, Array]:
    """The arrays of the `side` copy of x[rows, cols]. Row-scaled amaxes are [capacity] and [G, K padded]."""
    arrays = copy_arrays(spec, capacity(rows, groups), cols, side)
    if side == "row":
        arrays["data"] = copy_arrays(spec, rows, cols, side)["data"]
    if not spec.block:
        arrays["scale"] = Array((groups,), "float32")
    if spec.scaling == "nvfp4" and not (spec.row_scaled and side == "row"):
        arrays["amax"] = Array((groups, padded(spec, cols)) if spec.row_scaled else (groups,), "float32")
    return arrays


def rows_held(spec: QuantSpec, groups: int, stored: int, cols: int, scale: tuple[int, ...]) -> int:
    """The most rows that a ragged row copy can hold. Padding hides the true number, which decided the capacity."""
    near = range(stored, max(stored - 33, -1), -1)
    return next((n for n in near if ragged_arrays(spec, groups, n, cols, "row")["scale"].shape == scale), stored)


def stacked_arrays(spec: QuantSpec, groups: int, rows: int, cols: int, side: str) -> dict[str, Array]:
    """The arrays of the `side` copy of x[groups, rows, cols]."""
    return {
        name: Array((groups,) if array.shape == (1,) else (groups, *array.shape), array.dtype)
        for name, array in copy_arrays(spec, rows, cols, side).items()
    }


class Bounds(NamedTuple):
    """For each group, in int32: its first row in x, its rows, and its first row in the spread matrix."""

    starts: Tensor
    sizes: Tensor
    slots: Tensor


def bounds(xp: Arrays, splits: Tensor, rows: int) -> Bounds:
    """A negative size counts as 0, and groups are cut off at x's last row."""
    wanted = xp.astype(xp.clip(splits, 0, rows), "int32")
    sums = xp.astype(xp.cumsum(wanted, 0), "int32")
    # A sum may wrap around, but only at or after the first one that passes `rows`.
    ends = xp.where(xp.cumsum((sums < 0) | (sums > rows), 0) > 0, rows, sums)
    starts = xp.concatenate([ends[:1] * 0, ends[:-1]])
    taken = (ends - starts + STRIPE - 1) // STRIPE * STRIPE
    return Bounds(starts, ends - starts, xp.astype(xp.cumsum(taken, 0), "int32") - taken)
