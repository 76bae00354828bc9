"""The blocks of a transformer layer, on arrays of any leading dimensions.

Under a recipe, each is one `chain`. Where a chain cannot serve (no quantizers, `backward_override`, a mixture of
formats, an activation that the kernels lack), the block is composed of the plain functions.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from tek.jax import chain, rope
from tek.jax.activation import ActivationType, activation, kernel_of, parts_of
from tek.jax.cpp_extensions import CollectiveOpSet, noop_collective_op_set
from tek.jax.dense import checked_quantizers, dense
from tek.jax.layernorm import Normalization, normalize
from tek.jax.linear import Layer, dtypes_of, fold, sharing
from tek.jax.overlap import overlap_of
from tek.jax.placement import Tokens, constrain, on_any_mesh, product_spec, spec_of
from tek.jax.quantize.quantizer import QuantizerSet, noop_quantizer_set
from tek.jax.quantize.reuse import mirrored
from tek.jax.quantize.tensor import LogicalAxes
from tek_kernels.rope import Rope

__all__ = ["Dense", "Tokens", "mlp", "norm_dense", "project", "qkv"]


class Dense(NamedTuple):
    kernel: jax.Array  # [inputs, *features]
    bias: jax.Array | None = None  # [*features]
    quantizer_set: QuantizerSet = noop_quantizer_set


def _checked(x: Any, layer: Dense, name: str = "kernel") -> Dense:
    kernel, bias = jnp.asarray(layer.kernel), None if layer.bias is None else jnp.asarray(layer.bias)
    if kernel.ndim < 2 or kernel.shape[:1] != x.shape[-1:]:
        raise ValueError(f"{name} has shape {kernel.shape}; accepted for an input of {x.shape}: [inputs, *features]")
    if bias is not None and bias.shape != kernel.shape[1:]:
        raise ValueError(f"the bias of {name} has shape {bias.shape}; accepted: {kernel.shape[1:]}")
    return Dense(kernel, bias, checked_quantizers(layer.quantizer_set, x=x, kernel=kernel, bias=bias))


def _fusible(*layers: Dense) -> bool:
    return all(layer.quantizer_set.is_uniform and not layer.quantizer_set.backward_override for layer in layers)


def _plain(x: jax.Array, layer: Dense, **options: Any) -> jax.Array:
    return dense(x, layer.kernel, layer.bias, ((-1,), (0,)), quantizer_set=layer.quantizer_set, **options)


def _wide(x: jax.Array, like: jax.Array, tokens: Tokens, names: LogicalAxes = None) -> jax.Array:
    return constrain(x, like.shape[:-1], like.ndim - 1, tokens.wide(like, names))


def _normed(x: jax.Array, norm: Normalization | None, tokens: Tokens) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The normalized x; that as the first GEMM takes it; and x."""
    normed, x = normalize(x, norm) if norm else (x, x)
    return normed, tokens.gathered(tokens.divided(normed)), x


def _chained(x: Any, norm: Any, layers: Sequence[Dense], more: dict[str, Any], **links: Any) -> dict[str, jax.Array]:
    """Fold the operands for a chain, and unfold its outputs."""
    sets, tokens, features = tuple(layer.quantizer_set for layer in layers), x.shape[:-1], layers[-1].kernel.shape[1:]
    m = fold(tokens, [member for q in sets for member in (q.x, q.dgrad)])
    operands = {"x": x.reshape(*m, x.shape[-1])} | more
    if norm:
        norm.check(x)
        operands |= {"gamma": norm.gamma, "beta": norm.beta}
    described, sources, overlaps = [], [x, norm], links.pop("overlaps", (None, None))
    for prefix, (kernel, bias, q), overlap in zip(("", "second_"), layers, overlaps, strict=False):
        k, n = kernel.shape[:1], fold(kernel.shape[1:], (q.kernel, q.dgrad))
        axes = sharing(sources), sharing(kernel), sharing(x, norm, layers, more)
        described.append(Layer(m, k, n, dtypes_of(x, kernel, bias), axes, overlap=overlap))
        operands |= {
            f"{prefix}kernel": kernel.reshape(k + n),
            f"{prefix}bias": None if bias is None else bias.reshape(n),
        }
        sources += kernel, bias
    if more.get("residual") is not None:
        operands["residual"] = more["residual"].reshape(m + n)
    links |= {"second": described[1] if described[1:] else None, "keep_normed": bool(norm and links.get("keep_normed"))}
    outputs = chain.apply(chain.Chain(described[0], norm and norm.norm, tokens=tokens, **links), operands, sets)
    shapes = {"y": tokens + features, "normed": x.shape, "x": x.shape}
    return {"normed": x} | {name: y.reshape(shapes.get(name, y.shape)) for name, y in outputs.items()}


def norm_dense(
    x: jax.Array, norm: Normalization | None, layer: Dense, tokens: Tokens, keep_normed: bool = False
) -> tuple[jax.Array, jax.Array | None]:
    """norm(x) · kernel + bias, and norm(x) if it is kept."""

    def block(x: jax.Array, norm: Any, layer: Dense) -> tuple[jax.Array, Any]:
        x = tokens.divided(x)
        if _fusible(layer):
            outputs = _chained(x, norm, [layer], {}, keep_normed=keep_normed, wide=tokens.wide(x))
            return outputs["y"], outputs["normed"] if keep_normed else None
        normed, gathered, _ = _normed(x, norm, tokens)
        return _wide(_plain(gathered, layer), x, tokens), normed if keep_normed else None

    layer = _checked(x, layer)
    specs = product_spec(spec_of(x)[:-1], spec_of(layer.kernel)[1:], True), spec_of(x) if keep_normed else None
    return on_any_mesh(block, specs, x, norm, layer)


def _joined(parts: Sequence[Any], groups: int) -> Any:
    """For each KV group, its query heads, then its key, then its value: so a mesh divides the result by groups."""
    if parts[0] is None:
        return None
    lead = parts[0].shape[:-2]
    return jnp.concatenate([part.reshape(*lead, groups, -1) for part in parts], -1).reshape(*lead, -1)


def qkv(
    x: jax.Array,
    norm: Normalization | None,
    layers: Sequence[Dense],
    tokens: Tokens,
    freqs: Any = None,
    interleaved: bool = False,
    keep_normed: bool = False,
) -> tuple[Any, ...]:
    """Queries, keys and values by one GEMM, then RoPE; norm(x) if it is kept; and x, to use as the residual.

    The three kernels are [inputs, heads or groups, width]. The first quantizer set serves, and the others follow it.
    """
    leader, *others = {id(layer.quantizer_set): layer.quantizer_set for layer in layers}.values()
    sets = mirrored(leader, others), noop_quantizer_set, noop_quantizer_set
    layers = [_checked(x, layer._replace(quantizer_set=q)) for layer, q in zip(layers, sets, strict=True)]
    (heads, width), groups = layers[0].kernel.shape[1:], layers[1].kernel.shape[1]
    form = "bshd" if tokens.batch_first else "sbhd"
    options = Rope(heads, width, groups, layers[2].kernel.shape[2], True, form, interleaved)

    def block(x: jax.Array, norm: Any, layers: list[Dense], freqs: Any) -> tuple[Any, ...]:
        kernels, biases, sets = zip(*layers, strict=True)
        x, layer = tokens.divided(x), Dense(_joined(kernels, groups), _joined(biases, groups), sets[0])
        if _fusible(layer):
            links = {"rope": options, "keep_normed": keep_normed, "keep_input": True, "wide": tokens.wide(x)}
            outputs = _chained(x, norm, [layer], {"freqs": freqs}, **links)
        else:
            normed, gathered, x = _normed(x, norm, tokens)
            outputs = rope.split(options, _wide(_plain(gathered, layer), x, tokens), freqs) | {"normed": normed, "x": x}
        return *(outputs[name] for name in "qkv"), outputs["normed"] if keep_normed else None, outputs["x"]

    freqs = None if freqs is None else lax.stop_gradient(jnp.asarray(freqs, jnp.float32))
    specs = [product_spec(spec_of(x)[:-1], spec_of(layer.kernel)[1:], True) for layer in layers]
    return on_any_mesh(block, (*specs, spec_of(x) if keep_normed else None, spec_of(x)), x, norm, layers, freqs)


def project(x: jax.Array, layer: Dense, tokens: Tokens, residual: jax.Array | None = None) -> jax.Array:
    """x · kernel + bias + residual, at the end of a block: tensor parallelism divides the features of x."""

    def block(x: jax.Array, layer: Dense, residual: Any) -> jax.Array:
        x = _wide(x, x, tokens)
        if _fusible(layer) and (residual is None or residual.dtype == x.dtype):
            return tokens.divided(_chained(x, None, [layer], {"residual": residual})["y"])
        y = tokens.divided(_plain(x, layer))
        return y if residual is None else y + residual

    layer = _checked(x, layer)
    spec = product_spec(spec_of(x)[:-1], spec_of(layer.kernel)[1:]) if residual is None else spec_of(residual)
    return on_any_mesh(block, spec, x, layer, residual)


def mlp(
    x: jax.Array,
    norm: Normalization | None,
    first: Dense,
    second: Dense,
    activation_type: ActivationType,
    act_params: Mapping[str, float] | None,
    tokens: Tokens,
    *,
    hidden_axes: LogicalAxes = None,
    add_input: bool = False,
    keep_normed: bool = False,
    names: tuple[str, str] = ("ffn1", "ffn2"),
    collectives: Sequence[CollectiveOpSet] = (noop_collective_op_set,) * 2,
) -> tuple[jax.Array, jax.Array | None]:
    """The MLP of norm(x), plus x if `add_input`; and norm(x) if it is kept. `names` are those of the two products."""
    parts = parts_of(activation_type)
    kind, first = kernel_of(parts, act_params), _checked(x, first, "the first kernel")
    if first.kernel.shape[1:-1] != (len(parts),):
        raise ValueError(f"the first kernel has shape {first.kernel.shape}; accepted: [inputs, {len(parts)}, features]")
    activated = jax.ShapeDtypeStruct((*x.shape[:-1], first.kernel.shape[-1]), x.dtype)
    second = _checked(activated, second, "the second kernel")
    if first.bias is not None and x.dtype == jnp.float32 and first.quantizer_set.is_uniform:
        # As in PyTorch, and TE's FP8 GEMM. The next cast would turn any difference into other codes.
        first = first._replace(bias=first.bias + lax.stop_gradient(lax.reduce_precision(first.bias, 8, 7) - first.bias))

    def block(x: jax.Array, norm: Any, first: Dense, second: Dense) -> tuple[jax.Array, Any]:
        overlaps = [overlap_of(ops, x.shape[:-1], tokens.batch_first) for ops in collectives]
        x = tokens.divided(x)
        if kind and _fusible(first, second):
            if not kind.gated:
                first = first._replace(kernel=first.kernel[:, 0], bias=None if first.bias is None else first.bias[0])
            links = {"activation": kind, "add_input": add_input, "keep_normed": keep_normed, "name": names[0]}
            outputs = _chained(
                x, norm, [first, second], {}, wide=tokens.wide(x, hidden_axes), overlaps=overlaps, **links
            )
            y, normed = checkpoint_name(tokens.divided(outputs["y"]), names[1]), outputs["normed"]
        else:
            normed, gathered, x = _normed(x, norm, tokens)
            options = [
                {"collective_op_set": ops, "transpose_batch_sequence": not tokens.batch_first} for ops in collectives
            ]
            hidden = _plain(normed if overlaps[0] else gathered, first, **options[0])
            hidden = checkpoint_name(_wide(hidden, x, tokens, hidden_axes), names[0])
            hidden = _wide(activation(hidden, parts, act_params=act_params), x, tokens, hidden_axes)
            y = checkpoint_name(tokens.divided(_plain(hidden, second, **options[1])), names[1])
            y = y + x if add_input else y
        return y, normed if keep_normed else None

    specs = product_spec(spec_of(x)[:-1], spec_of(second.kernel)[1:]), spec_of(x) if keep_normed else None
    return on_any_mesh(block, specs, x, norm, first, second)
