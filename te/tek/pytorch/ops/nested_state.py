"""An op's `_extra_state`: a module's, cut to the op's own quantizers and nested under "forward" and "backward"."""

from typing import Any

import torch
from torch import Tensor

from tek.pytorch import extra_state
from tek.pytorch.extra_state import WIDTHS
from tek_kernels.delayed.options import MAX_HISTORY

SIDES = {"forward": "fwd", "backward": "bwd"}
_STARTS = {"scale": 1.0, "amax_history": 0.0}
#: In each direction, the columns of a module's state that an op's quantizers are.
Columns = dict[str, list[int]]


def nested(flat: dict[str, Any], columns: Columns) -> dict[str, Any]:
    saved: dict[str, Any] = {"tek_version": flat["tek_version"]}
    for mode, side in SIDES.items():
        if columns[mode]:
            tensors = {f"{name}_{side}": flat[f"{name}_{side}"][..., columns[mode]] for name in _STARTS}
            saved[mode] = {"recipe": flat["recipe"], **tensors, "extra_fp8_variables": {}}
    return saved


def _flat(saved: dict[str, Any], columns: Columns, gemms: int) -> dict[str, Any] | None:
    """The slots that the op has no use for are as they start."""
    if "recipe" in saved:
        return saved
    if unknown := saved.keys() - {*SIDES, "tek_version"}:
        raise ValueError(f"it has the entries {sorted(map(str, unknown))}, not 'forward' and 'backward'")
    parts = {mode: saved[mode] for mode in SIDES if columns[mode] and saved.get(mode) is not None}
    if not parts:
        return None
    mode, first = next(iter(parts.items()))
    flat = {"recipe": first["recipe"]}
    if (history := first.get(f"amax_history_{SIDES[mode]}")) is None:
        return flat  # which is sound if the recipe has no state
    if len(history) > MAX_HISTORY:
        raise ValueError(f"its amax history has {len(history)} entries, not 1 to {MAX_HISTORY}")
    for mode, side in SIDES.items():
        for name, start in _STARTS.items():
            lead = () if name == "scale" else (len(history),)
            x = flat[key := f"{name}_{side}"] = torch.full(
                (*lead, WIDTHS[side] * gemms), start, dtype=torch.float32, device="cpu"
            )
            if mode in parts:
                given, shape = parts[mode][key], (*lead, len(columns[mode]))
                if not isinstance(given, Tensor) or given.shape != shape:
                    raise ValueError(f"{key} is not a tensor of shape {list(shape)}, as this op has")
                x[..., columns[mode]] = given
    return flat


def as_module_state(payload: Any, columns: Columns, gemms: int) -> Tensor:
    """The payload that a module would have saved, given that or an op's. It raises unless all of it is sound."""
    found = extra_state.load(payload, gemms, lambda saved: _flat(saved, columns, gemms))
    return extra_state.dump(*found or (None, {}))
