"""The plans of the attention ops."""

from collections.abc import Mapping

from tek_kernels.attention.options import Attention
from tek_kernels.attention.problem import GRADIENTS, dbias_array, problem_of
from tek_kernels.plan import Array, Plan


def plan_forward(options: Attention, inputs: Mapping[str, Array], arch: int) -> Plan:
    problem = problem_of(options, inputs, backward=False)
    outputs = {"out": problem.out, "lse": problem.lse} | ({"row_max": problem.lse} if options.max_logit else {})
    return Plan(inputs, outputs, ())


def plan_backward(options: Attention, inputs: Mapping[str, Array], arch: int) -> Plan:
    problem = problem_of(options, inputs, backward=True)
    outputs = {name: inputs[source] for name, source in GRADIENTS.items() if name not in inputs}
    if options.bias_grad:
        outputs["dbias"] = dbias_array(problem)
    if "sink" in inputs:
        outputs["dsink"] = problem.lse
    return Plan(inputs, outputs, (), updated=tuple(name for name in GRADIENTS if name in inputs))
