"""For frameworks that capture layers by themselves, as Megatron does."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from tek.common.recipe import Recipe
from tek.pytorch.capture import Session, capture
from tek.pytorch.module.base import TransformerEngineBaseModule
from tek.pytorch.quantization import autocast

# Nothing says when the caller's graphs die, so what they need is kept for good.
_FOREIGN = Session(foreign=True)


def set_capture_start() -> None:
    """Until `set_capture_end`, scales do not advance, weights are cast in every call, and `main_grad` is added to."""
    capture.session = capture.session or _FOREIGN


def set_capture_end() -> None:
    if capture.session is _FOREIGN:
        capture.session = None
    _FOREIGN.kept[:] = {id(x): x for x in _FOREIGN.kept}.values()


def is_graph_capturing() -> bool:
    return capture.session is not None


def _layers(modules: Iterable[torch.nn.Module]) -> Iterator[TransformerEngineBaseModule]:
    for module in modules:
        yield from (layer for layer in module.modules() if isinstance(layer, TransformerEngineBaseModule))


def save_fp8_tensors(modules: Iterable[torch.nn.Module], recipe: Recipe | None) -> list[dict[str, Tensor]]:
    """A copy of each layer's delayed-scaling state, its history first cut or padded to `recipe`'s length."""
    layers = list(_layers(modules))
    if recipe is not None and recipe.delayed():
        with autocast(recipe=recipe, _graph=True):
            for layer in layers:
                if layer._state.tensors():
                    layer.init_fp8_metadata()
    return [{name: x.clone() for name, x in layer._state.tensors().items()} for layer in layers]


def restore_fp8_tensors(modules: Iterable[torch.nn.Module], fp8_tensors: Sequence[dict[str, Tensor]]) -> None:
    """Put back what `save_fp8_tensors` gave, in place. State that was created since returns to its start."""
    layers = list(_layers(modules))
    if len(layers) != len(fp8_tensors):
        raise ValueError(f"fp8_tensors is for {len(fp8_tensors)} layers; accepted: {len(layers)}, as modules has")
    pairs = [(layer._state.tensors(), saved) for layer, saved in zip(layers, fp8_tensors, strict=True)]
    for live, saved in pairs:
        for name in live.keys() & saved.keys():
            if live[name].shape != saved[name].shape:
                found, wanted = tuple(saved[name].shape), tuple(live[name].shape)
                raise ValueError(f"fp8_tensors has {name} of shape {found}; accepted: {wanted}")
    for live, saved in pairs:
        for name, x in live.items():
            x.copy_(saved[name]) if name in saved else x.fill_(name.startswith("scale"))
