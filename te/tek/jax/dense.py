"""A differentiable quantized contraction over any dimensions, plus a bias; and its ragged form."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tek.jax import chain, custom, grouped, manual
from tek.jax.checks import integers, shaped
from tek.jax.cpp_extensions import CollectiveOpSet, noop_collective_op_set
from tek.jax.linear import Layer, dtypes_of, fold, sharing
from tek.jax.overlap import Overlap, overlap_of, unquantized
from tek.jax.placement import on_any_mesh, product_spec, spec_of
from tek.jax.quantize.quantizer import DelayedScaleQuantizer, Quantizer, QuantizerSet, noop_quantizer_set
from tek.jax.quantize.reuse import for_one_use
from tek.jax.quantize.tensor import LogicalAxes
from tek.jax.sharding import axis_names, with_sharding_constraint_by_logical_axes
from tek_kernels.formats import FLOAT_MAX

Dims = tuple[int, ...]


def normalize_axes(name: str, axes: Any, ndim: int) -> Dims:
    """Distinct axes of an array, counted from 0."""
    given = tuple(axes) if isinstance(axes, Sequence) else (axes,)
    valid = all(isinstance(axis, numbers.Integral) and -ndim <= int(axis) < ndim for axis in given)
    if not valid or len({axis % ndim for axis in given}) != len(given):
        raise ValueError(f"{name} is {axes!r}; accepted: distinct axes of an array with {ndim} dimensions")
    return tuple(int(axis) % ndim for axis in given)


def _others(axes: Dims, ndim: int) -> Dims:
    return tuple(axis for axis in range(ndim) if axis not in axes)


def _pick(values: Sequence[Any], axes: Dims) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in axes)


def _summed_axes(x: jax.Array, kernel: jax.Array, contracting_dims: Any) -> tuple[Dims, Dims]:
    if not isinstance(contracting_dims, Sequence) or len(contracting_dims) != 2:
        raise ValueError(f"contracting_dims is {contracting_dims!r}; accepted: (axes of x, axes of kernel)")
    x_axes = normalize_axes("contracting_dims[0]", contracting_dims[0], x.ndim)
    kernel_axes = normalize_axes("contracting_dims[1]", contracting_dims[1], kernel.ndim)
    if _pick(x.shape, x_axes) != _pick(kernel.shape, kernel_axes):
        raise ValueError(
            f"contracting_dims is {contracting_dims!r}, for x of shape {x.shape} and kernel of shape {kernel.shape}; "
            "accepted: axes of equal sizes"
        )
    return x_axes, kernel_axes


def check_floats(**arrays: Any) -> None:
    for name, array in arrays.items():
        if array is not None and str(array.dtype) not in FLOAT_MAX:
            raise TypeError(f"{name} has type {array.dtype}; accepted: {', '.join(FLOAT_MAX)}")


def checked_quantizers(quantizers: QuantizerSet, **arrays: Any) -> QuantizerSet:
    """The set for one use on these operands: `noop_quantizer_set` itself if it quantizes nothing."""
    if not isinstance(quantizers, QuantizerSet):
        raise TypeError(f"quantizer_set is {quantizers!r}; accepted: a QuantizerSet")
    members = quantizers.x, quantizers.kernel, quantizers.dgrad
    if all(member is None for member in members):
        return noop_quantizer_set
    if not (quantizers.custom or all(isinstance(member, Quantizer) for member in members)):
        raise TypeError(
            f"quantizer_set holds {[type(m).__name__ for m in members]}; accepted: three quantizers, or none"
        )
    if not (quantizers.custom or quantizers.is_uniform):
        raise ValueError(
            f"quantizer_set holds {', '.join(member.spec.label for member in members)}; accepted: one size of block, "
            "with the Hadamard transform on x and dgrad together or on none"
        )
    delayed = any(isinstance(member, DelayedScaleQuantizer) for member in members)
    overrides = (None,) if delayed else (None, "high_precision", "dequantized")
    if quantizers.backward_override not in overrides:
        raise ValueError(f"backward_override is {quantizers.backward_override!r}; accepted here: {overrides}")
    check_floats(**arrays)
    return for_one_use(quantizers)


def _contract(
    summed: tuple[Dims, Dims], overlap: Overlap | None, x: jax.Array, kernel: jax.Array, bias: Any, q: QuantizerSet
) -> Any:
    """Summed axes at the end of x, and at either end of the kernel, move nothing."""
    x_free, kernel_free = _others(summed[0], x.ndim), _others(summed[1], kernel.ndim)
    transposed = kernel_free + summed[1] == tuple(range(kernel.ndim))
    rows, cols = _pick(x.shape, x_free), _pick(kernel.shape, kernel_free)
    m, n = fold(rows, (q.x, q.dgrad)), fold(cols, (q.kernel, q.dgrad))
    k = fold(_pick(x.shape, summed[0]), (q.x, q.kernel))
    axes = sharing(x), sharing(kernel), sharing(x, kernel, bias, q)
    layer = Layer(m, k, n, dtypes_of(x, kernel, bias), axes, transposed, overlap)
    x, bias = x.transpose(x_free + summed[0]).reshape(m + k), None if bias is None else bias.reshape(n)
    kernel = kernel.reshape(n + k) if transposed else kernel.transpose(summed[1] + kernel_free).reshape(k + n)
    if q.backward_override or not q.is_uniform:
        return custom.linear(layer, x, kernel, bias, q).reshape(rows + cols)
    return chain.apply(chain.Chain(layer), {"x": x, "kernel": kernel, "bias": bias}, (q,))["y"].reshape(rows + cols)


def _plain(
    summed: tuple[Dims, Dims], overlap: Overlap | None, x: jax.Array, kernel: jax.Array, bias: Any, _: QuantizerSet
) -> jax.Array:
    if overlap:
        x, kernel = (
            x.transpose(_others(summed[0], x.ndim) + summed[0]),
            kernel.transpose(summed[1] + _others(summed[1], kernel.ndim)),
        )
        y = unquantized(overlap, x, kernel.astype(x.dtype))
    else:
        y = lax.dot_general(x, kernel.astype(x.dtype), (summed, ((), ())))
    if bias is None:
        return y
    # Broadcast before it is narrowed, so that the bias's gradient is not summed in 16 bits.
    wide = bias.astype(jnp.promote_types(y.dtype, jnp.float32))
    return y + lax.broadcast(wide, y.shape[: y.ndim - bias.ndim]).astype(y.dtype)


def dense(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None = None,
    contracting_dims: tuple[Sequence[int], Sequence[int]] = ((1,), (0,)),
    transpose_batch_sequence: bool = False,
    input_axes: LogicalAxes = None,
    kernel_axes: LogicalAxes = None,
    output_axes: LogicalAxes = None,
    collective_op_set: CollectiveOpSet = noop_collective_op_set,
    quantizer_set: QuantizerSet = noop_quantizer_set,
) -> jax.Array:
    """Sum x times kernel over `contracting_dims`, and add `bias`, which has the kernel's other dimensions.

    The result has the type of x. Under delayed scaling, the gradient with respect to `quantizer_set` is its next
    state. The `*_axes` are logical names, for sharding constraints. `collective_op_set` overlaps the GEMMs with
    gathering or scattering the sequence: x's second dimension, or with `transpose_batch_sequence` its first.
    """
    if not isinstance(collective_op_set, CollectiveOpSet):
        raise TypeError(f"collective_op_set is {collective_op_set!r}; accepted: a CollectiveOpSet")
    x = with_sharding_constraint_by_logical_axes(jnp.asarray(x), input_axes)
    kernel = with_sharding_constraint_by_logical_axes(jnp.asarray(kernel), kernel_axes)
    summed = _summed_axes(x, kernel, contracting_dims)
    if bias is not None:
        bias, features = jnp.asarray(bias), _pick(kernel.shape, _others(summed[1], kernel.ndim))
        if bias.shape != features:
            raise ValueError(f"bias has shape {bias.shape}; accepted: {features}")
    quantizer_set = checked_quantizers(quantizer_set, x=x, kernel=kernel, bias=bias)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x has type {x.dtype}; accepted: a floating-point type")
    x_free = _others(summed[0], x.ndim)
    overlap = overlap_of(collective_op_set, _pick(x.shape, x_free), not transpose_batch_sequence)
    if overlap and overlap.ops.forward.is_all_gather:
        x = overlap.divided(x, x_free)
    function = functools.partial(_plain if quantizer_set is noop_quantizer_set else _contract, summed, overlap)
    rows, cols = (_pick(spec_of(a), _others(axes, a.ndim)) for a, axes in zip((x, kernel), summed, strict=True))
    spec = product_spec(rows, cols, gathering=True)
    if overlap and overlap.ops.forward.is_reduce_scatter:
        y = overlap.divided(
            on_any_mesh(function, overlap.scattered(spec), x, kernel, bias, quantizer_set), range(len(rows))
        )
    else:
        y = on_any_mesh(function, spec, x, kernel, bias, quantizer_set)
    return with_sharding_constraint_by_logical_axes(y, output_axes)


def grouped_quantizers(quantizers: QuantizerSet, groups: int) -> QuantizerSet:
    """`checked_quantizers` for that many groups. A state must be for that many, once any `shard_map` has divided it."""
    if isinstance(quantizers, QuantizerSet):
        for role in ("x", "kernel", "dgrad"):
            member = getattr(quantizers, role)
            if isinstance(member, DelayedScaleQuantizer) and (held := member.n_groups and len(member.scale)) != groups:
                raise ValueError(f"the {role} quantizer's n_groups is {held}; accepted: {groups}, one for each group")
        quantizers = grouped.regrouped(quantizers, groups)
    return checked_quantizers(quantizers)


def _precision(precision: Any) -> lax.Precision | None:
    """None where JAX's default decides."""
    try:
        found = lax.Precision(precision)
    except ValueError:
        raise ValueError(f"precision is {precision!r}; accepted: a jax.lax.Precision, its name, or None") from None
    return None if found == lax.Precision.DEFAULT else found


def _whole_kernel(kernel: jax.Array, fsdp: Any) -> jax.Array:
    """The gather's own gradient scatters the kernel's."""
    if not isinstance(fsdp, Sequence) or len(fsdp) != 2:
        raise ValueError(f"kernel_fsdp_info is {fsdp!r}; accepted: (a mesh axis or None, an axis of the kernel)")
    if not (axes := axis_names(fsdp[0])):
        return kernel
    if not set(axes) <= set(jax.sharding.get_abstract_mesh().manual_axes):
        raise ValueError(f"kernel_fsdp_info is {fsdp!r}; accepted: None, or an axis of an enclosing shard_map")
    return lax.all_gather(kernel, axes, axis=normalize_axes("kernel_fsdp_info[1]", fsdp[1], 3)[0], tiled=True)


def grouped_dense(
    x: jax.Array,
    kernel: jax.Array,
    group_sizes: jax.Array,
    contracting_dims: tuple[Sequence[int], Sequence[int]] = ((1,), (1,)),
    bias: jax.Array | None = None,
    precision: Any = lax.Precision.DEFAULT,
    preferred_element_type: Any = None,
    group_offset: jax.Array | None = None,
    quantizer_set: QuantizerSet = noop_quantizer_set,
    kernel_fsdp_info: tuple[str | None, int] = (None, -1),
) -> jax.Array:
    """Multiply each of G consecutive groups of the rows of x[M, K] by its own kernel[G, K, N], and add bias[G, N].

    With `contracting_dims` ((1,), (2,)), the kernel is [G, N, K]. Rows past the last group are zeros. With
    `group_offset`, the kernel holds the groups from that one on, and the others' rows are zeros. Inside `shard_map`,
    `kernel_fsdp_info` names a mesh axis and the kernel's dimension that it divides.
    """
    x = shaped("x", x, "rows", "features")
    kernel = _whole_kernel(shaped("kernel", kernel, "groups", "features", "features"), kernel_fsdp_info)
    (x_axes, summed), groups = _summed_axes(x, kernel, contracting_dims), len(kernel)
    if x_axes != (1,) or summed == (0,):
        raise ValueError(f"contracting_dims is {contracting_dims!r}; accepted: ((1,), (1,)) or ((1,), (2,))")
    bias = None if bias is None else shaped("bias", bias, groups, kernel.shape[3 - summed[0]])
    sizes = integers("group_sizes", group_sizes, groups if group_offset is None else "groups")
    offset = None if group_offset is None else integers("group_offset", jnp.ravel(jnp.asarray(group_offset)), 1)
    check_floats(x=x, kernel=kernel, bias=bias)
    if preferred_element_type is not None and jnp.dtype(preferred_element_type).name not in FLOAT_MAX:
        raise TypeError(f"preferred_element_type is {preferred_element_type!r}; accepted: {', '.join(FLOAT_MAX)}")
    # Shards that differ in both their kernels and their sizes hold different experts.
    apart = (manual.varying(kernel) & manual.varying(sizes, offset)) - set(axis_names(kernel_fsdp_info[0]))
    options = apart, summed == (2,), preferred_element_type, _precision(precision)

    def multiply(x: jax.Array, kernel: jax.Array, bias: Any, sizes: jax.Array, offset: Any, q: QuantizerSet) -> Any:
        if offset is not None:
            start = jnp.where(jnp.arange(len(sizes)) < offset, jnp.maximum(sizes, 0), 0).sum()
            sizes = sizes.at[offset + jnp.arange(groups)].get(mode="fill", fill_value=0, wrap_negative_indices=False)
            sizes = jnp.diff(jnp.minimum(start + jnp.cumsum(jnp.maximum(sizes, 0)), len(x)), prepend=start[None])
            x = jnp.roll(x, -start, 0)
        layer = grouped.layer_of(x, kernel, bias, sizes, q, *options)
        y = grouped.apply(grouped.Chain(layer), {"x": x, "kernel": kernel, "bias": bias}, sizes, (q,))
        return y if offset is None else jnp.roll(y, start, 0)

    spec = product_spec(_pick(spec_of(x), (0,)), _pick(spec_of(kernel), (3 - summed[0],)))
    return on_any_mesh(multiply, spec, x, kernel, bias, sizes, offset, grouped_quantizers(quantizer_set, groups))
