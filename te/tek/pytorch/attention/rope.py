"""Rotary position embedding, alone or fused with the split of a projection into queries, keys and values."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tek.pytorch.arrays import arrays_on
from tek.pytorch.casting import Source
from tek.pytorch.device import dense, dtype_name, resolve_device
from tek.pytorch.onnx import functional
from tek.pytorch.runner import Program, cached
from tek.pytorch.tensor.base import plain
from tek.pytorch.traced import Result, compilable
from tek_kernels.formats import FLOAT_MAX
from tek_kernels.plan import Array
from tek_kernels.rope import ROPE_MERGE, ROPE_MERGE_CAST, ROPE_SPLIT, MergeCast, Rope
from tek_kernels.rope.options import TENSOR_FORMATS

__all__ = ["RotaryPositionEmbedding", "apply_fused_qkv_rotary_pos_emb", "apply_rotary_pos_emb"]

#: The name, shape and device of each table that a rotation has.
_Tables = tuple[tuple[str, torch.Size, torch.device], ...]
_options = cached(Rope)
_FIELDS = tuple(Rope.__dataclass_fields__)


class RotaryPositionEmbedding(torch.nn.Module):
    """Builds the table of angles, position · rotary_base^(-2i/dim), as FP32 [max_seq_len, 1, 1, dim].

    Given both `seq_len_interpolation_factor` and `pretrained_max_position_embeddings`, positions are divided by the
    factor, or by more if the table would still outrun the pretrained length (arXiv:2306.15595).
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: int | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        rotary = int(dim * min(rotary_percent, 1.0))
        if rotary < 1:
            raise ValueError(f"dim is {dim} and rotary_percent is {rotary_percent}; accepted: a product of at least 1")
        if rotary_base <= 0:
            raise ValueError(f"rotary_base is {rotary_base}; accepted: a positive number")
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base, self.interleaved = rotary_base, interleaved
        exponents = torch.arange(0, rotary, 2, dtype=torch.float32, device=resolve_device(None)) / rotary
        self.register_buffer("inv_freq", 1.0 / rotary_base**exponents)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Casting a model leaves the frequencies in FP32: in BF16, position 8192 would be several radians off."""
        exact = self.inv_freq
        super()._apply(fn, recurse)
        if self.inv_freq.dtype is not exact.dtype:
            self.inv_freq = exact.to(self.inv_freq.device)
        return self

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        positions = torch.arange(max_seq_len, dtype=torch.float32, device=self.inv_freq.device) + offset
        factor, trained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and trained is not None:
            positions = positions * (1 / max(factor, max_seq_len / trained))
        angles = positions[:, None, None, None] * self.inv_freq.float()
        return angles.repeat_interleave(2, -1) if self.interleaved else torch.cat((angles, angles), -1)


def _table_arrays(tables: _Tables, device: torch.device) -> dict[str, Array]:
    arrays = {}
    for name, shape, where in tables:
        if where != device:
            raise ValueError(f"{name} is on {where}; accepted: {device}, like the tensor to rotate")
        if not name.endswith("freqs"):
            arrays[name] = Array(tuple(shape), "int32")
        elif len(shape) == 4 and shape[1:3] == (1, 1):
            arrays[name] = Array((shape[0], shape[3]), "float32")
        else:
            raise ValueError(f"{name} has shape {tuple(shape)}; accepted: [positions, 1, 1, rotated channels]")
    return arrays


def _part_arrays(options: Rope, shape: Sequence[int], dtype: torch.dtype) -> dict[str, Array]:
    lead = shape[: options.token_axes]
    return {name: Array((*lead, part.heads, part.width), dtype_name(dtype)) for name, part in options.parts.items()}


@cached
def _splitter(options: Rope, tables: _Tables, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Program:
    lead, row = shape[: options.token_axes], shape[options.token_axes :]
    packed = Array((*lead, row.numel()) if row else tuple(shape), dtype_name(dtype))
    return Program(ROPE_SPLIT, options, {"qkv": packed, **_table_arrays(tables, device)}, device)


@cached
def _merger(options: Rope, tables: _Tables, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Program:
    return Program(ROPE_MERGE, options, _part_arrays(options, shape, dtype) | _table_arrays(tables, device), device)


@cached
def _source(options: Rope, tables: _Tables, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Source:
    inputs = _part_arrays(options, shape, dtype) | _table_arrays(tables, device)
    return Source(ROPE_MERGE_CAST, functools.partial(MergeCast, options), inputs, device)


def _checked(name: str, x: Any) -> Tensor:
    x, angles = plain(x, name), name.endswith("freqs")
    if x.is_floating_point() != angles:
        raise TypeError(f"{name} is a tensor of {x.dtype}; accepted: a tensor of {'floats' if angles else 'integers'}")
    return x


def _table(name: str, x: Any) -> Tensor:
    """Angles as dense FP32, and indices as dense int32."""
    x, angles = _checked(name, x), name.endswith("freqs")
    dtype = torch.float32 if angles else torch.int32
    x = x if x.dtype is dtype else x.to(dtype)
    return dense(x) if angles else x.contiguous()


class QKVSplit:
    """Splits packed heads into dense q, k and v, and rotates those that have a table. Cheap enough to make per call.

    Calling it is differentiable. `split` and `merge` are its two directions, one launch each, outside autograd. They
    give no gradient to the tables, so they will not do if those are `learned`.
    """

    __slots__ = ("_key", "learned", "options", "tables")

    def __init__(
        self,
        options: Rope,
        q_freqs: Tensor | None = None,
        k_freqs: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        start_positions: Tensor | None = None,
    ) -> None:
        given = {"q_freqs": q_freqs, "k_freqs": k_freqs}
        if q_freqs is not None or k_freqs is not None:
            given["cu_seqlens"] = cu_seqlens if options.tensor_format == "thd" else None
            given["start_positions"] = start_positions
        tables = {name: _table(name, x) for name, x in given.items() if x is not None}
        self.options, self.tables = options, tuple(tables.values())
        self._key = tuple([(name, x.shape, x.device) for name, x in tables.items()])
        self.learned = any(x.requires_grad for x in self.tables)

    def split(self, qkv: Tensor) -> list[Tensor]:
        """q, k and v as [*tokens, heads, width], from [*tokens, ...] whose other axes hold one packed row."""
        return _splitter(self.options, self._key, qkv.shape, qkv.dtype, qkv.device).call(dense(qkv), *self.tables)

    def merge(self, *grads: Tensor) -> Tensor:
        """The gradient [*tokens, packed width], from gradients of the shapes and type that `split` gave."""
        dq = grads[0]
        return _merger(self.options, self._key, dq.shape, dq.dtype, dq.device).call(*map(dense, grads), *self.tables)[0]

    def source(self, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Source, tuple[Tensor, ...]]:
        """The merge and its inputs, for `Caster.produce` to quantize as the matrix [tokens, packed width]."""
        inputs = dense(dq), dense(dk), dense(dv), *self.tables
        return _source(self.options, self._key, dq.shape, dq.dtype, dq.device), inputs

    def __call__(self, qkv: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():
            if self.learned:
                return self._by_reference(qkv)
            if qkv.requires_grad:
                return _Split.apply(qkv, self)
        return tuple(self.split(qkv))

    def _by_reference(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """In torch's own operations, so that autograd reaches the tables."""
        arrays = _splitter(self.options, self._key, qkv.shape, qkv.dtype, qkv.device).plan.inputs
        inputs = {name: x.reshape(arrays[name].shape) for name, x in zip(arrays, (qkv, *self.tables), strict=True)}
        return tuple(
            x.contiguous() for x in ROPE_SPLIT.reference(arrays_on(qkv.device), self.options, **inputs).values()
        )


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, splitter: QKVSplit) -> tuple[Tensor, ...]:
        ctx.splitter, ctx.shape = splitter, qkv.shape
        ctx.save_for_backward(*splitter.tables)
        return tuple(splitter.split(qkv))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        _ = ctx.saved_tensors  # raises if a table has been changed in place
        grads = tuple(plain(grad, "the gradient") for grad in grads)
        merged = _Merge.apply(ctx.splitter, *grads) if torch.is_grad_enabled() else ctx.splitter.merge(*grads)
        return merged.view(ctx.shape), None


class _Merge(torch.autograd.Function):
    """The split is linear, so the two are each other's gradient, to any order."""

    @staticmethod
    def forward(ctx: Any, splitter: QKVSplit, *grads: Tensor) -> Tensor:
        ctx.splitter = splitter
        return splitter.merge(*grads)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.splitter(grad)


def _heads(name: str, x: Tensor, tensor_format: str) -> tuple[Tensor, int, int]:
    """x as a plain tensor, and its last two sizes."""
    x = plain(x, name)
    if dtype_name(x.dtype) not in FLOAT_MAX:
        raise TypeError(f"{name} has type {dtype_name(x.dtype)}; accepted: {', '.join(FLOAT_MAX)}")
    if tensor_format in TENSOR_FORMATS and x.dim() != len(tensor_format):
        raise ValueError(f"{name} has shape {tuple(x.shape)}; accepted: [{', '.join(tensor_format)}]")
    return x, x.shape[-2], x.shape[-1]


def _parts(qkv: Tensor, options: Mapping[str, Any], q_freqs: Any, k_freqs: Any, *_: Any) -> tuple[Result, ...]:
    lead, groups, width = qkv.shape[: len(options["tensor_format"]) - 2], options["groups"], options["width"]
    ends = [(options["heads"], width), (groups, width), (groups, options["value_width"] or width)]
    learned = getattr(q_freqs, "requires_grad", False) or getattr(k_freqs, "requires_grad", False)
    return (*[Result((*lead, *end), qkv.dtype, frees_input=not learned) for end in (ends if groups else ends[:1])],)


@compilable(_parts, lambda qkv, options, *tables: functional.split(Rope(**options), qkv, *tables))
def split_qkv(qkv: Tensor, options: Mapping[str, Any], *tables: Any) -> tuple[Tensor, ...]:
    """A `QKVSplit`, made and called. `options` are the fields of a `Rope`."""
    return QKVSplit(_options(**options), *tables)(qkv)


def fields_of(options: Rope) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _FIELDS}


def _fields(heads: int, width: int, groups: int, value_width: int, *rest: Any) -> dict[str, Any]:
    return dict(zip(_FIELDS, (heads, width, groups, value_width, bool(groups), *rest), strict=True))


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Rotate the first R channels of each head of `t` by the angles `freqs` [positions, 1, 1, R], in FP32.

    Channel i pairs with i + R/2, or with its neighbour if `interleaved`. `start_positions` shifts each sequence along
    the table. For thd, `cu_seqlens` bounds the whole sequences, of which a context-parallel rank holds chunks `cp_rank`
    and 2·`cp_size` - 1 - `cp_rank`. A position that only the device knows to be outside the table gives NaN.
    `fused` is a hint, and ignored.
    """
    t, heads, width = _heads("t", t, tensor_format)
    options = _fields(heads, width, 0, 0, tensor_format, bool(interleaved), cp_size, cp_rank)
    return split_qkv(t, options, _checked("freqs", freqs), None, cu_seqlens, start_positions)[0]


def apply_fused_qkv_rotary_pos_emb(
    qkv: Tensor,
    q_freqs: Tensor,
    k_freqs: Tensor,
    qkv_split_arg_list: Sequence[int],
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> tuple[Tensor, ...]:
    """Split qkv [..., groups, q + k + v] into dense q, k and v, and rotate the first two.

    `qkv_split_arg_list` is [q, k, v]: the width of all of a group's query heads, of its key, and of its value. The
    other arguments are those of `apply_rotary_pos_emb`.
    """
    qkv, groups, width = _heads("qkv", qkv, tensor_format)
    sizes = list(qkv_split_arg_list)
    if len(sizes) != 3 or min(sizes) < 1 or sum(sizes) != width or sizes[0] % sizes[1]:
        raise ValueError(
            f"qkv_split_arg_list is {sizes}; accepted: [q, k, v] that add up to {width}, with q a multiple of k"
        )
    q, k, v = sizes
    options = _fields(q // k * groups, k, groups, v, tensor_format, bool(interleaved), cp_size, cp_rank)
    return split_qkv(qkv, options, q_freqs, k_freqs, cu_seqlens, start_positions)
