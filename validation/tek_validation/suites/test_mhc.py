"""The mHC ops and latent attention's RoPE against FP64, on each target."""

import math

import numpy as np
import pytest

from tek_kernels import host
from tek_kernels.hardware import ARCHITECTURES
from tek_kernels.mhc import PROJECTION, SINKHORN, Mix
from tek_kernels.mla import MLA_ROPE, Latent
from tek_kernels.quantize import QUANTIZE, Output
from tek_validation.parity import budgets, hyper
from tek_validation.parity.catalogue import NO_SLOW_FALLBACK
from tek_validation.parity.compare import expect_identical, relative_error
from tek_validation.suites.test_compile import expect_builds

pytestmark = [pytest.mark.full, NO_SLOW_FALLBACK]
PYTORCH = pytest.mark.parametrize("frontend", ["pytorch"], indirect=True)
TARGETS = pytest.mark.parametrize("target", ["interpreter", "pytorch"], indirect=True)

#: Tokens, width, type, whether the optional inputs are given, and whether products are exact.
CASES = {
    "plain": (19, 256, "bfloat16", False, False),
    "options-odd": (37, 1043, "bfloat16", True, False),
    "exact": (21, 64, "bfloat16", True, True),
    "float32": (21, 40, "float32", True, True),
    "float16": (5, 33, "float16", False, False),
}
#: Tensor cores cut TF32 operands off after 10 bits. Sinkhorn's 40 steps each round about once.
TF32, STEPS = 2.0**-10, 40
#: [positions, batch, heads, width], and the rotated channels.
ROPES = {"deepseek": ((35, 2, 2, 192), 64), "odd": ((7, 3, 5, 22), 6), "whole": ((9, 1, 3, 32), 32)}


def expect_call(evidence, target, call):
    for backward in (False, True):
        inputs = call.inputs(backward)
        got, want = target.run(call.op, call.options, **inputs), call.expected(inputs)
        assert got.keys() == want.keys()
        depth = max(max(array.shape) for array in call.arrays.values())
        arithmetic = budgets.accumulation(depth, narrow=False) + 2 * TF32 * (
            call.op is PROJECTION and not call.options.exact
        )
        for name, x in got.items():
            rounding = budgets.elementwise(x.dtype.name) * (math.sqrt(STEPS) if call.op is SINKHORN else 2)
            evidence.error(name, relative_error(x, want[name]), arithmetic + rounding)


@TARGETS
@pytest.mark.parametrize("name", ["projection", "scale", "sinkhorn", "aggregate", "expand"])
@pytest.mark.parametrize("case", CASES)
def test_op(target, case, name, evidence):
    expect_call(evidence, target, hyper.mixing_calls(*CASES[case])[name])


@TARGETS
@pytest.mark.parametrize("name, tokens", [("projection", 1100), ("scale", 8300)])
def test_sums_over_many_tokens(target, name, tokens, evidence):
    if target.slow and name == "scale":
        evidence.not_applicable("the interpreter would take a minute")
    expect_call(evidence, target, hyper.mixing_calls(tokens, 16, "bfloat16", True)[name])


@TARGETS
def test_sinkhorn_takes_logits_whose_exponentials_overflow(target, evidence):
    res = hyper.draw(hyper.mixing_calls(9, 1, "float32", False)["sinkhorn"].arrays)["res"] * 60
    got, want = target.run(SINKHORN, Mix(), res=res)["out"], hyper.FORMULAS[SINKHORN](res.astype(float))["out"]
    evidence.error("out", relative_error(got, want), STEPS * np.abs(res).max() * budgets.ROUNDOFF["float32"])


@TARGETS
@pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])
@pytest.mark.parametrize("name", ROPES)
def test_latent_rope(target, name, transposed, evidence):
    """Its copies are those that a cast of its plain result gives."""
    inputs = hyper.draw(hyper.rope_arrays(*ROPES[name]))
    got = target.run(MLA_ROPE, Latent(transposed, Output(hyper.MXFP8.quantize)), **inputs)
    out = got.pop("out")
    want = hyper.rotated(inputs, transposed).reshape(out.shape)
    evidence.error("out", relative_error(out, want), budgets.elementwise("bfloat16"))
    expect_identical(evidence, "copies", got, host.run_reference(QUANTIZE, hyper.MXFP8.quantize, x=out))


@PYTORCH
@pytest.mark.gpu
@pytest.mark.usefixtures("in_turn")
def test_beyond_32_bit_offsets(frontend, evidence):
    """A prime number of distinct tokens, over and over, so that an offset which wraps around finds other values."""
    few, width = 13, 4096

    def expect_last(name, op, options, inputs, by_token, compared):
        copies = 2**31 // inputs["x"].size + 2
        given = {key: frontend.put(x) for key, x in inputs.items()}
        small = frontend.launch(op, options, **given)
        large = {key: x.repeat(copies, *[1] * (x.dim() - 1)) if key in by_token else x for key, x in given.items()}
        large = frontend.launch(op, options, **large)
        got = {key: frontend.get(large[key][-len(small[key]) :]) for key in compared(small)}
        expect_identical(evidence, name, got, {key: frontend.get(small[key]) for key in got})

    for name, call in hyper.mixing_calls(few, width, "bfloat16", False).items():
        for backward in (False, True) if "x" in call.arrays else ():
            inputs = call.inputs(backward)
            expect_last(name, call.op, call.options, inputs, inputs.keys() - {"phi"}, lambda r: r.keys() - {"dphi"})
    inputs = hyper.draw(hyper.rope_arrays((few, 1, 128, 192), 64))
    expect_last("rope", MLA_ROPE, Latent(False, hyper.MXFP8), inputs, inputs, lambda _: ("row_data", "row_scale"))
    expect_last("transposed rope", MLA_ROPE, Latent(True, Output()), inputs, inputs, list)


@pytest.mark.parametrize("arch", ARCHITECTURES, ids="sm_{}".format)
def test_builds(arch, evidence):
    """The resource gate builds the rest."""
    call = hyper.mixing_calls(64, 1024, "float32", True, True)["projection"]
    for backward in (False, True):
        expect_builds(evidence, arch, call.op, call.options, call.shapes(backward))
    expect_builds(evidence, arch, MLA_ROPE, Latent(True, hyper.MXFP8), hyper.rope_arrays(*ROPES["deepseek"]))
