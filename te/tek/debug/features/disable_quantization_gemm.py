"""`DisableQuantizationGEMM`."""

from tek.debug.features.api import Answer, Config, TEConfigAPIMapper, api_method


class DisableQuantizationGEMM(TEConfigAPIMapper):
    """Runs the listed `gemms`, of fprop, dgrad and wgrad, in high precision."""

    @api_method
    def fp8_gemm_enabled(self, config: Config, layer_name: str, gemm: str, iteration: int) -> Answer:
        if unknown := sorted(config.keys() - {"gemm", "enabled"}):
            raise ValueError(f"{type(self).__name__} has the key {unknown[0]!r}; accepted: enabled, gemms")
        return False, None
