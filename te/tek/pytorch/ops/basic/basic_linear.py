"""`BasicLinear`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tek.common.roles import QuantizerRole
from tek.pytorch import linear_function
from tek.pytorch.custom_recipes.answers import linear_roles
from tek.pytorch.device import dense
from tek.pytorch.linear_function import Layer, describe, linear
from tek.pytorch.mode import MODES, Mode, local
from tek.pytorch.module import checks
from tek.pytorch.module.weighted import WeightedModule
from tek.pytorch.onnx import functional
from tek.pytorch.ops.builtin import WithParameters, empty_parameter
from tek.pytorch.parallel import comm
from tek.pytorch.parallel.overlap import Overlap
from tek.pytorch.parallel.tensor import SharedByCopies, is_several, ranks_of_op, share_of
from tek.pytorch.stored import follow_use
from tek.pytorch.tensor.base import FLOAT_TYPES, as_weight, plain
from tek.pytorch.unquantized import UNQUANTIZED

_AS_IN_TORCH = functools.partial(torch.nn.init.kaiming_uniform_, a=math.sqrt(5))
_WEIGHT = ("weight",)


class BasicLinear(WithParameters, WeightedModule):
    """y = x·Wᵀ, quantized inside `autocast`. The result has the weight's type, or that of `torch.autocast`.

    With `accumulate_into_main_grad`, the weight's gradient is added to `weight.main_grad`. With `userbuffers_options`,
    and after `initialize_ub`, its GEMMs overlap the collectives of sequence parallelism.
    """

    weight: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: Any = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        userbuffers_options: dict[str, Any] | None = None,
    ) -> None:
        tracker = checks.optional_callable("rng_state_tracker_function", rng_state_tracker_function)
        WeightedModule.__init__(self, None, False, False, accumulate_into_main_grad, False, tracker)
        self.in_features = checks.size("in_features", in_features)
        self.out_features = checks.size("out_features", out_features)
        mode = checks.choice("tensor_parallel_mode", tensor_parallel_mode, (None, "column", "row"))
        ranks, group = ranks_of_op(tensor_parallel_group, mode is not None), tensor_parallel_group
        gemms, chunks = [], userbuffers_options is not None
        if mode and is_several(ranks):
            gemms = [(mode, Overlap(chunks, chunks, False, (userbuffers_options or {}).get("comm_name")))]
        self._divide_among(comm.resolved(group) if gemms else None, ranks, sequence_parallel and bool(gemms), gemms)
        self._shared_group = (self.tp_group or group) and SharedByCopies(self.tp_group or group)
        self.tensor_parallel_mode, self.tensor_parallel_size = mode if gemms else None, ranks
        self.tensor_parallel_group = group
        self.local_in_features = share_of("in_features", self.in_features, ranks if mode == "row" else 1)
        self.local_out_features = share_of("out_features", self.out_features, ranks if mode == "column" else 1)
        self.weight_names, self.bias_names = ["weight"], []
        self.weight = empty_parameter((self.local_out_features, self.local_in_features), dtype, device)
        WeightedModule.reset_parameters(self)

    def reset_parameters(self) -> None:  # type: ignore[override]
        """Draw the weight as `torch.nn.Linear` does."""
        self._materialize()
        WeightedModule.reset_parameters(self)

    def _initialize(self) -> None:
        self._draw(_AS_IN_TORCH, self.weight)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def _operand_names(self) -> tuple[str]:
        return _WEIGHT

    def num_quantizers(self, mode: str) -> int:
        """The input's and the weight's; and that of the output's gradient."""
        return {"forward": 2, "backward": 1}.get(mode, 0)

    def get_quantizer_roles(self, mode: str) -> list[QuantizerRole | None]:  # type: ignore[override]
        return [*linear_roles(self.name, mode == "forward", 1)[: self.num_quantizers(mode)]]

    def _last_mode(self) -> Mode | None:
        """Fused, it is not told of each recipe, but its state knows the last."""
        return MODES.get(local.autocast.key) or self._state._bound[3] or super()._last_mode()

    def _part(self) -> str:
        return "linear"

    def _operands(self, x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, torch.dtype]:
        """The input and the weight, checked, and the output's type."""
        x, weight = plain(x, "input"), as_weight(self._get("weight"), "weight")
        if x.dtype is not weight.dtype and x.dtype in FLOAT_TYPES and not checks.autocast_type(x):
            x = x.to(weight.dtype)
        if self._divided:
            self._division(x)
        return x, weight, checks.activation_type(x, weight, bias)

    def _fuses_before(self, second: "BasicLinear | None", x: Tensor, adds: bool) -> bool:
        """Whether the fused functions can run this op, and then `second`, as they are divided among ranks."""
        if second is not None and second._divided:
            second._division(x)
        modes = self.tensor_parallel_mode, second and second.tensor_parallel_mode
        reshapes = adds and second is not None and self.sequence_parallel != second.sequence_parallel
        return modes[0] != "row" and modes[1] != "column" and not reshapes

    def _layer(self, q: Any, lead: tuple[int, ...], needed: bool, weight: Tensor, bias: Any, dtype: Any) -> Layer:
        """`needed` says whether the gradient of this op's input is."""
        layer = describe(q, lead, dtype if needed else None, weight, bias, dtype, self._sink(_WEIGHT, None))
        return self._division(weight).layer(layer) if self._divided else layer

    def _run(self, x: Tensor, bias: Tensor | None = None, addend: Tensor | None = None) -> Tensor:
        x, weight, dtype = self._operands(x, bias)
        if bias is not None and bias.dtype is not dtype and not checks.autocast_type(x):
            y = self._run(x) + bias  # in the wider type
            return y if addend is None else y + addend
        q, sink = self._quantizers(x, None), None if x.is_meta else self._sink(_WEIGHT, None)
        division = self._division(x) if self._divided else None
        lead = self._lead(x, self.tensor_parallel_mode) if division else x.shape[:-1]
        fitting = (*lead, weight.shape[0]), dtype, x.device
        if addend is not None and (addend.shape, addend.dtype, addend.device) == fitting and not x.is_meta:
            return linear(x, weight, bias, q, dtype, dense(addend), sink, division)
        if q is UNQUANTIZED and sink is None and division is None:
            follow_use(weight)
            y = torch.nn.functional.linear(x, weight, None if bias is None else bias.to(dtype))
        else:
            y = linear(x, weight, bias, q, dtype, None, sink, division)
        return y if addend is None else y + addend

    def _like(self, x: Tensor, *extra: Tensor) -> Tensor:
        dtype = checks.autocast_type(x) or self.weight.dtype
        return x.new_empty(*self._lead(x, self.tensor_parallel_mode), self.weight.shape[0], dtype=dtype)

    def op_onnx_forward(self, input_: Tensor, *extra: Tensor) -> Tensor:
        if self._divided:
            self._assert_exportable()
        return functional.linear(self, input_, self.weight, None)

    def _forward(self, ctx: Any, x: Tensor) -> Tensor:
        x, weight, ctx.dtype = self._operands(x, None)
        ctx.input_requires_grad, ctx.weight_requires_grad = ctx.requires_grad, self.weight.requires_grad
        with torch.set_grad_enabled(ctx.requires_grad):
            layer = self._layer(self._quantizers(x, None), tuple(x.shape)[:-1], True, self.weight, None, ctx.dtype)
        y, *copies = linear_function._forward(x, weight, None, None, layer)
        ctx.layer, ctx.copies = layer, copies
        ctx.save_for_backward(x, weight)
        return y

    def op_backward(self, ctx: Any, grad_output: Tensor) -> tuple[Tensor, tuple[Tensor | None]]:
        """The context holds the input and the weight. Unless `op_forward` filled it, nothing is quantized."""
        if hasattr(ctx, "layer"):
            layer, (x, weight) = ctx.layer, ctx.copies
        else:
            dtype = getattr(ctx, "dtype", grad_output.dtype)
            x, weight = (None if t is None else plain(t, "a saved tensor").to(dtype) for t in ctx.saved_tensors)
            lead = self._lead(grad_output, "column" if self.tensor_parallel_mode == "row" else "row")  # the input's
            with torch.enable_grad():
                layer = self._layer(UNQUANTIZED, lead, weight is not None, self.weight, None, dtype)
        grads = layer.cast_grad(plain(grad_output, "the gradient").to(layer.dtype))
        dx, dweight, _ = layer.gradients(grads, x, weight)
        return dx, (dweight,)
