"""The tuples and constants that the attention kernels take. In a plan, each field holds the name of an argument."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tek_kernels.attention.expression import Step

#: Programs work through this many heads at a time, so that those running together share keys and values in L2.
SECTION = 16
#: An FP8 block's scale is a power of two with at least this biased exponent, so that a product of two stays normal.
LEAST_EXPONENT = 71


class Heads(NamedTuple):
    """An array of [batch, tokens, heads, size]. Strides count in `stride_unit` elements."""

    base: Any
    batch: Any  # or page
    token: Any
    head: Any


class Codes(NamedTuple):
    """The FP8 copy of an array, padded to whole parts, with a scale for each granule of each head."""

    data: Any
    scales: Any


class Elements(NamedTuple):
    """A tensor of an expression. `row` or `column` is None where it is broadcast."""

    base: Any
    batch: Any
    head: Any
    row: Any
    column: Any
    rows: Any
    columns: Any


class Sequences(NamedTuple):
    """Where one side's sequences are. The first three are `Side.tables`."""

    lengths: Any
    offsets: Any
    padded: Any
    tokens: Any
    heads: Any
    packed: Any  # a constant


class Pages(NamedTuple):
    table: Any
    width: Any
    size: Any
    total: Any


class Call(NamedTuple):
    """What every kernel of a call needs to know."""

    batch: Any
    queries: Sequences
    keys: Sequences
    left: Any
    right: Any
    band: Any
    scale: Any
    tensors: tuple[Elements, ...]
    sink: Any
    seed: Any
    origin: Any
    threshold: Any
    boost: Any
    pages: Pages | None


@dataclass(frozen=True)
class Build:
    """What one kernel is specialized on."""

    arch: int
    qk_size: int
    v_size: int
    rows: int  # queries in a tile
    columns: int  # keys in a tile
    granule: int  # scratch arrays hold each sequence in whole runs of this many tokens
    bottom_right: bool
    fp8: bool
    tf32: bool
    tma: bool
    folded: bool  # the scale is positive, and is multiplied in as the row's maximum is subtracted
    steps: tuple[Step, ...]
    back_steps: tuple[Step, ...]


def parts_of(size: int) -> tuple[int, ...]:
    """One or two powers of two that cover a head, such as 128 and 64 for 192."""
    whole = max(1 << (size - 1).bit_length(), 32)
    tail = max(1 << (size - whole // 2 - 1).bit_length(), 32)
    return (whole,) if tail >= whole // 2 else (whole // 2, tail)


def stride_unit(size: int, itemsize: int) -> int:
    """16 bytes of elements, if heads are aligned so. Counting in these tells the compiler."""
    return 1 if size * itemsize % 16 else 16 // itemsize
