"""The plans of the gated delta rule."""

from collections.abc import Mapping
from typing import NamedTuple

from tek_kernels.attention.arguments import Sequences
from tek_kernels.attention.problem import MAX_TOKENS, Side
from tek_kernels.formats import FLOAT_MAX
from tek_kernels.gated_delta.options import MAX_KEY_SIZE, Build, GatedDelta
from tek_kernels.plan import MAX_DIM, Array, Launch, Plan, cdiv, check_inputs

_OP = "gated delta rule"
#: Each chunk has this many vectors of one number for each token. `tiles.py` names them.
VECTORS = 8
#: Narrower tiles are swizzled otherwise in shared memory. Where two products read one address with different swizzles,
#: ptxas 12.8 builds Hopper's second descriptor from the wrong register, which faults or gives wrong values.
_LEAST_KEYS = 64


class Problem(NamedTuple):
    batch: int
    side: Side
    state: Array


class Call(NamedTuple):
    """Where every kernel finds the sequences, as the names of its arguments. The steps count in heads."""

    side: Sequences
    batch: str
    sequence_step: str
    token_step: str


class Tiles(NamedTuple):
    chunk: int
    block: int
    warps: int
    stages: int


def problem_of(options: GatedDelta, inputs: Mapping[str, Array], backward: bool) -> Problem:
    layout, nothing = options.format, Array((), "nothing")
    shape, dtype = inputs.get("q", nothing)
    if len(shape) != len(layout) or dtype not in FLOAT_MAX or 0 in shape[-2:] or shape[-1] > MAX_KEY_SIZE:
        wanted = f"a {layout} array of {', '.join(FLOAT_MAX)} with heads of 1 to {MAX_KEY_SIZE} elements"
        raise ValueError(f"{_OP}: q is {dtype}{list(shape)}; accepted: {wanted}")
    v = Array((*shape[:-1], max((*inputs.get("v", nothing).shape[-1:], 1))), dtype)
    expected = {"q": inputs["q"], "k": inputs["q"], "v": v} | ({"dout": v} if backward else {})
    for name in ("g", "beta"):
        kind = inputs.get(name, nothing).dtype
        expected[name] = Array(shape[:-1], kind if kind in FLOAT_MAX else "float32")
    if layout == "thd":
        batch, tokens = max((*inputs.get("cu_seqlens", nothing).shape[:1], 1)) - 1, shape[0]
        expected["cu_seqlens"] = Array((batch + 1,), "int32")
    else:
        batch, tokens = shape[layout.index("b")], shape[layout.index("s")]
    if tokens > MAX_TOKENS:
        raise ValueError(f"{_OP}: q has {tokens} tokens; accepted: up to {MAX_TOKENS} in a sequence or a packed array")
    state = Array((batch, shape[-2], v.shape[-1], shape[-1]), "float32")
    expected |= {name: state for name in ("initial", "dfinal")[: 1 + backward] if name in inputs}
    check_inputs(_OP, inputs, expected)
    return Problem(batch, Side("q", layout, tokens, shape[-2]), state)


def tiles_for(keys: int, dtype: str, arch: int) -> Tiles:
    """Hopper's tensor cores want 64 rows. The smaller tiles fit wide operands into 99 KB of shared memory."""
    if dtype == "float32":
        return Tiles(32 if keys <= 128 else 16, 32 if keys <= 128 else 16, 4, 1)
    if keys > 128:
        return Tiles(32, 32, 8, 2)
    return Tiles(64, 64, 4, 3 if arch in (90, 100, 103) else 2 if arch == 80 else 1)


class _Planner:
    def __init__(self, options: GatedDelta, inputs: Mapping[str, Array], arch: int, backward: bool) -> None:
        batch, side, self.state = problem_of(options, inputs, backward)
        (*_, value_size, key_size), dtype = self.state.shape, inputs["q"].dtype
        keys = max(1 << (key_size - 1).bit_length(), _LEAST_KEYS)
        self.tiles = chunk, block, *_ = tiles_for(keys, dtype, arch)
        blocks = cdiv(value_size, block)
        self.build = Build(arch, key_size, value_size, keys, block, blocks, chunk, options.normalize)
        self.inputs, self.packed, self.scale = inputs, side.packed, options.scale_for(key_size)
        self.sizes = {"batch": batch, "tokens": side.tokens, "heads": side.heads}
        steps = (side.heads, batch * side.heads) if side.format == "sbhd" else (side.tokens * side.heads, side.heads)
        self.strides = {"sequence_step": 0 if side.packed else steps[0], "token_step": steps[1]}
        # As `attention.places` counts them: a packed array has one more sequence, for tokens before the first.
        self.chunks = side.heads * (
            side.tokens // chunk + batch + 1 if side.packed else batch * cdiv(side.tokens, chunk)
        )
        self.scans = (batch + side.packed) * side.heads * blocks
        if (most := max(self.chunks, self.scans)) > MAX_DIM:
            raise ValueError(f"{_OP}: the inputs make {most} tiles; accepted: up to {MAX_DIM}")
        self.outputs: dict[str, Array] = {}
        self.launches: list[Launch] = []
        self.scratch = dict.fromkeys(("inverses", "scores"), Array((self.chunks, chunk, chunk), dtype))
        self.scratch["vectors"] = Array((self.chunks, VECTORS, chunk), "float32")
        self.launch("prepare:gated_delta_prepare_kernel", self.chunks, "q k g beta", "inverses scores vectors")

    def launch(self, kernel: str, grid: int, reads: str, writes: str) -> None:
        """Of the arrays named, it takes those that the plan has."""
        present, scans = {**self.inputs, **self.outputs, **self.scratch}, kernel.startswith("scans")
        side = Sequences(None, "cu_seqlens", None, "tokens", "heads", "packed")
        launch = Launch(
            f"tek_kernels.gated_delta.{kernel}",
            grid,
            self.tiles.warps,
            reads=tuple(name for name in (*reads.split(), "cu_seqlens") if name in present),
            updates=(),
            writes=tuple(name for name in writes.split() if name in present),
            sizes=self.sizes,
            constants={"B": self.build, "packed": self.packed},
            unaligned=("g", "beta", "cu_seqlens"),
            scalars={"scale": self.scale} if "prepare" in kernel else {},
            strides=self.strides,
            bundles={"call": Call(side, "batch", "sequence_step", "token_step")},
            stages=self.tiles.stages if scans else 1,
            fused=True,
        )
        self.launches += [launch] if grid else []

    def plan(self) -> Plan:
        return Plan(self.inputs, self.outputs, tuple(self.launches), self.scratch)


def plan_forward(options: GatedDelta, inputs: Mapping[str, Array], arch: int) -> Plan:
    planner = _Planner(options, inputs, arch, backward=False)
    planner.outputs = {"out": inputs["v"]} | ({"final": planner.state} if options.final else {})
    planner.launch("scans:gated_delta_scan_kernel", planner.scans, "q k v initial inverses scores vectors", "out final")
    return planner.plan()


def plan_backward(options: GatedDelta, inputs: Mapping[str, Array], arch: int) -> Plan:
    planner = _Planner(options, inputs, arch, backward=True)
    build, dtype, chunks, scans = planner.build, inputs["q"].dtype, planner.chunks, planner.scans
    planner.outputs = {f"d{name}": inputs[name] for name in ("q", "k", "v", "g", "beta", "initial") if name in inputs}
    for names, width in ((("states", "dstates"), build.keys), (("updates", "dupdates"), build.chunk)):
        planner.scratch |= dict.fromkeys(names, Array((chunks, build.blocks * build.block, width), dtype))
    planner.launch("scans:gated_delta_scan_kernel", scans, "k v initial inverses vectors", "states updates")
    reads = "q k dout dfinal inverses scores vectors"
    planner.launch("scans:gated_delta_reverse_kernel", scans, reads, "dv dinitial dstates dupdates")
    planner.scratch |= {"dscores": planner.scratch["scores"], "partial": Array((chunks, build.chunk), "float32")}
    reads = "q k dout scores vectors states updates"
    planner.launch("gradients:gated_delta_dq_kernel", chunks, reads, "dq dscores partial")
    reads = "q k v vectors states updates dstates dupdates dscores partial"
    planner.launch("gradients:gated_delta_dk_kernel", chunks, reads, "dk dg dbeta")
    return planner.plan()
