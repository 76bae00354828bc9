"""Routing problems, and FP64 models of them that go token by token and share no code with the references."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tek_kernels import host
from tek_kernels.arrays import NUMPY
from tek_kernels.permute import CHUNK_MAP, INDEX_MAP, MASK_MAP, PERMUTE, UNPERMUTE, Layout, Move
from tek_kernels.plan import Op
from tek_kernels.router import BALANCE, BALANCE_GRADIENT, ROUTER, ROUTER_GRADIENT, Balance, Router

Arrays = dict[str, np.ndarray]
_SCORES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "softmax": np.exp,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sqrtsoftplus": lambda x: np.sqrt(np.log(1 + np.exp(x))),
}


def normal(seed: int, dtype: str, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=shape).astype(NUMPY.dtype(dtype))


class Scoring(NamedTuple):
    options: Router
    tokens: int
    experts: int
    dtype: str = "float32"
    biased: bool = False

    def inputs(self) -> Arrays:
        bias = {"bias": normal(1, "float32", self.experts) / 8} if self.biased else {}
        return {"logits": normal(0, self.dtype, self.tokens, self.experts), **bias}

    def grad(self) -> np.ndarray:
        return normal(2, "float32" if self.options.dense else self.dtype, self.tokens, self.experts)

    def _choose(self, ranking: np.ndarray) -> list[int]:
        options, eligible = self.options, list(range(self.experts))
        if options.groups:
            groups = np.split(np.arange(self.experts), options.groups)
            groups.sort(key=lambda group: -sum(sorted(ranking[group])[-(options.topk // options.group_topk) :]))
            eligible = sorted(np.concatenate(groups[: options.group_topk]))
        return sorted(eligible, key=lambda expert: -ranking[expert])[: options.topk]

    def _weights(self, x: np.ndarray, chosen: list[int]) -> np.ndarray:
        """Of one token, along the last axis of x, which may be complex."""
        options, scores = self.options, _SCORES[self.options.score](x)
        if options.dense or (options.score == "softmax" and options.pre_softmax):
            scores = scores / scores.sum(-1, keepdims=True)
        elif options.score == "softmax" or options.topk > 1:
            scores = scores / scores[..., chosen].sum(-1, keepdims=True)
        return options.scale * scores * (options.dense | np.isin(np.arange(self.experts), chosen))

    def model(self) -> Arrays:
        """The gradient is by a complex step, so that no derivative is written down."""
        inputs, rows = self.inputs(), []
        for x, grad in zip(inputs["logits"].astype(float), self.grad().astype(float), strict=True):
            by_logits = self.options.score == "softmax" and not self.options.pre_softmax
            chosen = self._choose(x if by_logits else _SCORES[self.options.score](x) + inputs.get("bias", 0))
            slopes = self._weights(x + 1e-30j * np.eye(self.experts), chosen).imag / 1e-30
            rows.append(
                (
                    np.array(chosen, np.int32),
                    np.isin(range(self.experts), chosen),
                    self._weights(x, chosen),
                    slopes @ grad,
                )
            )
        names = "indices", "routing_map", "probs", "dlogits"
        return {name: np.array([row[place] for row in rows]) for place, name in enumerate(names)}


SCORINGS = {
    "softmax": Scoring(Router(2), 37, 8, "bfloat16"),
    "pre-softmax-groups": Scoring(Router(4, pre_softmax=True, groups=3, group_topk=2, scale=1.5), 19, 15),
    "softmax-groups": Scoring(Router(5, groups=4, group_topk=2, indices=True), 9, 24, "float16"),
    "sigmoid-deepseek": Scoring(Router(8, "sigmoid", groups=8, group_topk=4, scale=2.5), 5, 256, biased=True),
    "sigmoid-top1": Scoring(Router(1, "sigmoid", indices=True), 70, 3, "bfloat16", biased=True),
    "sqrtsoftplus": Scoring(Router(6, "sqrtsoftplus", indices=True), 3, 384, biased=True),
    "sqrtsoftplus-all": Scoring(Router(5, "sqrtsoftplus"), 33, 5, "float16"),
    "dense-softmax": Scoring(Router(2, dense=True), 21, 12, "bfloat16"),
    "dense-sigmoid": Scoring(Router(1, "sigmoid", dense=True), 9, 32),
    "dense-sqrtsoftplus": Scoring(Router(3, "sqrtsoftplus", dense=True), 9, 33),
}


class Routes(NamedTuple):
    """`skew` is "even", "one" (the last expert gets every token) or "gaps" (some experts and tokens get nothing)."""

    form: str
    tokens: int
    experts: int
    topk: int
    hidden: int
    dtype: str = "bfloat16"
    skew: str = "even"
    align: int = 1
    spare: int = 0  # rows beyond those needed, or if negative, too few

    def ids(self) -> np.ndarray:
        rng = np.random.default_rng(3)
        ids = rng.random((self.tokens, self.experts)).argsort(1)[:, : self.topk]
        if self.skew == "one":
            ids[:], ids[:, 0] = -1, self.experts - 1
        elif self.skew == "gaps":
            ids[(ids % 3 == 0) | (rng.random(ids.shape) < 0.3) | (np.arange(self.tokens) % 7 == 2)[:, None]] = -1
        return ids

    def routing(self) -> np.ndarray:
        return (self.ids()[..., None] == np.arange(self.experts)).any(1) if self.form == "mask" else self.ids()

    @property
    def slots(self) -> int:
        return self.experts if self.form == "mask" else self.topk

    def rows(self) -> list[tuple[int, int] | None]:
        """Each row's token and the column of its weight."""
        ids, rows = self.ids(), list[tuple[int, int] | None]()
        for expert in range(self.experts):
            rows += [(token, expert if self.form == "mask" else slot) for token, slot in np.argwhere(ids == expert)]
            rows += [None] * (-len(rows) % self.align)
        return (rows + [None] * self.spare)[: len(rows) + self.spare]

    def inputs(self) -> Arrays:
        count = len(self.rows())
        return {
            "x": normal(4, self.dtype, self.tokens, self.hidden),
            "rows": normal(5, self.dtype, count, self.hidden),
            "weights": normal(6, "float32", self.tokens, self.slots),
            "carried": normal(7, "float32", count),
        }

    def model(self) -> Arrays:
        """What each op makes of `inputs`, with and without weights."""
        given = self.inputs()
        x, rows, weights, carried = (given[name].astype(float) for name in ("x", "rows", "weights", "carried"))
        likes = {"spread": rows, "scaled": rows, "moved": carried, "dots": weights}
        want = {name: np.zeros(like.shape) for name, like in (likes | {"sum": x, "merged": x, "back": weights}).items()}
        for row, route in enumerate(self.rows()):
            if route:
                token, weight = route[0], weights[route]
                want["spread"][row], want["scaled"][row], want["moved"][row] = x[token], x[token] * weight, weight
                want["dots"][route], want["back"][route] = x[token] @ rows[row], carried[row]
                want["sum"][token] += rows[row]
                want["merged"][token] += rows[row] * weight
        return want

    def map_call(self) -> tuple[Op, Layout, Arrays]:
        op = MASK_MAP if self.form == "mask" else INDEX_MAP
        return op, Layout(len(self.rows()), self.align), {"routing": self.routing()}

    def move_calls(self, made: Arrays) -> dict[str, tuple[Op, Move, Arrays]]:
        """By what the model calls their `out`. `made` is the map's results."""
        given, move = self.inputs(), Move(self.form)
        route = {name: made[name] for name in ("row_id_map", *["pad_offsets"] * (self.align > 1))}
        tokens, rows, weights = {"x": given["x"], "used": made["used"], **route}, given["rows"], given["weights"]
        return {
            "spread": (PERMUTE, move, tokens | {"probs": weights}),
            "scaled": (PERMUTE, move, tokens | {"weights": weights, "rows": rows}),
            "sum": (UNPERMUTE, move, {"x": rows, **route, "probs": given["carried"]}),
            "merged": (UNPERMUTE, Move(self.form, mark=True), {"x": rows, **route, "weights": weights}),
        }


ROUTES = {
    "mask": Routes("mask", 9, 8, 3, 80),
    "mask-padded-gaps": Routes("mask", 11, 5, 5, 7, "float16", "gaps", align=16, spare=70),
    "mask-one-expert": Routes("mask", 6, 40, 1, 16, "float32", "one", spare=-2),
    "index": Routes("index", 7, 70, 5, 65, "float32", spare=-3),
    "index-dropped": Routes("index", 12, 6, 2, 16, skew="gaps", spare=3),
}
#: Enough tokens for several programs, and on a GPU several tiles in each.
LONG_ROUTES = {
    "mask": Routes("mask", 1100, 12, 3, 1, skew="gaps", align=32),
    "mask-wide": Routes("mask", 150, 300, 8, 1, spare=-100),
    "mask-one-expert": Routes("mask", 300, 32, 1, 1, skew="one"),
    "mask-empty": Routes("mask", 0, 4, 2, 1, spare=3),
    "index": Routes("index", 500, 70, 3, 1, skew="gaps", spare=-20),
    "index-one-expert": Routes("index", 300, 100, 2, 1, skew="one", spare=5),
    "index-empty": Routes("index", 0, 4, 2, 1, spare=3),
}


def calls() -> Iterator[tuple[Op, Any, Arrays]]:
    """Every kernel on shapes that end within a tile, and with maps and sizes that point outside the arrays."""
    for scoring in (SCORINGS["pre-softmax-groups"], SCORINGS["sqrtsoftplus"]):
        given = scoring.inputs()
        yield ROUTER, scoring.options, given
        saved = {"logits": given["logits"], "grad": scoring.grad(), "routing_map": given["logits"] > 0}
        yield ROUTER_GRADIENT, scoring.options, saved
    counts = np.arange(300, dtype=np.int64)
    yield BALANCE, Balance(1.0), {"probs": normal(0, "float32", 13, 300), "counts": counts}
    yield BALANCE_GRADIENT, Balance(1.0, 13), {"upstream": np.ones(1, np.float32), "counts": counts}
    yield CHUNK_MAP, Layout(21), {"sizes": np.array([4, -2, 0, 2**40, 3]), "order": np.array([3, 3, 9, -1, 0])}
    for routes in (ROUTES["mask-padded-gaps"], ROUTES["index"]):
        op, layout, given = routes.map_call()
        yield op, layout, given
        made = host.run_reference(op, layout, **given)
        wrong = np.random.default_rng(0).choice([-7, 0, 3, 2**31 - 1, len(made["used"])], made["row_id_map"].shape)
        for arrays in (made, made | {"row_id_map": wrong.astype(np.int32)}):
            yield from routes.move_calls(arrays).values()
