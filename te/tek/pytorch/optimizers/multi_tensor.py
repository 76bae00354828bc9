"""Functions over lists of tensors, called as f(chunk_size, noop_flag, tensor_lists, ...).

`chunk_size` is a performance hint, and is ignored. `noop_flag` is an int32 tensor of one element.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tek.pytorch.constants import FORMAT_NAMES, DType, quantized_dtype
from tek.pytorch.optimizers.lists import Call, TensorLists
from tek_kernels.multi_tensor import ADAM, L2NORM, SCALE, SGD, Adam, Scale, Sgd

_Lists = Sequence[Sequence[Tensor]]
_ADAM = ("grad", "param", "exp_avg", "exp_avg_sq", "master")


def _by_name(tensor_lists: _Lists, names: Sequence[str], optional: int = 0) -> TensorLists:
    if not len(names) - optional <= len(tensor_lists) <= len(names) or isinstance(tensor_lists[0], Tensor):
        given = "tensors" if len(tensor_lists) and isinstance(tensor_lists[0], Tensor) else "lists"
        accepted = f"a list for each of {', '.join(names)}" + ", the last optional" * optional
        raise ValueError(f"tensor_lists has {len(tensor_lists)} {given}; accepted: {accepted}")
    return dict(zip(names, tensor_lists, strict=False))


def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: float) -> None:
    """Given [sources, targets], target = source·scale. Sets the flag to 1 if a source is not finite."""
    Call(SCALE, Scale(float(scale)), _by_name(tensor_lists, ("source", "target")), flag=noop_flag).run()


def multi_tensor_scale_tensor(chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, scale: Tensor) -> None:
    """The same, with an FP32 scale that stays on the device."""
    Call(SCALE, Scale(), _by_name(tensor_lists, ("source", "target")), flag=noop_flag, scale_tensor=scale).run()


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    """The FP32 norm of all the tensors in [sources] and, if asked, that of each. Sets the flag if it is not finite."""
    return multi_tensor_unscale_l2norm(chunk_size, noop_flag, tensor_lists, None, per_tensor)


def multi_tensor_unscale_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: _Lists, inv_scale: Tensor | None, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    """The same for the sources times `inv_scale`. They are left as they are."""
    call = Call(L2NORM, Scale(), _by_name(tensor_lists, ("source",)), flag=noop_flag, scale_tensor=inv_scale)
    if len(parts := call.run()) == 1:
        total, norms = parts[0]["total"], parts[0]["norms"]
    else:
        found: dict[int, Tensor] = {}
        for indices, part in zip(call.indices, parts, strict=True):
            found.update(zip(indices, part["norms"], strict=True))
        norms = torch.stack([found[i] for i in sorted(found)]) if found else noop_flag.new_empty(0, dtype=torch.float32)
        total = torch.linalg.vector_norm(norms, dim=0, keepdim=True)
    return total, norms if per_tensor else norms[:0]


def adam_options(lr: float, beta1: float, beta2: float, eps: float, step: int, decoupled: int, decay: float) -> Adam:
    if decoupled not in (0, 1):
        raise ValueError(f"mode is {decoupled!r}; accepted: 0 for L2 regularization, 1 for AdamW's weight decay")
    decays = (0.0, float(decay)) if decoupled else (float(decay), 0.0)
    return Adam(float(lr), float(beta1), float(beta2), float(eps), step, *decays)


def _adam_lists(tensor_lists: _Lists) -> TensorLists:
    """A master is the weight here even beside an FP32 parameter, where the op would take it for the copy."""
    lists = dict(_by_name(tensor_lists, _ADAM, 1))
    if "master" in lists and all(getattr(x, "dtype", None) is torch.float32 for x in lists["param"]):
        lists["copy"] = lists.pop("param")
    return lists


def _counted(step: int, bias_correction: int) -> int:
    if bias_correction and step < 1:
        raise ValueError(f"step is {step}; accepted: 1 or more, with bias_correction")
    return int(step) if bias_correction else 0


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """Adam (`mode` 0) or AdamW (1) on [grads, params, exp_avgs, exp_avg_sqs] and any masters. The flag is not read.

    Masters in int16 are the remainders of BF16 parameters.
    """
    options = adam_options(lr, beta1, beta2, epsilon, _counted(step, bias_correction), mode, weight_decay)
    Call(ADAM, options, _adam_lists(tensor_lists)).run()


multi_tensor_adam_param_remainder = multi_tensor_adam


def multi_tensor_adam_fp8(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    fp8_dtype: DType,
) -> None:
    """The same for parameters' FP8 bytes. After the masters come their scales, amaxes and inverse scales."""
    options = adam_options(lr, beta1, beta2, epsilon, _counted(step, bias_correction), mode, weight_decay)
    lists = _by_name(tensor_lists, (*_ADAM, "param_scale", "param_amax", "param_scale_inv"))
    Call(ADAM, options._replace(fmt=FORMAT_NAMES[quantized_dtype("fp8_dtype", fp8_dtype)]), lists).run()


def multi_tensor_adam_capturable(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: _Lists,
    lr: Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    inv_scale: Tensor,
) -> None:
    """Adam with an FP32 `lr` and an int32 `step` on the device. Does nothing if the flag is 1.

    The gradients are first multiplied by `inv_scale`, in place.
    """
    options = adam_options(0.0, beta1, beta2, epsilon, 0, mode, weight_decay)
    on_device = {"lr_tensor": lr, "step_tensor": step if bias_correction else None, "inv_scale": inv_scale}
    Call(ADAM, options, _adam_lists(tensor_lists), flag=noop_flag, **on_device).run()


multi_tensor_adam_capturable_master = multi_tensor_adam_capturable


def multi_tensor_sgd(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: _Lists,
    wd: float,
    momentum: float,
    dampening: float,
    lr: float,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: float,
) -> None:
    """SGD on [grads, params, momentums] and any copies of the parameters. Does nothing unless the flag is 0."""
    lists = dict(_by_name(tensor_lists, ("grad", "param", "momentum_buffer", "copy"), 1))
    if not momentum:
        del lists["momentum_buffer"]
    decays = (0.0, wd) if wd_after_momentum else (wd, 0.0)
    Call(SGD, Sgd(lr, momentum, dampening, *decays, scale, nesterov, first_run), lists, flag=noop_flag).run()
