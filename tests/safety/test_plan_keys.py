"""A recipe serves just the calls that it is right for, and as many of those as it can."""

import pickle

import numpy as np
import pytest

import primnorm as pn
from primnorm._call.program_cache import program_cache
from tests.safety.calls import RECIPES, make
from tests.support import BF16, E4M3, E5M2, assert_same_bits, random_bits


def recipe_count():
    return len(program_cache.programs())


def test_arrays_that_differ_in_anything_get_their_own_result(rng):
    square = random_bits(rng, (4, 4), "f4")
    dtypes = ["i4", "u4", ">f4", "S4", "V4", "M8[s]", "M8[ms]", "f2", BF16, E4M3, E5M2]
    arrays = [
        square,
        square.T,
        square[:2],
        square[:, :2],
        square[::-1],
        square[None],
        square[0, 0, ...],
    ]
    arrays += [np.broadcast_to(square[0], (4, 4)), *(random_bits(rng, (4, 4), d) for d in dtypes)]
    for x in arrays * 2:
        assert_same_bits(pn.transpose(x), x.T.astype(x.dtype.newbyteorder("=")))


@pytest.mark.parametrize("dtype", ["f4", ">f8", BF16])
def test_an_unpickled_array_finds_its_plan(dtype):
    x = np.ones((3, 5), dtype)
    pn.transpose(x)
    before = recipe_count()
    pn.transpose(pickle.loads(pickle.dumps(x)).view(pickle.loads(pickle.dumps(x.dtype))))
    assert recipe_count() == before


def test_an_out_that_has_become_read_only_is_refused():
    x, out = np.ones((2, 3, 5), "f4")
    pn.layer_norm(x, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        pn.layer_norm(x, out=out)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_made_for_one_size_gives_another_the_bits_of_its_own(rng, recipe):
    calls = [make(recipe, int(m), 24) for m in (*rng.integers(1, 12, 4), *rng.integers(12, 300, 4))]
    reused = [call.check() for call in calls]
    for call, expected in zip(calls, reused, strict=True):
        program_cache.shrink_to(0)
        call.assert_gives(expected)


def test_the_least_recently_used_recipes_go_first():
    program_cache.shrink_to(0)
    first, second, third = (np.ones((2, n), "f4") for n in (1001, 1002, 1003))
    for x in (first, second, third, first):
        pn.layer_norm(x)
    newest, _, oldest = program_cache.programs()
    program_cache.shrink_to(newest.total_bytes + oldest.total_bytes)
    assert list(map(id, program_cache.programs())) == [id(newest), id(oldest)]
