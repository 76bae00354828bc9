"""The plans of the attention ops."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tek_kernels.attention import tiles
from tek_kernels.attention.arguments import Build, Call, Codes, Elements, Heads, Pages, Sequences, parts_of, stride_unit
from tek_kernels.attention.options import Attention
from tek_kernels.attention.problem import GRADIENTS, Side, dbias_array, problem_of, reads_in_place, score_steps
from tek_kernels.attention.tiles import Tile
from tek_kernels.formats import ITEMSIZE
from tek_kernels.hardware import has_gluon
from tek_kernels.plan import MAX_DIM, Array, Launch, Plan, cdiv, map_bundle

#: The axes of an array in each format: batch or page, token, head.
_AXES = {"bshd": (0, 1, 2), "paged": (0, 1, 2), "sbhd": (1, 0, 2), "thd": (None, 0, 1)}


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class _Planner:
    """Collects a plan's arrays and arguments. A launch takes those that its bundles name."""

    def __init__(self, options: Attention, inputs: Mapping[str, Array], arch: int, backward: bool) -> None:
        self.options, self.inputs, self.views = options, inputs, dict(options.strides)
        self.problem = problem = problem_of(options, inputs, backward)
        for name, strides in self.views.items():
            if not reads_in_place(name, inputs[name], strides, 0):
                raise ValueError(f"attention: {name} has strides {strides}; accepted: dense, aligned rows")
        self.tiles = tiles.tiles_for(problem, options, arch)
        self.outputs: dict[str, Array] = {}
        self.scratch: dict[str, Array] = {}
        self.launches: list[Launch] = []
        self.numbers: dict[str, dict[str, Any]] = {kind: {} for kind in ("sizes", "strides", "scalars", "constants")}
        self.multiples: set[str] = set()
        self.unaligned = {"lse", "sink", "seed", "origin", "band", "page_table", *problem.q.tables, *problem.kv.tables}
        self.call = self._call()
        steps, back_steps = score_steps(options, problem)
        sizes, half = (problem.qk_size, problem.v_size), problem.dtype != "float32"
        aligned = not (sizes[0] % 8 or sizes[1] % 8 or problem.kv.format == "paged")
        dq = self.tiles.dq
        self.build = Build(
            arch,
            *sizes,
            rows=0,
            columns=0,
            granule=max(dq.rows, dq.columns) if backward else self.tiles.forward.columns,
            bottom_right=options.bottom_right,
            fp8=options.fp8,
            tf32=options.tf32 and not half,
            tma=arch in (0, 90) and half and aligned,
            folded=half and not steps and options.scale_for(sizes[0]) > 1e-4,
            steps=steps,
            back_steps=back_steps if backward else (),
        )

    def name(self, kind: str, prefix: str, **values: Any) -> list[str]:
        """Register arguments of one kind, and give their names."""
        self.numbers[kind] |= {f"{prefix}.{key}": value for key, value in values.items()}
        return [f"{prefix}.{key}" for key in values]

    def _call(self) -> Call:
        options, problem, pages = self.options, self.problem, None
        left, right = (side if 0 <= side < 2**30 else 2**30 for side in options.window)
        if problem.kv.format == "paged":
            (total, size, *_), width = self.inputs["k"].shape, self.inputs["page_table"].shape[1]
            pages = Pages("page_table", *self.name("sizes", "pages", width=width, size=size, total=total))
        self.numbers["sizes"]["batch"] = problem.batch
        *window, threshold = self.name("sizes", "call", left=left, right=right, threshold=options.threshold)
        scale, boost = self.name("scalars", "call", scale=options.scale_for(problem.qk_size), boost=options.boost)
        queries, keys = (
            Sequences._make(
                [
                    *side.tables,
                    *self.name("sizes", side.name, tokens=side.tokens, heads=side.heads),
                    *self.name("constants", side.name, packed=side.packed),
                ]
            )
            for side in (problem.q, problem.kv)
        )
        tensors, seed = tuple(map(self._elements, problem.tensors)), "seed" if options.dropout else None
        dropout = seed, "origin", threshold, boost
        return Call._make(("batch", queries, keys, *window, "band", scale, tensors, "sink", *dropout, pages))

    def _elements(self, name: str) -> Elements:
        shape, given = self.problem.tensors[name].shape, self.inputs[name].shape
        strides = (*self.views.get(name, _dense_strides(given)), *(0, 0) * (name == "slopes"))
        batch, head, row, column = (
            step * (size > 1) for size, step in zip(shape, ((0,) * 4 + strides)[-4:], strict=True)
        )
        names = Elements._make(
            [
                name,
                *self.name("strides", name, batch=batch, head=head, row=row, column=column),
                *self.name("sizes", name, rows=shape[2], columns=shape[3]),
            ]
        )
        if column == 1:
            names = names._replace(column=self.name("constants", name, next=1)[0])
        if row and column and not (batch | head | row | shape[3]) % 16:
            self.multiples |= {names.batch, names.head, names.row, names.columns}
        else:
            self.unaligned.add(name)
        return names._replace(row=names.row if row else None, column=names.column if column else None)

    def heads(self, name: str, layout: str) -> Heads:
        """For q and its like, or with the layout "rows" for `lse` and its like."""
        shape, dtype = {**self.inputs, **self.outputs, **self.scratch}[name]
        dense, unit = _dense_strides(shape), 1 if layout == "rows" else stride_unit(shape[-1], ITEMSIZE[dtype])
        strides = [
            (step if size > 1 else plain) // unit
            for size, step, plain in zip(shape, self.views.get(name, dense), dense, strict=True)
        ]
        axes = _AXES[layout] if layout != "rows" else _AXES["thd"] if self.problem.q.packed else (0, 2, 1)
        batch, token, head = (0 if axis is None else strides[axis] for axis in axes)
        return Heads(name, *self.name("strides", name, batch=batch, token=token, head=head))

    def tile_count(self, side: Side, tile: int) -> int:
        """Of all heads and sequences, as `places.locate` counts them."""
        batch = self.problem.batch
        return side.heads * (side.tokens // tile + batch + 1 if side.packed else batch * cdiv(side.tokens, tile))

    def launch(self, kernel: str, tile: Tile, grid: int, writes: tuple[str, ...], **arguments: Any) -> None:
        """An argument is a bundle, or the value of a constant; arrays go by their own names."""
        if grid > MAX_DIM:
            raise ValueError(f"attention: the inputs make {grid} tiles; accepted: up to {MAX_DIM}")
        bundles = {key: x for key, x in arguments.items() if isinstance(x, tuple)}
        used = {x: None for x in arguments.values() if isinstance(x, str)}
        map_bundle(lambda name, _: used.setdefault(name), tuple(bundles.values()))
        numbers = {
            kind: {name: x for name, x in values.items() if name in used} for kind, values in self.numbers.items()
        }
        numbers["constants"] |= {key: x for key, x in arguments.items() if isinstance(x, bool)}
        numbers["constants"]["B"] = replace(self.build, rows=tile.rows, columns=tile.columns)
        arrays = [name for name in (*self.inputs, *self.outputs, *self.scratch) if name in used]
        launch = Launch(
            f"tek_kernels.attention.{kernel}",
            grid,
            tile.warps,
            reads=tuple(name for name in arrays if name not in writes),
            updates=tuple(name for name in arrays if name in writes and name in self.inputs),
            writes=tuple(name for name in arrays if name in writes and name not in self.inputs),
            multiples=tuple(self.multiples & used.keys()),
            unaligned=tuple(self.unaligned),
            bundles=bundles,
            stages=tile.stages,
            fused=True,
            registers=tile.registers,
            **numbers,
        )
        self.launches += [launch] if grid else []

    def quantize(self, side: Side, a: str, b: str, transposed: bool = False) -> dict[str, Codes]:
        """Launch the cast of two arrays to FP8, if the options ask for it. Gives the arguments that read them."""
        if not self.options.fp8:
            return {}
        granule, codes = self.build.granule, {}
        granules = self.tile_count(side, granule)
        tokens = (side.tokens,) if side.packed else (self.problem.batch, side.tokens)
        for name in (a, b):
            size, data, flip = sum(parts_of(self.inputs[name].shape[-1])), f"{name}_data", transposed and name == b
            self.scratch[data] = Array((granules, size, granule) if flip else (*tokens, side.heads, size), "uint8")
            self.scratch[f"{name}_scales"] = Array((granules,), "float32")
            layout = "thd" if side.packed else "bshd"
            codes[f"{name}_codes"] = Codes(data if flip else self.heads(data, layout), f"{name}_scales")
        names = {"a_rounded": f"{a}_rounded", "b_rounded": f"{b}_rounded"}
        rounded = {key: self.heads(name, side.format) for key, name in names.items() if name in self.outputs}
        self.launch(
            "fp8:attention_quantize_kernel",
            Tile(granule, granule, 8, 1),
            granules,
            (f"{a}_data", f"{a}_scales", f"{b}_data", f"{b}_scales", *names.values()),
            a=self.heads(a, side.format),
            b=self.heads(b, side.format),
            a_codes=codes[f"{a}_codes"],
            b_codes=codes[f"{b}_codes"],
            batch="batch",
            side=self.call.keys if side.name == "kv" else self.call.queries,
            pages=self.call.pages,
            TRANSPOSED=transposed,
            **rounded,
        )
        return codes

    def arrays(self, *names: str) -> dict[str, Heads]:
        """The arguments for those of these arrays that the plan has."""
        layouts = dict.fromkeys(("k", "v", "dk", "dv"), self.problem.kv.format)
        layouts |= dict.fromkeys(("lse", "row_max", "dsink"), "rows")
        present = (name for name in names if name in self.inputs or name in self.outputs)
        return {name: self.heads(name, layouts.get(name, self.problem.q.format)) for name in present}

    def plan(self) -> Plan:
        updated = tuple(name for name in GRADIENTS if name in self.inputs)
        return Plan(self.inputs, self.outputs, tuple(self.launches), self.scratch, (), updated, self.views)


def _suits_gluon(build: Build, options: Attention) -> bool:
    plain = build.tma and build.folded and not (options.fp8 or options.dropout)
    return build.arch == 90 and plain and parts_of(build.qk_size) == parts_of(build.v_size) == (128,) and has_gluon()


def plan_forward(options: Attention, inputs: Mapping[str, Array], arch: int) -> Plan:
    planner = _Planner(options, inputs, arch, backward=False)
    problem = planner.problem
    planner.outputs = {"out": problem.out, "lse": problem.lse} | ({"row_max": problem.lse} if options.max_logit else {})
    planner.outputs |= {f"{name}_rounded": inputs[name] for name in "qkv" if options.rounded}
    codes = planner.quantize(problem.kv, "k", "v", transposed=True)
    writes = "out", "lse", "row_max", "q_rounded", "counter"
    arguments: dict[str, Any] = {"call": planner.call, **planner.arrays("q", "k", "v", *writes), **codes}
    if _suits_gluon(planner.build, options) and (total := planner.tile_count(problem.q, tiles.GLUON.rows)):
        planner.scratch["counter"], planner.numbers["sizes"]["total"] = Array((1,), "int32"), total
        grid, own = min(total, tiles.HOPPER_SMS), {"counter": "counter", "total": "total"}
        planner.launch("hopper:attention_hopper_kernel", tiles.GLUON, grid, writes, **arguments, **own)
        return replace(planner.plan(), zeroed=("counter",))
    tile = planner.tiles.forward
    planner.launch(
        "forward:attention_forward_kernel", tile, planner.tile_count(problem.q, tile.rows), writes, **arguments
    )
    return planner.plan()


def plan_backward(options: Attention, inputs: Mapping[str, Array], arch: int) -> Plan:
    planner = _Planner(options, inputs, arch, backward=True)
    problem, tiles, granule = planner.problem, planner.tiles, planner.build.granule
    planner.outputs = {name: inputs[source] for name, source in GRADIENTS.items() if name not in inputs}
    if "sink" in inputs:
        planner.outputs["dsink"] = problem.lse
    planner.scratch["stats"] = Array((planner.tile_count(problem.q, granule), 2, granule), "float32")
    shared = {"call": planner.call, "stats": "stats", **planner.arrays("q", "k", "v", "dout")}

    own = planner.arrays("out", "lse", "dq", "dsink") | planner.quantize(problem.kv, "k", "v")
    grid = planner.tile_count(problem.q, tiles.dq.rows)
    planner.launch("backward:attention_dq_kernel", tiles.dq, grid, ("dq", "stats", "dsink"), **shared, **own)
    own = planner.arrays("dk", "dv") | planner.quantize(problem.q, "q", "dout")
    grid = planner.tile_count(problem.kv, tiles.dkdv.columns)
    planner.launch("backward:attention_dkdv_kernel", tiles.dkdv, grid, ("dk", "dv"), **shared, **own)
    if options.bias_grad:
        _plan_dbias(planner, shared)
    return planner.plan()


def _plan_dbias(planner: _Planner, shared: dict[str, Any]) -> None:
    options, problem, tile = planner.options, planner.problem, planner.tiles.dbias
    planner.outputs["dbias"] = dbias = dbias_array(problem)
    batch, heads, rows, columns = dbias.shape
    shape = tuple(planner.name("sizes", "dbias", batch=batch, heads=heads, rows=rows, columns=columns))
    planner.multiples |= set() if columns % 16 else {shape[3]}
    planner.numbers["scalars"]["factor"] = options.scale_for(problem.qk_size) if options.pre_scale_bias else 1.0
    grid = batch * heads * cdiv(rows, tile.rows) * cdiv(columns, tile.columns)
    own = {"dbias": "dbias", "shape": shape, "factor": "factor", "ONE_ROW": rows == 1}
    planner.launch("backward:attention_dbias_kernel", tile, grid, ("dbias",), **shared, **own)
