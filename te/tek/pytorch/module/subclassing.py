"""What TE's base module offers to subclasses with parameters and a backward pass of their own."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from tek.pytorch.device import resolve_device
from tek.pytorch.handle import Compilable
from tek.pytorch.module import checks
from tek.pytorch.parallel import data
from tek.pytorch.tensor import QuantizedTensorStorage, Quantizer
from tek.pytorch.tensor.base import plain
from tek.pytorch.watch import watch

Initializer = Callable[[Tensor], Any]


def normal(weight: Tensor) -> None:
    torch.nn.init.normal_(weight, std=0.023)


class ParameterInit(NamedTuple):
    """The keywords of `register_parameter`."""

    init_fn: Initializer | None = None
    get_rng_state_tracker: Callable[[], Any] | None = None
    fp8_meta_index: int | None = None  # by which TE finds a weight's quantizer

    def draw(self, parameter: Tensor) -> None:
        method, tracker = self.init_fn or normal, self.get_rng_state_tracker
        with tracker().fork() if tracker else contextlib.nullcontext():
            data.draw(parameter, method) if data.is_divided(parameter) else method(parameter)


class Subclassable(Compilable):
    _wgrad_hooks: tuple[Callable[[], Any], ...] = ()

    def __init__(self) -> None:
        super().__init__()
        #: Of the parameters that were registered with keywords. Megatron removes entries from it.
        self.param_init_meta: dict[str, ParameterInit] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"param_init_meta": {}} | state)

    def register_parameter(self, name: str, param: Parameter | None, **kwargs: Any) -> None:
        """`init_fn` and `get_rng_state_tracker` say how `reset_parameters` fills it."""
        if unknown := kwargs.keys() - set(ParameterInit._fields):
            raise TypeError(f"{min(unknown)} is given; accepted keywords: {', '.join(ParameterInit._fields)}")
        for keyword in ("init_fn", "get_rng_state_tracker"):
            checks.optional_callable(keyword, kwargs.get(keyword))
        super().register_parameter(name, param)
        if kwargs:
            self.param_init_meta = {**self.param_init_meta, name: ParameterInit(**kwargs)}

    @torch.no_grad()
    def reset_parameters(self, defer_init: bool = False) -> None:
        """Fill each of the module's own parameters, by default from normal(0, 0.023). A meta one gets memory first.

        Trainers call this wherever they find it, so a module that has values and registered no keyword keeps them.
        """
        if defer_init:
            return
        if not self.param_init_meta and any(not x.is_meta for x in self.parameters(recurse=False)):
            kind = type(self).__name__
            warnings.warn(f"{kind} keeps its values: it registered no parameter with an init_fn", stacklevel=3)
            return
        data.materialize(self)
        for name, parameter in self.named_parameters(recurse=False):
            if parameter.is_meta:
                memory = torch.empty_like(parameter, device=resolve_device(None))
                self._parameters[name] = parameter = Parameter(memory, parameter.requires_grad)
            self.param_init_meta.get(name, ParameterInit()).draw(parameter)

    @staticmethod
    def grad_output_preprocess(
        ctx: Any, grad_output: Tensor, row_parallel_mode: bool, quantizer: Quantizer | None
    ) -> tuple[Any, Tensor | None]:
        """The gradient as a linear layer's backward GEMMs read it, and the bias's if it was summed on the way.

        `ctx` has `fp8`, `use_bias`, `sequence_parallel` and `tp_group`. A row layer under sequence parallelism gathers
        all ranks' rows. Without `fp8` nothing is cast, and the bias's gradient is left to the weight gradient's GEMM.
        """
        from tek.pytorch.distributed import gather_along_first_dim  # which imports the modules

        quantized = ctx.fp8 and not getattr(ctx, "backward_override", None)
        if quantized and not isinstance(quantizer, Quantizer):
            raise TypeError(f"quantizer is {quantizer!r}; accepted with ctx.fp8: a Quantizer")
        grad = grad_output.reshape(-1, grad_output.shape[-1]).contiguous()
        grad_bias = plain(grad, "grad_output").sum(0) if quantized and ctx.use_bias else None
        if row_parallel_mode and ctx.sequence_parallel:
            return gather_along_first_dim(grad, ctx.tp_group, quantizer=quantizer if quantized else None)[0], grad_bias
        if quantized and quantizer and not isinstance(grad, QuantizedTensorStorage):
            grad = quantizer(grad)
        return grad, grad_bias

    def register_wgrad_accumulation_and_reduce_hooks(
        self, wgrad_accumulation_and_reduce_hook: Callable[[], Any]
    ) -> None:
        """Have `backward_dw` call this when it is done."""
        self._wgrad_hooks += (wgrad_accumulation_and_reduce_hook,)

    def _trigger_wgrad_accumulation_and_reduce_hooks(self) -> None:
        for hook in self._wgrad_hooks:
            hook()

    def need_backward_dw(self) -> bool:
        return False

    def backward_dw(self) -> None:
        """A subclass that delays gradients computes them, and then calls this for the hooks."""
        if self.need_backward_dw():
            self._trigger_wgrad_accumulation_and_reduce_hooks()

    def is_debug_iter(self) -> bool:
        """Whether a feature of `tek.debug` watches or changes this module in the current step."""
        return bool(watch.wants and watch.wants(self))

    def no_debug_features_active(self, quantizers: Sequence[Quantizer | None]) -> bool:
        """The opposite. Features are chosen by the module's name, so its `quantizers` add nothing."""
        return not self.is_debug_iter()
