"""`convert`: make the linear layers of an existing model tek's."""

import fnmatch
import inspect
import numbers
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from tek.common.recipe import Recipe
from tek.common.scheme import settings
from tek.pytorch.module import Linear
from tek.pytorch.module.converted import Converted, adopt, conv1d_class
from tek.pytorch.quantization import autocast
from tek.pytorch.tensor.base import FLOAT_TYPES

#: Casts cost time in proportion to in_features + out_features, and the GEMMs save it in proportion to their product.
#: So a layer's gain follows the harmonic mean of the two. From this size on, both delayed and current scaling save
#: GPU time with 4,096 tokens or more: docs/hugging-face.md has the measurement.
MIN_FEATURES = 2048

Choice = str | nn.Module | type[nn.Module] | Callable[[str, nn.Module], bool]


class Conversion(NamedTuple):
    """What `convert` made of each linear layer. A layer that has several names is listed under its first."""

    converted: list[str]
    left: dict[str, str]  # with the reason

    def __str__(self) -> str:
        count = f"{len(self.converted)} of {len(self.converted) + len(self.left)} linear layers are tek's"
        return "\n".join([count, *(f"  left {name or 'the model'}: {why}" for name, why in self.left.items())])


class _UnderRecipe:
    """A model's `forward`, inside `autocast` while it trains. Hooks would not do: peft calls `forward` itself."""

    recipe: Recipe

    def __init__(self, model: nn.Module, index: int) -> None:
        self.model, self.index, self.__wrapped__ = model, index, model.forward  # Trainer reads the signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.model.training:
            return self.__wrapped__(*args, **kwargs)
        with autocast(recipe=self.recipe):
            return self.__wrapped__(*args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps, unwraps and binds a `forward` as it would a method. A real one could not be pickled."""

        def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return model._under_recipe[self.index](*args, **kwargs)

        signature, first = inspect.signature(self), inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
        return forward


def _refuse_replicas() -> NoReturn:
    raise RuntimeError("DataParallel cannot copy a model that convert gave a recipe; accepted: DDP or FSDP")


def _give_recipe(model: nn.Module, recipe: Recipe) -> None:
    """Other libraries may have wrapped or removed an earlier call's wrapper, and there is no telling which."""
    own = vars(model)
    wrappers = own.setdefault("_under_recipe", [])
    if not isinstance(own.get("forward"), _UnderRecipe):
        own["forward"] = _UnderRecipe(model, len(wrappers))
        wrappers.append(own["forward"])
    for wrapper in wrappers:
        wrapper.recipe = recipe
    own["_replicate_for_data_parallel"] = _refuse_replicas  # each replica would call the first GPU's model


def _stacks_experts(module: nn.Module) -> bool:
    return "Experts" in type(module).__name__ and any(x.dim() == 3 for x in module.parameters(recurse=False))


def _kind(module: nn.Module) -> Any:
    """The class of linear layer that a module is, if any."""
    return next((kind for kind in (nn.Linear, conv1d_class(), Linear) if isinstance(module, kind)), None)


def _matches(choice: Choice, name: str, module: nn.Module) -> bool:
    if isinstance(choice, str):
        return fnmatch.fnmatchcase(name, choice) or fnmatch.fnmatchcase(name, "*." + choice)
    if isinstance(choice, nn.Module):
        return module is choice
    if isinstance(choice, type):
        return isinstance(module, choice)
    return _kind(module) is not None and bool(choice(name, module))


def _skipped(model: nn.Module, skip: Choice | Iterable[Choice] | None) -> set[nn.Module]:
    """The modules that `skip` chooses, and all inside them."""
    single = isinstance(skip, str) or callable(skip) or not isinstance(skip, Iterable)
    sliced = isinstance(skip, nn.ModuleList | nn.Sequential) and skip not in model.modules()
    choices: Any = () if skip is None else [skip] if single and not sliced else skip
    found: set[nn.Module] = set()
    for choice in choices:
        if not (isinstance(choice, str) or callable(choice)):
            raise TypeError(f"skip holds {choice!r}; accepted: names, modules, classes or functions")
        chosen = [x for name, x in model.named_modules(remove_duplicate=False) if _matches(choice, name, x)]
        if not chosen and isinstance(choice, str | nn.Module):
            given = repr(choice) if isinstance(choice, str) else f"a {type(choice).__name__}"
            raise ValueError(f"skip holds {given}, which is not in the model; accepted: what named_modules() lists")
        found.update(inner for module in chosen for inner in module.modules())
    return found


def _why_left(layer: Any, kind: Any, min_features: float) -> str | None:
    own = type(layer)
    if own.forward is not kind.forward:
        return f"{own.__name__} has a forward of its own"
    if "forward" in vars(layer):
        return "its forward has been replaced, as by a device map; convert first"
    if own.get_extra_state is not nn.Module.get_extra_state:
        return f"{own.__name__} has an extra state of its own"
    if nn.utils.parametrize.is_parametrized(layer):
        return "it is parametrized; convert first"
    if type(weight := layer.weight) not in (nn.Parameter, torch.Tensor) or weight.dim() != 2:
        return f"its weight is a {type(weight).__name__}, not a plain matrix; convert before sharding or quantizing"
    if weight.dtype not in FLOAT_TYPES:
        return f"its weight has type {weight.dtype}"
    size = 2 * weight.numel() / max(sum(weight.shape), 1)
    if not size or size < min_features:
        shape = "x".join(map(str, weight.shape))
        return f"too small to gain: {shape} has a harmonic mean of {int(size)}, and min_features is {min_features}"
    return None


def _check(model: Any, min_features: Any, recipe: Any, extra_state: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; accepted: a torch.nn.Module")
    if not isinstance(min_features, numbers.Real) or not float(min_features) >= 0:
        raise ValueError(f"min_features is {min_features!r}; accepted: a number, 0 or more")
    if extra_state not in (True, False, None):
        raise TypeError(f"extra_state is {extra_state!r}; accepted: True, False or None")
    if recipe is not None:
        settings(recipe)
        if getattr(model.forward, "__func__", None) is nn.Module.forward:
            kind = type(model).__name__
            raise ValueError(f"recipe is given for a {kind}, which is never called; accepted: a module with a forward")


def convert(
    model: nn.Module,
    *,
    skip: Choice | Iterable[Choice] | None = None,
    min_features: float = MIN_FEATURES,
    recipe: Recipe | None = None,
    extra_state: bool | None = None,
) -> Conversion:
    """Make each `torch.nn.Linear`, and each `Conv1D` of transformers, a tek `Linear` too, in place.

    The layers quantize inside `autocast`, and compute what they did before outside it. They keep their parameters,
    their hooks and their keys in a state dict.

    `skip` leaves modules alone, with all that is inside them. It takes one or several of: a module or its class; a name
    or the end of one, with wildcards ("lm_head", "layers.0", "*_proj"); a function of a layer's name and the layer.
    `min_features` leaves a layer alone if the harmonic mean of its two sizes is less.
    `recipe` has the model enter `autocast` by itself whenever it is in training mode, which overrides an outer one.
    `extra_state` gives delayed scales keys of their own in a state dict. Otherwise they are in its metadata, which
    `torch.save` keeps and safetensors does not. With None, a layer that an earlier call converted stays as it is.
    """
    _check(model, min_features, recipe, extra_state)
    reasons = {x.out_proj: "its parent reads its weight and never calls it" for x in model.modules() if _is_mha(x)}
    reasons |= dict.fromkeys(skipped := _skipped(model, skip), "chosen by skip")
    layers = {name: (layer, kind) for name, layer in model.named_modules() if (kind := _kind(layer))}
    result = Conversion([], {})
    for name, (layer, kind) in layers.items():
        if not isinstance(layer, Linear) and (why := reasons.get(layer) or _why_left(layer, kind, min_features)):
            result.left[name] = why
        else:
            result.converted.append(name)
    stacked = [name for name, module in model.named_modules() if _stacks_experts(module)]
    result.left.update(dict.fromkeys(stacked, "its experts' weights are stacked, and it multiplies by them itself"))
    for name in result.converted:
        layer, kind = layers[name]
        if isinstance(layer, Converted) or kind is not Linear:
            adopt(layer, name, kind is not nn.Linear, extra_state)
    if recipe is not None:
        _give_recipe(model, recipe)
    if kept := [name for name in result.converted if layers[name][0] in skipped]:
        warnings.warn(f"skip chooses {kept[0] or 'the model'}, which is tek's already and stays so", stacklevel=2)
    if not result.converted:
        first = next((f"{name or 'the model'}: {why}" for name, why in result.left.items()), "it has no linear layer")
        warnings.warn(f"convert changed no layer of the model ({first})", stacklevel=2)
    return result


def _is_mha(module: nn.Module) -> bool:
    return type(module).forward is nn.MultiheadAttention.forward
