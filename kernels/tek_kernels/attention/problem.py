"""The sizes of an attention call, checked, and its scores' expressions. Plans and references both start here."""

import math
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from tek_kernels.attention import expression as ex
from tek_kernels.attention.options import Attention
from tek_kernels.formats import FLOAT_MAX, ITEMSIZE
from tek_kernels.plan import Array

#: So that a position plus a window plus the diagonal's shift fits in 32 bits.
MAX_TOKENS = 2**29
GRADIENTS = {"dq": "q", "dk": "k", "dv": "v"}
_HEADS = ("q", "k", "v", "out", "dout", *GRADIENTS)


class Side(NamedTuple):
    """The queries, or the keys and values."""

    name: str  # "q" or "kv"
    format: str
    tokens: int  # of a whole packed array; otherwise the room for each sequence
    heads: int

    @property
    def packed(self) -> bool:
        return self.format == "thd"

    @property
    def tables(self) -> tuple[str, str, str]:
        """The inputs that may say where its sequences are."""
        return f"lengths_{self.name}", f"cu_seqlens_{self.name}", f"cu_seqlens_{self.name}_padded"


class Problem(NamedTuple):
    batch: int
    q: Side
    kv: Side
    qk_size: int
    v_size: int
    dtype: str
    tensors: dict[str, Array]  # those that expressions read, each with four dimensions
    out: Array
    lse: Array


def refuse(name: str, given: Array | None, accepted: str) -> NoReturn:
    got = f"{given.dtype}{list(given.shape)}" if given else "missing"
    raise ValueError(f"attention: {name} is {got}; accepted: {accepted}")


def _need(inputs: Mapping[str, Array], name: str, shape: tuple[int, ...], *dtypes: str) -> None:
    given = inputs.get(name)
    if given is None or given.shape != shape or given.dtype not in dtypes:
        refuse(name, given, f"{' or '.join(dtypes)}{list(shape)}")


def _side(inputs: Mapping[str, Array], name: str, layout: str) -> tuple[Side, int]:
    """A side, and how many sequences it has."""
    x = inputs.get(name[0])
    if x is None or len(x.shape) != (3 if layout == "thd" else 4) or x.dtype not in FLOAT_MAX or 0 in x.shape[-2:]:
        refuse(name[0], x, f"a {layout} array of {', '.join(FLOAT_MAX)} with heads that are not empty")
    if layout == "thd":
        offsets = inputs.get(f"cu_seqlens_{name}")
        if offsets is None or len(offsets.shape) != 1 or not offsets.shape[0]:
            refuse(f"cu_seqlens_{name}", offsets, "int32[sequences + 1] with the thd format")
        batch, tokens = offsets.shape[0] - 1, x.shape[0]
    elif layout == "paged":
        table = inputs.get("page_table")
        if table is None or len(table.shape) != 2 or table.dtype != "int32" or 0 in x.shape:
            refuse("page_table", table, "int32[batch, pages] with the paged format, and a cache that is not empty")
        batch, tokens = table.shape[0], table.shape[1] * x.shape[1]
    else:
        batch, tokens = x.shape[layout.index("b")], x.shape[layout.index("s")]
    if tokens > MAX_TOKENS:
        refuse(name[0], x, f"up to {MAX_TOKENS} tokens in a sequence or a packed array")
    side = Side(name, layout, tokens, x.shape[-2])
    for table_name, count in zip(side.tables, (batch, batch + 1, batch + 1), strict=True):
        if table_name in inputs:
            _need(inputs, table_name, (count,), "int32")
    return side, batch


def _tensors(options: Attention, inputs: Mapping[str, Array], batch: int, q: Side, kv: Side) -> dict[str, Array]:
    names = ex.tensors_of(options.score_mod) | ex.tensors_of(options.score_grad)
    tensors = {}
    for name in sorted(names | inputs.keys() & {"bias", "mask", "slopes"}):
        x = inputs.get(name)
        dtypes = {"bias": FLOAT_MAX, "slopes": FLOAT_MAX, "mask": ("bool",)}.get(name, ITEMSIZE)
        shape = () if x is None else (*x.shape, 1, 1) if name == "slopes" else x.shape
        shape = (1,) * (4 - len(shape)) + shape
        # How long packed and paged sequences are is not known here.
        open_ended = (False, False, q.packed, kv.format in ("thd", "paged"))
        full = zip(shape, (batch, q.heads, q.tokens, kv.tokens), open_ended, strict=False)
        fits = len(shape) == 4 and all(size in (1, whole) or (size and free) for size, whole, free in full)
        if x is None or x.dtype not in dtypes or not fits:
            target = [batch, q.heads] + [q.tokens, kv.tokens] * (name != "slopes")
            refuse(name, x, f"an array of {', '.join(dtypes)} that broadcasts to {target}")
        tensors[name] = Array(shape, x.dtype)
    return tensors


def problem_of(options: Attention, inputs: Mapping[str, Array], backward: bool) -> Problem:
    (q, batch), (kv, kv_batch) = _side(inputs, "q", options.q_format), _side(inputs, "kv", options.kv_format)
    (q_shape, dtype), k = inputs["q"], inputs["k"]
    if kv_batch != batch or q.heads % kv.heads or k.shape[-1] != q_shape[-1] or k.dtype != dtype:
        wanted = f"{dtype}, {batch} sequences, a number of heads that divides {q.heads}, and head size {q_shape[-1]}"
        refuse("k", k, f"{wanted} (it has {kv_batch} sequences)")
    v_size = max((*inputs.get("v", k).shape[-1:], 1))
    _need(inputs, "v", (*k.shape[:-1], v_size), dtype)
    tensors = _tensors(options, inputs, batch, q, kv)
    known = {"q", "k", "v", "sink", "seed", "origin", *tensors, *q.tables[: 2 + q.packed], *kv.tables[: 2 + kv.packed]}
    if kv.format == "paged":
        known.add("page_table")
    if "sink" in inputs:
        _need(inputs, "sink", (q.heads,), *FLOAT_MAX)
    if options.dropout or "seed" in inputs:
        _need(inputs, "seed", (2,), "int32")
    if "origin" in inputs:
        _need(inputs, "origin", (2,), "int32")
    if "band" in inputs:
        _need(inputs, "band", (max(batch, 1), 2), "int32")
        known.add("band")
    out = Array((*q_shape[:-1], v_size), dtype)
    lse = Array((q.tokens, q.heads) if q.packed else (batch, q.heads, q.tokens), "float32")
    if backward:
        _check_backward(options, inputs, {"out": out, "dout": out, "lse": lse}, tensors.get("bias"), kv)
        known |= {"out", "dout", "lse", *GRADIENTS}
    for name in sorted(inputs.keys() - known):
        refuse(name, inputs[name], "nothing, with these options")
    return Problem(batch, q, kv, q_shape[-1], v_size, dtype, tensors, out, lse)


def _check_backward(
    options: Attention, inputs: Mapping[str, Array], expected: dict[str, Array], bias: Array | None, kv: Side
) -> None:
    if kv.format == "paged":
        raise ValueError("attention: kv_format is 'paged'; accepted: 'bshd', 'sbhd' or 'thd' in the backward pass")
    if inputs.keys() & GRADIENTS.keys():
        expected |= {name: inputs[source] for name, source in GRADIENTS.items()}
    for name, array in expected.items():
        _need(inputs, name, *array)
    if options.bias_grad and (bias is None or (bias.shape[3] == 1 and kv.tokens > 1)):
        refuse("bias", bias, "an array with a column for each key, when its gradient is wanted")


def dbias_array(problem: Problem) -> Array:
    """A bias with one row gets a gradient for every sequence and head, so that many programs share the work."""
    shape, dtype = problem.tensors["bias"]
    return Array((problem.batch, problem.q.heads, 1, shape[3]), "float32") if shape[2] == 1 else Array(shape, dtype)


def score_steps(options: Attention, problem: Problem) -> tuple[tuple[ex.Step, ...], tuple[ex.Step, ...]]:
    """The steps from a scaled product to its score, and those back from the score's gradient. Empty if they are equal.

    The gradient of a bias is the second's result too, times `scale` if it is added before scaling.
    """
    biased, tensors = ex.SCORE, problem.tensors
    if "bias" in tensors:
        bias = ex.tensor("bias")
        biased += bias * options.scale_for(problem.qk_size) if options.pre_scale_bias else bias
    if "slopes" in tensors:
        distance = ex.ROW - ex.COLUMN + (ex.COLUMNS - ex.ROWS) if options.bottom_right else ex.ROW - ex.COLUMN
        biased -= ex.tensor("slopes") * ex.apply("abs", distance)
    modified = options.score_mod or ex.SCORE
    back = options.score_grad or ex.gradient(modified) or ex.constant(0.0)
    modified, back = (ex.substitute(expr, ex.SCORE, biased) for expr in (modified, back))
    if "mask" in tensors:
        modified = ex.apply("where", ex.tensor("mask"), -math.inf, modified)
    dtypes = {name: x.dtype for name, x in tensors.items()}
    return ex.lower(modified, dtypes) if modified != ex.SCORE else (), ex.lower(back, dtypes) if back != ex.GRAD else ()


def reads_in_place(name: str, array: Array, strides: tuple[int, ...], offset: int) -> bool:
    """Whether the kernels can use an input with these strides, that starts `offset` bytes after a multiple of 16."""
    steps = [stride for size, stride in zip(array.shape, strides, strict=True) if size > 1]
    if name in _HEADS:
        if not array.shape or (strides[-1] != 1 and array.shape[-1] > 1) or offset:
            return False
        whole = 16 // ITEMSIZE.get(array.dtype, 1)
        return array.shape[-1] % whole != 0 or all(step and step % whole == 0 for step in steps[:-1])
    if name in ("sink", "seed", "origin", "band", "page_table") or name.startswith(("lengths_", "cu_seqlens_")):
        return steps == [1] or not steps or strides == (array.shape[-1], 1)
    # Only an expression's tensors that vary by query and by key are read in vectors.
    return not offset or name in ("lse", "slopes") or len(strides) < 2 or 0 in strides[-2:] or 1 in array.shape[-2:]
