"""`DisableQuantizationLayer`."""

from typing import Any

from tek.debug.features.api import Answer, Config, api_method


class DisableQuantizationLayer:
    """Runs all three GEMMs of a layer in high precision."""

    @api_method
    def fp8_gemm_enabled(self, config: Config, layer_name: str, gemm: str, iteration: int) -> Answer:
        if unknown := sorted(config.keys() - {"gemm", "enabled"}):
            raise ValueError(f"{type(self).__name__} has the key {unknown[0]!r}; accepted: enabled")
        return False, None

    def parse_config_and_api(self, config: Config, **_kwargs: Any) -> tuple[bool, None]:
        return bool(config["enabled"]), None
