"""The calls of the multi-tensor ops that are checked, on lists of awkward sizes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tek_kernels.arrays import NUMPY
from tek_kernels.multi_tensor import ADAM, L2NORM, SCALE, SGD, Adam, Scale, Sgd, named, reference
from tek_kernels.plan import Op
from tek_kernels.tiles import LIST_TILES

_FP32, _BF16, _FP16 = "float32", "bfloat16", "float16"
_ADAM = Adam(1e-2, 0.9, 0.95, 1e-8, 7, decay=0.1)


class Call(NamedTuple):
    op: Op
    options: Any
    #: The type of each list. One that starts with "scaled" has a list of scales too.
    types: Mapping[str, str]
    singles: Mapping[str, float] = {}

    @property
    def sizes(self) -> tuple[int, ...]:
        """Empty, shorter than a block, a whole block and a rest, and more than one chunk."""
        tile = LIST_TILES[self.op.name]
        return 0, 1, tile.block + 77, 0, tile.chunk + 5, 33

    def inputs(self, sizes: Sequence[int] = ()) -> dict[str, np.ndarray]:
        rng, lists = np.random.default_rng(0), dict[str, list[np.ndarray]]()
        for size in sizes or self.sizes:
            spread = 2.0 ** rng.integers(-8, 2)
            for name, dtype in self.types.items():
                values = (spread * rng.standard_normal(size)).astype(np.float32)
                for key, x in _stored(name, values**2 if name == "exp_avg_sq" else values, dtype).items():
                    lists.setdefault(key, []).append(x)
        singles = {name: np.array([x], np.int32 if isinstance(x, int) else _FP32) for name, x in self.singles.items()}
        return named(lists) | singles


def _stored(name: str, values: np.ndarray, dtype: str) -> dict[str, np.ndarray]:
    if dtype.startswith("scaled"):
        return dict(zip((name, f"{name}_scale"), reference.encode(NUMPY, values, dtype.split()[1]), strict=True))
    if dtype == "uint8":
        numbers = {"param_scale": 96.0, "param_amax": 0.25, "param_scale_inv": 0.0}
        return {name: NUMPY.encode_fp8(values, "e4m3")} | {key: NUMPY.constant([x]) for key, x in numbers.items()}
    return {name: reference.split(NUMPY, values)[1] if dtype == "int16" else NUMPY.astype(values, dtype)}


def _adam(grad: str, param: str, master: str = "", m: str = _FP32, v: str = _FP32) -> dict[str, str]:
    types = {"grad": grad, "param": param, "exp_avg": m, "exp_avg_sq": v, "master": master}
    return {name: dtype for name, dtype in types.items() if dtype}


_ON_DEVICE = {"flag": 0, "lr_tensor": 3e-3, "step_tensor": 1000, "inv_scale": 1 / 3}
_WEIGHTS = {"grad": _FP16, "param": _FP32, "momentum_buffer": _FP32, "copy": _FP16}
CALLS = {
    "adam-master": Call(ADAM, _ADAM, _adam(_BF16, _BF16, _FP32)),
    "adam-l2-uncorrected": Call(ADAM, Adam(step=0, l2=0.1), _adam(_FP32, _FP32)),
    "adam-bfloat16": Call(ADAM, _ADAM, _adam(_BF16, _BF16, "", _BF16, _BF16)),
    "adam-remainders": Call(ADAM, _ADAM, _adam(_FP32, _BF16, "int16")),
    "adam-scaled": Call(ADAM, _ADAM, _adam(_BF16, _BF16, "scaled float16", "scaled uint8", "scaled float16")),
    "adam-scaled-float32": Call(ADAM, _ADAM, _adam(_FP32, _FP32, _FP32, _BF16, "scaled uint8")),
    "adam-master-alone": Call(ADAM, _ADAM, _adam(_BF16, "", _FP32) | {"copy": _FP32}),
    "adam-e4m3": Call(ADAM, _ADAM, _adam(_BF16, "uint8", _FP32)),
    "adam-e5m2": Call(ADAM, _ADAM._replace(fmt="e5m2"), _adam(_FP32, "uint8", _FP32)),
    "adam-capturable": Call(ADAM, _ADAM, _adam(_FP16, _FP16, _FP32), _ON_DEVICE),
    "adam-skipped": Call(ADAM, _ADAM, _adam(_FP16, _FP16, _FP32), _ON_DEVICE | {"flag": 1}),
    "sgd-plain": Call(SGD, Sgd(0.1, l2=0.01), {"grad": _BF16, "param": _BF16}),
    "sgd-momentum": Call(SGD, Sgd(0.1, 0.9, 0.2, decay=0.01, scale=0.3), _WEIGHTS, {"flag": 0}),
    "sgd-first-nesterov": Call(SGD, Sgd(0.1, 0.9, nesterov=True, first=True), _WEIGHTS, {"flag": 0}),
    "sgd-skipped": Call(SGD, Sgd(0.1, 0.9), _WEIGHTS, {"flag": 1}),
    "scale": Call(SCALE, Scale(0.3), {"source": _BF16, "target": _FP32}, {"flag": 0}),
    "scale-tensor": Call(SCALE, Scale(), {"source": _FP32, "target": _FP16}, {"flag": 0, "scale_tensor": 0.3}),
    "l2norm": Call(L2NORM, Scale(), {"source": _BF16}, {"flag": 0}),
    "l2norm-unscale": Call(L2NORM, Scale(), {"source": _FP32}, {"flag": 0, "scale_tensor": 0.3}),
}
