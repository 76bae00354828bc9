"""What torch's compiler must know about our ops and has no public way to be told. Other ops are left as they are."""

import functools
import sys
from typing import Any

import torch

_with_effects = torch.ops.higher_order.with_effects


def apply(forward: Any, backward: Any) -> None:
    if "torch._inductor.lowering" in sys.modules:
        _never_reuse_inputs(forward)
    if torch.__version__.startswith("2.10."):
        _allow_in_backward(backward)


@functools.cache
def _never_reuse_inputs(op: Any) -> None:
    """Inductor overwrites a buffer after its last reader. The backward op is listed as one, but the partitioner may
    give that a recomputed copy, as after a checkpoint, while the tape still refers to the original.
    """
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V

    original = lowerings[_with_effects]

    @functools.wraps(original)
    def lower(token: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        start = len(V.graph.operations)
        result = original(token, target, *args, **kwargs)
        for node in V.graph.operations[start:] if target is op else ():
            if getattr(node, "op_overload", None) is op:
                V.graph.never_reuse_buffers.update(x.get_name() for x in node.inputs)
        return result

    lowerings[_with_effects] = lower


@functools.cache
def _allow_in_backward(op: Any) -> None:
    """torch 2.10 leaves an ordered effect of the backward pass untagged, takes it for one of the forward pass, and then
    cannot split the graph.
    """
    from torch._functorch import partitioners

    original = partitioners.force_save_bw_mutation_src  # both partitioners call it before they sort the nodes

    def tag_first(joint_module: torch.fx.GraphModule) -> None:
        for node in joint_module.graph.nodes:
            if node.target is _with_effects and node.args[1] is op and node.meta.get("partitioner_tag") is None:
                node.meta["partitioner_tag"] = "is_backward"
        original(joint_module)

    partitioners.force_save_bw_mutation_src = tag_first
