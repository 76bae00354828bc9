"""Norms, activations, RoPE and cross entropy: device time alone, against the bandwidth of a device copy."""

import pytest

from tek_kernels.activation import ACTIVATIONS
from tek_perf import casts, shapes
from tek_perf.benchmarks import CONTEST
from tek_validation.parity.catalogue import case

pytestmark = CONTEST

DIRECTIONS = ("forward", "backward")
FUSED = [("RMSNorm", "forward"), ("LayerNorm", "forward"), *((n, d) for n in ("swiglu", "gelu") for d in DIRECTIONS)]


def each(*names, quick):
    return [case(name, name, quick=name == quick) for name in names]


def against_copy(contest, sides, targets="kernel"):
    from tek_perf.contest import COPY
    from tek_perf.steps.kernels import copy_step

    contest.run(targets, {COPY: lambda: copy_step(casts.MATRIX.shape, contest.device)} | sides, kernel=True)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", each("RMSNorm", "LayerNorm", quick="RMSNorm"))
def test_norm(contest, name, direction):
    from tek_perf.steps import kernels, on_both

    shape = casts.MATRIX.shape
    against_copy(contest, on_both(lambda te: kernels.norm_step(te, name, shape, direction, contest.device)))


@pytest.mark.full
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
def test_rope(contest, layout, direction):
    from tek_perf.steps import kernels, on_both

    against_copy(contest, on_both(lambda te: kernels.rope_step(te, layout, shapes.ROPE, direction, contest.device)))


@pytest.mark.full
@pytest.mark.parametrize("direction", [*DIRECTIONS, "both"])
def test_cross_entropy(contest, direction):
    from tek_perf.steps import kernels, on_both

    against_copy(contest, on_both(lambda te: kernels.cross_entropy_step(te, shapes.LOGITS, direction, contest.device)))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", each(*ACTIVATIONS, quick="swiglu"))
def test_activation(contest, name, direction):
    from tek_perf.steps import kernels

    where = casts.MATRIX.shape, direction, contest.device
    sides = {"tek": lambda: kernels.op_step(name, "", *where), "te": lambda: kernels.peer_activation_step(name, *where)}
    against_copy(contest, sides)


@pytest.mark.full
@pytest.mark.parametrize("cast", ["delayed", "current", "block", "mx", "nvfp4"])
@pytest.mark.parametrize("name, direction", FUSED)
def test_fused(contest, name, direction, cast):
    """With the cast in the same kernel, as a layer runs them."""
    from tek_perf.steps.kernels import op_step

    against_copy(contest, {"tek": lambda: op_step(name, cast, casts.MATRIX.shape, direction, contest.device)}, "fused")
