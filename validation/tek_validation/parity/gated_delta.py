"""Problems for the gated delta rule, and its definition: a token at a time, in FP64."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tek_kernels.arrays import NUMPY
from tek_kernels.gated_delta import GATED_DELTA, GATED_DELTA_BACKWARD, GatedDelta
from tek_kernels.plan import Op
from tek_validation.evidence import Evidence
from tek_validation.parity import budgets
from tek_validation.parity.compare import relative_error

Arrays = dict[str, np.ndarray]
UPSTREAM = "dout", "dfinal"
#: Roundings between an input and a gradient: seven in a chunk's forward pass, as many back, and the result's own.
_ROUNDINGS = 15
_LONGEST_CHUNK = 64
#: These gradients are sums of terms of either sign. Their errors follow the terms, however nearly those cancel.
_TERMS = "dg terms", "dbeta terms"


class Case(NamedTuple):
    format: str
    lengths: tuple[int, ...]
    sizes: tuple[int, int] = (32, 32)
    dtype: str = "bfloat16"
    heads: int = 2
    normalize: bool = True
    states: bool = True
    decay: float = 0.05  # the mean of -g
    likeness: float = 0.0  # how much all keys have in common, relative to the rest
    spare: tuple[int, int] = (0, 0)  # tokens before the first packed sequence, and after the last
    gates: str = "float32"

    @property
    def options(self) -> GatedDelta:
        return GatedDelta(self.format, None if self.normalize else 0.7, self.normalize, self.states)

    def inputs(self) -> Arrays:
        """With the upstream gradients. Tokens outside the sequences hold NaN."""
        rng, (keys, values), count = np.random.default_rng(sum(self.lengths)), self.sizes, len(self.lengths)
        starts = np.cumsum([self.spare[0], *self.lengths], dtype=np.int32)
        tokens = [
            {"t": starts[-1] + self.spare[1], "b": count, "s": self.lengths[0]}[axis] for axis in self.format[:-2]
        ]
        shape = *tokens, self.heads
        q, k = (rng.normal(size=(*shape, keys)) + self.likeness for _ in "qk")
        k *= 3.0 if self.normalize else 1 / np.linalg.norm(k, axis=-1, keepdims=True)
        drawn = {"q": q, "k": k} | {name: rng.normal(size=(*shape, values)) for name in ("v", "dout")}
        gates = {
            "g": -rng.uniform(self.decay / 2, self.decay * 1.5, shape),
            "beta": rng.uniform(-0.1, 1.1, shape).clip(0, 1),
        }
        arrays = {
            name: NUMPY.astype(x, self.gates if name in gates else self.dtype) for name, x in (drawn | gates).items()
        }
        if self.format == "thd":
            for x in arrays.values():
                x[: starts[0]] = x[starts[-1] :] = np.nan
            arrays["cu_seqlens"] = starts
        for name in ("initial", "dfinal") * self.states:
            arrays[name] = rng.normal(size=(count, self.heads, values, keys)).astype(np.float32)
        return arrays

    @property
    def budget(self) -> float:
        """Independent roundings and FP32 sums, and what the differences of a chunk's running sum of g lose."""
        each = math.hypot(budgets.elementwise(self.dtype), budgets.accumulation(max(self.sizes), narrow=False))
        return math.sqrt(_ROUNDINGS) * each + budgets.summation(_LONGEST_CHUNK) * self.decay


CASES = {
    "thd-32": Case("thd", (70, 0, 1, 64, 131), spare=(3, 70)),
    "bshd-128": Case("bshd", (200, 200), (128, 128)),
    "sbhd-64-no-states": Case("sbhd", (130,) * 3, (64, 64), "float16", normalize=False, states=False),
    "bshd-32-no-states": Case("bshd", (256, 256), normalize=False, states=False, gates="bfloat16"),
    "thd-float32": Case("thd", (0, 75, 33, 0), (64, 48), "float32"),
    "float32-256": Case("bshd", (40,), (256, 24), "float32", heads=1),
    "odd-sizes": Case("sbhd", (67, 67), (23, 70), heads=3),
    "wide-values": Case("bshd", (100,), (96, 192), "float16", heads=1),
    "keys-256": Case("thd", (90, 7), (256, 128), heads=1),
    "fast-decay": Case("bshd", (150,), decay=12.0),
    "no-decay": Case("bshd", (600,), heads=1, decay=0.0),
    "similar-keys": Case("bshd", (130,), likeness=1.0),
    "one-token": Case("bshd", (1, 1, 1)),
    "no-tokens": Case("thd", (0, 0)),
}


def _sequence(options: GatedDelta, x: Arrays, state: np.ndarray, dstate: np.ndarray) -> Arrays:
    """Of arrays of [tokens, heads, ...]: the recurrence, and then each of its steps differentiated, the last first."""
    scale, kept, beta = options.scale_for(x["q"].shape[-1]), np.exp(x["g"])[..., None, None], x["beta"][..., None]
    lengths = {name: np.sqrt((x[name] ** 2).sum(-1, keepdims=True) + 1e-6) if options.normalize else 1 for name in "qk"}
    q, k, steps = x["q"] / lengths["q"], x["k"] / lengths["k"], []
    results = {"out": np.zeros_like(x["v"])} | {f"d{name}": np.zeros_like(x[name]) for name in x if name != "dout"}
    results |= {name: np.zeros_like(x["g"]) for name in _TERMS}
    for t in range(len(q)):
        faded = kept[t] * state
        error = x["v"][t] - np.einsum("hvk,hk->hv", faded, k[t])
        state = faded + np.einsum("hv,hk->hvk", beta[t] * error, k[t])
        results["out"][t] = scale * np.einsum("hvk,hk->hv", state, q[t])
        results["dq"][t] = scale * np.einsum("hvk,hv->hk", state, x["dout"][t])
        steps.append((t, faded, error))
    for t, faded, error in reversed(steps):
        dstate = dstate + scale * np.einsum("hv,hk->hvk", x["dout"][t], q[t])
        dwritten = np.einsum("hvk,hk->hv", dstate, k[t])
        results["dbeta"][t], results["dv"][t] = (dwritten * error).sum(-1), (derror := beta[t] * dwritten)
        results["dk"][t] = np.einsum("hvk,hv->hk", dstate, beta[t] * error) - np.einsum("hvk,hv->hk", faded, derror)
        dfaded = dstate - np.einsum("hv,hk->hvk", derror, k[t])
        results["dg"][t], dstate = (dfaded * faded).sum((1, 2)), kept[t] * dfaded
        results["dg terms"][t] = np.linalg.norm(dfaded * faded, axis=(1, 2))
        results["dbeta terms"][t] = np.linalg.norm(dwritten * error, axis=1)
    for name, unit in (("q", q), ("k", k)) * options.normalize:
        gradient = results[f"d{name}"]
        results[f"d{name}"] = (gradient - unit * (gradient * unit).sum(-1, keepdims=True)) / lengths[name]
    return results | {"final": state, "dinitial": dstate}


def model(options: GatedDelta, inputs: Arrays) -> Arrays:
    given = {name: inputs[name].astype(np.float64) for name in ("q", "k", "v", "g", "beta", "dout")}
    if options.format == "thd":
        places: list[Any] = [slice(*pair) for pair in itertools.pairwise(inputs["cu_seqlens"])]
    else:
        axis = options.format.index("b")
        places = [(*[slice(None)] * axis, index) for index in range(given["q"].shape[axis])]
    zeros = np.zeros((len(places), *given["v"].shape[-2:], given["q"].shape[-1]))
    results = {"out" if name == "dout" else f"d{name}": np.zeros_like(x) for name, x in given.items()}
    results |= {name: np.zeros_like(given["g"]) for name in _TERMS}
    states = {name: zeros.copy() for name in ["final"] * options.final + ["dinitial"] * ("initial" in inputs)}
    for index, place in enumerate(places):
        ends = (inputs.get(name, zeros)[index].astype(np.float64) for name in ("initial", "dfinal"))
        own = _sequence(options, {name: x[place] for name, x in given.items()}, *ends)
        for name, x in (results | states).items():
            x[index if name in states else place] = own[name]
    return results | states


def both_ways(run: Callable[..., Any], options: GatedDelta, inputs: dict[str, Any]) -> dict[str, Any]:
    forward = run(GATED_DELTA, options, **{name: x for name, x in inputs.items() if name not in UPSTREAM})
    return forward | run(GATED_DELTA_BACKWARD, options, **inputs)


def expect_near(evidence: Evidence, case: Case, got: Arrays, want: Arrays) -> None:
    """In chunks, dg is four sums of that kind: from the state or a token, to a token or the next state."""
    if got.keys() != want.keys() - set(_TERMS):
        raise AssertionError(f"got the arrays {sorted(got)}, expected {sorted(want)}")
    for name, x in got.items():
        error = relative_error(x, want[name], float(np.linalg.norm(want.get(f"{name} terms", 0.0))))
        evidence.error(name, error, case.budget * math.sqrt(4 if name == "dg" else 1))


def ragged_calls() -> Iterator[tuple[Op, GatedDelta, Arrays]]:
    """With running totals that are wrong in every way, too."""
    packed, dense = CASES["thd-32"], CASES["odd-sizes"]
    wrong = {"cu_seqlens": np.array([9, -5, 2**31 - 1, 100, 30, 4000], np.int32)}
    for case, inputs in ((packed, packed.inputs()), (packed, packed.inputs() | wrong), (dense, dense.inputs())):
        yield GATED_DELTA, case.options, {name: x for name, x in inputs.items() if name not in UPSTREAM}
        yield GATED_DELTA_BACKWARD, case.options, inputs
