"""RoPE problems, and an FP64 model of them that shares no code with the op."""

from typing import NamedTuple

import numpy as np

from tek_kernels.arrays import NUMPY
from tek_kernels.rope import Rope
from tek_validation.evidence import Evidence
from tek_validation.parity.budgets import ROUNDOFF

#: The absolute error of a sine or cosine: the GPU's own, 2^-20.9 within half a turn, and the reduction to that range.
_TRIGONOMETRY = 2.0**-20


class Problem(NamedTuple):
    options: Rope
    lengths: tuple[int, ...]  # of each sequence on this rank; all equal unless the format is thd
    rotary: tuple[int, ...]  # the rotated channels of q, and of k
    dtype: str = "bfloat16"
    shifted: bool = False

    @property
    def lead(self) -> tuple[int, ...]:
        batch, length = len(self.lengths), self.lengths[0]
        return {"sbhd": (length, batch), "bshd": (batch, length), "thd": (sum(self.lengths),)}[
            self.options.tensor_format
        ]

    def tables(self) -> dict[str, np.ndarray]:
        """Unrelated angles of every size up to a million, so that taking a wrong one always shows."""
        rng, cp_size = np.random.default_rng(1), self.options.cp_size
        tables: dict[str, np.ndarray] = {}
        for name, rotary in zip("qk", self.rotary, strict=False):
            shape = (max(self.lengths) * cp_size + 7, rotary)
            tables[f"{name}_freqs"] = (rng.uniform(-1, 1, shape) * 10 ** rng.uniform(0, 6, shape)).astype(np.float32)
        if tables and self.options.tensor_format == "thd":
            tables["cu_seqlens"] = (np.cumsum((0, *self.lengths)) * cp_size).astype(np.int32)
        if self.shifted:
            tables["start_positions"] = rng.integers(0, 8, len(self.lengths), np.int32)
        return tables

    def draw(self, *row: int) -> np.ndarray:
        values = np.random.default_rng(row).standard_normal((*self.lead, *row), np.float32)
        return NUMPY.astype(values, self.dtype)

    def packed(self) -> dict[str, np.ndarray]:
        return {"qkv": self.draw(self.options.packed_width)}

    def parts(self) -> dict[str, np.ndarray]:
        parts = {name: self.draw(part.heads, part.width) for name, part in self.options.parts.items()}
        return parts | ({"v": parts["v"][..., ::-1].copy()} if "v" in parts else {})  # not the same as k


def _positions(problem: Problem, starts: np.ndarray) -> np.ndarray:
    size, rank, rows = problem.options.cp_size, problem.options.cp_rank, []
    for length, start in zip(problem.lengths, starts, strict=True):
        chunks = np.array_split(start + np.arange(length * size), 2 * size)
        rows.append(np.concatenate((chunks[rank], chunks[-1 - rank])))
    if problem.options.tensor_format == "thd":
        return np.concatenate(rows)
    return np.stack(rows, int(problem.options.tensor_format == "sbhd"))


def _columns(options: Rope) -> dict[str, np.ndarray]:
    """The packed column of each [head, channel]."""
    heads, groups = options.heads, options.groups
    order = ("q" * (heads // groups) + "kv") * groups if options.grouped else "q" * heads + "k" * groups + "v" * groups
    columns: dict[str, list[range]] = {name: [] for name in order}
    end = 0
    for name in order:
        start, end = end, end + (options.value_width if name == "v" and options.value_width else options.width)
        columns[name].append(range(start, end))
    return {name: np.array(ranges) for name, ranges in columns.items()}


def _matrices(problem: Problem, tables: dict[str, np.ndarray], name: str, width: int) -> np.ndarray:
    """The [width, width] matrix that each token's heads are multiplied by."""
    matrices = np.tile(np.eye(width), (*problem.lead, 1, 1))
    if f"{name}_freqs" in tables:
        starts = tables.get("start_positions", np.zeros(len(problem.lengths), int))
        angles = tables[f"{name}_freqs"][_positions(problem, starts)].astype(np.float64)
        half = angles.shape[-1] // 2
        for pair in range(half):
            i, j = (2 * pair, 2 * pair + 1) if problem.options.interleaved else (pair, pair + half)
            matrices[..., i, i], matrices[..., i, j] = np.cos(angles[..., i]), -np.sin(angles[..., i])
            matrices[..., j, i], matrices[..., j, j] = np.sin(angles[..., j]), np.cos(angles[..., j])
    return matrices


def model(problem: Problem, tables: dict[str, np.ndarray], given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """q, k and v if given `qkv`, and otherwise the transposed map."""
    results = {} if "qkv" in given else {"qkv": np.zeros((*problem.lead, problem.options.packed_width))}
    for name, columns in _columns(problem.options).items():
        matrices = _matrices(problem, tables, name, columns.shape[1])
        if "qkv" in given:
            results[name] = given["qkv"][..., columns].astype(np.float64) @ matrices.swapaxes(-1, -2)
        else:
            results["qkv"][..., columns] = given[name].astype(np.float64) @ matrices
    return results


def expect_rotated(evidence: Evidence, name: str, got: np.ndarray, want: np.ndarray) -> None:
    """Each element is the sum of two products, rounded once to its type. No input is far above the largest output."""
    if got.shape != want.shape:
        raise AssertionError(f"{name}: got the shape {got.shape}, expected {want.shape}")
    largest = np.abs(want).max(initial=1e-30)
    excess = np.abs(got.astype(np.float64) - want) - ROUNDOFF[got.dtype.name] * np.abs(want)
    evidence.error(name, excess.max(initial=0) / largest, 2 * (_TRIGONOMETRY + ROUNDOFF["float32"]))
