"""From a tile of products to scores, probabilities and their gradients.

A tile's `place` is (sequence, head, first row, first column). It is [queries, keys], or `FLIPPED` to [keys, queries].
"""

# Triton builds tuples a part at a time.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tek_kernels.pieces.numbers import widen

LOG2E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def _indices(place: tl.tuple, FLIPPED: tl.constexpr, B: tl.constexpr) -> tl.tuple:
    row, column = place[2] + tl.arange(0, B.rows), place[3] + tl.arange(0, B.columns)
    return (row[None, :], column[:, None]) if FLIPPED else (row[:, None], column[None, :])


@triton.jit
def _element(x: tl.tuple, place: tl.tuple, row: tl.tensor, column: tl.tensor, B: tl.constexpr) -> tl.tensor:
    pointer = x.base + place[0] * x.batch + place[1] * x.head + tl.zeros((1, 1), tl.int32)
    inside = tl.full((1, 1), True, tl.int1)
    if x.row is not None:
        pointer, inside = pointer + row * x.row, row < x.rows
    if x.column is not None:
        pointer, inside = pointer + column * x.column, inside & (column < x.columns)
    value = tl.load(pointer, mask=inside, other=0)
    return widen(value, B.arch) if value.dtype.is_floating() else value


@triton.jit
def _cast(a: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return a != 0 if KIND == "bool" else a.to(tl.int32 if KIND == "int" else tl.float32)


@triton.jit
def _unary(a: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    if OP == "bool" or (OP == "int" or OP == "float"):
        result = _cast(a, OP)
    elif OP == "neg":
        result = -a
    elif OP == "not":
        result = a == 0
    elif OP == "tanh":  # the interpreter has no libdevice
        series = a + a * a * a * (a * a * (2 / 15) - 1 / 3)
        result = tl.where(tl.abs(a) < 0.1, series, 1.0 - 2.0 / (tl.exp(2.0 * a) + 1.0))
    else:
        result = getattr(tl, OP)(a)
    return result


@triton.jit
def _power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    size = tl.exp2(b * tl.log2(tl.where(tl.floor(b) == b, tl.abs(a), a)))
    return tl.where(b == 0, 1.0, tl.where((a < 0) & (tl.floor(b * 0.5) != b * 0.5), -size, size))


@triton.jit
def _binary(a: tl.tensor, b: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    if OP == "add":
        result = a + b
    elif OP == "sub":
        result = a - b
    elif OP == "mul":
        result = a * b
    elif OP == "div":
        result = a / b
    elif OP == "mod":
        result = a % b
    elif OP == "pow":
        result = _power(a, b)
    elif OP == "min":
        result = tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif OP == "max":
        result = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    elif OP == "and":
        result = a & b
    elif OP == "or":
        result = a | b
    elif OP == "lt" or OP == "gt":
        result = a < b if OP == "lt" else a > b
    elif OP == "le" or OP == "ge":
        result = a <= b if OP == "le" else a >= b
    else:
        result = a == b if OP == "eq" else a != b
    return result


@triton.constexpr_function
def _field(build: object, back: bool, index: int, name: str) -> object:
    step = getattr(build, "back_steps" if back else "steps")[index]
    leaves = ("score", "grad", "batch", "head", "row", "column", "rows", "columns")
    extra = {"arity": len(step.args), "leaf": leaves.index(step.op) if step.op in leaves else -1}
    return (step._asdict() | extra | dict(zip("abc", step.args, strict=False)))[name]


@triton.jit
def _evaluate(
    score: tl.tensor,
    grad: tl.tensor,
    call: tl.tuple,
    place: tl.tuple,
    band: tl.tuple,
    FLIPPED: tl.constexpr,
    BACK: tl.constexpr,
    B: tl.constexpr,
) -> tl.tensor:
    """Run `B.steps` or `B.back_steps`, unrolled as the kernel compiles. Values are only as wide as they vary."""
    row, column = _indices(place, FLIPPED, B)
    zero = tl.zeros((1, 1), tl.int32)
    leaves = score, grad, zero + place[0], zero + place[1], row, column, zero + band[0], zero + band[1]
    values = ()
    for i in tl.static_range(len(B.back_steps) if BACK else len(B.steps)):
        if _field(B, BACK, i, "leaf") >= 0:
            value = leaves[_field(B, BACK, i, "leaf")]
        elif _field(B, BACK, i, "op") == "constant":
            value = tl.full(
                (1, 1), _field(B, BACK, i, "value"), tl.int32 if _field(B, BACK, i, "kind") == "int" else tl.float32
            )
        elif _field(B, BACK, i, "op") == "tensor":
            value = _element(call.tensors[_field(B, BACK, i, "value")], place, row, column, B)
            value = _cast(value, _field(B, BACK, i, "kind"))
        elif _field(B, BACK, i, "arity") == 1:
            value = _unary(values[_field(B, BACK, i, "a")], _field(B, BACK, i, "op"))
        elif _field(B, BACK, i, "arity") == 2:
            value = _binary(values[_field(B, BACK, i, "a")], values[_field(B, BACK, i, "b")], _field(B, BACK, i, "op"))
        else:
            value = tl.where(
                values[_field(B, BACK, i, "a")], values[_field(B, BACK, i, "b")], values[_field(B, BACK, i, "c")]
            )
        values += (value,)
    return tl.broadcast_to(values[len(values) - 1], score.shape)


@triton.jit
def on_edge(row: tl.tensor, column: tl.tensor, band: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Whether some of the tile that starts here is hidden."""
    rows, columns, low, high = band
    last_row, last_column = row + (ROWS - 1), column + (COLUMNS - 1)
    return (column - last_row < low) | (last_column - row > high) | (last_row >= rows) | (last_column >= columns)


@triton.jit
def masked(scores: tl.tensor, row: tl.tensor, column: tl.tensor, band: tl.tuple, FLIPPED: tl.constexpr) -> tl.tensor:
    rows, columns, low, high = band
    if FLIPPED:
        index, least, most = row, column - high, tl.where(column < columns, tl.minimum(column - low, rows - 1), -1)
    else:
        index, least, most = column, row + low, tl.where(row < rows, tl.minimum(row + high, columns - 1), -1)
    least = tl.maximum(least, 0)
    # One unsigned comparison tests both ends.
    return tl.where((index - least).to(tl.uint32) < tl.maximum(most + 1 - least, 0).to(tl.uint32), scores, HIDDEN)


@triton.jit
def scores_of(
    product: tl.tensor,
    scale: tl.tensor,
    call: tl.tuple,
    place: tl.tuple,
    band: tl.tuple,
    FLIPPED: tl.constexpr,
    B: tl.constexpr,
) -> tl.tensor:
    """Scores, with -inf where hidden. If `B.folded` they have yet to be multiplied by the scale."""
    scores = product if B.folded else product * scale
    if len(B.steps) > 0:
        scores = _evaluate(scores, scores, call, place, band, FLIPPED, False, B)
    if on_edge(place[2], place[3], band, B.rows, B.columns):
        row, column = _indices(place, FLIPPED, B)
        scores = masked(scores, row, column, band, FLIPPED)
    return scores


@triton.jit
def level_of(top: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """A row's maximum or log-sum as `weights_of` takes it. Anything finite will do where all scores are -inf."""
    level = tl.where(top == HIDDEN, 0.0, top)
    return level * LOG2E if B.folded else level


@triton.jit
def weights_of(
    scores: tl.tensor, scale: tl.tensor, level: tl.tensor, SHIFT: tl.constexpr, B: tl.constexpr
) -> tl.tensor:
    """exp(score - level) x 2^SHIFT."""
    if SHIFT:
        level -= SHIFT if B.folded else 0.0
    power = tl.fma(scores, scale * LOG2E, -level) if B.folded else (scores - level) * LOG2E
    return tl.exp2(power + SHIFT if SHIFT and not B.folded else power)


@triton.jit
def kept_of(call: tl.tuple, place: tl.tuple, FLIPPED: tl.constexpr, B: tl.constexpr) -> tl.tensor:
    """Where dropout keeps a probability. One Philox call serves eight keys, with 16 bits for each."""
    row, run = place[2] + tl.arange(0, B.rows), place[3] // 16 + tl.arange(0, B.columns // 16)
    row, run = (row[None, None, :], run[None, :, None]) if FLIPPED else (row[None, :, None], run[None, None, :])
    half = tl.arange(0, 2)[:, None, None]
    zero = ((row + run + half) * 0).to(tl.uint32)
    key = tl.load(call.seed).to(tl.uint32, bitcast=True), tl.load(call.seed + 1).to(tl.uint32, bitcast=True)
    sequence, head = place[0], place[1]
    if call.origin is not None:
        sequence, head = sequence + tl.load(call.origin), head + tl.load(call.origin + 1)
    counter = (2 * run + half).to(tl.uint32), row.to(tl.uint32), head.to(tl.uint32), sequence.to(tl.uint32)
    words = tl.philox_impl(zero + counter[0], zero + counter[1], zero + counter[2], zero + counter[3], key[0], key[1])
    flags = zero.to(tl.int32)
    for i in tl.static_range(8):
        flags |= tl.where(((words[i // 2] >> (i % 2 * 16)) & 0xFFFF).to(tl.int32) >= call.threshold, 1 << i, 0)
    # Triton moves no layout across this sum. Otherwise every thread that needs a flag would compute it afresh.
    flags = tl.sum(flags << (8 * half), 0)
    bit = 1 << tl.arange(0, 16)
    if FLIPPED:
        kept = tl.reshape(flags[:, None, :] & bit[None, :, None], (B.columns, B.rows))
    else:
        kept = tl.reshape(flags[:, :, None] & bit[None, None, :], (B.rows, B.columns))
    return kept != 0


@triton.jit
def gradients_of(
    product: tl.tensor,
    scale: tl.tensor,
    dp: tl.tensor,
    level: tl.tensor,
    delta: tl.tensor,
    call: tl.tuple,
    place: tl.tuple,
    band: tl.tuple,
    FLIPPED: tl.constexpr,
    B: tl.constexpr,
) -> tl.tuple:
    """The probabilities after dropout, and the gradient of the scaled products, given that of those probabilities."""
    scores = scores_of(product, scale, call, place, band, FLIPPED, B)
    p = weights_of(scores, scale, level, 0, B)
    dropped = p
    if call.seed is not None:
        kept = tl.where(kept_of(call, place, FLIPPED, B), call.boost, 0.0)
        dropped, dp = p * kept, dp * kept
    ds = p * (dp - delta)
    if len(B.back_steps) > 0:
        ds = tl.where(scores == HIDDEN, 0.0, _evaluate(product * scale, ds, call, place, band, FLIPPED, True, B))
    return dropped, ds
