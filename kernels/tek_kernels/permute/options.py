"""The options of the maps, and of the moves that follow them."""

from dataclasses import dataclass
from numbers import Integral

from tek_kernels.plan import MAX_DIM

FORMS = "mask", "index"
#: An index map does not say how many experts there are, and each needs a counter. Chunks have the same limit.
MAX_INDEX = 16384


@dataclass(frozen=True)
class Layout:
    rows: int
    align: int = 1
    counted: bool = True  # whether a mask's map comes with `counts` and `pad_offsets`, which `align` needs

    label = "map"

    def __post_init__(self) -> None:
        for name, value, least, most in ("num_out_tokens", self.rows, 0, MAX_DIM), ("align_size", self.align, 1, 2**16):
            if not (isinstance(value, Integral) and least <= value <= most):
                raise ValueError(f"{name} is {value}; accepted: an integer from {least} to {most}")
        if self.align > 1 and not self.counted:
            raise ValueError(f"align is {self.align}; accepted without counted: 1")


@dataclass(frozen=True)
class Move:
    form: str = "mask"
    mark: bool = False

    def __post_init__(self) -> None:
        if self.form not in FORMS:
            raise ValueError(f"map_type is {self.form!r}; accepted: {', '.join(FORMS)}")

    @property
    def label(self) -> str:
        return self.form

    def sizes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """How many tokens a map of this shape has, and how many routes each may have."""
        return (shape[0], shape[1] // 2) if self.form == "mask" else (shape[1], shape[0])
