"""Transformer Engine's JAX interface. `flax` loads on first use, so the rest works without Flax."""

import importlib
from types import ModuleType

from tek.common import environment
from tek.jax import (
    activation,
    attention,
    cpp_extensions,
    debug,
    dense,
    ep,
    layernorm,
    layernorm_dense,
    layernorm_mlp,
    moe,
    permutation,
    quantize,
    router,
    sharding,
    softmax,
)
from tek.jax.quantize.helper import NVTE_FP8_COLLECTION_NAME, autocast, fp8_autocast, update_collections
from tek.jax.scaled import scaled_matmul
from tek.jax.sharding import MeshResource

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "MeshResource",
    "activation",
    "attention",
    "autocast",
    "cpp_extensions",
    "debug",
    "dense",
    "ep",
    "fp8_autocast",
    "layernorm",
    "layernorm_dense",
    "layernorm_mlp",
    "moe",
    "permutation",
    "quantize",
    "router",
    "scaled_matmul",
    "sharding",
    "softmax",
    "update_collections",
]

environment.check("jax")


def __getattr__(name: str) -> ModuleType:
    if name != "flax":
        raise AttributeError(f"module 'tek.jax' has no attribute {name!r}")
    return importlib.import_module("tek.jax.flax")
