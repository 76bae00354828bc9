"""The index maths of context parallelism, against lists of positions."""

import itertools

import numpy as np
import pytest

from tek.common.token_order import Order, band_between, schedule

TOKENS = 12
ORDERS = [Order(4), Order(4, swapped=True), Order(4, stripe=1), Order(4, stripe=3)]


def positions(order, rank):
    """[pieces, tokens]"""
    whole = np.arange(order.ranks * TOKENS)
    if order.stripe:
        return whole[whole // order.stripe % order.ranks == rank][None]
    return whole.reshape(order.ranks * order.pieces, -1)[[rank, -1 - rank][: order.pieces]]


@pytest.mark.parametrize("seen", [(-99, 0), (-5, 0), (-2, 7), (9, 14)], ids=str)
@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_the_schedule_meets_every_visible_pair_once(order, seen):
    met = np.zeros((order.ranks * TOKENS,) * 2, int)
    for (distance, meetings), rank in itertools.product(schedule(order, (TOKENS,) * 2, seen).items(), range(4)):
        for meeting in (meeting for meeting in meetings if meeting.live[rank]):
            sides = (rank, meeting.q[rank]), ((rank - distance) % 4, meeting.kv[rank])
            rows, columns = (positions(order, owner)[index] for owner, index in sides)
            q, kv = (order.piece(owner, index, TOKENS) for owner, index in sides)
            assert (q.before(np, np.arange(-1, 50)) == np.searchsorted(rows, np.arange(-1, 50))).all()
            low, high = band_between(q, kv, seen)
            if meeting.window:
                low, high = -meeting.window[0] if meeting.window[0] >= 0 else -99, meeting.window[1] % 100
            ahead = np.arange(len(columns)) - np.arange(len(rows))[:, None]
            met[np.ix_(rows, columns)] += (low <= ahead) & (ahead <= high)
    ahead = np.arange(len(met)) - np.arange(len(met))[:, None]
    visible = (seen[0] <= ahead) & (ahead <= seen[1])
    assert (met[visible] == 1).all() and (order.stripe > 1 or not met[~visible].any())


def test_swapped_chunks_give_every_rank_the_same_causal_work():
    steps = schedule(Order(4, swapped=True), (TOKENS,) * 2, (-99, 0))
    assert [[meeting.window for meeting in steps[d]] for d in range(1, 4)] == [[(-1, -1)] * 2] * 3
    assert all(all(meeting.live) for meetings in steps.values() for meeting in meetings)
