"""How a program finds its chunk of each list, and moves through it.

`LISTS` is a string such as "grad:bfloat16 param:float32", in the order of the table's rows. A *place* is a tuple of the
chunk's address in each list, the indices of a block within it, and their mask, which is True for a whole block.
"""

from typing import Any

import triton
import triton.language as tl

from tek_kernels.multi_tensor.lists import NUMBER
from tek_kernels.pieces.numbers import narrow, widen


@triton.constexpr_function
def type_of(lists: str, name: str) -> str:
    """Empty if there is no such list."""
    return dict(entry.split(":") for entry in lists.split()).get(name, "")


@triton.constexpr_function
def _element(lists: str, name: str) -> Any:
    return getattr(tl, dict(entry.split(":") for entry in lists.split())[name].replace(NUMBER, "float32"))


@triton.constexpr_function
def _row(lists: str, name: str) -> int:
    return [entry.partition(":")[0] for entry in lists.split()].index(name)


@triton.constexpr_function
def _rows(lists: str) -> int:
    return len(lists.split())


@triton.constexpr_function
def _stride(lists: str, row: int) -> int:
    """In bytes. A number is the same for every chunk."""
    dtype = lists.split()[row].partition(":")[2]
    return 0 if dtype == NUMBER else getattr(tl, dtype).primitive_bitwidth // 8


@triton.jit
def find_chunk(table: tl.tensor, count: tl.tensor, LISTS: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """This program's tensor, whether it has that tensor's first chunk, and the chunk for `walk`."""
    tensor, beyond = 0, count + 0
    while beyond - tensor > 1:
        middle = (tensor + beyond) // 2
        reached = tl.load(table + middle) <= tl.program_id(0)
        tensor, beyond = tl.where(reached, middle, tensor), tl.where(reached, beyond, middle)
    start = (tl.program_id(0) - tl.load(table + tensor)) * CHUNK
    length = tl.minimum(tl.load(table + count + tensor) - start, CHUNK).to(tl.int32)
    addresses, stray = (), start & 0
    for row in tl.static_range(_rows(LISTS)):
        address = tl.load(table + (2 + row) * count + tensor) + start * _stride(LISTS, row)
        addresses += (address,)  # type: ignore[assignment]
        if _stride(LISTS, row) > 0:
            stray |= address & 15
    return tensor, start == 0, (addresses, length, stray == 0)


@triton.jit
def walk(
    STEP: tl.constexpr,
    chunk: tl.tuple,
    carried: "tl.tuple | tl.tensor",
    given: "tl.tuple | tl.tensor",
    LISTS: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCH: tl.constexpr,
) -> "tl.tuple | tl.tensor":
    """Carry a value through `STEP` on each block. Whole blocks of aligned tensors move 16 bytes at a time."""
    addresses, length, aligned = chunk
    whole, start = tl.where(aligned, length // BLOCK * BLOCK, 0), 0
    while start < whole:
        carried = STEP((addresses, start + tl.arange(0, BLOCK), True), carried, given, LISTS, ARCH)
        start += BLOCK
    while start < length:
        index = start + tl.arange(0, BLOCK)
        carried = STEP((addresses, index, index < length), carried, given, LISTS, ARCH)
        start += BLOCK
    return carried


@triton.jit
def pointer(addresses: tl.tuple, LISTS: tl.constexpr, NAME: tl.constexpr) -> tl.tensor:
    return addresses[_row(LISTS, NAME)].to(tl.pointer_type(_element(LISTS, NAME)))


@triton.jit
def _pointers(place: tl.tuple, LISTS: tl.constexpr, NAME: tl.constexpr) -> tl.tensor:
    first = place[0][_row(LISTS, NAME)].to(tl.pointer_type(_element(LISTS, NAME)))
    if place[2] is True:
        first = tl.multiple_of(first, 16)
    return first + place[1]


@triton.jit
def load(place: tl.tuple, LISTS: tl.constexpr, NAME: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Floats are widened to FP32. What lies outside the tensor is 0."""
    x = tl.load(_pointers(place, LISTS, NAME), mask=place[2], other=0)
    if x.dtype.is_floating():
        x = widen(x, ARCH)
    return x


@triton.jit
def store(place: tl.tuple, LISTS: tl.constexpr, NAME: tl.constexpr, x: tl.tensor, ARCH: tl.constexpr) -> None:
    """FP32 is rounded to the list's type. Nothing is stored if there is no such list."""
    if type_of(LISTS, NAME) != "":
        if x.dtype == tl.float32:
            x = narrow(x, _element(LISTS, NAME), ARCH)
        tl.store(_pointers(place, LISTS, NAME), x, mask=place[2])
