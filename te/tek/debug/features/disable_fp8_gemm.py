"""`DisableFP8GEMM`."""

import warnings
from typing import Any

from tek.debug.features.disable_quantization_gemm import DisableQuantizationGEMM


class DisableFP8GEMM(DisableQuantizationGEMM):
    """The deprecated name of `DisableQuantizationGEMM`."""

    deprecation = "DisableFP8GEMM is deprecated: use DisableQuantizationGEMM"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        warnings.warn(self.deprecation, DeprecationWarning, stacklevel=2)
        super().__init__(*args, **kwargs)
