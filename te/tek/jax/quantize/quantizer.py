"""Quantizers: pytrees whose leaves are their state, and whose "gradient" through a layer is their next state."""

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from tek.common import scheme
from tek.common.recipe import DelayedScaling
from tek.jax import manual
from tek.jax.arrays import JAX
from tek.jax.checks import count, integers
from tek.jax.gemm import copy_of
from tek.jax.quantize.delayed import advance
from tek.jax.quantize.grouped import GroupedScaledTensor1x, grouped_tensor
from tek.jax.quantize.misc import QuantizeLayout
from tek.jax.quantize.scaling_modes import ScalingMode, Shape, scale_shapes, split_shape
from tek.jax.quantize.tensor import NoScaleTensor, ScaledTensor1x, ScaledTensor2x, View, static
from tek.jax.runner import Results, run_on_tokens
from tek_kernels.formats import FLOAT_MAX, FORMATS
from tek_kernels.grouped_quantize import GROUPED_AMAX, GROUPED_QUANTIZE
from tek_kernels.plan import Op
from tek_kernels.quantize import AMAX, QUANTIZE, Output, Quantize
from tek_kernels.spec import QuantSpec

_Class = TypeVar("_Class", bound=type)


def _pytree(cls: _Class) -> _Class:
    """Register a dataclass whose constructor checks its arguments, which the stand-ins that JAX builds would fail."""
    leaves = [f.name for f in fields(cls) if not f.metadata.get("static")]
    settings = [f.name for f in fields(cls) if f.metadata.get("static")]

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        keyed = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in leaves]
        return keyed, tuple(getattr(node, name) for name in settings)

    def unflatten(values: tuple[Any, ...], children: Any) -> Any:
        node: Any = object.__new__(cls)
        vars(node).update(zip((*settings, *leaves), (*values, *children), strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


class Source(NamedTuple):
    """An op that computes a matrix, and can write its quantized copies itself."""

    op: Op
    options: Callable[[Output], Any]
    inputs: dict[str, Any]


def as_seed(key: Any) -> jax.Array:
    """The two words that key stochastic rounding, from a JAX key or from integers."""
    key = jnp.asarray(key)
    words = jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key
    if words.dtype not in (jnp.int32, jnp.uint32) or words.shape not in ((2,), (4,)):
        given = f"{key.dtype}{list(key.shape)}"
        raise ValueError(f"stochastic_rounding_rng_state is {given}; accepted: one key, or 2 or 4 32-bit integers")
    words = JAX.bitcast(words, "int32")
    return words if len(words) == 2 else words[:2] ^ words[2:]


@_pytree
@dataclass(eq=False)
class Quantizer:
    """Casts by a mode with no scaling state. `spec` carries the options that the mode does not name.

    `data_layout` has a letter for each copy. The row copy's is "N"; the column copy's is "T" if it is transposed.
    With `n_groups`, it casts that many groups at once, each as a tensor of its own.
    """

    q_dtype: Any = static()
    scaling_mode: ScalingMode = static()
    q_layout: QuantizeLayout = static()
    data_layout: str = static()
    checkpoint_name: str | None = static(default=None)
    _: KW_ONLY
    spec: QuantSpec = static(default=None)
    stochastic_rounding_rng_state: jax.Array | None = None
    n_groups: int | None = static(default=None)

    def __post_init__(self) -> None:
        mode = self.scaling_mode
        if not isinstance(mode, ScalingMode) or mode.spec is None:
            raise ValueError(f"scaling_mode is {mode!r}; accepted: a ScalingMode other than NO_SCALING")
        if (mode is ScalingMode.DELAYED_TENSOR_SCALING) != isinstance(self, DelayedScaleQuantizer):
            raise ValueError(
                f"scaling_mode is {mode}; accepted: DELAYED_TENSOR_SCALING in a DelayedScaleQuantizer only"
            )
        accepted = sorted(jnp.dtype(dtype).name for dtype in mode.get_compatible_q_dtypes())
        if self.q_dtype is None or jnp.dtype(self.q_dtype).name not in accepted:
            raise ValueError(f"q_dtype is {self.q_dtype!r}; accepted for {mode.name}: {', '.join(accepted)}")
        if not isinstance(self.q_layout, QuantizeLayout):
            raise TypeError(f"q_layout is {self.q_layout!r}; accepted: a QuantizeLayout")
        if self.data_layout not in ("NN", "NT"):
            raise ValueError(f"data_layout is {self.data_layout!r}; accepted: 'NN', 'NT'")
        if self.n_groups is not None:
            self.n_groups = count("n_groups", self.n_groups)
        fmt = next(name for name, element in FORMATS.items() if element.dtype == jnp.dtype(self.q_dtype).name)
        self.spec = self.spec or replace(mode.spec, fmt=fmt)
        if (ScalingMode.of(self.spec), self.spec.fmt) != (mode, fmt) or self.spec.swizzled or not self.spec.transposed:
            raise ValueError(f"spec is {self.spec.label}; accepted: {fmt} under {mode.name}, in the default layout")
        if self.stochastic_rounding_rng_state is not None:
            if not mode.is_nvfp4_scaling:
                raise ValueError(f"stochastic_rounding_rng_state is given for {mode.name}; accepted: for NVFP4 only")
            self.stochastic_rounding_rng_state = as_seed(self.stochastic_rounding_rng_state)
            self.spec = replace(self.spec, stochastic=True)

    def _cast(
        self,
        x: jax.Array | Source,
        lead: int,
        options: Quantize,
        axes: Sequence[str] = (),
        plain: bool = False,
        groups: Results | None = None,
    ) -> Results:
        """The results of `QUANTIZE` for a matrix, or of the op that computes it, changing no state.

        The matrix's rows are `lead` dimensions. The shards along `axes` share their amax. `groups` holds the
        `splits` of a ragged matrix, and is empty for stacked ones.
        """
        spec, seed, inputs = self.spec, self.stochastic_rounding_rng_state, self._state_inputs()
        if groups is None and self.n_groups and inputs:
            raise ValueError(f"n_groups is {self.n_groups}; accepted: None, for delayed scaling of a single tensor")
        axes, results = () if spec.row_scaled else axes, Results()
        measure, cast = (AMAX, QUANTIZE) if groups is None else (GROUPED_AMAX, GROUPED_QUANTIZE)
        unseeded = spec.stochastic and seed is None
        if unseeded or (groups is not None and spec.measured and axes):
            if isinstance(x, Source):
                results = run_on_tokens(x.op, x.options(Output()), lead, x.inputs)
                x = results["out"]
            amaxes = run_on_tokens(measure, options, lead, {"x": x, **(groups or {})})
            inputs |= {name: manual.largest(amax, axes) for name, amax in amaxes.items()}
        if unseeded:  # one fixed key would round each element the same way at every step
            words = JAX.bitcast(jnp.stack([inputs["amax"], inputs.get("amax_t", inputs["amax"])]), "int32")
            seed = words.sum(1, jnp.int32)
        varying = manual.varying(x.inputs if isinstance(x, Source) else x)
        if spec.stochastic and seed is not None:
            inputs["seed"] = seed + lax.axis_index(tuple(sorted(varying))) if varying else seed
        shared = axes if spec.measured and "amax" not in inputs else ()
        if isinstance(x, Source):
            output = Output(replace(options, dbias=""), plain, options.dbias)
            results |= run_on_tokens(x.op, x.options(output), lead, x.inputs | inputs, shared)
        else:
            results |= run_on_tokens(cast, options, lead, {"x": x, **(groups or {})} | inputs, shared)
        if "amax" in results:  # along axes that types track, `advance` shares it, and only if the state is shared
            results["amax"] = manual.largest(results["amax"], set(axes) - varying)
        return results

    def _copies(
        self, x: Any, lead: int, sides: Sequence[str], axes: Sequence[str], dbias: str = "", **options: Any
    ) -> Results:
        """`_cast` for a layer, under the name that `jax.checkpoint` policies know its results by."""
        results = self._cast(x, lead, Quantize(self.spec, "row" in sides, "col" in sides, dbias), axes, **options)
        return results if self.checkpoint_name is None else checkpoint_name(results, self.checkpoint_name)

    def _state_inputs(self) -> Results:
        return {}

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Advance the scaling state in place, where there is any."""

    def quantize(
        self,
        x: Any,
        is_rowwise: bool | None = None,
        is_colwise: bool | None = None,
        dq_dtype: Any = None,
        flatten_axis: int = -1,
        **kwargs: Any,
    ) -> Any:
        """Cast x, seen as a matrix whose columns start at `flatten_axis`, then `update` with its amax.

        A grouped quantizer takes x[M, K] and the keyword `group_sizes`, or x[G, N, K].
        """
        sizes = kwargs.pop("group_sizes", None) if self.n_groups else None
        if kwargs:
            raise TypeError(
                f"quantize got {', '.join(kwargs)}; accepted: is_rowwise, is_colwise, dq_dtype, flatten_axis, "
                "and with n_groups group_sizes"
            )
        x = jnp.asarray(x.data if isinstance(x, NoScaleTensor) else x)
        row = self.q_layout.has_rowwise if is_rowwise is None else bool(is_rowwise)
        col = self.q_layout.has_colwise if is_colwise is None else bool(is_colwise)
        if not (row or col):
            raise ValueError("is_rowwise and is_colwise are both False; accepted: at least one copy")
        dtype = x.dtype if dq_dtype is None else jnp.dtype(dq_dtype)
        if dq_dtype is not None and dtype.name not in FLOAT_MAX:
            raise TypeError(f"dq_dtype is {dtype.name}; accepted: {', '.join(FLOAT_MAX)}")
        rows, cols = split_shape(x.shape, flatten_axis)
        made: list[Any]
        if self.n_groups:
            made, amax = self._grouped(x, cols, sizes, Quantize(self.spec, row, col), dtype)
        else:
            made, amax = self._single(x, rows, cols, Quantize(self.spec, row, col), dtype)
        self.update(amax)
        return made[0] if len(made) == 1 else ScaledTensor2x(*made)

    def _single(
        self, x: jax.Array, rows: Shape, cols: Shape, options: Quantize, dtype: Any
    ) -> tuple[list[ScaledTensor1x], Any]:
        results = self._cast(x.reshape(math.prod(rows), math.prod(cols)), 1, options)
        amax = results.get("amax")
        views = {
            "row": View(self.spec, rows, cols, colwise=False, flipped=False),
            "col": View(self.spec, cols, rows or (1,), colwise=True, flipped=self.data_layout == "NN"),
        }
        return [views[side].tensor(copy_of(results, side), amax, dtype) for side in options.sides], amax

    def _grouped(
        self, x: jax.Array, cols: Shape, sizes: Any, options: Quantize, dtype: Any
    ) -> tuple[list[GroupedScaledTensor1x], Any]:
        stacked = sizes is None
        if len(cols) != 1 or x.ndim != 2 + stacked or (stacked and len(x) != self.n_groups):
            raise ValueError(
                f"x has shape {x.shape}; accepted: [{self.n_groups}, rows, columns], or [rows, columns] with "
                "group_sizes, and in both the last flatten_axis"
            )
        sizes = None if stacked else integers("group_sizes", sizes, self.n_groups or 1)
        results = self._cast(x, 0, options, groups={} if stacked else {"splits": sizes})
        made = [
            grouped_tensor(self.spec, side, copy_of(results, side), x.shape, sizes, dtype) for side in options.sides
        ]
        return made, results.get("amax")

    def get_data_layout(self) -> str:
        """The letters of the copies in `q_layout`."""
        return self.data_layout[0] * self.q_layout.has_rowwise + self.data_layout[1] * self.q_layout.has_colwise

    def get_scale_shapes(
        self, data_shape: Sequence[int], is_padded: bool = True, flatten_axis: int = -1, **kwargs: Any
    ) -> tuple[Shape, Shape]:
        """The shapes of the scales of both copies, as `data_layout` orients them."""
        if self.n_groups:
            return self.scaling_mode.get_grouped_scale_shape_2x(data_shape, self.n_groups, is_padded, flatten_axis)
        return scale_shapes(self.scaling_mode, self.data_layout[1], data_shape, is_padded, flatten_axis, **kwargs)

    def get_scale_dtype(self) -> Any:
        return self.scaling_mode.get_scale_dtype()


@_pytree
@dataclass(eq=False, kw_only=True)
class DelayedScaleQuantizer(Quantizer):
    """Casts with a scale that earlier steps chose. `settings` is `tek.common.scheme.settings` of its recipe.

    With `n_groups`, `scale` is [G] and `amax_history` [G, L]. One group's state is given to all.
    """

    scale: jax.Array = field(default_factory=lambda: jnp.ones(1, jnp.float32))
    amax_history: jax.Array = field(default_factory=lambda: jnp.zeros(1024, jnp.float32))
    settings: tuple[Any, ...] = static(default=scheme.settings(DelayedScaling(backward_override=None)))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.scale, self.amax_history = (  # `reuse` knows a state by its tracer, which `asarray` may copy
            x if isinstance(x, jax.core.Tracer) and x.dtype == jnp.float32 else jnp.asarray(x, jnp.float32)
            for x in (self.scale, self.amax_history)
        )
        groups, length = (self.n_groups,) if self.n_groups else (), self._rule.length
        if self.scale.shape not in ((1,), groups or (1,)):
            raise ValueError(f"scale has shape {self.scale.shape}; accepted: {groups or (1,)}")
        if self.amax_history.shape not in ((length,), (*groups, length)):
            raise ValueError(
                f"amax_history has shape {self.amax_history.shape}; "
                f"accepted: {(*groups, length)}, the recipe's amax_history_len"
            )
        if groups and self.scale.shape != groups:
            self.scale = jnp.broadcast_to(self.scale, groups)
        if groups and self.amax_history.ndim == 1:
            self.amax_history = jnp.broadcast_to(self.amax_history, (*groups, length))

    @property
    def _rule(self) -> scheme.DelayedRule:
        rule = scheme.scheme_of(self.settings).delayed
        assert rule is not None
        return rule

    @property
    def _scale(self) -> jax.Array:
        """A layer that the loss did not depend on gets zeros for its next state, and so starts afresh."""
        return jnp.where(self.scale == 0, 1.0, self.scale)

    def _state_inputs(self) -> Results:
        return {"scale": self._scale, "amax": jnp.zeros(self.n_groups or 1, jnp.float32)}

    def _advanced(self, amax: jax.Array) -> Self:
        """This quantizer after a cast that saw `amax`."""
        recipe, amax = scheme.rebuild(self.settings), jnp.reshape(amax, self.n_groups or 1)
        scale, history = advance(self.spec, self._rule, recipe, self._scale, self.amax_history, amax)
        return replace(self, scale=scale, amax_history=history)

    def update(self, new_amax: Any) -> None:
        if jnp.size(new_amax) != (self.n_groups or 1):
            accepted = "one number for each group" if self.n_groups else "one number"
            raise ValueError(f"new_amax has shape {jnp.shape(new_amax)}; accepted: {accepted}")
        after = self._advanced(jnp.asarray(new_amax, jnp.float32))
        self.scale, self.amax_history = after.scale, after.amax_history


@_pytree
@dataclass(frozen=True)
class Rounding:
    """A user's own quantizer: a function from a matrix to its rounded values, with any blocks along the rows."""

    function: Callable[[jax.Array], jax.Array] = static()

    def __call__(self, matrix: jax.Array) -> jax.Array:
        values = self.function(matrix)
        if jnp.shape(values) != matrix.shape:
            raise ValueError(f"{self.function!r} gave shape {jnp.shape(values)}; accepted: its input's, {matrix.shape}")
        return values


@_pytree
@dataclass
class QuantizerSet:
    """The quantizers of one dense layer. `fast` and `backward_override` are those of `tek.common.scheme.Scheme`.

    A `custom` set, which a `CustomRecipe` makes, may mix formats, `Rounding`s and None.
    """

    x: Any
    kernel: Any
    dgrad: Any
    _: KW_ONLY
    fast: tuple[bool, bool, bool] = static(default=(True, False, False))
    backward_override: str | None = static(default=None)
    custom: bool = static(default=False)

    def grouped(self, n_groups: int | None) -> "QuantizerSet":
        """The set with each quantizer that has no groups given that many."""
        members = {role: getattr(self, role) for role in ("x", "kernel", "dgrad")}
        single = {role: q for role, q in members.items() if isinstance(q, Quantizer) and n_groups and not q.n_groups}
        changed: dict[str, Any] = {role: replace(q, n_groups=n_groups) for role, q in single.items()}
        return replace(self, **changed) if changed else self

    @property
    def is_uniform(self) -> bool:
        """Whether a GEMM can multiply the copies as they are."""
        if not all(isinstance(member, Quantizer) for member in (self.x, self.kernel, self.dgrad)):
            return False
        x, kernel, grad = self.x.spec, self.kernel.spec, self.dgrad.spec
        return x.block == kernel.block == grad.block and x.hadamard == grad.hadamard and not kernel.hadamard


noop_quantizer_set = QuantizerSet(None, None, None)


def __getattr__(name: str) -> Any:
    """`QuantizerFactory` is found here too, as in TE."""
    if name != "QuantizerFactory":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("tek.jax.quantize.factory").QuantizerFactory
