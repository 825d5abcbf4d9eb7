"""No call touches a byte outside its arrays, however its work is cut up."""

import numpy as np
import pytest

from primnorm._call.explanation import streams
from primnorm._plan.sizes import value_of
from tests.safety import pages
from tests.safety.calls import EVERY_KERNEL, FAMILIES, RECIPES, make
from tests.safety.isolation import python
from tests.support import assert_same_bits, every_worker, slow_but_for


@pytest.mark.parametrize("recipe", slow_but_for(FAMILIES, RECIPES))
def test_sizes_around_every_width(recipe):
    assert len(pages.sweep(recipe)) == len(pages.SIZES)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", EVERY_KERNEL)
def test_kernels_that_only_larger_arrays_get(recipe):
    assert len(pages.sweep(recipe, pages.LARGER_SHAPES)) == len(pages.LARGER_SHAPES)


@pytest.mark.slow
@pytest.mark.parametrize("machine", pages.MACHINES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_small_arrays_on_a_machine_with_tiny_caches(recipe, machine):
    with pages.planning_for(machine):
        plans = pages.sweep(recipe, pages.TILED_SHAPES)
    assert {plan.target.l1 for plan in plans} == {pages.MACHINES[machine]["l1"]}


@pytest.mark.parametrize("recipe", FAMILIES)
def test_tiny_caches_force_tiles_threads_and_streaming_stores(recipe):
    with pages.planning_for("64 cores"):
        phases = [p for plan in pages.sweep(recipe, [(64, 128)]) for p in plan.phases]
    assert max(value_of(phase.tiles) for phase in phases) > 2
    assert max(value_of(phase.threads) for phase in phases) > 2
    assert any(streams(stage) for phase in phases for stage in phase.stages)


@pytest.mark.parametrize("recipe", FAMILIES)
def test_streaming_stores_to_every_alignment(recipe):
    with pages.planning_for("64 cores"):
        call = make(recipe, 16, 128)
        expected = call.check()
        for offset in (1, 2, 4, 8, 16, 32):
            memory = np.zeros(expected[0].nbytes + 128, np.uint8)
            start = -memory.ctypes.data % 64 + offset
            out = np.ndarray(expected[0].shape, expected[0].dtype, memory, start)
            call.but(out=out).assert_gives(expected)
            out[...] = 0
            assert not memory.any()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", FAMILIES)
def test_64_threads_give_the_bits_of_one(recipe):
    with pages.planning_for("64 cores"):
        call = make(recipe, 67, 131)
        with every_worker():
            shared = call.check()
        with pages.threads(1):
            for got, expected in zip(call.results(), shared, strict=True):
                assert_same_bits(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("at_end", "offset"), [(False, -1), (True, 5)])
def test_the_pages_are_really_protected(at_end, offset):
    code = f"""if True:
        import ctypes, sys, numpy
        from tests.safety.pages import Fence
        if sys.platform != "win32":
            import resource
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        array = Fence({at_end})(numpy.ones(5, "u1"))
        ctypes.string_at(array.ctypes.data + {offset}, 1)[0]
    """
    with pytest.raises(AssertionError, match=r"Segmentation fault|Bus error|access violation"):
        python("-c", code)
