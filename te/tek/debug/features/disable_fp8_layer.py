"""`DisableFP8Layer`."""

import warnings
from typing import Any

from tek.debug.features.disable_quantization_layer import DisableQuantizationLayer


class DisableFP8Layer(DisableQuantizationLayer):
    """The deprecated name of `DisableQuantizationLayer`."""

    deprecation = "DisableFP8Layer is deprecated: use DisableQuantizationLayer"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        warnings.warn(self.deprecation, DeprecationWarning, stacklevel=2)
        super().__init__(*args, **kwargs)
