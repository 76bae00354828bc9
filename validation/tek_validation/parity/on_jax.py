"""The JAX frontend as a `targets.Frontend`."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tek.jax as te
from tek.common.recipe import Recipe
from tek.jax import runner
from tek.jax.cublas import FP8_CALL
from tek.jax.flax import DenseGeneral
from tek.jax.quantize import QuantizerFactory, ScaledTensor1x, ScalingMode
from tek_kernels.formats import FORMATS
from tek_kernels.plan import Op
from tek_kernels.spec import QuantSpec
from tek_validation.parity import flax_calls
from tek_validation.parity.recordings import Recording
from tek_validation.parity.targets import Batch, Frontend, Step, cpu_name

_STATE = te.NVTE_FP8_COLLECTION_NAME


def _gpus() -> Sequence[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return ()


def _stored(spec: QuantSpec, side: str, tensor: ScaledTensor1x) -> dict[str, np.ndarray]:
    """One public copy in the layout of `QUANTIZE`."""
    data, scale = np.array(tensor.data).view(np.uint8), np.array(tensor.scale_inv)
    if side == "col" and tensor.data_layout == "N":
        data, scale = data.T, scale.T
    if spec.scaling == "block" and not spec.square:
        scale = scale.T
    copy = {f"{side}_data": data, f"{side}_scale": scale if scale.dtype == np.float32 else scale.view(np.uint8)}
    if spec.fmt == "e2m1":
        copy |= {f"{side}_data": data[:, 0::2] | data[:, 1::2] << 4, f"{side}_amax": np.array(tensor.amax)}
    return copy


def _scaling_state(state: dict[str, jax.Array]) -> dict[str, np.ndarray]:
    if not state:
        return {}
    tensors = "x", "kernel", "grad"
    return {
        "scale": np.concatenate([state[f"{name}_scale"] for name in tensors]),
        "history": np.stack([state[f"{name}_amax_history"] for name in tensors], 1),
    }


class Adapter(Frontend):
    name = "jax"

    def __init__(self, use_gpu: bool) -> None:
        gpus = _gpus() if use_gpu else ()
        self._device = (gpus or jax.local_devices(backend="cpu"))[0]
        self.arch = int(self._device.compute_capability.replace(".", "")) if gpus else 0
        self.device = self._device.device_kind if gpus else cpu_name("jax.numpy")
        self.flushes_subnormals = not gpus
        self._program: jax.stages.Compiled | None = None

    def gemm_backends(self, scaling: str) -> list[str]:
        """tek can only ask XLA for cuBLASLt. The last program that `train` compiled shows what it got."""
        asked = super().gemm_backends(scaling)
        if "cuBLASLt" in asked and self._program and FP8_CALL not in (self._program.as_text() or ""):
            return ["XLA GEMM (it was not handed to cuBLASLt)"]
        return asked

    def put(self, x: np.ndarray) -> jax.Array:
        return jax.device_put(x, self._device)

    def get(self, x: Any) -> np.ndarray:
        return np.array(x)

    def launch(self, op: Op, options: Any, /, **inputs: Any) -> dict[str, Any]:
        results = jax.block_until_ready(runner.run(op, options, **inputs))
        self.expect_kernel(op, options.label)
        return results

    def _quantize(self, spec: QuantSpec, x: np.ndarray, scale: float) -> dict[str, np.ndarray]:
        state: dict[str, Any] = {"scale": np.array([scale], np.float32)} if spec.scaling == "delayed" else {}
        dtype = getattr(jnp, FORMATS[spec.fmt].dtype)
        with jax.default_device(self._device):
            quantizer = QuantizerFactory.create(scaling_mode=ScalingMode.of(spec), q_dtype=dtype, spec=spec, **state)
            tensor = jax.jit(lambda quantizer, x: quantizer.quantize(x))(quantizer, self.put(x))
        return _stored(spec, "row", tensor.rowwise_tensor) | _stored(spec, "col", tensor.colwise_tensor)

    @contextlib.contextmanager
    def training(self, recipe: Recipe | None) -> Iterator[None]:
        # An unquantized FP32 layer follows JAX's default, which is TF32. A quantized one must choose for itself.
        precision = contextlib.nullcontext() if recipe else jax.default_matmul_precision("highest")
        with jax.default_device(self._device), precision, te.autocast(enabled=recipe is not None, recipe=recipe):
            yield

    def replay(self, recording: Recording) -> dict[str, np.ndarray]:
        """The last step of a recording of a PyTorch module, through the Flax module that corresponds to it."""
        with self.training(recording.recipe):
            return flax_calls.replay(recording)

    def _train(
        self, recipe: Recipe | None, weight: np.ndarray, bias: np.ndarray, batches: Sequence[Batch]
    ) -> list[Step]:
        layer = DenseGeneral(len(weight), dtype=weight.dtype)
        params = {"kernel": self.put(weight.T), "bias": self.put(bias)}

        @jax.jit
        def step(variables: dict[str, Any], x: jax.Array, grad: jax.Array) -> Any:
            rngs = {"sr_rng": jax.random.key(0)}
            y, backward = jax.vjp(lambda variables, x: layer.apply(variables, x, rngs=rngs), variables, x)
            return y, *backward(grad)

        steps, state = [], {}
        with self.training(recipe):
            if recipe and recipe.delayed():
                state = jax.jit(lambda x: layer.init(jax.random.key(0), x)[_STATE])(self.put(batches[0].x))
            for batch in batches:
                arguments = {"params": params, _STATE: state}, *map(self.put, batch)
                self._program = step.lower(*arguments).compile()
                y, grads, dx = self._program(*arguments)
                state = grads[_STATE]  # the next state travels back as the gradient
                results = {"y": y, "dx": dx, "dw": self.get(grads["params"]["kernel"]).T, "db": grads["params"]["bias"]}
                steps.append(Step({name: self.get(x) for name, x in results.items()}, _scaling_state(state)))
        return steps

    def release_memory(self) -> None:
        gc.collect()  # enough under the allocator that the full suite chooses
