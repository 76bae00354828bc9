"""The recordings in `suites/data`, as NumPy arrays."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import deserialize, safe_open

from tek.common import recipe as recipes
from tek_kernels.spec import QuantSpec
from tek_validation.parity.catalogue import nvfp4
from tek_validation.parity.problems import Problem
from tek_validation.parity.targets import Batch

FOLDER = Path(__file__).parents[1] / "suites" / "data"

#: The fixed scale of the delayed casts.
CAST_SCALE = 3.0
CASTS = {
    "cast_scale3_E4M3": QuantSpec("delayed", "e4m3"),
    "cast_scale3_E5M2": QuantSpec("delayed", "e5m2"),
    "cast_current_E4M3": QuantSpec("current", "e4m3"),
    "cast_current_E5M2": QuantSpec("current", "e5m2"),
    "cast_block1d_pow2_E4M3": QuantSpec("block", pow2=True),
    "cast_block1d_f32_E4M3": QuantSpec("block"),
    "cast_block2d_pow2_E4M3": QuantSpec("block", square=True, pow2=True),
    "cast_block2d_f32_E4M3": QuantSpec("block", square=True),
    "cast_mxfp8_E4M3": QuantSpec("mx"),
    "cast_nvfp4_d1": nvfp4(),
    "cast_nvfp4_d1_rht": nvfp4(hadamard=True),
    "cast_nvfp4_d2": nvfp4(square=True),
}
LAYERS = ("fp8_delayed", "fp8_current", "fp8_block", "linear_split")
#: Everything else: calls of PyTorch's modules and functions.
CALLS = sorted({path.stem for path in FOLDER.glob("*.safetensors")} - {*CASTS, *LAYERS})
#: Those that a Flax module can repeat. It has no QK norm.
FLAX_CALLS = [
    name for name in CALLS if name.startswith(("layer_", "mlp_", "norm_", "fp8_mlp")) and "qk_norm" not in name
]

_TYPES = {"F32": "f4", "BF16": ml_dtypes.bfloat16, "I32": "i4", "I64": "i8", "BOOL": "?", "U8": "u1", "F8_E4M3": "u1"}
_RECORDED_AS = {
    "row_data": ("data", "rowwise_data"),
    "row_scale": ("scale_inv", "rowwise_scale_inv", "scale"),
    "row_amax": ("global_amax_row",),
    "col_data": ("transpose", "columnwise_data", "data_t"),
    "col_scale": ("scale_inv", "columnwise_scale_inv", "scale_t"),
    "col_amax": ("global_amax_col",),
}
#: What the input was multiplied by in each recorded step.
_GAINS = (1.0, 4.0, 0.25, 0.25, 2.0)


def _arrays(name: str) -> dict[str, np.ndarray]:
    entries = deserialize((FOLDER / f"{name}.safetensors").read_bytes())
    return {key: np.frombuffer(e["data"], _TYPES[e["dtype"]]).reshape(e["shape"]) for key, e in entries}


def recorded_cast(name: str) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The input, and the recorded arrays under `QUANTIZE`'s names."""
    arrays = _arrays(name)
    return arrays["input"], {ours: arrays[key] for ours, keys in _RECORDED_AS.items() for key in keys if key in arrays}


def without_padding(spec: QuantSpec, shape: tuple[int, ...], arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The part of each array of a quantized matrix that is defined."""
    cropped = {}
    for name, array in arrays.items():
        rows, cols = shape if name.startswith("row") else shape[::-1]
        if name.endswith("data"):
            array = array[:rows, : cols // 2 if spec.fmt == "e2m1" else cols]
        elif name.endswith("scale") and spec.block:
            blocks = -(-cols // spec.block)
            if spec.scaling != "block":
                array = array[:rows, :blocks]
            else:
                array = array[: -(-rows // 128), :blocks] if spec.square else array[:blocks, :rows]
        cropped[name] = array
    return cropped


def layer_state(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """TE's delayed state as `targets.Step` has it. Its other slots, for a quantized output and dx, are idle."""
    return {
        ours: np.concatenate([arrays[f"{theirs}_fwd"][..., :2], arrays[f"{theirs}_bwd"][..., :1]], -1)
        for ours, theirs in (("scale", "scale"), ("history", "amax_history"))
        if f"{theirs}_fwd" in arrays
    }


class Recording(NamedTuple):
    """One call of a module or function, repeated for as many steps as `case` says."""

    case: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def folder(self, name: str) -> dict[str, np.ndarray]:
        """`state` is the state dict, and `want` the last step's results."""
        return {key.partition("/")[2]: x for key, x in self.arrays.items() if key.startswith(name + "/")}

    @property
    def init(self) -> dict[str, Any]:
        return {key: tuple(value) if isinstance(value, list) else value for key, value in self.case["init"].items()}

    @property
    def recipe(self) -> recipes.Recipe | None:
        return getattr(recipes, self.case["recipe"][0])(**self.case["recipe"][1]) if self.case["recipe"] else None

    @property
    def gains(self) -> tuple[float, ...]:
        return _GAINS[: self.case["steps"]]

    @property
    def allowance(self) -> float:
        """The relative error allowed in each result. Between two GEMMs, a last bit can change an FP8 code."""
        if self.case["dtype"] == "bfloat16":
            return 1e-2
        return (2e-3 if self.case["target"] == "pytorch.Linear" else 2e-2) if self.recipe else 1e-3


class RecordedLayer(Recording):
    """A recording of `Linear`, in the terms that both frontends share."""

    def _joined(self, folder: str, name: str) -> np.ndarray:
        """The weight or the bias, or their gradients, with the parts of `parameters_split` put together."""
        parts = [f"{part}_" for part in self.init.get("parameters_split", ())] or [""]
        return np.concatenate([self.arrays[f"{folder}/{part}{name}"] for part in parts])

    @property
    def problem(self) -> Problem:
        batches = [Batch(self.arrays["arg0"] * np.float32(gain), self.arrays["grad_out0"]) for gain in self.gains]
        return Problem(self._joined("state", "weight"), self._joined("state", "bias"), batches)

    @property
    def results(self) -> dict[str, np.ndarray]:
        """What was recorded as `targets.Step` has it, results and state together."""
        want = self.folder("want")
        gradients = {"dw": self._joined("want/grad", "weight"), "db": self._joined("want/grad", "bias")}
        return {"y": want["out0"], "dx": want["grad/arg0"], **gradients, **layer_state(want)}


def recorded_call(name: str) -> Recording:
    with safe_open(FOLDER / f"{name}.safetensors", "np") as file:
        return Recording(json.loads(file.metadata()["case"]), _arrays(name))


def recorded_layer(name: str) -> RecordedLayer:
    return RecordedLayer(*recorded_call(name))
