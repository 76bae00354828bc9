"""The shipped tile sizes, which were tuned offline. A table from `tek tune` overrides some: see `tuning`."""

from typing import NamedTuple

from tek_kernels.spec import QuantSpec


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int
    run: int = 1  # consecutive rows that one thread holds: see `pieces.tile.load_tile`
    ahead: int = 0  # how many tiles ahead a program prefetches: see `pieces.tile.prefetch_tile`
    late: bool = False  # an activation then prefetches after its own loads, not before

    @property
    def constants(self) -> dict[str, int]:
        return {"TILE_ROWS": self.rows, "TILE_COLS": self.cols}


_HOPPER = {
    "amax": Tile(32, 512, 8),
    "amax-hadamard": Tile(64, 128, 2, 16),
    "amax-rows": Tile(64, 128, 2, 16),
    "tensor": Tile(64, 128, 8, 1, 128),
    "block": Tile(128, 128, 4, 16, 64),
    "block-square": Tile(128, 128, 8, 1, 64),
    "mx": Tile(128, 128, 4, 8, 64),
    "nvfp4": Tile(64, 64, 2, 8),
    "nvfp4-square": Tile(128, 128, 8, 8),
    "nvfp4-hadamard": Tile(128, 128, 4, 16, 64),
    "nvfp4-stochastic": Tile(64, 64, 1, 16),
    "nvfp4-4over6": Tile(32, 64, 2, 4),
    "dequantize": Tile(32, 128, 8),
    "plain": Tile(16, 256, 8),
    # Producers use the tiles above, unless they have their own. Those that read more hold fewer elements a thread.
    "gated amax": Tile(32, 256, 8),
    "gated block": Tile(128, 128, 4, 16),
    "gated mx": Tile(64, 128, 4, 8, 64),
    "gradient amax": Tile(32, 256, 8),
    "gradient block": Tile(128, 128, 4, 16, 132, True),
    "gradient mx": Tile(64, 128, 4, 8, 64),
    "gated-gradient amax": Tile(32, 256, 8),
    "gated-gradient tensor": Tile(64, 64, 4, 4, 64),
    "gated-gradient block": Tile(128, 128, 8, 8, 66, True),
    "gated-gradient mx": Tile(32, 64, 2, 4),
    "rope amax": Tile(16, 256, 4),
    "rope tensor": Tile(32, 128, 4, 2),
    "rope block": Tile(128, 128, 8, 4),
    "rope mx": Tile(64, 128, 4, 8),
    "mla mx": Tile(64, 64, 4, 4),
}

#: Only Hopper has been measured. Other architectures use its table.
TILES = {90: _HOPPER}


def table_for(arch: int) -> dict[str, Tile]:
    return TILES.get(arch, _HOPPER)


def tile_for(kind: str, arch: int, producer: str = "") -> Tile:
    """A tuned tile serves only the kernel that it was timed and checked on."""
    from tek_kernels.tuning import tuned_tiles  # which imports this module

    table, key = table_for(arch), f"{producer} {kind}".lstrip()
    return tuned_tiles(arch).get(key) or table.get(key) or table[kind]


def amax_kind(spec: QuantSpec, col: bool) -> str:
    return "amax-rows" if spec.row_scaled else "amax-hadamard" if spec.hadamard and col else "amax"


def cast_kind(spec: QuantSpec) -> str:
    if spec.scaling == "nvfp4":
        costliest_first = {"4over6": spec.four_over_six, "stochastic": spec.stochastic, "hadamard": spec.hadamard}
        return next((f"nvfp4-{name}" for name, on in {**costliest_first, "square": spec.square}.items() if on), "nvfp4")
    if spec.scaling == "block" and spec.square:
        return "block-square"
    return spec.scaling if spec.block else "tensor"


class RowTile(NamedTuple):
    """For kernels that hold whole rows. Wider rows than `cols` go in chunks."""

    rows: int
    cols: int
    warps: int
    programs: int = 0  # of a kernel that loops over the rows


#: Narrowest first. They were measured on Hopper, which has 132 multiprocessors.
ROW_TILES = {
    "norm": [
        RowTile(32, 64, 4),
        RowTile(16, 128, 4),
        RowTile(8, 256, 4),
        RowTile(4, 512, 4),
        RowTile(4, 1024, 4),
        RowTile(1, 2048, 2),
        RowTile(1, 4096, 2),
        RowTile(1, 8192, 4),
        RowTile(1, 16384, 8),
    ],
    "norm gradient": [
        RowTile(32, 64, 4, 528),
        RowTile(16, 128, 4, 528),
        RowTile(8, 256, 4, 528),
        RowTile(4, 512, 4, 528),
        RowTile(4, 1024, 8, 264),
        RowTile(2, 2048, 8, 264),
        RowTile(2, 4096, 16, 132),
        RowTile(1, 8192, 16, 132),
    ],
}


def row_tile_for(kind: str, cols: int) -> RowTile:
    return next((tile for tile in ROW_TILES[kind] if cols <= tile.cols), ROW_TILES[kind][-1])


class ListTile(NamedTuple):
    """For kernels over lists of tensors. A program takes `chunk` elements of one tensor, `block` at a time."""

    chunk: int
    block: int
    warps: int


LIST_TILES = {
    "multi_tensor_adam": ListTile(8192, 1024, 8),
    "multi_tensor_sgd": ListTile(8192, 1024, 8),
    "multi_tensor_scale": ListTile(8192, 1024, 8),
    "multi_tensor_l2norm": ListTile(32768, 4096, 8),
}
