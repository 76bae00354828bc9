"""The values that a cast's row copy stands for. ONNX has no bit casts, so this cannot be the casts' own reference."""

import torch
from torch import Tensor

from tek_kernels.formats import FP32_MAX
from tek_kernels.spec import QuantSpec

_TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_SMALLEST = 2.0**-126


def _round_fp8(x: Tensor, step: Tensor, fmt: str, paired: bool = True) -> Tensor:
    largest = torch.finfo(_TYPES[fmt]).max
    return (x / step).clamp(-largest, largest).to(_TYPES[fmt]).float() * step


_library = torch.library.Library("tek", "FRAGMENT")
_library.impl(
    _library.define("round_fp8(Tensor x, Tensor step, str fmt, bool paired=True) -> Tensor"),
    _round_fp8,
    "CompositeExplicitAutograd",
)
_library.impl("round_fp8", torch.library.fallthrough_kernel, "Autograd")
#: The nearest multiple of `step` by an FP8 number. An op, so that it exports as a pair of Q/DQ nodes.
#: Unless `paired`, a cast and a product take the place of the second.
round_fp8 = torch.ops.tek.round_fp8.default


def to_fp8(x: Tensor, fmt: str = "e4m3") -> Tensor:
    return round_fp8(x, x.new_ones(()), fmt)


def power_below(x: Tensor) -> Tensor:
    """The largest power of two that is at most x. A runtime's logarithm may be off in its last bit."""
    near = 2.0 ** x.log2().round()
    return torch.where(near > x, near / 2, near)


def _scale(spec: QuantSpec, amax: Tensor) -> Tensor:
    if spec.scaling == "mx":
        least = (amax * (1 / spec.largest)).clamp(min=_SMALLEST)
        below = power_below(least)
        return torch.where(below < least, 0.5, 1.0) / below
    amax = amax.clamp(min=spec.epsilon)
    scale = (amax.new_full((), spec.largest) / amax).clamp(max=2.0**127)
    return torch.where(amax == 0, 1.0, power_below(scale) if spec.pow2 else scale)


def _to_e2m1(x: Tensor) -> Tensor:
    x = x.clamp(-6, 6)
    gap = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return (x / gap).round() * gap


def _nvfp4(spec: QuantSpec, blocks: Tensor, amax: Tensor) -> Tensor:
    whole = amax.amax((1, 2, 3) if spec.row_scaled else (0, 1, 2, 3), keepdim=True)
    scale = torch.where(whole == 0, 1.0, (whole.new_full((), 6.0 * spec.scale_max) / whole).clamp(max=FP32_MAX))

    def rounded(stretch: float) -> Tensor:
        step = to_fp8(amax * (scale * (1 / 6)) * stretch) * (1 / scale)
        return _to_e2m1(blocks * (1 / step).clamp(max=FP32_MAX)) * step

    if not spec.four_over_six:
        return rounded(1.0)
    six, four, power = rounded(1.0), rounded(1.5), 2 if spec.four_over_six == "mse" else 1
    errors = [((x - blocks).abs() ** power).sum((1, 3), keepdim=True) for x in (six, four)]
    return torch.where(errors[1] < errors[0], four, six)


def rounded(spec: QuantSpec, x: Tensor, scale: float | None, paired: bool) -> Tensor:
    """x [..., K] in FP32, after a cast and back. `scale` is that of delayed scaling."""
    if scale is not None:
        # One step for each column: ONNX Runtime 1.30 moves a constant scalar's nodes past operators that lack FP8.
        return round_fp8(x, 1 / x.new_full(x.shape[-1:], scale), spec.fmt, paired)
    if not spec.block:
        return round_fp8(x, 1 / _scale(spec, x.abs().amax(tuple(range(x.dim())))), spec.fmt, paired)
    matrix = x.reshape(-1, x.shape[-1])
    (rows, cols), height = matrix.shape, spec.block_rows
    matrix = torch.nn.functional.pad(matrix, (0, -cols % spec.block, 0, -rows % height if spec.square else 0))
    blocks = matrix.reshape(-1, height, matrix.shape[1] // spec.block, spec.block)
    amax = blocks.abs().amax((1, 3), keepdim=True)
    if spec.scaling == "nvfp4":
        values = _nvfp4(spec, blocks, amax)
    else:
        factor = _scale(spec, amax)
        values = to_fp8(blocks * factor, spec.fmt) / factor
    return values.reshape(matrix.shape)[:rows, :cols].reshape(x.shape)
