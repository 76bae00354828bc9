"""The debugging tools that Transformer Engine calls experimental."""

from tek.jax.debug.experimental.inspect import inspect_array, load_array_dump

__all__ = ["inspect_array", "load_array_dump"]
