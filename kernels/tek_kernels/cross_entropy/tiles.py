"""Tile sizes. Only Hopper has been measured, and other architectures use its table."""

from typing import NamedTuple


class Tile(NamedTuple):
    vectors: int  # of 16 bytes, or for the loss, rows
    warps: int


TILES = {90: {"stats": Tile(1024, 8), "loss": Tile(2048, 16), "gradient": Tile(512, 4)}}


def tile_for(kind: str, arch: int) -> Tile:
    return TILES.get(arch, TILES[90])[kind]
