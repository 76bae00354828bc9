"""Where the heads lie in a packed row, and how tokens are numbered."""

from dataclasses import dataclass

from tek_kernels.quantize.options import Output

TENSOR_FORMATS = ("sbhd", "bshd", "thd")
#: The optional inputs, in the order that kernels take them.
TABLES = ("q_freqs", "k_freqs", "cu_seqlens", "start_positions")


@dataclass(frozen=True)
class Part:
    """The heads of q, k or v. In a packed row, they come in runs of `run`, `stride` apart, from column `first`."""

    heads: int
    width: int
    first: int
    run: int
    stride: int
    rotary: int = 0  # channels that are rotated: the plan takes it from the table


@dataclass(frozen=True)
class Rope:
    heads: int
    width: int  # of a query or key head
    groups: int = 0  # KV heads
    value_width: int = 0  # of a value head, if it is not `width`
    grouped: bool = False  # for each group its query heads, then k, then v; otherwise all q, all k, all v
    tensor_format: str = "sbhd"
    interleaved: bool = False
    cp_size: int = 1  # of each sequence's 2·cp_size chunks, a rank holds chunks cp_rank and 2·cp_size - 1 - cp_rank
    cp_rank: int = 0

    def __post_init__(self) -> None:
        for name, least in (("heads", 1), ("width", 1), ("groups", 0), ("value_width", 0), ("cp_size", 1)):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise ValueError(f"{name} is {value!r}; accepted: an integer of at least {least}")
        if self.grouped and (not self.groups or self.heads % self.groups):
            raise ValueError(f"groups is {self.groups}; accepted: a divisor of the {self.heads} heads")
        if self.tensor_format not in TENSOR_FORMATS:
            raise ValueError(f"tensor_format is {self.tensor_format!r}; accepted: {', '.join(TENSOR_FORMATS)}")
        if self.cp_rank not in range(self.cp_size):
            raise ValueError(f"cp_rank is {self.cp_rank!r}; accepted: 0 to {self.cp_size - 1}")

    @property
    def parts(self) -> dict[str, Part]:
        shapes = {"q": (self.heads, self.width)}
        if self.groups:
            shapes |= {"k": (self.groups, self.width), "v": (self.groups, self.value_width or self.width)}
        runs = self.groups if self.grouped else 1
        stride = sum(heads * width for heads, width in shapes.values()) // runs
        parts, first = {}, 0
        for name, (heads, width) in shapes.items():
            parts[name] = Part(heads, width, first, heads // runs, stride)
            first += heads // runs * width
        return parts

    @property
    def packed_width(self) -> int:
        return sum(part.heads * part.width for part in self.parts.values())

    @property
    def token_axes(self) -> int:
        return 1 if self.tensor_format == "thd" else 2

    @property
    def label(self) -> str:
        return self.tensor_format + "-interleaved" * self.interleaved


@dataclass(frozen=True)
class MergeCast:
    rope: Rope
    output: Output

    @property
    def label(self) -> str:
        return f"{self.rope.label} {self.output.label}"
