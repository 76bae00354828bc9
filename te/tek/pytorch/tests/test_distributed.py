"""Amax reduction between two processes on the CPU, over gloo. Each runs this file as a script."""

import datetime
import math
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import tek.pytorch as te
from tek.pytorch.tests.support import assert_same, batch, delayed, make_model, results, scaling_state, step

pytestmark = pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="torch has no gloo")


def state_after(x, grad, group=None, compiled=False, **options):
    def forward(x):
        with te.autocast(recipe=recipe, amax_reduction_group=group):
            return model(x)

    model, recipe = make_model("cpu"), delayed(**options)
    results(model, torch.compile(forward, fullgraph=True, backend="aot_eager") if compiled else forward, x, grad)
    return scaling_state(model)


def quantizers(**options):
    return te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, "cpu", **options), te.NVFP4Quantizer(**options)


def work(rank):
    x, grad = batch("cpu", rank)  # rank 1 has the larger input, and rank 0 the larger gradient
    own, both = [dist.new_group([member]) for member in range(2)][rank], dist.new_group([0, 1])
    poisoned = x.clone()
    poisoned[0, 0] = math.nan if rank else 0
    return {
        "default": state_after(x, grad),
        "group": state_after(x, grad, both),
        "compiled": state_after(x, grad, both, compiled=True),
        "callable": state_after(x, grad, amax_compute_algo=lambda history: history.amax(0)),
        "own group": state_after(x, grad, own),
        "off": state_after(x, grad, reduce_amax=False),
        "nan": state_after(poisoned, grad),
        "values": [quantize(x).dequantize() for quantize in quantizers(with_amax_reduction=True)],
    }


def run_ranks(module, folder):
    """What each of two processes saved. `module` is a script that calls `join_ranks`."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    processes = [subprocess.Popen([sys.executable, "-m", module, str(i), folder], env=environment) for i in range(2)]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def join_ranks(work, rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=int(rank))
    torch.save(work(int(rank)), f"{folder}/{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(__name__, tmp_path_factory.mktemp("ranks"))


def whole_batch():
    return [torch.cat(parts) for parts in zip(batch("cpu", 0), batch("cpu", 1), strict=True)]


@pytest.mark.parametrize("case", ["default", "group", "compiled", "callable"])
def test_every_rank_gets_the_state_of_the_whole_batch(ranks, case):
    step(model := make_model("cpu"), delayed(), *whole_batch())
    assert_same([found[case] for found in ranks], [scaling_state(model)] * 2)


@pytest.mark.parametrize("case", ["own group", "off"])
def test_without_reduction_each_rank_keeps_its_own(ranks, case):
    assert_same([found[case] for found in ranks], [state_after(*batch("cpu", rank)) for rank in range(2)])


def test_a_nan_on_one_rank_holds_the_scale_on_all(ranks):
    for found in ranks:
        assert found["nan"]["0.scaling_fwd.amax_history"][-1, 0].isnan()
        assert found["nan"]["0.scaling_fwd.scale"][0] == 1


def test_quantizers_agree_on_amax(ranks):
    for index, quantize in enumerate(quantizers()):
        assert_same(torch.cat([found["values"][index] for found in ranks]), quantize(whole_batch()[0]).dequantize())


if __name__ == "__main__":
    join_ranks(work, *sys.argv[1:])
