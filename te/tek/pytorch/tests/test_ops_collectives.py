"""The collective ops between two processes on the CPU, over gloo. Each runs this file as a script."""

import datetime
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from tek.pytorch import ops
from tek.pytorch.tests.support import assert_same, randn

pytestmark = pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="torch has no gloo")


def values(rank, rows):
    return randn(3, rows, device="cpu", seed=10 * rows + rank, dtype=torch.float32).T


def both_passes(op, rank):
    y = op(x := values(rank, 4).requires_grad_())
    y.backward(values(rank + 2, len(y)))
    assert torch.equal(x, values(rank, 4))
    return [y.detach(), x.grad]


def refusal(action):
    try:
        action()
    except (ValueError, NotImplementedError) as error:
        return str(error)


def work(rank):
    own = [dist.new_group([member]) for member in range(2)][rank]
    found = {name: both_passes(getattr(ops, name)(), rank) for name in ("AllReduce", "AllGather", "ReduceScatter")}
    alone = ops.Sequential(ops.AllGather(own), ops.AllReduce(own), ops.ReduceScatter(own))
    ops.Linear(4, 4, tensor_parallel_mode="row", tensor_parallel_group=own)
    return found | {
        "alone": both_passes(alone, rank),
        "odd": refusal(lambda: ops.ReduceScatter()(values(rank, 3))),
        "sharded": refusal(lambda: ops.Linear(4, 4, tensor_parallel_mode="column")),
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder, interface = tmp_path_factory.mktemp("collectives"), "lo0" if sys.platform == "darwin" else "lo"
    start = [sys.executable, "-m", __name__, folder]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": interface, "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen([*start, "1"], env=environment) as other:
        try:
            subprocess.run([*start, "0"], env=environment, check=True, timeout=240)
            assert other.wait(60) == 0
        finally:
            other.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("rank", [0, 1])
def test_each_collective_and_its_gradient(ranks, rank):
    inputs = [values(0, 4), values(1, 4)]
    expected = {
        "AllReduce": [sum(inputs), values(rank + 2, 4)],
        "AllGather": [torch.cat(inputs), (values(2, 8) + values(3, 8)).chunk(2)[rank]],
        "ReduceScatter": [sum(inputs).chunk(2)[rank], torch.cat([values(2, 2), values(3, 2)])],
        "alone": [inputs[rank], values(rank + 2, 4)],
    }
    assert_same({name: ranks[rank][name] for name in expected}, expected)


def test_what_cannot_be_split_is_refused(ranks):
    assert "multiple of 2" in ranks[0]["odd"] and "has 2 ranks" in ranks[0]["sharded"]


if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), world_size=2, rank=rank)
    torch.save(work(rank), f"{folder}/{rank}.pt")
    dist.destroy_process_group()
