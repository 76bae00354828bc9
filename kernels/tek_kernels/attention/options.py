"""What a call of the attention ops asks for. Anything else follows from which inputs are given."""

import math
from dataclasses import dataclass

from tek_kernels.attention.expression import Expr

Q_FORMATS = ("bshd", "sbhd", "thd")
KV_FORMATS = (*Q_FORMATS, "paged")


@dataclass(frozen=True)
class Attention:
    """A score is q·k·scale, plus the bias and ALiBi's penalty, put through `score_mod`, and then masked."""

    q_format: str = "bshd"
    kv_format: str = "bshd"
    scale: float | None = None  # None is 1/√(q's head size)
    window: tuple[int, int] = (-1, -1)  # keys seen left and right of the diagonal; -1 is all, so (-1, 0) is causal
    bottom_right: bool = False  # the diagonal, ALiBi's too, ends in each sequence's last query and key
    pre_scale_bias: bool = False  # the bias is multiplied by `scale` too
    bias_grad: bool = False
    dropout: float = 0.0
    max_logit: bool = False
    fp8: bool = False
    rounded: bool = False  # the FP8 forward pass also gives q, k and v as it rounded them
    tf32: bool = False  # FP32 operands are multiplied as TF32
    score_mod: Expr | None = None
    score_grad: Expr | None = None  # the gradient of `score_mod`'s input; None differentiates `score_mod`
    #: Bounds on the lengths of packed queries and keys. They only save the reference work: kernels need none.
    longest: tuple[int, int] | None = None
    #: By name, the strides in elements of the inputs that are not dense.
    strides: tuple[tuple[str, tuple[int, ...]], ...] = ()

    def __post_init__(self) -> None:
        for name, values in {"q_format": Q_FORMATS, "kv_format": KV_FORMATS}.items():
            if getattr(self, name) not in values:
                raise ValueError(f"{name} is {getattr(self, name)!r}; accepted: {', '.join(map(repr, values))}")
        if not isinstance(self.window, tuple) or len(self.window) != 2 or min(self.window) < -1:
            raise ValueError(f"window is {self.window!r}; accepted: a tuple (left, right), each -1 or more")
        if self.rounded and (not self.fp8 or self.kv_format == "paged"):
            raise ValueError("rounded is True; accepted: False, unless fp8 is set and the keys are not paged")
        if not 0 <= self.dropout <= 1:
            raise ValueError(f"dropout is {self.dropout!r}; accepted: 0 to 1")
        if self.scale is not None and not math.isfinite(self.scale):
            raise ValueError(f"scale is {self.scale!r}; accepted: a finite number or None")

    @property
    def label(self) -> str:
        return self.q_format + " fp8" * self.fp8

    def scale_for(self, head_size: int) -> float:
        return head_size**-0.5 if self.scale is None else float(self.scale)

    @property
    def threshold(self) -> int:
        """Dropout keeps a probability whose 16 random bits are at least this."""
        return round(self.dropout * 65536)

    @property
    def boost(self) -> float:
        """What dropout multiplies the kept probabilities by."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0
