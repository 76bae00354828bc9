"""The plan of the dequantize op."""

from collections.abc import Mapping
from dataclasses import replace

from tek_kernels.dequantize.options import Dequantize
from tek_kernels.layout import scale_array
from tek_kernels.plan import MAX_DIM, Array, Launch, Plan, cdiv, check_inputs
from tek_kernels.spec import QuantSpec
from tek_kernels.tiles import tile_for


def decoding(spec: QuantSpec) -> QuantSpec:
    """The spec without the options that only affect encoding, so that those share a compiled kernel."""
    plain = QuantSpec(spec.scaling if spec.block else "current", spec.fmt)
    square = spec.square and spec.scaling == "block"
    return replace(plain, square=square, swizzled=spec.swizzled, row_scaled=spec.row_scaled, scale_max=spec.scale_max)


def plan_dequantize(options: Dequantize, inputs: Mapping[str, Array], arch: int) -> Plan:
    spec, stored = options.spec, inputs["data"].shape
    if len(stored) != 2 or max(stored) > MAX_DIM // 2:
        raise ValueError(f"dequantize: data has shape {stored}; accepted: a matrix with sides up to {MAX_DIM // 2}")
    shape = stored[0], stored[1] * (2 if spec.fmt == "e2m1" else 1)
    rows, cols = shape[::-1] if options.flipped else shape
    scale = scale_array(spec, rows, cols)
    if options.flipped and not spec.swizzled:
        scale = Array(scale.shape[::-1], scale.dtype)
    expected = {"data": Array(stored, "uint8"), "scale": scale}
    if spec.scaling == "nvfp4":
        expected["amax"] = Array((rows if spec.row_scaled else 1,), "float32")
    check_inputs("dequantize", inputs, expected)

    tile = tile_for("dequantize", arch)
    constants = {"SPEC": decoding(spec), "FLIPPED": options.flipped, "OUTER": options.outer, "ARCH": arch}
    launch = Launch(
        "tek_kernels.dequantize.kernel:dequantize_kernel",
        grid=cdiv(rows or 1, tile.rows) * cdiv(cols or 1, tile.cols),
        warps=tile.warps,
        reads=tuple(expected),
        updates=(),
        writes=("values",),
        sizes={"rows": rows, "cols": cols, "stride": stored[1], "scale_stride": scale.shape[-1]},
        constants=constants | tile.constants,
        # Padded copies always qualify, so a GEMM's operands never compile a second variant.
        multiples=("stride", "rows" if options.flipped else "cols") if stored[1] % 16 == 0 else (),
        unaligned=("scale", "amax"),
    )
    return Plan(inputs, {"values": Array(shape, options.dtype)}, (launch,))
