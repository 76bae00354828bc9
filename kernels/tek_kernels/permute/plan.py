"""The plans of the maps and the moves."""

from collections.abc import Mapping
from dataclasses import replace

from tek_kernels.formats import FLOAT_MAX, ITEMSIZE
from tek_kernels.permute.options import MAX_INDEX, Layout, Move
from tek_kernels.plan import MAX_DIM, Array, Launch, Plan, cdiv, check_inputs, round_up
from tek_kernels.router.options import MAX_EXPERTS
from tek_kernels.router.plan import INTEGERS, NUMBERS, checked, power_of_two

_MAPS, _MOVES = "tek_kernels.permute.maps:", "tek_kernels.permute.kernel:"
#: By kind of map: the elements of a tile, its warps, and the most programs, each of which reads all the others' counts.
MAP_TILES = {"mask": (1024, 4, 256), "wide": (4096, 8, 128), "index": (4096, 4, 256)}
#: A mask of more experts is "wide".
_NARROW = 64
#: The counts that a program reads at a time, the experts that an index map counts at a time, and a chunk map's tile.
_COUNTS, _BINS, _CHUNK_TILE = 8192, 32, 4096
#: A move's bytes of a row at a time, its warps, and how many of a token's routes it follows at once.
TILES = {"permute": (4096, 4, 2), "unpermute": (4096, 4, 2)}
#: The rows that one program looks at, to zero those not used.
_IDLE_ROWS = 64


def _check_count(op: str, name: str, count: int, what: str, most: int, least: int = 1) -> None:
    if not least <= count <= most:
        raise ValueError(f"{op}: {name} has {count} {what}; accepted: {least} to {most}")


def _counting(form: str, writes: tuple[str, ...], items: int, width: int, arch: int, **sizes: int) -> Launch:
    """The first launch of a map. Each program takes a `span` of whole tiles."""
    elements, warps, blocks = MAP_TILES["wide" if width > _NARROW else form]
    tile = min(max(elements // width, 1), 256)
    span = round_up(cdiv(max(items, 1), blocks if arch else 4), tile)
    grid = cdiv(max(items, 1), span)
    kernel, constants = f"{_MAPS}count_{form}_kernel", {"TILE": tile, "ARCH": arch}
    return Launch(kernel, grid, warps, ("routing",), (), writes, sizes | {"span": span}, constants)


def plan_mask_map(options: Layout, inputs: Mapping[str, Array], arch: int) -> Plan:
    routing = checked("mask_map", inputs, "routing", ("bool", "uint8", *NUMBERS), None, None)
    check_inputs("mask_map", inputs, {"routing": routing})
    tokens, experts = routing.shape
    _check_count("mask_map", "routing", experts, "experts", MAX_EXPERTS)
    _check_count("mask_map", "routing", tokens, "tokens", MAX_DIM // 2, 0)
    width, each = power_of_two(experts), Array((experts,), "int32")
    outputs = {"row_id_map": Array((tokens, 2 * experts + 1), "int32"), "used": Array((options.rows,), "bool")}
    counts = {"counts": each, "pad_offsets": each} if options.counted else {}
    sizes = {"tokens": tokens, "experts": experts, "capacity": options.rows}
    count = _counting("mask", ("partial", "used", "row_id_map"), tokens, width, arch, **sizes)
    count = replace(count, constants={**count.constants, "WIDTH": width})
    place = replace(
        count,
        kernel=_MAPS + "place_mask_kernel",
        reads=("routing", "partial"),
        updates=("used", "row_id_map"),
        writes=tuple(counts),
        sizes={**count.sizes, "align": options.align},
        constants={**count.constants, "BLOCKS": min(_COUNTS // width, 256)},
    )
    return Plan(inputs, outputs | counts, (count, place), {"partial": Array((count.grid, width), "int32")})


def plan_index_map(options: Layout, inputs: Mapping[str, Array], arch: int) -> Plan:
    routing = checked("index_map", inputs, "routing", INTEGERS, None, None)
    check_inputs("index_map", inputs, {"routing": routing})
    tokens, topk = routing.shape
    _check_count("index_map", "routing", topk, "routes for a token", MAX_EXPERTS)
    _check_count("index_map", "routing", tokens * topk, "routes", MAX_DIM // 2, 0)
    outputs = {"row_id_map": Array((topk, tokens), "int32"), "used": Array((options.rows,), "bool")}
    sizes = {"tokens": tokens, "topk": topk, "capacity": options.rows}
    count = _counting("index", ("partial", "highest", "used"), tokens * topk, _BINS, arch, **sizes)
    count = replace(count, constants={**count.constants, "BINS": _BINS})
    place = replace(
        count,
        kernel=_MAPS + "place_index_kernel",
        reads=("routing", "partial", "highest"),
        updates=("used",),
        writes=("row_id_map",),
        constants={**count.constants, "BLOCKS": MAP_TILES["index"][2]},
    )
    scratch = {"partial": Array((MAX_INDEX * count.grid,), "int32"), "highest": Array((count.grid,), "int32")}
    return Plan(inputs, outputs, (count, place), scratch)


def plan_chunk_map(options: Layout, inputs: Mapping[str, Array], arch: int) -> Plan:
    sizes = checked("chunk_map", inputs, "sizes", INTEGERS, None)
    reads = {"sizes": sizes, "order": checked("chunk_map", inputs, "order", INTEGERS, *sizes.shape)}
    check_inputs("chunk_map", inputs, reads)
    _check_count("chunk_map", "sizes", chunks := sizes.shape[0], "chunks", MAX_INDEX)
    width = max(power_of_two(chunks), 16)
    tile = max(_CHUNK_TILE // width, 1)
    launch = Launch(
        _MAPS + "place_chunks_kernel",
        grid=cdiv(options.rows, tile),
        warps=8,
        reads=tuple(reads),
        updates=("used",),
        writes=("row_id_map",),
        sizes={"chunks": chunks, "capacity": options.rows},
        constants={"TILE": tile, "WIDTH": width},
    )
    outputs = {"row_id_map": Array((1, options.rows), "int32"), "used": Array((options.rows,), "bool")}
    return Plan(inputs, outputs, (launch,) if options.rows else (), zeroed=("used",))


def _routes(op: str, options: Move, inputs: Mapping[str, Array]) -> tuple[int, int]:
    shape = checked(op, inputs, "row_id_map", ("int32",), None, None).shape
    if options.form == "mask" and not shape[1] % 2:
        raise ValueError(f"{op}: row_id_map has shape {shape}; accepted: [tokens, 2·experts + 1]")
    tokens, slots = options.sizes(shape)
    _check_count(op, "row_id_map", slots, "routes for a token", MAX_EXPERTS)
    return tokens, slots


def _move(
    op: str, options: Move, reads: dict[str, Array], outputs: dict[str, Array], capacity: int, arch: int
) -> tuple[Launch, ...]:
    """A program for each token and each part of its row. A dot product needs the whole row in one."""
    (tokens, slots), x = options.sizes(reads["row_id_map"].shape), reads["x"]
    (nbytes, warps, unroll), cols = TILES[op], x.shape[1]
    block = min(max(power_of_two(cols), 64), nbytes // ITEMSIZE[x.dtype] if arch else 64)
    parts = 1 if "rows" in reads else max(min(cdiv(cols, block), 2**30 // max(tokens, 1)), 1)
    idle = cdiv(capacity, _IDLE_ROWS) if "used" in reads else 0
    constants = {"MASK": options.form == "mask", "BLOCK": block, "UNROLL": unroll, "ARCH": arch}
    by_slot = "dweights" if op == "permute" else "out_probs"
    constants["SLOTS"] = power_of_two(slots) if by_slot in outputs else 1
    launch = Launch(
        f"{_MOVES}{op}_kernel",
        grid=tokens * parts + idle,
        warps=max(warps * block * ITEMSIZE[x.dtype] // nbytes, 1),
        reads=tuple(reads),
        updates=("used",) if "used" in outputs else (),
        writes=tuple(name for name in outputs if name != "used"),
        sizes={"tokens": tokens, "slots": slots, "capacity": capacity, "cols": cols, "parts": parts},
        constants=constants | ({"IDLE": _IDLE_ROWS} if op == "permute" else {}),
        multiples=() if cols % 16 else ("cols",),
    )
    return (launch,) if launch.grid else ()


def _optional(op: str, options: Move, inputs: Mapping[str, Array], probs: tuple[int, ...]) -> dict[str, Array]:
    tokens, slots = _routes(op, options, inputs)
    padded = options.form == "mask" and "pad_offsets" in inputs
    offsets = {"pad_offsets": checked(op, inputs, "pad_offsets", INTEGERS, slots)} if padded else {}
    shapes = {"weights": (tokens, slots), "probs": probs}
    return offsets | {name: checked(op, inputs, name, FLOAT_MAX, *shapes[name]) for name in shapes if name in inputs}


def plan_permute(options: Move, inputs: Mapping[str, Array], arch: int) -> Plan:
    tokens, slots = _routes("permute", options, inputs)
    x = checked("permute", inputs, "x", FLOAT_MAX if "weights" in inputs else ("uint8", *NUMBERS), tokens, None)
    used = checked("permute", inputs, "used", ("bool",), None)
    reads = {"x": x, "row_id_map": inputs["row_id_map"], "used": used}
    reads |= _optional("permute", options, inputs, (tokens, slots))
    outputs = {"out": Array((*used.shape, x.shape[1]), x.dtype)}
    if "probs" in reads:
        outputs["out_probs"] = Array(used.shape, reads["probs"].dtype)
    if "rows" in inputs and "weights" in inputs:
        reads["rows"], outputs["dweights"] = outputs["out"], reads["weights"]
    check_inputs("permute", inputs, reads)
    return Plan(inputs, outputs, _move("permute", options, reads, outputs, used.shape[0], arch))


def plan_unpermute(options: Move, inputs: Mapping[str, Array], arch: int) -> Plan:
    tokens, slots = _routes("unpermute", options, inputs)
    x = checked("unpermute", inputs, "x", FLOAT_MAX, None, None)
    reads = {"x": x, "row_id_map": inputs["row_id_map"]} | _optional("unpermute", options, inputs, x.shape[:1])
    check_inputs("unpermute", inputs, reads)
    outputs = {"out": Array((tokens, x.shape[1]), x.dtype)}
    if "probs" in reads:
        outputs["out_probs"] = Array((tokens, slots), reads["probs"].dtype)
    if options.mark:
        outputs["used"] = Array(x.shape[:1], "bool")
    launches = _move("unpermute", options, reads, outputs, x.shape[0], arch)
    return Plan(inputs, outputs, launches, zeroed=("used",) if options.mark else ())
