"""`compare`: what each recipe costs a model in accuracy, layer by layer."""

import contextlib
import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from tek.common import recipe as kinds
from tek.common.recipe import Recipe
from tek.debug.pytorch.intercept import READERS, Choices, intercept
from tek.debug.pytorch.routing import part_name
from tek.debug.report import Comparison, LayerError
from tek.pytorch.casting import Quantizers
from tek.pytorch.linear_function import linear
from tek.pytorch.mode import local
from tek.pytorch.module import checks
from tek.pytorch.module.converted import conv1d_class
from tek.pytorch.quantization import autocast
from tek.pytorch.state import LayerState
from tek.pytorch.tensor.base import plain
from tek.pytorch.unquantized import UNQUANTIZED
from tek.pytorch.watch import watch

_RECIPES: dict[str, Callable[[], Recipe]] = {
    "delayed": functools.partial(kinds.DelayedScaling, amax_history_len=16),
    "current": kinds.Float8CurrentScaling,
    "block": kinds.Float8BlockScaling,
    "mxfp8": kinds.MXFP8BlockScaling,
    "nvfp4": kinds.NVFP4BlockScaling,
}


def _named(recipes: Any) -> dict[str, Recipe]:
    given = list(_RECIPES) if recipes is None else [recipes] if isinstance(recipes, str | Recipe) else recipes
    if not isinstance(given, Mapping | Sequence) or not given:
        raise ValueError(f"recipes is {recipes!r}; accepted: None, or a list or dict of at least one recipe")
    named: dict[str, Recipe] = {}
    for label, one in given.items() if isinstance(given, Mapping) else ((None, one) for one in given):
        if not isinstance(one, Recipe) and one not in tuple(_RECIPES):
            raise ValueError(f"recipes has {one!r}; accepted: a recipe, or one of {', '.join(_RECIPES)}")
        label = str(label or (one if isinstance(one, str) else type(one).__name__))
        label = f"{label} {len(named) + 1}" if label in named else label
        named[label] = _RECIPES[one]() if isinstance(one, str) else copy.copy(one)
        if named[label].delayed():
            named[label].reduce_amax = False  # type: ignore[attr-defined]  # other ranks need not take part
    return named


def _widened(x: Tensor) -> Tensor:
    x = plain(x, "a tensor").detach()
    return x.to(torch.float32 if x.is_floating_point() else x.dtype, copy=True)


def _fields(x: Any) -> dict[str, Any]:
    """Of a dataclass, which torch's trees do not enter."""
    found = fields(x) if is_dataclass(x) and not isinstance(x, type) else ()
    return {field.name: getattr(x, field.name, None) for field in found}


def _tensors(tree: Any) -> list[Tensor]:
    found = []
    for x in tree_leaves(tree):
        found += [x] if isinstance(x, Tensor) else _tensors(inner) if (inner := _fields(x)) else []
    return found


def _widened_tree(tree: Any) -> Any:
    def widen(x: Any) -> Any:
        if inner := _fields(x):
            x = copy.copy(x)
            for name, value in inner.items():
                object.__setattr__(x, name, _widened_tree(value))  # it may be frozen
        return _widened(x) if isinstance(x, Tensor) else x

    return tree_map(widen, tree)


def _fp32_copy(model: torch.nn.Module) -> torch.nn.Module:
    memo: dict[int, Any] = {id(buffer): _widened(buffer) for buffer in model.buffers()}
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"model's {name} is on the meta device; accepted: a model with values")
        memo[id(parameter)] = twin = torch.nn.Parameter(_widened(parameter), parameter.requires_grad)
        if hasattr(parameter, "main_grad") or hasattr(parameter, "get_main_grad"):
            twin.main_grad = torch.zeros_like(twin)  # type: ignore[attr-defined]
    for module in model.modules():  # deepcopy refuses the outputs that a module has kept, with their graphs
        memo |= {id(x): _widened(x) for x in vars(module).values() if isinstance(x, Tensor) and not x.is_leaf}
    return copy.deepcopy(model, memo)


def _ratio(errors: Tensor, sizes: Tensor) -> Tensor:
    """Of two sums of squares. An exact zero is no error."""
    return (errors / sizes).sqrt().masked_fill(errors == 0, 0)


def _error(actual: Tensor, exact: Tensor) -> float:
    """The relative error of a whole matrix, of its average row or of its average column, whichever is largest.

    An outlier that flushes the other tokens or features to zero is itself exact, and hides them in the first.
    """
    errors, sizes = ((x.detach().double().reshape(-1, x.shape[-1])).square() for x in (actual - exact, exact))
    ratios = [_ratio(errors.sum(), sizes.sum())]
    for dim in (0, 1):
        if (seen := sizes.sum(dim) > 0).any():
            ratios.append(_ratio(errors.sum(dim), sizes.sum(dim))[seen].clamp(max=1).mean())
    return float(torch.stack(ratios).max())


@dataclass
class _Use:
    """One call of a linear layer in FP32. It is that call's `intercept.Observer`."""

    activation: Any = None
    weight: Any = None
    gradient: Any = None

    def inspect(self, name: str, tensor: Tensor, row: Any = None, col: Any = None) -> None:
        setattr(self, name, tensor.detach().to(torch.float32, copy=name != "weight"))

    def modify(self, gemm: str, name: str, tensor: Tensor) -> Tensor:
        return tensor

    def is_whole(self) -> bool:
        """A checkpoint stops recomputing once it has what it needs, and an expert may get no tokens."""
        return self.weight is not None and self.activation is not None and self.activation.numel() > 0

    def products(self, state: LayerState, recipe: Recipe | None) -> dict[str, Tensor]:
        """The results of the GEMMs, on these operands."""
        x, weight = (t.detach().requires_grad_(self.gradient is not None) for t in (self.activation, self.weight))
        with torch.enable_grad(), autocast(recipe is not None, recipe=recipe):
            q = UNQUANTIZED if recipe is None else state.quantizers(local.autocast.key, x.device)
            y = linear(x, weight, None, q, torch.float32)
        if self.gradient is None:
            return {"fprop": y}
        dx, dw = torch.autograd.grad(y, (x, weight), self.gradient.reshape(y.shape))
        return {"fprop": y.detach(), "dgrad": dx, "wgrad": dw}


class _Trial:
    """An FP32 copy of a model, whose linear layers are recorded or quantized at will."""

    def __init__(self, model: torch.nn.Module, batch: Any, forward: Callable[[Any, Any], Any] | None) -> None:
        batch = dict(batch) if isinstance(batch, Mapping) else batch
        self._model, self._batch, self._forward = _fp32_copy(model), batch, forward
        self._buffers = list(zip(self._model.buffers(), model.buffers(), strict=True))
        self._key: Any = None  # of the recipe under trial
        self._names = {id(module): name or type(module).__name__ for name, module in self._model.named_modules()}
        self._seed = int(torch.randint(2**62, (), device="cpu"))
        self.uses: dict[str, list[_Use]] = {}
        self._states: Mapping[str, LayerState] | None = None  # of the layers to quantize; None while recording
        self._devices = {x.device for x in (*model.parameters(), *_tensors(batch)) if x.is_cuda}
        for module in self._model.modules():
            if type(module).forward in (torch.nn.Linear.forward, conv1d_class().forward):
                module.register_forward_hook(self._after_linear, prepend=True, with_kwargs=True)

    def _use(self, name: str) -> _Use:
        """A recomputed call is recorded too: under a reentrant checkpoint, it is the one that gets a gradient."""
        self.uses.setdefault(name, []).append(use := _Use())
        return use

    def _quantizers(self, name: str, device: torch.device) -> Quantizers:
        """A model's own `autocast` may switch quantizing off, but does not choose the recipe."""
        state = (self._states or {}).get(name)
        return state.quantizers(self._key, device) if state and local.autocast.key else UNQUANTIZED

    def _wrap(self, outer: Any, module: Any, gemm: int, inp: Tensor, own: Quantizers) -> Quantizers:
        if id(module) not in self._names:  # another thread's
            return outer(module, gemm, inp, own) if outer else own
        name = part_name(self._names[id(module)], module, gemm)
        if self._states is not None:
            return self._quantizers(name, inp.device)
        return intercept(UNQUANTIZED, Choices(frozenset(READERS)), self._use(name), inp.device)

    def _after_linear(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], y: Tensor) -> Tensor:
        name, (x,) = self._names[id(module)], (*args, *kwargs.values())
        weight = module.weight if type(module).forward is torch.nn.Linear.forward else module.weight.t().contiguous()
        if self._states is not None:
            q = self._quantizers(name, x.device)
            return y if q is UNQUANTIZED else linear(x, weight, module.bias, q, y.dtype)
        use = self._use(name)
        use.inspect("activation", x)
        use.inspect("weight", weight)
        if y.requires_grad:
            y.register_hook(functools.partial(use.inspect, "gradient"))
        return y

    @contextlib.contextmanager
    def _watching(self, states: Mapping[str, LayerState] | None) -> Iterator[None]:
        outer, self._states = watch.wrap, states
        watch.wrap = functools.partial(self._wrap, outer)
        try:
            yield
        finally:
            watch.wrap = outer

    def _call(self) -> Any:
        """Every call gets the same dropout masks, and buffers and a batch that no earlier one has changed."""
        for generator in (torch.default_generator, *(torch.cuda.default_generators[d.index] for d in self._devices)):
            generator.manual_seed(self._seed)
        for twin, buffer in self._buffers:  # one that the model replaced is a cache, which other attributes describe
            if twin.shape == buffer.shape:
                twin.detach().copy_(buffer.detach())
        batch = _widened_tree(self._batch)
        if self._forward:
            return self._forward(self._model, batch)
        if isinstance(batch, dict):
            return self._model(**batch)
        return self._model(*batch) if isinstance(batch, tuple | list) else self._model(batch)

    def record(self, loss: Callable[[Any], Tensor] | None) -> list[Tensor]:
        with self._watching(None), torch.set_grad_enabled(loss is not None):
            output = self._call()
            if loss is not None:
                value = loss(output)
                if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
                    found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
                    raise ValueError(f"loss returned {found}; accepted: one number that has a gradient")
                value.backward()
                self._model.zero_grad()
        return _floats(output)

    def run(self, recipe: Recipe, states: Mapping[str, LayerState]) -> list[Tensor]:
        with self._watching(states), torch.no_grad(), autocast(recipe=recipe):
            self._key = local.autocast.key
            return _floats(self._call())


def _floats(output: Any) -> list[Tensor]:
    return [plain(x, "the output").detach() for x in _tensors(output) if x.is_floating_point()]


def _output_error(actual: list[Tensor], exact: list[Tensor]) -> float:
    """NaN if there is nothing to compare. Equal infinities, such as masked logits, are left out."""
    if not exact or [x.shape for x in actual] != [x.shape for x in exact]:
        return math.nan
    errors = sum(
        float((a - b).masked_fill(a == b, 0).double().square().sum()) for a, b in zip(actual, exact, strict=True)
    )
    sizes = sum(float(b.nan_to_num(math.nan, 0, 0).double().square().sum()) for b in exact)
    return float(_ratio(*torch.tensor([errors, sizes], dtype=torch.float64, device="cpu")))


def _measure(uses: list[_Use], recipes: Mapping[str, Recipe], states: Mapping[str, LayerState]) -> dict[str, Any]:
    """For each recipe and GEMM, the largest error of a layer's calls."""
    errors: dict[str, dict[str, float]] = {label: {} for label in recipes}
    for label, recipe in recipes.items():
        for use in uses if recipe.delayed() or recipe.custom() else ():
            use.products(states[label], recipe)  # gives delayed scaling its history
    for use in uses:
        exact = use.products(LayerState(), None)
        for label, recipe in recipes.items():
            for gemm, product in use.products(states[label], recipe).items():
                error, before = _error(product, exact[gemm]), errors[label].get(gemm, 0.0)
                errors[label][gemm] = error if math.isnan(error) else max(before, error)
    return errors


@contextlib.contextmanager
def _isolated(model: torch.nn.Module) -> Iterator[None]:
    """Undo the caller's modes for a while, and give back the random generators and the gradients as they were."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)  # it would give the linear layers nested tensors
        for parameter in model.parameters():  # a loss may use the model's own
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        gpus = torch.cuda.is_initialized()
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count()) if gpus else []))
        for kind in ("cpu", "cuda") if gpus else ("cpu",):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def compare(
    model: torch.nn.Module,
    batch: Any,
    recipes: Sequence[Recipe | str] | Mapping[str, Recipe | str] | None = None,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    forward: Callable[[Any, Any], Any] | None = None,
    by: str = "layer",
) -> Comparison:
    """Run an FP32 copy of `model` under each recipe, and rank its linear layers by the error that they add.

    `batch` is the model's argument, a tuple of them or a dict of keywords; or `forward(model, batch)` makes the call.
    With `loss(output)`, the two backward GEMMs are measured too. `by="layer"` ranks by the error of a layer's own
    GEMMs on exact operands. `by="output"` ranks by that of the model's output when only that layer is quantized, which
    takes a forward pass for each layer and recipe. The model, the batch and the random generators are left unchanged.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; accepted: a torch.nn.Module")
    if local.autocast.key or any(local.autocast.outer_keys):
        raise RuntimeError("compare was called inside autocast; accepted: outside it, with the recipe in recipes")
    named, by = _named(recipes), checks.choice("by", by, ("layer", "output"))
    loss, forward = checks.optional_callable("loss", loss), checks.optional_callable("forward", forward)
    with _isolated(model):
        trial = _Trial(model, batch, forward)
        exact = trial.record(loss)
        uses = {name: [use for use in calls if use.is_whole()] for name, calls in trial.uses.items()}
        if not (states := {name: {label: LayerState() for label in named} for name in uses if uses[name]}):
            raise ValueError("model ran no linear layer on any token; accepted: one with tek's or torch.nn.Linear")
        if by == "output" and not exact:
            raise ValueError('model gave no floating-point tensor; accepted with by="output": at least one')

        def effect(label: str, *layers: str) -> float:
            return _output_error(trial.run(named[label], {name: states[name][label] for name in layers}), exact)

        layers = []
        for name, own in states.items():
            gemms = _measure(uses.pop(name), named, own)
            effects = {label: effect(label, name) for label in named} if by == "output" else None
            layers.append(LayerError.of(name, gemms, effects))
        return Comparison.of(layers, {label: effect(label, *states) for label in named}, by)
