"""The experts' linear layer under one custom gradient, alone or with an activation and a second layer after it.

Rows lie in consecutive groups, whose sizes stay on the device. Between two layers, a matrix that only a GEMM reads is
never written down unquantized.
"""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import custom_vjp_primal_tree_values

from tek.jax import cuda, manual
from tek.jax.autodiff import first_order, or_zeros
from tek.jax.gemm import Copy, copy_of
from tek.jax.linear import dtypes_of, next_states, sharing
from tek.jax.quantize.grouped import slots_of, values_of
from tek.jax.quantize.quantizer import Quantizer, QuantizerSet, Rounding, Source
from tek.jax.runner import Results, run
from tek.jax.sharding import axis_names, get_mesh_axis_size, global_mesh_resource
from tek_kernels.activation import Activation
from tek_kernels.grouped_gemm import GROUPED_GEMM, GroupedGemm
from tek_kernels.grouped_quantize import GROUPED_SUM, SCALED_ACTIVATION, GroupedSum, ScaledActivate
from tek_kernels.grouped_quantize.layout import capacity
from tek_kernels.quantize import Output

#: `x`, `kernel` and those of `bias`, `probs`, `second_kernel` and `second_bias` in use.
Operands = dict[str, jax.Array]
Sets = tuple[QuantizerSet, ...]


def regrouped(quantizers: QuantizerSet, groups: int) -> QuantizerSet:
    """The set as a shard sees it, which holds the state of its own groups."""
    members = {role: getattr(quantizers, role) for role in ("x", "kernel", "dgrad")}
    changed: dict[str, Any] = {
        role: replace(q, n_groups=groups) for role, q in members.items() if isinstance(q, Quantizer)
    }
    return replace(quantizers, **changed)


def _rounded(function: Rounding, x: jax.Array, side: str, sizes: jax.Array | None) -> jax.Array:
    """A user's function sees each kernel alone, and ragged groups as one matrix in which no block spans two."""
    if sizes is None:
        return jax.vmap(function)(x) if side == "row" else jax.vmap(function)(x.mT).mT
    slots = slots_of(sizes, len(x))
    spread = jnp.zeros_like(x, shape=(capacity(len(x), len(sizes)), x.shape[1])).at[slots].set(x, mode="drop")
    return (function(spread) if side == "row" else function(spread.T).T).at[slots].get(mode="fill", fill_value=0)


class Layer(NamedTuple):
    """y[M, N] = x[M, K] · kernel[G, K, N] + bias[G, N]: what the backward pass must know of operands that it drops."""

    groups: int
    m: int
    k: int
    n: int
    dtypes: tuple[str, str, str, str]  # of x, the kernel, the bias ("" if there is none) and y
    axes: tuple[tuple[str, ...], ...]  # the manual mesh axes that share the amaxes of x, the kernel and the gradient
    transposed: bool = False  # the kernel is [G, N, K]
    tf32: bool = False

    @property
    def sides(self) -> tuple[str, str]:
        """The kernel's copies whose blocks run along K, and along N."""
        return ("row", "col") if self.transposed else ("col", "row")

    def cast(self, quantizer: Any, role: int, x: Any, sizes: Any, sides: tuple[str, ...], native: bool) -> Results:
        """The copies of x, the kernel or the gradient, and the last one's `dbias`. Unless `native`, they are values."""
        dbias, dtype = self.dtypes[2] if role == 2 else "", self.dtypes[0]
        groups = {} if sizes is None else {"splits": sizes}
        if native:
            return quantizer._copies(x, 0, sides, self.axes[role], dbias, groups=groups)
        results = Results()
        if isinstance(x, Source):
            results = run(x.op, x.options(Output(dbias=dbias)), **x.inputs)
            x = results.pop("out")
        elif dbias:
            results = run(GROUPED_SUM, GroupedSum(dbias), x=x, splits=sizes)
        if isinstance(quantizer, Quantizer):
            copies = quantizer._copies(x, 0, sides, self.axes[role], groups=groups)
            results |= {"amax": copies["amax"]} if "amax" in copies else {}
            values = {
                side: values_of(quantizer.spec, side, copy_of(copies, side), x.shape, sizes, dtype) for side in sides
            }
        else:
            values = {side: _rounded(quantizer, x, side, sizes) if quantizer else x for side in sides}
        return results | {f"{side}_data": own.astype(dtype) for side, own in values.items()}

    def multiply(self, q: QuantizerSet, step: int, a: Copy, b: Copy, sizes: jax.Array, bias: Any = None) -> jax.Array:
        """The GEMM of the forward pass, the input's gradient or the kernel's, for `step` 0, 1 or 2."""
        members = [(q.x, q.kernel), (q.dgrad, q.kernel), (q.dgrad, q.x) if self.transposed else (q.x, q.dgrad)][step]
        native = "scale" in a
        left, right = (member.spec if native else self.dtypes[0] for member in members)
        form = (("forward", "dgrad", "wgrad") if self.transposed else ("dgrad", "forward", "wgrad"))[step]
        n, k = (self.n, self.k) if self.transposed else (self.k, self.n)
        dtype, fast = self.dtypes[(3, 0, 1)[step]], q.fast[step] if native else self.tf32
        options = GroupedGemm(
            form, left, right, self.groups, self.m, n, k, dtype, fast, programs=cuda.multiprocessors()
        )
        inputs = {f"{side}_{name}": x for side, copy in (("a", a), ("b", b)) for name, x in copy.items()}
        return run(GROUPED_GEMM, options, splits=sizes, bias=bias, **inputs)["out"]

    def _overridden(self, q: QuantizerSet, member: Any, copy: Copy, side: str, x: jax.Array, sizes: Any) -> Copy:
        """What the backward pass reads in place of a quantized copy."""
        if q.backward_override == "high_precision":
            return {"data": x.astype(self.dtypes[0])}
        return {"data": values_of(member.spec, side, copy, x.shape, sizes, self.dtypes[0])} if q.is_uniform else copy

    def forward(
        self, q: QuantizerSet, x: Any, kernel: jax.Array, bias: Any, sizes: jax.Array, dgrad: bool, wgrad: bool
    ) -> tuple[jax.Array, Any]:
        """y, and for the backward pass its two copies, each empty if its gradient is not wanted, and the amaxes."""
        (along_k, along_n), copies = self.sides, not q.backward_override
        if isinstance(x, Source) and not copies:
            x = run(x.op, x.options(Output()), **x.inputs)["out"]
        xs = self.cast(q.x, 0, x, sizes, ("row", "col")[: 1 + (wgrad and copies)], q.is_uniform)
        kernels = self.cast(q.kernel, 1, kernel, None, self.sides[: 1 + (dgrad and copies)], q.is_uniform)
        a, b = copy_of(xs, "row"), copy_of(kernels, along_k)
        kept = copy_of(xs, "col"), copy_of(kernels, along_n)
        if not copies:
            kept = (
                self._overridden(q, q.x, a, "row", x, sizes) if wgrad else {},
                self._overridden(q, q.kernel, b, along_k, kernel, None) if dgrad else {},
            )
        return self.multiply(q, 0, a, b, sizes, bias), (*kept, (xs.get("amax"), kernels.get("amax")))

    def backward(self, q: QuantizerSet, kept: Any, grad: Any, sizes: jax.Array) -> tuple[dict[str, Any], QuantizerSet]:
        """The gradients that are wanted, and the next state."""
        (x, kernel, amaxes), quantizer = kept, None if q.backward_override else q.dgrad
        sides = ("row",) * (bool(kernel) or not x) + ("col",) * bool(x)
        copies = self.cast(quantizer, 2, grad, sizes, sides, q.is_uniform and not q.backward_override)
        found = {"bias": copies.get("dbias"), "probs": copies.get("dprobs")}
        if kernel:
            found["x"] = self.multiply(q, 1, copy_of(copies, "row"), kernel, sizes)
        if x:
            a, b = (copy_of(copies, "col"), x)[:: 1 if self.transposed else -1]
            found["kernel"] = self.multiply(q, 2, a, b, sizes)
        return found, next_states(q, *amaxes, copies.get("amax"))


def layer_of(
    x: jax.Array,
    kernel: jax.Array,
    bias: Any,
    sizes: jax.Array,
    q: QuantizerSet,
    apart: Iterable[str],
    transposed: bool = False,
    dtype: Any = None,
    precision: Any = None,
) -> Layer:
    """Along the mesh axes `apart`, and the expert axis, shards hold different groups and so share no amax."""
    alone = {*apart, *axis_names(global_mesh_resource().ep_resource)}
    axes = tuple(
        tuple(name for name in sharing(*trees) if name not in alone and get_mesh_axis_size(name) > 1)
        for trees in ((x,), (kernel,), (x, kernel, bias, sizes, q))
    )
    k, n = kernel.shape[:0:-1] if transposed else kernel.shape[1:]
    default = jax.default_matmul_precision.value not in ("highest", "float32", "F32_F32_F32")
    allowed = default if precision is None else precision != jax.lax.Precision.HIGHEST
    tf32 = allowed and x.dtype == jnp.float32 and all(member is None for member in (q.x, q.kernel, q.dgrad))
    dtypes = dtypes_of(x, kernel, bias) + (jnp.dtype(x.dtype if dtype is None else dtype).name,)
    return Layer(len(kernel), len(x), k, n, dtypes, axes, transposed, tf32)


class Chain(NamedTuple):
    first: Layer
    activation: Activation | None = None  # times `probs`
    second: Layer | None = None


def apply(chain: Chain, operands: dict[str, Any], sizes: jax.Array, sets: Sets) -> jax.Array:
    operands = {name: x for name, x in operands.items() if x is not None}
    return _chain(chain, manual.vary(operands, manual.varying(operands, sizes, sets)), sizes, sets)


def _activation(chain: Chain, inputs: dict[str, Any]) -> Source:
    assert chain.activation is not None
    return Source(SCALED_ACTIVATION, functools.partial(ScaledActivate, chain.activation), inputs)


def _forward(chain: Chain, operands: Operands, sizes: jax.Array, sets: Sets, wanted: set[str]) -> tuple[jax.Array, Any]:
    weights = operands["kernel"], operands.get("bias")
    y, first = chain.first.forward(sets[0], operands["x"], *weights, sizes, "x" in wanted, "kernel" in wanted)
    if chain.second is None:
        return y, {"first": first}
    hidden = {"x": checkpoint_name(y, "ffn1"), "probs": operands.get("probs"), "splits": sizes}
    source, weights = _activation(chain, hidden), (operands["second_kernel"], operands.get("second_bias"))
    y, second = chain.second.forward(sets[1], source, *weights, sizes, "hidden" in wanted, "second_kernel" in wanted)
    return y, {"first": first, "hidden": hidden, "second": second}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chain(chain: Chain, operands: Operands, sizes: jax.Array, sets: Sets) -> jax.Array:
    return _forward(chain, operands, sizes, sets, set())[0]


def _forward_rule(chain: Chain, operands: dict[str, Any], sizes: Any, sets: Sets) -> tuple[jax.Array, Any]:
    wanted = {"hidden", *(name for name, x in operands.items() if x.perturbed)}
    operands, sizes, sets = custom_vjp_primal_tree_values((operands, sizes, sets))
    y, kept = _forward(chain, first_order(operands), sizes, sets, wanted)
    return y, (kept, sizes, sets, dict.fromkeys(operands))


def _backward_rule(chain: Chain, residuals: Any, upstream: Any) -> tuple[Any, None, Sets]:
    kept, sizes, sets, names = residuals
    grad: Any = or_zeros(upstream)
    later: dict[str, Any] = {}
    after: list[QuantizerSet] = []
    if chain.second:
        later, *after = chain.second.backward(sets[1], kept["second"], grad, sizes)
        grad = _activation(chain, kept["hidden"] | {"grad": later["x"]})
    found, state = chain.first.backward(sets[0], kept["first"], grad, sizes)
    found |= {f"second_{name}": x for name, x in later.items()}
    return {name: found.get(name) for name in names}, None, (state, *after)


_chain.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
