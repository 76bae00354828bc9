"""One of the experts' three GEMMs, on operands that are already cast."""

from collections.abc import Sequence

import torch

from tek.pytorch.runner import Program, run
from tek_kernels import host
from tek_kernels.grouped_gemm import GROUPED_GEMM, GroupedGemm
from tek_perf.device import Step
from tek_perf.grouped_gemm import inputs_for
from tek_perf.steps import normal


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def gemm_step(options: GroupedGemm, sizes: Sequence[int], device: torch.device) -> Step:
    inputs = inputs_for(options, sizes, lambda shape: normal(device, *shape), lambda x: torch.tensor(x).to(device), run)
    program = Program(GROUPED_GEMM, options, host.describe(inputs), inputs["splits"].device)
    return Step(lambda _: program.call(*inputs.values()))


def torch_step(options: GroupedGemm, sizes: Sequence[int], device: torch.device) -> Step:
    a, b = (normal(device, *shape) for _, _, shape in options.operands.values())
    a, b = a.T if options.form == "wgrad" else a, b.mT if options.form == "forward" else b
    offsets = torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)
    return Step(lambda _: torch._grouped_mm(a, b, offsets))
