"""Attention and its gradients in FP32, a band of queries at a time, on arrays of [batch, heads, tokens, size]."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.attention.arguments import LEAST_EXPONENT
from tek_kernels.attention.expression import Step
from tek_kernels.attention.options import Attention
from tek_kernels.attention.problem import Side, dbias_array, problem_of, score_steps
from tek_kernels.host import describe
from tek_kernels.philox import philox, shift_right
from tek_kernels.plan import cdiv

_BAND = 2**23  # scores held at once
_DTYPES = {"bool": "bool", "int": "int32", "float": "float32"}
#: What `operator`, or else the array library, calls an operation.
_NAMES = {"div": "truediv", "and": "and_", "or": "or_", "not": "invert"}
_NAMES |= {"min": "minimum", "max": "maximum", "mod": "fmod"}


def evaluate(xp: Arrays, steps: Sequence[Step], leaves: dict[str, Tensor], tensors: Sequence[Tensor]) -> Tensor:
    values: list[Tensor] = []
    for op, kind, args, value in steps:
        operands = [values[index] for index in args]
        if op == "constant":
            result = xp.constant(value, _DTYPES[kind])
        elif op == "tensor" or op in _DTYPES:
            result = xp.astype(operands[0] if operands else tensors[value], _DTYPES[kind])
        elif not operands:
            result = leaves[op]
        else:
            name = _NAMES.get(op, op)
            result = (getattr(operator, name, None) or getattr(xp, name))(*operands)
        values.append(result)
    return values[-1]


def round_to_fp8(xp: Arrays, x: Tensor) -> Tensor:
    """Round with the power-of-two scale that takes each row's amax to [128, 256).

    Kernels share a scale among a block of rows, which changes only the elements that then underflow.
    """
    largest = xp.amax(x, (-1,))
    step = (
        xp.bitcast(xp.clip((xp.bitcast(largest, "int32") >> 23) - 7, LEAST_EXPONENT, 254) << 23, "float32")
        + largest * 0
    )
    return xp.decode_fp8(xp.encode_fp8(x / step, "e4m3"), "e4m3") * step


class Padded:
    """Moves one side's arrays to [batch, heads, tokens, size] with zeros for padding, and back."""

    def __init__(self, xp: Arrays, side: Side, inputs: dict[str, Tensor], batch: int, longest: int) -> None:
        self.xp, self.side, self.inputs = xp, side, inputs
        lengths, offsets, padded = (inputs.get(name) for name in side.tables)
        room = xp.arange(batch) * 0 + side.tokens
        if side.packed:
            bounds = xp.clip(offsets if padded is None else padded, 0, side.tokens)
            self.starts, room = bounds[:-1], bounds[1:] - bounds[:-1]
        if lengths is None:
            lengths = room if offsets is None else offsets[1:] - offsets[:-1]
        self.lengths = xp.minimum(lengths, room)[:, None, None, None]
        self.place = xp.arange(min(longest, side.tokens) if side.packed else side.tokens)
        self.real = self.place[:, None] < self.lengths

    def gather(self, x: Tensor) -> Tensor:
        xp, layout = self.xp, self.side.format
        if layout == "thd":
            x = x[xp.clip(self.starts[:, None] + self.place, 0, self.side.tokens - 1)]
        elif layout == "paged":
            table = xp.clip(self.inputs["page_table"], 0, x.shape[0] - 1)
            x = x[table].reshape(len(table), self.side.tokens, *x.shape[2:])
        x = xp.permute(x, 1, 2, 0, 3) if layout == "sbhd" else xp.permute(x, 0, 2, 1, 3)
        return xp.where(self.real, xp.astype(x, "float32"), 0.0)

    def scatter(self, x: Tensor, fill: float = 0.0) -> Tensor:
        xp, layout = self.xp, self.side.format
        x = xp.where(self.real, x, fill)
        x = xp.permute(x, 2, 0, 1, 3) if layout == "sbhd" else xp.permute(x, 0, 2, 1, 3)
        if layout != "thd":
            return x
        tokens = self.side.tokens
        target = xp.where(self.real[:, 0, :, 0], self.starts[:, None] + self.place, tokens)  # a spare row takes padding
        return xp.put(xp.broadcast_to(xp.constant(fill), (tokens + 1, *x.shape[2:])) + 0.0, target, x)[:tokens]

    def scatter_rows(self, x: Tensor, fill: float) -> Tensor:
        """A value for each query, laid out as `lse` is."""
        return (self.scatter(x, fill) if self.side.packed else self.xp.where(self.real, x, fill))[..., 0]


def _scan(xp: Arrays, step: Callable[[Any, Any], Any], totals: Any, count: int) -> tuple[Any, list[Tensor]]:
    """`totals, arrays = step(totals, index)` for each index, with the arrays stacked. JAX has a loop of its own."""
    parts = []
    for index in range(count):
        totals, arrays = step(totals, index)
        parts.append(arrays)
    return totals, [xp.stack(x) for x in zip(*parts, strict=True)]


class _Band(NamedTuple):
    own: tuple[Any, ...]  # picks its queries from an array
    leaves: dict[str, Tensor]  # and the tensors, of its expressions
    tensors: list[Tensor]
    scores: Tensor  # -inf where hidden


class _Call:
    def __init__(self, xp: Arrays, options: Attention, inputs: dict[str, Tensor], backward: bool) -> None:
        self.xp, self.options, self.inputs = xp, options, inputs
        self.problem = problem = problem_of(options, describe(inputs), backward)
        longest = options.longest or (problem.q.tokens, problem.kv.tokens)
        self.queries = Padded(xp, problem.q, inputs, problem.batch, longest[0])
        self.keys = Padded(xp, problem.kv, inputs, problem.batch, longest[1])
        group = xp.arange(problem.q.heads) // (problem.q.heads // problem.kv.heads)
        self.q = self.queries.gather(inputs["q"])
        self.k, self.v = (self.keys.gather(inputs[name])[:, group] for name in "kv")
        self.sink = xp.astype(inputs["sink"], "float32")[:, None, None] if "sink" in inputs else None
        self.scale = options.scale_for(problem.qk_size)
        self.steps, self.back_steps = score_steps(options, problem)
        self.tensors = [inputs[name].reshape(array.shape) for name, array in problem.tensors.items()]

    def operand(self, x: Tensor) -> Tensor:
        return round_to_fp8(self.xp, x) if self.options.fp8 else x

    def in_bands(self, step: Callable[[Any, _Band], tuple[Any, Any]], totals: Any) -> tuple[Any, list[Tensor]]:
        """`step` gives new totals, and arrays of [batch, heads, the band's queries, ...], which are put together."""
        xp, (batch, heads, rows, _), column = self.xp, self.q.shape, self.keys.place
        q, k = self.operand(self.q), self.operand(self.k)
        count = max(cdiv(rows, max(_BAND // max(batch * heads * len(column), 1), 1)), 1)
        height = cdiv(rows, count)  # the same for all, so that a compiler can loop: the last may hide a few spare rows

        def band(totals: Any, index: Any) -> tuple[Any, Any]:
            row = (index * height + xp.arange(height))[:, None]
            own = (slice(None), slice(None), slice(None) if count == 1 else xp.clip(row[:, 0], 0, rows - 1))
            leaves = {"batch": xp.arange(batch)[:, None, None, None], "head": xp.arange(heads)[:, None, None]}
            leaves |= {"row": row, "column": column, "rows": self.queries.lengths, "columns": self.keys.lengths}
            leaves["score"] = q[own] @ k.mT * self.scale
            tensors = [self._window_of(x, row[:, 0], column) for x in self.tensors]
            scores = evaluate(xp, self.steps, leaves, tensors) if self.steps else leaves["score"]
            scores = xp.where(self._seen(row, column), xp.broadcast_to(scores, leaves["score"].shape), -math.inf)
            return step(totals, _Band(own, leaves, tensors, scores))

        if count == 1:
            return band(totals, 0)
        totals, stacks = getattr(xp, "scan", functools.partial(_scan, xp))(band, totals, count)
        joined = (xp.permute(x, 1, 2, 0, 3, 4).reshape(*x.shape[1:3], count * height, x.shape[4]) for x in stacks)
        return totals, [x[:, :, :rows] for x in joined]

    def _window_of(self, x: Tensor, row: Tensor, column: Tensor) -> Tensor:
        x = x if x.shape[2] == 1 else x[:, :, self.xp.clip(row, 0, x.shape[2] - 1)]
        return x if x.shape[3] in (1, len(column)) else x[..., self.xp.clip(column, 0, x.shape[3] - 1)]

    def _seen(self, row: Tensor, column: Tensor) -> Tensor:
        (left, right), rows, columns = self.options.window, self.queries.lengths, self.keys.lengths
        ahead = column - row - (columns - rows if self.options.bottom_right else 0)
        seen = (row < rows) & (column < columns)
        if (band := self.inputs.get("band")) is not None:
            return seen & (column - row >= band[:, :1, None, None]) & (column - row <= band[:, 1:, None, None])
        seen = seen & (ahead >= -left) if 0 <= left < 2**31 else seen
        return seen & (ahead <= right) if 0 <= right < 2**31 else seen

    def dropout(self, leaves: dict[str, Tensor]) -> Any:
        """What each probability is multiplied by. One Philox call serves eight keys, with 16 bits for each."""
        if not self.options.dropout:
            return 1.0
        xp, shape = self.xp, leaves["score"].shape
        eighth = xp.arange(-(-shape[3] // 8))
        zero = (leaves["batch"] + leaves["head"] + leaves["row"] + eighth) * 0
        sequence, head = self.inputs.get("origin", (0, 0))
        counter = tuple(x + zero for x in (eighth, leaves["row"], leaves["head"] + head, leaves["batch"] + sequence))
        words = philox(counter, (self.inputs["seed"][:1], self.inputs["seed"][1:]))
        halves = xp.stack([half for word in words for half in (word & 0xFFFF, shift_right(word, 16))], -1)
        noise = halves.reshape(*shape[:3], 8 * len(eighth))[..., : shape[3]]
        return xp.astype(noise >= self.options.threshold, "float32") * self.options.boost


def _finite(xp: Arrays, level: Tensor) -> Tensor:
    """What to subtract from a row of scores: anything finite will do where all are -inf."""
    return xp.where(level == -math.inf, 0.0, level)


def forward(xp: Arrays, options: Attention, **inputs: Tensor) -> dict[str, Tensor]:
    call = _Call(xp, options, inputs, backward=False)
    v = call.operand(call.v)

    def step(_: None, band: _Band) -> tuple[None, list[Tensor]]:
        scores = band.scores
        # An infinity in q can make every score -inf, which must not pass for a row that is all hidden.
        poison = (call.q[band.own] * 0).sum(-1)[..., None]
        top = poison + (xp.lib.amax(scores, -1)[..., None] if scores.shape[3] else -math.inf)
        weights = xp.exp(scores - _finite(xp, top))
        total = weights.sum(-1)[..., None]
        lse = top + xp.log(total)
        if call.sink is not None:
            lse, total = xp.logaddexp(lse, call.sink), total + xp.exp(call.sink - _finite(xp, top))
        if options.fp8:
            weights = xp.decode_fp8(xp.encode_fp8(weights * 256, "e4m3"), "e4m3") / 256
        return None, [(weights * call.dropout(band.leaves)) @ v / xp.where(total == 0, 1.0, total), lse, top]

    _, (out, lse, top) = call.in_bands(step, None)
    rows = {"lse": lse} | ({"row_max": top} if options.max_logit else {})
    arrays = {"out": call.queries.scatter(out)}
    for name, side in zip("qkv" * options.rounded, (call.queries, call.keys, call.keys), strict=False):
        arrays[f"{name}_rounded"] = side.scatter(round_to_fp8(xp, side.gather(inputs[name])))
    return {
        **{name: xp.astype(x, call.problem.dtype) for name, x in arrays.items()},
        **{name: call.queries.scatter_rows(x, -math.inf) for name, x in rows.items()},
    }


def _bias_gradient(call: _Call, total: Tensor) -> Tensor:
    xp, (shape, dtype) = call.xp, dbias_array(call.problem)
    for axis in (2, 3):  # packed sequences may be shorter than the bias
        place = xp.arange(shape[axis])
        spare = xp.broadcast_to(xp.constant(0.0), (*total.shape[:axis], 1, *total.shape[axis + 1 :]))
        index = (*[slice(None)] * axis, xp.clip(place, 0, total.shape[axis]))
        total = xp.concatenate([total, spare], axis)[index]
    return xp.astype(total * (call.scale if call.options.pre_scale_bias else 1.0), dtype)


def backward(xp: Arrays, options: Attention, **inputs: Tensor) -> dict[str, Tensor]:
    call = _Call(xp, options, inputs, backward=True)
    problem, queries = call.problem, call.queries
    dout, out = queries.gather(inputs["dout"]), queries.gather(inputs["out"])
    lse = _finite(xp, queries.gather(inputs["lse"][..., None]) if problem.q.packed else inputs["lse"][..., None])
    lse = xp.where(queries.real, lse, math.inf)
    narrow_dout, v = call.operand(dout), call.operand(call.v)
    delta = (narrow_dout * out).sum(-1)[..., None]
    shared = tuple(axis for axis in range(3) if options.bias_grad and dbias_array(problem).shape[axis] == 1)

    def step(totals: list[Tensor], band: _Band) -> tuple[list[Tensor], list[Tensor]]:
        own, leaves, tensors, scores = band
        p, kept = xp.exp(scores - lse[own]), call.dropout(leaves)
        ds = p * (narrow_dout[own] @ v.mT * kept - delta[own])
        ds = evaluate(xp, call.back_steps, leaves | {"grad": ds}, tensors) if call.back_steps else ds
        ds = xp.where(scores == -math.inf, 0.0, ds)
        terms, rows = [ds.mT @ call.q[own] * call.scale, (p * kept).mT @ dout[own]], [ds @ call.k * call.scale]
        if options.bias_grad:
            (terms if 2 in shared else rows).append(ds.sum(shared, keepdims=True) if shared else ds)
        return [total + term for total, term in zip(totals, terms, strict=True)], rows

    zeros = [xp.zeros_like(call.k), xp.zeros_like(call.v)]
    (dk, dv, *one_row), (dq, *by_row) = call.in_bands(step, zeros + [zeros[0][..., :1].mT] * (2 in shared))
    grouped = problem.batch, problem.kv.heads, problem.q.heads // problem.kv.heads
    results = {"dq": queries.scatter(dq)}
    results |= {
        name: call.keys.scatter(x.reshape(*grouped, *x.shape[2:]).sum(2)) for name, x in (("dk", dk), ("dv", dv))
    }
    results = {name: xp.astype(x, problem.dtype) for name, x in results.items()}
    if options.bias_grad:
        results["dbias"] = _bias_gradient(call, *one_row, *by_row)
    if call.sink is not None:
        results["dsink"] = queries.scatter_rows(-xp.exp(call.sink - lse) * delta, 0.0)
    return results
