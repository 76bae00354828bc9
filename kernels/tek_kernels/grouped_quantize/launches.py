"""The launches that the grouped ops share: the schedule, the passes of the grouped kernel, and the last sums."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tek_kernels.activation.options import Activation
from tek_kernels.formats import ITEMSIZE
from tek_kernels.grouped_quantize import tiles
from tek_kernels.grouped_quantize.layout import APART, SEARCHED, STRIPE, capacity, ragged_arrays, stacked_arrays
from tek_kernels.layout import padded
from tek_kernels.plan import Array, Launch, Plan, cdiv, round_up
from tek_kernels.quantize.options import Quantize
from tek_kernels.quantize.plan import covered
from tek_kernels.quantize.reference import overflow_cap
from tek_kernels.spec import QuantSpec
from tek_kernels.tiles import Tile, amax_kind, cast_kind

_READS = ("x", "table", "grad", "probs", "splits", "steps", "scale", "seed", "amax_t", "amax")
_UNALIGNED = ("splits", "probs", "scale", "seed", "amax_t", "amax")
_SUMMED_COLS = 32


@dataclass(frozen=True)
class Job:
    """What one launch of the grouped kernel does: its constant `JOB`."""

    spec: QuantSpec | None
    dtype: str
    ragged: bool
    activation: Activation | None
    interleave: int
    mixed: bool  # a tile of a gated gradient has columns of both halves
    paired: bool  # or else a program makes a tile in each
    together: bool  # a tile's columns are mapped to others of x, and runs of 8 stay side by side
    rounded: bool
    measuring: bool
    tile_rows: int
    tile_cols: int
    run: int
    ahead: int
    late: bool
    arch: int
    fused: bool = False  # it both measures and casts: see `schedule`

    @property
    def element(self) -> Any:
        import triton.language as tl

        return getattr(tl, self.dtype)

    @property
    def gated(self) -> bool:
        return bool(self.activation and self.activation.gated)

    @property
    def row_scaled(self) -> bool:
        return bool(self.spec and self.spec.row_scaled)

    @property
    def cap(self) -> float:
        return overflow_cap(self.spec, self.dtype) if self.spec else 0.0

    @property
    def eviction(self) -> str:
        """The cache policy of a last read and of the copies, which must not push measured tiles out of L2."""
        return "evict_first" if self.fused else ""

    @property
    def publishes(self) -> bool:
        return self.spec is not None and not self.measuring and self.spec.scaling not in ("block", "mx")


@dataclass(frozen=True)
class Groups:
    """The matrices that the grouped kernel makes: [rows, width] in all if `ragged`, and otherwise for each group."""

    count: int
    rows: int
    cols: int  # of the activation
    dtype: str
    ragged: bool
    activation: Activation | None = None
    interleave: int = 0
    backward: bool = False

    @property
    def halves(self) -> bool:
        return bool(self.backward and self.activation and self.activation.gated)

    @property
    def width(self) -> int:
        return self.cols * (1 + self.halves)

    @property
    def producer(self) -> str:
        """Its name in the tables of tiles."""
        return "-".join(["gated"] * bool(self.activation and self.activation.gated) + ["gradient"] * self.backward)

    @property
    def stripes(self) -> int:
        """Of each stacked group; or of all ragged ones, with the rows of no group."""
        return capacity(self.rows, self.count + 1) // STRIPE if self.ragged else cdiv(self.rows or 1, STRIPE)

    @property
    def steps(self) -> int:
        return self.stripes * (1 if self.ragged else self.count)

    def stored(self, spec: QuantSpec | None) -> tuple[int, int]:
        if spec is None:
            return 0, round_up(self.width or 1, 16)
        return capacity(self.rows, self.count) if self.ragged else padded(spec, self.rows), padded(spec, self.width)

    def copies(self, options: Quantize) -> dict[str, Array]:
        arrays = ragged_arrays if self.ragged else stacked_arrays
        shape = self.count, self.rows, self.width
        return {f"{side}_{k}": a for side in options.sides for k, a in arrays(options.spec, *shape, side).items()}

    def amaxes(self, options: Quantize) -> dict[str, Array]:
        shapes: list[tuple[int, ...]] = [(self.count,)] * 2
        if options.spec.row_scaled:
            rows, cols = self.stored(options.spec)
            shapes = [(rows,) if self.ragged else (self.count, rows), (self.count, cols)]
        names = ("amax", "amax_t") if options.spec.two_amaxes and options.col else ("amax",)
        return {name: Array(shape, "float32") for name, shape in zip(names, shapes, strict=False)}


def schedule(groups: Groups, stripes: int, arch: int, writes: tuple[str, ...] = ("steps",), **sizes: int) -> Launch:
    padded_groups = max(1 << groups.count.bit_length(), 16)
    block, warps = max(256 // padded_groups, 2), min(max(padded_groups // 256, 1), 8)  # a lone warp needs no barrier
    own = {"groups": groups.count, "rows": groups.rows if groups.ragged else groups.rows or 1, "extent": groups.rows}
    return Launch(
        f"{__package__}.schedule:schedule_kernel",
        grid=cdiv(stripes, block),
        warps=warps,
        reads=("splits",) * groups.ragged,
        updates=(),
        writes=writes,
        sizes={**own, "stripes": stripes, "programs": 0, "lag": 0, "cached": 0, **sizes},
        constants={"GROUPS": padded_groups, "BLOCK": block, "ARCH": arch},
        unaligned=_UNALIGNED,
    )


class Planner:
    """Gathers the launches of one op over `groups`, and their arrays."""

    def __init__(self, groups: Groups, inputs: Mapping[str, Array], arch: int, options: Quantize | None) -> None:
        self.groups, self.inputs, self.arch, self.options = groups, inputs, arch, options
        self.spec = options.spec if options else None
        members = tuple(f"x.{index}" for index in range(groups.count)) if "x.0" in inputs else ()
        self.tables = {"table": members} if members else {}
        self.outputs: dict[str, Array] = {}
        self.scratch: dict[str, Array] = {}
        if groups.ragged and groups.count > SEARCHED:
            self._tabulate()
        self.launches: list[Launch] = []
        self.zeroed: tuple[str, ...] = ()
        self._schedule: dict[str, int] = {}

    def _tabulate(self, times: int = 1) -> None:
        """Have a first launch write a table of steps. Without one, each program finds its group among the sizes."""
        self.scratch["steps"] = Array((times * self.groups.steps, 4), "int32")

    def _job(self, tile: Tile, measuring: bool, rounded: bool) -> Job:
        groups = self.groups
        paired = groups.halves and not groups.interleave and groups.cols > 0 and groups.cols % max(tile.cols, 128) == 0
        mixed = groups.halves and not paired
        together = groups.interleave % 8 == 0 if groups.interleave else mixed and groups.cols % 16 == 0
        source = groups.dtype, groups.ragged, groups.activation, groups.interleave, mixed, paired, together
        ahead = tile.ahead if self.arch and not (mixed or groups.interleave) else 0
        rounded = rounded and groups.activation is not None
        run = 1 if (mixed or groups.interleave) and not together else tile.run  # see `miscompiled`
        return Job(self.spec, *source, rounded, measuring, tile.rows, tile.cols, run, ahead, tile.late, self.arch)

    def _across(self, job: Job) -> int:
        width = self.groups.width
        return cdiv(covered(self.spec, width) if self.spec else width or 1, job.tile_cols) // (1 + job.paired)

    def _pass(self, job: Job, warps: int, updates: tuple[str, ...], writes: tuple[str, ...]) -> None:
        groups, across = self.groups, self._across(job)
        known = {*self.inputs, *self.scratch, *self.tables} - ({"splits"} if "steps" in self.scratch else set())
        count = groups.steps * (1 + job.fused) * (STRIPE // job.tile_rows) * across
        stored_rows, stored_cols = groups.stored(self.spec)
        stride = (self.inputs["scale"].shape[0] - 1) // max(groups.count - 1, 1) if "scale" in self.inputs else 1
        stride = APART if job.fused else stride
        sizes = {"groups": groups.count, "rows": groups.rows, "cols": groups.cols, "across": across, "tiles": count}
        sizes |= {"stored_rows": stored_rows, "stored_cols": stored_cols, "stripes": groups.stripes, "stride": stride}

        def step(*names: str) -> int:
            found = [math.prod(self.outputs[name].shape[1:]) for name in names if name in writes and not groups.ragged]
            return found[0] if found else 0

        steps = {
            "data_step": step("row_data", "col_data"),
            "row_step": step("row_scale"),
            "col_step": step("col_scale"),
        }
        aligned = ("row_step", "col_step") * (not (self.spec and self.spec.square and self.spec.scaling == "block"))
        launch = Launch(
            f"{__package__}.kernel:grouped_kernel",
            grid=count + groups.count * job.publishes,
            warps=warps,
            reads=tuple(name for name in _READS if name in known and name not in updates),
            updates=updates,
            writes=writes,
            sizes=sizes,
            constants={"JOB": job},
            multiples=("stored_rows", "stored_cols", "data_step", *aligned, *["cols"] * (groups.cols % 16 == 0)),
            unaligned=_UNALIGNED,
            strides=steps,
        )
        self.launches.append(launch)

    def measure(self) -> dict[str, Array]:
        """A launch of its own that raises the amaxes, which the caller makes outputs or scratch."""
        assert self.options
        amaxes = self.groups.amaxes(self.options)
        tile = tiles.tile_for(amax_kind(self.options.spec, self.options.col), self.arch, self.groups.producer)
        self._pass(self._job(tile, True, True), tile.warps, tuple(reversed(amaxes)), ())
        self.zeroed = tuple(amaxes)
        return amaxes

    def _reuse(self, job: Job) -> Job:
        """Arrange for one launch that both measures and casts."""
        groups = self.groups
        read = STRIPE * max(groups.cols, 1) * (1 + job.gated + groups.backward) * ITEMSIZE[groups.dtype]
        programs = self._across(job) * (1 + job.paired) * STRIPE // job.tile_rows
        self._schedule = {"programs": programs, "lag": tiles.LAG // read, "cached": tiles.CACHED // read}
        self._tabulate(2)
        self.scratch["amax"] = Array((groups.count, APART), "float32")
        return replace(job, fused=True)

    def store(self, plain: bool = False, dbias: str = "", rounded: bool = False) -> None:
        """The launches that write the copies, the matrix itself, and the gradients of the bias and of `probs`."""
        groups, spec = self.groups, self.spec
        unmeasured = spec is not None and spec.measured and "amax" not in self.inputs
        fused = unmeasured and spec is not None and spec.scaling == "current"
        kind = "current" if fused else cast_kind(spec) if spec else "plain"
        tile = tiles.tile_for(kind, self.arch, groups.producer)
        job = self._job(tile, False, rounded)
        updates: tuple[str, ...] = ("amax",) if spec and spec.scaling == "delayed" else ()
        if dbias and groups.ragged:  # its last sum needs each group's first stripe
            self._tabulate()
        if fused:
            job, updates = self._reuse(job), ("amax",)
        elif unmeasured:
            self.scratch |= self.measure()
        if plain:
            self.outputs["out"] = Array((groups.rows, groups.width), groups.dtype)
        self.outputs |= groups.copies(self.options) if self.options else {}
        parts = {}
        if dbias:
            parts["dbias_parts"] = Array((groups.steps * STRIPE // tile.rows, groups.stored(spec)[1]), "float32")
        if groups.backward and "probs" in self.inputs:
            parts["dprobs_parts"] = Array((self._across(job), groups.rows), "float32")
        self._pass(job, tile.warps, updates, (*self.outputs, *parts))
        self.scratch |= parts
        if dbias:
            self._add_up_groups(dbias, STRIPE // tile.rows)
        if "dprobs_parts" in parts:
            self._add_up_rows()

    def _add_up(self, kernel: str, grid: int, reads: tuple[str, ...], result: str, tile: Tile, **sizes: int) -> None:
        constants = {"ARCH": self.arch, **tile.constants}
        name = f"{__package__}.others:{kernel}"
        self.launches.append(Launch(name, grid, tile.warps, reads, (), (result,), sizes, constants, ("stride",)))

    def _add_up_groups(self, dtype: str, down: int) -> None:
        groups, across = self.groups, cdiv(self.groups.width or 1, _SUMMED_COLS)
        self.outputs["dbias"] = Array((groups.count, groups.width), dtype)
        if groups.ragged:
            self.scratch["firsts"] = Array((groups.count + 1,), "int32")
        sizes = {"stripes": groups.stripes, "down": down, "stride": groups.stored(self.spec)[1], "cols": groups.width}
        reads, tile = (*["firsts"] * groups.ragged, "dbias_parts"), Tile(32, _SUMMED_COLS, 2)
        self._add_up("group_sum_kernel", groups.count * across, reads, "dbias", tile, across=across, **sizes)

    def _add_up_rows(self) -> None:
        (across, rows), tile = self.scratch["dprobs_parts"].shape, Tile(8, 128, 4)
        self.outputs["dprobs"] = self.inputs["probs"]
        grid = cdiv(rows or 1, tile.cols)
        self._add_up("row_sum_kernel", grid, ("dprobs_parts",), "dprobs", tile, across=across, rows=rows)

    def plan(self) -> Plan:
        launches = list(self.launches)
        if "steps" in self.scratch:
            writes = ("steps", *["firsts"] * ("firsts" in self.scratch), *["amax"] * bool(self._schedule))
            launches.insert(0, schedule(self.groups, self.groups.steps, self.arch, writes, **self._schedule))
        updated = ("amax",) if "scale" in self.inputs else ()
        return Plan(self.inputs, self.outputs, tuple(launches), self.scratch, self.zeroed, updated, tables=self.tables)
