"""How fast the collectives are among all ranks, and over which links."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from tek.pytorch.parallel import comm  # noqa: E402
from tek_validation.ranks import transport  # noqa: E402

#: Bytes of the whole tensor. NCCL needs this many to reach a fabric's speed.
MESSAGE = {"nccl": 2**28, "gloo": 2**20}
ROUNDS, CALLS = 5, 4


def timed(rank, kind):
    """The bytes that a ring would send from this rank in each second, which nccl-tests calls bus bandwidth."""
    share = MESSAGE[rank.backend] // 4 // rank.size
    x = torch.full((share * (1 if kind == "all_gather" else rank.size),), rank.index + 1.0, device=rank.device)
    every = torch.arange(1.0, rank.size + 1, device=rank.device)
    with comm.counting() as sent:
        got = getattr(comm, kind)(x, None).wait()
    want = every.sum() if "reduce" in kind else every.repeat_interleave(share)
    rank.evidence.error(kind, (got != want).sum(), 0)
    x.zero_()  # or repeated sums would overflow
    seconds = []
    for _ in range(ROUNDS):
        comm.all_reduce(x[:1], None).wait().item()
        started = time.perf_counter()
        for _ in range(CALLS):
            got = getattr(comm, kind)(x, None).wait()
        got[0].item()
        seconds.append((time.perf_counter() - started) / CALLS)
    return sent.bytes / statistics.median(seconds) / 1e9


@pytest.mark.worlds("all")
@pytest.mark.parametrize("kind", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
def test_bandwidth(ranks, evidence, request, kind):
    rate, floor = min(ranks.run(timed, kind)), request.config.getoption("min_bandwidth", 0.0)
    evidence.note(bus_gb_per_s=float(f"{rate:.3g}"))
    if kind != "all_to_all":  # it has no ring, and between nodes is several times slower
        assert rate >= floor, f"{kind} moves {rate:.3g} GB/s, and --min-bandwidth is {floor:g}"


def links(rank):
    if rank.backend != "nccl":
        return None
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NCCL_DEBUG_FILE"] = str(log := Path(folder, "nccl.log"))  # read at the first collective
        x = torch.ones(2**20 * rank.size // 4, device=rank.device)
        comm.all_to_all(comm.all_reduce(x, None).wait(), None).wait().cpu()
        text = log.read_text(errors="replace") if log.exists() else ""
    return transport.read(os.uname().nodename, text, transport.rdma_devices())


@pytest.mark.gpu
@pytest.mark.worlds(1, "all")
def test_transport(ranks, evidence):
    ranks.variables = transport.VARIABLES | {"TEK_FRESH_RANKS": str(time.time())}
    if None in (found := ranks.run(links)):
        pytest.skip("the ranks share a card, so NCCL does not join them")
    found = [transport.Transport(*fields) for fields in found]
    evidence.note(
        hosts=len({rank.host for rank in found}),
        networks=sorted({rank.network for rank in found}),
        links=sorted({link for rank in found for link in rank.links}),
        rdma=sorted({device for rank in found for device in rank.rdma}),
    )
    assert not (problems := transport.problems(found)), "\n".join(problems)
