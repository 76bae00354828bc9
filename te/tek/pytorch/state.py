"""Everything that quantization keeps for one module between calls."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from tek.common.recipe import Recipe
from tek.pytorch import extra_state
from tek.pytorch.casting import CachingCaster, Caster, Quantizers, make_caster, make_gemms
from tek.pytorch.delayed import Record
from tek.pytorch.mode import MODES, Mode
from tek_kernels.formats import FP32_MAX

#: Which record and column each of a GEMM's tensors has, and the role whose format it takes.
SLOTS = {
    "x": ("scaling_fwd", 0, "x"),
    "weight": ("scaling_fwd", 1, "weight"),
    "output": ("scaling_fwd", 2, "x"),
    "grad": ("scaling_bwd", 0, "grad"),
    "grad_input": ("scaling_bwd", 1, "grad"),
}
_STATES: weakref.WeakValueDictionary[int, "LayerState"] = weakref.WeakValueDictionary()
_serial = itertools.count()
_ByCaching = dict[bool | None, Quantizers]


def state_of(handle: Tensor) -> "LayerState":
    if (state := _STATES.get(int(handle))) is None:
        raise RuntimeError("a module was deleted before its compiled backward pass ran")
    return state


def _resized(history: Tensor, length: int) -> Tensor:
    """The running amax, then the past ones from oldest to newest. The oldest are dropped, or zeros put before them."""
    past = torch.cat([history.new_zeros(length, history.shape[1]), history[1:]])
    return torch.cat([history[:1], past[len(past) - (length - 1) :]])


def _convert_scales(record: Record, ratio: float) -> None:
    """Carry scales over to a format whose largest value is `ratio` times the last one's. A 1 has seen no tensor."""
    record.scale = (record.scale * ratio).clamp(max=FP32_MAX).where(record.scale != 1, 1)


class LayerState:
    """`meta` is TE's `fp8_meta`. Compiled graphs find the state through `handle`, a tensor, so that one graph serves
    every layer and state can be created while it runs.
    """

    def __init__(self, gemms: int = 1) -> None:
        self.gemms = gemms
        self.meta: dict[str, Any] = {"fp8_checkpoint": False, "fp8_group": None, "num_gemms": gemms}
        self._delayed_recipe: Recipe | None = None
        self.forget()
        _STATES[serial := next(_serial)] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor([serial], device="cpu")

    def forget(self) -> None:
        """Drop the resolved quantizers, and with them the cached weight."""
        self._bound: tuple[str, torch.device | None, list[_ByCaching], Mode | None] = "", None, [], None

    def quantizers(
        self, key: str, device: torch.device, is_first_microbatch: bool | None = None, gemm: int = 0
    ) -> Quantizers:
        """One GEMM's quantizers in the mode `key`. A change of mode or device drops the cached weight."""
        bound = self._bound
        if bound[0] != key or bound[1] != device:
            mode = MODES[key]
            bound = self._bound = key, device, self._bind(mode, device), mode
        return bound[2][gemm][is_first_microbatch]

    def _bind(self, mode: Mode, device: torch.device) -> list[_ByCaching]:
        self.meta.update(recipe=mode.recipe, fp8_group=mode.group, fp8_checkpoint=True)
        if mode.scheme.delayed:
            before = self.meta.get("fp8_max_bwd")
            self._place_records(device, mode.scheme.delayed.length, self.tensors(), mode.recipe)
            if before not in (None, now := self.meta["fp8_max_bwd"]):
                _convert_scales(self.meta["scaling_bwd"], now / before)
        return [self._bind_gemm(mode, device, gemm) for gemm in range(self.gemms)]

    def _bind_gemm(self, mode: Mode, device: torch.device, gemm: int) -> _ByCaching:
        x, weight, grad = (self.caster(mode, name, device, gemm) for name in ("x", "weight", "grad"))
        fresh = Quantizers(x, weight, grad, *make_gemms(mode, device), mode.scheme.backward_override)
        copies: list[Tensor] = []
        return {
            None: fresh,
            **{first: fresh._replace(weight=CachingCaster(weight, copies, first)) for first in (True, False)},
        }

    def caster(self, mode: Mode, slot: str, device: torch.device, gemm: int = 0) -> Caster:
        direction, column, role = SLOTS[slot]
        column += gemm * extra_state.WIDTHS[direction.removeprefix("scaling_")]
        return make_caster(mode, role, device, self.meta[direction] if mode.scheme.delayed else None, column)

    def _place_records(self, device: torch.device, length: int, tensors: dict[str, Tensor], recipe: Any) -> None:
        """Have records of this length on this device, holding `tensors`, whose histories are cut or padded to fit."""
        self._delayed_recipe = recipe
        self.meta.update(fp8_max_fwd=recipe.fp8_format.value.max_fwd, fp8_max_bwd=recipe.fp8_format.value.max_bwd)
        for side, width in extra_state.WIDTHS.items():
            record = self.meta.get(f"scaling_{side}")
            if record is None or (record.pool.device, record.pool.length) != (device, length):
                record = self.meta[f"scaling_{side}"] = Record(device, length, width * self.gemms)
            if tensors and tensors[f"scale_{side}"] is not record.scale:
                record.scale = tensors[f"scale_{side}"]
                record.amax_history = _resized(tensors[f"amax_history_{side}"], length)

    def tensors(self) -> dict[str, Tensor]:
        """The live delayed-scaling state, under the keys of a checkpoint; empty if there is none."""
        sides = [side for side in extra_state.WIDTHS if f"scaling_{side}" in self.meta]
        names = ("scale", "amax_history")
        return {f"{name}_{side}": getattr(self.meta[f"scaling_{side}"], name) for side in sides for name in names}

    def save(self) -> Tensor:
        return extra_state.dump(self._delayed_recipe, self.tensors())

    def load(self, payload: Any, device: torch.device) -> None:
        """Take over what `save` or TE wrote. Nothing changes unless all of it is sound."""
        saved = extra_state.load(payload, self.gemms)
        self.forget()  # the cached weight belongs to the weights that are being replaced
        if saved:
            recipe, tensors = saved
            self._place_records(device, len(tensors["amax_history_fwd"]), tensors, recipe)
            self.meta.update(recipe=recipe, fp8_checkpoint=True)

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles take the scales with them, but not the pool that those are views of, or any cache."""
        return {"extra_state": self.save(), "gemms": self.gemms}

    def __setstate__(self, state: dict[str, Any]) -> None:
        LayerState.__init__(self, state.get("gemms", 1))
        self.load(state["extra_state"], torch.device("cpu"))
