"""Tools for looking inside a compiled program."""

from tek.jax.debug import experimental

__all__ = ["experimental"]
