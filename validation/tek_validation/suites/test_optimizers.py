"""Rung 1 for the multi-tensor ops: the reference's bits, and Adam's reference against the textbook in FP64."""

import numpy as np
import pytest

from tek_kernels import host
from tek_kernels.hardware import ARCHITECTURES
from tek_kernels.multi_tensor import ADAM, L2NORM
from tek_kernels.multi_tensor.lists import gathered
from tek_validation.parity import budgets
from tek_validation.parity.catalogue import NO_SLOW_FALLBACK, case
from tek_validation.parity.compare import expect_identical, relative_error
from tek_validation.parity.optimizers import CALLS
from tek_validation.suites.test_compile import expect_builds

pytestmark = NO_SLOW_FALLBACK

QUICK = ("adam-master", "l2norm")
#: JAX's optimizers are Optax's.
TARGETS = pytest.mark.parametrize("target", ["interpreter", "pytorch"], indirect=True)


def run(target, call, inputs):
    """Every input afterwards, so that one which should have been left alone shows, and the outputs."""
    if target.name == "interpreter":
        return inputs | target.run(call.op, call.options, **inputs)
    from tek.pytorch.optimizers.lists import Call

    tensors = {name: target.put(x) for name, x in inputs.items()}
    lists, singles = gathered(tensors)
    (outputs,) = Call(call.op, call.options, lists, **singles).run()
    target.expect_kernel(call.op, call.options.label)
    return {name: target.get(x) for name, x in (tensors | outputs).items()}


def expect_reference(evidence, target, call, inputs):
    got, want = run(target, call, inputs), inputs | host.run_reference(call.op, call.options, **inputs)
    for name in ("total", "norms") if call.op is L2NORM else ():
        found, wanted = got.pop(name), want.pop(name)
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(found[~finite], wanted[~finite])
        # A sum of n terms errs by about √n roundings, and the root halves that.
        budget = budgets.summation(round(sum(call.sizes) ** 0.5))
        errors = np.abs(found[finite] - wanted[finite]) / np.maximum(wanted[finite], 1e-30)
        evidence.error(name, errors.max(initial=0), budget)
    expect_identical(evidence, "lists", got, want)


@TARGETS
@pytest.mark.parametrize("call", [case(name, call, quick=name in QUICK) for name, call in CALLS.items()])
def test_lists(target, call, evidence):
    expect_reference(evidence, target, call, call.inputs())


@pytest.mark.full
@TARGETS
@pytest.mark.parametrize("value", [np.nan, np.inf, 0.0, 1e-22])
@pytest.mark.parametrize("name", ["adam-remainders", "adam-scaled", "adam-e4m3", "sgd-momentum", "scale", "l2norm"])
def test_extremes(target, name, value, evidence):
    """One value that is not finite, or a whole tensor of zeros or of values whose squares are subnormal."""
    call = CALLS[name]
    inputs = call.inputs(call.sizes[:3])
    first = next(iter(call.types))
    inputs[f"{first}.2"][slice(None) if np.isfinite(value) else -1] = value
    for key in inputs.keys() & {"exp_avg.2", "exp_avg_sq.2"}:
        inputs[key][:] = 0
    expect_reference(evidence, target, call, inputs)


def test_definition(evidence):
    """A step has 14 roundings."""
    inputs, options = CALLS["adam-master"].inputs([999]), CALLS["adam-master"].options._replace(l2=0.01)
    lr, beta1, beta2, eps, step, l2, decay = (float(np.float32(x)) for x in options[:-1])
    g, p, m, v = (inputs[f"{name}.0"].astype(np.float64) for name in ("grad", "master", "exp_avg", "exp_avg_sq"))
    m, v = beta1 * m + (1 - beta1) * (g + l2 * p), beta2 * v + (1 - beta2) * (g + l2 * p) ** 2
    p = p * (1 - lr * decay) - lr * m / (1 - beta1**step) / (np.sqrt(v / (1 - beta2**step)) + eps)
    got = host.run_reference(ADAM, options, **inputs)
    for name, want in (("exp_avg", m), ("exp_avg_sq", v), ("master", p)):
        evidence.error(name, relative_error(got[f"{name}.0"], want), budgets.summation(14))


@pytest.mark.full
@pytest.mark.parametrize("name", ["adam-scaled", "adam-e5m2", "adam-remainders", "sgd-momentum", "scale", "l2norm"])
@pytest.mark.parametrize("arch", ARCHITECTURES, ids="sm_{}".format)
def test_builds(arch, name, evidence):
    op, options, *_ = call = CALLS[name]
    expect_builds(evidence, arch, op, options, host.describe(call.inputs([1])))
