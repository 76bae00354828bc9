"""Everything that quantization keeps for one module between calls."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tek.common.recipe import Recipe
from tek.common.roles import DelayedScalingRequest
from tek.common.scheme import settings
from tek.pytorch import extra_state, recompute
from tek.pytorch.calibration import Observer
from tek.pytorch.capture import capture
from tek.pytorch.casting import CachingCaster, Quantizers, make_caster, make_gemms
from tek.pytorch.custom_recipes.answers import Answers, linear_roles
from tek.pytorch.custom_recipes.casters import Calibrating, caster_of
from tek.pytorch.delayed import Record
from tek.pytorch.mixed import assemble
from tek.pytorch.mode import MODES, Mode, mode_key
from tek.pytorch.parallel.shared import shared
from tek.pytorch.tensor import Quantizer
from tek.pytorch.tensor.specs import quantizer_for
from tek.pytorch.unquantized import IDENTITY
from tek_kernels.formats import FP32_MAX

#: Which record and column each of a GEMM's tensors has, and the role whose format it takes.
SLOTS = {
    "x": ("scaling_fwd", 0, "x"),
    "weight": ("scaling_fwd", 1, "weight"),
    "output": ("scaling_fwd", 2, "x"),
    "grad": ("scaling_bwd", 0, "grad"),
    "grad_input": ("scaling_bwd", 1, "grad"),
}
_OPERANDS = ("x", "weight", "grad")
_ByCaching = dict[bool | None, Quantizers]


def _place(slot: str, gemm: int) -> tuple[str, int]:
    """A slot's direction, "fwd" or "bwd", and its column there."""
    side = SLOTS[slot][0].removeprefix("scaling_")
    return side, SLOTS[slot][1] + gemm * extra_state.WIDTHS[side]


def _mode_of(request: DelayedScalingRequest, custom: Mode) -> Mode:
    return MODES[mode_key(settings(request.recipe()), custom.group, custom.calibrating)]


def _resized(history: Tensor, length: int) -> Tensor:
    """The running amax, then the past ones from oldest to newest. The oldest are dropped, or zeros put before them."""
    past = torch.cat([history.new_zeros(length, history.shape[1]), history[1:]])
    return torch.cat([history[:1], past[len(past) - (length - 1) :]])


def _convert_scales(record: Record, ratio: float) -> None:
    """Carry scales over to a format whose largest value is `ratio` times the last one's. A 1 has seen no tensor."""
    record.scale = (record.scale * ratio).clamp(max=FP32_MAX).where(record.scale != 1, 1)


class LayerState:
    """`meta` is TE's `fp8_meta`."""

    divisions: tuple[Any, ...] = ()  # each GEMM's `parallel.tensor.Division`, under tensor parallelism

    def __init__(self, gemms: int = 1) -> None:
        self.gemms = gemms
        self.meta: dict[str, Any] = {"fp8_checkpoint": False, "fp8_group": None, "num_gemms": gemms}
        self._delayed_recipe: Recipe | None = None
        self.owner: weakref.ref[Any] | None = None  # the module, which knows the roles of the slots
        self.answers: Answers | None = None
        self._weights: list[tuple[int, Any]] = []  # the quantizers of quantized weights that use a GEMM's slot
        self.forget()

    def forget(self) -> None:
        """Drop the resolved quantizers, and with them the cached weight."""
        self._bound: tuple[str, torch.device | None, list[_ByCaching], Mode | None] = "", None, [], None

    def quantizers(
        self, key: str, device: torch.device, is_first_microbatch: bool | None = None, gemm: int = 0
    ) -> Quantizers:
        """One GEMM's quantizers in the mode `key`. A change of mode or device drops the cached weight."""
        recompute.look_around()
        if capture.session:
            is_first_microbatch = capture.session.flag
        bound = self._bound
        if bound[0] != key or bound[1] != device:
            mode = MODES[key]
            bound = self._bound = key, device, self._bind(mode, device), mode
        return bound[2][gemm][is_first_microbatch]

    def _bind(self, mode: Mode, device: torch.device) -> list[_ByCaching]:
        slots = [(name, gemm) for gemm in range(self.gemms) for name in _OPERANDS]
        for slot in slots if mode.scheme.factory else ():
            self._answer(mode, *slot)  # so that a bad one changes nothing
        bound = [self._bind_gemm(mode, device, gemm) for gemm in range(self.gemms)]
        self.meta.update(recipe=mode.recipe, fp8_group=mode.group, fp8_checkpoint=True)
        return bound

    def _bind_gemm(self, mode: Mode, device: torch.device, gemm: int) -> _ByCaching:
        if mode.calibrating:
            x, weight = (self._observer(mode, name, device, gemm) for name in ("x", "weight"))
            return dict.fromkeys((None, True, False), assemble(x, weight, IDENTITY, device, None))
        x, weight, grad = (self.caster(mode, name, device, gemm) for name in _OPERANDS)
        if mode.scheme.factory:
            fresh = assemble(x, weight, grad, device, mode.scheme.backward_override)
        else:
            fresh = Quantizers(x, weight, grad, *make_gemms(mode, device), mode.scheme.backward_override)
        if weight is IDENTITY:
            return dict.fromkeys((None, True, False), fresh)
        copies: list[Tensor] = []
        return {
            None: fresh,
            **{first: fresh._replace(weight=CachingCaster(weight, copies, first)) for first in (True, False)},
        }

    def _observer(self, mode: Mode, slot: str, device: torch.device, gemm: int) -> Any:
        """A slot's caster while calibrating. It quantizes nothing, whatever the recipe."""
        answer = self._answer(mode, slot, gemm)
        if isinstance(answer, Quantizer):
            return Calibrating(answer)
        mode = _mode_of(answer, mode) if answer else mode
        record = self._record(mode, device, "fwd")
        assert record  # no other recipe has a mode for calibrating
        return Observer(mode, record, _place(slot, gemm)[1])

    def _answer(self, mode: Mode, slot: str, gemm: int) -> Quantizer | DelayedScalingRequest | None:
        """What the mode's factory gives for a slot; None under a built-in recipe."""
        if (factory := mode.scheme.factory) is None:
            return None
        if self.answers is None or self.answers.factory != factory:
            owner = self.owner() if self.owner else None
            roles = owner._roles if owner is not None else lambda fwd, _: linear_roles(None, fwd, self.gemms)
            self.answers = Answers(factory, roles, self.gemms)
        return self.answers.get(*_place(slot, gemm))

    def caster(self, mode: Mode, slot: str, device: torch.device, gemm: int = 0) -> Any:
        caster, owner = self._whole_caster(mode, slot, device, gemm), self.owner and self.owner()
        for held in getattr(owner, "_token_groups", ()) if slot in ("x", "grad") else ():
            caster = shared(caster, 0, held.group)
        return self.divisions[gemm].caster(caster, slot) if self.divisions else caster

    def _whole_caster(self, mode: Mode, slot: str, device: torch.device, gemm: int) -> Any:
        answer = self._answer(mode, slot, gemm)
        if isinstance(answer, DelayedScalingRequest):
            mode = _mode_of(answer, mode)
        elif answer is not None:
            return caster_of(answer, device)
        side, column = _place(slot, gemm)
        return make_caster(mode, SLOTS[slot][2], device, self._record(mode, device, side), column)

    def public_quantizer(self, key: str, slot: str, device: torch.device, gemm: int = 0) -> Quantizer:
        """A slot's quantizer as users know them. Under delayed scaling, its scale and amax are the slot's."""
        mode = MODES[key]
        if isinstance(answer := self._answer(mode, slot, gemm), Quantizer):
            return answer
        caster = self.caster(mode, slot, device, gemm)
        quantizer = quantizer_for(caster.spec, device, caster.state)
        if caster.state:
            quantizer._record, quantizer._follows_module = self.meta[SLOTS[slot][0]], slot == "weight"
        return quantizer

    def link_weights(self, weights: Iterable[tuple[int, Any]]) -> None:
        """Have each GEMM's quantized weight, if it is under delayed scaling, use its slot whenever it is written."""
        found = [(gemm, x) for gemm, x in weights if getattr(getattr(x, "_quantizer", None), "_follows_module", False)]
        self._weights = [(gemm, x._quantizer) for gemm, x in found]
        if found and (tensors := self.tensors()) and not found[0][1].is_meta:
            self._place_records(found[0][1].device, len(tensors["amax_history_fwd"]), tensors, self._delayed_recipe)

    def _record(self, mode: Mode, device: torch.device, side: str) -> Record | None:
        """One direction's record, as the mode needs it, if it needs one."""
        if not mode.scheme.delayed:
            return None
        before = self.meta.get("fp8_max_bwd")
        self._place_records(device, mode.scheme.delayed.length, self.tensors(), mode.recipe)
        if before not in (None, now := self.meta["fp8_max_bwd"]):
            _convert_scales(self.meta["scaling_bwd"], now / before)
        return self.meta[f"scaling_{side}"]

    def _place_records(self, device: torch.device, length: int, tensors: dict[str, Tensor], recipe: Any) -> None:
        """Have records of this length on this device, holding `tensors`, whose histories are cut or padded to fit."""
        self._delayed_recipe = recipe
        self.meta.update(fp8_max_fwd=recipe.fp8_format.value.max_fwd, fp8_max_bwd=recipe.fp8_format.value.max_bwd)
        for side, width in extra_state.WIDTHS.items():
            record = self.meta.get(f"scaling_{side}")
            if record is None or (record.pool.device, record.pool.length) != (device, length):
                self.forget()
                record = self.meta[f"scaling_{side}"] = Record(device, length, width * self.gemms)
            if tensors and tensors[f"scale_{side}"] is not record.scale:
                record.scale = tensors[f"scale_{side}"]
                record.amax_history = _resized(tensors[f"amax_history_{side}"], length)
        for gemm, quantizer in self._weights:
            quantizer._record = record = self.meta["scaling_fwd"]
            quantizer.scale, quantizer.amax = record.slot(_place("weight", gemm)[1])

    def resize(self, length: int) -> None:
        if tensors := self.tensors():
            self._place_records(tensors["scale_fwd"].device, length, tensors, self._delayed_recipe)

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
