"""The granularities of scales, and the shapes that follow from them."""

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental.custom_partitioning import CompoundFactor

from tek.jax.checks import count
from tek.jax.quantize.misc import QuantizeLayout, TensorUsage
from tek_kernels.formats import FORMATS
from tek_kernels.grouped_quantize.layout import ragged_arrays, stacked_arrays
from tek_kernels.plan import cdiv, round_up
from tek_kernels.spec import QuantSpec

Shape = tuple[int, ...]


def split_shape(shape: Sequence[int], flatten_axis: int) -> tuple[Shape, Shape]:
    """The dimensions that make a matrix's rows, and those that make its columns."""
    if not -len(shape) <= flatten_axis < len(shape):
        raise ValueError(f"flatten_axis is {flatten_axis}; accepted: an axis of shape {tuple(shape)}")
    return tuple(shape[:flatten_axis]), tuple(shape[flatten_axis:])


def _in_blocks(dims: Shape, block: int) -> Shape:
    """The count of blocks along some dimensions, which stay apart unless a block straddles them."""
    if block == 1:
        return dims
    return (*dims[:-1], dims[-1] // block) if dims and dims[-1] % block == 0 else (cdiv(math.prod(dims), block),)


class ScalingMode(Enum):
    """TE's modes, and two more for `Float8BlockScaling`."""

    NO_SCALING = 0
    DELAYED_TENSOR_SCALING = 1
    MXFP8_1D_SCALING = 2
    CURRENT_TENSOR_SCALING = 3
    NVFP4_1D_SCALING = 4
    NVFP4_2D_SCALING = 5
    FP8_BLOCK_1D_SCALING = 6
    FP8_BLOCK_2D_SCALING = 7

    @classmethod
    def of(cls, spec: QuantSpec) -> "ScalingMode":
        """MXFP8's 32x32 tiles repeat their scale in the 1-D layout, so they have no mode of their own."""
        square = spec.square and spec.scaling != "mx"
        return next(mode for mode, plain in _SPECS.items() if (plain.scaling, plain.square) == (spec.scaling, square))

    @property
    def spec(self) -> QuantSpec | None:
        """The cast of this mode with default options."""
        return _SPECS.get(self)

    def is_tensor_scaling(self) -> bool:
        return self in (ScalingMode.DELAYED_TENSOR_SCALING, ScalingMode.CURRENT_TENSOR_SCALING)

    def is_1d_block_scaling(self) -> bool:
        return self.is_block_scaling and not _SPECS[self].square

    @property
    def is_block_scaling(self) -> bool:
        return self in _SPECS and not self.is_tensor_scaling()

    @property
    def is_nvfp4_scaling(self) -> bool:
        return self in (ScalingMode.NVFP4_1D_SCALING, ScalingMode.NVFP4_2D_SCALING)

    @property
    def is_mxfp8_scaling(self) -> bool:
        return self is ScalingMode.MXFP8_1D_SCALING

    @property
    def is_colwise_transposed(self) -> bool:
        return self in _SPECS and not self.is_mxfp8_scaling

    def get_compatible_q_dtypes(self) -> set[Any]:
        if self not in _SPECS:
            return {jnp.float16, jnp.bfloat16, jnp.float32}
        return {getattr(jnp, FORMATS[fmt].dtype) for fmt in (("e2m1",) if self.is_nvfp4_scaling else ("e4m3", "e5m2"))}

    def get_scale_dtype(self) -> Any:
        return (
            jnp.float8_e8m0fnu if self.is_mxfp8_scaling else jnp.float8_e4m3fn if self.is_nvfp4_scaling else jnp.float32
        )

    def get_quantize_layout(self, usage: TensorUsage) -> QuantizeLayout:
        """The copy whose blocks run along the dimension that a GEMM sums over."""
        if not isinstance(usage, TensorUsage):
            raise TypeError(f"usage is {usage!r}; accepted: a TensorUsage")
        by_rows = self not in _SPECS or usage in (TensorUsage.LHS, TensorUsage.RHS_TRANS)
        return QuantizeLayout.ROWWISE if by_rows else QuantizeLayout.COLWISE

    def get_scale_shape(
        self,
        data_shape: Sequence[int],
        data_layout: str = "N",
        is_colwise: bool = False,
        is_padded: bool = True,
        flatten_axis: int = -1,
        broadcast_2d_scale_shape_to_1d: bool = False,
    ) -> Shape:
        """The shape of the scales of a copy whose `data` has this shape and layout.

        Padded, MXFP8's and NVFP4's are the matrix of whole 128x4 tiles that a GEMM reads.
        """
        if data_layout not in ("N", "T"):
            raise ValueError(f"data_layout is {data_layout!r}; accepted: 'N', 'T'")
        if not self.is_block_scaling:
            return (1,) if self in _SPECS else (0,)
        spec, (rows, cols) = _SPECS[self], split_shape(data_shape, flatten_axis)
        blocks, tile = (1 if broadcast_2d_scale_shape_to_1d else spec.block_rows, spec.block), (128, 4)
        if is_colwise and data_layout == "N":
            blocks, tile = blocks[::-1], tile[::-1]
        rows, cols = _in_blocks(rows, blocks[0]), _in_blocks(cols, blocks[1])
        if is_padded and spec.scaling != "block":
            return round_up(math.prod(rows), tile[0]), round_up(math.prod(cols), tile[1])
        return rows + cols

    def get_scale_shape_2x(
        self,
        data_shape: Sequence[int],
        is_padded: bool = True,
        flatten_axis: int = -1,
        broadcast_2d_scale_shape_to_1d: bool = False,
    ) -> tuple[Shape, Shape]:
        """The shapes of the scales of both copies of a tensor."""
        layout = "T" if self.is_colwise_transposed else "N"
        return scale_shapes(self, layout, data_shape, is_padded, flatten_axis, broadcast_2d_scale_shape_to_1d)

    def get_grouped_scale_shape(
        self, data_shape: Sequence[int], n_groups: int, is_colwise: bool, is_padded: bool = True, flatten_axis: int = -1
    ) -> Shape:
        """The shape of the vector that holds the scales of one copy of [M, K], or of [n_groups, N, K].

        Padded, it has room for groups of any sizes. Unpadded, it counts the blocks of groups that end where blocks do.
        """
        groups, (rows, cols) = count("n_groups", n_groups), split_shape(data_shape, flatten_axis)
        if not self.is_block_scaling:
            return (groups,) if self in _SPECS else (0,)
        spec, stacked = _SPECS[self], len(rows) > 1 and rows[0] == groups
        matrix = math.prod(rows[stacked:]), math.prod(cols)
        if is_padded:
            arrays = (stacked_arrays if stacked else ragged_arrays)(
                spec, groups, *matrix, "col" if is_colwise else "row"
            )
            return (math.prod(arrays["scale"].shape),)
        across, along = matrix[::-1] if is_colwise else matrix
        return (cdiv(across, spec.block_rows) * cdiv(along, spec.block) * (groups if stacked else 1),)

    def get_grouped_scale_shape_2x(
        self, data_shape: Sequence[int], n_groups: int, is_padded: bool = True, flatten_axis: int = -1
    ) -> tuple[Shape, Shape]:
        row, col = (
            self.get_grouped_scale_shape(data_shape, n_groups, c, is_padded, flatten_axis) for c in (False, True)
        )
        return row, col

    def get_shardy_sharding_rules(
        self,
        input_shape: Sequence[int],
        unique_var: str,
        flatten_axis: int,
        q_layout: QuantizeLayout,
        broadcast_2d_scale_shape_to_1d: bool = False,
    ) -> "QuantizeShardyRules":
        """The factors of a cast's input and results, for a `custom_partitioning` around it. Scales are unpadded.

        Names start with `unique_var`. A copy that `q_layout` lacks is one placeholder dimension, as are its scales.
        """
        lead, block = len(split_shape(input_shape, flatten_axis)[0]), self.spec.block if self.spec else 0
        ends = [axis for axis in (lead - 1, len(input_shape) - 1) if block and axis >= 0]
        if ragged := [input_shape[axis] for axis in ends if input_shape[axis] % block]:
            raise ValueError(f"input_shape is {tuple(input_shape)}; accepted: multiples of {block}, not {ragged[0]}")
        blocks = [f"{unique_var}_x{axis}" for axis in range(len(input_shape))]
        sizes = {f"{blocks[axis]}_in": block for axis in ends if input_shape[axis] > block}
        whole = [CompoundFactor(name, f"{name}_in") if f"{name}_in" in sizes else name for name in blocks]
        square = self.is_block_scaling and not (self.is_1d_block_scaling() or broadcast_2d_scale_shape_to_1d)
        found: list[Any] = []
        for side, made, along in (("row", q_layout.has_rowwise, ends[-1:]), ("col", q_layout.has_colwise, ends[:-1])):
            scale = list(whole)
            for axis in ends if square else along:  # a single block is a dimension of one, which nothing divides
                scale[axis] = blocks[axis] if input_shape[axis] > block else f"{blocks[axis]}_{side}"
            turn = lead if side == "col" and self.is_colwise_transposed else 0
            data, scales = ((*own[turn:], *own[:turn]) for own in (whole, scale))
            found += [
                data if made else (f"{unique_var}_{side}",),
                scales if made and block else (f"{unique_var}_{side}_s",),
            ]
        return QuantizeShardyRules._make([tuple(whole), *found, sizes])


class QuantizeShardyRules(NamedTuple):
    input_spec: tuple[Any, ...]
    rowwise_out_spec: tuple[Any, ...]
    rowwise_scale_spec: tuple[Any, ...]
    colwise_out_spec: tuple[Any, ...]
    colwise_scale_spec: tuple[Any, ...]
    factor_sizes: dict[str, int]


def scale_shapes(
    mode: ScalingMode,
    col_layout: str,
    data_shape: Sequence[int],
    is_padded: bool,
    flatten_axis: int,
    broadcast_2d_scale_shape_to_1d: bool = False,
) -> tuple[Shape, Shape]:
    rows, cols = split_shape(data_shape, flatten_axis)
    spread = broadcast_2d_scale_shape_to_1d
    first, second = (cols, rows or (1,)) if col_layout == "T" else (rows or (1,), cols)
    return (
        mode.get_scale_shape(data_shape, "N", False, is_padded, flatten_axis, spread),
        mode.get_scale_shape(first + second, col_layout, True, is_padded, len(first), spread),
    )


_SPECS = {
    ScalingMode.DELAYED_TENSOR_SCALING: QuantSpec("delayed"),
    ScalingMode.CURRENT_TENSOR_SCALING: QuantSpec("current"),
    ScalingMode.MXFP8_1D_SCALING: QuantSpec("mx"),
    ScalingMode.NVFP4_1D_SCALING: QuantSpec("nvfp4", "e2m1"),
    ScalingMode.NVFP4_2D_SCALING: QuantSpec("nvfp4", "e2m1", square=True),
    ScalingMode.FP8_BLOCK_1D_SCALING: QuantSpec("block", pow2=True),
    ScalingMode.FP8_BLOCK_2D_SCALING: QuantSpec("block", square=True, pow2=True),
}
