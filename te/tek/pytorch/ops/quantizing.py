"""The quantizers and the scaling state of a basic op, which are those of a module with enough GEMMs."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.common.recipe import Recipe
from tek.common.roles import QuantizerRole
from tek.common.scheme import settings
from tek.pytorch import extra_state
from tek.pytorch import mode as modes
from tek.pytorch.device import resolve_device
from tek.pytorch.extra_state import UnsafeExtraStateError
from tek.pytorch.mode import Mode, local, mode_key
from tek.pytorch.module.base import TransformerEngineBaseModule
from tek.pytorch.ops.nested_state import Columns, as_module_state, nested
from tek.pytorch.state import LayerState

_SLOTS = {"forward": ("x", "weight", "output"), "backward": ("grad", "grad_input")}
MODES = tuple(_SLOTS)


class _Binding(NamedTuple):
    made_for: tuple[Any, ...]
    quantizers: dict[str, list[Any]]
    #: Calling these has delayed scaling advance, when the `autocast` or the backward pass ends.
    reports: dict[str, list[Callable[[], None]]]


class _Absent:
    """Hides the base module's method of this name, but not that of a class which is mixed in after it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._hidden, self._name = owner.__mro__, name

    def __get__(self, op: Any, kind: type) -> Any:
        later = kind.__mro__[kind.__mro__.index(self._hidden[0]) :]
        for base in later:
            if base not in self._hidden and self._name in vars(base):
                return vars(base)[self._name].__get__(op, kind)
        raise AttributeError("an op has this only if its own class defines it")


class Quantizing(TransformerEngineBaseModule):
    #: Trainers call it wherever they find it, and a module's default would fill a user's op with noise.
    reset_parameters: Any = _Absent()
    #: In each direction, an op's quantizers take the formats of these slots in turn.
    _slots: Mapping[str, tuple[str, ...]] = _SLOTS
    _followed: tuple[Mode | None] | None = None  # what `reset_recipe_state` was last told, if anything
    _input_device: torch.device | None = None  # of the last input
    _quantizer_binding: _Binding | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {
            k: v
            for k, v in super().__getstate__().items()
            if k not in ("_followed", "_input_device", "_quantizer_binding")
        }

    def num_quantizers(self, mode: str) -> int:
        """How many the op needs in the "forward" or the "backward" pass."""
        return 0

    def get_quantizer_roles(self, mode: str) -> list[QuantizerRole | None] | None:  # type: ignore[override]
        """What a `CustomRecipe`'s factory is told of each quantizer. With None, it is told None."""
        return None

    def reset_recipe_state(self, *, recipe: Recipe | None) -> None:
        """Called before a forward pass whose recipe is not the last one's. It is None outside `autocast`."""
        active = modes.MODES.get(local.autocast.key)
        if recipe is not None and (active is None or active.recipe is not recipe):
            active = modes.MODES[mode_key(settings(recipe), active and active.group)]
        self._followed = (None if recipe is None else active,)

    def _roles(self, fwd: bool, num_quantizers: int) -> list[QuantizerRole | None]:
        mode = MODES[not fwd]
        roles, count = self.get_quantizer_roles(mode), self.num_quantizers(mode)
        if roles is not None and len(roles) != count:
            raise ValueError(f"get_quantizer_roles gave {len(roles)} {mode} roles; accepted: None, or {count}")
        by_column = dict(zip(self._columns()[mode], roles or (), strict=False))
        return [by_column.get(column) for column in range(num_quantizers)]

    def _quantizer_counts(self) -> dict[str, int]:
        """Each direction's quantizers. A subclass knows them only once it is built, so the state grows here."""
        counts = {mode: self.num_quantizers(mode) for mode in MODES}
        if (gemms := max(-(-count // len(self._slots[mode])) for mode, count in counts.items())) > self._num_gemms:
            self._num_gemms, self._state = gemms, LayerState(gemms)
            self._state.owner = weakref.ref(self)
        return counts

    def _columns(self) -> Columns:
        columns = {}
        for mode, count in self._quantizer_counts().items():
            used, width = len(self._slots[mode]), len(_SLOTS[mode])
            columns[mode] = [index // used * width + index % used for index in range(count)]
        return columns

    def _follow_recipe(self, device: torch.device | None) -> None:
        """Follow the active recipe, for an input on `device`."""
        if device is not None and device != self._input_device:
            self._input_device = device
        active = modes.MODES.get(local.autocast.key)
        if self._followed != (active,):
            self.reset_recipe_state(recipe=None if active is None else active.recipe)
            self._followed = (active,)

    def _last_mode(self) -> Mode | None:
        if self._followed is not None:
            return self._followed[0]
        recipe = self.fp8_meta.get("recipe")
        return recipe and modes.MODES[mode_key(settings(recipe), self.fp8_meta["fp8_group"])]

    def _bound_quantizers(self) -> _Binding | None:
        """None if there is nothing to quantize by, or to quantize."""
        if (active := self._last_mode()) is None or not any((counts := self._quantizer_counts()).values()):
            return None
        parameter = next(self.parameters(), None)
        device = parameter.device if parameter is not None else self._input_device
        device = device or torch.empty(0, device=resolve_device(None)).device
        state, binding = self._state, self._quantizer_binding
        if device.type == "meta":
            return None
        if binding is None or binding.made_for != (active, device, state.meta.get("scaling_fwd")):
            quantizers, reports = {}, {}
            for mode, names in self._slots.items():
                slots = [(names[index % len(names)], device, index // len(names)) for index in range(counts[mode])]
                quantizers[mode] = [state.public_quantizer(active.key, *slot) for slot in slots]
                casters = [state.caster(active, *slot) for slot in slots]
                reports[mode] = [caster.used for caster in casters if getattr(caster, "used", None)]
            binding = self._quantizer_binding = _Binding(
                (active, device, state.meta.get("scaling_fwd")), quantizers, reports
            )
        return binding

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        self._follow_recipe(None)
        self._bound_quantizers()

    def get_extra_state(self) -> Tensor:
        """Delayed scaling's state as a pickle in a uint8 tensor, which is empty if there is none."""
        columns = self._columns()
        tensors = self._state.tensors() if any(columns.values()) else {}
        return extra_state.dump(self._state._delayed_recipe, tensors, lambda flat: nested(flat, columns))

    def set_extra_state(self, state: Any) -> None:
        """Takes what an op saved, here or in TE, or what a module with as many GEMMs did."""
        super().set_extra_state(as_module_state(state, self._columns(), self._num_gemms))

    def _reads_own_state(self) -> bool:
        return type(self).set_extra_state is Quantizing.set_extra_state and not self._load_state_dict_pre_hooks

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        if (key := prefix + "_extra_state") in state_dict and self._reads_own_state():
            try:
                state_dict = state_dict | {key: as_module_state(state_dict[key], self._columns(), self._num_gemms)}
            except UnsafeExtraStateError as error:
                raise UnsafeExtraStateError(f"{prefix}{error}") from error.__cause__
        super()._load_from_state_dict(state_dict, prefix, *rest)
