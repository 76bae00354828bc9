"""The grouped kernel's tiles, where they are not those of the ungrouped casts. They were measured on Hopper."""

from typing import NamedTuple

from tek_kernels.tiles import Tile, table_for

TILES = {
    "current": Tile(64, 128, 4, 8),
    "gated-gradient current": Tile(64, 64, 4, 4),
}


class Reuse(NamedTuple):
    """How current scaling finds a group still in L2, in bytes of input."""

    lag: int  # measured between a group's end and its cast, so that the cast seldom has to wait
    cached: int  # a larger group is cast backwards, since only its end is still there
    fused: bool = True


REUSE = [Reuse(6 << 20, 16 << 20)]


def tile_for(kind: str, arch: int, producer: str) -> Tile:
    """`tek tune` times the ungrouped kernels, so its tables do not apply here."""
    table, key = table_for(arch), f"{producer} {kind}".lstrip()
    return TILES.get(key) or table.get(key) or TILES.get(kind) or table[kind]


ONCE = [False]
REGS: list[int | None] = [None]
