"""The grouped kernel's tiles, where they are not those of the ungrouped casts. They were measured on an H100."""

from tek_kernels.tiles import Tile, table_for

#: "current" is the launch that both measures and casts.
_TILES = {
    "block": Tile(128, 128, 4, 16, 132, True),
    "current": Tile(128, 128, 4, 16),
    "gated current": Tile(64, 64, 4, 4),
    "gradient current": Tile(64, 64, 4, 4),
    "gated-gradient current": Tile(64, 64, 4, 4),
}

#: Bytes of input that are measured between a group's end and its cast. With fewer the cast waits, and with more it
#: misses L2.
LAG = 8 << 20
#: A group of more bytes is cast backwards, since only its end is still in L2.
CACHED = 16 << 20


def tile_for(kind: str, arch: int, producer: str) -> Tile:
    """`tek tune` times the ungrouped kernels, so its tables do not apply here."""
    table, key = table_for(arch), f"{producer} {kind}".lstrip()
    return _TILES.get(key) or table.get(key) or table[kind]
