"""Tools to find where low precision hurts a PyTorch model. docs/debug.md describes them.

`compare` needs nothing more. The features in `FEATURES_DIR` are driven by the package nvdlfw-inspect.
"""

import os

from tek.debug import features, pytorch
from tek.debug.comparison import compare
from tek.debug.pytorch.debug_state import set_weight_tensor_tp_group_reduce
from tek.debug.report import Comparison, LayerError

#: For the `feature_dirs` of `nvdlfw_inspect.api.initialize`.
FEATURES_DIR = os.path.dirname(features.__file__)

__all__ = [
    "FEATURES_DIR",
    "Comparison",
    "LayerError",
    "compare",
    "features",
    "pytorch",
    "set_weight_tensor_tp_group_reduce",
]
