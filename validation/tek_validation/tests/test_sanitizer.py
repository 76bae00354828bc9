"""The memory check cannot pass by looking at nothing."""

from types import SimpleNamespace

import pytest

from tek_kernels import host
from tek_validation import sanitizer
from tek_validation.evidence import Evidence
from tek_validation.parity import ragged
from tek_validation.sanitizer import Findings
from tek_validation.suites.test_sanitizer import expect_clean

FAULT = Findings("========= Invalid __global__ write of size 4 bytes\n========= ERROR SUMMARY: 1 error\n", 9)
SUMMARY = "========= ERROR SUMMARY: 0 errors\n"
CLEAN = Findings(f"========= COMPUTE-SANITIZER\nlaunched a_kernel\n{SUMMARY}", 0)


@pytest.mark.parametrize("arch", [80, 90])
def test_the_ragged_calls_reach_every_kernel(arch):
    plans = (op.plan(options, host.describe(inputs), arch) for op, options, inputs in ragged.calls())
    planned = {launch.kernel.partition(":")[2] for plan in plans for launch in plan.launches}
    assert planned == sanitizer.library_kernels(arch) and "quantize_kernel" in planned


@pytest.mark.parametrize(
    "runs, kernels, message",
    [
        ([FAULT, CLEAN], {"a_kernel"}, ""),
        ([CLEAN], {"a_kernel"}, "missed a planted fault"),
        ([FAULT, FAULT], {"a_kernel"}, "is not clean"),
        ([FAULT, Findings("launched a_kernel\n", 0)], {"a_kernel"}, "is not clean"),
        ([FAULT, CLEAN._replace(status=1)], {"a_kernel"}, "is not clean"),
        ([FAULT, Findings(SUMMARY, 0)], {"a_kernel"}, "did not finish"),
        ([FAULT, CLEAN], {"a_kernel", "b_kernel"}, "never launched.*b_kernel"),
        ([Findings("========= Error: Device not supported. Please refer to the docs\n", 9)], set(), "refuses"),
    ],
)
def test_only_a_whole_clean_run_passes(monkeypatch, runs, kernels, message):
    found = iter(runs)
    monkeypatch.setattr(sanitizer, "watch", lambda *_: next(found))
    arguments = evidence, *_ = Evidence(), "tool", None, lambda: [job], kernels
    job = SimpleNamespace(binaries=[SimpleNamespace(name="a_kernel")])
    if message:
        with pytest.raises(pytest.skip.Exception if message == "refuses" else AssertionError, match=message):
            expect_clean(*arguments)
    else:
        expect_clean(*arguments)
        assert evidence.facts == {"kernels": 1, "launches": 1}
