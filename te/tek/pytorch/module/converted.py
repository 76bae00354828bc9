"""Other libraries' linear layers, made tek's `Linear` by a change of class.

The object stays the same, so its parameters, hooks and parents need not be found and moved. It also stays an instance
of its first class, which is how transformers and peft tell what to initialize, resize or adapt.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.mode import local
from tek.pytorch.model_init import quantized_model_init
from tek.pytorch.module.linear import Linear
from tek.pytorch.traced import Result, exporting
from tek.pytorch.watch import watch

#: Where a state dict's `_metadata` holds a layer's `_extra_state`. The payload has its own version.
SCALES = "tek_extra_state"


def conv1d_class() -> Any:
    """GPT-2's linear layer. If transformers has not been imported, no model has one, and torch's stands in."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", torch.nn.Linear)


class Converted(Linear):
    """Comes first among the bases, then the layer's own class, then `Linear`."""

    _original: Any
    _transposed = False
    _saves_extra_state = False
    weight: Tensor
    bias: Tensor | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """For code that builds a layer like another, as `type(layer)(...)`."""
        vars(self).update(vars(self._original(*args, **kwargs)))
        self._adopt(None)

    def _adopt(self, name: str | None) -> None:
        """Take the attributes of a `Linear`, but for those that the layer has."""
        with quantized_model_init(False):
            template = Linear(1, 1, params_dtype=torch.float32, device="meta", name=name)
        template._state.owner = None
        rows, columns = self._joined(["weight"]).shape
        state = vars(template) | {"in_features": columns, "out_features": rows, "use_bias": self.bias is not None}
        Linear.__setstate__(self, state | vars(self))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The class has no name to import it by."""
        return _blank, (self._original, self._transposed, self._saves_extra_state), self.__getstate__()

    __repr__ = torch.nn.Module.__repr__
    extra_repr = Linear.extra_repr

    def _bias(self) -> Tensor | None:
        return self.bias

    def _mark_parallel(self) -> None:
        """The parameters are the user's, and may be another module's too."""

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Outside `autocast`, exactly what the layer computed before."""
        if local.autocast.key or args or kwargs or watch.wrap or exporting.on:
            return Linear.forward(self, input, *args, **kwargs)
        return self._original.forward(self, input)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """`torch.save` keeps a state dict's metadata, and no loader complains of it."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1])
        if metadata is not None and not self._saves_extra_state and self._state.tensors():
            metadata[SCALES] = self._state.save()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:  # type: ignore[override]
        """Scales load from either place, however this layer would have saved them."""
        key = prefix + "_extra_state"
        if self._saves_extra_state:
            state_dict.setdefault(key, metadata.get(SCALES))
        else:
            Linear.set_extra_state(self, state_dict.pop(key, metadata.get(SCALES)))
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


class Transposed(Converted):
    """A layer whose weight is [in_features, out_features], and stays so."""

    _transposed = True

    def _joined(self, names: list[str]) -> Tensor:
        return self.weight.t()

    def _product(self, inp: Tensor, frees_input: bool = False) -> Result:
        return super()._product(inp, frees_input)._replace(shape=(*inp.shape[:-1], self.weight.shape[1]))

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return Converted.forward(self, x, *args, **kwargs)


@functools.cache
def _class_for(original: type, transposed: bool, extra_state: bool) -> type[Converted]:
    members: dict[str, Any] = {"_original": original, "_saves_extra_state": extra_state, "__module__": __name__}
    if not extra_state:  # torch and transformers expect the key of any class that overrides these
        members |= {name: getattr(torch.nn.Module, name) for name in ("get_extra_state", "set_extra_state")}
    return type("Converted" + original.__name__, (Transposed if transposed else Converted, original, Linear), members)


def _blank(original: type, transposed: bool, extra_state: bool) -> Converted:
    """Pickles name this function."""
    return object.__new__(_class_for(original, transposed, extra_state))


def adopt(layer: Any, name: str, transposed: bool, extra_state: bool | None) -> None:
    """Make a layer tek's. If it is already, only the way that it saves its scales can change."""
    known = isinstance(layer, Converted)
    if known and extra_state is None:
        return
    if known and type(layer) is not _class_for(layer._original, transposed, layer._saves_extra_state):
        return  # FSDP or a parametrization has since given it a class of its own
    original: type = layer._original if known else type(layer)
    layer.__class__ = _class_for(original, transposed, bool(extra_state))
    if not known:
        layer._adopt(name or None)
