"""Both passes of context-parallel attention, on one shard of the tokens.

Queries stay where they are. Each rank's keys and values come by, in a ring or out of one all-gather, and the partial
results are merged by their `lse`. Backward, the gradients of keys and values go back the same way, in FP32.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tek.jax.arrays import JAX
from tek.jax.attention.blocks import Shard
from tek.jax.attention.settings import Named, Settings, results_of

Attend = Callable[[Settings, Named, bool], Named]
#: The axis of the tokens in each array that has them.
_TOKENS = {"lse": 2} | dict.fromkeys(("q", "k", "v", "out", "dout"), 1)


def _shift(shard: Shard, tree: Any, distance: int) -> Any:
    ranks = shard.order.ranks
    pairs = [(rank, (rank + distance) % ranks) for rank in range(ranks)]
    return lax.ppermute(tree, shard.axes, pairs) if distance % ranks else tree


def _encoded(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """E4M3 codes, and for each row the power of two that takes its amax to [128, 256), as the kernels choose it."""
    wide = x.astype(jnp.float32)
    largest = JAX.amax(wide, (-1,))
    step = jnp.ldexp(jnp.float32(1), jnp.maximum(jnp.frexp(largest)[1] - 8, -126)) + largest * 0
    return JAX.encode_fp8(wide / step, "e4m3"), step


def _decoded(encoded: tuple[jax.Array, jax.Array], dtype: Any) -> jax.Array:
    codes, step = encoded
    return (JAX.decode_fp8(codes, "e4m3") * step).astype(dtype)


def _visit(shard: Shard, inputs: Named, ring: bool, step: Callable[[int, Named, Any], Any], sums: Any) -> Any:
    """`sums = step(distance, keys and values, sums)` with those of each rank that is so far behind.

    Under FP8 they travel as codes. In a ring, the next ones travel during the step.
    """
    fp8, dtype, distances = shard.settings.options.fp8, inputs["k"].dtype, list(shard.steps)
    own: dict[str, Any] = {name: _encoded(inputs[name]) if fp8 else inputs[name] for name in "kv"}
    held = _shift(shard, own, min(distances, default=0)) if ring else lax.all_gather(own, shard.axes)
    for distance, following in zip(distances, distances[1:] + distances[-1:], strict=True):
        if ring:
            found, held = held, _shift(shard, held, following - distance)
        else:
            source = (shard.rank - distance) % shard.order.ranks
            found = jax.tree.map(lambda x, source=source: x[source], held) if distance else own
        sums = step(distance, {name: _decoded(x, dtype) if fp8 else x for name, x in found.items()}, sums)
        if ring and following != distance:  # left to itself, XLA makes all the transfers first, and keeps them all
            held, sums = lax.optimization_barrier((held, sums))
    return sums


def _share(lse: jax.Array, total: jax.Array) -> jax.Array:
    """The part of a softmax's denominator that `lse` stands for, laid out like the output."""
    return jnp.exp(lse - jnp.where(total == -math.inf, 0.0, total)).mT[..., None]


def _forward(shard: Shard, attend: Attend, inputs: Named, ring: bool) -> Named:
    options, dtype = shard.settings.options, inputs["q"].dtype
    wanted = results_of(options, inputs, False)
    rounded = {name: _decoded(_encoded(inputs[name]), dtype) for name in "qkv" if options.fp8}

    def step(distance: int, keys: Named, sums: Any) -> Any:
        out, lse, top = sums
        for meeting in shard.steps[distance]:
            settings, given = shard.call(distance, meeting)
            given["q"] = shard.part(rounded.get("q", inputs["q"]), meeting.q)
            found = attend(settings, given | {name: shard.part(x, meeting.kv) for name, x in keys.items()}, False)
            live = shard.own(meeting.live)
            found = {name: jnp.where(live, x, 0 if name == "out" else -math.inf) for name, x in found.items()}
            before = shard.part(lse, meeting.q, 2)
            after = jnp.logaddexp(before, found["lse"])
            merged = shard.part(out, meeting.q) * _share(before, after) + found["out"] * _share(found["lse"], after)
            out, lse = shard.put(out, merged, meeting.q), shard.put(lse, after, meeting.q, 2)
            top = jnp.maximum(top, found.get("top", top))
        return out, lse, top

    nothing = [jnp.full(wanted["lse"].shape[:rank], -math.inf, jnp.float32) for rank in (3, 2)]
    out, lse, top = _visit(shard, inputs, ring, step, (jnp.zeros(wanted["out"].shape, jnp.float32), *nothing))
    if "sink" in inputs:
        before, lse = lse, jnp.logaddexp(lse, inputs["sink"].astype(jnp.float32)[:, None])
        out *= _share(before, lse)
    if shard.wrong is not None:
        out = jnp.where(shard.wrong[:, None, None, None], math.nan, out)
    results = {"out": out.astype(dtype), "lse": lse} | {f"{name}_rounded": x for name, x in rounded.items()}
    if options.max_logit:  # gathered, since a maximum over shards may drop a NaN
        results["top"] = lax.all_gather(top, shard.axes).max(0)
    return {name: results[name] for name in wanted}


def _home(shard: Shard, owed: dict[int, Named], zeros: Named, ring: bool) -> Named:
    """The gradients of this rank's keys and values, from what each rank owes the one so far behind it."""
    if ring:
        distance, total = next(iter(owed.items()), (0, zeros))
        return _shift(shard, total, -distance)
    ranks = shard.order.ranks
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *(owed.get(d, zeros) for d in range(ranks)))
    by_source = jax.tree.map(lambda x: x[(shard.rank - jnp.arange(ranks)) % ranks], stacked)
    return lax.psum_scatter(by_source, shard.axes)


def _backward(shard: Shard, attend: Attend, inputs: Named, ring: bool) -> Named:
    # Otherwise XLA may keep the forward pass's visitors, or fetch these long before their use.
    inputs = inputs | lax.optimization_barrier({name: inputs[name] for name in ("k", "v", "dout")})
    zeros = {name: jnp.zeros(inputs[name].shape, jnp.float32) for name in "kv"}

    def step(distance: int, keys: Named, sums: Any) -> Any:
        (dq, owed), own = sums, dict(zeros)
        for meeting in shard.steps[distance]:
            settings, given = shard.call(distance, meeting)
            given |= {name: shard.part(inputs[name], meeting.q, _TOKENS[name]) for name in ("q", "out", "dout", "lse")}
            found = attend(settings, given | {name: shard.part(x, meeting.kv) for name, x in keys.items()}, True)
            found = {name: jnp.where(shard.own(meeting.live), x, 0) for name, x in found.items()}
            dq = shard.put(dq, shard.part(dq, meeting.q) + found["dq"], meeting.q)
            for name in "kv":
                own[name] = shard.put(own[name], shard.part(own[name], meeting.kv) + found[f"d{name}"], meeting.kv)
        if not ring:
            return dq, owed | {distance: own}
        for last, total in owed.items():  # the sum so far follows its keys, one step behind
            own = jax.tree.map(jnp.add, _shift(shard, total, distance - last), own)
        return dq, {distance: own}

    dq, owed = _visit(shard, inputs, ring, step, (jnp.zeros(inputs["q"].shape, jnp.float32), {}))
    gradients = {"q": dq} | _home(shard, owed, zeros, ring)
    results = {f"d{name}": x.astype(inputs[name].dtype) for name, x in gradients.items()}
    if "sink" in inputs:  # padding's output is 0, whatever its gradient holds
        out = inputs["out"].astype(jnp.float32)
        products = jnp.where(out == 0, 0.0, out * inputs["dout"])
        dsink = -(products * _share(inputs["sink"].astype(jnp.float32)[:, None], inputs["lse"])).sum((1, 3))
        assert shard.settings.context is not None
        results["dsink"] = dsink if shard.settings.context.manual else lax.psum(dsink, shard.axes)
    return results


def on_shard(attend: Attend, settings: Settings, inputs: Named, backward: bool) -> Named:
    """Under the manual mesh axes of the context. `attend` is plain attention."""
    assert settings.context is not None
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.named_scope("tek.context"):
        return (_backward if backward else _forward)(Shard(settings, inputs), attend, inputs, settings.context.ring)


def on_one_device(shard: Callable[[Named], Named], settings: Settings, inputs: Named) -> Named:
    """What the shards give together, by `vmap`. The context must have one axis."""
    assert settings.context is not None
    ranks, (name,) = settings.context.order.ranks, settings.context.axes
    axes = {key: _TOKENS.get(key) for key in inputs}
    parts = {
        key: x if (axis := axes[key]) is None else x.reshape(*x.shape[:axis], ranks, -1, *x.shape[axis + 1 :])
        for key, x in inputs.items()
    }
    results = jax.vmap(shard, (axes,), axis_name=name, axis_size=ranks)(parts)
    for key, x in results.items():
        axis = _TOKENS.get(key, 1)
        results[key] = x[0] if key in ("top", "dsink") else lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)
    return results
