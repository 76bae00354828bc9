"""Calls of the mHC ops and of latent attention's RoPE, and their results by FP64 formulas written independently.

The formulas' gradients of the scale and of Sinkhorn come from complex steps, and not from a second derivation.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tek_kernels.arrays import NUMPY
from tek_kernels.mhc import AGGREGATE, EXPAND, PROJECTION, SCALE, SINKHORN, Mix
from tek_kernels.mla import MLA_ROPE, Latent
from tek_kernels.plan import Array, Op
from tek_kernels.quantize import Output, Quantize
from tek_kernels.spec import QuantSpec

Arrays = dict[str, np.ndarray]
MXFP8 = Output(Quantize(QuantSpec("mx", transposed=False)), plain=False)


def _projection(x: Any, phi: Any, weight: Any = 1.0) -> Arrays:
    return {"h": np.pad(np.einsum("mk,nk->mn", x * weight, phi), ((0, 0), (0, 8))), "ms": (x**2).mean(1)}


def _scale(h: Any, ms: Any, alpha: Any, beta: Any) -> Arrays:
    z = h[:, :24] * np.repeat(alpha, (4, 4, 16)) / (ms[:, None] + np.finfo(np.float32).eps) ** 0.5 + beta
    return {"pre": (1 + np.tanh(z[:, :4] / 2)) / 2, "post": 1 + np.tanh(z[:, 4:8] / 2), "res": z[:, 8:]}


def _sinkhorn(res: Any) -> Arrays:
    matrix = np.exp(res).reshape(-1, 4, 4)
    for _ in range(20):
        matrix = matrix / matrix.sum(2, keepdims=True)
        matrix = matrix / matrix.sum(1, keepdims=True)
    return {"out": matrix.reshape(-1, 16)}


def _aggregate(x: Any, pre: Any) -> Arrays:
    return {"out": np.einsum("mcj,mj->mc", x, pre)}


def _expand(x: Any, f: Any, post: Any, res: Any, bias: Any = 0.0) -> Arrays:
    return {"out": np.einsum("mc,mk->mck", f + bias, post) + np.einsum("mcj,mjk->mck", x, res.reshape(-1, 4, 4))}


FORMULAS: dict[Op, Callable[..., Arrays]] = {
    PROJECTION: _projection,
    SCALE: _scale,
    SINKHORN: _sinkhorn,
    AGGREGATE: _aggregate,
    EXPAND: _expand,
}


def _vector_jacobian(formula: Callable[..., Arrays], inputs: Arrays, grads: Arrays, name: str, local: bool) -> Any:
    """One input's gradient. If it is `local`, a token's results depend on its own row alone, and all move at once."""
    x, step = inputs[name], 1e-30
    found = np.zeros(x.shape)
    for index in np.ndindex(x.shape[local:]):
        moved, where = x.astype(complex), (slice(None),) * local + index
        moved[where] += step * 1j
        results = formula(**inputs | {name: moved})
        slopes = sum((y.imag * grads[f"d{key}"]).reshape(len(y), -1).sum(1) for key, y in results.items()) / step
        found[where] = slopes if local else np.sum(slopes)
    return found


def _linear_gradients(op: Op, v: Arrays) -> Arrays:
    """Of the ops that are too wide to differentiate a column at a time."""
    if op is AGGREGATE:
        return {"dx": np.einsum("mc,mj->mcj", v["dout"], v["pre"]), "dpre": np.einsum("mc,mcj->mj", v["dout"], v["x"])}
    if op is EXPAND:
        return {
            "dx": np.einsum("mck,mjk->mcj", v["dout"], v["res"].reshape(-1, 4, 4)),
            "df": np.einsum("mck,mk->mc", v["dout"], v["post"]),
            "dpost": np.einsum("mck,mc->mk", v["dout"], v["f"] + v.get("bias", 0.0)),
            "dres": np.einsum("mck,mcj->mjk", v["dout"], v["x"]).reshape(-1, 16),
        }
    weight, dweighted = v.get("weight", 1.0), v["dh"][:, :24] @ v["phi"]
    dx = dweighted * weight + 2 * v["x"] * v["dms"][:, None] / v["x"].shape[1]
    found = {"dx": dx, "dphi": v["dh"][:, :24].T @ (v["x"] * weight)}
    return found | ({"dweight": (dweighted * v["x"]).sum(0)} if "weight" in v else {})


class Call(NamedTuple):
    """A forward call, with what else its gradient takes."""

    op: Op
    options: Mix
    arrays: dict[str, Array]
    total: str = ""  # the type of the running gradient of x, if there is one

    def shapes(self, backward: bool) -> dict[str, Array]:
        if not backward:
            return self.arrays
        grads = {f"d{name}": array for name, array in self.op.plan(self.options, self.arrays, 0).outputs.items()}
        return self.arrays | grads | ({"total": Array(self.arrays["x"].shape, self.total)} if self.total else {})

    def inputs(self, backward: bool) -> Arrays:
        drawn = draw(self.shapes(backward))
        return drawn | ({"ms": np.abs(drawn["ms"])} if "ms" in drawn else {})

    def expected(self, inputs: Arrays) -> Arrays:
        values = {name: x.astype(np.float64) for name, x in inputs.items()}
        primal = {name: values[name] for name in self.arrays}
        if len(primal) == len(values):
            return FORMULAS[self.op](**primal)
        if self.op in (SCALE, SINKHORN):
            by_token = {name: name not in ("alpha", "beta") for name in primal}
            return {f"d{k}": _vector_jacobian(FORMULAS[self.op], primal, values, k, by_token[k]) for k in primal}
        found = _linear_gradients(self.op, values)
        if self.total:
            dx = found.pop("dx") + (0 if self.op is EXPAND else values["total"])
            found["dx" if self.op is PROJECTION else "total"] = dx
        return found


def draw(arrays: Mapping[str, Array]) -> Arrays:
    rng = np.random.default_rng(0)
    return {name: NUMPY.astype(rng.standard_normal(a.shape, np.float32), a.dtype) for name, a in arrays.items()}


def mixing_calls(tokens: int, width: int, dtype: str, options: bool, exact: bool = False) -> dict[str, Call]:
    """Each op on streams `width` wide. With `options`, every optional input is given."""

    def fp32(*shape: int) -> Array:
        return Array(shape, "float32")

    x, total, mix = Array((tokens, width, 4), dtype), "float32" * options, Mix(exact)
    flat = {"x": Array((tokens, 4 * width), dtype), "phi": Array((24, 4 * width), "float32" if options else dtype)}
    flat |= {"weight": Array((4 * width,), dtype)} if options else {}
    gains = {"h": fp32(tokens, 32), "ms": fp32(tokens), "alpha": Array((3,), dtype), "beta": Array((24,), dtype)}
    branch = {"f": Array((tokens, width), dtype), "post": fp32(tokens, 4), "res": fp32(tokens, 16)}
    branch |= {"bias": Array((width,), dtype)} if options else {}
    return {
        "projection": Call(PROJECTION, mix, flat, total),
        "scale": Call(SCALE, Mix(), gains),
        "sinkhorn": Call(SINKHORN, Mix(), {"res": fp32(tokens, 16)}),
        "aggregate": Call(AGGREGATE, Mix(), {"x": x, "pre": fp32(tokens, 4)}, total),
        "expand": Call(EXPAND, Mix(), {"x": x, **branch}, total),
    }


def rope_arrays(shape: tuple[int, ...], rotary: int, dtype: str = "bfloat16") -> dict[str, Array]:
    return {"x": Array(shape, dtype), **dict.fromkeys(("cos", "sin"), Array((shape[0], rotary), dtype))}


def rotated(inputs: Arrays, transposed: bool) -> np.ndarray:
    """By one matrix for each position."""
    x, cos, sin = (inputs[name].astype(np.float64) for name in ("x", "cos", "sin"))
    width, half = x.shape[3], cos.shape[1] // 2
    matrices, first = np.zeros((len(x), width, width)), width - 2 * half
    matrices[:, range(first), range(first)] = 1
    for i in range(half):
        a, b, low, high = first + 2 * i, first + 2 * i + 1, first + i, first + half + i
        matrices[:, low, a], matrices[:, low, b] = cos[:, i], -sin[:, i]
        matrices[:, high, a], matrices[:, high, b] = sin[:, half + i], cos[:, half + i]
    return np.einsum("sji,sbhj->sbhi" if transposed else "sij,sbhj->sbhi", matrices, x)


def ragged_calls() -> Iterator[tuple[Op, Any, Arrays]]:
    """For the sanitizer."""
    for tokens in (133, 0):
        for call in mixing_calls(tokens, 531, "bfloat16", True).values():
            yield from ((call.op, call.options, call.inputs(backward)) for backward in (False, True))
        for options in (Latent(False, MXFP8), Latent(True, Output())):
            yield MLA_ROPE, options, draw(rope_arrays((tokens, 1, 3, 40), 12))


def gated_calls() -> dict[str, tuple[Op, Any, dict[str, Array]]]:
    """For the resource gate."""
    calls: dict[str, tuple[Op, Any, dict[str, Array]]] = {
        f"mhc_{name}{'_gradient' * backward}": (call.op, call.options, call.shapes(backward))
        for name, call in mixing_calls(8192, 4096, "bfloat16", True).items()
        for backward in (False, True)
    }
    return calls | {"mla_rope[mx]": (MLA_ROPE, Latent(False, MXFP8), rope_arrays((4096, 1, 128, 192), 64))}
