"""Where the groups lie, found on the device. Both kernels use these."""

import triton
import triton.language as tl


@triton.jit
def some_bounds(splits: tl.tensor, group: tl.tensor, sizes: tl.tuple, row: tl.tensor, stripe: tl.tensor) -> tl.tuple:
    """The first row, the rows, and the first stripe of consecutive groups, of which the first has `row` and `stripe`.

    As `grouped_quantize.layout.bounds`. One more group, after the last, gets the rows that are left.
    """
    wanted = tl.load(splits + group, mask=group < sizes.groups, other=0).to(tl.int64)
    wanted = tl.where(group < sizes.groups, tl.minimum(tl.maximum(wanted, 0), sizes.tokens), sizes.tokens)
    ends = row + tl.cumsum(wanted, 0)
    starts = tl.minimum(ends - wanted, sizes.tokens).to(tl.int32)
    counts = tl.minimum(ends, sizes.tokens).to(tl.int32) - starts
    stripes = (counts + 127) // 128
    return starts, counts, stripe + tl.cumsum(stripes, 0) - stripes


@triton.jit
def pick(values: tl.tensor, which: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(which, values, 0), 0)


@triton.jit
def corner(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """A tile's row and column. Tiles go down eight at a time, so that those which run together share operands."""
    top, within = tile // (8 * across) * 8, tile % (8 * across)
    height = tl.minimum(down - top, 8)
    return top + within % height, within // height
