"""Tables of tiles that `tek tune` measured on one GPU: which tiles they may hold, their file, and which is in force."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import itertools
import json
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tek_kernels import choices
from tek_kernels.cache import cache_dir
from tek_kernels.tiles import Tile, table_for

FORMAT_VERSION = 1
VARIABLE = "TEK_TILES"
_MOST_BYTES = 100_000
_PREFETCHED = 2**20  # elements: enough to cover the latency, and a small part of L2
_ACTIVATIONS = ("gated", "gradient", "gated-gradient")
_USUAL = 32, 64, 128

#: For each kind, the rows, the columns, and the elements that a thread holds.
_SPACES = {
    "amax": ((16, 32), (256, 512, 1024), _USUAL),
    "amax-hadamard": ((32, 64), (128, 256), (64, 128)),
    "amax-rows": ((64, 128), (128, 256), (64, 128)),
    "tensor": ((64, 128), (64, 128), (32, 64)),
    **dict.fromkeys(("block", "block-square"), ((128,), (128,), _USUAL)),
    "mx": ((64, 128), (64, 128), (64, 128)),
    **dict.fromkeys(("nvfp4", "nvfp4-square", "nvfp4-hadamard", "nvfp4-stochastic"), ((64, 128), (64, 128), _USUAL)),
    "nvfp4-4over6": ((32, 64), (32, 64), (32, 64)),
    "dequantize": ((8, 32), (128, 512), (16, 32, 64)),
    "plain": ((8, 16, 32), (128, 256, 512), (16, 32, 64)),
}


def _prefetches(producer: str, ahead: int, shipped: int) -> list[tuple[int, bool]]:
    """`Tile.ahead` and `Tile.late`. A producer reads more for each tile, so it needs less distance."""
    distances = sorted({ahead // 2, shipped} - {0}) if producer else [ahead]
    return [(0, False), *itertools.product(distances, (False, True) if producer in _ACTIVATIONS else (False,))]


def candidates(kind: str) -> Iterator[Tile]:
    """A thread loads 8 or 16 elements of a row at a time, which sets the runs of rows that it can hold."""
    shipped, (producer, _, kind) = table_for(90)[kind], kind.rpartition(" ")
    heights, widths, loads = _SPACES[kind]
    if producer and heights != (128,):  # smaller tiles may pay, but a 128-block cannot be split
        heights, loads = (heights[0] // 2, *heights), (loads[0] // 2, *loads)
    only_streams = kind in ("amax", "dequantize", "plain")
    for rows, cols, load in itertools.product(heights, widths, loads):
        if 1 <= (warps := rows * cols // (32 * load)) <= 16:
            runs = [1] if only_streams else sorted({1, load // 16, load // 8})
            prefetches = _prefetches(producer, _PREFETCHED // (rows * cols), shipped.ahead)
            for run, prefetch in itertools.product(runs, prefetches[: 1 if only_streams or "amax" in kind else None]):
                yield Tile(rows, cols, warps, run, *prefetch)


@functools.cache
def triton_version() -> str:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:  # NGC and torch nightlies ship it under other names
        return importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else "none"


class Table(NamedTuple):
    """The tiles that beat the shipped ones. Their results were checked with this compiler, for this architecture."""

    arch: int
    triton: str
    gpu: str
    tiles: dict[str, Tile]

    def to_json(self) -> dict[str, Any]:
        tiles = {kind: tile._asdict() for kind, tile in self.tiles.items()}
        return {"format_version": FORMAT_VERSION, **self._asdict(), "tiles": tiles}

    def why_foreign(self, arch: int) -> str:
        if (self.arch, self.triton) == (arch, triton_version()):
            return ""
        return f"was tuned for sm_{self.arch} with Triton {self.triton}; accepted: sm_{arch} with {triton_version()}"


def _tile(kind: str, given: Any) -> Tile:
    """Any other than a candidate might cut a block in two, and give wrong results without an error."""
    if kind not in table_for(90):
        raise ValueError(f"it has the kind {kind!r}; accepted: {', '.join(table_for(90))}")
    if found := next((tile for tile in candidates(kind) if tile._asdict() == given), None):
        return found
    raise ValueError(f"{kind} is {given!r}; accepted: a tile that `tek tune` tries")


def read_table(path: Path) -> Table:
    """Raises ValueError for whatever is not a table."""
    try:
        with path.open("rb") as stream:
            if len(text := stream.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise ValueError(f"it is larger than the limit of {_MOST_BYTES} bytes")
        if not isinstance(data := json.loads(text), dict):
            raise ValueError("it is not a JSON object")
        for key, kind in {"format_version": int, "arch": int, "triton": str, "gpu": str, "tiles": dict}.items():
            if type(data.get(key)) is not kind:
                raise ValueError(f"{key} is {data.get(key)!r}; accepted: a value of type {kind.__name__}")
            if data["format_version"] != FORMAT_VERSION:
                raise ValueError(f"format_version is {data[key]}; accepted: {FORMAT_VERSION}")
        return Table(data["arch"], data["triton"], data["gpu"], {k: _tile(k, x) for k, x in data["tiles"].items()})
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"{path} is not a usable tile table: it is not valid JSON, or is cut short: {error}") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"{path} is not a usable tile table: {reason}") from None


def table_path(arch: int, place: Path | None = None) -> Path:
    """In `place`, else in `TEK_TILES`, else in the kernel cache. A name that ends in .json is the file itself."""
    place = place or Path(os.environ.get(VARIABLE) or cache_dir() / "tiles")
    return place if place.suffix == ".json" or place.is_file() else place / f"triton-{triton_version()}-sm_{arch}.json"


@functools.cache
def _installed(arch: int) -> Mapping[str, Tile]:
    """Read once, so that a run's kernels do not change under it."""
    if not arch:
        return {}
    path, chosen = table_path(arch), os.environ.get(VARIABLE)
    if chosen and not os.path.exists(chosen):
        raise ValueError(f"{VARIABLE} is {chosen!r}, which does not exist; accepted: a tile table, or a folder")
    if not path.exists():
        return {}
    if reason := (table := read_table(path)).why_foreign(arch):
        warnings.warn(f"tek uses its shipped tiles, as {path} {reason}", stacklevel=2)
        return {}
    choices.record("kernels", f"tiles for sm_{arch}", str(path), f"{len(table.tiles)} tuned on {table.gpu}")
    return table.tiles


class _Trial(threading.local):
    tiles: Mapping[str, Tile] | None = None


_trial = _Trial()


def tuned_tiles(arch: int) -> Mapping[str, Tile]:
    return _installed(arch) if _trial.tiles is None else _trial.tiles


@contextlib.contextmanager
def using(tiles: Mapping[str, Tile]) -> Iterator[None]:
    """Have this thread plan with these tiles and the shipped ones, whatever table is installed."""
    before, _trial.tiles = _trial.tiles, tiles
    try:
        yield
    finally:
        _trial.tiles = before
