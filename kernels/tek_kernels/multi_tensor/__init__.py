"""Optimizers' steps over lists of tensors, in a number of launches that does not depend on the lists' length.

The inputs of a list `grad` are `grad.0`, `grad.1` and so on (see `named`). Tensors of one index have the same number
of elements, those of one list have one type, and none needs to be aligned. Kernels find them through a table of
addresses. `flag` is an int32[1].

`ADAM`, with options `Adam`, reads `grad` and updates `exp_avg`, `exp_avg_sq`, and `param`, `master` or both.
- The weight is read from `master`, unless there is none or `param` is FP32. A `copy` of it is only written.
- An int16 `master` is what a BF16 `param` lacks of the FP32 weight: the weight's bits less the parameter's.
- A moment or master with a list `NAME_scale` is FP16 or E4M3 (uint8) times that scale, which follows its amax.
- A uint8 `param` is FP8, cast with `param_scale`. `param_amax` is raised, and `param_scale_inv` is written.
- `lr_tensor` (FP32) and `step_tensor` (int32) replace those options. With `inv_scale`, `grad` is first multiplied by
  it, in place. Nothing changes if `flag` is 1.

`SGD`, with options `Sgd`, reads `grad` and updates `param`, and any `momentum_buffer` and `copy` of the parameter.
Nothing changes unless `flag` is 0.

`SCALE`, with options `Scale`, writes `source` times the scale, or `scale_tensor`, to `target`, which may be the source.

`L2NORM`, with options `Scale`, gives `total` [1] and `norms` [count] of `source` times the scale.

The last two set `flag` to 1 if a source, or the sum of squares, is not finite.
"""

from tek_kernels.multi_tensor import plan, reference
from tek_kernels.multi_tensor.lists import named
from tek_kernels.multi_tensor.options import Adam, Scale, Sgd
from tek_kernels.plan import Op

ADAM = Op("multi_tensor_adam", plan.plan_adam, reference.adam)
SGD = Op("multi_tensor_sgd", plan.plan_sgd, reference.sgd)
SCALE = Op("multi_tensor_scale", plan.plan_scale, reference.scale)
L2NORM = Op("multi_tensor_l2norm", plan.plan_l2norm, reference.l2norm)

__all__ = ["ADAM", "L2NORM", "SCALE", "SGD", "Adam", "Scale", "Sgd", "named"]
