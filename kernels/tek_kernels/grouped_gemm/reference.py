"""The grouped GEMM over an array namespace: each group's product of the dequantized operands, in FP32."""

from collections.abc import Mapping

from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.grouped_gemm.options import GroupedGemm
from tek_kernels.grouped_quantize import GROUPED_DEQUANTIZE, GroupedDequantize
from tek_kernels.grouped_quantize.layout import STRIPE, bounds


def _whole(xp: Arrays, options: GroupedGemm, inputs: Mapping[str, Tensor], name: str) -> Tensor:
    """An input in FP32, stacked if it came as a list; or None."""
    if f"{name}.0" in inputs:
        return xp.astype(xp.stack([inputs[f"{name}.{group}"] for group in range(options.groups)]), "float32")
    return xp.astype(inputs[name], "float32") if name in inputs else None


def _values(xp: Arrays, options: GroupedGemm, inputs: Mapping[str, Tensor], name: str) -> Tensor:
    """An operand as it lay before it was quantized. A ragged column copy keeps its groups at their slots."""
    form, side, shape = options.operands[name]
    if isinstance(form, str):
        return _whole(xp, options, inputs, f"{name}_data")
    parts = {key[2:]: x for key, x in inputs.items() if key.startswith(f"{name}_")}
    if len(shape) == 2:  # the copy's padding must not let the last group grow
        parts["splits"] = bounds(xp, inputs["splits"], options.m).sizes
    values = GROUPED_DEQUANTIZE.reference(xp, GroupedDequantize(form, "float32", side), **parts)["values"]
    values = xp.swapaxes(values, -1, -2) if side == "col" else values
    return values[..., : None if options.form == "wgrad" else shape[-2], : shape[-1]]


def _by_slices(xp: Arrays, options: GroupedGemm, a: Tensor, b: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
    groups = [slice(start, start + size) for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)]
    if options.form == "wgrad":
        return xp.stack([a[rows].T @ b[rows] for rows in groups])
    product = xp.concatenate([a[rows] @ weight for rows, weight in zip(groups, b, strict=True)])
    return xp.pad(product, *options.shape)


def _by_masks(xp: Arrays, options: GroupedGemm, a: Tensor, b: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
    """For sizes that are being traced. Rows are selected, never multiplied by zero, so a NaN stays in its group."""
    row = xp.arange(len(a))[:, None]

    def step(product: Tensor, group: Tensor) -> tuple[Tensor, Tensor]:
        own = (row >= starts[group]) & (row < starts[group] + sizes[group])
        if options.form == "wgrad":
            return None, xp.matmul(xp.where(own, a, 0).T, xp.where(own, b, 0), precision="highest")
        return xp.where(own, xp.matmul(a, b[group], precision="highest"), product), None

    if options.form == "wgrad":
        return xp.scan(step, None, options.groups)[1]
    return xp.scan(step, xp.zeros(options.shape, "float32"), options.groups)[0]


def _bias(xp: Arrays, options: GroupedGemm, inputs: Mapping[str, Tensor], ends: Tensor) -> Tensor:
    group = xp.searchsorted(ends, xp.arange(options.m), side="right")
    bias = xp.astype(inputs["bias"], "float32")[xp.clip(group, 0, options.groups - 1)]
    if "bias_scale" in inputs:
        bias = bias * xp.astype(inputs["bias_scale"], "float32")[:, None]
    return xp.where((group < options.groups)[:, None], bias, 0.0)


def grouped_gemm(xp: Arrays, options: GroupedGemm, **inputs: Tensor) -> dict[str, Tensor]:
    a, b = _values(xp, options, inputs, "a"), _values(xp, options, inputs, "b")
    starts, sizes, slots = bounds(xp, inputs["splits"], options.m)
    if options.form == "wgrad" and not isinstance(options.a, str):  # the Hadamard transform spreads into the padding
        starts, sizes = slots, (sizes + STRIPE - 1) // STRIPE * STRIPE
    multiply = _by_masks if hasattr(xp, "scan") else _by_slices
    product = multiply(xp, options, a, xp.swapaxes(b, 1, 2) if options.form == "forward" else b, starts, sizes)
    if "bias" in inputs:
        product = product + _bias(xp, options, inputs, starts + sizes)
    if options.accumulate:
        product = product + _whole(xp, options, inputs, "out")
    product = xp.astype(product, options.dtype)
    return {f"out.{group}": x for group, x in enumerate(product)} if "out.0" in inputs else {"out": product}
