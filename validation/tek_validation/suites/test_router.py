"""The router, the balance loss and their gradients against FP64."""

import numpy as np
import pytest

from tek_kernels import host
from tek_kernels.hardware import ARCHITECTURES
from tek_kernels.router import BALANCE, BALANCE_GRADIENT, ROUTER, ROUTER_GRADIENT, SCORES, Balance, Router
from tek_validation.parity import budgets, routing
from tek_validation.parity.catalogue import NO_SLOW_FALLBACK, case
from tek_validation.parity.compare import expect_identical, relative_error
from tek_validation.parity.routing import SCORINGS, normal
from tek_validation.suites.test_compile import expect_builds

pytestmark = NO_SLOW_FALLBACK
PYTORCH = pytest.mark.parametrize("frontend", ["pytorch"], indirect=True)
#: An exponential, a root, a sum and two quotients, each good to a few units, and a difference of their results.
FP32 = 32 * budgets.ROUNDOFF["float32"]


@pytest.mark.full
@pytest.mark.parametrize(
    "name", [case(name, name, claim=("te-2.13", 2633) if "sqrtsoftplus" in name else None) for name in SCORINGS]
)
def test_op(target, name, evidence):
    scoring = SCORINGS[name]
    options, inputs, want = scoring.options, scoring.inputs(), scoring.model()
    got = target.run(ROUTER, options, **inputs)
    choices = [key for key in got if key != "probs"]
    expect_identical(evidence, "choices", *({key: side[key] for key in choices} for side in (got, want)))
    saved = {} if options.dense else {"routing_map": got["routing_map"]}
    got |= target.run(ROUTER_GRADIENT, options, logits=inputs["logits"], grad=scoring.grad(), **saved)
    for key in ("probs", "dlogits"):
        assert not got[key][want[key] == 0].any()
        evidence.error(key, relative_error(got[key], want[key]), FP32 + budgets.ROUNDOFF[got[key].dtype.name])


@pytest.mark.full
@pytest.mark.parametrize("score", SCORES)
def test_extreme_logits(target, score):
    """Ties go to the first expert, masked experts still fill the count, and a NaN reaches its own token alone."""
    low, options = -np.inf, Router(2, score)
    rows = [0, -0.0, 0, 0], [low, low, 1, low], [1, 2, 3, np.nan], [1e30, -1e30, 0, -200], [-200, -1e30, -300, -250]
    logits = np.array(rows, np.float32)
    got = target.run(ROUTER, options, logits=logits)
    assert [list(np.flatnonzero(row)) for row in got["routing_map"][:4]] == [[0, 1], [0, 2], [2, 3], [0, 2]]
    grad = normal(0, "float32", *logits.shape)
    dlogits = target.run(ROUTER_GRADIENT, options, logits=logits, grad=grad, routing_map=got["routing_map"])["dlogits"]
    for values in (got["probs"], dlogits):
        assert list(np.isfinite(values).all(1)) == [True, True, False, True, True]


@pytest.mark.full
@pytest.mark.parametrize(
    "shape, dtype, total", [((300, 8), "bfloat16", 0), ((21, 300), "float32", 7), ((0, 4), "float32", 0)]
)
def test_balance(target, shape, dtype, total, evidence):
    probs, upstream = abs(normal(0, dtype, *shape)), normal(1, dtype, 1)
    given = {"counts": np.arange(shape[1], dtype=np.int32)} | ({"total": np.int32([total])} if total else {})
    options, row = Balance(0.25, shape[0]), 0.25 * np.arange(shape[1]) / (total or 1) ** 2
    got = target.run(BALANCE, options, probs=probs, **given)
    got |= target.run(BALANCE_GRADIENT, options, upstream=upstream, **given)
    want = {"loss": (probs.astype(float) @ row).sum()[None], "dprobs": np.ones(shape) * row * float(upstream[0])}
    for key in want:
        evidence.error(key, relative_error(got[key], want[key]), FP32 + budgets.ROUNDOFF[dtype])


@PYTORCH
@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.usefixtures("in_turn")
def test_beyond_32_bit_offsets(frontend, evidence):
    """A prime number of distinct tokens, over and over, so that an offset which wraps around finds other values."""
    few, options = frontend.put(normal(0, "bfloat16", 13, 256)), Router(2, "sigmoid")
    counts, one = frontend.put(np.arange(256)), frontend.put(np.ones(1, np.float16))

    def last(copies):
        logits = few.repeat(copies, 1)
        made = frontend.launch(ROUTER, options, logits=logits)
        made |= frontend.launch(ROUTER_GRADIENT, options, logits=logits, grad=logits, routing_map=made["routing_map"])
        made = {name: frontend.get(x[-13:]) for name, x in made.items()}
        logits[:-13] = 0
        loss = frontend.get(frontend.launch(BALANCE, Balance(1.0), probs=logits, counts=counts)["loss"])
        dprobs = frontend.launch(BALANCE_GRADIENT, Balance(1.0, len(logits)), upstream=one, counts=counts)["dprobs"]
        return loss, made | {"dprobs": frontend.get(dprobs[-13:])}

    (loss, got), (small_loss, want) = last(2**31 // few.numel() + 2), last(1)
    expect_identical(evidence, "the last tokens", got, want)
    evidence.error("loss", relative_error(loss, small_loss), 2 * budgets.ROUNDOFF["bfloat16"])


@pytest.mark.full
@pytest.mark.parametrize("arch", ARCHITECTURES, ids="sm_{}".format)
def test_builds(arch, evidence):
    """The permutations' kernels too."""
    for op, options, inputs in {(call[0], *call[2]): call for call in routing.calls()}.values():
        expect_builds(evidence, arch, op, options, host.describe(inputs))
