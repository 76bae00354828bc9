"""Causal attention, forward and backward."""

import pytest

from tek_perf import shapes
from tek_perf.benchmarks import CONTEST

pytestmark = [*CONTEST, pytest.mark.full]

VARIANTS = ("plain", "thd", "window", "sink", "fp8")


@pytest.mark.parametrize("variant", VARIANTS)
def test_module(contest, variant):
    from tek_perf.steps import attention, on_both

    def sides_of(variant):
        return on_both(lambda te: attention.engine_step(te, shapes.ATTENTION, variant, contest.device))

    sides, yardstick = sides_of(variant), "tek in BF16" if variant == "fp8" else "plain attention"
    if variant == "plain":
        yardstick = "torch flash"
        sides[yardstick] = lambda: attention.sdpa_flash_step(shapes.ATTENTION, contest.device)
    else:
        sides[yardstick] = sides_of("plain")["tek"]
    contest.run(f"attention {variant}", sides, fallback=yardstick)


def test_triton_kernel(contest):
    """The kernel library's flash attention on what cuDNN would otherwise take."""
    import tek.pytorch as te
    from tek.pytorch.attention import backends
    from tek_perf.steps import attention

    sides = {"tek": lambda: attention.engine_step(te, shapes.ATTENTION, "plain", contest.device)}
    sides["SDPA flash"] = lambda: attention.sdpa_flash_step(shapes.ATTENTION, contest.device)
    with backends.only("triton"):
        contest.run("attention triton", sides)
