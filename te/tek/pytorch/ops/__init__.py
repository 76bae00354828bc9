"""Fusible ops: build a layer from small ops, and `Sequential` runs it on the kernels of the fused modules."""

import tek.pytorch.module  # noqa: F401  (first: its norms extend ops, whose parent is among the modules)
from tek.pytorch.ops.basic import *  # noqa: F403
from tek.pytorch.ops.basic import __all__ as _basic
from tek.pytorch.ops.fuser import register_backward_fusion, register_forward_backward_fusion, register_forward_fusion
from tek.pytorch.ops.linear import Linear
from tek.pytorch.ops.op import BasicOperation, FusedOperation, FusibleOperation
from tek.pytorch.ops.sequential import Sequential

__all__ = [
    "BasicOperation",
    "FusedOperation",
    "FusibleOperation",
    "Linear",
    "Sequential",
    "register_backward_fusion",
    "register_forward_backward_fusion",
    "register_forward_fusion",
]
__all__ += _basic
