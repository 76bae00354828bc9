"""Adam and AdamW, with master weights and low-precision state, in one or two launches for each group and type."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState

from tek.pytorch.constants import FORMAT_NAMES
from tek.pytorch.mode import untraced
from tek.pytorch.optimizers.adam_state import MASTER, SCALED_TYPES, AdamState, codes_of
from tek.pytorch.optimizers.base import Unsupported, check_not_negative, evaluate
from tek.pytorch.optimizers.lists import Call, local
from tek.pytorch.optimizers.multi_tensor import adam_options
from tek.pytorch.parallel.data import is_divided, write_shards
from tek.pytorch.tensor.base import QuantizedTensor
from tek.pytorch.tensor.float8_tensor import Float8Quantizer, Float8Tensor
from tek.pytorch.tensor.grouped_tensor import GroupedTensor
from tek_kernels.multi_tensor import ADAM

_MOMENT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.uint8)
_PLAIN, _RECAST = "plain", "recast"
#: The gradient scaler's flag and inverse scale, by device.
_Scaling = dict[torch.device, dict[str, Tensor]]


def _kind(param: Tensor, masters: bool) -> str:
    """How a parameter is written: as it is, as FP8 of this format by the kernel, or by its quantizer afterwards."""
    if isinstance(held := local(param), GroupedTensor) and held.quantizer and masters:
        return _RECAST
    if not isinstance(held, QuantizedTensor):
        return _PLAIN
    delayed = type(held) is Float8Tensor and type(held._quantizer) is Float8Quantizer
    if not (masters or delayed):
        raise Unsupported(f"master_weights is False with a {type(held).__name__}; accepted: True")
    if not masters:
        return _PLAIN  # by way of its values
    return FORMAT_NAMES[local(param)._fp8_dtype] if delayed and local(param)._transpose is None else _RECAST


class FusedAdam(AdamState):
    """AdamW, or with `adam_w_mode=False` Adam with L2 regularization. See docs/optimizers.md.

    A parameter's state is `exp_avg`, `exp_avg_sq` and, with `master_weights`, `master_param`. `step` is its group's.
    """

    def __init__(
        self,
        params: Iterable[Tensor | dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        if amsgrad:
            raise Unsupported("amsgrad is True; accepted: False, as the AMSGrad variant is not supported")
        check_not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas is {betas!r}; accepted: two numbers from 0 to below 1")
        for name, dtype, accepted in (
            ("master_weight_dtype", master_weight_dtype, _MOMENT_TYPES[:3]),
            ("exp_avg_dtype", exp_avg_dtype, _MOMENT_TYPES),
            ("exp_avg_sq_dtype", exp_avg_sq_dtype, _MOMENT_TYPES),
        ):
            if dtype not in accepted:
                raise Unsupported(f"{name} is {dtype!r}; accepted: {', '.join(map(str, accepted))}")
        self.adam_w_mode, self.capturable, self.master_weights = int(bool(adam_w_mode)), capturable, master_weights
        self.master_weight_dtype, self.use_decoupled_grad = master_weight_dtype, use_decoupled_grad
        self.exp_avg_dtype, self.exp_avg_sq_dtype = exp_avg_dtype, exp_avg_sq_dtype
        self.store_param_remainders = store_param_remainders and master_weights and master_weight_dtype is torch.float32
        self.name_to_dtype_map = {"exp_avg": exp_avg_dtype, "exp_avg_sq": exp_avg_sq_dtype, MASTER: master_weight_dtype}
        self._scales, self._gradient = {}, "decoupled_grad" if use_decoupled_grad else "grad"
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay}, set_grad_none)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Has a GradScaler leave the unscaling and the skipping to `step`, and so read nothing back."""
        return self.capturable

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for group in self.param_groups if self.capturable else ():
            self._place(group, group)

    def _scaling(self, grad_scaler: Any) -> _Scaling:
        if grad_scaler is None or not grad_scaler.is_enabled():
            if (found := getattr(self, "found_inf", None)) is None:
                return {}
            infs, scale = {found.device: found}, getattr(self, "grad_scale", None)
        elif (seen := grad_scaler._per_optimizer_states[id(self)])["stage"] is OptState.UNSCALED:
            infs, scale = seen["found_inf_per_device"], None
        else:
            infs, scale = grad_scaler._check_inf_per_device(self), grad_scaler._get_scale_async()
        unscale = {} if scale is None else {"inv_scale": scale.double().reciprocal().float()}
        scaling = {}
        for device in infs:
            flag = torch.stack([found.reshape(1).to(device) for found in infs.values()]).any(0).int()
            scaling[device] = {"flag": flag, **{name: x.to(device) for name, x in unscale.items()}}
        return scaling

    def _lists(self, params: list[Any], kind: str) -> dict[str, list[Any]]:
        lists = {"grad": list(map(operator.attrgetter(self._gradient), params))}
        if kind == _PLAIN:
            lists["param"] = params
        elif kind != _RECAST:
            parts = ((p._data, p._quantizer.scale, p._quantizer.amax, p._scale_inv) for p in map(local, params))
            keys = "param", "param_scale", "param_amax", "param_scale_inv"
            lists.update(zip(keys, map(list, zip(*parts, strict=True)), strict=True))
        states = list(map(self.state.__getitem__, params))
        for name in self._names():
            try:
                members = list(map(operator.itemgetter(name), states))
            except KeyError:
                members = [self._complete(param)[name] for param in params]
            lists[key := name.removesuffix("_param")] = members
            if self.name_to_dtype_map[name] in SCALED_TYPES:
                lists[key], lists[f"{key}_scale"] = [*map(codes_of, members)], [self._scales[p][name] for p in params]
        return lists

    def _calls(self, group: dict[str, Any], kinds: dict[str, list[Tensor]], scaling: _Scaling) -> list[Call]:
        """For the group's next step. On the device, the count is advanced before they run."""
        singles, step, lr = {}, 0, group["lr"]
        if self.capturable:
            self._place(group, group)
            lr, singles = 0.0, {"lr_tensor": group["lr"], **scaling.get(group["step"].device, {})}
        if group["bias_correction"] and self.capturable:
            singles["step_tensor"] = group["step"]
        elif group["bias_correction"]:
            step = int(group.get("step", 0)) + 1
        beta1, beta2 = group["betas"]
        options = adam_options(lr, beta1, beta2, group["eps"], step, self.adam_w_mode, group["weight_decay"])
        formats = {kind: options if kind in (_PLAIN, _RECAST) else options._replace(fmt=kind) for kind in kinds}
        return [Call(ADAM, formats[kind], self._lists(params, kind), **singles) for kind, params in kinds.items()]

    def _sorted(self, group: dict[str, Any]) -> dict[str, list[Tensor]]:
        """The parameters that have gradients, by kind."""
        params = [param for param in group["params"] if getattr(param, self._gradient, None) is not None]
        if set(map(type, params)) == {torch.nn.Parameter}:
            return {_PLAIN: params}
        kinds: dict[str, list[Tensor]] = {}
        for param in params:
            kinds.setdefault(_kind(param, self.master_weights), []).append(param)
        return kinds

    @untraced
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: Any = None) -> Any:
        """Every group counts the step, even one with no parameters, so that ranks' checkpoints agree."""
        if grad_scaler is not None and not self.capturable:
            raise ValueError("grad_scaler is given, but capturable is False; accepted: grad_scaler.step(optimizer)")
        loss, scaling = evaluate(closure), self._scaling(grad_scaler)
        work = [(group, self._sorted(group)) for group in self.param_groups]
        calls = [call for group, kinds in work for call in self._calls(group, kinds, scaling)]
        skipped = next((singles["flag"] for singles in scaling.values()), None)
        for group in self.param_groups:
            if self.capturable:
                group["step"] += 1 if skipped is None else 1 - skipped.to(group["step"].device)
            else:
                group["step"] = group.get("step", 0) + 1
        for call in calls:
            call.run()
        self._recast([(p, kind) for _, kinds in work for kind in kinds if kind != _PLAIN for p in kinds[kind]], skipped)
        return loss

    def _recast(self, quantized: list[tuple[Any, str]], skipped: Tensor | None) -> None:
        """Cast the masters of those that the kernel did not write. FSDP2's shards agree on amax in one collective."""
        shards = []
        for param, kind in quantized:
            if is_divided(param) and getattr(local(param), "_sharding", None):
                shards.append((param, self._master(param) if kind == _RECAST else None))
            elif kind == _RECAST:
                local(param).quantize_(self._master(param), noop_flag=skipped)
        write_shards(shards, skipped)

    def _master(self, param: Tensor) -> Tensor:
        return local(self.get_unscaled_state(param, MASTER))
