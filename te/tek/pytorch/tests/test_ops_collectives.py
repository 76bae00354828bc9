"""The collective ops between two processes on the CPU, over gloo. Each runs this file as a script."""

import sys

import pytest
import torch
import torch.distributed as dist

from tek.pytorch import ops
from tek.pytorch.tests.support import assert_same, randn
from tek.pytorch.tests.test_distributed import join_ranks, run_ranks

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
    except ValueError as error:
        return str(error)


def work(rank):
    own = [dist.new_group([member]) for member in range(2)][rank]
    found = {name: both_passes(getattr(ops, name)(), rank) for name in ("AllReduce", "AllGather", "ReduceScatter")}
    alone = ops.Sequential(ops.AllGather(own), ops.AllReduce(own), ops.ReduceScatter(own))
    ops.Linear(4, 4, tensor_parallel_mode="row", tensor_parallel_group=own)
    return found | {
        "alone": both_passes(alone, rank),
        "odd": refusal(lambda: ops.ReduceScatter()(values(rank, 3))),
        "sharded": refusal(lambda: ops.Linear(4, 5, tensor_parallel_mode="column")),
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(__name__, tmp_path_factory.mktemp("collectives"))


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
    assert "multiple of 2" in ranks[0]["odd"] and "out_features is 5" in ranks[0]["sharded"]


if __name__ == "__main__":
    join_ranks(work, *sys.argv[1:])
