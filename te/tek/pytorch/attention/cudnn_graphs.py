"""cuDNN's attention graphs, built through `nvidia-cudnn-frontend` and kept for reuse.

cuDNN orders every tensor as [batch, heads, sequence, width]. The strides say how it really lies in memory.
"""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tek.pytorch.attention.problem import Unsupported
from tek.pytorch.capture import capture
from tek.pytorch.compiled.recorder import recorder
from tek.pytorch.device import allocator, raw_stream

#: The oldest that has been checked. The frontend itself refuses the cases that a release is known to get wrong.
_OLDEST = 91400
#: In the order of the rows of a table of ragged offsets: four for the queries' side, then four for the keys'.
RAGGED = "q", "out", "lse", "dq", "k", "v", "dk", "dv"
Strides = tuple[int, int, int]


class Spec(NamedTuple):
    """All that a graph depends on. With `tokens` the sequences are packed, and the counts are upper bounds."""

    device: torch.device
    dtype: torch.dtype
    layout: str
    batch: int
    heads: tuple[int, int]  # of the queries, and of the keys and values
    seqlens: tuple[int, int]
    widths: tuple[int, int]  # of the queries and keys, and of the values
    strides: tuple[Strides, Strides, Strides]  # of q, k and v
    scale: float
    window: tuple[int, int]
    bottom_right: bool
    dropout: float = 0.0
    padded: bool = False
    sink: bool = False
    tokens: tuple[int, int] | None = None
    parts: tuple[int, int] = 1, 1  # the graph takes one of this many equal slices of the batch, and of the heads

    def whole_dims(self, name: str) -> tuple[int, int, int, int]:
        side = name in RAGGED[4:]
        width = 1 if name == "lse" else self.widths[name in ("v", "dv", "out")]
        return self.batch, self.heads[side], self.seqlens[side], width

    def dims(self, name: str) -> tuple[int, int, int, int]:
        batch, heads, seqlen, width = self.whole_dims(name)
        return batch // self.parts[0], heads // self.parts[1], seqlen, width

    def starts_of(self, name: str) -> list[int]:
        """How many bytes into a tensor each part starts."""
        (batch, heads, *_), (batch_stride, head_stride, _) = self.dims(name), self.strides_of(name)
        size = 4 if name == "lse" else self.dtype.itemsize
        places = itertools.product(*map(range, self.parts))
        return [(i * batch * batch_stride + j * heads * head_stride) * size for i, j in places]

    def strides_of(self, name: str) -> Strides:
        """Whatever is not an input is dense in the layout."""
        if name in ("q", "k", "v"):
            return self.strides["qkv".index(name)]
        batch, heads, seqlen, width = self.whole_dims(name)
        if name == "lse" and not self.tokens:
            return heads * seqlen, seqlen, 1
        if self.layout == "sbhd":
            return heads * width, width, batch * heads * width
        return seqlen * heads * width, width, heads * width


@functools.cache
def frontend() -> tuple[Any, str]:
    """The module, or why it cannot be used."""
    try:
        import cudnn

        version = cudnn.backend_version()
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        return None, f"nvidia-cudnn-frontend cannot be loaded ({error})"
    return (cudnn, "") if version >= _OLDEST else (None, f"cuDNN {version} is older than {_OLDEST}")


class _Handles(threading.local):
    """A handle holds a stream, so threads cannot share one."""

    def __init__(self) -> None:
        self.by_device: dict[int, list[int]] = {}
        self.side_streams = functools.cache(lambda index: (torch.cuda.Stream(index), torch.cuda.Stream(index)))

    def current(self, index: int) -> int:
        return self.on(index, raw_stream(index))

    def on(self, index: int, stream: int) -> int:
        entry = self.by_device.get(index)
        if entry is None:
            entry = self.by_device[index] = [frontend()[0].create_handle(), -1]
        if entry[1] != stream:
            frontend()[0].set_stream(entry[0], stream)
            entry[1] = stream
        return entry[0]


_handles = _Handles()


class Graph:
    """Declare the tensors, add the attention node to `graph`, `build`, and then `run` on the current device."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self._index, self._uids = spec, spec.device.index, dict[str, int]()
        self.graph = frontend()[0].pygraph(
            io_data_type=self._type(spec.dtype),
            intermediate_data_type=self._type(torch.float32),
            compute_data_type=self._type(torch.float32),
            handle=_handles.current(self._index),
        )
        self._offsets: dict[str, Any] = {}
        self._starts: dict[int, list[int]] = {}

    @staticmethod
    def _type(dtype: torch.dtype) -> Any:
        names = {
            torch.float16: "HALF",
            torch.bfloat16: "BFLOAT16",
            torch.float32: "FLOAT",
            torch.int32: "INT32",
            torch.int64: "INT64",
        }
        return getattr(frontend()[0].data_type, names[dtype])

    def _uid(self, name: str) -> int:
        return self._uids.setdefault(name, len(self._uids) + 1)

    def vector(self, name: str, dtype: torch.dtype = torch.float32, length: int = 1, axis: int = 0) -> Any:
        dims = [length if i == axis else 1 for i in range(4)]
        strides = [length if i < axis else 1 for i in range(4)]
        return self.graph.tensor(dims, strides, self._type(dtype), name=name, uid=self._uid(name))

    def _ragged(self, tensor: Any, like: str) -> Any:
        if self.spec.tokens:
            if like not in self._offsets:
                self._offsets[like] = self.vector(f"offsets_{like}", torch.int64, self.spec.batch + 1)
            tensor.set_ragged_offset(self._offsets[like])
        return tensor

    def _declare(self, name: str, like: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        dims, strides = self.spec.dims(like), (*self.spec.strides_of(like), 1)
        self._starts[self._uid(name)] = self.spec.starts_of(like)
        if like == "lse" and self.spec.parts[1] > 1:  # a part is then one sequence, so its `lse` is dense
            strides = dims[1] * dims[2], *strides[1:]
        return dims, strides

    def input(self, name: str, like: str = "", dtype: torch.dtype | None = None) -> Any:
        like, kind = like or name, self._type(dtype or self.spec.dtype)
        dims, strides = self._declare(name, like)
        return self._ragged(self.graph.tensor(dims, strides, kind, name=name, uid=self._uid(name)), like)

    def output(self, tensor: Any, name: str, dtype: torch.dtype | None = None) -> None:
        dims, strides = self._declare(name, name)
        self._ragged(tensor, name).set_output(True).set_dim(dims).set_stride(strides).set_uid(self._uid(name))
        tensor.set_data_type(self._type(dtype or self.spec.dtype))

    def arguments(self) -> dict[str, Any]:
        """The scale, masks, dropout and sink, which the forward and backward nodes take alike."""
        spec, (left, right), corners = self.spec, self.spec.window, frontend()[0].diagonal_alignment
        given = {
            "attn_scale": spec.scale,
            "diagonal_alignment": corners.BOTTOM_RIGHT if spec.bottom_right else corners.TOP_LEFT,
            "diagonal_band_left_bound": None if left < 0 else left + 1,  # cuDNN counts the diagonal on this side
            "diagonal_band_right_bound": None if right < 0 else right,
        }
        if spec.padded:
            given |= {name: self.vector(name, torch.int32, spec.batch) for name in ("seq_len_q", "seq_len_kv")}
            given["use_padding_mask"] = True
        if spec.dropout:
            given["dropout"] = spec.dropout, self.vector("seed", torch.int64), self.vector("offset", torch.int64)
        if spec.sink:
            given["sink_token"] = self.vector("sink", length=spec.heads[0], axis=1)
        return given

    def build(self) -> "Graph":
        self.graph.build([frontend()[0].heur_mode.A])
        self._workspace = allocator((max(self.graph.get_workspace_size(), 16),), torch.uint8, self.spec.device)
        return self

    def run(self, tensors: dict[str, Tensor]) -> None:
        """There may be more tensors than the graph takes."""
        if capture.session:  # a CUDA graph must outlive our caches
            capture.session.kept.append(self)
        pack = {uid: tensors[name].data_ptr() for name, uid in self._uids.items()}
        if not recorder.active:
            return self._execute(pack)
        recorder.reads(tensors[name] for name in self._uids)
        uids = tuple(pack)
        recorder.launched(lambda _, addresses: self._execute(dict(zip(uids, addresses, strict=True))), pack.values())
        with recorder.paused():
            self._execute(pack)

    def _execute(self, pack: dict[int, int]) -> None:
        if self.spec.parts != (1, 1):
            return self._run_parts(pack)
        workspace = self._workspace()
        self.graph.execute(pack, workspace.data_ptr(), _handles.current(self._index))

    def _run_parts(self, pack: dict[int, int]) -> None:
        """Parts take turns on two streams, so that one's small kernels fill the SMs that another's last tiles leave."""
        main, sides = torch.cuda.current_stream(), _handles.side_streams(self._index)
        workspaces = self._workspace(), self._workspace()
        for side in sides:
            side.wait_stream(main)
        try:
            for part in range(self.spec.parts[0] * self.spec.parts[1]):
                moved = {uid: address + self._starts[uid][part] for uid, address in pack.items()}
                handle = _handles.on(self._index, sides[part % 2].cuda_stream)
                self.graph.execute(moved, workspaces[part % 2].data_ptr(), handle)
        finally:  # the buffers go back to the current stream
            for side in sides:
                main.wait_stream(side)


@functools.cache
def _on_device(steps: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(steps, device=device).view(2, 4, 1)


def token_steps(spec: Spec) -> Tensor:
    """int64 [2, 4, 1]: how many elements lie between one token and the next, for each of `RAGGED`."""
    return _on_device(tuple(spec.strides_of(name)[2] for name in RAGGED), spec.device)


def _kept(make: Callable[..., Graph]) -> Callable[..., Graph]:
    """Keep graphs and refusals alike: both take up to a second to reach."""

    @functools.lru_cache(maxsize=512)
    def attempt(spec: Spec, *more: Any) -> Graph | str:
        try:
            with torch.cuda.device(spec.device):
                return make(spec, *more).build()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # releases differ in what they raise, and in the arguments that they know
            return str(error).strip().partition("\n")[0] or type(error).__name__

    @functools.wraps(make)
    def graph(spec: Spec, *more: Any) -> Graph:
        if isinstance(result := attempt(spec, *more), str):
            raise Unsupported(result)
        return result

    return graph


@_kept
def forward(spec: Spec, with_lse: bool) -> Graph:
    g = Graph(spec)
    out, lse = g.graph.sdpa(g.input("q"), g.input("k"), g.input("v"), generate_stats=with_lse, **g.arguments())
    g.output(out, "out")
    if with_lse:
        g.output(lse, "lse", torch.float32)
    return g


@_kept
def backward(spec: Spec) -> Graph:
    g = Graph(spec)
    arguments = g.arguments()
    if spec.tokens:
        arguments |= {"max_total_seq_len_q": spec.tokens[0], "max_total_seq_len_kv": spec.tokens[1]}
    inputs = *map(g.input, ("q", "k", "v", "out")), g.input("dout", "out"), g.input("lse", dtype=torch.float32)
    for name, grad in zip(("dq", "dk", "dv"), g.graph.sdpa_backward(*inputs, **arguments), strict=True):
        g.output(grad, name)
    return g
