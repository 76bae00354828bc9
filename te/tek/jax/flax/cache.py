"""The keys and values of earlier tokens, in the collection `cache`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from tek.jax.placement import on_any_mesh, spec_of

COLLECTION = "cache"


class Step(NamedTuple):
    """Where the new tokens lie in a cache."""

    start: jax.Array
    tokens: int
    capacity: int

    @property
    def fits(self) -> jax.Array:
        return self.start + self.tokens <= self.capacity

    def rows(self, name: str, x: Any) -> Any:
        """The new tokens' part of a mask or bias, which may have a row for every position of the cache."""
        if x is None:
            return None
        if not hasattr(x, "shape"):
            raise TypeError(f"{name} is a {type(x).__name__}; accepted while decoding: an array")
        if x.ndim < 2 or x.shape[-2] not in (1, self.tokens, self.capacity) or x.shape[-1] not in (1, self.capacity):
            accepted = f"(..., {self.tokens} or {self.capacity}, {self.capacity})"
            raise ValueError(f"{name} has shape {x.shape}; accepted with this cache: {accepted}")
        return (
            x if x.shape[-2] in (1, self.tokens) else lax.dynamic_slice_in_dim(x, self.start, self.tokens, x.ndim - 2)
        )

    def hidden(self, causal: bool, window: Any) -> jax.Array:
        """Which positions [1, 1, tokens, capacity] each new token may not see."""
        keys = jnp.arange(self.capacity)[None]
        behind = self.start + jnp.arange(self.tokens)[:, None] - keys
        left, right = (-1, -1) if window is None else window
        hidden = (keys >= self.start + self.tokens) | (causal & (behind < 0))
        return (hidden | ((left >= 0) & (behind > left)) | ((right >= 0) & (-behind > right)))[None, None]


def start_of(variables: Any) -> Any:
    """How many tokens are in a module's cache, given its variables of that collection."""
    return (variables or {}).get("cache_index", 0)


def extend(module: Any, key: jax.Array, value: jax.Array, axis: int, capacity: int | None) -> tuple[Any, Any, Any]:
    """Append along `axis`, and give all the keys and values with a `Step`.

    With no cache yet, make an empty one, by default as long as the input, and give the input and None.
    """
    existed, count = module.has_variable(COLLECTION, "cached_key"), key.shape[axis]
    if not module.is_mutable_collection(COLLECTION):
        raise ValueError("decode is True while the cache cannot change; accepted: apply(..., mutable=['cache'])")
    shape = (*key.shape[:axis], count if capacity is None else capacity, *key.shape[axis + 1 :])
    stores = [module.variable(COLLECTION, name, jnp.zeros, shape, key.dtype) for name in ("cached_key", "cached_value")]
    index = module.variable(COLLECTION, "cache_index", jnp.zeros, (), jnp.int32)
    if not existed:
        return key, value, None
    step, held = Step(index.value, count, stores[0].value.shape[axis]), stores[0].value.shape
    if count > step.capacity or held[:axis] + held[axis + 1 :] != shape[:axis] + shape[axis + 1 :]:
        raise ValueError(f"the new keys have shape {key.shape}; accepted: the cache's {held}, with no more tokens")
    append = functools.partial(lax.dynamic_update_slice_in_dim, axis=axis)
    for store, new in zip(stores, (key, value), strict=True):
        spec = PartitionSpec(*(None if dim == axis else entry for dim, entry in enumerate(spec_of(new))))
        store.value = on_any_mesh(append, spec, store.value, new.astype(store.value.dtype), step.start)
    index.value = step.start + count
    return stores[0].value.astype(key.dtype), stores[1].value.astype(key.dtype), step
