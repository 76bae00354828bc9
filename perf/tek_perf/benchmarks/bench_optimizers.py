"""Optimizers over every tensor of a model, host time included, against the bandwidth of a device copy."""

import pytest

from tek_perf import casts, shapes
from tek_perf.benchmarks import CONTEST

pytestmark = [*CONTEST, pytest.mark.full]

#: With three sides, the larger takes this much of the GPU.
NEEDED_MIB = 39_000


def against_copy(contest, case, sides):
    import torch

    from tek_perf.contest import COPY
    from tek_perf.steps.kernels import copy_step

    if contest.arch and (memory := torch.cuda.mem_get_info()[1] >> 20) < NEEDED_MIB:
        pytest.skip(f"needs a GPU with {NEEDED_MIB} MiB, and this one has {memory}")
    rows, cols = casts.MATRIX.shape
    # About as long as a step, so that starting and ending cost both sides the same share.
    contest.run(case, {COPY: lambda: copy_step((8 * rows, cols), contest.device)} | sides, calls=4)


@pytest.mark.parametrize("storage", ["fp32", "masters", "remainders", "bf16-moments", "fp8-moments"])
@pytest.mark.parametrize("model", shapes.MODELS)
def test_adam(contest, model, storage):
    from tek_perf.steps import on_both, optimizers

    where = shapes.MODELS[model], contest.device
    sides = on_both(lambda te: optimizers.adam_step(te, storage, *where))
    if storage == "fp32":
        sides["torch fused"] = lambda: optimizers.torch_adam_step(*where)
    against_copy(contest, "adam" if storage != "fp8-moments" else "adam scaled", sides)


def test_l2norm(contest):
    from tek_perf.steps import on_both, optimizers

    against_copy(contest, "l2norm", on_both(lambda te: optimizers.norm_step(te, shapes.MODELS["600m"], contest.device)))
