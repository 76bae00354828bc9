"""SGD with momentum, in one launch for each group and type."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import required  # type: ignore[attr-defined]

from tek.pytorch.mode import untraced
from tek.pytorch.optimizers.base import FusedOptimizer, check_not_negative, evaluate
from tek.pytorch.optimizers.lists import Call
from tek_kernels.multi_tensor import SGD, Sgd


class FusedSGD(FusedOptimizer):
    """As `torch.optim.SGD`. With `wd_after_momentum`, the weight decay does not pass through the momentum.

    `materialize_master_grads` concerned Apex's mixed precision, and changes nothing.
    """

    def __init__(
        self,
        params: Iterable[Tensor | dict[str, Any]],
        lr: Any = required,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
    ) -> None:
        check_not_negative(lr=0 if lr is required else lr, momentum=momentum, weight_decay=weight_decay)
        if nesterov and (not momentum or dampening):
            given = f"momentum {momentum} and dampening {dampening}"
            raise ValueError(f"nesterov is True with {given}; accepted: a momentum above 0, and no dampening")
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"nesterov": nesterov}, set_grad_none)
        self.wd_after_momentum, self.materialize_master_grads = wd_after_momentum, materialize_master_grads

    def _momentum(self, param: Tensor) -> Tensor | None:
        return self.state.get(param, {}).get("momentum_buffer")

    def get_momentums(self, params: Iterable[Tensor]) -> tuple[list[Tensor], bool]:
        """The parameters' momentum buffers, and whether they all had to be made."""
        params = list(params)
        new = [param for param in params if self._momentum(param) is None]
        for param in new:
            self.state[param]["momentum_buffer"] = torch.zeros_like(param)
        return [self.state[param]["momentum_buffer"] for param in params], len(new) == len(params)

    def _call(self, group: dict[str, Any], params: list[Tensor], momentums: list[Any], first: bool) -> Call:
        lists: dict[str, list[Any]] = {"grad": [param.grad for param in params], "param": params}
        l2, decay = (0.0, group["weight_decay"]) if self.wd_after_momentum else (group["weight_decay"], 0.0)
        options = Sgd(group["lr"], group["momentum"], group["dampening"], l2, decay, 1.0, group["nesterov"], first)
        return Call(SGD, options, lists | ({"momentum_buffer": momentums} if group["momentum"] else {}))

    @untraced
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, calls, made = evaluate(closure), [], dict[Tensor, Tensor]()
        for group in self.param_groups:
            found = [(param, self._momentum(param)) for param in group["params"] if param.grad is not None]
            if old := [(param, buffer) for param, buffer in found if buffer is not None or not group["momentum"]]:
                calls.append(self._call(group, [param for param, _ in old], [buffer for _, buffer in old], False))
            if len(old) < len(found):
                new = {param: torch.zeros_like(param) for param, buffer in found if buffer is None}
                calls.append(self._call(group, list(new), list(new.values()), True))
                made |= new
        for param, buffer in made.items():
            self.state[param]["momentum_buffer"] = buffer
        for call in calls:
            call.run()
        return loss
