"""The tiles of the attention kernels."""

from typing import NamedTuple

from tek_kernels.attention.arguments import parts_of
from tek_kernels.attention.options import Attention
from tek_kernels.attention.problem import Problem
from tek_kernels.formats import ITEMSIZE


class Tile(NamedTuple):
    rows: int  # queries
    columns: int  # keys
    warps: int
    stages: int
    registers: int | None = None


class Tiles(NamedTuple):
    """`dkdv` and `dbias` read what `dq` leaves for whole tiles of its own, so they have no more rows than it."""

    forward: Tile
    dq: Tile
    dkdv: Tile

    @property
    def dbias(self) -> Tile:
        return Tile(min(self.dq.rows, 64), min(self.dq.columns, 64), 4, 1)


#: For 16-bit heads up to a size, tuned on an H100. 192 is for values of up to 128. Small tiles win where they let a
#: second program multiply while the first takes exponentials.
_HOPPER = {
    64: Tiles(Tile(64, 128, 4, 2), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
    128: Tiles(Tile(64, 64, 4, 3), Tile(128, 64, 8, 3), Tile(64, 64, 4, 2)),
    192: Tiles(Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(32, 64, 4, 3)),
    256: Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 3), Tile(64, 64, 8, 2)),
}
_HOPPER_FP8 = {
    64: Tiles(Tile(64, 128, 4, 2, 128), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
    128: Tiles(Tile(64, 128, 4, 2, 168), Tile(64, 64, 4, 3), Tile(64, 128, 8, 3)),
    192: Tiles(Tile(64, 64, 4, 3, 168), Tile(128, 64, 8, 2), Tile(32, 64, 4, 2)),
    256: Tiles(Tile(64, 64, 4, 2), Tile(128, 32, 8, 2), Tile(32, 64, 8, 2)),
}
#: The tile of `hopper`'s kernel, and the most multiprocessors that it could run on.
GLUON, HOPPER_SMS = Tile(128, 128, 4, 2, 168), 132
#: By the bytes of a head, small enough for the 99 KiB of shared memory that every architecture has.
_ANYWHERE = {
    128: Tiles(Tile(128, 64, 4, 2), Tile(64, 64, 4, 2), Tile(64, 64, 4, 2)),
    256: Tiles(Tile(64, 64, 4, 2), Tile(64, 32, 4, 2), Tile(32, 64, 4, 2)),
    512: Tiles(Tile(32, 32, 4, 2), Tile(32, 32, 4, 1), Tile(32, 32, 4, 1)),
    1024: Tiles(Tile(16, 32, 4, 1), Tile(16, 16, 4, 1), Tile(16, 16, 4, 1)),
}
#: Uneven, and small, so that short sequences reach every case.
_INTERPRETER = Tiles(Tile(64, 32, 4, 1), Tile(64, 32, 4, 1), Tile(32, 64, 4, 1))


def tiles_for(problem: Problem, options: Attention, arch: int) -> Tiles:
    if not arch:
        return _INTERPRETER
    qk_size, v_size, itemsize = sum(parts_of(problem.qk_size)), sum(parts_of(problem.v_size)), ITEMSIZE[problem.dtype]
    size, largest = max(qk_size, v_size), max(_ANYWHERE) // itemsize
    if size > largest:
        sizes = f"{problem.qk_size} and {problem.v_size}"
        raise ValueError(f"attention: head sizes are {sizes}; accepted: up to {largest} in {problem.dtype}")
    matrices = sum(ITEMSIZE[dtype] for shape, dtype in problem.tensors.values() if 1 not in shape[2:])
    if arch == 90 and itemsize == 2 and size <= max(_HOPPER) and not matrices:
        table = _HOPPER_FP8 if options.fp8 else _HOPPER
        tiles = table[min(limit for limit in table if limit >= size and (limit != 192 or v_size <= 128))]
        if problem.tensors or options.dropout or options.score_mod:  # these need registers and shared memory too
            return Tiles(*(x._replace(registers=None, stages=2 if size > 128 else x.stages) for x in tiles))
        return tiles
    # Without tensor cores, an FP32 product holds far more in registers.
    tiles = _ANYWHERE[min(limit for limit in _ANYWHERE if limit >= max(size * itemsize, 512 * (itemsize == 4)))]
    # A pipeline would keep tiles of an expression's tensors, or FP8 copies, in shared memory too.
    crowded = matrices > 5 if arch == 90 else matrices or options.fp8
    return Tiles(*(tile._replace(stages=1) for tile in tiles)) if crowded else tiles
