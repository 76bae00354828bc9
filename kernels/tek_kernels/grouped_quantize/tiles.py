"""The grouped kernel's tiles, where they are not those of the ungrouped casts. They were measured on Hopper."""

from typing import NamedTuple

from tek_kernels.tiles import Tile, table_for

TILES = {
    "current": Tile(128, 128, 4, 16),
    "gated current": Tile(64, 64, 4, 4),
    "gradient current": Tile(64, 64, 4, 4),
    "gated-gradient current": Tile(64, 64, 4, 4),
}


class Reuse(NamedTuple):
    """How current scaling finds a group still in L2, in bytes of input."""

    lag: int  # measured between a group's end and its cast, so that the cast seldom has to wait
    cached: int  # a larger group is cast backwards, since only its end is still there
    evictions: tuple[str, str, str]
    fused: bool = True


REUSE = [Reuse(8 << 20, 16 << 20, ("", "evict_first", "evict_first"))]


def tile_for(kind: str, arch: int, producer: str) -> Tile:
    """`tek tune` times the ungrouped kernels, so its tables do not apply here."""
    table, key = table_for(arch), f"{producer} {kind}".lstrip()
    return TILES.get(key) or table.get(key) or TILES.get(kind) or table[kind]


ONCE = [True]
REGS: list[int | None] = [None]
