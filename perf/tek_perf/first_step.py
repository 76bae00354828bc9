"""A model's first training step, in a process of its own, for `tek warm`.

python -m tek_perf.first_step REQUEST REPLY reads a pickled `Request` and writes a pickled `Reply`.
"""

import contextlib
import pickle
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from tek.common import recipe as recipes
from tek_kernels import compiler
from tek_kernels.compiler import Binary, Variant
from tek_perf.shapes import RECIPES, Layer, Model

#: Flax spells a gated activation as a pair.
_GATED = {"geglu": "gelu", "qgeglu": "quick_gelu", "reglu": "relu", "sreglu": "squared_relu", "swiglu": "silu"}
_FLAX_ACTIVATIONS = {name: (first, "linear") for name, first in (_GATED | {"glu": "sigmoid"}).items()} | {
    "qgelu": ("quick_gelu",),
    "srelu": ("squared_relu",),
    "clamped_swiglu": ("clamped_silu", "clamped_linear"),
}


class Request(NamedTuple):
    framework: str
    model: Model
    recipes: tuple[str, ...]
    #: "list" only finds the kernels. "check" compiles or loads them. "time" stops when the first step has run.
    purpose: str


class Reply(NamedTuple):
    #: Those that the step needs, if it was only listed.
    variants: tuple[Variant, ...] = ()
    #: How many kernels were not in the cache.
    compiled: int = 0
    #: From building the model to the end of the last step. Imports and opening the GPU are left out.
    seconds: float = 0.0
    #: Why the framework cannot use a GPU.
    absent: str = ""


def _recipe(name: str) -> Any:
    return getattr(recipes, RECIPES[name])() if RECIPES[name] else None


class PyTorch:
    def __init__(self, request: Request) -> None:
        import torch

        from tek.pytorch.cuda.driver import Kernel

        self.on_gpu, self._request = torch.cuda.is_available(), request
        if request.purpose == "list":  # the outputs then hold whatever their memory held
            mock.patch.multiple(Kernel, __init__=lambda *_: None, launch=lambda *_: None).start()
            mock.patch.object(Kernel, "pointers", (), create=True).start()
        torch.zeros(1, device="cuda" if self.on_gpu else "cpu").item()

    def step(self, recipe: Any) -> None:
        """A short, ragged batch takes other kernels for attention and the MLP, and so do separate QKV weights."""
        sizes = self._request.model.layer
        self._step(recipe, sizes, True)
        if self._request.purpose != "time":
            short = sizes._replace(batch=2, sequence=33)
            for shape, fused in ((sizes, False), (short, True), (short, False)):
                self._step(recipe, shape, fused)

    def _step(self, recipe: Any, sizes: Layer, fused: bool) -> None:
        import torch

        import tek.pytorch as te
        from tek.pytorch.optimizers import FusedAdam

        model = self._request.model
        dtype, device = getattr(torch, model.dtype), "cuda" if self.on_gpu else "cpu"
        layer = te.TransformerLayer(
            *sizes[:4],
            hidden_dropout=model.dropout,
            attention_dropout=model.dropout,
            fuse_qkv_params=fused,
            bias=model.bias,
            normalization=model.normalization,
            activation=model.activation,
            attn_input_format=model.layout,
            params_dtype=dtype,
        )
        angles = te.RotaryPositionEmbedding(sizes.head_size)(sizes.sequence).to(device) if model.rope else None
        tokens = (sizes.batch, sizes.sequence)[:: 1 if model.layout == "bshd" else -1]
        x = torch.randn(*tokens, sizes.hidden, dtype=dtype, device=device, requires_grad=True)
        scope = {"enabled": recipe is not None, "recipe": recipe}
        with te.autocast(**scope):
            y = layer(x, rotary_pos_emb=angles)
        y.backward(torch.randn_like(y))
        if model.vocabulary:
            logits = torch.randn(2, 2, model.vocabulary, dtype=dtype, device=device, requires_grad=True)
            te.parallel_cross_entropy(logits, torch.zeros(2, 2, dtype=torch.int64, device=device)).sum().backward()
        FusedAdam(layer.parameters(), master_weights=dtype is not torch.float32).step()
        if self._request.purpose != "time":
            FusedAdam(layer.parameters()).step()
            with torch.no_grad(), te.autocast(**scope):
                layer.eval()(x, rotary_pos_emb=angles)
        x.grad.sum().item()  # type: ignore[union-attr]


class Jax:
    def __init__(self, request: Request) -> None:
        import tek.jax.flax  # noqa: F401  (so that importing is not timed)
        from tek.jax.cuda import architecture

        self.on_gpu, self._request = bool(architecture()), request

    def _layer(self) -> Any:
        from tek.jax.flax import TransformerLayer

        model = self._request.model
        return TransformerLayer(
            *model.layer[:4],
            layernorm_type=model.normalization.lower(),
            hidden_dropout=model.dropout,
            attention_dropout=model.dropout,
            mlp_activations=_FLAX_ACTIVATIONS.get(model.activation, (model.activation,)),
            use_bias=model.bias,
            enable_relative_embedding=False,
            enable_rotary_pos_emb=model.rope,
            transpose_batch_sequence=model.layout == "sbhd",
            dtype=model.dtype,
        )

    def step(self, recipe: Any) -> None:
        """The kernels are compiled as a program is lowered, so only timing needs XLA."""
        import jax

        import tek.jax as te

        (sizes, dtype, *_), layer, key = self._request.model, self._layer(), jax.random.key(0)
        tokens = (sizes.batch, sizes.sequence)[:: -1 if layer.transpose_batch_sequence else 1]
        x, rngs = jax.ShapeDtypeStruct((*tokens, sizes.hidden), dtype), dict.fromkeys(("dropout", "sr_rng"), key)

        def train(variables: Any, x: Any) -> Any:
            y, backward = jax.vjp(lambda *given: layer.apply(*given, rngs=rngs), variables, x)
            return backward(y)

        with te.autocast(enabled=recipe is not None, recipe=recipe):
            start = jax.jit(lambda x: layer.init(rngs | {"params": key}, x))
            if self._request.purpose == "time":
                values = jax.random.normal(key, x.shape, dtype)
                jax.block_until_ready(jax.jit(train)(start(values), values))
                return
            variables = start.trace(x).lower(lowering_platforms=("cuda",)).out_info
            for function in (train, lambda *given: layer.apply(*given, deterministic=True, rngs=rngs)):
                jax.jit(function).trace(variables, x).lower(lowering_platforms=("cuda",))


@contextlib.contextmanager
def _listing(found: list[Variant]) -> Iterator[None]:
    """Note each kernel that is asked for, and give an empty one in its place."""

    def note(variant: Variant) -> Binary:
        found.append(variant)
        return Binary("unbuilt", (), 0, variant.warps, 0, "", b"", 0)

    with mock.patch.object(compiler, "compile_variant", note):
        yield


def serve(request: Request) -> Reply:
    import triton

    framework = PyTorch(request) if request.framework == "pytorch" else Jax(request)
    if not framework.on_gpu:
        return Reply(absent=f"{request.framework} sees no GPU")
    variants: list[Variant] = []
    hits: list[bool] = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    started = time.perf_counter()
    with _listing(variants) if request.purpose == "list" else contextlib.nullcontext():
        for name in request.recipes:
            framework.step(_recipe(name))
    return Reply(tuple(dict.fromkeys(variants)), hits.count(False), time.perf_counter() - started)


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(tuple(serve(pickle.loads(Path(sys.argv[1]).read_bytes())))))
