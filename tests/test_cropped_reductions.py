"""Reductions over an outer axis of a crop, whose short pieces of each row are taken together."""

import numpy as np
import pytest

import primnorm as pn
from tests.reference import softmax
from tests.support import (
    F32,
    F64,
    U8,
    assert_close,
    assert_same_bits,
    assert_same_for_any_thread_count,
    sample,
    slow_but_for,
)

column_sums = pn.fuse(lambda x: x.sum(1))


def crop(rng, dtype, batch, rows, pieces, length):
    return sample(rng, (batch, rows, pieces + 1, length + 3), dtype)[:, :, 1:, 2:-1]


@pytest.mark.parametrize("dtype", slow_but_for([F32], [F32, F64, U8]))
@pytest.mark.parametrize("length", slow_but_for([7], [7, 100, 2100]))
def test_generated_sizes(rng, dtype, length):
    for _ in range(12):
        rows = int(2 ** rng.uniform(1, 11))
        pieces = 2 + int(rng.integers(max(1, min(700, 500_000 // (rows * length)))))
        x = crop(rng, dtype, rng.integers(1, 3), rows, pieces, length)
        exact = x.astype(F64)
        low, high = pn.extrema(x, 1)
        assert_same_bits(low, x.min(1))
        assert_same_bits(high, x.max(1))
        stats, spread = pn.moments(x, 1), exact.std(1)
        assert_close(stats.mean, exact.mean(1), 1e-5 * spread)
        assert_close(np.sqrt(stats.var), spread, 1e-5 * spread)
        assert_close(column_sums(x), exact.sum(1), 4e-6 * abs(exact).sum(1))
        assert_close(pn.softmax(x, 1), *softmax.forward(exact, 1))


def test_columns_that_overflow_are_summed_again_in_every_piece(rng):
    x = crop(rng, F32, 1, 70, 600, 7)
    x[:, :, ::97, 3] *= 1e30
    spread = x.astype(F64).std(1)
    assert_close(np.sqrt(pn.moments(x, 1).var), spread, 1e-5 * spread)


def test_any_thread_count_gives_the_same_bits(rng):
    x = crop(rng, F32, 1, 300, 900, 7)
    assert_same_for_any_thread_count(lambda: (pn.moments(x, 1).var, column_sums(x)))
