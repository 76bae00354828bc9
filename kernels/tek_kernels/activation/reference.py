"""The definition of the activations and their gradients, in FP32."""

from tek_kernels.activation.options import GELU_CUBIC, GELU_LINEAR, Activate, Activation
from tek_kernels.arrays import Arrays, Tensor
from tek_kernels.quantize.producer import finish


def _function(xp: Arrays, kind: Activation, x: Tensor) -> tuple[Tensor, Tensor]:
    """f(x) and f'(x)."""
    if kind.function in ("relu", "srelu"):
        positive = xp.where(x < 0, 0.0, x)
        return (positive, xp.astype(x > 0, "float32")) if kind.function == "relu" else (positive**2, 2 * positive)
    if kind.function == "gelu":
        square = xp.clip(x * x, 0.0, 1e4)  # σ has long saturated there, and 0·inf must not arise
        rate, slope = GELU_LINEAR + GELU_CUBIC * square, GELU_LINEAR + 3 * GELU_CUBIC * square
    else:
        rate = slope = kind.slope
    capped = xp.where(x > kind.limit, kind.limit, x) if kind.function == "clamped" else x
    gate = 1 / (1 + xp.exp(-rate * capped))
    if kind.function == "sigmoid":
        return gate, gate * (1 - gate)
    derivative = gate + capped * gate * (1 - gate) * slope
    return capped * gate, xp.where(x > kind.limit, 0.0, derivative) if kind.function == "clamped" else derivative


def activate(xp: Arrays, options: Activate, x: Tensor, grad: Tensor = None, **state: Tensor) -> dict[str, Tensor]:
    kind, dtype, x = options.activation, xp.dtype_name(x), xp.astype(x, "float32")
    grad = None if grad is None else xp.astype(grad, "float32")
    width = x.shape[1] // (1 + kind.gated)
    value, derivative = _function(xp, kind, x[:, :width])
    if not kind.gated:
        return finish(xp, options.output, value if grad is None else grad * derivative, dtype, **state)
    linear = x[:, width:]
    factor = xp.clip(linear, -kind.limit, kind.limit) + kind.glu_linear_offset if kind.function == "clamped" else linear
    if grad is None:
        return finish(xp, options.output, value * factor, dtype, **state)
    passed = xp.where(xp.abs(linear) > kind.limit, 0.0, value) if kind.function == "clamped" else value
    return finish(xp, options.output, xp.concatenate([grad * derivative * factor, grad * passed], 1), dtype, **state)
