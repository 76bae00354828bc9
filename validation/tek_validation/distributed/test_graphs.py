"""Layers that are divided among ranks give, compiled or in CUDA graphs, what they give eagerly."""

import pytest

torch = pytest.importorskip("torch")

import tek.pytorch as te  # noqa: E402
from tek.pytorch import ops  # noqa: E402
from tek_validation.distributed.test_tensor_parallel import WIDTH, place, scheme_of, transformer_pair  # noqa: E402
from tek_validation.parity import sharding  # noqa: E402
from tek_validation.parity.sharding import BUILT_IN, expect_close  # noqa: E402


def _pipeline(rank, options):
    common = {"device": rank.device, "dtype": sharding.dtype_on(rank.device)}
    divided = {"tensor_parallel_group": rank.group, "sequence_parallel": options["sequence_parallel"], **common}
    first = ops.Linear(WIDTH, WIDTH * rank.size, tensor_parallel_mode="column", **divided)
    second = ops.Linear(WIDTH * rank.size, WIDTH, tensor_parallel_mode="row", **divided)
    return ops.Sequential(ops.RMSNorm(WIDTH, **common), first, ops.GELU(), second)


def _ring(rank, options):
    layer = te.TransformerLayer(WIDTH, WIDTH, 2, hidden_dropout=0, attention_dropout=0, **place(rank))
    layer.set_context_parallel_group(rank.group, list(range(rank.size)), None, "p2p")
    return layer


MODELS = {
    "mlp": lambda rank, options: te.LayerNormMLP(
        WIDTH, WIDTH * rank.size, set_parallel_mode=True, **place(rank), **options
    ),
    "layer": lambda rank, options: transformer_pair(rank, options).part,
    "ops": _pipeline,
    "context": _ring,
}


def twins(rank, kind, options):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(MODELS[kind](rank, options))
    return models


def batch(rank, index, shared):
    """Without sequence parallelism, every rank has the same tokens."""
    seed = 2 * index + (0 if shared else 100 * rank.index)
    return [sharding.randn(32, 2, WIDTH, device=rank.device, seed=seed + i) * (1 + index) for i in range(2)]


def expect_same(rank, models, recipe, calls, shared):
    """Enough steps for a compiled call to be recorded, if it could be."""
    for index in range(4):
        data = batch(rank, index, shared)
        expected, found = (
            sharding.step(model, recipe, *data, lambda model, x, call=call: call(x, index), rank.group)  # noqa: B023
            for model, call in zip(models, calls, strict=True)
        )
        expect_close(rank, found, expected, 0.0)


def compiled(rank, kind, scheme, name):
    torch.compiler.reset()
    with scheme_of(rank, scheme) as options:
        eager, other = models = twins(rank, kind, options)
        traced = torch.compile(other, fullgraph=True, backend="aot_eager")
        expect_same(rank, models, BUILT_IN[name](), [lambda x, _: eager(x), lambda x, _: traced(x)], scheme == "tensor")


CASES = [
    ("layer", "sequence", "delayed"),
    ("layer", "tensor", "none"),
    ("mlp", "overlap", "current"),
    ("ops", "sequence", "block"),
    ("context", "sequence", "none"),
]


@pytest.mark.worlds(1, 2)
@pytest.mark.parametrize("kind, scheme, recipe", CASES)
def test_compiled(ranks, kind, scheme, recipe):
    ranks.run(compiled, kind, scheme, recipe)


def graphed(rank, kind, scheme, name):
    """On the CPU nothing is captured, and on a GPU only NCCL can be."""
    recipe, caches = BUILT_IN[name](), kind == "mlp"
    settings = {"enabled": recipe is not None, "recipe": recipe, "amax_reduction_group": rank.group}
    with scheme_of(rank, scheme) as options:
        models, sample = twins(rank, kind, options), (batch(rank, 9, scheme == "tensor")[0].requires_grad_(),)
        if rank.device.type == "cuda" and "nccl" not in torch.distributed.get_backend(rank.group):
            with pytest.raises(NotImplementedError, match="on a gloo group; accepted in a graph: NCCL"):
                te.make_graphed_callables(models[1], sample, 1, **settings)
        else:
            te.make_graphed_callables(models[1], sample, 1, cache_quantized_params=caches, **settings)
        calls = [
            lambda x, index, model=model: model(x, **({"is_first_microbatch": index % 2 == 0} if caches else {}))
            for model in models
        ]
        expect_same(rank, models, recipe, calls, scheme == "tensor")


@pytest.mark.worlds(1, 2)
@pytest.mark.parametrize("kind, scheme, recipe", CASES)
def test_graphed(ranks, kind, scheme, recipe):
    ranks.run(graphed, kind, scheme, recipe)
