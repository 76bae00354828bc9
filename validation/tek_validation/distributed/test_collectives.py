"""Every collective gives what its definition says, and ranks that disagree or die end in an error."""

import os
import signal
import time

import pytest

torch = pytest.importorskip("torch")

from tek.pytorch.parallel import comm  # noqa: E402
from tek.pytorch.parallel.agreement import LIMIT_VARIABLE, RankError, agree, ledger_of  # noqa: E402


def part(rank, index, dtype, rows=None):
    """Small whole numbers, which every type holds and adds exactly."""
    rows = 2 * rank.size if rows is None else rows
    return ((torch.arange(rows * 3).reshape(rows, 3) + index) % 2).add(index % 2).to(rank.device, dtype)


def same(rank, name, got, want):
    assert got.shape == want.shape and got.dtype == want.dtype and got.device == want.device, name
    rank.evidence.error(name, (got.float() != want.float()).sum(), 0)


def move(rank, dtype, rows):
    dtype, n, me = getattr(torch, dtype), rank.size, rank.index
    parts = [part(rank, index, dtype, rows * n) for index in range(n)]
    mine, whole = parts[me], parts[me].nbytes
    with comm.counting() as sent:
        same(rank, "all_gather", comm.all_gather(mine, None).wait(), torch.cat(parts))
        same(rank, "shift", comm.shift(mine, None).wait(), parts[me - 1])
        same(rank, "broadcast", comm.broadcast(mine.clone(), None, n - 1).wait(), parts[-1])
        same(rank, "all_to_all", comm.all_to_all(mine, None).wait(), torch.cat([x.chunk(n)[me] for x in parts]))
    assert sent.of("all_gather").bytes == whole * (n - 1) and sent.of("all_to_all").bytes == whole * (n - 1) // n
    assert sent.of("shift").bytes == whole * (n > 1)
    lone = torch.full((1, 3), me, device=rank.device)[:, 0]  # contiguous, with a stride of 3
    same(rank, "a lone element", comm.all_gather(lone, None).wait(), torch.arange(n, device=rank.device))
    uneven = comm.all_to_all(part(rank, me, dtype, me * n), None, [me] * n, list(range(n))).wait()
    want = [part(rank, index, dtype, index * n)[me * index : (me + 1) * index] for index in range(n)]
    same(rank, "uneven all_to_all", uneven, torch.cat(want))


@pytest.mark.worlds(1, 2, 4, "all")
@pytest.mark.parametrize(("dtype", "rows"), [("bfloat16", 2), ("float8_e4m3fn", 1), ("int64", 0)])
def test_moves(ranks, dtype, rows):
    ranks.run(move, dtype, rows)


def add(rank, dtype):
    parts = torch.stack([part(rank, index, getattr(torch, dtype)) for index in range(rank.size)])
    mine, total = parts[rank.index], parts.sum(0)
    same(rank, "all_reduce", comm.all_reduce(mine.T, None).wait(), total.T)
    same(rank, "reduce_scatter", comm.reduce_scatter(mine, None).wait(), total.chunk(rank.size)[rank.index])
    amax = torch.tensor([rank.index, -torch.nan if rank.index == 0 else 3e38], device=rank.device)
    comm.all_amax(amax, None).wait()
    assert amax[0] == rank.size - 1 and amax[1].isnan(), amax


@pytest.mark.worlds(1, 2, 4)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_sums(ranks, dtype):
    ranks.run(add, dtype)


def step(rank, rows, what="a layer"):
    agree(None, what, shape=(rows, 3))
    comm.all_gather(part(rank, 0, torch.float32, rows), None).wait().cpu()


def drift(rank, earlier, what):
    """The last rank strays, with a shape that the others may have seen, and that they do not ask about."""
    for rows in earlier:
        step(rank, rows)
    last = rank.index == rank.size - 1
    step(rank, 5 if last else 4, what if last else "a layer")


@pytest.mark.parametrize("earlier", [[], [5, 4, 4]], ids=["at-once", "later"])
@pytest.mark.parametrize("what", ["a layer", "another layer"])
def test_disagreement_names_the_ranks(ranks, earlier, what):
    ranks.limit = 90
    last, outcomes = ranks.size - 1, ranks.attempt(drift, earlier, what)
    told = f"(5, 3) on rank {last}" if what == "a layer" else f"rank {last} in another layer"
    for outcome in outcomes:
        assert outcome.error.startswith("RankError: Ranks disagree") and told in outcome.error, outcome


def stray_in_turn(rank):
    for rows in (4, 5):
        agree(None, "one layer", rows=rows if rank.index == 0 else 4)
        time.sleep(0.05 * rank.index)
        agree(None, "the next layer", rows=rows if rank.index == 1 else 4)


@pytest.mark.worlds(2)
def test_ranks_that_ask_about_different_calls(ranks):
    ranks.limit = 60
    for outcome in ranks.attempt(stray_in_turn):
        assert "in one layer, rows is 5 on rank 0 and 4 on rank 1" in outcome.error, outcome


def recover(rank):
    with pytest.raises(RankError, match="disagree"):
        step(rank, 7 + rank.index)
    for rows in range(1, 40):
        step(rank, rows)
    # Not `num_keys`, which counts those of the other worlds under a launcher too.
    store, calls = rank.group.get_group_store(), ledger_of(rank.group)._count
    parts = ("first", "count", "problem", *range(rank.size))
    return sum(store.check([f"tek/{calls - back}/{part}"]) for back in range(40) for part in parts)


@pytest.mark.worlds(2)
def test_ranks_that_all_asked_can_go_on_and_the_store_does_not_grow(ranks):
    assert all(0 < keys <= 10 for keys in ranks.run(recover))


def vanish(rank, how, rows):
    step(rank, 4)
    if rank.index == 1:
        os.kill(os.getpid(), signal.SIGKILL) if how == "dies" else time.sleep(6)
    else:
        step(rank, rows)


@pytest.mark.worlds(2)
@pytest.mark.parametrize("how", ["dies", "hangs"])
@pytest.mark.parametrize("rows", [4, 5], ids=["in-a-collective", "before-one"])
def test_a_lost_rank_ends_in_an_error(ranks, how, rows):
    ranks.variables, ranks.limit = {LIMIT_VARIABLE: "3"}, 90
    assert not any(outcome.error for outcome in ranks.attempt(step, 4))
    survivor = ranks.attempt(vanish, how, rows)[0]
    assert survivor.error.startswith("RankError") and survivor.seconds < 30, survivor
    assert ("Ranks [1] did not reach a layer" if rows == 5 else "all_gather among ranks [0, 1]") in survivor.error
