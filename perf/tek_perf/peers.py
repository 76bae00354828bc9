"""The libraries that tek can be timed against."""

import importlib
import os
from types import ModuleType

NAMES = ("te", "torchao", "torch")


class Unavailable(Exception):
    """A peer cannot be used, for the reason given."""


def _imported(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name == name.partition(".")[0]:
            raise Unavailable(f"{error.name} is not installed") from None
        raise


def transformer_engine() -> ModuleType:
    """NVIDIA's `transformer_engine.pytorch`. The same name may be tek's own, and a ratio to that would mean nothing."""
    import torch  # noqa: F401  (TE finds its CUDA libraries through torch's)

    os.environ.setdefault("NVTE_FRAMEWORK", "pytorch")
    module = _imported("transformer_engine.pytorch")
    if any(kind.__module__.partition(".")[0] == "tek" for kind in module.Linear.__mro__):
        raise Unavailable("refused: this transformer_engine is tek under another name, not NVIDIA's")
    return module


def torchao() -> ModuleType:
    return _imported("torchao.float8")
