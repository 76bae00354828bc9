"""What torch's compiler must know about our ops and has no public way to be told. Other ops are left as they are."""

import functools
import operator
import sys
from typing import Any

import torch


def apply(forward: Any, backward: Any) -> None:
    if "torch._inductor.lowering" in sys.modules:
        _lower(forward)
    _partition(backward)


@functools.cache
def _lower(op: Any) -> None:
    """Inductor overwrites a buffer after its last reader. The backward op is listed as one, but the partitioner may
    give that a recomputed copy, as after a checkpoint, while the tape still refers to the original.

    Inductor also overlooks the tag `cudagraph_unsafe` on an op that is an effect, and would capture it.
    """
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V

    original = lowerings[torch.ops.higher_order.with_effects]

    @functools.wraps(original)
    def lower(token: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        start = len(V.graph.operations)
        result = original(token, target, *args, **kwargs)
        if getattr(target, "namespace", None) == op.namespace:
            V.graph.disable_cudagraphs_reason = "tek's modules keep state on the host (use make_graphed_callables)"
        nodes: list[Any] = V.graph.operations[start:] if target is op else []
        for node in nodes:
            if getattr(node, "op_overload", None) is op:
                V.graph.never_reuse_buffers.update(x.get_name() for x in node.inputs)
        return result

    lowerings[torch.ops.higher_order.with_effects] = lower


def _never_recompute(node: torch.fx.Node) -> None:
    """Tag an op and its results as torch does an effect outside a checkpoint."""
    from torch.utils.checkpoint import CheckpointPolicy

    node.meta.pop("recompute", None)
    if isinstance(node.meta.get("val"), torch.Tensor):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for user in node.users:
        if user.target is operator.getitem:
            _never_recompute(user)


@functools.cache
def _partition(backward: Any) -> None:
    """In a checkpoint the partitioner would repeat an ordered effect, and fails. `tape` does the recomputing instead.

    torch 2.10 also leaves an effect of the backward pass untagged, and takes it for one of the forward pass.
    """
    from torch._functorch import partitioners

    original = partitioners.force_save_bw_mutation_src  # both partitioners call it before they sort the nodes

    def tag_first(joint_module: torch.fx.GraphModule) -> None:
        for node in joint_module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects):
            if node.args[1] is backward or str(node.args[1]) == "tek.quantize_grad_input.default":
                node.meta["partitioner_tag"] = node.meta.get("partitioner_tag") or "is_backward"
            elif getattr(node.args[1], "namespace", None) == backward.namespace:
                _never_recompute(node)
        original(joint_module)

    partitioners.force_save_bw_mutation_src = tag_first


@functools.cache
def plain_gradients(kind: type) -> None:
    """AOTAutograd takes the gradient of a tensor subclass to be of that class, and then refuses an ordinary one."""
    from torch._functorch._aot_autograd import collect_metadata_analysis, input_output_analysis

    original = collect_metadata_analysis.coerce_tangent_and_suggest_memory_format

    def coerce(x: Any) -> Any:
        return original(x.detach().dequantize() if isinstance(x, kind) else x)  # type: ignore[attr-defined]

    for module in (collect_metadata_analysis, input_output_analysis):
        module.coerce_tangent_and_suggest_memory_format = coerce  # type: ignore[attr-defined]
