"""`quantized_model_init`: modules that keep only quantized weights."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from tek.common.recipe import Recipe
from tek.common.scheme import default_recipe, rebuild, settings
from tek.pytorch.device import current_arch
from tek.pytorch.mode import mode_key
from tek.pytorch.parallel import data
from tek.pytorch.state import LayerState
from tek.pytorch.tensor import QuantizedTensor, Quantizer


class ModelInit(NamedTuple):
    """What was asked for when a module was built. On the meta device, it is acted on later."""

    recipe: Recipe
    preserve: bool
    training: bool = True

    @property
    def key(self) -> str:
        return mode_key(settings(self.recipe), None)

    def parameter(self, state: LayerState, gemm: int, like: Tensor) -> Any:
        """An uninitialized quantized parameter, to take the place and the attributes of `like`. A DTensor stays."""
        quantizer = state.public_quantizer(self.key, "weight", like.device, gemm)
        if not hasattr(quantizer, "_TENSOR"):
            raise TypeError(
                f"qfactory gave a {type(quantizer).__name__} for a weight; accepted in quantized_model_init: "
                "one of tek's quantizers, or a subclass"
            )
        quantizer = quantizer.copy()
        quantizer.internal, quantizer._primary = False, True
        quantizer.set_usage(rowwise=True, columnwise=self._keeps_columns(quantizer))
        if data.is_divided(like):
            return data.quantize_shard(like, quantizer)
        empty = quantizer.make_empty(like.shape, dtype=like.dtype, device=like.device)
        if quantizer.columnwise_usage and not like.requires_grad:
            empty.update_usage(columnwise_usage=False)
        empty._compact()
        weight = Parameter(empty, like.requires_grad)
        vars(weight).update({name: value for name, value in vars(like).items() if name not in vars(weight)})
        return weight

    def _keeps_columns(self, quantizer: Quantizer) -> bool:
        """Only if a backward pass will read them, and cannot get the same values by transposing the rows."""
        needed = self.training and not getattr(self.recipe, "backward_override", None)
        return needed and not (quantizer._has_spec() and quantizer._spec().symmetric)

    def fill(self, weight: QuantizedTensor, method: Callable[[Tensor], Any]) -> None:
        """Have `method` write a high-precision tensor, and quantize that once."""
        if data.is_divided(weight):
            drawn = data.draw(weight, method)
        else:
            method(drawn := torch.empty(weight.shape, dtype=weight.dtype, device=weight.device))
            weight.quantize_(drawn)
        if self.preserve:
            kept = _InitialValue(drawn.to("cpu", copy=data.is_divided(weight)))
            for holder in (weight, data.local(weight)):
                vars(holder).update(get_high_precision_init_val=kept.get, clear_high_precision_init_val=kept.clear)


class _InitialValue:
    """Its methods go on the weight alone, because frameworks test for them with `hasattr`."""

    def __init__(self, value: Tensor) -> None:
        self.value: Tensor | None = value

    def get(self) -> Tensor | None:
        return self.value

    def clear(self) -> None:
        self.value = None


class _Local(threading.local):
    init: ModelInit | None = None


_local = _Local()


def active() -> ModelInit | None:
    """What applies to a module that is built now."""
    return _local.init and _local.init._replace(training=torch.is_grad_enabled())


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Modules built inside keep their GEMMs' weights only in the format of `recipe`. It nests, and is per thread.

    With `preserve_high_precision_init_val`, a weight's `get_high_precision_init_val()` gives the values that it was
    quantized from, on the CPU, until its `clear_high_precision_init_val()`.
    """
    for name, flag in (("enabled", enabled), ("preserve_high_precision_init_val", preserve_high_precision_init_val)):
        if flag not in (True, False):
            raise TypeError(f"{name} is {flag!r}; accepted: True or False (pass a recipe as recipe=...)")
    outer, inner = _local.init, None
    if enabled:
        checked = rebuild(settings(default_recipe(current_arch()) if recipe is None else recipe))
        inner = ModelInit(checked, bool(preserve_high_precision_init_val))
    _local.init = inner
    try:
        yield
    finally:
        _local.init = outer


def fp8_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> contextlib.AbstractContextManager[None]:
    """The deprecated spelling of `quantized_model_init`."""
    warnings.warn("fp8_model_init is deprecated: use quantized_model_init", DeprecationWarning, stacklevel=2)
    return quantized_model_init(enabled, recipe, preserve_high_precision_init_val)
