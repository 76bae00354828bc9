"""`Linear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Parameter

from tek.pytorch.ops.basic import BasicLinear, Bias
from tek.pytorch.ops.op import FusedOperation

_NAMES = ("weight", "bias")


class Linear(FusedOperation):
    """`BasicLinear` and `Bias`. `weight` and `bias` are those ops' parameters, and are saved only under their names."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: Any = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
    ) -> None:
        linear = BasicLinear(
            in_features,
            out_features,
            device=device,
            dtype=dtype,
            tensor_parallel_mode=tensor_parallel_mode,
            tensor_parallel_group=tensor_parallel_group,
            sequence_parallel=sequence_parallel,
            rng_state_tracker_function=rng_state_tracker_function,
            accumulate_into_main_grad=accumulate_into_main_grad,
        )
        parallel = {"tensor_parallel": tensor_parallel_mode == "column", "tensor_parallel_group": tensor_parallel_group}
        super().__init__([linear, Bias(out_features, device=device, dtype=dtype, **parallel)] if bias else [linear])
        if bias and tensor_parallel_mode == "row" and linear.sequence_parallel:
            self.basic_ops[1]._sum_gradient_over(linear.tp_group)  # TE's is whole, so its users do not sum it
        self._mirror()
        self.register_load_state_dict_post_hook(_mirror_loaded)

    def _mirror(self) -> None:
        """Loading, `to_empty` and leaving the meta device can each give the basic ops new parameters."""
        self._parameters.update(dict.fromkeys(_NAMES))
        self._parameters.update(
            {name: op._parameters.get(name) for name, op in zip(_NAMES, self.basic_ops, strict=False)}
        )

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name == "bias" and param is not None and len(self.basic_ops) == 1:
            raise ValueError("bias is a parameter, but this Linear was made with bias=False; accepted: None")
        if name in _NAMES[: len(self.basic_ops)]:
            if param is None:
                raise ValueError(f"{name} is None; accepted: a parameter")
            self.basic_ops[_NAMES.index(name)].register_parameter(name, param)
        super().register_parameter(name, param)

    def reset_parameters(self) -> None:
        for op in self.basic_ops:
            op.reset_parameters()
        self._mirror()

    def pre_first_fuser_forward(self) -> None:
        super().pre_first_fuser_forward()
        self._mirror()

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        """The parameters are converted once, by their ops. They are this module's too, whatever `recurse` says."""
        self._parameters.update(dict.fromkeys(_NAMES))
        try:
            return super()._apply(fn)
        finally:
            self._mirror()

    def state_dict(self, *, prefix: str = "", **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        state = super().state_dict(prefix=prefix, **kwargs)
        for name in _NAMES:
            state.pop(prefix + name, None)
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        """`weight` and `bias` are accepted too, as `torch.nn.Linear` saves them."""
        for index, name in enumerate(_NAMES[: len(self.basic_ops)]):
            if prefix + name in state_dict:
                state_dict.setdefault(f"{prefix}basic_ops.{index}.{name}", state_dict.pop(prefix + name))
        self._parameters.update(dict.fromkeys(_NAMES))
        try:
            super()._load_from_state_dict(state_dict, prefix, *rest)
        finally:
            self._mirror()


def _mirror_loaded(module: Linear, _: Any) -> None:
    module._mirror()
