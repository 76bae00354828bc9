"""The softmax and its gradient against FP64: the op on each target, and JAX's function."""

import numpy as np
import pytest

from tek_kernels import host
from tek_kernels.arrays import NUMPY
from tek_kernels.hardware import ARCHITECTURES
from tek_kernels.plan import Array
from tek_kernels.softmax import SOFTMAX, Softmax
from tek_validation.parity import budgets
from tek_validation.parity.catalogue import NO_SLOW_FALLBACK
from tek_validation.parity.compare import expect_identical, relative_error
from tek_validation.suites.test_compile import expect_builds

pytestmark = [pytest.mark.full, NO_SLOW_FALLBACK]
JAX = pytest.mark.parametrize("frontend", ["jax"], indirect=True)

SCALE = 0.7
#: The logits' shape and type, the mask's first three sizes or None, and whether it is causal.
CASES = {
    "plain": ((2, 3, 5, 64), "bfloat16", None, False),
    "odd-mask": ((2, 3, 7, 37), "float16", (2, 1, 7), False),
    "mask-by-head": ((2, 3, 7, 208), "float32", (1, 3, 1), False),
    "causal": ((1, 2, 80, 80), "bfloat16", None, True),
    "causal-odd": ((2, 1, 21, 150), "float32", None, True),
    "causal-rows-in-a-warp": ((1, 1, 401, 400), "bfloat16", None, True),
    "causal-a-warp-to-a-row": ((1, 1, 1040, 1040), "float16", None, True),
    "long": ((1, 1, 2, 16400), "bfloat16", (1, 1, 2), False),
}
#: With those above, every width that has fewer warps, and the first that has not. Too slow for the interpreter.
WIDE_CAUSAL = {
    f"{keys}-{dtype}": ((1, 1, keys, keys), dtype, None, True)
    for keys, dtype in (
        (1024, "float32"),
        (2048, "bfloat16"),
        (4096, "float16"),
        (4112, "float32"),
        (8192, "bfloat16"),
        (8208, "bfloat16"),
    )
}


def problem(name):
    """The op's options and inputs, a gradient, and both results."""
    (shape, dtype, mask_shape, causal), rng = (CASES | WIDE_CAUSAL)[name], np.random.default_rng(0)
    x, grad = (rng.normal(size=(2, *shape)) * 2).astype(NUMPY.dtype(dtype))
    inputs, hidden = {"x": x}, ~np.tri(*shape[2:], dtype=bool) & causal
    if mask_shape:
        inputs["mask"] = hidden = rng.random((*mask_shape, shape[3])) < 0.4
        hidden[0, 0, 0] = True
    weights = np.where(hidden, 0, np.exp(x.astype(float) * SCALE))
    p, dp = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300), grad.astype(float)
    return Softmax(SCALE, causal), inputs, grad, (p, SCALE * p * (dp - (p * dp).sum(-1, keepdims=True)))


def allowed(dtype):
    """The gradient reads the rounded result. An exponential's argument is up to 16."""
    return 2 * budgets.ROUNDOFF[dtype] + 32 * budgets.ROUNDOFF["float32"]


def expect_close(evidence, got, want, dtype):
    for key, x, y in zip(("out", "dlogits"), got, want, strict=True):
        assert x.dtype.name == dtype and not x[want[0] == 0].any()
        evidence.error(key, relative_error(x, y), allowed(dtype))


@pytest.mark.parametrize("name", CASES)
def test_op(target, name, evidence):
    options, inputs, grad, want = problem(name)
    out = target.run(SOFTMAX, options, **inputs)["out"]
    expect_close(evidence, (out, target.run(SOFTMAX, options, x=out, grad=grad)["out"]), want, CASES[name][1])


@pytest.mark.gpu
@pytest.mark.parametrize("name", WIDE_CAUSAL)
def test_wide_causal(frontend, name, evidence):
    """Row by row too, since the short rows at the top hold most of the norm."""
    frontend.require_gpu()
    (options, inputs, grad, want), dtype = problem(name), WIDE_CAUSAL[name][1]
    out = frontend.run(SOFTMAX, options, **inputs)["out"]
    expect_close(evidence, (out, frontend.run(SOFTMAX, options, x=out, grad=grad)["out"]), want, dtype)
    evidence.error("the worst row", max(map(relative_error, out[0, 0], want[0][0, 0])), allowed(dtype))


def test_a_nonfinite_logit_spoils_its_own_row_unless_it_is_hidden(target):
    x, mask = np.zeros((1, 1, 4, 208), np.float32), np.zeros((1, 1, 4, 208), bool)
    x[0, 0, :, 100], mask[0, 0, 3, 100] = (np.nan, np.inf, -np.inf, np.nan), True
    out = target.run(SOFTMAX, Softmax(), x=x, mask=mask)["out"]
    assert list(np.isnan(out).any(-1).ravel()) == [True, True, False, False]


@JAX
@pytest.mark.parametrize("name", ["plain", "odd-mask", "causal"])
def test_function(frontend, name, evidence):
    import jax

    from tek.jax.softmax import SoftmaxFusionType, softmax

    options, inputs, grad, want = problem(name)
    kind = "scaled_upper_triang_masked" if options.causal else "scaled_masked" if "mask" in inputs else "scaled"

    @jax.jit
    def passes(inputs, grad):
        out, backward = jax.vjp(lambda x: softmax(x, inputs.get("mask"), SCALE, SoftmaxFusionType(kind)), inputs["x"])
        return out, *backward(grad)

    expect_close(evidence, map(frontend.get, passes(*jax.tree.map(frontend.put, (inputs, grad)))), want, CASES[name][1])
    frontend.expect_kernel(SOFTMAX, options.label)


@JAX
@pytest.mark.gpu
@pytest.mark.usefixtures("in_turn")
def test_beyond_32_bit_offsets(frontend, evidence):
    """A prime number of distinct rows, over and over, so that an offset which wraps around finds other values."""
    import jax

    from tek.jax.runner import run

    few, options = frontend.put(problem("causal")[1]["x"][:, :1, :13, :64]), Softmax(SCALE)

    def last(few, copies):
        return run(SOFTMAX, options, x=jax.numpy.tile(few, (copies, 1, 1, 1)))["out"][-1]

    got, want = (frontend.get(jax.jit(last, static_argnums=1)(few, n)) for n in (2**31 // few.size + 2, 1))
    expect_identical(evidence, "the last rows", {"out": got}, {"out": want})


@pytest.mark.parametrize("arch", ARCHITECTURES, ids="sm_{}".format)
def test_builds(arch, evidence):
    for name in ("causal", "long"):
        options, inputs, grad, _ = problem(name)
        expect_builds(evidence, arch, SOFTMAX, options, host.describe(inputs))
    x = Array(grad.shape, "bfloat16")
    expect_builds(evidence, arch, SOFTMAX, options, {"x": x, "grad": x})
