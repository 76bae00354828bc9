"""What a call of the grouped GEMM asks for."""

from dataclasses import dataclass

from tek_kernels.formats import FLOAT_MAX
from tek_kernels.grouped_quantize.layout import MAX_GROUPS, capacity, ragged_arrays, stacked_arrays
from tek_kernels.plan import MAX_DIM, Array
from tek_kernels.spec import QuantSpec

#: How an operand is quantized, or the type of one that is not.
Form = QuantSpec | str
#: For each form, the copies that a and b are.
SIDES = {"forward": ("row", "row"), "dgrad": ("row", "col"), "wgrad": ("col", "col")}
#: So that offsets within a tile, and the number of a group's tiles, fit in 32 bits.
MAX_SIDE = 2**22


def _family(form: Form) -> str:
    return form if isinstance(form, str) else form.scaling if form.block else "tensor"


def _label(form: Form) -> str:
    return form if isinstance(form, str) else form.label


@dataclass(frozen=True)
class GroupedGemm:
    """m, n and k are the layer's sizes, whatever the form. No kernel is specialized on them, nor on `groups`."""

    form: str
    a: Form
    b: Form
    groups: int
    m: int
    n: int
    k: int
    dtype: str  # of the result
    fast: bool = False  # sum per-tensor FP8 as the tensor cores do, not each 128 in FP32; multiply FP32 as TF32
    accumulate: bool = False
    programs: int = 132  # the GPU's multiprocessors

    def __post_init__(self) -> None:
        if self.form not in SIDES:
            raise ValueError(f"form is {self.form!r}; accepted: {', '.join(SIDES)}")
        for name, dtype in (("a", self.a), ("b", self.b), ("dtype", self.dtype)):
            if dtype not in FLOAT_MAX and (name == "dtype" or not isinstance(dtype, QuantSpec)):
                raise TypeError(f"{name} is {dtype!r}; accepted: {', '.join(FLOAT_MAX)}")
            if isinstance(dtype, QuantSpec) and not dtype.transposed:
                raise ValueError(f"{name} is {dtype.label}; accepted: a spec whose column copy is transposed")
        if _family(self.a) != _family(self.b):
            raise ValueError(f"a and b are {_label(self.a)} and {_label(self.b)}; accepted: one type or kind of scale")
        limits = {"groups": (1, MAX_GROUPS), "m": (0, MAX_DIM), "n": (0, MAX_SIDE), "k": (0, MAX_SIDE)}
        for name, (least, most) in (limits | {"programs": (1, MAX_SIDE)}).items():
            if not least <= getattr(self, name) <= most:
                raise ValueError(f"{name} is {getattr(self, name)}; accepted: {least} to {most}")
        if capacity(self.m, self.groups) > MAX_DIM:
            raise ValueError(f"m is {self.m}; accepted: up to {MAX_DIM}, less 127 for each group")

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's."""
        if self.form == "wgrad":
            return self.groups, self.n, self.k
        return self.m, self.n if self.form == "forward" else self.k

    @property
    def operands(self) -> dict[str, tuple[Form, str, tuple[int, ...]]]:
        """For a and b: how it is quantized, which copy it is, and of what shape."""
        x, g, w = (self.m, self.k), (self.m, self.n), (self.groups, self.n, self.k)
        a, b = {"forward": (x, w), "dgrad": (g, w), "wgrad": (g, x)}[self.form]
        return {"a": (self.a, SIDES[self.form][0], a), "b": (self.b, SIDES[self.form][1], b)}

    @property
    def label(self) -> str:
        return f"{self.form} {_label(self.a)} x {_label(self.b)}"


def operand_arrays(options: GroupedGemm) -> dict[str, Array]:
    """The inputs that hold a and b."""
    inputs: dict[str, Array] = {}
    for name, (form, side, shape) in options.operands.items():
        if isinstance(form, str):
            arrays = {"data": Array(shape, form)}
        else:
            arrays_of = stacked_arrays if len(shape) == 3 else ragged_arrays
            arrays = arrays_of(form, options.groups, shape[-2], shape[-1], side)
        inputs |= {f"{name}_{part}": array for part, array in arrays.items()}
    return inputs
