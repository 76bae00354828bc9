"""Tile sizes. Only Hopper has been measured, and other architectures use its table."""

from typing import NamedTuple


class Tile(NamedTuple):
    elements: int  # of one head that a program takes, over as many tokens as that needs
    heads: int  # that share one evaluation of the sines and cosines
    warps: int


TILES = {90: Tile(1024, 4, 4)}


def tile_for(arch: int) -> Tile:
    return TILES.get(arch, TILES[90])
