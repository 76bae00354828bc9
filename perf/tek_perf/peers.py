"""The libraries that tek can be timed against."""

import ctypes
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

NAMES = ("te", "torchao", "torch", "fla")


class Unavailable(Exception):
    """A peer cannot be used, for the reason given."""


def _imported(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name == name.partition(".")[0]:
            raise Unavailable(f"{error.name} is not installed") from None
        raise


def _share_cudnn() -> None:
    """Make TE use the cuDNN in torch's wheels.

    It would prefer the system's. Mixed with the parts that torch has loaded, that fails to import; loaded before them,
    it would change the cuDNN under every side.
    """
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cudnn")
    for folder in (spec and spec.submodule_search_locations) or ():
        for library in sorted(Path(folder).glob("lib/libcudnn*.so.*")):
            ctypes.CDLL(str(library))
            os.environ["CUDNN_HOME"] = folder


def transformer_engine() -> ModuleType:
    """NVIDIA's `transformer_engine.pytorch`. The same name may be tek's own, and a ratio to that would mean nothing."""
    import torch  # noqa: F401  (TE finds its CUDA libraries through torch's)

    if "transformer_engine" not in sys.modules and importlib.util.find_spec("transformer_engine"):
        _share_cudnn()
    os.environ.setdefault("NVTE_FRAMEWORK", "pytorch")
    module = _imported("transformer_engine.pytorch")
    if any(kind.__module__.partition(".")[0] == "tek" for kind in module.Linear.__mro__):
        raise Unavailable("refused: this transformer_engine is tek under another name, not NVIDIA's")
    return module


def fla() -> ModuleType:
    return _imported("fla.ops.gated_delta_rule")


def torchao() -> ModuleType:
    return _imported("torchao.float8")
