"""A quantized linear layer and what is fused to it, under one custom gradient.

A norm may come before it, and after it either RoPE or an activation and a second layer. Inside, a matrix that only a
GEMM reads is never written down unquantized.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.sharding import NamedSharding

from tek.jax import cuda, manual
from tek.jax.autodiff import first_order, given, or_zeros
from tek.jax.gemm import Copy, copy_of
from tek.jax.linear import Layer, next_states
from tek.jax.placement import constrain
from tek.jax.quantize.quantizer import QuantizerSet, Source
from tek.jax.runner import Results, run, run_on_tokens
from tek_kernels.activation import ACTIVATION, Activate, Activation
from tek_kernels.gated_gemm import GATED_GEMM, GatedGemm
from tek_kernels.gated_gemm.options import why_not
from tek_kernels.gated_gemm.plan import is_faster
from tek_kernels.norm import NORM, NORM_GRADIENT, Norm, Normalize, NormGradient
from tek_kernels.rope import ROPE_MERGE_CAST, ROPE_SPLIT, MergeCast, Rope
from tek_kernels.spec import QuantSpec

#: `x`, `kernel` and those of `gamma`, `beta`, `bias`, `freqs`, `second_kernel`, `second_bias` and `residual` in use.
Operands = dict[str, jax.Array]
Sets = tuple[QuantizerSet, ...]


class Chain(NamedTuple):
    first: Layer
    norm: Norm | None = None
    rope: Rope | None = None
    activation: Activation | None = None
    second: Layer | None = None
    keep_normed: bool = False  # give the normalized x too
    keep_input: bool = False  # give x too, whose gradient the norm's kernel then adds to its own
    add_input: bool = False  # to the result
    tokens: tuple[int, ...] = ()  # the dimensions of M, before any folding
    wide: NamedSharding | None = None  # of [*tokens, features] between the two layers
    name: str | None = None  # of the first layer's product, for `jax.checkpoint` policies


def apply(chain: Chain, operands: dict[str, Any], sets: Sets) -> Results:
    """`y`, or `q`, `k` and `v`; and `normed` and `x` if they are kept."""
    operands = {name: x for name, x in operands.items() if x is not None}
    return _chain(chain, manual.vary(operands, manual.varying(operands, sets)), sets)


def _constrained(chain: Chain, x: jax.Array) -> jax.Array:
    return constrain(x, chain.tokens, len(chain.first.m), chain.wide)


def _gated_gemm(chain: Chain, a: Copy, b: Copy, specs: tuple[QuantSpec, ...], hidden: Any = None) -> Source | None:
    """The GEMM, the activation and its cast as one op, where that beats the library. `hidden` means backward."""
    assert chain.activation is not None
    layer, backward, programs = chain.first, hidden is not None, cuda.multiprocessors()
    mesh = jax.sharding.get_abstract_mesh()
    devices = 1 if mesh.empty or mesh.manual_axes else mesh.size
    m, n, k = math.prod(layer.m), math.prod(b["data"].shape[:-1]), b["data"].shape[-1]
    if (
        any(spec.block for spec in specs)
        or (chain.second or layer if backward else layer).overlap
        or why_not(chain.activation, specs[0], specs[1], specs[2], layer.dtypes[0], backward)
        or a["data"].shape[:-1] != layer.m
        or n * (1 + backward) != math.prod(layer.n)
        or not is_faster(cuda.architecture(), programs * devices, m, n, k, backward, promoting=backward)
    ):
        return None
    options = functools.partial(GatedGemm, chain.activation, specs[0], specs[1], layer.dtypes[0], backward, programs)
    inputs = {f"{side}_{name}": x for side, copy in (("a", a), ("b", b)) for name, x in copy.items()}
    return Source(GATED_GEMM, options, inputs | {"x": hidden})


def _activate(chain: Chain, sets: Sets, x: Results, kernel: Results, bias: Any, wgrad: bool) -> tuple[Any, Results]:
    """The first layer's product, and the second layer's copies of its input."""
    (first, second), (q, after) = (chain.first, chain.second), sets
    assert second is not None and chain.activation is not None
    fusible = bias is None and q.fast[0]
    if fusible and (source := _gated_gemm(chain, *first.operands(x, kernel), (q.x.spec, q.kernel.spec, after.x.spec))):
        copies = second.cast_input(after, source, wgrad)
        # A policy that saves the product saves these too. Otherwise the GEMM would run again to make them.
        saved = {name: x for name, x in copies.items() if not name.startswith("row_")}
        saved["x"] = _constrained(chain, saved["x"])
        copies |= checkpoint_name(saved, chain.name) if chain.name else saved
        return copies["x"], copies
    hidden = _constrained(chain, first.multiply(q, x, kernel, bias))
    hidden = checkpoint_name(hidden, chain.name) if chain.name else hidden
    source = Source(ACTIVATION, functools.partial(Activate, chain.activation), {"x": hidden})
    return hidden, second.cast_input(after, source, wgrad)


def _tables(operands: Operands) -> Operands:
    return dict.fromkeys(("q_freqs", "k_freqs"), operands["freqs"]) if "freqs" in operands else {}


def _forward(chain: Chain, operands: Operands, sets: Sets, wanted: set[str]) -> tuple[Results, Any]:
    """The outputs, and what the backward pass reads to find the `wanted` gradients."""
    first, second, q = chain.first, chain.second, sets[0]
    source: Any = operands["x"]
    if chain.norm:
        inputs = {name: operands.get(name) for name in ("x", "gamma", "beta")}
        source = Source(NORM, functools.partial(Normalize, chain.norm), inputs)
    x = first.cast_input(q, source, "kernel" in wanted, plain=chain.keep_normed)
    kernel = first.cast_kernel(q, operands["kernel"], bool(wanted & {"x", "gamma", "beta"}))
    kept: dict[str, Any] = {"first": first.kept(x, kernel), "tables": _tables(operands)}
    if chain.norm:
        kept["norm"] = {"x": operands["x"], "gamma": operands["gamma"], "stats": x["stats"]}
    outputs = {"normed": x["out"]} if chain.keep_normed else {}
    outputs |= {"x": operands["x"]} if chain.keep_input else {}
    addend = operands["x"] if chain.add_input else operands.get("residual")
    if second:
        kept["hidden"], activated = _activate(chain, sets, x, kernel, operands.get("bias"), "second_kernel" in wanted)
        kernel = second.cast_kernel(sets[1], operands["second_kernel"], True)
        kept["second"] = second.kept(activated, kernel)
        return outputs | {"y": second.multiply(sets[1], activated, kernel, operands.get("second_bias"), addend)}, kept
    y = _constrained(chain, first.multiply(q, x, kernel, operands.get("bias"), addend))
    if chain.rope:
        return outputs | run(ROPE_SPLIT, chain.rope, qkv=y.reshape(*chain.tokens, *first.n), **kept["tables"]), kept
    return outputs | {"y": y}, kept


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chain(chain: Chain, operands: Operands, sets: Sets) -> Results:
    return _forward(chain, operands, sets, set())[0]


def _forward_rule(chain: Chain, operands: dict[str, Any], sets: Sets) -> tuple[Results, Any]:
    wanted = {name for name, x in operands.items() if x.perturbed}
    operands, sets = custom_vjp_primal_tree_values((operands, sets))
    outputs, kept = _forward(chain, first_order(operands), sets, wanted)
    return outputs, (kept, sets, dict.fromkeys(operands))


def _second_backward(chain: Chain, kept: Any, sets: Sets, grad: jax.Array) -> tuple[Source, dict[str, Any], Any]:
    """What makes the gradient of the first layer's product; the second layer's gradients; and its next state."""
    (x, kernel, amaxes), second, q = kept["second"], chain.second, sets[1]
    assert second is not None and chain.activation is not None
    copies = second.cast_gradient(q, grad, True, bool(x))
    found = {"second_kernel": second.kernel_gradient(q, copies, x) if x else None, "second_bias": copies.get("dbias")}
    specs = q.dgrad.spec, q.kernel.spec, sets[0].dgrad.spec
    source = (
        None if chain.first.dtypes[2] else _gated_gemm(chain, copy_of(copies, "row"), kernel, specs, kept["hidden"])
    )
    if source is None:
        inputs = {"x": kept["hidden"], "grad": _constrained(chain, second.input_gradient(q, copies, kernel))}
        source = Source(ACTIVATION, functools.partial(Activate, chain.activation), inputs)
    return source, found, next_states(q, *amaxes, copies.get("amax"))


def _backward_rule(chain: Chain, residuals: Any, upstream: dict[str, Any]) -> tuple[Any, Sets]:
    (kept, sets, names), first = residuals, chain.first
    (x, kernel, amaxes), q = kept["first"], sets[0]
    found: dict[str, Any] = {}
    source: Any
    grad = source = None if chain.rope else or_zeros(upstream["y"])
    after: list[QuantizerSet] = []
    if chain.rope:
        inputs = {name: or_zeros(upstream[name]) for name in "qkv"} | kept["tables"]
        source = Source(ROPE_MERGE_CAST, functools.partial(MergeCast, chain.rope), inputs)
    elif chain.second:
        source, found, *after = _second_backward(chain, kept, sets, source)
    copies = first.cast_gradient(q, source, bool(kernel), bool(x))
    found |= {
        "kernel": first.kernel_gradient(q, copies, x) if x else None,
        "bias": copies.get("dbias"),
        "residual": grad,
    }
    residual = grad if chain.add_input else given(upstream.get("x"))
    if kernel and chain.norm:
        dx = first.input_gradient(q, copies, kernel, given(upstream.get("normed")))
        inputs = kept["norm"] | {"grad": dx, "residual": residual}
        sums = run_on_tokens(NORM_GRADIENT, NormGradient(chain.norm), len(first.m), inputs)
        found |= {name.removeprefix("d"): value for name, value in sums.items()}
    elif kernel:
        found["x"] = first.input_gradient(q, copies, kernel, residual)
    return {name: found.get(name) for name in names}, (next_states(q, *amaxes, copies.get("amax")), *after)


_chain.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
