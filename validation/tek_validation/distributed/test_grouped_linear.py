"""Grouped layers whose experts, or each expert's features, are divided among ranks."""

import functools

import pytest

torch = pytest.importorskip("torch")

import tek.pytorch as te  # noqa: E402
from tek.pytorch.parallel import comm  # noqa: E402
from tek_validation.parity import sharding  # noqa: E402
from tek_validation.parity.sharding import BUILT_IN, Pair, budget, expect_close  # noqa: E402

WIDTH, SIZES = 128, (37, 0, 150)


def divided(rank, name, mode):
    """The caller sums a row layer's outputs, and a column layer's input gradients."""
    sizes, recipe = (WIDTH, WIDTH * rank.size)[:: 1 if mode == "column" else -1], BUILT_IN[name]()
    place = {"params_dtype": sharding.dtype_on(rank.device), "device": rank.device}
    make = functools.partial(te.GroupedLinear, len(SIZES), *sizes, bias=mode == "column", **place)
    part = make(parallel_mode=mode, tp_group=rank.group, sequence_parallel=True)
    pair = Pair(make(), part, rank.group, (None, 1)[:: 1 if mode == "column" else -1])
    # These recipes take a scale from a whole tensor, which is now a shard.
    allowed = budget(rank, recipe, WIDTH * rank.size) + (name in ("current", "nvfp4")) * sharding.recipe_error(recipe)
    for index in range(1 + (name == "delayed")):
        data = [sharding.randn(sum(SIZES), n, device=rank.device, seed=2 * index + i) for i, n in enumerate(sizes)]
        expected, found = (run(recipe, *data, lambda layer, x: layer(x, SIZES)) for run in (pair.expected, pair.found))
        assert [call.kind for call in pair.sent.calls] == ["all_amax"] * 2 * (name == "delayed" and rank.size > 1)
        summed = "x" if mode == "column" else "y"
        found[summed] = comm.all_reduce(found[summed].float(), rank.group).wait()
        expect_close(rank, found, expected, allowed, exact_scales=True)


@pytest.mark.parametrize("mode", ["column", "row"])
@pytest.mark.parametrize("recipe", BUILT_IN)
def test_tensor_parallel_experts(ranks, recipe, mode):
    ranks.run(divided, recipe, mode)


def replicated(rank):
    """Each rank has its own tokens for the same experts. The last has none, and the others leave an expert idle."""

    def model():
        torch.manual_seed(0)
        options = {"dtype": sharding.dtype_on(rank.device), "device": rank.device, "bias": False}
        first, second = (te.ops.GroupedLinear(3, WIDTH, WIDTH, **options) for _ in range(2))
        return te.ops.Sequential(first, te.ops.SiLU(), second)

    def step(mlp, index, reduces):
        sizes = [0] * 3 if index == rank.size - 1 else [20 * (group != index) for group in range(3)]
        x = sharding.randn(60, WIDTH, device=rank.device, seed=index)[: sum(sizes)]
        recipe = BUILT_IN["delayed"](reduce_amax=reduces)
        return sharding.step(mlp, recipe, x, x, lambda mlp, x: mlp(x, sizes, sizes), rank.group)

    alone = [step(model(), index, False) for index in range(rank.size)]
    with comm.counting() as sent:
        found = step(model(), rank.index, True)
    assert [call.kind for call in sent.calls] == ["all_amax"] * 2
    histories = [name for name in found if "amax_history" in name]
    assert len(histories) == 4 and all(found[name].any() for name in histories)
    for name in histories:
        rank.evidence.error(name, (found[name] != torch.stack([one[name] for one in alone]).amax(0)).sum(), 0)


def test_amaxes_are_reduced_expert_by_expert(ranks):
    ranks.run(replicated)
