"""Write each device's shard of an array to disk, from inside a compiled program, and read it back."""

import functools
import json
import math
import numbers
import os
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from tek.jax.primitive import bind, partitioned, without_mesh
from tek_kernels.plan import Array

VERSION = 1
MAX_NAME = 160


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write(name: str, shard: Any, device: Any) -> None:
    shard, device = np.asarray(shard), int(np.asarray(device))
    values = shard.astype(np.float64)
    finite = values[np.isfinite(values)]
    facts = {"version": VERSION, "name": name, "device": device, "shape": shard.shape, "dtype": shard.dtype.name}
    facts |= {"nans": int(np.isnan(values).sum()), "infinities": int(np.isinf(values).sum())}
    facts |= {key: float(getattr(finite, key)()) if finite.size else None for key in ("min", "max", "mean", "std")}
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", name) + f"_device{device}"
    _replace(Path(f"{stem}.bin"), shard.tobytes())
    _replace(Path(f"{stem}_meta.json"), json.dumps(facts, indent=1).encode() + b"\n")


def _partition(mesh: Any, operands: Any, result: Any) -> tuple[Any, ...]:
    place = without_mesh(lambda _: lax.axis_index(mesh.axis_names))
    return mesh, place, NamedSharding(mesh, PartitionSpec()), (operands[0].sharding,)


#: Each device's place in the mesh. It is declared replicated, so that every device keeps its own value.
_place = partitioned(
    lambda x: jnp.zeros((), jnp.int32),
    _partition,
    sharding_rule=lambda mesh, operands, results: " ".join(f"d{i}" for i in range(len(operands[0].shape))) + " -> ",
)


@dataclass(frozen=True)
class _Place:
    """A `primitive.Call`, since only lowering knows whether there is a mesh."""

    def results(self, operands: Sequence[Any]) -> list[tuple[Array, PartitionSpec]]:
        return [(Array((), "int32"), PartitionSpec())]

    def whole(self, operands: Sequence[jax.Array], on_cuda: bool) -> list[jax.Array]:
        return [jnp.zeros((), jnp.int32)]

    def divided(self, operands: Sequence[jax.Array], on_cuda: bool) -> list[jax.Array]:
        return [_place(*operands)]


@functools.partial(jax.jit, static_argnums=0)
def _dump(name: str, x: jax.Array) -> None:
    mesh = jax.sharding.get_abstract_mesh()
    axes = tuple(axis for axis in mesh.axis_names if axis in mesh.manual_axes)
    device = lax.axis_index(axes) if axes else bind(_Place(), x)[0]
    jax.debug.callback(functools.partial(_write, name), x, device, partitioned=True)


def _dump_batches(name: str, x: jax.Array) -> None:
    """Under `vmap`, one callback for each element would leave only the last."""

    @jax.custom_batching.custom_vmap
    def dump(x: jax.Array) -> tuple[()]:
        _dump(name, x)
        return ()

    dump.def_vmap(lambda size, batched, x: (dump(x), ()))
    dump(x)


def inspect_array(x: jax.Array, name: str) -> jax.Array:
    """x itself. When it is computed, each device writes its shard to the working directory.

    `NAME_deviceN.bin` holds the elements in row-major order, and `NAME_deviceN_meta.json` their shape, type and
    statistics. N is the device's place in the mesh. `jax.effects_barrier()` waits for the files.
    """
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
        raise ValueError(f"name is {name!r}; accepted: a string of 1 to {MAX_NAME} characters")
    x = jnp.asarray(x)
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"x has type {x.dtype}; accepted: a floating-point, integer or boolean type")
    _dump_batches(name, lax.stop_gradient(x))
    return x


def load_array_dump(filename: str | os.PathLike[str], shape: Sequence[int], dtype: Any) -> jax.Array:
    """The shard in a `.bin` file of `inspect_array`. The `_meta.json` beside it gives its shape and type."""
    if not isinstance(shape, Sequence) or not all(isinstance(n, numbers.Integral) and n >= 0 for n in shape):
        raise ValueError(f"shape is {shape!r}; accepted: a sequence of sizes")
    path, dtype = Path(filename), jnp.dtype(dtype)
    found, wanted = path.stat().st_size, math.prod(shape) * dtype.itemsize
    if found != wanted:
        raise ValueError(f"{path} has {found} bytes; accepted for {dtype.name}{list(shape)}: {wanted}")
    return jnp.asarray(np.fromfile(path, np.uint8, wanted).view(dtype).reshape(shape))
