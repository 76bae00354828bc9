"""The plan of an activation or its gradient."""

from collections.abc import Mapping

from tek_kernels.activation.options import Activate
from tek_kernels.plan import Array, Plan, check_inputs
from tek_kernels.quantize.plan import aligned_cols, matrix
from tek_kernels.quantize.producer import Producer, output_state, plan_output

_NAMES = {(False, False): "", (True, False): "gated", (False, True): "gradient", (True, True): "gated-gradient"}


def plan_activation(options: Activate, inputs: Mapping[str, Array], arch: int) -> Plan:
    x, kind, backward = matrix(inputs, "activation"), options.activation, "grad" in inputs
    if kind.gated and x.shape[1] % 2:
        raise ValueError(f"activation: x has shape {x.shape}; accepted for {kind.name}: an even width")
    activated = Array((x.shape[0], x.shape[1] // (1 + kind.gated)), x.dtype)
    reads, result = ({"x": x, "grad": activated}, x) if backward else ({"x": x}, activated)
    check_inputs("activation", inputs, reads | output_state(options.output, result, inputs))
    producer = Producer(
        "tek_kernels.activation.kernel:activation_kernel",
        _NAMES[kind.gated, backward],
        result,
        tuple(reads),
        sizes=dict(zip(("rows", "cols"), activated.shape, strict=True)),
        constants={"KIND": kind, "PAIRED": False},
        multiples=aligned_cols(activated),
        halves=kind.gated and backward,
    )
    return plan_output(producer, options.output, inputs, arch)
