"""The index maths of context parallelism, against masks that are written out."""

import itertools

import numpy as np

from tek.common.context_parallel import band_of


def seen(queries, keys, diagonal, window):
    ahead = np.arange(keys) - np.arange(queries)[:, None] - diagonal
    return ((ahead >= -window[0]) | (window[0] < 0)) & ((ahead <= window[1]) | (window[1] < 0))


def test_a_trimmed_band_sees_the_same_and_has_no_empty_line():
    sides = (-1, 0, 1, 3, 9)
    for queries, keys, diagonal, *window in itertools.product((1, 2, 5), (1, 4, 7), range(-9, 12), sides, sides):
        got = np.zeros((queries, keys), bool)
        if band := band_of(queries, keys, diagonal, window):
            rows, columns = (part := got[band.rows, band.columns]).shape
            part[:] = seen(rows, columns, (columns - rows) * band.bottom_right, band.window)
            assert part.any(0).all() and part.any(1).all() and min(band.window) >= -1
        np.testing.assert_array_equal(got, seen(queries, keys, diagonal, window))


def test_causal_chunks_are_plain_calls():
    assert band_of(8, 8, 0, (-1, 0))[2:] == ((-1, 0), False)
    assert band_of(8, 8, 8, (-1, 0))[2:] == ((-1, -1), False)
    assert band_of(8, 64, 24, (-1, 0))[1:] == (slice(0, 32), (-1, 0), True)
