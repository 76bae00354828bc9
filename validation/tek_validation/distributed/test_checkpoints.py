"""`torch.distributed.checkpoint`: a run that is saved by some ranks goes on, bit for bit, on another number of them."""

import os
import shutil
import tempfile

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict  # noqa: E402

from tek.pytorch.dcp import LoadPlanner  # noqa: E402
from tek.pytorch.optimizers import FusedAdam  # noqa: E402
from tek_validation.distributed.test_data_parallel import QUICK  # noqa: E402
from tek_validation.parity import replicas, sharding  # noqa: E402
from tek_validation.parity.replicas import BLOCK, WIDTH, expect_equal  # noqa: E402


class Run:
    """A model whose rows are divided among `shards` ranks, or with 0 one that FSDP does not manage."""

    def __init__(self, rank, recipe, quantized, shards, optimizer):
        self.rank, self.recipe, self.group = rank, recipe, None
        self.model = replicas.build(replicas.linear(rank, BLOCK * rank.size), recipe, quantized)
        if shards:
            mesh = rank.mesh(replica=rank.size // shards, dp=shards)
            self.group = mesh.get_group("dp")
            replicas.shard(self.model, mesh["dp"] if shards == rank.size else mesh)
        if optimizer == "sgd":
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.5, foreach=False)
        else:
            moments = {"exp_avg_dtype": getattr(torch, optimizer)}
            self.optimizer = FusedAdam(self.model.parameters(), lr=0.02, master_weights=True, **moments)

    def step(self, index):
        """Every rank takes the whole batch, and every run the same gradients, so that all sums round alike."""
        results = replicas.step(
            self.model, self.recipe, replicas.batch(self.rank, WIDTH, BLOCK * self.rank.size, index)
        )
        shapes = {name: x.shape for name, x in self.model.named_parameters()}
        gradients = {
            name: sharding.randn(*shape, device=self.rank.device, seed=index) for name, shape in shapes.items()
        }
        replicas.give_gradients(self.model, gradients, self.group)
        self.optimizer.step()
        return {name: x for name, x in results.items() if name not in shapes}

    def state(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def load(self, folder):
        dcp.load(state := self.state(), checkpoint_id=folder, planner=LoadPlanner())
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def resume(rank, name, quantized, saving, loading, optimizer="float32", in_background=False):
    recipe, folders = replicas.recipe_named(name), [tempfile.mkdtemp(prefix="tek-dcp-") if rank.index == 0 else None]
    dist.broadcast_object_list(folders)
    hosts = [None] * rank.size
    dist.all_gather_object(hosts, os.path.isdir(folders[0]))
    try:
        if not all(hosts):
            pytest.skip("the ranks do not share a temporary directory (TMPDIR)")
        first = Run(rank, recipe, quantized, saving, optimizer)
        for index in range(2):
            first.step(index)
        if in_background:
            dcp.async_save(
                first.state(), checkpoint_id=folders[0], process_group=dist.new_group(backend="gloo")
            ).result()
        else:
            dcp.save(first.state(), checkpoint_id=folders[0])
        resumed = [Run(rank, recipe, quantized, shards, optimizer) for shards in loading]
        for run in resumed:
            run.load(folders[0])
    finally:
        dist.barrier()
        if rank.index == 0:
            shutil.rmtree(folders[0])
    for index in range(2, 4):
        expected = first.step(index)
        for shards, run in zip(loading, resumed, strict=True):
            expect_equal(rank, f"step {index} on {shards} shards", run.step(index), expected)


@pytest.mark.worlds(4)
@pytest.mark.parametrize("saving, loading", [(4, (2, 0)), (2, (4,))], ids=["from4", "from2"])
@pytest.mark.parametrize("name", QUICK)
def test_quantized_weights_on_another_number_of_ranks(ranks, name, saving, loading):
    ranks.run(resume, name, True, saving, loading)


@pytest.mark.worlds(1, 2)
@pytest.mark.parametrize(
    "name, quantized, optimizer",
    [("delayed", False, "float32"), ("mxfp8", True, "bfloat16"), ("current", True, "sgd"), ("delayed", True, "sgd")],
)
@pytest.mark.parametrize("sharded", [True, False], ids=["to-one-process", "from-one-process"])
@pytest.mark.full
def test_between_shards_and_one_process(ranks, sharded, name, quantized, optimizer):
    ranks.run(resume, name, quantized, ranks.size * sharded, [ranks.size * (not sharded)], optimizer)


@pytest.mark.worlds(1, 2)
@pytest.mark.full
def test_saving_in_the_background(ranks):
    ranks.run(resume, "delayed", True, ranks.size, [0], in_background=True)
