"""tek: Transformer Engine's interface on one Triton kernel library.

Its subpackages load on first use, so importing `tek` loads no framework.
"""

import importlib
import importlib.util
from types import ModuleType

from tek_kernels import choices

__version__ = "0.1.0"
__all__ = ["__version__", "explain", "is_nccl_ep_available", "require_nccl_ep"]

_SUBPACKAGES = {"common": "numpy", "convert": "numpy", "pytorch": "torch", "debug": "torch", "jax": "jax"}


def explain() -> str:
    """One line for each kind of op that this process has planned: the backend that runs it, and why no faster one."""
    lines = [f"{c.frontend}: {c.op} -> {c.backend}" + (f" ({c.reason})" if c.reason else "") for c in choices.made()]
    return "\n".join(lines) or "tek has run nothing yet"


def is_nccl_ep_available() -> bool:
    """Whether expert parallelism can run. It is built on the frameworks' own collectives, and so needs only one."""
    return any(importlib.util.find_spec(name) for name in ("torch", "jax"))


def require_nccl_ep() -> None:
    if not is_nccl_ep_available():
        raise RuntimeError("expert parallelism needs torch or jax: install tek with the extra [pytorch] or [jax]")


def __getattr__(name: str) -> ModuleType:
    if name not in _SUBPACKAGES:
        raise AttributeError(f"module 'tek' has no attribute {name!r}")
    if importlib.util.find_spec(needed := _SUBPACKAGES[name]) is None:
        extra = "pytorch" if needed == "torch" else name
        raise AttributeError(f"tek.{name} needs {needed}: install tek with the extra [{extra}]")
    return importlib.import_module(f"tek.{name}")
