"""Pointwise expressions over attention scores: how `score_mod`, biases, ALiBi and masks reach the kernels.

    30 * apply("tanh", SCORE / 30)
    apply("where", apply("le", COLUMN, ROW), SCORE + tensor("t0"), -math.inf)

A value is a boolean, an int32 or an FP32 number, and is promoted in that order.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

_INDICES = ("batch", "head", "row", "column", "rows", "columns")
_REAL = ("div", "pow", "exp", "log", "tanh", "sqrt", "sin", "cos", "erf", "floor", "ceil")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_LOGIC = ("and", "or", "not")
_CASTS = ("bool", "int", "float")

#: How many operands each operation takes. "mod" has the sign of the dividend, as in C, and "int" truncates.
ARITY = {
    **dict.fromkeys(("score", "grad", "constant", "tensor", *_INDICES), 0),
    **dict.fromkeys(("neg", "abs", "not", *_REAL, *_CASTS), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "mod", "pow", "min", "max", "and", "or", *_COMPARISONS), 2),
    "where": 3,
}


def _operator(op: str, reflected: bool = False) -> Any:
    return lambda *operands: apply(op, *(operands[::-1] if reflected else operands))


_NODES: weakref.WeakValueDictionary[tuple[Any, ...], "Expr"] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Expr:
    """A node of an expression. `==` compares expressions: comparisons of values are made with `apply`.

    Equal nodes are one object, since hashing a tree that reuses its parts would take exponential time.
    """

    op: str
    args: tuple["Expr", ...] = ()
    value: str = ""  # a tensor's name, or a constant as text, which tells 1 from 1.0 and equals itself if NaN

    def __new__(cls, op: str, args: tuple["Expr", ...] = (), value: str = "") -> "Expr":
        return _NODES.setdefault((op, args, value), super().__new__(cls))

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.args, self.value)

    def __post_init__(self) -> None:
        if self.op not in ARITY:
            raise ValueError(f"op is {self.op!r}; accepted: {', '.join(ARITY)}")
        if len(self.args) != ARITY[self.op]:
            raise ValueError(f"{self.op} was given {len(self.args)} operands; accepted: {ARITY[self.op]}")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __neg__ = _operator("neg")


#: The score, and in a gradient's expression the gradient of the modified score.
SCORE, GRAD = Expr("score"), Expr("grad")
#: The sequence, the query head, the query's and the key's place in their sequence, and that sequence's lengths.
BATCH, HEAD, ROW, COLUMN, ROWS, COLUMNS = map(Expr, _INDICES)


def constant(value: bool | int | float) -> Expr:
    if isinstance(value, bool):
        return Expr("bool", (constant(int(value)),))
    fits = isinstance(value, int) and abs(value) < 2**31
    return Expr("constant", value=repr(int(value) if fits else float(value)))


def tensor(name: str) -> Expr:
    """An element of the input of that name, whose shape broadcasts to [batch, heads, queries, keys]."""
    return Expr("tensor", value=name)


def apply(op: str, *operands: Expr | bool | int | float) -> Expr:
    return Expr(op, tuple(x if isinstance(x, Expr) else constant(x) for x in operands))


@functools.lru_cache(maxsize=4096)
def tensors_of(expr: Expr | None) -> frozenset[str]:
    if expr is None:
        return frozenset()
    return frozenset([expr.value]) if expr.op == "tensor" else frozenset().union(*map(tensors_of, expr.args))


@functools.lru_cache(maxsize=4096)
def substitute(expr: Expr, old: Expr, new: Expr) -> Expr:
    return new if expr == old else Expr(expr.op, tuple(substitute(x, old, new) for x in expr.args), expr.value)


def _pulled_back(y: Expr, g: Expr) -> tuple[Expr, ...]:
    """The gradient of each of y's operands, given y's. Empty where y is piecewise constant."""
    a, b = y.args[0], y.args[-1]

    def routed(first: Expr) -> tuple[Expr, Expr]:
        return apply("where", first, g, 0.0), apply("where", first, 0.0, g)

    rules: dict[str, Any] = {
        "float": lambda: (g,),
        "neg": lambda: (-g,),
        "add": lambda: (g, g),
        "sub": lambda: (g, -g),
        "mul": lambda: (g * b, g * a),
        "div": lambda: (g / b, -g * y / b),
        "mod": lambda: (g, g * (y - a) / b),
        "pow": lambda: (g * b * apply("pow", a, b - 1), g * y * apply("log", a)),
        "abs": lambda: (g * (apply("gt", a, 0) - apply("lt", a, 0)),),
        "exp": lambda: (g * y,),
        "log": lambda: (g / a,),
        "tanh": lambda: (g * (1 - y * y),),
        "sqrt": lambda: (g / (2 * y),),
        "sin": lambda: (g * apply("cos", a),),
        "cos": lambda: (-g * apply("sin", a),),
        "erf": lambda: (g * 1.1283791670955126 * apply("exp", -a * a),),
        "min": lambda: routed(apply("le", a, b)),
        "max": lambda: routed(apply("ge", a, b)),
        "where": lambda: (None, *routed(a)),
    }
    return rules.get(y.op, tuple)()


@functools.lru_cache(maxsize=4096)
def gradient(expr: Expr, seed: Expr = GRAD) -> Expr | None:
    """`seed` times the derivative of an expression by the score; None if it does not depend on the score."""
    if not expr.args:
        return seed if expr == SCORE else None
    parts = [gradient(x, g) for x, g in zip(expr.args, _pulled_back(expr, seed), strict=False) if g is not None]
    found = [part for part in parts if part is not None]
    return sum(found[1:], found[0]) if found else None


class Step(NamedTuple):
    """One operation on the results of earlier steps, whose types already agree."""

    op: str
    kind: str  # of the result: "bool", "int" or "float"
    args: tuple[int, ...] = ()
    value: Any = 0  # a constant, or a tensor's place among the tensors


def _operand_kinds(op: str, kinds: list[str]) -> list[str]:
    if op == "where":
        return ["bool", *[max(kinds[1:], key=_CASTS.index)] * 2]
    common = "bool" if op in _LOGIC else "float" if op in _REAL or "float" in kinds else "int"
    return [common] * len(kinds)


def lower(expr: Expr, dtypes: dict[str, str]) -> tuple[Step, ...]:
    """Steps that compute each distinct part once, and end in the FP32 result. `dtypes` lists the tensors in order."""
    steps: list[Step] = []
    places: dict[Expr, int] = {}

    def leaf(node: Expr) -> Step:
        if node.op == "tensor":
            kind = next(kind for kind in _CASTS if kind in dtypes[node.value])
            return Step("tensor", kind, value=list(dtypes).index(node.value))
        if node.op == "constant":
            whole = node.value.lstrip("-").isdigit()
            return Step("constant", "int" if whole else "float", value=int(node.value) if whole else float(node.value))
        return Step(node.op, "int" if node.op in _INDICES else "float")

    def visit(node: Expr) -> int:
        if node not in places:
            args = [visit(x) for x in node.args]
            kinds = [steps[index].kind for index in args]
            if node.op in _CASTS and kinds == [node.op]:
                return args[0]
            if not args:
                step = leaf(node)
            elif node.op in _CASTS:
                step = Step(node.op, node.op, tuple(args))
            else:
                kinds = _operand_kinds(node.op, kinds)
                args = [visit(Expr(kind, (x,))) for kind, x in zip(kinds, node.args, strict=True)]
                step = Step(node.op, "bool" if node.op in _COMPARISONS else kinds[-1], tuple(args))
            places[node] = len(steps)
            steps.append(step)
        return places[node]

    visit(Expr("float", (expr,)))
    return tuple(steps)
