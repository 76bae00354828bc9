"""The custom gradient that joins the two passes of attention."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from tek.jax import manual
from tek.jax.attention.call import attend
from tek.jax.attention.division import Layout
from tek.jax.attention.settings import Named, Settings
from tek.jax.autodiff import first_order

Outputs = tuple[jax.Array, jax.Array | None]


def _with(settings: Settings, **options: Any) -> Settings:
    return replace(settings, options=replace(settings.options, **options))


def _forward(settings: Settings, inputs: Named) -> Named:
    """Everything that the backward pass reads has the name, so a `remat` that saves it runs no attention again."""
    results, name = attend(settings, inputs, backward=False), settings.checkpoint_name
    return {key: checkpoint_name(x, name) for key, x in results.items()} if name else results


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(settings: Settings, inputs: Named) -> Outputs:
    results = _forward(settings, inputs)
    return results["out"], results.get("top")


def _forward_rule(settings: Settings, given: Any) -> tuple[Outputs, Any]:
    inputs = first_order(custom_vjp_primal_tree_values(given))
    results = _forward(_with(settings, rounded=settings.options.fp8), inputs)
    # With the originals, the scores of the backward pass would not be those that `lse` sums.
    saved = inputs | {name: results[f"{name}_rounded"] for name in "qkv" if settings.options.fp8}
    wanted = dict.fromkeys(name for name, x in given.items() if x.perturbed)
    return (results["out"], results.get("top")), (saved | {"out": results["out"], "lse": results["lse"]}, wanted)


def _backward_rule(settings: Settings, residuals: Any, grads: Any) -> tuple[dict[str, Any]]:
    (saved, wanted), dout = residuals, grads[0]
    gradients: dict[str, Any] = dict.fromkeys(saved.keys() - {"out", "lse"})
    if isinstance(dout, SymbolicZero):
        return (gradients,)
    inputs, bias = saved | {"dout": first_order(dout)}, saved.get("bias")
    one_column = bias is not None and "bias" in wanted and bias.shape[3] == 1
    if one_column:  # the kernel gives a gradient for each key
        inputs["bias"] = saved["bias"].repeat(saved["k"].shape[1], 3)
    found = attend(_with(settings, bias_grad="bias" in wanted), inputs, backward=True)
    if one_column:
        found["dbias"] = found["dbias"].sum(3, keepdims=True)
    if "sink" in saved:
        found["dsink"] = found["dsink"].sum(0).astype(saved["sink"].dtype)
    return (gradients | {name[1:]: x for name, x in found.items()},)


_attention.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


def _aligned(settings: Settings, inputs: Named) -> Named:
    """On explicit axes a gradient must have its array's sharding, so each array gets the one that the passes use."""
    sharding, layout = jax.typeof(inputs["q"]).sharding, Layout(inputs, settings.context)
    meshes = [mesh for x in inputs.values() if (mesh := jax.typeof(x).sharding.mesh).explicit_axes]
    if not meshes:
        return inputs
    specs = layout.specs(layout.division(jax.NamedSharding(meshes[0], sharding.spec), typed=True))
    return {name: jax.sharding.reshard(x, jax.NamedSharding(meshes[0], specs[name])) for name, x in inputs.items()}


# Outside `jit`, `shard_map` takes no custom gradient that has symbolic zeros.
@functools.partial(jax.jit, static_argnums=0, inline=True)
def attention(settings: Settings, inputs: Named) -> Outputs:
    """The output, and with `max_logit` each head's largest score, which has no gradient."""
    out, top = _attention(settings, manual.vary(_aligned(settings, inputs), manual.varying(inputs)))
    return out, None if top is None else jax.lax.stop_gradient(top).max(0, initial=-jnp.inf)
