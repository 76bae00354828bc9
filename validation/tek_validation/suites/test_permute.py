"""The maps and the moves along them, against loops over the routes."""

import numpy as np
import pytest

from tek_kernels import host
from tek_kernels.permute import CHUNK_MAP, INDEX_MAP, MASK_MAP, PERMUTE, UNPERMUTE, Layout, Move
from tek_validation.parity import budgets, routing
from tek_validation.parity.catalogue import NO_SLOW_FALLBACK
from tek_validation.parity.compare import expect_identical, relative_error
from tek_validation.parity.routing import LONG_ROUTES, ROUTES, Routes

pytestmark = [pytest.mark.full, NO_SLOW_FALLBACK]
PYTORCH = pytest.mark.parametrize("frontend", ["pytorch"], indirect=True)
#: What the model calls the second result of each call.
SECOND = {"spread": ("out_probs", "moved"), "scaled": ("dweights", "dots"), "sum": ("out_probs", "back")}


def expect_map(evidence, routes, made):
    """Follow the map as its description says to."""
    want, given, row_id_map, found = routes.rows(), routes.routing(), made["row_id_map"], {}
    for token in range(routes.tokens):
        if routes.form == "mask":
            rows, experts, (count,) = np.split(row_id_map[token], [routes.experts, -1])
            assert list(experts[:count]) == list(np.flatnonzero(given[token])[::-1])
            assert (rows[count:] == -1).all() and (experts[count:] == -1).all()
            pairs = zip(rows[:count] + made["pad_offsets"][experts[:count]], experts[:count], strict=True)
        else:
            pairs = ((row, slot) for slot, row in enumerate(row_id_map[:, token]) if row != -1)
        found |= {row: (token, column) for row, column in pairs}
    evidence.error("rows misplaced", sum(found.get(row) != route for row, route in enumerate(want)), 0)
    assert list(made["used"]) == [route is not None for route in want]
    if routes.form == "mask":
        assert list(made["counts"]) == list(routes.routing().sum(0))
    else:
        assert max(found, default=-1) < len(want)


def expect_moves(evidence, target, routes):
    op, layout, inputs = routes.map_call()
    made, want = target.run(op, layout, **inputs), routes.model()
    for name, (op, move, inputs) in routes.move_calls(made).items():
        got = target.run(op, move, **inputs)
        if name == "merged":
            expect_identical(evidence, "rows marked", {"used": got["used"]}, {"used": made["used"]})
        for key, wanted in (("out", name), *([SECOND[name]] if name in SECOND else [])):
            terms = {"scaled": 1, "dots": routes.hidden, "sum": routes.topk, "merged": routes.topk + 1}.get(wanted)
            allowed = budgets.summation(terms) + budgets.ROUNDOFF[got[key].dtype.name] if terms else 0
            assert not got[key][want[wanted] == 0].any()
            evidence.error(wanted, relative_error(got[key], want[wanted]), allowed)


@pytest.mark.parametrize("name", LONG_ROUTES)
def test_map(target, name, evidence):
    op, layout, inputs = LONG_ROUTES[name].map_call()
    expect_map(evidence, LONG_ROUTES[name], target.run(op, layout, **inputs))


@pytest.mark.parametrize("name", ROUTES)
def test_moves(target, name, evidence):
    expect_moves(evidence, target, ROUTES[name])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "routes",
    [
        Routes("mask", 5000, 256, 8, 32, skew="gaps", align=128),
        Routes("index", 9000, 300, 6, 32, skew="gaps", spare=9),
        Routes("mask", 70, 32, 5, 7168, align=16),
        Routes("index", 70, 8, 2, 2051, "float32"),
    ],
    ids=lambda routes: f"{routes.form}-{routes.tokens}x{routes.hidden}",
)
def test_several_tiles(frontend, routes, evidence):
    frontend.require_gpu()
    expect_moves(evidence, frontend, routes)


@pytest.mark.parametrize(
    "sizes, order, rows",
    [
        ([300, 0, 1, 450, 7], [3, 1, 4, 0, 2], 758),
        ([2, 3], [1, 0], 8),  # the rest is unused
        ([4, -2, 0, 2**30, 3], [3, 3, 9, -1, 0], 21),  # nonsense
    ],
)
def test_chunks(target, sizes, order, rows, evidence):
    chunks, want, start = np.split(np.arange(rows), np.cumsum(np.maximum(sizes, 0))), np.full(rows, -1), 0
    for place, chunk in enumerate(order):
        if 0 <= chunk < len(sizes):
            if chunk not in order[:place]:
                want[chunks[chunk]] = start + np.arange(len(chunks[chunk]))
            start += max(sizes[chunk], 0)
    want[want >= rows] = -1
    got = target.run(CHUNK_MAP, Layout(rows), sizes=np.int32(sizes), order=np.int32(order))
    expect_identical(evidence, "map", got, {"row_id_map": np.int32([want]), "used": np.isin(range(rows), want)})


def test_an_index_beyond_the_limit_is_dropped(target):
    ids = np.int32([[16384, 1], [2**31 - 1, -5], [1, 0]])
    assert target.run(INDEX_MAP, Layout(6), routing=ids)["row_id_map"].T.tolist() == [[-1, 1], [-1, -1], [2, 0]]


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
def test_a_wrong_map_stays_within_the_arrays(target):
    """The interpreter's runner fails at a write beside an array, and a read there finds a value that is in no input."""
    for op, options, inputs in routing.calls():
        if op is PERMUTE and "probs" in inputs:
            out = target.run(op, options, **inputs | {"used": np.zeros_like(inputs["used"])})["out"]
            assert np.isin(out, [0, *inputs["x"].ravel()]).all()
        elif op is UNPERMUTE and "probs" in inputs:
            out = target.run(op, options, **inputs | {"x": np.ones_like(inputs["x"])})["out"]
            assert np.isin(out, range(options.sizes(inputs["row_id_map"].shape)[1] + 1)).all()


@PYTORCH
@pytest.mark.gpu
@pytest.mark.parametrize(
    "form, tokens, experts, hidden",
    [("mask", 2**19 + 9, 1, 4096), ("mask", 2**20 + 9, 2048, 16), ("index", 2**19 + 9, 1, 4096)],
)
@pytest.mark.usefixtures("in_turn")
def test_beyond_32_bit_offsets(frontend, form, tokens, experts, hidden):
    """Of the tokens and the rows, or of the routing and its map. Odd tokens go to an earlier expert than even ones."""
    import torch

    number, op = torch.arange(tokens, device="cuda"), MASK_MAP if form == "mask" else INDEX_MAP
    x = frontend.put(routing.normal(0, "bfloat16", 1009, hidden))[number % 1009]
    ids = (max(experts, 2) - 1 - number % 2)[:, None]
    given = ids == torch.arange(max(experts, 2), device="cuda") if form == "mask" else ids
    made = frontend.launch(op, Layout(tokens + 70), routing=given)
    route = {"row_id_map": made["row_id_map"]}
    rows = frontend.launch(PERMUTE, Move(form), x=x, **route, used=made["used"])["out"]
    assert torch.equal(rows[tokens - 100 : tokens], x[::2][-100:]) and torch.equal(rows[:100], x[1::2][:100])
    assert not rows[tokens:].any()
    assert torch.equal(frontend.launch(UNPERMUTE, Move(form), x=rows, **route)["out"], x)


def test_any_nonzero_number_is_a_route(target, evidence):
    op, layout, inputs = ROUTES["mask-padded-gaps"].map_call()
    for dtype in ("int32", "float32"):
        routing = inputs["routing"].astype(dtype) * -3
        expect_identical(
            evidence, dtype, target.run(op, layout, routing=routing), host.run_reference(op, layout, **inputs)
        )
