"""Plans of the mHC ops. Widths are compile-time constants, and the number of tokens is not."""

from collections.abc import Mapping
from typing import Any

from tek_kernels.formats import FLOAT_MAX
from tek_kernels.mhc.options import MIXES, PADDED, STREAMS, TILES, WIDE_TILES, Mix, Tile
from tek_kernels.plan import MAX_DIM, Array, Launch, Plan, cdiv, check_inputs

Inputs = Mapping[str, Array]
Shapes = Mapping[str, tuple[int, ...]]

MAX_WIDTH = 2**24
_SQUARE = STREAMS**2


def _sizes(op: str, inputs: Inputs, name: str, rank: int) -> tuple[int, int]:
    """The tokens and the width of the input that sets them."""
    shape = inputs[name].shape
    if len(shape) != rank or shape[0] > MAX_DIM or not 0 < shape[1] <= MAX_WIDTH:
        accepted = f"{rank} dimensions, with up to {MAX_DIM} tokens that are 1 to {MAX_WIDTH} wide"
        raise ValueError(f"mhc {op}: {name} has shape {shape}; accepted: {accepted}")
    return shape[0], shape[1]


def _checked(op: str, inputs: Inputs, shapes: Shapes, optional: tuple[str, ...] = ()) -> tuple[str, ...]:
    """The names of the inputs, in the order of `shapes`."""
    for name, array in inputs.items():
        if array.dtype not in FLOAT_MAX:
            raise TypeError(f"mhc {op}: {name} has type {array.dtype}; accepted: {', '.join(FLOAT_MAX)}")
    names = tuple(name for name in shapes if name in inputs or name not in optional)
    expected = {name: Array(shapes[name], inputs[name].dtype if name in inputs else "float32") for name in names}
    check_inputs(f"mhc {op}", inputs, expected)
    return names


def _launch(
    kernel: str,
    tile: Tile,
    grid: int,
    pointers: tuple[Any, Any, Any],
    sizes: Mapping[str, int],
    arch: int,
    **constants: Any,
) -> Launch:
    reads, updates, writes = map(tuple, pointers)
    constants |= {"ROWS": tile.rows, "COLS": tile.cols, "SPAN": tile.span, "STAGES": tile.stages, "ARCH": arch}
    path = f"tek_kernels.mhc.{kernel.replace(':', ':mhc_')}_kernel"
    return Launch(path, max(grid, 1), tile.warps, reads, updates, writes, sizes, constants, fused=True)


def _gradients(inputs: Inputs, *names: str) -> dict[str, Array]:
    return {f"d{name}": inputs[name] for name in names if name in inputs}


def projection(options: Mix, inputs: Inputs, arch: int) -> Plan:
    (tokens, width), backward = _sizes("projection", inputs, "x", 2), "dh" in inputs
    shapes: dict[str, tuple[int, ...]] = {"x": (tokens, width), "phi": (MIXES, width), "weight": (width,)}
    shapes |= {"dh": (tokens, PADDED), "dms": (tokens,), "total": (tokens, width)} if backward else {}
    reads = _checked("projection", inputs, shapes, ("weight", "total"))
    name, narrow = "projection_gradient" if backward else "projection", inputs["x"].dtype == "bfloat16"
    tile = (TILES if narrow and not options.exact and arch in (0, 90, 100, 103) else WIDE_TILES)[name]
    whole = not backward and inputs["phi"].dtype == "bfloat16" and "weight" not in inputs
    constants = {"WIDTH": width, "EXACT": options.exact, "PIECES": 1 if whole else 2 + options.exact}
    if backward:
        splits, last, outputs = cdiv(tokens or 1, tile.span), "weights_sum", _gradients(inputs, "x", "phi", "weight")
        parts, grid = Array((splits, MIXES, width), "float32"), splits * cdiv(width, tile.cols)
        writes: tuple[str, ...] = ("dx", "parts")
        summed = (*(("phi", "weight") if "weight" in inputs else ()), "parts"), (), tuple(outputs)[1:]
        programs = cdiv(width, TILES[last].cols)
    else:
        tile = tile._replace(span=min(tile.span, cdiv(width, tile.cols) * tile.cols))
        splits, last = cdiv(width, tile.span), "projection_sum"
        outputs = {"h": Array((tokens, PADDED), "float32"), "ms": Array((tokens,), "float32")}
        parts, grid = Array((tokens, splits, PADDED), "float32"), splits * cdiv(tokens, tile.rows)
        writes, summed, programs = ("parts",), (("parts",), (), tuple(outputs)), cdiv(tokens, TILES[last].rows)
    sizes = {"tokens": tokens, "splits": splits}
    launches = (
        _launch(f"projection:{name}", tile, grid, (reads, (), writes), sizes, arch, **constants),
        _launch(f"projection:{last}", TILES[last], programs, summed, sizes, arch, WIDTH=width),
    )
    return Plan(inputs, outputs, launches, {"parts": parts})


def scale(options: Mix, inputs: Inputs, arch: int) -> Plan:
    tokens, dtype = _sizes("scale", inputs, "h", 2)[0], inputs["h"].dtype
    shapes = {"h": (tokens, PADDED), "ms": (tokens,), "alpha": (3,), "beta": (MIXES,)}
    results = {"pre": (tokens, STREAMS), "post": (tokens, STREAMS), "res": (tokens, _SQUARE)}
    if "dpre" not in inputs:
        tile, pointers = TILES["scale"], (_checked("scale", inputs, shapes), (), results)
        launch = _launch("coefficients:scale", tile, cdiv(tokens, tile.rows), pointers, {"tokens": tokens}, arch)
        return Plan(inputs, {name: Array(shape, dtype) for name, shape in results.items()}, (launch,))
    reads = _checked("scale", inputs, shapes | {f"d{name}": shape for name, shape in results.items()})
    tile = TILES["scale_gradient"]
    grid, summed = cdiv(tokens or 1, tile.rows), (("parts",), (), ("dalpha", "dbeta"))
    launches = (
        _launch(
            "coefficients:scale_gradient", tile, grid, (reads, (), ("dh", "dms", "parts")), {"tokens": tokens}, arch
        ),
        _launch("coefficients:scale_sum", TILES["scale_sum"], 1, summed, {"splits": grid}, arch),
    )
    return Plan(inputs, _gradients(inputs, *shapes), launches, {"parts": Array((grid, 2, PADDED), "float32")})


def sinkhorn(options: Mix, inputs: Inputs, arch: int) -> Plan:
    tokens, backward = _sizes("sinkhorn", inputs, "res", 2)[0], "dout" in inputs
    reads = _checked("sinkhorn", inputs, dict.fromkeys(("res", "dout"), (tokens, _SQUARE)), ("dout",))
    name, outputs = "sinkhorn" + "_gradient" * backward, {"dres" if backward else "out": inputs["res"]}
    where = TILES[name], cdiv(tokens, TILES[name].rows), (reads, (), outputs), {"tokens": tokens}, arch
    return Plan(inputs, outputs, (_launch(f"coefficients:{name}", *where, ITERATIONS=options.iterations),))


def _streams(name: str, inputs: Inputs, shapes: Shapes, out: tuple[int, ...], arch: int) -> Plan:
    """A forward program takes one tile. A backward one takes whole tokens, whose coefficients' gradients are sums."""
    (tokens, width, _), backward = shapes["x"], "dout" in inputs
    further = {"dout": out, "total": shapes["x"]} if backward else {}
    reads = [key for key in _checked(name, inputs, {**shapes, **further}, ("bias", "total")) if key != "total"]
    updates = ("total",) * ("total" in inputs)
    sought = (key for key in shapes if key != "bias" and not (updates and key == "x"))
    outputs = _gradients(inputs, *sought) if backward else {"out": Array(out, inputs["x"].dtype)}
    name += "_gradient" * backward
    tile = TILES[name]
    grid = cdiv(tokens, tile.rows) * (1 if backward else cdiv(width, tile.cols))
    launch = _launch(f"streams:{name}", tile, grid, (reads, updates, outputs), {"tokens": tokens}, arch, WIDTH=width)
    return Plan(inputs, outputs, (launch,), updated=updates)


def aggregate(options: Mix, inputs: Inputs, arch: int) -> Plan:
    tokens, width = _sizes("aggregate", inputs, "x", 3)
    shapes = {"x": (tokens, width, STREAMS), "pre": (tokens, STREAMS)}
    return _streams("aggregate", inputs, shapes, (tokens, width), arch)


def expand(options: Mix, inputs: Inputs, arch: int) -> Plan:
    tokens, width = _sizes("expand", inputs, "x", 3)
    shapes = {"x": (tokens, width, STREAMS), "f": (tokens, width), "bias": (width,)}
    return _streams("expand", inputs, shapes | {"post": (tokens, STREAMS), "res": (tokens, _SQUARE)}, shapes["x"], arch)
