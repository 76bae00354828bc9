"""`compute-sanitizer` finds no bad memory access in any kernel, on ragged shapes."""

import numpy as np
import pytest

from tek_kernels import host
from tek_kernels.compiler import compile_many, compile_plan, variant_of
from tek_kernels.hardware import why_no_kernels
from tek_validation import sanitizer
from tek_validation.parity import optimizers, ragged
from tek_validation.processes import usable_cores
from tek_validation.sanitizer import Job


def planted_fault(arch):
    """A call whose target is one element shorter than its plan says."""
    call = optimizers.CALLS["scale"]
    inputs = call.inputs([33])
    plan = call.op.plan(call.options, host.describe(inputs), arch)
    return Job(plan, compile_plan(plan, arch), inputs | {"target.0": np.zeros(32, np.float32)})


def ragged_jobs(arch):
    plans = [(op.plan(options, host.describe(inputs), arch), inputs) for op, options, inputs in ragged.calls()]
    variants = (variant_of(plan, launch, arch) for plan, _ in plans for launch in plan.launches)
    compile_many(variants, min(usable_cores(), 8))
    return [Job(plan, compile_plan(plan, arch), inputs) for plan, inputs in plans]


def expect_clean(evidence, tool, fault, jobs, kernels):
    """`jobs()` is called only once the tool has shown that it sees a fault."""
    found = sanitizer.watch(tool, [fault])
    if found.refusal:
        pytest.skip(f"{sanitizer.TOOL} refuses this device: {found.refusal}")
    assert found.invalid_accesses, f"{sanitizer.TOOL} missed a planted fault:\n{found.log[-4000:]}"
    found = sanitizer.watch(tool, jobs := jobs())
    report = "\n".join(line for line in found.log.splitlines() if not line.startswith("launched"))
    assert found.clean, f"{sanitizer.TOOL} is not clean:\n{report[-8000:]}"
    assert found.launched == [binary.name for job in jobs for binary in job.binaries], "some launches did not finish"
    assert not (missing := kernels.difference(found.launched)), f"never launched: {sorted(missing)}"
    evidence.note(kernels=len(kernels), launches=len(found.launched))


@pytest.mark.full
@pytest.mark.gpu
@pytest.mark.parametrize("frontend", ["pytorch"], indirect=True)
def test_memcheck(frontend, evidence):
    frontend.require_gpu()
    if reason := why_no_kernels(arch := frontend.arch):
        pytest.skip(reason)
    if not (tool := sanitizer.find_tool()):
        pytest.skip(f"{sanitizer.TOOL}, which comes with the CUDA toolkit, is not on the PATH")
    expect_clean(evidence, tool, planted_fault(arch), lambda: ragged_jobs(arch), sanitizer.library_kernels(arch))
