"""`out` may overlap any input in any way."""

import numpy as np
import pytest

import primnorm as pn
from tests.safety import pages
from tests.safety.calls import FAMILIES, RECIPES, make
from tests.support import F16, F32, assert_same, sample, slow_but_for

WITH_OUT = [recipe for recipe in RECIPES if "out" in make(recipe).parameters]


def shifts(array, out):
    """Distances in bytes from an input to `out`: none, a little either way, and barely touching."""
    step = out.itemsize
    return {0, 1, step, -step, 64 * step, -64 * step, array.nbytes - step, step - out.nbytes}


def sharing(call, key, shift, written="out"):
    """The call with `written` at `shift` bytes from an input, in views that share no base."""
    array, out = call.arguments[key], call.arguments[written]
    start = out.nbytes + abs(shift)
    memory = bytearray(2 * start + array.nbytes)
    moved = np.ndarray(array.shape, array.dtype, memoryview(memory), start)
    moved[...] = array
    out = np.ndarray(out.shape, out.dtype, memoryview(memory), start + shift)
    return call.but(**{key: moved, written: out})


def check_every_shift(call, written="out"):
    expected = call.check()
    call = call.but(**{written: expected[written == "sum_out"].copy()})
    for key, array in call.arrays.items():
        for shift in shifts(array, call.arguments[written]) if key != written else ():
            print(key, shift)
            sharing(call, key, shift, written).assert_gives(expected)


@pytest.mark.parametrize("recipe", slow_but_for(FAMILIES, WITH_OUT))
def test_out_on_or_beside_each_input(recipe):
    check_every_shift(make(recipe))


@pytest.mark.parametrize("recipe", slow_but_for(FAMILIES, WITH_OUT))
def test_the_same_in_tiles_on_many_threads(recipe):
    with pages.planning_for("64 cores"):
        check_every_shift(make(recipe, 32, 64))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["add_layer_norm", "add_rms_norm"])
def test_sum_out_on_or_beside_each_input(recipe):
    check_every_shift(make(recipe), "sum_out")


@pytest.mark.slow
def test_out_and_sum_out_may_be_the_two_inputs_but_not_each_other():
    call = make("add_layer_norm")
    expected = call.check()
    for keys in (("x", "residual"), ("residual", "x")):
        own = call.placed(np.copy)
        own.but(out=own.arguments[keys[0]], sum_out=own.arguments[keys[1]]).assert_gives(expected)
    both = sharing(call.with_out().but(sum_out=expected[1]), "sum_out", 4)
    with pytest.raises(ValueError, match="sum_out"):
        both.run()
    assert_same(both.arguments["sum_out"], expected[1])


@pytest.mark.slow
@pytest.mark.parametrize("turn", [np.flipud, np.flip, np.transpose])
@pytest.mark.parametrize("recipe", FAMILIES)
def test_out_runs_through_its_input_in_another_order(recipe, turn):
    call = make(recipe)
    shared = sharing(call.with_out(), "dy" if "dy" in call.arrays else "x", 0)
    out = shared.arguments["out"]
    call.verify(shared.but(out=turn(out.reshape(turn(out).shape))).run())


@pytest.mark.slow
def test_out_between_the_elements_of_its_input():
    call = make("layer_norm")
    pairs = np.stack([call.arguments["x"]] * 2, axis=-1)
    call.verify(call.but(x=pairs[..., 0], out=pairs[..., 1]).run())
    assert_same(pairs[..., 0], call.arguments["x"])


@pytest.mark.slow
def test_in_place_where_the_statistics_are_redone_wide():
    call = make("layer_norm")
    call = call.but(x=call.arguments["x"] * np.float32(1e30)).with_out()
    sharing(call, "x", 0).assert_gives(call.check())


def test_a_square_is_transposed_onto_itself(rng):
    x = sample(rng, (67, 67))
    expected = x.T.copy()
    assert_same(pn.transpose(x, out=x), expected)


@pytest.mark.slow
def test_accumulating_onto_the_input(rng):
    x = sample(rng, (67, 67))
    expected = x.T + x
    assert_same(pn.reorder(x, "ab", "ba", beta=1, out=x), expected)


@pytest.mark.slow
def test_widening_within_one_buffer(rng):
    out = np.zeros(1000, F32)
    x = out.view(F16)[:1000]
    x[...] = expected = sample(rng, 1000, F16)
    assert_same(pn.cast(x, F32, out=out), expected.astype(F32))


def test_a_tensor_and_an_array_on_the_same_memory(torch):
    call = make("layer_norm").with_out()
    shared = sharing(call, "x", 8)
    shared.but(out=torch.from_numpy(shared.arguments["out"])).assert_gives(call.check())
