"""Adam's state: how it is stored, and how it is saved and loaded. A state dict holds the values in FP32."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.arrays import arrays_on
from tek.pytorch.constants import DType
from tek.pytorch.device import dtype_name
from tek.pytorch.optimizers.base import FusedOptimizer
from tek.pytorch.optimizers.lists import local
from tek.pytorch.parallel.data import divided_like, is_divided
from tek.pytorch.tensor.base import QuantizedTensor
from tek.pytorch.tensor.float8_tensor import Float8CurrentScalingQuantizer, Float8Tensor
from tek_kernels.multi_tensor.reference import decode, encode

MASTER = "master_param"
SCALED_TYPES = (torch.float16, torch.uint8)


def codes_of(state: Tensor) -> Any:
    return state._data if isinstance(state, Float8Tensor) else state


class AdamState(FusedOptimizer):
    """FP16 and FP8 state is held under one scale for each tensor, which is in `_scales`."""

    capturable: bool
    master_weights: bool
    store_param_remainders: bool
    name_to_dtype_map: dict[str, torch.dtype]
    _scales: dict[Tensor, dict[str, Tensor]]

    def _names(self) -> list[str]:
        return [name for name in self.name_to_dtype_map if name != MASTER or self.master_weights]

    def _has_remainder(self, param: Tensor) -> bool:
        quantized = isinstance(local(param), QuantizedTensor) or getattr(param, "quantizer", None) is not None
        return self.store_param_remainders and param.dtype is torch.bfloat16 and not quantized

    def _dtype(self, param: Tensor, name: str) -> torch.dtype:
        if name not in self.name_to_dtype_map:
            raise ValueError(f"state_name is {name!r}; accepted: {', '.join(self.name_to_dtype_map)}")
        return torch.int16 if name == MASTER and self._has_remainder(param) else self.name_to_dtype_map[name]

    def _allocate(self, param: Tensor, name: str, dtype: torch.dtype) -> None:
        """Zeros, sharded as the parameter is. Each shard has a scale of its own."""
        state = torch.zeros(local(param).shape, dtype=dtype, device=param.device)
        if dtype in SCALED_TYPES:
            scale = self._scales.setdefault(param, {})[name] = state.new_ones(1, dtype=torch.float32)
        if dtype is torch.uint8 and not is_divided(param):
            quantizer = Float8CurrentScalingQuantizer(DType.kFloat8E4M3, param.device, columnwise=False)
            fields = {"data": state, "fp8_scale_inv": scale, "fp8_dtype": quantizer.dtype, "quantizer": quantizer}
            state = Float8Tensor(tuple(param.shape), torch.float32, **fields)
        self.state[param][name] = divided_like(param, state)

    def _initialize(self, param: Tensor, name: str, remainder: bool) -> None:
        remainder = remainder and name == MASTER
        self._allocate(param, name, torch.int16 if remainder else self.name_to_dtype_map[name])
        if name == MASTER and not remainder:
            values = local(param).detach()
            self._write(param, name, values.float())

    def initialize_state(self, param: Tensor, store_param_remainders: bool) -> None:
        """Zero moments and, with master weights, the parameter's values or a remainder of zero."""
        for name in self._names():
            self._initialize(param, name, store_param_remainders and self._has_remainder(param))

    def _complete(self, param: Tensor) -> dict[str, Tensor]:
        for name in self._names():
            if name not in self.state[param]:
                self._initialize(param, name, self._has_remainder(param))
        return self.state[param]

    def get_unscaled_state(self, param: Tensor, state_name: str, skip_unscale: bool = False) -> Tensor:
        """In FP32, but for a remainder, and with `skip_unscale` for BF16. What needs no conversion is not copied."""
        self._dtype(param, state_name)
        state = self.state[param][state_name]
        if (scale := self._scales.get(param, {}).get(state_name)) is not None:
            return divided_like(param, decode(arrays_on(state.device), local(codes_of(state)), scale))
        return state if skip_unscale or state.dtype is torch.int16 else state.float()

    def _check(self, param: Tensor, name: str, value: Any, argument: str) -> None:
        remainder = self._dtype(param, name) is torch.int16
        if not isinstance(value, Tensor) or not (
            value.dtype is torch.int16 if remainder else value.is_floating_point()
        ):
            accepted = "an int16 remainder" if remainder else "a floating-point tensor"
            reason = f", as store_param_remainders is {self.store_param_remainders}" * (name == MASTER)
            raise TypeError(f"{argument} is {getattr(value, 'dtype', type(value))}; accepted: {accepted}{reason}")
        if local(value).shape != local(param).shape:
            raise ValueError(f"{argument} has shape {tuple(value.shape)}; accepted: {tuple(param.shape)}")

    @torch.no_grad()
    def _write(self, param: Tensor, name: str, values: Tensor) -> None:
        stored = local(codes_of(self.state[param][name]))
        if (scale := self._scales.get(param, {}).get(name)) is not None:
            values = values.to(stored.device).float().reshape(-1)
            values, found = encode(arrays_on(stored.device), values, dtype_name(stored.dtype))
            scale.copy_(found)
        stored.copy_(values.view(stored.shape))

    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Store values as `get_unscaled_state` gives them. They are copied, in place if there is state already."""
        self._check(param, state_name, unscaled_state, "unscaled_state")
        if state_name not in self.state[param]:
            self._allocate(param, state_name, self._dtype(param, state_name))
        self._write(param, state_name, local(unscaled_state))

    def _numbered(self, state_dict: dict[str, Any]) -> dict[Any, Tensor]:
        """The parameter that each of a state dict's numbers stands for."""
        saved, own = ([group["params"] for group in x] for x in (state_dict["param_groups"], self.param_groups))
        if (sizes := list(map(len, saved))) != list(map(len, own)):
            raise ValueError(f"state_dict has groups of {sizes} parameters; accepted: {list(map(len, own))}")
        return {key: param for pair in zip(saved, own, strict=True) for key, param in zip(*pair, strict=True)}

    def state_dict(self) -> dict[str, Any]:
        def unscale(_: object, state_dict: dict[str, Any]) -> None:
            for key, param in self._numbered(state_dict).items():
                if state := state_dict["state"].get(key):
                    names = (name for name in state if name in self.name_to_dtype_map)
                    state_dict["state"][key] = state | {name: self.get_unscaled_state(param, name) for name in names}

        with self.register_state_dict_post_hook(unscale, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes that of Transformer Engine's FusedAdam, or of torch's Adam. Captured graphs stay valid."""
        values: list[tuple[Tensor, str, Tensor]] = []
        old_state, old_groups = self.state, self.param_groups

        def withhold(_: object, state_dict: dict[str, Any]) -> dict[str, Any]:
            """torch would round the state to the parameters' type."""
            for key, param in self._numbered(state_dict).items():
                saved = state_dict["state"].get(key, {})
                for name in (name for name in self._names() if name in saved):
                    self._check(param, name, saved[name], f"{name} of parameter {key}")
                    values.append((param, name, saved[name]))
            groups = [self._loaded_group(group, state_dict["state"]) for group in state_dict["param_groups"]]
            return {"state": {}, "param_groups": groups}

        def store(_: object) -> None:
            old_scales, self._scales = self._scales, {}
            for param, name, value in values:
                with contextlib.suppress(KeyError):
                    self.state[param][name] = old_state.get(param, {})[name]
                    self._scales.setdefault(param, {})[name] = old_scales[param][name]
                self.set_scaled_state(param, name, value)
            for group, old in zip(self.param_groups, old_groups, strict=True):
                self._place(group, old)

        with self.register_load_state_dict_pre_hook(withhold), self.register_load_state_dict_post_hook(store, True):
            super().load_state_dict(state_dict)

    def _loaded_group(self, group: dict[str, Any], state: dict[Any, Any]) -> dict[str, Any]:
        """torch's Adam counts the steps of each parameter."""
        steps = [int(state[key]["step"]) for key in group["params"] if "step" in state.get(key, ())]
        return self.defaults | ({"step": max(steps)} if steps else {}) | group

    def _place(self, group: dict[str, Any], old: dict[str, Any]) -> None:
        """Put a group's rate and count on the device if capturable, in `old`'s tensors, and otherwise on the host."""
        device = next((p.device for one in (group, *self.param_groups) for p in one["params"]), None)
        for key, dtype, shape, kind in (("lr", torch.float32, (), float), ("step", torch.int32, (1,), int)):
            if not self.capturable:
                if isinstance(group.get(key), Tensor):
                    group[key] = kind(group[key])
                continue
            held = old.get(key)
            if not (isinstance(held, Tensor) and held.dtype is dtype and held.device == device):
                held = torch.empty(shape, dtype=dtype, device=device)
            if (value := group.get(key, 0)) is not held:
                group[key] = held.fill_(kind(value))
