"""The experts' weights and biases: one tensor for each expert or one for all, checked, and turned into each other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import _foreach_supported_types

from tek.common.recipe import DelayedScaling, Float8CurrentScaling
from tek.pytorch.model_init import ModelInit
from tek.pytorch.module import checks
from tek.pytorch.state import LayerState
from tek.pytorch.tensor.base import FLOAT_TYPES, QuantizedTensor, as_weight, plain
from tek.pytorch.tensor.grouped_tensor import GroupedTensor


class StackedParameter(Parameter):
    """A single grouped weight or bias that is not quantized. To torch it is an ordinary parameter, and it gives its
    members as a `GroupedTensor` does.
    """

    quantizer = None

    @property
    def num_tensors(self) -> int:
        return len(self)

    @property
    def rowwise_data(self) -> Tensor:
        return self.detach().view(-1)

    def split_into_quantized_tensors(self) -> list[Tensor]:
        """Each expert's part, which shares this tensor's memory."""
        return list(self.detach().unbind())

    quantized_tensors = property(split_into_quantized_tensors)


# torch's optimizers would otherwise update all of a model's parameters one by one.
_foreach_supported_types.append(StackedParameter)


class Parameters(NamedTuple):
    """What is known of a module's weights and biases once they have been checked."""

    groups: int
    n: int
    k: int
    dtype: torch.dtype
    device: torch.device
    single_weight: bool
    single_bias: bool
    weights: int  # how many tensors hold them
    quantized: bool
    trains_weights: bool
    trained_bias: torch.dtype | None


def readable(name: str, x: Any) -> Tensor:
    """A parameter whose memory a kernel can read."""
    if not name.startswith("weight"):
        return plain(x, name)
    return x if isinstance(x, GroupedTensor) else as_weight(x, name)


def _alike(names: Sequence[str], tensors: Sequence[Tensor], shape: tuple[int, ...], device: torch.device) -> None:
    for name, x in zip(names, tensors, strict=True):
        checks.companion(name, x, shape, device)
        if x.dtype is not tensors[0].dtype:
            raise TypeError(f"{name} has type {x.dtype}; accepted: that of {names[0]}, {tensors[0].dtype}")


def describe(names: Sequence[str], tensors: Sequence[Tensor], groups: int) -> Parameters:
    """Checks all that the kernels rely on. The weights come first."""
    single_weight, single_bias, first = names[0] == "weight", names[-1] == "bias", tensors[0]
    count = 1 if single_weight else groups
    if first.dim() != 2 + single_weight or (single_weight and len(first) != groups):
        wanted = f"({groups}, out_features, in_features)" if single_weight else "(out_features, in_features)"
        raise ValueError(f"{names[0]} has shape {tuple(first.shape)}; accepted: {wanted}")
    (n, k), weights, biases = first.shape[-2:], tensors[:count], tensors[count:]
    _alike(names[:count], weights, first.shape, first.device)
    _alike(names[count:], biases, (groups, n) if single_bias else (n,), first.device)
    quantized = any(isinstance(x, QuantizedTensor | GroupedTensor) for x in weights)
    trained = any(x.requires_grad for x in weights), biases[0].dtype if any(x.requires_grad for x in biases) else None
    return Parameters(groups, n, k, first.dtype, first.device, single_weight, single_bias, count, quantized, *trained)


def output_type(inp: Tensor, p: Parameters) -> torch.dtype:
    """`checks.activation_type`, for experts."""
    if inp.dim() < 2 or inp.shape[-1] != p.k:
        raise ValueError(f"inp has shape {tuple(inp.shape)}; accepted: (tokens, ..., {p.k})")
    if inp.device != p.device:
        raise ValueError(f"inp is on {inp.device}; accepted: {p.device}, where the weights are")
    if inp.dtype not in FLOAT_TYPES:
        raise TypeError(f"inp has type {inp.dtype}; accepted: {', '.join(map(str, FLOAT_TYPES))}")
    if mixed := checks.autocast_type(inp):
        return mixed
    if inp.dtype is not p.dtype:
        raise TypeError(f"inp has type {inp.dtype}; accepted outside torch.autocast: the weights' type, {p.dtype}")
    return p.dtype


def quantized(weight: Tensor, init: ModelInit, state: LayerState) -> Any:
    """A single grouped weight in the recipe's format, with the values and the attributes of `weight`.

    One tensor cannot follow G slots of delayed scaling, so there each expert takes its scale from its own values.
    """
    if isinstance(init.recipe, DelayedScaling):
        init = init._replace(recipe=Float8CurrentScaling(fp8_format=init.recipe.fp8_format))
    sample = torch.empty(32, 32, dtype=weight.dtype, device=weight.device, requires_grad=weight.requires_grad)
    each = [init.parameter(state, gemm, sample)._quantizer for gemm in range(len(weight))]
    made = Parameter(GroupedTensor.from_stacked(weight.detach(), each), weight.requires_grad)
    vars(made).update({name: value for name, value in vars(weight).items() if name not in vars(made)})
    return made


def members(x: Tensor) -> Sequence[Tensor]:
    return x.split_into_quantized_tensors() if isinstance(x, GroupedTensor) else x.unbind()


def regroup(state: dict[str, Any], key: str, groups: int, single: bool, copy: bool) -> None:
    """Give a state dict's `key`, or its `key0`, `key1` and so on, the other form if that is the module's."""
    keys = [f"{key}{index}" for index in range(groups)]
    if single and key not in state and all(isinstance(state.get(own), Tensor) for own in keys):
        if len(shapes := {tuple(state[own].shape) for own in keys}) != 1:
            raise ValueError(f"{keys[0]} to {keys[-1]} have shapes {sorted(shapes)}; accepted: one shape")
        state[key] = torch.stack([plain(state.pop(own).detach(), own) for own in keys])
    elif not single and isinstance(state.get(key), Tensor) and state.keys().isdisjoint(keys):
        if state[key].shape[:1] != (groups,):
            raise ValueError(f"{key} has shape {tuple(state[key].shape)}; accepted: {groups} experts along the first")
        state.update(zip(keys, (x.clone() if copy else x for x in members(state.pop(key))), strict=True))
