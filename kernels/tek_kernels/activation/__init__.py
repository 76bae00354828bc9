"""An MLP's activation, and its gradient, written straight into the quantizing store.

`ACTIVATION`, with options `Activate`, takes x [M, F], or [M, 2F] if gated, and produces the matrix [M, F]. Given `grad`
[M, F] too, it produces the gradient of x instead. `quantize.producer` says what becomes of either.
"""

from tek_kernels.activation import reference
from tek_kernels.activation.options import ACTIVATIONS, Activate, Activation
from tek_kernels.activation.plan import plan_activation
from tek_kernels.plan import Op

ACTIVATION = Op("activation", plan_activation, reference.activate)

__all__ = ["ACTIVATION", "ACTIVATIONS", "Activate", "Activation"]
