"""What `tek warm` and `tek tune` both need."""

from tek_ci.command import CommandError, Exit
from tek_kernels.hardware import why_no_kernels
from tek_validation.gpus import Gpu, find_driver
from tek_validation.processes import usable_cores

#: Each holds Triton's compiler, which takes up to 1 GB.
_MOST_WORKERS = 32


def count_workers(given: int | None) -> int:
    if given is not None and given < 1:
        raise CommandError(f"--workers is {given}; accepted: 1 or more")
    return given or min(usable_cores(), _MOST_WORKERS)


def local_gpu() -> Gpu:
    """The first, if the kernels can be compiled for it."""
    driver = find_driver()
    if reason := driver.why_no_gpu or why_no_kernels(driver.arch):
        raise CommandError(f"this needs a GPU that the kernels run on: {reason}", Exit.INCONCLUSIVE)
    return driver.gpus[0]
