"""A model that is divided among a tensor-parallel group, beside the same model in one process."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import tek.pytorch as te
from tek.common import recipe as recipes
from tek.common.scheme import scheme_of, settings
from tek.pytorch.custom_recipes.quantizer_factories import delayed_scaling_factory
from tek.pytorch.device import arch_of, dtype_name
from tek.pytorch.parallel import comm, tensor
from tek.pytorch.tensor import HybridQuantizer
from tek_validation.parity import budgets

Results = dict[str, Tensor]


def _hybrid(role: Any) -> HybridQuantizer:
    per_tensor = te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, None)
    return HybridQuantizer(rowwise_quantizer=per_tensor, columnwise_quantizer=te.MXFP8Quantizer(te.DType.kFloat8E4M3))


BUILT_IN: dict[str, Callable[[], Any]] = {
    "none": lambda: None,
    "delayed": functools.partial(recipes.DelayedScaling, amax_history_len=4),
    "current": recipes.Float8CurrentScaling,
    "block": recipes.Float8BlockScaling,
    "mxfp8": recipes.MXFP8BlockScaling,
    "nvfp4": recipes.NVFP4BlockScaling,
}
RECIPES = BUILT_IN | {
    "square": functools.partial(recipes.Float8BlockScaling, x_block_scaling_dim=2, w_block_scaling_dim=1),
    "row-scaled": functools.partial(recipes.NVFP4BlockScaling, row_scaled_activation=True, disable_rht=True),
    "high_precision": functools.partial(recipes.Float8CurrentScaling, backward_override="high_precision"),
    "dequantized": functools.partial(recipes.MXFP8BlockScaling, backward_override="dequantized"),
    "requested": functools.partial(recipes.CustomRecipe, delayed_scaling_factory),
    "hybrid": functools.partial(recipes.CustomRecipe, _hybrid),
}


@contextlib.contextmanager
def even_alone() -> Iterator[None]:
    """Have a group of one run the collectives too, as it must to try NCCL on one card."""
    before, tensor.FEWEST_RANKS = tensor.FEWEST_RANKS, 1
    try:
        yield
    finally:
        tensor.FEWEST_RANKS = before


def dtype_on(device: torch.device) -> torch.dtype:
    """FP32 shows the smallest differences, and BF16 runs the kernels that training does."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def randn(*shape: int, device: torch.device, seed: int) -> Tensor:
    """The same on every rank. It grows along each side, so that no shard has the whole tensor's amax but the last."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    ramps = torch.linspace(0.5, 1.5, shape[0]).view(-1, *[1] * (len(shape) - 1)), torch.linspace(0.5, 1.5, shape[-1])
    return (x * ramps[0] * ramps[1]).to(device, dtype_on(device))


def share(x: Tensor, dim: int | None, group: Any, halves: bool = False) -> Tensor:
    """This rank's part. A gated layer's rows are those of both `halves`."""
    if dim is None:
        return x
    parts = x.chunk(2, dim) if halves else [x]
    return torch.cat([part.tensor_split(comm.size(group), dim)[comm.rank(group)] for part in parts], dim)


class Pair:
    """`whole` and `part` hold the same random parameters. The dims say where the input and the output are divided."""

    def __init__(self, whole: Any, part: Any, group: Any, dims: tuple[Any, Any], halves: str | None = None) -> None:
        self.whole, self.part, self.group, self.dims = whole, part, group, dims
        self._shares: dict[str, Callable[[Tensor], Tensor]] = {}
        for seed, (name, value) in enumerate(whole.named_parameters()):
            own = part.get_parameter(name)
            dim = next((dim for dim, size in enumerate(own.shape) if size != value.shape[dim]), None)
            gated = halves is not None and halves in name
            self._shares[name] = functools.partial(share, dim=dim, group=group, halves=gated)
            with torch.no_grad():
                value.copy_(randn(*value.shape, device=value.device, seed=100 + seed) * value.shape[-1] ** -0.5)
                value.add_(value.dim() == 1 and "weight" in name)
                own.copy_(self._shares[name](value))

    def expected(self, recipe: Any, x: Tensor, grad: Tensor, call: Any = None) -> Results:
        """This rank's part of what one process gets."""
        found = step(self.whole, recipe, x, grad, call)
        dims = dict(zip(("x", "y"), self.dims, strict=True))
        return {
            name: self._shares[name](value) if name in self._shares else share(value, dims.get(name), self.group)
            for name, value in found.items()
        }

    def found(self, recipe: Any, x: Tensor, grad: Tensor, call: Any = None, partial: Any = ()) -> Results:
        """The gradients that are marked `sequence_parallel`, or are in `partial`, are summed as a trainer would."""
        x, grad = (share(each, dim, self.group) for each, dim in zip((x, grad), self.dims, strict=True))
        with comm.counting() as self.sent:
            results = step(self.part, recipe, x, grad, call, self.group)
        for name, parameter in self.part.named_parameters():
            if name in results and (getattr(parameter, "sequence_parallel", False) or name in partial):
                results[name] = comm.all_reduce(results[name].float(), self.group).wait()
        return results


def step(model: Any, recipe: Any, x: Tensor, grad: Tensor, call: Any = None, group: Any = None) -> Results:
    """The output, every gradient, and the state of delayed scaling."""
    model.zero_grad()
    torch.manual_seed(0)
    x = x.detach().requires_grad_()
    with te.autocast(recipe is not None, recipe=recipe, amax_reduction_group=group):
        y = call(model, x) if call else model(x)
    y.backward(grad)
    results: dict[str, Any] = {"y": y.detach(), "x": x.grad}
    for name, parameter in model.named_parameters():
        if (gradient := getattr(parameter, "main_grad", parameter.grad)) is not None:
            results[name] = gradient
    for name, module in model.named_modules():
        tensors = module._state.tensors() if hasattr(module, "_state") else {}
        results |= {f"{name}.{key}": value.clone() for key, value in tensors.items()}
    return results


def budget(rank: Any, recipe: Any, depth: int, recast: bool = False) -> float:
    """Ranks multiply the bytes that one process does, and differ only in how they round sums of `depth` terms.

    A cast of a value that differs by e moves a share e / step of the codes by a step, which adds √(e·step).
    """
    specs = _specs(recipe)
    narrow = any(budgets.is_narrow(spec, arch_of(rank.device)) for spec in specs)
    error = budgets.gemm(depth, dtype_name(dtype_on(rank.device)), narrow=narrow, fast=True) * math.sqrt(rank.size + 1)
    step = max(map(budgets.quantization, specs), default=0.0) * math.sqrt(12)
    return math.hypot(error, math.sqrt(min(error * step, step**2 / 6))) if recast else error


def deep_budgets(quantized: Results, unquantized: Results, rounding: float) -> dict[str, float]:
    """After many casts, two runs may round independently. Each then lies as far from the unquantized result."""
    allowed = {
        name: math.sqrt(2) * budgets.propagated([_distance(quantized[name], exact)] * 2, exact.numel()) + rounding
        for name, exact in unquantized.items()
        if not _is_state(name)
    }
    return dict.fromkeys(quantized, max(allowed.values())) | allowed


def _is_state(name: str) -> bool:
    return "scale_" in name or "amax_" in name


def _distance(got: Tensor, want: Tensor) -> float:
    return float((got.double() - want.double()).norm() / want.double().norm().clamp(min=1e-30))


def recipe_error(recipe: Any) -> float:
    """How far apart two products are whose operands were rounded independently."""
    coarsest = max(_specs(recipe), key=budgets.quantization, default=None)
    return math.sqrt(2) * budgets.quantized_product(coarsest, coarsest)


def _specs(recipe: Any) -> list[Any]:
    if recipe is None:
        return []
    scheme = scheme_of(settings(recipes.Float8CurrentScaling() if recipe.custom() else recipe))
    return [scheme.x, scheme.weight, scheme.grad]


def expect_close(rank: Any, found: Results, expected: Results, allowed: Any, exact_scales: bool = False) -> None:
    """`allowed` is one relative error, or one for each result."""
    assert found.keys() == expected.keys(), sorted(found.keys() ^ expected.keys())
    for name, want in expected.items():
        got = found[name]
        assert got.shape == want.shape, f"{name} has shape {tuple(got.shape)}, expected {tuple(want.shape)}"
        if exact_scales and _is_state(name):
            rank.evidence.error(name, (got != want).sum(), 0)
        else:
            rank.evidence.error(name, _distance(got, want), allowed[name] if isinstance(allowed, dict) else allowed)
