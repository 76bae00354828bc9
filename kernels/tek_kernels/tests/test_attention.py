"""The attention ops' plans, and what they refuse."""

from dataclasses import replace

import numpy as np
import pytest

from tek_kernels import host
from tek_kernels.attention import ATTENTION, ATTENTION_BACKWARD, Attention, reference
from tek_kernels.attention.expression import GRAD, ROW, SCORE, Expr, apply, constant, gradient, lower, tensor
from tek_kernels.compiler import variant_of
from tek_kernels.plan import Array

THD = Attention("thd", "thd", window=(-1, 0))


def arrays(*tokens, sizes=(128, 128), dtype="bfloat16"):
    shapes = {"q": (8, sizes[0]), "k": (2, sizes[0]), "v": (2, sizes[1])}
    return {name: Array((*tokens, *shape), dtype) for name, shape in shapes.items()}


def packed(tokens, sequences, **keywords):
    return arrays(tokens, **keywords) | dict.fromkeys(
        ("cu_seqlens_q", "cu_seqlens_kv"), Array((sequences + 1,), "int32")
    )


def plans(options, inputs):
    forward = ATTENTION.plan(options, inputs, 90)
    return forward, ATTENTION_BACKWARD.plan(options, {**inputs, **forward.outputs, "dout": forward.outputs["out"]}, 90)


@pytest.mark.parametrize("fp8, rate", [(False, 0), (False, 0.1), (True, 0.1)])
def test_lengths_windows_scales_and_rates_compile_nothing(fp8, rate):
    def variants(tokens, sequences, **changes):
        inputs = packed(tokens, sequences) | {"seed": Array((2,), "int32")}
        both = plans(replace(THD, fp8=fp8, **changes), inputs)
        return [variant_of(plan, launch, 90) for plan in both for launch in plan.launches]

    first = variants(4096, 4, dropout=rate)
    assert first == variants(1, 1, dropout=5 * rate, scale=0.3) == variants(99_999, 777, dropout=rate, window=(17, -1))


@pytest.mark.parametrize(
    "options, sizes, bias",
    [(THD, (192, 128), False), (replace(THD, window=(1023, 0), fp8=True), (256, 256), False), (THD, (64, 64), True)],
)
def test_memory_and_programs_follow_the_tokens(options, sizes, bias):
    def cost(tokens):
        inputs = packed(tokens, 50, sizes=sizes) | ({"bias": Array((1, 1, 1, tokens), "float32")} if bias else {})
        both = plans(replace(options, bias_grad=bias), inputs)
        memory = sum(x.nbytes for plan in both for x in plan.arrays.values())
        return np.array([memory, sum(launch.grid for plan in both for launch in plan.launches)])

    assert (cost(2**20) <= 16 * cost(2**16)).all()


@pytest.mark.parametrize("rows", [11, 1])
def test_the_reference_gives_the_same_in_bands(monkeypatch, rows):
    rng = np.random.default_rng(0)
    inputs = {name: rng.normal(size=x.shape).astype("float32") for name, x in arrays(2, 11, sizes=(4, 6)).items()}
    inputs |= {"bias": rng.normal(size=(8, rows, 11)).astype("float32"), "seed": np.int32([1, 2])}
    options = Attention(window=(3, 1), dropout=0.2, bias_grad=True)

    def results():
        saved = host.run_reference(ATTENTION, options, **inputs)
        return saved | host.run_reference(ATTENTION_BACKWARD, options, **inputs, **saved, dout=saved["out"])

    whole = results()
    monkeypatch.setattr(reference, "_BAND", 2 * 8 * 11 * 3)
    for name, x in results().items():
        np.testing.assert_allclose(x, whole[name], atol=1e-5)


def test_expressions_share_their_parts_and_promote_their_types():
    shifted = SCORE + ROW
    steps = lower(shifted * shifted, {})
    assert [(step.op, step.kind) for step in steps[1:]] == [
        ("row", "int"),
        *((op, "float") for op in ("float", "add", "mul")),
    ]
    assert constant(1) != constant(1.0) != constant(True) and constant(float("nan")) == constant(float("nan"))
    assert gradient(shifted) == GRAD and gradient(apply("floor", SCORE) + ROW) is None
    with pytest.raises(ValueError, match="op is 'gamma'; accepted: "):
        Expr("gamma", (SCORE,))


@pytest.mark.parametrize(
    "options, changes, message",
    [
        (Attention(), {"q": Array((2, 9, 8, 128), "int32")}, "q is int32"),
        (Attention(), {"q": Array((2, 9, 7, 128), "bfloat16")}, "k is .* divides 7"),
        (Attention(), {"v": Array((2, 8, 2, 128), "bfloat16")}, r"v is .*accepted: bfloat16\[2, 9, 2, 128\]"),
        (Attention(), {"bias": Array((3, 1, 9, 9), "float32")}, r"bias is .* broadcasts to \[2, 8, 9, 9\]"),
        (Attention(), {"mask": Array((9, 9), "float32")}, "mask is float32"),
        (Attention(), {"lengths_q": Array((2,), "int64")}, r"lengths_q is int64\[2\]; accepted: int32\[2\]"),
        (Attention(), {"page_table": Array((2, 1), "int32")}, "page_table is .*accepted: nothing"),
        (Attention(), arrays(2, 9, sizes=(520, 64)), "head sizes are 520 and 64; accepted: up to 512"),
        (Attention(), arrays(1, 2**29 + 1), "q is .* up to 536870912 tokens"),
        (Attention(dropout=0.1), {}, "seed is missing"),
        (Attention(bias_grad=True), {}, "bias is missing"),
        (Attention(score_mod=SCORE + tensor("t0")), {}, "t0 is missing"),
        (Attention(strides=(("q", (1, 2, 18, 144)),)), {}, "q has strides"),
        (THD, arrays(9), "cu_seqlens_q is missing"),
    ],
)
def test_bad_inputs_are_named(options, changes, message):
    with pytest.raises(ValueError, match=message):
        plans(options, arrays(2, 9) | changes)


@pytest.mark.parametrize("name, value", [("q_format", "paged"), ("window", (-2, 0)), ("dropout", 2), ("scale", np.inf)])
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name} is .*; accepted: "):
        Attention(**{name: value})
