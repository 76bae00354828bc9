"""The earlier home of `optimizers.newton_schulz`."""

from tek.pytorch.optimizers.newton_schulz import CusolverMpCtx, get_coefficients, newton_schulz, newton_schulz_tp

__all__ = ["CusolverMpCtx", "get_coefficients", "newton_schulz", "newton_schulz_tp"]
