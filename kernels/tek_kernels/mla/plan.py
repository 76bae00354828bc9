"""The options and plan of latent attention's rotary embedding."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tek_kernels.formats import FLOAT_MAX
from tek_kernels.plan import MAX_DIM, Array, Plan, check_inputs
from tek_kernels.quantize.options import Output
from tek_kernels.quantize.producer import Producer, output_state, plan_output


@dataclass(frozen=True)
class Latent:
    transposed: bool
    output: Output

    def matrix(self, shape: tuple[int, ...]) -> tuple[int, int]:
        cut = 2 if self.transposed else 3
        return math.prod(shape[:cut]), math.prod(shape[cut:])

    @property
    def label(self) -> str:
        return "transposed " * self.transposed + self.output.label


def plan_rope(options: Latent, inputs: Mapping[str, Array], arch: int) -> Plan:
    x, cos = inputs["x"], inputs["cos"]
    if x.dtype not in FLOAT_MAX or len(x.shape) != 4 or max(options.matrix(x.shape)) > MAX_DIM or x.shape[3] % 2:
        accepted = f"floats [positions, batch, heads, an even width], with up to {MAX_DIM} heads in all"
        raise ValueError(f"mla rope: x is {x.dtype}{list(x.shape)}; accepted: {accepted}")
    (positions, _, _, width), rotary = x.shape, cos.shape[-1] if cos.shape else 0
    if cos.dtype not in FLOAT_MAX or cos.shape != (positions, rotary) or rotary % 2 or not 0 < rotary <= width:
        accepted = f"floats [{positions}, an even width up to {width}]"
        raise ValueError(f"mla rope: cos is {cos.dtype}{list(cos.shape)}; accepted: {accepted}")
    matrix, reads = Array(options.matrix(x.shape), x.dtype), {"x": x, "cos": cos, "sin": cos}
    check_inputs("mla rope", inputs, reads | output_state(options.output, matrix, inputs))
    rows, cols = matrix.shape
    sizes = {"rows": rows, "rows_per_position": max(rows // max(positions, 1), 1)}
    constants = {"COLS": cols, "WIDTH": width, "ROTARY": rotary, "TRANSPOSED": options.transposed}
    constants["LANES"] = lanes = math.gcd(8, width // 2, rotary // 2)
    producer = Producer("tek_kernels.mla.kernel:mla_rope_kernel", "mla", matrix, tuple(reads), sizes, constants)
    return plan_output(replace(producer, scattered=lanes == 1), options.output, inputs, arch)
