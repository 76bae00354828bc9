"""Make a call of a PyTorch module through the Flax module that corresponds to it. Nothing here needs torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import tek.jax as te
from tek import convert
from tek.common.recipe import Recipe
from tek.convert import scaling
from tek.convert.entries import Entries
from tek_validation.parity.recordings import Recording

Arrays = dict[str, np.ndarray]

_STATE = te.NVTE_FP8_COLLECTION_NAME


class _Alibi(nn.Module):
    """ALiBi, which Flax's layer has no field for, as its `relative_embedding`."""

    heads: int

    def __call__(self, queries: int, keys: int, bidirectional: bool) -> jax.Array:
        slopes = np.exp2(-8 * np.arange(1, self.heads + 1) / self.heads)
        distances = np.abs(np.arange(queries)[:, None] - np.arange(keys))
        return jnp.asarray(-slopes[None, :, None, None] * distances, jnp.float32)


class FlaxCall:
    """`name` and `options` are PyTorch's. Change `fields` for what PyTorch takes with each call."""

    def __init__(self, name: str, options: Mapping[str, Any], dtype: str, recipe: Recipe | None) -> None:
        self._options, self._recipe = options, recipe
        self._name, self.fields = convert.flax_fields(name, **options)
        self.fields["dtype"] = jnp.dtype(dtype)

    def _layout(self, *names: str) -> dict[str, Any]:
        shared = "num_attention_heads", "qkv_weight_interleaved"
        return {name: self._options[name] for name in (*shared, *names) if name in self._options}

    def _arguments(self, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        x, *encoded = (inputs[name] for name in sorted(inputs, key=lambda name: name == "encoder_output"))
        return x, *(encoded or [x] * (self._name == "MultiHeadAttention"))

    def train(
        self, state_dict: Arrays, steps: Sequence[Arrays], upstream: Callable[[int, tuple[int, ...]], np.ndarray]
    ) -> tuple[list[np.ndarray], Arrays, Arrays]:
        """The last step's outputs, its gradients under PyTorch's names, and any scaling state after it.

        `upstream` gives an output's gradient from its number and shape.
        """
        module, key = getattr(te.flax, self._name)(**self.fields), jax.random.key(0)

        def forward(variables: Any, inputs: Any) -> list[jax.Array]:
            return jax.tree.leaves(module.apply(variables, *self._arguments(inputs), rngs={"sr_rng": key}))

        @jax.jit
        def step(variables: Any, inputs: Any) -> Any:
            outputs, backward = jax.vjp(forward, variables, inputs)
            return outputs, *backward([jnp.asarray(upstream(i, y.shape), y.dtype) for i, y in enumerate(outputs)])

        params, state = convert.to_flax(state_dict, **self._layout())["params"], {}
        if self._recipe and self._recipe.delayed():
            state = jax.jit(lambda inputs: module.init(key, *self._arguments(inputs))[_STATE])(steps[0])
        for inputs in steps:
            outputs, grads, input_grads = jax.tree.map(np.array, step({"params": params, _STATE: state}, inputs))
            state = grads[_STATE]  # the next state travels back as the gradient
        layout = self._layout("fuse_qkv_params", "attention_type")
        named = convert.to_pytorch(grads, **layout, scaling=False, numpy=True)
        return outputs, input_grads | {name: x for name, x in named.items() if "_extra_state" not in name}, state


def replay(recording: Recording) -> Arrays:
    """The last step's outputs, gradients and scaling state, under the recording's names."""
    case, arrays = recording.case, recording.arrays
    call = FlaxCall(case["target"].removeprefix("pytorch."), recording.init, case["dtype"], recording.recipe)
    if "rotary_pos_emb" in case["kwargs"]:
        call.fields["enable_rotary_pos_emb"] = True
    if case["kwargs"].get("core_attention_bias_type") == "alibi":
        alibi = _Alibi(call.fields["num_attention_heads"])
        call.fields |= {"enable_relative_embedding": True, "relative_embedding": alibi}
    encoded = {name: arrays[name] for name in case["kwargs"].keys() & {"encoder_output"}}
    steps = [{"arg0": arrays["arg0"] * np.float32(gain), **encoded} for gain in recording.gains]
    outputs, grads, state = call.train(
        recording.folder("state"), steps, lambda i, shape: np.zeros(shape) if i else arrays["grad_out0"]
    )
    results = {f"out{i}": y for i, y in enumerate(outputs)} | {f"grad/{name}": x for name, x in grads.items()}
    return results | scaling.gather(Entries(_STATE, state), [""], ("_0", "_1"))
