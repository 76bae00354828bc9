"""`GroupedLinear`, the op."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tek.common.recipe import Recipe
from tek.common.roles import QuantizerRole
from tek.pytorch.device import resolve_device
from tek.pytorch.experts.functions import Call, grouped_linear
from tek.pytorch.experts.layer import operand
from tek.pytorch.experts.parameters import Parameters, output_type
from tek.pytorch.experts.rows import planned_rows
from tek.pytorch.experts.splits import as_splits, destination, row_factors
from tek.pytorch.mode import MODES, Mode, local
from tek.pytorch.module import checks
from tek.pytorch.module.grouped import MAX_EXPERTS, GroupedModule
from tek.pytorch.ops.basic.basic_linear import _AS_IN_TORCH
from tek.pytorch.ops.builtin import WithExtras, WithParameters
from tek.pytorch.tensor.base import FLOAT_TYPES, plain

#: The op's keywords: a caller's memory for its output, and for its input's gradient.
OUTPUT_BUFFER_KEY = "output"
GRAD_INPUT_BUFFER_KEY = "grad_input"


def is_op_fuser_grouped_tensor_path_supported(recipe: Recipe | None, dtype: torch.dtype) -> bool:
    """Whether the split sizes are sure to stay on the device. Under a custom recipe that depends on its quantizers."""
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"recipe is {recipe!r}; accepted: None or a Recipe")
    return dtype in FLOAT_TYPES and not (recipe is not None and recipe.custom())


class GroupedLinear(WithExtras, WithParameters, GroupedModule):
    """`num_groups` linear layers, each for its own range of the input's rows. The extra input holds the ranges' sizes.

    With `scale_bias`, a second extra input holds a number for each row, which multiplies that row's bias.
    """

    num_extra_inputs = 1
    _slots: Mapping[str, tuple[str, ...]] = {"forward": ("x", "weight"), "backward": ("grad",)}
    _keywords = frozenset((OUTPUT_BUFFER_KEY, GRAD_INPUT_BUFFER_KEY))

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        delay_wgrad_compute: bool = False,
        scale_bias: bool = False,
    ) -> None:
        tracker = checks.optional_callable("rng_state_tracker_function", rng_state_tracker_function)
        self._num_gemms = self.num_groups = checks.size("num_groups", num_groups, MAX_EXPERTS)
        GroupedModule.__init__(self, None, bias, False, accumulate_into_main_grad, delay_wgrad_compute, tracker)
        self.in_features = checks.size("in_features", in_features)
        self.out_features = checks.size("out_features", out_features)
        self.num_extra_inputs, self._method = 1 + bool(scale_bias and bias), _AS_IN_TORCH
        if (dtype := torch.get_default_dtype() if dtype is None else dtype) not in FLOAT_TYPES:
            raise TypeError(f"dtype is {dtype!r}; accepted: {', '.join(map(str, FLOAT_TYPES))}")
        self._create_parameters(single_grouped_weight, single_grouped_bias, dtype, resolve_device(device), False)
        for absent in () if self.use_bias else self.bias_names:
            self.register_parameter(absent, None)
        GroupedModule.reset_parameters(self)

    @property
    def has_bias(self) -> bool:
        return self.use_bias

    def reset_parameters(self) -> None:  # type: ignore[override]
        """Draw each weight as `torch.nn.Linear` does, and zero the biases."""
        self._materialize()
        self._mark_delayed()
        GroupedModule.reset_parameters(self)

    def make_grouped_weights(self) -> None:
        """Replace `weight0`, `weight1` and so on by one `weight`, and with `single_grouped_bias`, the biases too."""
        self._make_grouped()

    def num_quantizers(self, mode: str) -> int:
        """Each expert's input and weight in turn; and the gradient of each one's output."""
        return len(self._slots.get(mode, ())) * self.num_groups

    def get_quantizer_roles(self, mode: str) -> list[QuantizerRole | None]:  # type: ignore[override]
        return [*self._linear_roles(mode == "forward")[: len(self._slots[mode])] * self.num_groups]

    def get_input_quantizer(self) -> None:
        """No one quantizer serves all experts."""

    def get_grad_output_quantizer(self) -> None:
        """No one quantizer serves all experts."""

    def _last_mode(self) -> Mode | None:
        """Fused, it is not told of each recipe, but its state knows the last."""
        return MODES.get(local.autocast.key) or self._state._bound[3] or super()._last_mode()

    def _part(self) -> str:
        return "grouped"

    def _input(self, x: Any) -> tuple[Tensor, tuple[list[Tensor], Parameters], torch.dtype]:
        """The input and the parameters, checked, and the output's type."""
        x, operands = operand(x, "input"), self._checked_parameters()
        if x.dtype is not operands[1].dtype and x.dtype in FLOAT_TYPES and not checks.autocast_type(x):
            x = plain(x, "input").to(operands[1].dtype)
        return x, operands, output_type(x, operands[1])

    def _prepared(self, x: Tensor, operands: Any, dtypes: Any, extra: Sequence[Any], keywords: Any, rows: int) -> Call:
        """`_call`, given the extra inputs and the keywords as they came."""
        p, lead, buffers = operands[1], tuple(x.shape)[:-1], [None, None]
        splits = as_splits("split_sizes", extra[0], p.groups, x.numel() // x.shape[-1], p.device)
        scales = row_factors("the biases' scales", extra[1], lead, p.device) if len(extra) > 1 else None
        if keywords:
            wanted = (OUTPUT_BUFFER_KEY, p.n, dtypes[0]), (GRAD_INPUT_BUFFER_KEY, p.k, dtypes[1] or dtypes[0])
            for index, (key, width, dtype) in enumerate(wanted):
                if keywords.get(key) is not None:
                    buffers[index] = destination(key, keywords[key], (*lead, width), dtype, p.device)  # type: ignore[call-overload]
        return self._call(x, operands, dtypes, splits, None, scales, (buffers[0], buffers[1]), rows)

    def _run(self, x: Tensor, *extra: Any, **keywords: Any) -> Tensor:
        x, operands, dtype = self._input(x)
        if x.is_meta:
            return self._like(x)
        dtypes = dtype, x.dtype if x.requires_grad else None
        rows = 0 if keywords else planned_rows(x, self._exact_rows)
        return grouped_linear(x, self._prepared(x, operands, dtypes, extra, keywords, rows))

    def _like(self, x: Tensor, *extra: Tensor) -> Tensor:
        dtype = checks.autocast_type(x) or getattr(self, self.weight_names[0]).dtype
        return x.new_empty(*x.shape[:-1], self.out_features, dtype=dtype)

    def _rehearse(self, x: Tensor, extra: tuple[Tensor, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...] | None:
        """A compiled graph cannot be told that an op writes to a caller's memory."""
        return None if kwargs else super()._rehearse(x, extra, kwargs)

    def op_onnx_forward(self, input_: Tensor, *extra: Tensor) -> Tensor:
        raise NotImplementedError("GroupedLinear has no ONNX form; accepted in onnx_export: other ops")

    def fuser_forward(  # type: ignore[override]
        self, basic_op_ctxs: list[Any], input_: Tensor, *, basic_op_extra_inputs: Any, basic_op_kwargs: Any, **rest: Any
    ) -> tuple[Tensor, list[tuple[()]]]:
        (x, operands, dtype), wanted = self._input(input_), basic_op_ctxs[0].requires_grad
        with torch.set_grad_enabled(wanted):
            call = self._prepared(x, operands, (dtype, x.dtype), basic_op_extra_inputs[0], basic_op_kwargs[0], 0)
        y, saved = call.forward(call.cast(x))
        basic_op_ctxs[0].layer = call.layer
        self.fuser_forward_save_ctx(
            basic_op_ctxs,
            input_,
            [saved],
            requires_grad=[wanted],
            basic_op_extra_inputs=basic_op_extra_inputs,
            basic_op_kwargs=basic_op_kwargs,
            use_grouped_tensor_path=True,
            **rest,
        )
        return y if call.out is None else y.detach(), [()]

    def fuser_forward_save_ctx(
        self,
        basic_op_ctxs: list[Any],
        input_: Tensor,
        tensors_to_save: Sequence[Sequence[Tensor | None]],
        *,
        requires_grad: Sequence[bool],
        basic_op_extra_inputs: list[tuple[Tensor, ...]],
        prev_op_grad_output_quantizer: Any,
        next_op_input_quantizer: Any,
        basic_op_kwargs: list[dict[str, Any]],
        use_grouped_tensor_path: bool,
    ) -> None:
        """The step of `fuser_forward` that saves its tensors, for subclasses to extend. Their order is tek's own."""
        if requires_grad[0]:
            basic_op_ctxs[0].save_for_backward(*tensors_to_save[0])

    def fuser_backward(self, basic_op_ctxs: list[Any], grad_output: Tensor, **rest: Any) -> Any:  # type: ignore[override]
        (ctx,), names = basic_op_ctxs, self._operand_names()
        if not hasattr(ctx, "layer"):
            raise RuntimeError(
                "a forward fusion has replaced GroupedLinear's forward pass, and its backward pass needs what that "
                "saves; accepted: register_forward_backward_fusion, or a fused op that calls its fuser_forward"
            )
        dx, dscales, found = ctx.layer.backward(grad_output, ctx.saved_tensors, len(names))
        by_identity: dict[int, Any] = {}
        for name, gradient in zip(names, found, strict=True):
            earlier = by_identity.get(key := id(getattr(self, name)))  # experts may be tied
            by_identity[key] = gradient if earlier is None else earlier + gradient
        return dx, [[by_identity.get(id(x)) for x in self.parameters()]], [(None, dscales)[: self.num_extra_inputs]]
