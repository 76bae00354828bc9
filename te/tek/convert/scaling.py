"""Delayed-scaling state, between PyTorch's `_extra_state` and Flax's `fp8_metas`. Its pickle needs torch."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np

from tek.common.recipe import DelayedScaling
from tek.convert.entries import Entries, as_numpy, as_tensor

COLLECTION = "fp8_metas"
#: Each tensor of a GEMM, with its direction and its slot there in PyTorch. The other slots are idle.
_SLOTS = {"x": ("fwd", 0), "kernel": ("fwd", 1), "grad": ("bwd", 0)}
_WIDTHS = {"fwd": 3, "bwd": 2}


def _extra_state() -> Any:
    if importlib.util.find_spec("torch") is None:
        raise ImportError("delayed-scaling state is a pickle of torch's tensors: install torch, or pass scaling=False")
    from tek.pytorch import extra_state

    return extra_state


def read(payload: Any, postfixes: Sequence[str]) -> dict[str, np.ndarray]:
    """The variables of a module with one GEMM for each postfix. There are none if the payload holds no state."""
    if payload is None or (hasattr(payload, "shape") and 0 in payload.shape):
        return {}
    load = _extra_state().load
    saved = load(as_tensor(payload.copy()) if isinstance(payload, np.ndarray) else payload, len(postfixes))
    state = {}
    for gemm, postfix in enumerate(postfixes if saved else ()):
        for name, (side, slot) in _SLOTS.items():
            column = gemm * _WIDTHS[side] + slot
            state[f"{name}{postfix}_scale"] = as_numpy(saved[1][f"scale_{side}"])[column, None]
            state[f"{name}{postfix}_amax_history"] = as_numpy(saved[1][f"amax_history_{side}"])[:, column]
    return state


def gather(state: Entries, children: Sequence[str], postfixes: Sequence[str]) -> dict[str, np.ndarray]:
    """One module's state in PyTorch's layout. Children that share a GEMM give their least scale and largest amaxes."""
    if (first := f"{children[0]}x{postfixes[0]}_amax_history") not in state:
        return {}
    arrays, length = {}, as_numpy(state[first]).size
    for side, width in _WIDTHS.items():
        arrays[f"scale_{side}"] = np.ones(width * len(postfixes), np.float32)
        arrays[f"amax_history_{side}"] = np.zeros((length, width * len(postfixes)), np.float32)
    for gemm, postfix in enumerate(postfixes):
        for name, (side, slot) in _SLOTS.items():
            column, stems = gemm * _WIDTHS[side] + slot, [child + name + postfix for child in children]
            scale = np.min([state.take(f"{stem}_scale", 1) for stem in stems])
            arrays[f"scale_{side}"][column] = scale or 1  # zeros are Flax's state of a layer that no loss used
            histories = [state.take(f"{stem}_amax_history", length) for stem in stems]
            arrays[f"amax_history_{side}"][:, column] = np.max(histories, 0)
    return arrays


def write(arrays: dict[str, np.ndarray], recipe: Any) -> np.ndarray:
    """The payload for what `gather` gave."""
    if not arrays:
        return np.empty(0, np.uint8)
    length = len(arrays["amax_history_fwd"])
    recipe = DelayedScaling(amax_history_len=length) if recipe is None else recipe
    if not isinstance(recipe, DelayedScaling) or recipe.amax_history_len != length:
        raise ValueError(f"recipe is {recipe!r}; accepted: None, or DelayedScaling with amax_history_len={length}")
    return as_numpy(_extra_state().dump(recipe, {name: as_tensor(x) for name, x in arrays.items()}))
