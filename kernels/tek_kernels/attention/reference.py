"""Attention and its gradients in FP32, a band of queries at a time, on arrays of [batch, heads, tokens, size]."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.attention.arguments import LEAST_EXPONENT
from tek_kernels.attention.expression import Step
from tek_kernels.attention.options import Attention
from tek_kernels.attention.problem import Side, dbias_array, problem_of, score_steps
from tek_kernels.host import describe
from tek_kernels.philox import philox, shift_right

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


class _Sequences:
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


class _Call:
    def __init__(self, xp: Arrays, options: Attention, inputs: dict[str, Tensor], backward: bool) -> None:
        self.xp, self.options, self.inputs = xp, options, inputs
        self.problem = problem = problem_of(options, describe(inputs), backward)
        longest = options.longest or (problem.q.tokens, problem.kv.tokens)
        self.queries = _Sequences(xp, problem.q, inputs, problem.batch, longest[0])
        self.keys = _Sequences(xp, problem.kv, inputs, problem.batch, longest[1])
        group = xp.arange(problem.q.heads) // (problem.q.heads // problem.kv.heads)
        self.q = self.queries.gather(inputs["q"])
        self.k, self.v = (self.keys.gather(inputs[name])[:, group] for name in "kv")
        self.sink = xp.astype(inputs["sink"], "float32")[:, None, None] if "sink" in inputs else None
        self.scale = options.scale_for(problem.qk_size)
        self.steps, self.back_steps = score_steps(options, problem)
        self.tensors = [inputs[name].reshape(array.shape) for name, array in problem.tensors.items()]

    def operand(self, x: Tensor) -> Tensor:
        return round_to_fp8(self.xp, x) if self.options.fp8 else x

    def bands(self) -> Iterator[tuple[slice, dict[str, Tensor], list[Tensor], Tensor]]:
        """Each band's rows, the leaves and tensors of its expressions, and its scores, which are -inf where hidden."""
        xp, (batch, heads, rows, _), column = self.xp, self.q.shape, self.keys.place
        q, k = self.operand(self.q), self.operand(self.k)
        height = max(_BAND // max(batch * heads * len(column), 1), 1)
        for band in (slice(first, first + height) for first in range(0, max(rows, 1), height)):
            row = self.queries.place[band, None]
            leaves = {"batch": xp.arange(batch)[:, None, None, None], "head": xp.arange(heads)[:, None, None]}
            leaves |= {"row": row, "column": column, "rows": self.queries.lengths, "columns": self.keys.lengths}
            leaves["score"] = q[:, :, band] @ k.mT * self.scale
            tensors = [self._window_of(x, row[:, 0], column) for x in self.tensors]
            scores = evaluate(xp, self.steps, leaves, tensors) if self.steps else leaves["score"]
            scores = xp.broadcast_to(scores, leaves["score"].shape)
            yield band, leaves, tensors, xp.where(self._seen(row, column), scores, -math.inf)

    def _window_of(self, x: Tensor, row: Tensor, column: Tensor) -> Tensor:
        x = x if x.shape[2] == 1 else x[:, :, self.xp.clip(row, 0, x.shape[2] - 1)]
        return x if x.shape[3] in (1, len(column)) else x[..., self.xp.clip(column, 0, x.shape[3] - 1)]

    def _seen(self, row: Tensor, column: Tensor) -> Tensor:
        (left, right), rows, columns = self.options.window, self.queries.lengths, self.keys.lengths
        ahead = column - row - (columns - rows if self.options.bottom_right else 0)
        seen = (row < rows) & (column < columns)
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
    v, parts = call.operand(call.v), []
    for band, leaves, _, scores in call.bands():
        # An infinity in q can make every score -inf, which must not pass for a row that is all hidden.
        poison = (call.q[:, :, band] * 0).sum(-1)[..., None]
        top = poison + (xp.lib.amax(scores, -1)[..., None] if scores.shape[3] else -math.inf)
        weights = xp.exp(scores - _finite(xp, top))
        total = weights.sum(-1)[..., None]
        lse = top + xp.log(total)
        if call.sink is not None:
            lse, total = xp.logaddexp(lse, call.sink), total + xp.exp(call.sink - _finite(xp, top))
        if options.fp8:
            weights = xp.decode_fp8(xp.encode_fp8(weights * 256, "e4m3"), "e4m3") / 256
        parts.append(((weights * call.dropout(leaves)) @ v / xp.where(total == 0, 1.0, total), lse, top))
    out, lse, top = (xp.concatenate(part, 2) for part in zip(*parts, strict=True))
    rows = {"lse": lse} | ({"row_max": top} if options.max_logit else {})
    arrays = {"out": call.queries.scatter(out)}
    for name, side in zip("qkv" * options.rounded, (call.queries, call.keys, call.keys), strict=False):
        arrays[f"{name}_rounded"] = side.scatter(round_to_fp8(xp, side.gather(inputs[name])))
    return {
        **{name: xp.astype(x, call.problem.dtype) for name, x in arrays.items()},
        **{name: call.queries.scatter_rows(x, -math.inf) for name, x in rows.items()},
    }


def _bias_gradient(call: _Call, parts: list[Tensor]) -> Tensor:
    xp, (shape, dtype) = call.xp, dbias_array(call.problem)
    total: Tensor = sum(parts) if shape[2] == 1 else xp.concatenate(parts, 2)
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
    dq, dk, dv, dbias = [], xp.zeros_like(call.k), xp.zeros_like(call.v), []
    for band, leaves, tensors, scores in call.bands():
        p, kept = xp.exp(scores - lse[:, :, band]), call.dropout(leaves)
        ds = p * (narrow_dout[:, :, band] @ v.mT * kept - delta[:, :, band])
        ds = evaluate(xp, call.back_steps, leaves | {"grad": ds}, tensors) if call.back_steps else ds
        ds = xp.where(scores == -math.inf, 0.0, ds)
        dq.append(ds @ call.k * call.scale)
        dk, dv = dk + ds.mT @ call.q[:, :, band] * call.scale, dv + (p * kept).mT @ dout[:, :, band]
        if options.bias_grad:
            axes = tuple(axis for axis in range(3) if dbias_array(problem).shape[axis] == 1)
            dbias.append(ds.sum(axes, keepdims=True) if axes else ds)
    grouped = problem.batch, problem.kv.heads, problem.q.heads // problem.kv.heads
    results = {"dq": queries.scatter(xp.concatenate(dq, 2))}
    results |= {
        name: call.keys.scatter(x.reshape(*grouped, *x.shape[2:]).sum(2)) for name, x in (("dk", dk), ("dv", dv))
    }
    results = {name: xp.astype(x, problem.dtype) for name, x in results.items()}
    if options.bias_grad:
        results["dbias"] = _bias_gradient(call, dbias)
    if call.sink is not None:
        results["dsink"] = queries.scatter_rows(-xp.exp(call.sink - lse) * delta, 0.0)
    return results
