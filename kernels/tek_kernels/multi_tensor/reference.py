"""The definitions of the multi-tensor ops. All arithmetic is in FP32, and each operation rounds on its own."""

from collections.abc import Callable, Mapping

import numpy as np

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.multi_tensor.lists import gathered
from tek_kernels.multi_tensor.options import LARGEST, SCALED, SMALLEST_SCALE, Adam, Scale, Sgd

Tensors = dict[str, Tensor]


def _single(x: float) -> float:
    """Rounded to FP32, so that every library takes it as it is."""
    return float(np.float32(x))


def _each(inputs: Mapping[str, Tensor], step: Callable[[Tensors], Tensors], skip: bool = False) -> Tensors:
    """Apply `step` to the flattened tensors of each index."""
    lists, results = gathered(inputs)[0], {}
    for index, members in enumerate(zip(*lists.values(), strict=True)):
        given = dict(zip(lists, members, strict=True))
        for name, x in step({name: x.reshape(-1) for name, x in given.items()}).items():
            results[f"{name}.{index}"] = given[name] if skip else x.reshape(given[name].shape)
    return results


def _amax(xp: Arrays, x: Tensor) -> Tensor:
    return xp.amax(x, (0,)) if x.shape[0] else xp.constant([0.0])


def decode(xp: Arrays, stored: Tensor, scale: Tensor = None) -> Tensor:
    values = xp.decode_fp8(stored, "e4m3") if xp.dtype_name(stored) == "uint8" else xp.astype(stored, "float32")
    return values if scale is None else values * scale.reshape(())


def encode(xp: Arrays, values: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """A vector's codes and scale. The amax takes the top code, so encoding what `decode` gives changes neither."""
    scale = xp.div(_amax(xp, values), xp.constant(LARGEST[dtype]))
    scale = xp.where(scale < SMALLEST_SCALE, SMALLEST_SCALE, scale)
    scaled = values * xp.div(xp.constant(1.0), scale)
    return xp.encode_fp8(scaled, "e4m3") if dtype == "uint8" else xp.astype(scaled, dtype), scale


def join(xp: Arrays, param: Tensor, remainder: Tensor) -> Tensor:
    return xp.bitcast(xp.bitcast(xp.astype(param, "float32"), "int32") + xp.astype(remainder, "int32"), "float32")


def split(xp: Arrays, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest BF16, with ties away from zero, and the signed rest. Some NaNs would round to zero."""
    bits = xp.where(xp.isnan(weight), xp.constant(0x7FC00000, "int32"), xp.bitcast(weight, "int32"))
    return xp.bitcast(xp.astype((bits + 0x8000) >> 16, "int16"), "bfloat16"), xp.astype(bits, "int16")


def _correction(beta: float, step: int) -> float:
    """1 / (1 - beta^step), by squaring in FP64: libraries' powers differ in the last bit."""
    power = 1.0 if step > 0 else 0.0
    while step > 0:
        power, beta, step = power * beta if step & 1 else power, beta * beta, step >> 1
    return float(np.float32(1) / np.float32(1 - power))


def _weight(xp: Arrays, x: Tensors) -> Tensor:
    if "master" not in x or ("param" in x and xp.dtype_name(x["param"]) == "float32"):
        return xp.astype(x["param"], "float32")
    if xp.dtype_name(x["master"]) == "int16":
        return join(xp, x["param"], x["master"])
    return decode(xp, x["master"], x.get("master_scale"))


def _stored(xp: Arrays, x: Tensors, values: Tensors, fmt: str) -> Tensors:
    """FP32 values in the forms that `x` has."""
    new = {}
    if "master" in x and xp.dtype_name(x["master"]) == "int16":
        new["param"], new["master"] = split(xp, values["param"])
    elif "param_scale" in x:
        new["param"] = xp.encode_fp8(values["param"] * x["param_scale"], fmt)
        new["param_amax"] = _amax(xp, xp.concatenate([x["param_amax"], _amax(xp, values["param"])]))
        new["param_scale_inv"] = xp.div(xp.constant(1.0), x["param_scale"])
    for name in values.keys() & x.keys() - new.keys():
        if f"{name}_scale" in x:
            new[name], new[f"{name}_scale"] = encode(xp, values[name], xp.dtype_name(x[name]))
        else:
            new[name] = xp.astype(values[name], xp.dtype_name(x[name]))
    return new


def adam(xp: Arrays, options: Adam, **inputs: Tensor) -> Tensors:
    lr, beta1, beta2, eps, _, l2, decay = map(_single, options[:-1])
    lr = inputs["lr_tensor"].item() if "lr_tensor" in inputs else lr
    count = inputs["step_tensor"].item() if "step_tensor" in inputs else options.step

    def step(x: Tensors) -> Tensors:
        g, p, values = xp.astype(x["grad"], "float32"), _weight(xp, x), {}
        if "inv_scale" in inputs:
            g = values["grad"] = g * inputs["inv_scale"].reshape(())
        g = g + l2 * p if l2 else g
        m, v = (decode(xp, x[name], x.get(f"{name}_scale")) for name in SCALED[:2])
        m, v = beta1 * m + _single(1 - beta1) * g, beta2 * v + _single(1 - beta2) * g * g
        # torch's FP32 root on the CPU is not always the nearest.
        root = xp.astype(xp.sqrt(xp.astype(v * _correction(beta2, count), "float64")), "float32")
        p = p - lr * (xp.div(m * _correction(beta1, count), root + eps) + decay * p)
        return _stored(xp, x, values | {"exp_avg": m, "exp_avg_sq": v, "param": p, "master": p, "copy": p}, options.fmt)

    return _each(inputs, step, "flag" in inputs and inputs["flag"].item() == 1)


def sgd(xp: Arrays, options: Sgd, **inputs: Tensor) -> Tensors:
    lr, momentum, dampening, l2, decay, scale, nesterov, first = map(_single, options)

    def step(x: Tensors) -> Tensors:
        p, values = xp.astype(x["param"], "float32"), {}
        g = xp.astype(x["grad"], "float32") * scale + l2 * p
        if "momentum_buffer" in x:
            m = g if first else momentum * xp.astype(x["momentum_buffer"], "float32") + _single(1 - dampening) * g
            g, values["momentum_buffer"] = g + momentum * m if nesterov else m, m
        p = p - lr * (g + decay * p)
        return _stored(xp, x, values | {"param": p, "copy": p}, "")

    return _each(inputs, step, "flag" in inputs and inputs["flag"].item() != 0)


def _scaled(xp: Arrays, options: Scale, inputs: Mapping[str, Tensor], x: Tensor) -> Tensor:
    factor = inputs["scale_tensor"].reshape(()) if "scale_tensor" in inputs else _single(options.scale)
    return xp.astype(x, "float32") * factor


def _flagged(xp: Arrays, inputs: Mapping[str, Tensor], watched: list[Tensor]) -> Tensors:
    if "flag" not in inputs:
        return {}
    finite = xp.stack([xp.isfinite(x).all() for x in watched]).all()
    return {"flag": xp.where(finite, inputs["flag"], xp.constant(1, "int32"))}


def scale(xp: Arrays, options: Scale, **inputs: Tensor) -> Tensors:
    results = _each(inputs, lambda x: _stored(xp, x, {"target": _scaled(xp, options, inputs, x["source"])}, ""))
    return results | _flagged(xp, inputs, gathered(inputs)[0]["source"])


def l2norm(xp: Arrays, options: Scale, **inputs: Tensor) -> Tensors:
    """The sums are in FP64 here. The kernels' are in FP32, in a fixed order."""
    sources = (_scaled(xp, options, inputs, x) for x in gathered(inputs)[0]["source"])
    squares = xp.stack([xp.astype(x * x, "float64").sum() for x in sources])
    total, norms = (xp.sqrt(xp.astype(x, "float32")) for x in (squares.sum().reshape(1), squares))
    return {"total": total, "norms": norms} | _flagged(xp, inputs, [total])
