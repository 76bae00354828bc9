"""A program's arguments may be packs and lists, whose addresses reach the kernel in a table."""

import pytest
import torch

from tek.pytorch.packing import Pack
from tek.pytorch.runner import Program, run
from tek_kernels import host
from tek_kernels.grouped_gemm import GROUPED_GEMM, GroupedGemm
from tek_kernels.grouped_quantize import GROUPED_QUANTIZE
from tek_kernels.quantize import Quantize
from tek_kernels.spec import QuantSpec

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
SPEC = QuantSpec("current")
OPTIONS = GroupedGemm("wgrad", SPEC, SPEC, 3, 40, 16, 32, "float32", accumulate=True)


def packed(arrays):
    pack = Pack(host.describe(arrays))
    memory = torch.zeros(pack.nbytes, dtype=torch.uint8, device=DEVICE)
    for name, view in pack.views(memory).items():
        view.copy_(arrays[name])
    return memory


def prepared():
    """The program, its first three arguments, and the product that they make."""
    inputs, packs = {"splits": torch.tensor([30, 0, 10], device=DEVICE)}, []
    for name, cols in (("a", 16), ("b", 32)):
        x = torch.randn(40, cols, device=DEVICE)
        copy = run(GROUPED_QUANTIZE, Quantize(SPEC, row=False), x=x, splits=inputs["splits"])
        inputs |= {key.replace("col", name): values for key, values in copy.items()}
        packs.append(packed(copy))
    product = run(GROUPED_GEMM, OPTIONS, **inputs, out=torch.zeros(3, 16, 32, device=DEVICE))["out"]
    arrays = host.describe(inputs | {f"out.{group}": x for group, x in enumerate(product)})
    program = Program(GROUPED_GEMM, OPTIONS, arrays, DEVICE, given=("a", "b", "splits", "out"))
    assert product[0].any() and product[2].any()
    return program, (*packs, inputs["splits"]), product


def test_each_call_updates_its_own_list():
    program, arguments, product = prepared()
    lists = [[torch.full((16, 32), start, device=DEVICE) for _ in range(3)] for start in (1.0, 2.0)]
    for targets in lists:
        assert program.call(*arguments, targets) == []
    for start, targets in zip((1.0, 2.0), lists, strict=True):
        torch.testing.assert_close(torch.stack(targets), product + start)


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_a_graph_keeps_its_table():
    program, arguments, product = prepared()
    targets, graph = [torch.zeros(16, 32, device=DEVICE) for _ in range(3)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        program.call(*arguments, targets)
    for _ in range(2):
        graph.replay()
    assert torch.stack(targets).equal(2 * product)
