"""The cases that the attention ops are checked on, and the check."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tek_kernels import host
from tek_kernels.attention import ATTENTION, ATTENTION_BACKWARD, Attention
from tek_kernels.attention.expression import (
    BATCH,
    COLUMN,
    COLUMNS,
    HEAD,
    ROW,
    ROWS,
    SCORE,
    Expr,
    apply,
    substitute,
    tensor,
)
from tek_kernels.plan import Array, Op
from tek_kernels.spec import QuantSpec
from tek_validation.evidence import Evidence
from tek_validation.parity import budgets
from tek_validation.parity.compare import differing, relative_error
from tek_validation.parity.flash_model import Arrays, Case, Problem
from tek_validation.parity.targets import Target

CAUSAL, THD = Attention(window=(-1, 0)), Attention("thd", "thd", window=(-1, 0))
SINK = (("sink", "h"),)
RAGGED = (150, 0, 1, 67)

_CAPPED = apply(
    "where",
    apply("or", apply("eq", apply("mod", ROW + HEAD, 3), tensor("ids")), apply("gt", COLUMN, 20 + BATCH)),
    2 * apply("tanh", SCORE / 2) * tensor("gain") + apply("pow", apply("min", SCORE, 1.5), 2) / 4,
    -math.inf,
)


def _capped(s: np.ndarray, tensors: Arrays, batch: int, head: Any, row: Any, column: Any) -> np.ndarray:
    seen = ((row + head) % 3 == tensors["ids"]) | (column > 20 + batch)
    return np.where(seen, 2 * np.tanh(s / 2) * tensors["gain"] + np.minimum(s, 1.5) ** 2 / 4, -np.inf)


#: With `_CAPPED`, these use every operation. Each is given an argument between 1 and 2, as NumPy spells it.
_TERMS: dict[Expr, Callable[[np.ndarray], np.ndarray]] = {
    **{apply(op, SCORE): getattr(np, op) for op in ("exp", "log", "sqrt", "sin", "cos")},
    apply("erf", SCORE - 1.5): lambda x: np.vectorize(math.erf)(x - 1.5),
    apply("abs", -SCORE) / apply("max", SCORE + 1, 2.5): lambda x: x / np.maximum(x + 1, 2.5),
    apply("pow", 1.5, SCORE) + apply("pow", -SCORE, 3) / 8: lambda x: 1.5**x - x**3 / 8,
    apply("mod", -SCORE - 3, 3.5) + apply("tanh", SCORE / 16): lambda x: 0.5 - x + np.tanh(x / 16),
    SCORE * (apply("floor", SCORE) + apply("ceil", SCORE) + apply("int", -SCORE)) / 4: lambda x: x / 2,
    SCORE * apply("and", apply("not", apply("lt", SCORE, 0)), apply("ne", ROWS, COLUMNS)): lambda x: x,
}
_EVERY_OP = substitute(sum(_TERMS, -SCORE), SCORE, 1.5 + apply("sin", SCORE) * 0.45)


def _every_op(s: np.ndarray, *_: Any) -> np.ndarray:
    x = 1.5 + np.sin(s) * 0.45
    return sum((term(x) for term in _TERMS.values()), -x)


def _biased(axes: str, options: Attention = CAUSAL, **changes: Any) -> Case:
    return replace(Case(replace(options, bias_grad=True), (80, 80), (96, 96), extras=(("bias", axes),)), **changes)


CASES = {
    "thd-sink": Case(replace(THD, window=(40, 0), max_logit=True), (70, 0, 3), (70, 0, 3), gap=3, extras=SINK),
    "causal": Case(CAUSAL, (300,), (300,), heads=(4, 2), sizes=(128, 128)),
    "sbhd-fp16": Case(Attention("sbhd", "sbhd", max_logit=True), (128, 128), (140, 140), "float16", sizes=(64, 64)),
    "padding-fp32": Case(Attention(scale=0.3), (70, 9, 0, 5), (33, 80, 4, 0), "float32", sizes=(24, 40)),
    "bottom-right": Case(Attention(window=(50, 0), bottom_right=True), (140, 20), (90, 200), sizes=(80, 80)),
    "two-sided-window": Case(Attention(window=(3, 70), scale=-0.2), (200,), (110,), sizes=(13, 7)),
    "many-heads": Case(CAUSAL, (70, 70, 70), (70, 70, 70), heads=(7, 7)),
    "thd-192-128": Case(THD, RAGGED, RAGGED, sizes=(192, 128)),
    "thd-256-window": Case(replace(THD, window=(31, 0)), RAGGED, RAGGED, sizes=(256, 256)),
    "thd-cross": Case(replace(THD, bottom_right=True), RAGGED, (20, 7, 0, 160), "float16", gap=70),
    "512": Case(CAUSAL, (40,), (40,), sizes=(512, 320)),
    "256-fp32": Case(CAUSAL, (40,), (40,), "float32", sizes=(256, 256)),
    "tf32": Case(replace(CAUSAL, tf32=True), (70,), (70,), "float32"),
    "alibi": Case(replace(CAUSAL, bottom_right=True), (40, 70), (90, 70), extras=(("slopes", "bh"),)),
    "mask": Case(Attention(), (70, 70), (96, 96), extras=(("mask", "b1qk"), ("slopes", "h"))),
    "bias-1hss": _biased("1hqk"),
    "bias-b1ss-pre-scale": _biased("b1qk", Attention(pre_scale_bias=True), dtype="float32"),
    "bias-128": _biased("1hqk", sizes=(128, 128), queries=(80,), keys=(96,)),
    "bias-bhss": _biased("bhqk", queries=(70, 31), keys=(45, 75)),
    "bias-11ss-thd": _biased("11qk", THD, queries=(70, 31), keys=(45, 75), gap=2),
    "bias-111s": _biased("111k", Attention(dropout=0.1)),
    "dropout": Case(replace(THD, dropout=0.3), RAGGED, RAGGED, sizes=(64, 64), extras=SINK),
    "paged": Case(Attention("thd", "paged", window=(-1, 0), bottom_right=True), (1, 70, 0), (150, 70, 9), gap=1),
    "score-mod": _biased(
        "1hqk", Attention(score_mod=_CAPPED), extras=(("bias", "1hqk"), ("ids", "b11k"), ("gain", "hq1")), mod=_capped
    ),
    "every-op": Case(Attention(score_mod=_EVERY_OP), (20,), (30,), "float32", mod=_every_op),
    "fp8": Case(replace(CAUSAL, fp8=True, rounded=True, max_logit=True), (300,), (300,), sizes=(128, 128)),
    "fp8-thd-sink": Case(replace(THD, fp8=True, rounded=True), RAGGED, RAGGED, sizes=(64, 96), gap=5, extras=SINK),
    "fp8-192-128": Case(replace(CAUSAL, fp8=True), (150, 40), (150, 40), "float16", sizes=(192, 128)),
    "fp8-bias-dropout": _biased("1hqk", Attention(fp8=True, dropout=0.1)),
}
#: Several times the tiles that a GPU runs at once, so that a program which stays takes empty, short and long ones.
_CROWDED = Case(
    replace(THD, window=(200, 0), bottom_right=True, max_logit=True, longest=(520, 520)),
    (300, 0, 1, 150, 520, 64),
    (400, 5, 0, 100, 520, 64),
    heads=(24, 2),
    sizes=(128, 112),
    gap=130,
    extras=SINK,
)
LARGE_CASES = {
    "crowded": _CROWDED,
    "crowded-fp8": replace(_CROWDED, options=replace(_CROWDED.options, fp8=True, rounded=True)),
    "crowded-fp16": Case(Attention("sbhd", "sbhd"), (260, 9, 130), (260, 300, 1), "float16", (48, 48), (104, 128)),
}


def _roundoff(case: Case) -> float:
    """Of the arithmetic that is not FP8: a probability and a result are each rounded, and `out` on its way to δ."""
    # exp multiplies the error of a score, a sum as deep as a head, by that score's size, which is a few units.
    summed = 4 * budgets.accumulation(max(*case.sizes, *case.keys), narrow=case.options.fp8)
    # The tensor cores truncate each of a TF32 score's two operands to 10 bits, and those of the next product too.
    return summed + 2 * budgets.ROUNDOFF[case.dtype] + 4 * 2.0**-10 * case.options.tf32


def budget(case: Case) -> float:
    """FP8 rounds five operands independently: q, k, v, the probabilities and dout."""
    return _roundoff(case) + case.options.fp8 * math.sqrt(5) * budgets.quantization(QuantSpec("current"))


def run_both(target: Target, options: Attention, inputs: Arrays, dout: np.ndarray) -> Arrays:
    results = target.run(ATTENTION, options, **inputs)
    if options.kv_format == "paged":
        return results
    return results | target.run(
        ATTENTION_BACKWARD, options, **inputs, out=results["out"], lse=results["lse"], dout=dout
    )


def _expect_close(evidence: Evidence, name: str, got: np.ndarray, want: np.ndarray, allowed: float) -> None:
    """Where padding and hidden rows should give 0 or -inf, nothing else will do."""
    got, want = got.astype(float), want.astype(float)
    empty = np.isinf(want) | (name.startswith(("out", "q_", "k_", "v_")) & (want == 0).all(-1, keepdims=True))
    assert (got[empty] == want[empty]).all(), f"{name} has values where nothing is seen"
    evidence.error(name, relative_error(got[~empty], want[~empty]), allowed)


def expect_attention(evidence: Evidence, target: Target, case: Case) -> Arrays:
    problem = Problem(case)
    got, want = run_both(target, case.options, problem.inputs, problem.dout), problem.expected()
    if "dbias" in got:
        shared = tuple(axis for axis, size in enumerate(got["dbias"].shape) if size == 1)
        want["dbias"] = want["dbias"].sum(shared, keepdims=True)
    for name, x in got.items():
        _expect_close(evidence, name, x, want[name], budget(case))
    if case.options.fp8:
        # Only `out` depends on how the tiles fall. The rest must show the reference's FP8 operands.
        given = {**problem.inputs, "out": got["out"], "lse": got["lse"], "dout": problem.dout}
        rounded = host.run_reference(ATTENTION_BACKWARD, case.options, **given)
        rounded |= host.run_reference(ATTENTION, case.options, **problem.inputs)
        del rounded["out"]
        for name, x in rounded.items():
            _expect_close(evidence, f"{name} against the reference", got[name], x, _roundoff(case))
    return got


def expect_repeatable(evidence: Evidence, target: Target, case: Case) -> None:
    problem = Problem(case)
    first, *later = (run_both(target, case.options, problem.inputs, problem.dout) for _ in range(3))
    evidence.error("elements that differ", sum(differing(x[key], first[key]).sum() for x in later for key in first), 0)


def calls_of(case: Case) -> list[tuple[Op, dict[str, Array]]]:
    """The ops that a case runs, each with the shapes of its inputs."""
    inputs = host.describe(Problem(case).inputs)
    outputs = ATTENTION.plan(case.options, inputs, 0).outputs
    saved = {"out": outputs["out"], "lse": outputs["lse"], "dout": outputs["out"]}
    return [(ATTENTION, inputs), (ATTENTION_BACKWARD, inputs | saved)][: 1 + (case.options.kv_format != "paged")]
