"""The ops that compute a matrix for the quantizing store: seeded inputs, and FP64 models written apart from them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tek_kernels.activation import ACTIVATION, Activate, Activation
from tek_kernels.arrays import NUMPY
from tek_kernels.norm import NORM, Norm, Normalize
from tek_kernels.plan import Op
from tek_kernels.quantize import Output
from tek_validation.parity import samples

Inputs = dict[str, np.ndarray]
_STEP = 1e-6


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gelu": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "qgelu": lambda x: x * _sigmoid(1.702 * x),
    "relu": lambda x: np.maximum(x, 0),
    "srelu": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x * _sigmoid(x),
}
_GATES = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}


def _activated(kind: Activation, x: np.ndarray) -> np.ndarray:
    if kind.name in _FUNCTIONS:
        return _FUNCTIONS[kind.name](x)
    a, b = np.split(x, 2, axis=1)
    if kind.name == "clamped_swiglu":
        a, b = np.minimum(a, kind.limit), np.clip(b, -kind.limit, kind.limit)
        return a * _sigmoid(kind.alpha * a) * (b + kind.glu_linear_offset)
    return (_sigmoid(a) if kind.name == "glu" else _FUNCTIONS[_GATES[kind.name]](a)) * b


def activation_model(kind: Activation, x: np.ndarray, grad: np.ndarray | None = None) -> np.ndarray:
    """The gradient is a central difference, so it shares no derivation with the kernel's."""
    x = x.astype(np.float64)
    if grad is None:
        return _activated(kind, x)
    halves = np.repeat(np.eye(x.shape[1] // grad.shape[1]), grad.shape[1], axis=1) * _STEP
    slopes = [(_activated(kind, x + step) - _activated(kind, x - step)) / (2 * _STEP) for step in halves]
    return np.concatenate([slope * grad.astype(np.float64) for slope in slopes], axis=1)


def norm_model(norm: Norm, x: np.ndarray, gamma: np.ndarray, beta: np.ndarray | None = None) -> np.ndarray:
    """Complex inputs give a derivative by the complex step."""
    x = x if x.dtype == np.complex128 else x.astype(np.float64)
    x = x if norm.rms else x - x.mean(1, keepdims=True)
    y = x / np.sqrt((x**2).mean(1, keepdims=True) + norm.eps) * (gamma.astype(np.float64) + norm.zero_centered)
    return y if beta is None else y + beta.astype(np.float64)


def normal(shape: tuple[int, ...], dtype: str, seed: int, mean: float = 0.0) -> np.ndarray:
    return NUMPY.astype(np.random.default_rng(seed).normal(mean, 1, shape).astype(np.float32), dtype)


class Maker(NamedTuple):
    """One way to compute a matrix."""

    kind: Any  # a `Norm` or an `Activation`
    backward: bool = False

    @property
    def op(self) -> Op:
        return NORM if isinstance(self.kind, Norm) else ACTIVATION

    @property
    def label(self) -> str:
        return self.kind.name + "-zero_centered" * getattr(self.kind, "zero_centered", False) + "-grad" * self.backward

    def options(self, output: Output) -> Any:
        return (Normalize if self.op is NORM else Activate)(self.kind, output)

    def inputs(self, rows: int, cols: int, dtype: str) -> Inputs:
        """For a norm `cols` wide, or an activation whose result is."""
        if self.op is NORM:
            x = NUMPY.astype(samples.uneven((rows, cols), "float32") + np.float32(0.5), dtype)
            names = ("gamma",) if self.kind.rms else ("gamma", "beta")
            return {"x": x, **{name: normal((cols,), dtype, seed) for seed, name in enumerate(names)}}
        x = samples.uneven((rows, cols * (1 + self.kind.gated)), dtype)
        x[np.abs(x.astype(np.float32)) < 1e-4] = 0.01  # a difference must not span ReLU's corner
        return {"x": x, "grad": normal((rows, cols), dtype, 1)} if self.backward else {"x": x}

    def model(self, inputs: Inputs) -> np.ndarray:
        return (norm_model if self.op is NORM else activation_model)(self.kind, **inputs)
