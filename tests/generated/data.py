"""Data as people have it."""

import numpy as np

from tests.reference.narrowing import HAS_EXTENDED, is_integer, limits, narrow
from tests.support import sample


def ordinary(rng, shape, dtype):
    return np.asarray(rng.random(shape) < 0.5) if dtype == np.bool_ else sample(rng, shape, dtype)


def offset(rng, shape, dtype):
    """Prices, coordinates and times: integers lie beyond 2**24 or 2**53 if their type has room."""
    if dtype == np.bool_:
        return np.ones(shape, dtype)
    noise = rng.integers(0, rng.choice([3, 12, 100]), shape)
    if is_integer(dtype):
        highest = limits(dtype)[1] if HAS_EXTENDED else min(limits(dtype)[1], 2**52)
        return np.asarray(noise.astype(dtype) + dtype.type(highest // 2 - 100 * (highest > 255)))
    level = min(rng.choice([1e3, -1e5, 1.7e9, 1e15]), limits(dtype)[1] / 4)
    return narrow(level + noise * rng.choice([0.01, 1]), dtype, saturate=True)


def constant(rng, shape, dtype):
    return np.full(shape, rng.choice([ordinary, offset])(rng, (), dtype), dtype)


def _patched(rng, shape, dtype, values):
    """Ordinary data with a run of each value, which may be all of it."""
    x = ordinary(rng, shape, dtype)
    for value in values:
        start, stop = np.sort(rng.integers(-x.size // 2, x.size + x.size // 2 + 1, 2).clip(0))
        x.flat[start : start + 1 if rng.random() < 0.3 else stop] = value
    return x


def fill_values(rng, shape, dtype):
    """The ends of the type."""
    if dtype == np.bool_ or (dtype.itemsize == 8 and not HAS_EXTENDED):
        return ordinary(rng, shape, dtype)
    ends = np.array(limits(dtype), dtype)
    return _patched(rng, shape, dtype, rng.permutation(ends)[: rng.integers(1, 3)])


def huge_or_tiny(rng, shape, dtype):
    """Whose squares are out of range."""
    if dtype not in (np.float32, np.float64) or not HAS_EXTENDED:
        return ordinary(rng, shape, dtype)
    factor = float(np.finfo(dtype).max) ** rng.choice([-0.8, -0.51, 0.51, 0.8])
    return np.asarray(ordinary(rng, shape, dtype) * dtype.type(factor))


def infinities(rng, shape, dtype):
    if is_integer(dtype):
        return ordinary(rng, shape, dtype)
    return _patched(rng, shape, dtype, rng.permutation([np.inf, -np.inf])[: rng.integers(1, 3)])


def gaps(rng, shape, dtype):
    return (
        ordinary(rng, shape, dtype) if is_integer(dtype) else _patched(rng, shape, dtype, [np.nan])
    )


KINDS = {
    each.__name__: each
    for each in (ordinary, offset, constant, fill_values, huge_or_tiny, infinities, gaps)
}
