"""A model that is trained on each rank's share of a batch, beside the same model in one process on all of it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard

import tek.pytorch as te
from tek.common.recipe import Recipe
from tek.pytorch.parallel import comm
from tek.pytorch.parallel.data import is_divided, local
from tek_validation.parity import catalogue, sharding
from tek_validation.parity.sharding import Results

#: A rank's tokens, and a shard's rows: one block of any recipe.
BLOCK = 128
WIDTH = 32


def recipe_named(name: str) -> Any:
    """Without stochastic rounding, whose bits follow a token's place on its own rank."""
    make: Any = sharding.RECIPES[name]
    recipe = make()
    return recipe and catalogue.deterministic(recipe)


def build(make: Callable[[], Any], recipe: Recipe | None, quantized: bool) -> Any:
    torch.manual_seed(0)
    with te.quantized_model_init(quantized, recipe):
        return make()


def linear(rank: Any, rows: int, device: Any = None, bias: bool = True) -> Callable[[], Any]:
    dtype = sharding.dtype_on(rank.device)

    def uneven(weight: Tensor) -> None:
        """No shard but the last has the amax."""
        weight.copy_(sharding.randn(*weight.shape, device=weight.device, seed=5) / 8)

    return lambda: te.Linear(
        WIDTH, rows, bias=bias, params_dtype=dtype, device=device or rank.device, init_method=uneven
    )


def shard(model: Any, mesh: Any, **options: Any) -> Any:
    """Gradients are summed, as one process sums them over the whole batch. gloo has no scaled sum."""
    fully_shard(model, mesh=mesh, **{"reshard_after_forward": True, **options})
    model.set_gradient_divide_factor(1.0)
    model.set_force_sum_reduction_for_comms(True)
    return model


def batch(rank: Any, inner: int, outer: int, index: int) -> tuple[Tensor, Tensor]:
    """Every block of tokens holds the batch's amax, as it must for current scaling to give one process's scales.

    Sizes swing from batch to batch, so that a stale scale shows.
    """
    pair = [
        sharding.randn(BLOCK * rank.size, n, device=rank.device, seed=2 * index + i)
        for i, n in enumerate((inner, outer))
    ]
    for x in pair:
        x[::BLOCK, 0] = 64.0  # enough to stay the amax after the Hadamard transform, and alone in its run of 16
        x.view(-1, BLOCK, x.shape[1])[:, 1:16, 0] = 0.0
    return pair[0] * (1 + index), pair[1] / (1 + index)


def whole(x: Tensor) -> Tensor:
    """A DTensor's values on all ranks, by way of `comm`, which has an all-gather for every backend."""
    if not is_divided(x):
        return x.detach().clone() if type(x) is Tensor else x.detach() + 0
    group, rows = x.device_mesh.get_group(x.device_mesh.ndim - 1), len(x)  # type: ignore[attr-defined]
    own = local(x).detach() + 0
    padding = own.new_zeros(-(-rows // group.size()) - len(own), *own.shape[1:])
    return comm.all_gather(torch.cat([own, padding]), group).wait()[:rows]


def unwrapped(name: str) -> str:
    """A name without what DDP puts before it."""
    return name.removeprefix("module").lstrip(".")


def step(model: Any, recipe: Any, data: tuple[Tensor, Tensor], group: Any = None, call: Any = None) -> Results:
    """With a group, on this rank's share, and the results are those of all ranks together."""
    x, grad = (sharding.share(each, 0 if group else None, group) for each in data)
    results = sharding.step(model, recipe, x, grad, call)
    for name in ("x", "y") if group else ():
        results[name] = comm.all_gather(results[name], group).wait()
    return {unwrapped(name): whole(x) for name, x in results.items()}


def give_gradients(model: Any, gradients: Results, group: Any) -> None:
    """Replace a sharded model's gradients by those of one process, so that the next steps can be equal bit for bit."""
    for name, parameter in model.named_parameters():
        own = local(parameter.grad)
        start = comm.rank(group) * -(-len(parameter) // comm.size(group)) if is_divided(parameter) else 0
        own.copy_(gradients[unwrapped(name)][start : start + len(own)])


def weights(model: Any) -> Results:
    return {unwrapped(name): whole(x) for name, x in model.named_parameters()}


def expect_equal(rank: Any, label: str, found: Results, expected: Results) -> None:
    assert found.keys() == expected.keys(), sorted(found.keys() ^ expected.keys())
    for name, want in expected.items():
        rank.evidence.error(f"{label}: {name}", (found[name] != want).sum(), 0)


def train_both(rank: Any, models: tuple[Any, Any], optimizers: Any, recipe: Any, group: Any, call: Any = None) -> None:
    """Three steps of one process and of the ranks. Only sums over the tokens may differ, and only by rounding."""
    outer, inner = next(x for x in models[0].parameters() if x.dim() == 2).shape
    for index in range(3):
        data = batch(rank, inner, outer, index)
        expected, found = step(models[0], recipe, data, None, call), step(models[1], recipe, data, group, call)
        sharding.expect_close(rank, found, expected, sharding.budget(rank, recipe, max(len(data[0]), outer)), True)
        give_gradients(models[1], expected, group)
        for optimizer in optimizers:
            optimizer.step()


@contextlib.contextmanager
def shares_sent(kind: str) -> Iterator[list[int]]:
    """The bytes of one rank's share in each "all_gather" or "reduce_scatter", FSDP's own included."""
    sizes: list[int] = []

    def counted(collective: Any, *arguments: Any, **options: Any) -> Any:
        sizes.append(min(x.nbytes for x in (*arguments, *options.values()) if isinstance(x, Tensor)))
        return collective(*arguments, **options)

    with contextlib.ExitStack() as stack:
        for name in (f"{kind}_single", f"{kind}_tensor", f"{kind}_into_tensor"):
            if hasattr(dist, name):
                stack.enter_context(mock.patch.object(dist, name, functools.partial(counted, getattr(dist, name))))
        yield sizes


@contextlib.contextmanager
def saved_for_backward() -> Iterator[list[Tensor]]:
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):  # type: ignore[func-returns-value]
        yield saved


def bytes_held(tensors: list[Any]) -> int:
    """The memory that these tensors keep alive."""
    parts = [part for x in tensors for part in vars(x).values() if hasattr(x, "_quantizer") and type(part) is Tensor]
    storages = [x.untyped_storage() for x in (*parts, *tensors) if not hasattr(x, "_quantizer")]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
