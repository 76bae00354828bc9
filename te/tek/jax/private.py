"""Everything that tek takes from JAX's private modules. Look here first when a new JAX breaks it."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from jax._src import config, core, dispatch, mesh
from jax._src.cudnn import fused_attention_stablehlo as cudnn_attention
from jax._src.lib import gpu_triton
from jax.extend.core import Primitive
from jax.sharding import Mesh

__all__ = [
    "cudnn_attention",
    "gpu_triton",
    "in_trace_of",
    "is_innermost",
    "legacy_mesh",
    "lower_with_devices",
    "same_trace",
    "tile_indices",
    "untyped_shards",
]


def lower_with_devices(primitive: Primitive) -> None:
    """Have JAX tell a primitive's lowering the devices, which a `custom_partitioning` inside it needs."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def is_innermost(x: Any) -> bool:
    """Whether x is a tracer of the innermost transformation, and not a value that its function closes over."""
    return isinstance(x, core.Tracer) and x._trace is core.trace_ctx.trace


def same_trace(x: core.Tracer, y: Any) -> bool:
    return isinstance(y, core.Tracer) and x._trace is y._trace


def in_trace_of(x: core.Tracer) -> AbstractContextManager[Any]:
    """Step out to the transformation that made x, from any inner ones whose functions close over it."""
    return core.set_current_trace(x._trace)


def untyped_shards() -> AbstractContextManager[Any]:
    """For a collective in a primitive's body, whose values have no types that say along which axes they vary."""
    return config._check_vma(False)


def legacy_mesh() -> Mesh:
    """The mesh of an enclosing `with mesh:`, which `jax.sharding.get_abstract_mesh` does not report."""
    return mesh.thread_resources.env.physical_mesh


def tile_indices(sharding: Any, ndim: int, devices: Mesh) -> list[np.ndarray]:
    """For each dimension of an array, which of its parts each device of the mesh holds. Empty if it is replicated."""
    tiling = sharding._to_xla_hlo_sharding(ndim)
    if tiling.is_replicated() or not tiling.is_tiled():
        return []
    tiles = np.argsort(tiling.tile_assignment_devices()).reshape(devices.axis_sizes)
    return list(np.unravel_index(tiles, tiling.tile_assignment_dimensions())[:ndim])
