"""`SwiGLU` and `ClampedSwiGLU`, and their scaled forms."""

from tek.pytorch.module import checks
from tek.pytorch.ops.basic.activation import ActivationOp, kind_of
from tek.pytorch.ops.basic.scaled import ScaledActivation
from tek_kernels.activation import Activation


def _interleave(size: int | None) -> int | None:
    return None if size is None else checks.size("glu_interleave_size", size)


class SwiGLU(ActivationOp):
    """SiLU(a)·b. With `glu_interleave_size`, the input holds blocks of that many elements of a and of b in turn."""

    _function = "swiglu"

    def __init__(self, *, cache_quantized_input: bool = False, glu_interleave_size: int | None = None) -> None:
        super().__init__(cache_quantized_input=cache_quantized_input)
        self.glu_interleave_size = _interleave(glu_interleave_size)


class ClampedSwiGLU(ActivationOp):
    """a·σ(alpha·a)·(b + glu_linear_offset), with a capped at `limit` and b clipped to ±limit."""

    _function = "clamped_swiglu"

    def __init__(
        self,
        *,
        limit: float = 7.0,
        alpha: float = 1.702,
        glu_linear_offset: float = 1.0,
        cache_quantized_input: bool = False,
        glu_interleave_size: int | None = None,
    ) -> None:
        super().__init__(cache_quantized_input=cache_quantized_input)
        kind = Activation(self._function, limit, alpha, glu_linear_offset)
        self.limit, self.alpha, self.glu_linear_offset = kind.limit, kind.alpha, kind.glu_linear_offset
        self.glu_interleave_size = _interleave(glu_interleave_size)

    def _kind(self) -> Activation:
        return kind_of(self._function, self.limit, self.alpha, self.glu_linear_offset)


class ScaledSwiGLU(ScaledActivation, SwiGLU):
    """`SwiGLU`, times a number for each row."""

    def __init__(self, glu_interleave_size: int | None = None, *, activation_recompute_in_mlp: bool = False) -> None:
        super().__init__(glu_interleave_size=glu_interleave_size)
        self.activation_recompute_in_mlp = bool(activation_recompute_in_mlp)


class ScaledClampedQGeGLU(ScaledActivation, ClampedSwiGLU):
    """`ClampedSwiGLU`, times a number for each row."""

    def __init__(
        self,
        glu_interleave_size: int | None = None,
        *,
        activation_recompute_in_mlp: bool = False,
        limit: float = 7.0,
        alpha: float = 1.702,
        glu_linear_offset: float = 1.0,
    ) -> None:
        numbers = {"limit": limit, "alpha": alpha, "glu_linear_offset": glu_linear_offset}
        super().__init__(glu_interleave_size=glu_interleave_size, **numbers)  # type: ignore[arg-type]
        self.activation_recompute_in_mlp = bool(activation_recompute_in_mlp)
