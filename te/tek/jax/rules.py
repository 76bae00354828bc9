"""For each op, the dimensions that its arrays have in common: what a mesh may divide.

Plans see matrices, but one dimension of a matrix cannot hold a divided batch and a divided sequence. So an operand may
keep its rows, and its columns, as several dimensions. Each such *factor* has a letter, and "." is never divided.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tek_kernels.activation import ACTIVATION
from tek_kernels.dequantize import DEQUANTIZE
from tek_kernels.gated_gemm import GATED_GEMM
from tek_kernels.grouped_gemm import GROUPED_GEMM
from tek_kernels.grouped_quantize import GROUPED_AMAX, GROUPED_QUANTIZE
from tek_kernels.grouped_quantize.layout import stacked_arrays
from tek_kernels.layout import is_flipped
from tek_kernels.norm import NORM, NORM_GRADIENT
from tek_kernels.permute import PERMUTE, UNPERMUTE
from tek_kernels.plan import Array, Op
from tek_kernels.quantize import AMAX, QUANTIZE, Output
from tek_kernels.rope import ROPE_MERGE, ROPE_MERGE_CAST, ROPE_SPLIT
from tek_kernels.router import BALANCE, ROUTER, ROUTER_GRADIENT
from tek_kernels.softmax import SOFTMAX
from tek_kernels.spec import QuantSpec

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]
#: For each array, the factors of each dimension that the plan gives it.
Dims = dict[str, tuple[str, ...]]

_ROWS, _COLS = "abcdefghijkl", "opqrstuvwxyz"
MAX_FACTORS = len(_ROWS)


@dataclass(frozen=True)
class Rule:
    """A factor is divided like the first input in `dims` that has it. Earlier ones have first pick of the mesh axes."""

    dims: Dims
    sizes: Mapping[str, int]  # of the factors, in elements of the matrix
    spec: QuantSpec | None = None  # if the op makes or reads quantized copies
    matrix: tuple[str, ...] = ()  # the factors of their rows and of their columns
    grain: int = 1  # a shard's part of each factor in `sizes` is a multiple of this

    def flat(self, name: str, shape: Shape) -> Shape:
        """The shape that the plan sees."""
        sizes = iter(shape)
        return tuple(math.prod(next(sizes) for _ in dim) for dim in self.dims[name]) if name in self.dims else shape

    def spread(self, name: str, array: Array) -> Array:
        """An array of the plan with a dimension for each factor. The last of each group takes what is left."""
        shape: list[int] = []
        for size, dim in zip(array.shape, self.dims.get(name, "." * len(array.shape)), strict=True):
            outer = [self.sizes[factor] for factor in dim[:-1]]
            shape += *outer, size // math.prod(outer) if all(outer) else self.sizes[dim[-1]]
        return Array(tuple(shape), array.dtype)

    def factors(self, name: str, ndim: int) -> str:
        return "".join(self.dims.get(name, "." * ndim))


def is_whole(shape: Sequence[int], spec: QuantSpec) -> bool:
    """Whether copies hold these dimensions with no padding, and with no block across two runs of the last one."""
    tile = 512 if spec.scaling == "block" and spec.square else 128 if spec.block else 16
    return all(shape) and math.prod(shape) % tile == 0 and shape[-1] % (spec.block or 1) == 0 and not spec.swizzled


def _named(shape: Shape, lead: int) -> tuple[str, str, dict[str, int]]:
    """Letters for the first `lead` dimensions and for the others, and their sizes."""
    rows, cols = _ROWS[:lead], _COLS[: len(shape) - lead]
    return rows, cols, dict(zip(rows + cols, shape, strict=True))


def _copy(spec: QuantSpec, dims: tuple[str, ...], flipped: bool) -> Dims:
    """For a copy whose blocks run along `dims[1]`."""
    stored = dims[::-1] if flipped else dims
    scale = (".",) if not spec.block else dims[::-1] if spec.scaling == "block" and not spec.square else stored
    return {"data": stored, "scale": scale, "amax": (dims[0] if spec.row_scaled else ".",)}


def _delivering(dims: Dims, sizes: Mapping[str, int], output: Output, rows: str, cols: str) -> Rule:
    """The rule of an op that makes a matrix, with the arrays of its output added to `dims`."""
    spec = output.quantize.spec if output.quantize else None
    dims = dims | {"out": (rows, cols), "dbias": (cols,)}
    if spec:
        dims |= {"amax": (rows,), "amax_t": (cols,)} if spec.row_scaled else {}
        for side, order in (("row", (rows, cols)), ("col", (cols, rows))):
            dims |= {f"{side}_{name}": own for name, own in _copy(spec, order, is_flipped(spec, side)).items()}
    return Rule(dims, sizes, spec, (rows, cols))


def _cast(options: Any, shapes: Shapes, lead: int) -> Rule:
    rows, cols, sizes = _named(shapes["x"], lead)
    return _delivering({"x": (rows, cols)}, sizes, Output(replace(options, dbias="")), rows, cols)


def _dequantize(options: Any, shapes: Shapes, lead: int) -> Rule:
    rows, cols, sizes = _named(shapes["data"], lead)
    sizes[cols[-1]] *= 2 if options.spec.fmt == "e2m1" else 1
    dims = _copy(options.spec, (cols, rows) if options.flipped else (rows, cols), options.flipped)
    return Rule(dims | {"values": (rows, cols)}, sizes, options.spec, (rows, cols))


def _norm(options: Any, shapes: Shapes, lead: int) -> Rule:
    rows, _, sizes = _named(shapes["x"][:-1], lead)
    dims: Dims = dict.fromkeys(("x", "grad", "residual", "dx"), (rows, "."))
    return _delivering(dims | {"stats": (".", rows)}, sizes, getattr(options, "output", Output()), rows, ".")


def _halves(options: Any, shape: Shape) -> tuple[str, str, dict[str, int]]:
    """The factors of an activation's input and of its output. [2, F] can be divided along F, and [2F] cannot."""
    if len(shape) == 1 and options.activation.gated:
        return ".", ".", {}
    return "Hz"[-len(shape) :], "z", {"z": shape[-1], "H": shape[0]}


def _activation(options: Any, shapes: Shapes, lead: int) -> Rule:
    rows, _, sizes = _named(shapes["x"][:lead], lead)
    wide, narrow, widths = _halves(options, shapes["x"][lead:])
    dims: Dims = {"x": (rows, wide), "grad": (rows, narrow)}
    return _delivering(dims, sizes | widths, options.output, rows, wide if "grad" in shapes else narrow)


def _gated_gemm(options: Any, shapes: Shapes, lead: int) -> Rule:
    """The weight comes first: under sequence parallelism it stays divided, and the tokens are gathered."""
    rows, _, sizes = _named(shapes["a_data"][:-1], lead)
    wide, narrow, widths = _halves(options, shapes["x"][lead:] if options.backward else shapes["b_data"][:-1])
    dims: Dims = {"b_data": (narrow if options.backward else wide, "."), "a_data": (rows, "."), "x": (rows, wide)}
    if options.a.block:
        return Rule({}, {})
    return _delivering(dims, sizes | widths, options.output, rows, wide if options.backward else narrow)


def _rope(options: Any, shapes: Shapes, lead: int) -> Rule:
    """Heads divide by whole KV groups, and a divided sequence takes its part of the tables."""
    rope, shape = getattr(options, "rope", options), shapes.get("qkv") or shapes["q"]
    if rope.tensor_format == "thd" or rope.cp_size > 1 or "start_positions" in shapes or len(shape) < 3:
        return Rule({}, {})
    tokens, heads = ["a", "b" if options is rope or lead > 1 else "."], "z" if rope.grouped or not rope.groups else "."
    axis, tables = rope.tensor_format.index("s"), [name for name in ("q_freqs", "k_freqs") if name in shapes]
    if any(shapes[name][0] != shape[axis] for name in tables):
        tokens[axis] = "S"  # like "H", this is never divided
    dims: Dims = {"qkv": (*tokens, heads), **dict.fromkeys("qkv", (*tokens, heads, "."))}
    dims |= dict.fromkeys(tables, ("." if tokens[axis] == "S" else tokens[axis], "."))
    sizes = dict(zip(tokens, shape, strict=False)) | {heads: rope.packed_width}
    if options is rope:
        return Rule(dims, sizes)
    sizes |= {tokens[0]: shape[0] * shape[1]} if lead == 1 else {}
    return _delivering(dims, sizes, options.output, "".join(tokens[:lead]), heads)


def _softmax(options: Any, shapes: Shapes, lead: int) -> Rule:
    """A causal mask needs each query's place in the whole sequence."""
    rows = "ab." if options.causal else "abc"
    dims: Dims = dict.fromkeys(("x", "grad", "out"), (*rows, "."))
    dims["mask"] = (
        *(factor if size > 1 else "." for factor, size in zip(rows, shapes.get("mask", ()), strict=False)),
        ".",
    )
    return Rule(dims, dict(zip(rows, shapes["x"], strict=False)))


def _router(options: Any, shapes: Shapes, lead: int) -> Rule:
    rows, _, sizes = _named(shapes.get("logits", shapes.get("probs", ()))[:-1], lead)
    return Rule(dict.fromkeys(("logits", "grad", "probs", "routing_map", "indices", "dlogits"), (rows, ".")), sizes)


def _move(options: Any, shapes: Shapes, lead: int) -> Rule:
    """Any token may go to any row, so only the hidden dimension divides."""
    return Rule(dict.fromkeys(("x", "rows", "out"), (".", "z")), {})


def _stacked_cast(options: Any, shapes: Shapes, lead: int) -> Rule:
    """Stacked matrices are cast apart. Which shard would hold a ragged group is known only on the device."""
    if "splits" in shapes or options.spec.row_scaled or options.spec.stochastic:
        return Rule({}, {})
    ranks = {"scale": 1, "amax": 1, "amax_t": 1, "dbias": 2} | {name: len(shape) for name, shape in shapes.items()}
    for side in options.sides:
        arrays = stacked_arrays(options.spec, 1, 1, 1, side)
        ranks |= {f"{side}_{name}": len(array.shape) for name, array in arrays.items()}
    return Rule({name: ("g", *"." * (ranks[name] - 1)) for name in ("x", *ranks)}, {})


def _grouped_gemm(options: Any, shapes: Shapes, lead: int) -> Rule:
    """The features of the result divide, in whole tiles. What is summed over is gathered."""
    free = {"forward": ".n", "dgrad": ".k", "wgrad": "nk"}[options.form]
    dims: Dims = {}
    for (name, (form, side, shape)), factor in zip(options.operands.items(), free, strict=True):
        stack = "." * (len(shape) - 2)
        if isinstance(form, str):
            dims[f"{name}_data"] = (*stack, *(factor + ".")[:: 1 if side == "row" else -1])
        elif form.row_scaled:
            return Rule({}, {})
        else:
            own = _copy(form, (factor, "."), False)
            dims |= {f"{name}_{part}": (*stack, *own[part]) for part in ("data", "scale")[: 1 + bool(form.block)]}
    dims |= {"out": (".", *free) if options.form == "wgrad" else tuple(free), "bias": (".", free[1])}
    return Rule(dims, {"n": options.n, "k": options.k}, grain=1 if isinstance(options.a, str) else 128)


_RULES: dict[str, Callable[[Any, Shapes, int], Rule]] = {
    op.name: rule
    for rule, ops in {
        _cast: (AMAX, QUANTIZE),
        _dequantize: (DEQUANTIZE,),
        _softmax: (SOFTMAX,),
        _norm: (NORM, NORM_GRADIENT),
        _activation: (ACTIVATION,),
        _gated_gemm: (GATED_GEMM,),
        _rope: (ROPE_SPLIT, ROPE_MERGE, ROPE_MERGE_CAST),
        _router: (ROUTER, ROUTER_GRADIENT, BALANCE),
        _move: (PERMUTE, UNPERMUTE),
        _stacked_cast: (GROUPED_AMAX, GROUPED_QUANTIZE),
        _grouped_gemm: (GROUPED_GEMM,),
    }.items()
    for op in ops
}


def rule_of(op: Op, options: Any, shapes: Shapes, lead: int) -> Rule:
    """`lead` is how many dimensions the matrix's rows have. An op with no rule divides nothing."""
    return _RULES[op.name](options, shapes, lead) if op.name in _RULES else Rule({}, {})


def units(rule: Rule, arrays: Mapping[str, Array]) -> dict[str, int]:
    """For each factor that can be divided, into how many parts at most. Any divisor of that will do too."""
    found: dict[str, int] = {}
    for name, array in arrays.items():
        for factor, size in zip(rule.factors(name, len(array.shape)), array.shape, strict=True):
            found[factor] = math.gcd(found.get(factor, 0), size)
    for dim in rule.matrix if rule.spec else ():
        if rule.spec and dim[-1].islower():
            shape = [rule.sizes[factor] for factor in dim]
            blocks = shape[-1] // (rule.spec.block or 1) if is_whole(shape, rule.spec) else 1
            found[dim[-1]] = math.gcd(found.get(dim[-1], 0), blocks)
    for factor in found.keys() & rule.sizes.keys() if rule.grain > 1 else ():
        tiles, left = divmod(rule.sizes[factor], rule.grain)
        found[factor] = 1 if left else math.gcd(found[factor], tiles)
    return {factor: count for factor, count in found.items() if factor.islower() and count > 1}


def on_shard(op: Op, options: Any, counts: Mapping[str, int]) -> Any:
    """The options for one of `counts` parts of each factor. Sums that go on over the shards stay in FP32."""
    if op in (ROPE_SPLIT, ROPE_MERGE):
        parts = counts.get("z", 1)
        return replace(options, heads=options.heads // parts, groups=options.groups // parts)
    if op is GROUPED_GEMM:
        return replace(options, n=options.n // counts.get("n", 1), k=options.k // counts.get("k", 1))
    if op is ROPE_MERGE_CAST:
        options = replace(options, rope=on_shard(ROPE_MERGE, options.rope, counts))
    if hasattr(options, "output"):
        return replace(options, output=on_shard(QUANTIZE, options.output, counts))
    return replace(options, dbias=options.dbias and "float32") if op is QUANTIZE else options
