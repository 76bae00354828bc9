"""The parent of modules that have GEMMs: how their weights start, and where those weights' gradients go."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from tek.pytorch.casting import Quantizers
from tek.pytorch.mode import local
from tek.pytorch.module import checks
from tek.pytorch.module.base import TransformerEngineBaseModule
from tek.pytorch.unquantized import UNQUANTIZED
from tek.pytorch.weight_gradient import Sink, WeightGradStore

Initializer = Callable[[Tensor], Any]


def _normal(weight: Tensor) -> None:
    torch.nn.init.normal_(weight, std=0.023)


def initializer(name: str, method: Initializer | None) -> Initializer:
    return checks.optional_callable(name, method) or _normal


class WeightedModule(TransformerEngineBaseModule):
    weight_names: list[str]
    bias_names: list[str]
    rng_tracker_name: str | None = None

    def __init__(
        self,
        name: str | None,
        bias: bool,
        return_bias: bool,
        fuse_wgrad_accumulation: bool,
        delay_wgrad_compute: bool,
        get_rng_state_tracker: Callable[[], Any] | None,
    ) -> None:
        super().__init__(name)
        self.use_bias, self.return_bias, self.apply_bias = bool(bias), return_bias, bias and not return_bias
        self.fuse_wgrad_accumulation = bool(fuse_wgrad_accumulation)
        self.wgrad_store = WeightGradStore(delay_wgrad_compute)
        self.get_rng_state_tracker = checks.optional_callable("get_rng_state_tracker", get_rng_state_tracker)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Modules pickled by tek 0.1 lack these."""
        super().__setstate__({"fuse_wgrad_accumulation": False, "wgrad_store": WeightGradStore(False), **state})

    def _initialize(self) -> None:
        raise NotImplementedError

    def _draw(self, method: Initializer, weight: Tensor) -> None:
        names = () if self.rng_tracker_name is None else (self.rng_tracker_name,)
        with self.get_rng_state_tracker().fork(*names) if self.get_rng_state_tracker else contextlib.nullcontext():
            method(weight)

    @torch.no_grad()
    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialize the weights with `init_method`, the biases with zeros, and any norm to scale by one."""
        if not (defer_init or getattr(self, self.weight_names[0]).is_meta):
            self._state.forget()
            self._initialize()

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        self.tp_size = checks.tensor_parallel_size(tp_group, 1, bool(getattr(self, "parallel_mode", None)))
        self.tp_group = tp_group

    def _quantizers(self, inp: Tensor, is_first_microbatch: bool | None, gemm: int = 0) -> Quantizers:
        key = local.autocast.key
        if key and not inp.is_meta:
            return self._state.quantizers(key, inp.device, is_first_microbatch, gemm)
        if is_first_microbatch:
            self._state.forget()  # the weight has changed, and there is no recipe to cache it under
        return UNQUANTIZED

    def _returned_bias(self, bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(0, dtype=dtype, device=device) if bias is None else bias.to(dtype)

    def _sink(self, names: Sequence[str], is_first_microbatch: bool | None) -> Sink | None:
        """Where the gradient of the weight with these parts goes, if not back to autograd."""
        if not (self.fuse_wgrad_accumulation or self.wgrad_store.enabled):
            return None
        parts = [getattr(self, name) for name in names]
        return Sink(parts, self.fuse_wgrad_accumulation, bool(is_first_microbatch), self.wgrad_store)

    def _mark_delayed(self) -> None:
        """Megatron then reduces these parameters' gradients after `backward_dw`."""
        if self.wgrad_store.enabled:
            for parameter in self.get_backward_dw_params():
                parameter.skip_backward_post_hook = True  # type: ignore[attr-defined]

    def need_backward_dw(self) -> bool:
        return self.wgrad_store.enabled

    def get_backward_dw_params(self) -> list[Parameter]:
        """The weights and biases. Under `delay_wgrad_compute`, their gradients are whole only after `backward_dw`."""
        return [getattr(self, name) for name in self.weight_names + self.bias_names * self.use_bias]

    def register_wgrad_accumulation_and_reduce_hooks(
        self, wgrad_accumulation_and_reduce_hook: Callable[[], Any]
    ) -> None:
        """Have `backward_dw` call this when it is done."""
        self.wgrad_store.hooks.append(wgrad_accumulation_and_reduce_hook)

    def backward_dw(self) -> None:
        """Under `delay_wgrad_compute`, compute the weight gradients of the oldest backward pass that owes them."""
        if self.wgrad_store.enabled and any(getattr(self, name).requires_grad for name in self.weight_names):
            self.wgrad_store.run_oldest()
