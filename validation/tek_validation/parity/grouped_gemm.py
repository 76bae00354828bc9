"""Problems for the grouped GEMM, and a model of it that knows nothing of the grouped layout.

The model quantizes each group's matrices with the ungrouped cast, and multiplies their values in FP64.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tek_kernels import host
from tek_kernels.arrays import NUMPY
from tek_kernels.dequantize import DEQUANTIZE, Dequantize
from tek_kernels.grouped_gemm import GROUPED_GEMM, GroupedGemm
from tek_kernels.grouped_gemm.options import Form
from tek_kernels.grouped_quantize import GROUPED_QUANTIZE
from tek_kernels.plan import Op, round_up
from tek_kernels.quantize import QUANTIZE, Quantize
from tek_kernels.spec import QuantSpec
from tek_validation.evidence import Evidence
from tek_validation.parity import budgets
from tek_validation.parity.catalogue import nvfp4
from tek_validation.parity.compare import worst_line_error

Arrays = dict[str, np.ndarray]
_E4M3, _E5M2 = QuantSpec("current"), QuantSpec("current", "e5m2")
_RUNS, _SQUARES = QuantSpec("block", pow2=True), QuantSpec("block", square=True, pow2=True)
#: How x, the weights and the gradient are quantized.
SCHEMES: dict[str, tuple[Form, Form, Form]] = {
    "tensor": (_E4M3, _E4M3, _E5M2),
    "block": (_RUNS, _SQUARES, _RUNS),
    "block-runs": (QuantSpec("block"), QuantSpec("block"), QuantSpec("block", "e5m2")),
    "block-square-x": (_SQUARES, _RUNS, _RUNS),
    "mx": (QuantSpec("mx"), QuantSpec("mx"), QuantSpec("mx", "e5m2")),
    "mx-swizzled": (QuantSpec("mx", swizzled=True),) * 3,
    "nvfp4": (nvfp4(hadamard=True), nvfp4(square=True), nvfp4(hadamard=True)),
    "nvfp4-rows": (nvfp4(row_scaled=True), nvfp4(), nvfp4(row_scaled=True)),
    **{dtype: (dtype,) * 3 for dtype in ("bfloat16", "float16", "float32")},
}


@dataclass(frozen=True)
class Problem:
    """`extras` may hold "bias", "bias_scale", "out", "accumulate", "lists" (of weights or results) and "int64"."""

    scheme: str
    form: str
    dtype: str = "bfloat16"
    extras: tuple[str, ...] = ()
    splits: tuple[int, ...] = (133, 0, 1, 70)
    m: int = 225
    n: int = 136
    k: int = 264
    programs: int = 3  # so few that each takes several tiles

    @property
    def options(self) -> GroupedGemm:
        x, w, g = SCHEMES[self.scheme]
        a, b = {"forward": (x, w), "dgrad": (g, w), "wgrad": (g, x)}[self.form]
        fast, sizes = self.form == "forward" and self.scheme == "tensor", (len(self.splits), self.m, self.n, self.k)
        return GroupedGemm(self.form, a, b, *sizes, self.dtype, fast, "accumulate" in self.extras, self.programs)

    @property
    def groups(self) -> list[slice]:
        ends = np.minimum(np.cumsum([max(size, 0) for size in self.splits], dtype=object), self.m).tolist()
        return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    def draw(self) -> Arrays:
        """Before quantization. Groups and blocks differ in size, and the rows of no group are NaN."""
        rng, options, drawn = np.random.default_rng(self.m), self.options, {}
        for name, (form, _, shape) in options.operands.items():
            x = rng.standard_normal(shape, np.float32) * np.exp2(rng.uniform(-1, 1, (*shape[:-1], 1)))
            x *= np.exp2(np.arange(shape[-1]) // 32 % 3 + 2.0)  # clear of FP16's subnormals
            for group, rows in enumerate(self.groups):
                x[rows if len(shape) == 2 else group] *= 0.7 ** (group % 5)
            if len(shape) == 2:
                x[self.groups[-1].stop :] = np.nan
            drawn[name] = NUMPY.astype(x, form if isinstance(form, str) else "bfloat16")
        shapes = {"bias": (options.groups, options.shape[-1]), "bias_scale": (self.m,), "out": options.shape}
        for name, shape in shapes.items():
            if name in self.extras or (name == "out" and options.accumulate):
                drawn[name] = NUMPY.astype((1000 if len(shape) > 1 else 1) * rng.standard_normal(shape), self.dtype)
        return drawn

    def _copy(self, spec: QuantSpec, side: str, x: np.ndarray, splits: np.ndarray) -> Arrays:
        """With NaN in what the cast leaves unwritten."""
        given = {"splits": splits} if x.ndim == 2 else {}
        made = host.run_reference(GROUPED_QUANTIZE, Quantize(spec, side == "row", side == "col"), x=x, **given)
        copy = {name.removeprefix(f"{side}_"): np.array(values) for name, values in made.items()}
        if given:
            used = sum(round_up(rows.stop - rows.start, 128) for rows in self.groups)
            unwritten = np.s_[self.groups[-1].stop :] if side == "row" else np.s_[:, used // (1 + (spec.block == 16)) :]
            copy["data"][unwritten] = 0xFF
            if spec.scaling == "block":
                across = (side == "row") != spec.square
                first = used if side == "row" and not spec.square else used // 128
                (copy["scale"].T if across else copy["scale"])[first:] = np.nan
            elif spec.block and not spec.swizzled:
                copy["scale"][np.s_[used:] if side == "row" else np.s_[:, used // spec.block :]] = 0xFF
        return copy

    def inputs(self, drawn: Arrays) -> Arrays:
        inputs = {name: x for name, x in drawn.items() if name not in "ab"}
        inputs["splits"] = np.array(self.splits, "int64" if "int64" in self.extras else "int32")
        for name, (form, side, _) in self.options.operands.items():
            x = drawn[name]
            copy = {"data": x} if isinstance(form, str) else self._copy(form, side, x, inputs["splits"])
            inputs |= {f"{name}_{part}": values for part, values in copy.items()}
        if "lists" in self.extras:
            name = "out" if self.form == "wgrad" else "b_data"
            inputs |= {f"{name}.{group}": x for group, x in enumerate(inputs.pop(name))}
        return inputs

    def result(self, got: Arrays) -> np.ndarray:
        return got["out"] if "out" in got else np.stack([got[f"out.{group}"] for group in range(len(self.splits))])


def _values(form: Form, side: str, x: np.ndarray) -> np.ndarray:
    """One group's operand, with the summed dimension last and perhaps padded."""
    if isinstance(form, str):
        return (x if side == "row" else x.T).astype(np.float64)
    made = host.run_reference(QUANTIZE, Quantize(form, side == "row", side == "col"), x=x)
    copy = {name.removeprefix(f"{side}_"): values for name, values in made.items()}
    return host.run_reference(DEQUANTIZE, Dequantize(form), **copy)["values"][: x.shape[side == "col"]].astype(float)


def expect_product(evidence: Evidence, problem: Problem, drawn: Arrays, got: np.ndarray, arch: int) -> None:
    """Each group is within its own budget, and where nothing was multiplied the result is exact."""
    options, worst = problem.options, (0.0, 1.0)
    before = drawn["out"] if options.accumulate else np.zeros(options.shape, got.dtype)
    assert (got.shape, got.dtype.name) == (options.shape, options.dtype)
    untouched = np.ones(len(got), bool)
    narrow = isinstance(options.a, QuantSpec) and options.a.block in (0, 128) and arch >= 89
    for group, rows in enumerate(problem.groups):
        if rows.start == rows.stop or not got.size:
            continue
        a, b = (
            _values(form, side, drawn[name][rows if len(shape) == 2 else group])
            for name, (form, side, shape) in options.operands.items()
        )
        own = group if problem.form == "wgrad" else rows
        exact, added, untouched[own] = a @ b.T, before[own].astype(float), False
        size = np.maximum(np.sqrt(a**2 @ (b**2).T), np.abs(exact)) + np.abs(added)
        if "bias" in drawn:
            bias = drawn["bias"][group].astype(float) * drawn.get("bias_scale", np.ones(problem.m))[rows, None]
            added, size = added + bias, size + np.abs(bias)
        budget = budgets.gemm(a.shape[1], options.dtype, narrow=narrow, fast=options.fast)
        error = np.nan_to_num(worst_line_error(got[own], exact + added, size), nan=np.inf)
        worst = max(worst, (error, budget), key=lambda pair: pair[0] / pair[1])
    evidence.error("out", *worst)
    np.testing.assert_array_equal(got[untouched].astype(float), before[untouched].astype(float))


def ragged_calls() -> Iterator[tuple[Op, Any, Arrays]]:
    """For the sanitizer. Odd sides take the plain kernel, on Hopper too."""
    for problem in (
        Problem("tensor", "forward", extras=("bias", "bias_scale")),
        Problem("block", "dgrad"),
        Problem("block", "wgrad", "float32", ("accumulate", "lists")),
        Problem("bfloat16", "dgrad", extras=("lists",)),
        Problem("bfloat16", "wgrad", splits=(-5, 133, 2**31 - 1)),
        *(replace(Problem(scheme, "wgrad"), n=131, k=45) for scheme in ("nvfp4-rows", "float16")),
        Problem("block", "forward", extras=("bias", "bias_scale"), n=131, k=45, splits=(-5, 133, 2**31 - 1)),
    ):
        yield GROUPED_GEMM, problem.options, problem.inputs(problem.draw())
