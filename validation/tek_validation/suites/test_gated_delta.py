"""The gated delta rule and its gradients, against the recurrence in FP64."""

import numpy as np
import pytest

from tek_kernels import host
from tek_kernels.gated_delta import GATED_DELTA, GATED_DELTA_BACKWARD
from tek_kernels.hardware import ARCHITECTURES
from tek_validation.parity.catalogue import case
from tek_validation.parity.compare import expect_identical
from tek_validation.parity.gated_delta import CASES, UPSTREAM, Case, both_ways, expect_near, model
from tek_validation.suites.test_compile import expect_builds

pytestmark = pytest.mark.full
TARGETS = pytest.mark.parametrize("target", ("interpreter", "pytorch"), indirect=True)
PACKED = CASES["thd-32"]
#: The known issue of NVIDIA's kernels.
_NARROW = pytest.mark.claim("te-2.19", "0c6813bb00", differs="its own kernels give the right gradients at that size")
CLAIMS = dict.fromkeys(("thd-32", "bshd-32-no-states"), _NARROW)


@TARGETS
@pytest.mark.parametrize("problem", [pytest.param(x, id=name, marks=CLAIMS.get(name, ())) for name, x in CASES.items()])
def test_recurrence(target, problem, evidence):
    inputs = problem.inputs()
    expect_near(evidence, problem, both_ways(target.run, problem.options, inputs), model(problem.options, inputs))


@TARGETS
def test_resets_and_zero_heads(target, evidence):
    """g = -inf empties the state, and the norm of a head of zeros is zeros."""
    inputs = PACKED.inputs()
    inputs["g"][[3, 40, 41, 200]], inputs["q"][50], inputs["k"][[60, 210]] = -np.inf, 0, 0
    inputs["dout"][50] = inputs["beta"][[60, 210]] = 0  # or these gradients, 1000 times the others, would hide them
    expect_near(evidence, PACKED, both_ways(target.run, PACKED.options, inputs), model(PACKED.options, inputs))


@TARGETS
@pytest.mark.parametrize("name", ("q", "k", "v", "g", "beta"))
def test_nan_shows_and_stays_in_its_sequence(target, name, evidence):
    inputs, own = PACKED.inputs(), slice(74, 138)
    clean = both_ways(target.run, PACKED.options, inputs)
    inputs[name][100, 1] = np.nan
    spoiled = both_ways(target.run, PACKED.options, inputs)
    assert np.isnan(spoiled["out"][100, 1].astype(np.float32)).all()
    for key, x in spoiled.items():
        place = 3 if key in ("final", "dinitial") else own
        x[place, 1] = clean[key][place, 1]
    expect_identical(evidence, "the other sequences and heads", spoiled, clean)


@pytest.mark.gpu
@pytest.mark.parametrize("frontend", ["pytorch"], indirect=True)
@pytest.mark.usefixtures("large_gpu")
def test_beyond_32_bit_offsets(frontend, evidence):
    """A prime number of distinct sequences, over and over, so that an offset which wraps around finds other values.

    The values are wide, so that only they and the scratch arrays of their shape need that much memory.
    """
    problem = Case("bshd", (128,) * 13, (32, 512), states=False)
    inputs, index = problem.inputs(), np.arange(2**31 // (128 * 2 * 512) + 26, dtype=np.int32) % 13
    del inputs["dout"]
    given = {name: frontend.put(x)[frontend.put(index)] for name, x in inputs.items()}
    given["dout"], inputs["dout"] = given["v"], inputs["v"]

    def launch(op, options, **arrays):
        return {name: frontend.get(x[-13:]) for name, x in frontend.launch(op, options, **arrays).items()}

    want = model(problem.options, {name: x[index[-13:]] for name, x in inputs.items()})
    expect_near(evidence, problem, both_ways(launch, problem.options, given), want)


@pytest.mark.parametrize("name", ("bshd-128", "keys-256", "float32-256"))
@pytest.mark.parametrize("arch", [case(f"sm_{arch}", arch) for arch in ARCHITECTURES])
def test_builds(arch, name, evidence):
    options, inputs = CASES[name].options, host.describe(CASES[name].inputs())
    expect_builds(evidence, arch, GATED_DELTA, options, {key: x for key, x in inputs.items() if key not in UPSTREAM})
    expect_builds(evidence, arch, GATED_DELTA_BACKWARD, options, inputs)
