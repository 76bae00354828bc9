"""The definitions of the mHC ops and of their gradients."""

import functools
from collections.abc import Callable

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.mhc.options import EPSILON, MIXES, PADDED, STREAMS, Mix

Results = dict[str, Tensor]


def _in_fp32(like: str) -> Callable[[Callable[..., Results]], Callable[..., Results]]:
    """A gradient takes the type of its input, and other results that of the input `like`, if one is named."""

    def decorate(function: Callable[..., Results]) -> Callable[..., Results]:
        @functools.wraps(function)
        def reference(xp: Arrays, options: Mix, **inputs: Tensor) -> Results:
            results = function(xp, options, **{name: xp.astype(x, "float32") for name, x in inputs.items()})
            models = {name: inputs.get(name.removeprefix("d"), inputs.get(like, x)) for name, x in results.items()}
            return {name: xp.astype(x, xp.dtype_name(models[name])) for name, x in results.items()}

        return reference

    return decorate


@_in_fp32("")
def projection(xp: Arrays, options: Mix, x: Tensor, phi: Tensor, weight: Tensor = None, **given: Tensor) -> Results:
    weights, width = phi if weight is None else phi * weight, x.shape[1]
    if not given:
        return {"h": xp.pad(x @ weights.T, len(x), PADDED), "ms": (x * x).sum(1) / width}
    dh = given["dh"][:, :MIXES]
    dx, dweights = dh @ weights + x * (given["dms"][:, None] * (2 / width)) + given.get("total", 0.0), dh.T @ x
    if weight is None:
        return {"dx": dx, "dphi": dweights}
    return {"dx": dx, "dphi": dweights * weight, "dweight": (dweights * phi).sum(0)}


@_in_fp32("h")
def scale(xp: Arrays, options: Mix, h: Tensor, ms: Tensor, alpha: Tensor, beta: Tensor, **given: Tensor) -> Results:
    parts = slice(STREAMS), slice(STREAMS, 2 * STREAMS), slice(2 * STREAMS, MIXES)
    inverse, gains = 1 / xp.sqrt(ms[:, None] + EPSILON), alpha[xp.clip(xp.arange(MIXES) // STREAMS, 0, 2)]
    normed = h[:, :MIXES] * inverse
    z = normed * gains + beta
    gate = 1 / (1 + xp.exp(-z))
    if not given:
        return {"pre": gate[:, parts[0]], "post": 2 * gate[:, parts[1]], "res": z[:, parts[2]]}
    slope = gate * (1 - gate)
    dz = xp.concatenate((given["dpre"] * slope[:, parts[0]], 2 * given["dpost"] * slope[:, parts[1]], given["dres"]), 1)
    return {
        "dh": xp.pad(dz * gains * inverse, len(h), PADDED),
        "dms": (dz * gains * normed * inverse * inverse).sum(1) * -0.5,
        "dalpha": xp.stack([(dz * normed)[:, part].sum() for part in parts]),
        "dbeta": dz.sum(0),
    }


@_in_fp32("res")
def sinkhorn(xp: Arrays, options: Mix, res: Tensor, dout: Tensor = None) -> Results:
    logs, steps = res.reshape(len(res), STREAMS, STREAMS), []
    for axis in (2, 1) * options.iterations:
        logs = logs - xp.lib.amax(logs, axis, keepdims=True)
        logs = logs - xp.log(xp.exp(logs).sum(axis, keepdims=True))
        steps.append((axis, logs))
    if dout is None:
        return {"out": xp.exp(logs).reshape(res.shape)}
    grad = dout.reshape(logs.shape) * xp.exp(logs)
    for axis, logs in reversed(steps):
        grad = grad - xp.exp(logs) * grad.sum(axis, keepdims=True)
    return {"dres": grad.reshape(res.shape)}


@_in_fp32("x")
def aggregate(xp: Arrays, options: Mix, x: Tensor, pre: Tensor, dout: Tensor = None, total: Tensor = None) -> Results:
    if dout is None:
        return {"out": (x * pre[:, None]).sum(2)}
    dx = dout[..., None] * pre[:, None]
    return {"dpre": (x * dout[..., None]).sum(1)} | ({"dx": dx} if total is None else {"total": total + dx})


@_in_fp32("x")
def expand(xp: Arrays, options: Mix, x: Tensor, f: Tensor, post: Tensor, res: Tensor, **given: Tensor) -> Results:
    branch, matrix = (f + given.get("bias", 0.0))[..., None], res.reshape(len(res), STREAMS, STREAMS)
    if (dout := given.get("dout")) is None:
        return {"out": branch * post[:, None] + x @ matrix}
    return {
        "total" if "total" in given else "dx": dout @ xp.permute(matrix, 0, 2, 1),
        "df": (dout * post[:, None]).sum(2),
        "dpost": (branch * dout).sum(1),
        "dres": (xp.permute(x, 0, 2, 1) @ dout).reshape(res.shape),
    }
