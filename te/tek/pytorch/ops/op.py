"""The parents of fusible ops."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tek.pytorch.handle import Compilable
from tek.pytorch.mode import local
from tek.pytorch.module import checks
from tek.pytorch.ops.context import OperationContext
from tek.pytorch.ops.fuser import OperationFuser
from tek.pytorch.ops.plan import Plan, exported, results
from tek.pytorch.ops.quantizing import MODES, Quantizing
from tek.pytorch.ops.registry import REGISTRY
from tek.pytorch.tensor.base import plain
from tek.pytorch.traced import compilable

__all__ = ["BasicOperation", "FusedOperation", "FusibleOperation", "OperationContext"]


class FusibleOperation(Compilable, metaclass=abc.ABCMeta):
    """An op that `Sequential` may fuse with its neighbours."""

    #: Whether all that it does is tek's own, so that a built-in fusion may stand in for it.
    _built_in = False
    _fuser_started = False

    @property
    @abc.abstractmethod
    def is_fused_op(self) -> bool:
        """Whether it stands for several basic ops."""

    def _start_once(self) -> None:
        if not self._fuser_started:
            self.pre_first_fuser_forward()
            self._fuser_started = self.forwarded_at_least_once = True

    def pre_first_fuser_forward(self) -> None:
        """Called before the first forward pass."""

    def pre_fuser_forward(self, *, requires_grad: bool) -> None:
        """Called before each forward pass."""

    def get_input_quantizer(self) -> Any:
        """What the op before this one may quantize its output with, or None."""

    def get_grad_output_quantizer(self) -> Any:
        """What the op after this one may quantize its input's gradient with, or None."""

    def fuser_forward(
        self,
        basic_op_ctxs: list[OperationContext],
        input_: Tensor,
        *,
        basic_op_extra_inputs: list[tuple[Tensor, ...]],
        prev_op_grad_output_quantizer: Any,
        next_op_input_quantizer: Any,
        basic_op_kwargs: list[dict[str, Any]],
    ) -> tuple[Tensor, Iterable[Iterable[Tensor]]]:
        """The output, and each basic op's extra outputs. Autograd is off."""
        raise NotImplementedError(f"{type(self).__name__} has no forward pass: it must override fuser_forward")

    def fuser_backward(
        self,
        basic_op_ctxs: list[OperationContext],
        grad_output: Tensor,
        *,
        basic_op_grad_extra_outputs: list[tuple[Tensor, ...]],
    ) -> tuple[Tensor, Iterable[Iterable[Tensor | None]], Iterable[Iterable[Tensor | None]]]:
        """The gradient of the input, those of each basic op's parameters, and those of each one's extra inputs."""
        raise NotImplementedError(f"{type(self).__name__} has no backward pass: it must override fuser_backward")


def _channel_index(what: str, index: Any, count: int, channel: Any) -> None:
    if not isinstance(index, int) or not 0 <= index < count:
        raise IndexError(f"index is {index!r}; accepted: that of one of the op's {count} extra {what}")
    if channel is not None and not (isinstance(channel, str) and channel):
        raise ValueError(f"channel is {channel!r}; accepted: None or a name")


class BasicOperation(FusibleOperation, Quantizing):
    """Override `op_forward` and `op_backward`, or with extra tensors, `fuser_forward` and `fuser_backward`."""

    num_extra_inputs = 0
    num_extra_outputs = 0
    _input_channels: Mapping[int, str] = {}
    _output_channels: Mapping[int, tuple[str, bool]] = {}

    def __init__(self) -> None:
        super().__init__()

    @property
    def is_fused_op(self) -> bool:
        return False

    def set_extra_input_channel(self, index: int, channel: str | None) -> Self:
        """Take this extra input from the earlier op that names `channel`; or with None, from the caller again."""
        _channel_index("inputs", index, self.num_extra_inputs, channel)
        others = {i: name for i, name in self._input_channels.items() if i != index}
        self._input_channels = others if channel is None else others | {index: channel}
        REGISTRY.version += 1
        return self

    def set_extra_output_channel(self, index: int, channel: str | None, *, output_to_caller: bool = True) -> Self:
        """Name this extra output, for any number of later ops. With None it has no name, and the caller gets it."""
        _channel_index("outputs", index, self.num_extra_outputs, channel)
        if not isinstance(output_to_caller, bool):
            raise TypeError(f"output_to_caller is {output_to_caller!r}; accepted: True or False")
        others = {i: named for i, named in self._output_channels.items() if i != index}
        self._output_channels = others if channel is None else others | {index: (channel, output_to_caller)}
        REGISTRY.version += 1
        return self

    def get_quantizer(self, mode: str, index: int) -> Any:
        """A quantizer of the last forward pass's recipe, or None. `mode` is "forward" or "backward"."""
        count = self.num_quantizers(checks.choice("mode", mode, MODES))
        if not isinstance(index, int) or not 0 <= index < count:
            raise IndexError(f"index is {index!r}; accepted: that of one of the op's {count} {mode} quantizers")
        if local.autocast.key:  # a neighbour may ask before this op has run
            self._follow_recipe(None)
        binding = self._bound_quantizers()
        return binding and binding.quantizers[mode][index]

    def get_input_quantizer(self) -> Any:
        return self.get_quantizer("forward", 0) if self.num_quantizers("forward") else None

    def get_grad_output_quantizer(self) -> Any:
        return self.get_quantizer("backward", 0) if self.num_quantizers("backward") else None

    def op_forward(
        self,
        ctx: OperationContext,
        input_: Tensor,
        *,
        prev_op_grad_output_quantizer: Any,
        next_op_input_quantizer: Any,
        **kwargs: Any,
    ) -> Tensor:
        """The output. Autograd is off."""
        raise NotImplementedError(f"{type(self).__name__} has no forward pass: it must override op_forward")

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor, Iterable[Tensor | None]]:
        """The input's gradient, and one for each of `parameters()`."""
        raise NotImplementedError(f"{type(self).__name__} has no backward pass: it must override op_backward")

    def _without_extras(self, method: str) -> None:
        if self.num_extra_inputs or self.num_extra_outputs:
            raise RuntimeError(f"{type(self).__name__} has extra inputs or outputs, so it must override {method}")

    def fuser_forward(
        self,
        basic_op_ctxs: list[OperationContext],
        input_: Tensor,
        *,
        basic_op_extra_inputs: list[tuple[Tensor, ...]],
        prev_op_grad_output_quantizer: Any,
        next_op_input_quantizer: Any,
        basic_op_kwargs: list[dict[str, Any]],
    ) -> tuple[Tensor, Iterable[Iterable[Tensor]]]:
        self._without_extras("fuser_forward")
        output = self.op_forward(
            basic_op_ctxs[0],
            input_,
            prev_op_grad_output_quantizer=prev_op_grad_output_quantizer,
            next_op_input_quantizer=next_op_input_quantizer,
            **basic_op_kwargs[0],
        )
        return output, [()]

    def fuser_backward(
        self,
        basic_op_ctxs: list[OperationContext],
        grad_output: Tensor,
        *,
        basic_op_grad_extra_outputs: list[tuple[Tensor, ...]],
    ) -> tuple[Tensor, Iterable[Iterable[Tensor | None]], Iterable[Iterable[Tensor | None]]]:
        self._without_extras("fuser_backward")
        gradients = self.op_backward(basic_op_ctxs[0], grad_output)
        if not isinstance(gradients, (tuple, list)) or len(gradients) != 2:
            raise ValueError(
                f"{type(self).__name__}.op_backward returned a {type(gradients).__name__}; "
                "accepted: (input's gradient, parameters' gradients)"
            )
        return gradients[0], [gradients[1]], [()]

    def _export(self, x: Tensor, extra: tuple[Tensor, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
        """The output and the extra outputs, in a form that torch can trace."""
        output, extra_outputs = self.fuser_forward(
            [OperationContext(False)],
            x,
            basic_op_extra_inputs=[extra],
            prev_op_grad_output_quantizer=None,
            next_op_input_quantizer=None,
            basic_op_kwargs=[dict(kwargs)],
        )
        return output, *[tensor for own in extra_outputs for tensor in own]

    def _rehearse(self, x: Tensor, extra: tuple[Tensor, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...] | None:
        """Tensors like those, for `torch.compile`, which drops the work; None if that would update the op's state."""
        if len(list(self.buffers())) or self.num_quantizers("forward"):
            return None
        return self._export(torch.empty_like(x), (*[torch.empty_like(tensor) for tensor in extra],), kwargs)

    def _results(self, input: Tensor, *extra_inputs: Tensor, **kwargs: Any) -> Any:
        return results([self], input, extra_inputs, [kwargs])

    def _exported(self, input: Tensor, *extra_inputs: Tensor, **kwargs: Any) -> Any:
        return exported([self], input, extra_inputs, [kwargs])

    @compilable(_results, _exported, replayable=True)
    def forward(self, input: Tensor, *extra_inputs: Tensor, **kwargs: Any) -> Any:
        """The output or, if it has extra outputs for the caller, a tuple of it and those."""
        if not self._fuser_started and isinstance(input, Tensor) and not input.is_meta:
            self._start_once()
        further = extra_inputs or kwargs or self.num_extra_inputs or self.num_extra_outputs
        if self._built_in and self._direct and not (REGISTRY.any or further):
            return self._run(plain(input, "input"))  # type: ignore[operator]
        # A plan that the op kept would refer to the op, which then could not be freed at once.
        return Plan([self]).run(input, extra_inputs, [kwargs])


class FusedOperation(FusibleOperation):
    """Stands for neighbouring basic ops, whose parameters and state it uses.

    Its `fuser_forward` and `fuser_backward` run where a registered fusion has put it. Called, or in a `Sequential`, it
    is the same as its basic ops.
    """

    def __init__(self, basic_ops: Iterable[FusibleOperation]) -> None:
        super().__init__()
        ops = list(basic_ops)
        if not ops or not all(isinstance(op, FusibleOperation) for op in ops):
            raise ValueError(f"basic_ops is {[type(op).__name__ for op in ops]}; accepted: one or more fusible ops")
        self.basic_ops: Any = torch.nn.ModuleList(ops)
        vars(self)["_fuser"] = OperationFuser(ops)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_fuser"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self)["_fuser"] = OperationFuser(self.basic_ops)

    @property
    def is_fused_op(self) -> bool:
        return True

    def get_input_quantizer(self) -> Any:
        return self.basic_ops[0].get_input_quantizer()

    def get_grad_output_quantizer(self) -> Any:
        return self.basic_ops[-1].get_grad_output_quantizer()

    def pre_first_fuser_forward(self) -> None:
        for op in self.basic_ops:
            op._start_once()

    def pre_fuser_forward(self, *, requires_grad: bool) -> None:
        for op in self.basic_ops:
            op.pre_fuser_forward(requires_grad=requires_grad)

    def forward(
        self, input: Tensor, *extra_inputs: Tensor, basic_op_kwargs: Sequence[dict[str, Any]] | None = None
    ) -> Any:
        """As `Sequential` of its basic ops. `basic_op_kwargs` has the keywords of each."""
        fuser: Any = self._fuser
        if not torch.compiler.is_dynamo_compiling():
            if [*fuser._modules.values()] != [*self._modules["basic_ops"]._modules.values()]:  # type: ignore[union-attr]
                fuser = vars(self)["_fuser"] = OperationFuser(self.basic_ops)
            if not self._fuser_started and isinstance(input, Tensor) and not input.is_meta:
                self._start_once()
        return fuser.forward(input, extra_inputs, basic_op_kwargs)
