"""Plans for machines with many cores: large calls keep them busy, with little scratch."""

import math
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest

import primnorm as pn
from primnorm import dispatch
from primnorm._plan.sizes import value_of
from tests.reference import pool
from tests.safety import calls
from tests.support import F32, U8

LARGE = 64 << 20  # bytes that a call moves, and that its threads' scratch may always take
MATTERS = 1 / 64  # of a call's work: one thread takes as long for that as all do for the rest

zeros = partial(np.zeros, dtype=F32)
PHOTO = zeros((4320, 7680, 3), dtype=U8)
OTHER_CALLS = {
    "thumbnail": partial(pn.resize, PHOTO, 8, layout="hwc"),
    "small thumbnail": partial(pn.resize, PHOTO, 32, layout="hwc"),
    "enlarged": partial(pn.resize, PHOTO[:1080, :1920], (4320, 7680), layout="hwc"),
    "wide box": partial(pn.avg_pool, zeros((3000, 3000)), 301, 1, 150, layout="hw"),
    "wide box of bytes": partial(pn.avg_pool, PHOTO, 301, 1, 150, layout="hwc", dtype=U8),
    "wide maximum": partial(pn.max_pool, zeros((3000, 3000)), 301, 1, 150, layout="hw"),
    "local variance": partial(pn.var_pool, zeros((256, 256, 256)), 41, 1, 20, layout="dhw"),
    "rolling mean": partial(pn.avg_pool, zeros(1 << 24), 50_000, 1, axes=0),
    "column moments": partial(pn.moments, zeros((16384, 1024)), 0),
    "column extrema": partial(pn.extrema, zeros((16384, 1024)), 0),
    "column softmax": partial(pn.softmax, zeros((8192, 1024)), 0),
    "global average": partial(pn.adaptive_avg_pool, zeros((1, 512, 512, 64)), 1, layout="nhwc"),
    "one image": partial(pn.group_norm, zeros((1, 128, 256, 256)), 8),
}


@contextmanager
def planning_for(cores):
    caches = {"l1": 32 << 10, "l2": 1 << 20, "l3": 32 << 20, "l3_cores": 8}
    target = dispatch.target()._replace(cores=cores, **caches)
    with mock.patch.object(dispatch, "target", lambda: target):
        yield


def bytes_of(plan):
    inputs = (math.prod(map(value_of, a.shape)) * a.dtype.itemsize for a in plan.inputs if a)
    return sum(inputs) + sum(value_of(output.nbytes) for output in plan.outputs)


def no_windows(counts):
    return np.broadcast_to(0, (*counts, 1))


def first_taps(x, table):
    shape = *x.shape[:2], *table.shape[:-1]
    return pool.Maxima(None, np.zeros(shape, np.int64), np.zeros(shape, U8))


@mock.patch.object(calls, "sample", lambda _, shape, dtype: np.zeros(shape, dtype))
@mock.patch.multiple(
    pool,
    windows=lambda spatial, **window: no_windows(pool.geometry(spatial, **window)[0]),
    adaptive_windows=lambda spatial, output_size: no_windows(np.resize(output_size, len(spatial))),
    max_pool=first_taps,
)
def large_plan(recipe, aspect):
    """Values do not matter to a plan, so they are zeros, and the reference makes no tables."""
    side = 64
    while (size := bytes_of(plan := calls.make(recipe, side * aspect, side).plan())) < LARGE:
        side = math.ceil(side * min(4, 1.02 * math.sqrt(LARGE / size)))
    return plan


def assert_shares_well(plan, cores):
    total = sum(value_of(phase.moved) for phase in plan.phases)
    for phase in plan.phases:
        threads = min(value_of(phase.threads), cores)
        share = value_of(phase.moved) / total
        assert 2 * threads >= cores or share < MATTERS or share / threads < MATTERS / 4
        assert threads * value_of(phase.scratch_bytes) <= max(LARGE, bytes_of(plan))


@pytest.mark.slow
@pytest.mark.parametrize("aspect", [1, 16])
@pytest.mark.parametrize("recipe", [name for name in calls.RECIPES if "cast_" not in name])
def test_the_catalogue(recipe, aspect):
    for cores in (16, 64):
        with planning_for(cores):
            assert_shares_well(large_plan(recipe, aspect), cores)


@pytest.mark.parametrize("cores", [16, 64])
@pytest.mark.parametrize("name", OTHER_CALLS)
def test_calls_that_are_hard_to_share(name, cores):
    call = OTHER_CALLS[name]
    with planning_for(cores):
        assert_shares_well(pn.explain(call.func, *call.args, **call.keywords)._plan, cores)
