"""Run plans under `compute-sanitizer`'s memcheck. As a script, this is the process that it watches.

Every array, scratch memory included, gets an allocation of exactly its size. In torch's caching allocator, or in one of
the runners' packs, a stray access would land in a neighbour and pass.
"""

import ast
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tek_kernels
from tek_kernels.compiler import Binary, descriptor_memory
from tek_kernels.hardware import has_gluon
from tek_kernels.plan import Plan

TOOL = "compute-sanitizer"
_LIMIT_SECONDS = 600
_LAUNCHED = "launched "
_REFUSAL = re.compile(
    r"^=+ (?:Error: |Internal Sanitizer Error: )(.*(?:not supported|[Ff]ailed to initialize).*)", re.M
)


class Job(NamedTuple):
    plan: Plan
    binaries: tuple[Binary, ...]
    inputs: Mapping[str, np.ndarray]


class Findings(NamedTuple):
    log: str
    status: int

    @property
    def launched(self) -> list[str]:
        """The kernel of each launch that finished."""
        return re.findall(rf"^{_LAUNCHED}(\w+)$", self.log, re.M)

    @property
    def refusal(self) -> str:
        """Why the tool cannot watch this device; empty if it can."""
        return found[1].strip() if (found := _REFUSAL.search(self.log)) else ""

    @property
    def invalid_accesses(self) -> int:
        return len(re.findall(r"^=+ Invalid __\w+__ (?:read|write|atomic)", self.log, re.M))

    @property
    def clean(self) -> bool:
        return self.status == 0 and bool(re.search(r"^=+ ERROR SUMMARY: 0 errors$", self.log, re.M))


def find_tool() -> str | None:
    return shutil.which(TOOL) or shutil.which(TOOL, path=Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))


def library_kernels(arch: int) -> set[str]:
    """Every kernel that `arch` can launch, read from the sources so that a new one cannot be forgotten."""
    paths = (path for path in Path(tek_kernels.__path__[0]).glob("*/*.py") if path.parent.name != "tests")
    modules = (ast.parse(path.read_text()) for path in paths if path.stem != "hopper" or (arch == 90 and has_gluon()))
    functions = (node for module in modules for node in module.body if isinstance(node, ast.FunctionDef))
    return {function.name for function in functions if function.name.endswith("_kernel") and function.decorator_list}


def watch(tool: str, jobs: Sequence[Job]) -> Findings:
    with tempfile.NamedTemporaryFile(suffix=".pickle") as file:
        pickle.dump(list(jobs), file)
        file.flush()
        options = "--tool=memcheck", "--error-exitcode=9", "--print-limit=8", "--padding=256", "--show-backtrace=no"
        ended = subprocess.run(
            [tool, *options, "--report-api-errors=no", sys.executable, "-P", "-m", __name__, file.name],
            env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_LIMIT_SECONDS,
        )
    return Findings(ended.stdout, ended.returncode)


def _execute(job: Job) -> None:
    import torch

    from tek.pytorch.cuda.driver import Kernel

    def put(x: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.frombuffer(x.tobytes(), np.uint8).copy()).cuda()

    arrays = job.plan.arrays | descriptor_memory(job.plan, job.binaries)
    memory = {name: put(job.inputs.get(name, np.zeros(array.nbytes, np.uint8))) for name, array in arrays.items()}
    for name, words in job.plan.tables.items():
        memory[name] = put(np.array([memory[x].data_ptr() if isinstance(x, str) else x for x in words], np.int64))
    for launch, binary in zip(job.plan.launches, job.binaries, strict=True):
        kernel = Kernel(binary, launch, 0)
        kernel.launch(0, [memory[name].data_ptr() for name in kernel.pointers])
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            print(f"stopped in {binary.name}, on {job.plan.inputs}, with {launch.constants}", flush=True)
            os._exit(1)
        print(_LAUNCHED + binary.name, flush=True)


if __name__ == "__main__":
    for one in pickle.loads(Path(sys.argv[1]).read_bytes()):
        _execute(one)
