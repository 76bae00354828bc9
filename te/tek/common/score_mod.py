"""`score_mod` callbacks, traced into the kernel library's expressions.

A callback is written against the pointwise methods of the cuDNN frontend's `pygraph`. It gets a stand-in for that
graph, so the same callback runs on any device, with or without cuDNN.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from tek_kernels.attention import expression as ex
from tek_kernels.attention.expression import Expr, apply

#: Checks one of a callback's tensors, given its name for errors, and gives the array that the kernel will read.
Prepare = Callable[[str, Any], Any]
_AXES = ex.BATCH, ex.HEAD, ex.ROW, ex.COLUMN


def _cast(expr: Expr, data_type: Any) -> Expr:
    """To a `cudnn.data_type` or a framework's type. Every floating type is FP32 here."""
    name = str(data_type).rpartition(".")[2].lower()
    if name in ("not_set", "none"):
        return expr
    return apply("bool" if "bool" in name else "int" if "int" in name else "float", expr)


class Value:
    """Stands in for a cuDNN tensor."""

    def __init__(self, expr: Expr, dims: tuple[int | None, ...]) -> None:
        self.expr, self._dims = expr, dims

    def set_data_type(self, data_type: Any = None) -> "Value":
        self.expr = _cast(self.expr, data_type)
        return self

    def get_dim(self) -> list[int | None]:
        return list(self._dims)

    def _unchanged(self, *_: Any) -> "Value":
        return self

    set_name = set_dim = set_stride = set_is_pass_by_value = _unchanged


def _sigmoid(x: Expr) -> Expr:
    return 0.5 + 0.5 * apply("tanh", 0.5 * x)


def _relu(input: Expr, negative_slope: Any = None, lower_clip: Any = None, upper_clip: Any = None) -> Expr:
    low = float(lower_clip or 0)
    y = apply("where", apply("gt", input, low), input, low + float(negative_slope or 0) * (input - low))
    return y if upper_clip is None else apply("min", y, float(upper_clip))


def _softplus(input: Expr) -> Expr:
    tail = apply("log", 1 + apply("exp", apply("min", input, 20.0)))
    return apply("where", apply("gt", input, 20.0), input, tail)


def _backward(function: Callable[..., Expr]) -> Callable[..., Expr | None]:
    def derivative(loss: Expr, input: Expr, *args: Any, **kwargs: Any) -> Expr:
        slope = ex.gradient(function(ex.SCORE, *args, **kwargs), ex.constant(1.0))
        assert slope is not None
        return loss * ex.substitute(slope, ex.SCORE, input)

    return derivative


def _methods() -> dict[str, Callable[..., Any]]:
    """Under cuDNN's names for the methods and their arguments."""

    def unary(op: str) -> Any:
        return lambda input: apply(op, input)

    def on_a_b(op: str) -> Any:
        return lambda a, b: apply(op, a, b)

    def on_inputs(op: str) -> Any:
        return lambda input0, input1: apply(op, input0, input1)

    def comparison(op: str) -> Any:
        return lambda input, comparison: apply(op, input, comparison)

    activations = {
        "tanh": unary("tanh"),
        "relu": _relu,
        "leaky_relu": lambda input, negative_slope: _relu(input, negative_slope),
        "softplus": _softplus,
        "sigmoid": lambda input: _sigmoid(input),
        "swish": lambda input, swish_beta=None: input * _sigmoid(input * (1.0 if swish_beta is None else swish_beta)),
        "elu": lambda input: apply("where", apply("gt", input, 0), input, apply("exp", apply("min", input, 0)) - 1),
        "gelu": lambda input: 0.5 * input * (1 + apply("erf", input * math.sqrt(0.5))),
        "gelu_approx_tanh": lambda input: (
            input * _sigmoid(math.sqrt(8 / math.pi) * input * (1 + 0.044715 * input * input))
        ),
    }
    return {
        **activations,
        **{f"{name}_backward": _backward(function) for name, function in activations.items()},
        **{op: unary(op) for op in ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "neg", "sin", "sqrt")},
        **{op: on_a_b(op) for op in ("add", "sub", "mul", "div")},
        **{op: on_inputs(op) for op in ("min", "max", "mod", "pow")},
        **{f"cmp_{name}": comparison(name[:2]) for name in ("eq", "neq", "gt", "ge", "lt", "le")},
        "logical_and": on_a_b("and"),
        "logical_or": on_a_b("or"),
        "logical_not": unary("not"),
        "identity": lambda input: input,
        "reciprocal": lambda input: 1 / input,
        "rsqrt": lambda input: 1 / apply("sqrt", input),
        "tan": lambda input: apply("sin", input) / apply("cos", input),
        "add_square": lambda a, b: a + b * b,
        "bias": lambda input, bias: input + bias,
        "scale": lambda input, scale: input * scale,
        "binary_select": lambda input0, input1, mask: apply("where", mask, input0, input1),
        "gen_index": lambda input, axis: _AXES[axis],
    }


_METHODS = _methods()


class Graph:
    """Stands in for a cuDNN `pygraph`."""

    def __init__(self, dims: tuple[int | None, ...]) -> None:
        self._dims = dims

    def __getattr__(self, method: str) -> Callable[..., Value]:
        if method not in _METHODS:
            raise AttributeError(f"a score_mod calls graph.{method}; accepted: {', '.join(sorted(_METHODS))}")

        def call(*args: Any, compute_data_type: Any = None, name: str = "", **kwargs: Any) -> Value:
            def unwrap(x: Any) -> Any:
                return x.expr if isinstance(x, Value) else x

            result = _METHODS[method](*map(unwrap, args), **{key: unwrap(x) for key, x in kwargs.items()})
            return Value(_cast(result, compute_data_type) if method == "div" else result, self._dims)

        return call


def _trace(name: str, callback: Any, leaf: Expr, tensors: Any, scores: Any, prepare: Prepare, inputs: Any) -> Any:
    if callback is None:
        if tensors:
            raise ValueError(f"{name}_tensors is given without {name}; accepted: both or neither")
        return None
    if not callable(callback) or not isinstance(tensors or {}, Mapping):
        raise TypeError(
            f"{name} is {callback!r} with {tensors!r}; accepted: a callable, with None or a dict of tensors"
        )
    values = {}
    for key, x in (tensors or {}).items():
        inputs[place := f"t{len(inputs)}"] = prepared = prepare(f"{name}_tensors[{key!r}]", x)
        values[key] = Value(ex.tensor(place), tuple(prepared.shape))
    result = callback(Graph(scores), Value(leaf, scores), values)
    if not isinstance(result, Value):
        raise TypeError(f"{name} returned {result!r}; accepted: a tensor of the graph that it was given")
    return result.expr


def trace(arguments: tuple[Any, ...], scores: Any, prepare: Prepare) -> tuple[Expr | None, Expr | None, dict[str, Any]]:
    """The expressions of `score_mod` and `score_mod_bprop`, and the tensors that they read.

    `arguments` are the two callbacks and then their tensors, and `scores` is the scores' shape. The callbacks run on
    every call, in that order, so the second may use what the first has kept.
    """
    forward, backward, tensors, backward_tensors = arguments
    if forward is None and backward is not None:
        raise ValueError("score_mod_bprop is given without score_mod; accepted: both, or score_mod alone")
    inputs: dict[str, Any] = {}
    modified = _trace("score_mod", forward, ex.SCORE, tensors, scores, prepare, inputs)
    gradient = _trace("score_mod_bprop", backward, ex.GRAD, backward_tensors, scores, prepare, inputs)
    used = ex.tensors_of(modified) | ex.tensors_of(gradient)
    return modified, gradient, {name: x for name, x in inputs.items() if name in used}
