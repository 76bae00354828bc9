"""Quantized groups as users see them. The arrays are those of `tek_kernels.grouped_quantize.layout`."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp

from tek.jax.arrays import JAX
from tek.jax.gemm import Copy
from tek.jax.quantize.misc import TensorUsage
from tek.jax.quantize.scaling_modes import ScalingMode, Shape
from tek.jax.quantize.tensor import LogicalAxes, ScaledTensor, ScaledTensor1x, static
from tek.jax.runner import run
from tek.jax.sharding import with_sharding_constraint_by_logical_axes
from tek_kernels.formats import FORMATS
from tek_kernels.grouped_quantize import GROUPED_DEQUANTIZE, GroupedDequantize
from tek_kernels.grouped_quantize.layout import bounds, capacity, ragged_arrays, stacked_arrays
from tek_kernels.quantize.nvfp4 import inverse_hadamard
from tek_kernels.spec import QuantSpec


def slots_of(sizes: jax.Array, rows: int) -> jax.Array:
    """Where each row lies in a column copy. A row of no group lies past its end."""
    (starts, lengths, slots), row = bounds(JAX, sizes, rows), jnp.arange(rows, dtype=jnp.int32)
    group = jnp.searchsorted(starts, row, "right") - 1
    local = row - starts[group]
    return jnp.where(local < lengths[group], slots[group] + local, capacity(rows, len(sizes)))


def values_of(spec: QuantSpec, side: str, copy: Copy, shape: Shape, sizes: jax.Array | None, dtype: str) -> jax.Array:
    """What a copy holds, laid out like the array that was cast, with any Hadamard transform undone."""
    transformed = spec.hadamard and side == "col"
    options = GroupedDequantize(spec, "float32" if transformed else dtype, side)
    values = run(GROUPED_DEQUANTIZE, options, splits=sizes, **copy)["values"]
    if transformed:
        values = inverse_hadamard(JAX, values.reshape(-1, values.shape[-1]), spec.signs).reshape(values.shape)
    if side == "col":
        values = values.mT if sizes is None else values.T.at[slots_of(sizes, shape[0])].get(mode="fill", fill_value=0)
    return values[tuple(map(slice, shape))].astype(dtype)


@jax.tree_util.register_dataclass
@dataclass
class GroupedScaledTensor1x(ScaledTensor):
    """One copy of ragged groups, or with no `group_sizes` of stacked ones. It is padded, and FP4 is packed in bytes."""

    data: jax.Array
    scale_inv: jax.Array
    amax: jax.Array | None
    group_sizes: jax.Array | None
    spec: QuantSpec = static()
    dq_dtype: Any = static()
    is_colwise: bool = static()
    original_shape: Shape = static()

    @property
    def scaling_mode(self) -> ScalingMode:
        return ScalingMode.of(self.spec)

    @property
    def data_layout(self) -> str:
        return "T" if self.is_colwise else "N"

    @property
    def ndim(self) -> int:
        return len(self.original_shape)

    def dequantize(self) -> jax.Array:
        """The values in `dq_dtype` and `original_shape`, whichever copy this is. Rows of no group are zeros."""
        side, shape, sizes = "col" if self.is_colwise else "row", self.original_shape, self.group_sizes
        if sizes is None:
            scales = stacked_arrays(self.spec, shape[0], shape[1], shape[2], side)["scale"]
        else:
            scales = ragged_arrays(self.spec, len(sizes), shape[0], shape[1], side)["scale"]
        copy = {"data": self.data.view(jnp.uint8), "scale": self.scale_inv.view(scales.dtype).reshape(scales.shape)}
        copy |= {} if self.amax is None else {"amax": self.amax}
        return values_of(self.spec, side, copy, shape, sizes, self.dq_dtype.name)

    def get_tensor(self, usage: TensorUsage) -> Self:
        return ScaledTensor1x.get_tensor(self, usage)  # type: ignore[type-var]

    def apply_sharding_constraint_by_logical_axes(self, logical_axis_names: LogicalAxes) -> Self:
        """The names are those of the array that was quantized."""
        names = logical_axis_names
        if names and self.is_colwise:
            names = (*names[:-2], *names[:-3:-1])
        return replace(self, data=with_sharding_constraint_by_logical_axes(self.data, names))


def grouped_tensor(
    spec: QuantSpec, side: str, copy: Copy, shape: Shape, sizes: jax.Array | None, dtype: Any
) -> GroupedScaledTensor1x:
    data = copy["data"] if spec.fmt == "e2m1" else JAX.bitcast(copy["data"], FORMATS[spec.fmt].dtype)
    scales = copy["scale"].reshape(-1).view(ScalingMode.of(spec).get_scale_dtype())
    return GroupedScaledTensor1x(data, scales, copy.get("amax"), sizes, spec, jnp.dtype(dtype), side == "col", shape)
