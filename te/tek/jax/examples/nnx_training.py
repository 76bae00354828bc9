"""Train a `TransformerLayer` from Flax NNX under delayed scaling: `python -m tek.jax.examples.nnx_training`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import tek.jax as te
from tek.common.recipe import DelayedScaling

#: The bridge gives each Linen collection a type of variable.
ScalingState = nnx.variable_type_from_name(te.NVTE_FP8_COLLECTION_NAME, allow_register=True)


class Model(nnx.Module):
    def __init__(self, sample: jax.Array, rngs: nnx.Rngs) -> None:
        width = sample.shape[-1]
        layer = te.flax.TransformerLayer(width, 2 * width, num_attention_heads=2, attention_dropout=0.0)
        self.layer = nnx.bridge.ToNNX(layer, rngs=rngs).lazy_init(sample)
        self.head = nnx.Linear(width, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.layer(x))[..., 0]


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, x: jax.Array, target: jax.Array) -> jax.Array:
    def loss_of(model: Model) -> jax.Array:
        return jnp.square(model(x) - target).mean()

    loss, grads = nnx.value_and_grad(loss_of, argnums=nnx.DiffState(0, nnx.Any(nnx.Param, ScalingState)))(model)
    param_grads, next_state = nnx.split_state(grads, nnx.Param, ScalingState)
    optimizer.update(model, param_grads)
    nnx.update(model, next_state)  # the gradient of the scaling state is its next value
    return loss


def main(steps: int = 20) -> tuple[Any, list[float]]:
    x = jax.random.normal(jax.random.key(0), (4, 16, 64), jnp.bfloat16)
    target = x[..., 0] - x[..., 1]
    with te.autocast(enabled=True, recipe=DelayedScaling(amax_history_len=16)):
        model = nnx.jit(lambda: Model(x, nnx.Rngs(params=0, dropout=1)))()
        optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
        losses = [float(train_step(model, optimizer, x, target)) for _ in range(steps)]
    print(f"the loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {steps} steps")
    return model, losses


if __name__ == "__main__":
    main()
