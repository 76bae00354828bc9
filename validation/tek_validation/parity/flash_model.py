"""Attention problems, and an FP64 model of them that works a sequence at a time and shares no maths with the op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tek_kernels.arrays import NUMPY
from tek_kernels.attention import Attention
from tek_kernels.philox import philox

Arrays = dict[str, np.ndarray]
PAGE = 24


@dataclass(frozen=True)
class Case:
    options: Attention
    queries: tuple[int, ...]  # each sequence's length
    keys: tuple[int, ...]
    dtype: str = "bfloat16"
    heads: tuple[int, int] = (2, 1)
    sizes: tuple[int, int] = (32, 32)
    gap: int = 0  # tokens of padding before, between and after packed sequences
    #: Further inputs, each with its dimensions: b, h, q, k, or 1.
    extras: tuple[tuple[str, str], ...] = ()
    #: `options.score_mod` for NumPy: (scores, the tensors by name, batch, head, row, column) to scores.
    mod: Callable[..., np.ndarray] | None = None


def _starts(lengths: tuple[int, ...], gap: int) -> np.ndarray:
    return gap + np.cumsum([0, *(length + gap for length in lengths)], dtype=np.int32)


def _pages(lengths: tuple[int, ...]) -> np.ndarray:
    count = len(lengths) * -(-max(lengths) // PAGE)
    return np.random.default_rng(0).permutation(count).astype(np.int32).reshape(len(lengths), -1)


def lay_out(parts: list[np.ndarray], layout: str, gap: int, fill: float) -> np.ndarray:
    """One array that holds every sequence's [tokens, ...], with `fill` for padding."""
    lengths, rest = tuple(map(len, parts)), parts[0].shape[1:]
    if layout == "thd":
        starts = _starts(lengths, gap)
        whole = np.full((starts[-1] + gap, *rest), fill)
        for start, part in zip(starts, parts, strict=False):
            whole[start : start + len(part)] = part
        return whole
    whole = np.full((len(parts), _pages(lengths).shape[1] * PAGE if layout == "paged" else max(lengths), *rest), fill)
    for row, part in zip(whole, parts, strict=True):
        row[: len(part)] = part
    if layout == "paged":
        return whole.reshape(-1, PAGE, *rest)[np.argsort(_pages(lengths).ravel())]
    return np.ascontiguousarray(whole.swapaxes(0, 1)) if layout == "sbhd" else whole


def _tables(side: str, layout: str, lengths: tuple[int, ...], gap: int) -> Arrays:
    if layout == "thd":
        padded = {f"cu_seqlens_{side}_padded": _starts(lengths, gap)} if gap else {}
        return {f"cu_seqlens_{side}": _starts(lengths, 0), **padded}
    tables = {"page_table": _pages(lengths)} if layout == "paged" else {}
    return tables | ({f"lengths_{side}": np.array(lengths, np.int32)} if tables or len(set(lengths)) > 1 else {})


class Problem:
    """A case's random data. `inputs` and `dout` are the op's, with NaN wherever there is padding."""

    def __init__(self, case: Case) -> None:
        self.case, options, rng = case, case.options, np.random.default_rng(1)
        dtype, (heads, kv_heads), (qk_size, v_size) = NUMPY.dtype(case.dtype), case.heads, case.sizes
        shapes = {"q": (heads, qk_size), "dout": (heads, v_size), "k": (kv_heads, qk_size), "v": (kv_heads, v_size)}
        self.parts, self.inputs = {}, {}
        for name, shape in shapes.items():
            lengths, layout = (case.keys, options.kv_format) if name in "kv" else (case.queries, options.q_format)
            # Sizes that vary along a sequence give neighbouring FP8 blocks different scales.
            gains = (2 ** np.sin(np.arange(n) / 40 + ord(name[0]))[:, None, None] / 1.5 for n in lengths)
            self.parts[name] = [(rng.normal(size=(len(g), *shape)) * g).astype(dtype).astype(float) for g in gains]
            self.inputs[name] = lay_out(self.parts[name], layout, case.gap, np.nan).astype(dtype)
        self.dout = self.inputs.pop("dout")
        self.inputs |= _tables("q", options.q_format, case.queries, case.gap)
        self.inputs |= _tables("kv", options.kv_format, case.keys, case.gap)
        extents = {"b": len(case.keys), "h": heads, "q": max(case.queries), "k": max(case.keys), "1": 1}
        for name, axes in case.extras:
            x = rng.normal(size=[extents[axis] for axis in axes])
            if name == "mask":
                x[..., 1:2, :] = 1  # a query that sees nothing
            special = {"mask": x > 0.5, "slopes": np.float32(abs(x) / 8), "sink": np.float32(x + 2), "ids": np.int32(x)}
            self.inputs[name] = np.asarray(special.get(name, x.astype(dtype)))
        if options.dropout:
            self.inputs["seed"] = np.array([-5, 77], np.int32)

    def _scores(self, index: int, product: np.ndarray, scale: float) -> tuple[np.ndarray, Any]:
        """[heads, queries, keys], and their derivative by the biased score."""
        case, (heads, rows, columns) = self.case, product.shape
        head, row, column = np.ogrid[:heads, :rows, :columns]
        tensors = {}
        for name, axes in case.extras:
            x = self.inputs[name].astype(float)
            x = x.reshape(-1, heads, 1, 1) if axes[-1] == "h" else x.reshape((1,) * (4 - x.ndim) + x.shape)
            tensors[name] = x[index % len(x), :, :rows, :columns]
        diagonal = row + (columns - rows) * case.options.bottom_right
        scores = product * scale + tensors.get("bias", 0) * (scale if case.options.pre_scale_bias else 1)
        scores, slope = scores - tensors.get("slopes", 0) * abs(column - diagonal), 1.0
        if case.mod:
            below, scores, above = (case.mod(scores + h, tensors, index, head, row, column) for h in (-1e-6, 0, 1e-6))
            slope = np.nan_to_num((above - below) / 2e-6)
        left, right = (np.inf if side < 0 else side for side in case.options.window)
        hidden = (column < diagonal - left) | (column > diagonal + right) | (tensors.get("mask", 0) != 0)
        return np.where(hidden, -np.inf, scores), slope

    def _dropout(self, index: int, shape: tuple[int, ...]) -> Any:
        rate = self.case.options.dropout
        if not rate:
            return 1.0
        head, row, column = np.indices(shape, np.int32)
        words = philox((column // 8, row, head, head * 0 + index), tuple(self.inputs["seed"][:, None]))
        noise = np.choose(column % 8 // 2, words) >> (column % 2 * 16) & 0xFFFF
        return (noise >= round(rate * 2**16)) / (1 - rate)

    def _sequence(self, index: int) -> Arrays:
        """Results as [heads, tokens, ...], and the gradient of the bias as `ds`."""
        (heads, kv_heads), options = self.case.heads, self.case.options
        q, k, v, dout = (self.parts[name][index].swapaxes(0, 1) for name in ("q", "k", "v", "dout"))
        k, v = (np.repeat(x, heads // kv_heads, 0) for x in (k, v))
        scale = q.shape[2] ** -0.5 if options.scale is None else options.scale
        scores, slope = self._scores(index, q @ k.swapaxes(1, 2), scale)
        sink = np.exp(self.inputs["sink"].astype(float))[:, None] if "sink" in self.inputs else 0.0
        denominator = np.exp(scores).sum(2) + sink
        p, kept = np.nan_to_num(np.exp(scores) / denominator[..., None]), self._dropout(index, scores.shape)
        dp = dout @ v.swapaxes(1, 2) * kept
        ds = p * (dp - (p * dp).sum(2, keepdims=True)) * slope
        shared = {"dk": ds.swapaxes(1, 2) @ q * scale, "dv": (p * kept).swapaxes(1, 2) @ dout}
        results = {name: x.reshape(kv_heads, heads // kv_heads, *x.shape[1:]).sum(1) for name, x in shared.items()}
        results |= {"out": p * kept @ v, "lse": np.log(denominator), "row_max": scores.max(2, initial=-np.inf)}
        results |= {"q_rounded": q, "k_rounded": k[:: heads // kv_heads], "v_rounded": v[:: heads // kv_heads]}
        results |= {"dq": ds @ k * scale, "dsink": -sink / denominator * (p * dp).sum(2)}
        return results | {"ds": ds * (scale if options.pre_scale_bias else 1)}

    def expected(self) -> Arrays:
        """Every result that the ops can give. `dbias` is [batch, heads, queries, keys]."""
        case, options = self.case, self.case.options
        with np.errstate(all="ignore"):
            sequences = [self._sequence(index) for index in range(len(case.keys))]
        results = {"dbias": np.zeros((len(case.keys), case.heads[0], max(case.queries), max(case.keys)))}
        for whole, sequence in zip(results["dbias"], sequences, strict=True):
            ds = sequence.pop("ds")
            whole[:, : ds.shape[1], : ds.shape[2]] = ds
        for name in sequences[0]:
            parts = [sequence[name].swapaxes(0, 1) for sequence in sequences]
            layout = options.kv_format if name.removeprefix("d")[0] in "kv" else options.q_format
            fill = -np.inf if name in ("lse", "row_max") else 0.0
            by_head = parts[0].ndim == 2 and layout != "thd"
            x = lay_out(parts, "bshd" if by_head else layout, case.gap, fill)
            results[name] = x.swapaxes(1, 2) if by_head else x
        return results
