"""A repeated call is known natively by its raw arguments, and never mistaken for another."""

import gc
import sys
import weakref
from unittest import mock

import numpy as np
import pytest

import primnorm as pn
from primnorm._call import public
from tests.safety.calls import FAMILIES, RECIPES, make
from tests.support import F32, assert_refused, assert_same, assert_same_bits, sample, slow_but_for

X = np.float32([[-1, 3], [2, -8]])
# These look at the values of their scales.
THROUGH_PYTHON = {"quantize", "dequantize"}


def in_python():
    return mock.patch.object(public, "execute", wraps=public.execute)


@pytest.mark.parametrize("recipe", slow_but_for(FAMILIES, RECIPES))
def test_a_repeated_call_is_one_native_step(recipe):
    first = make(recipe)
    first.run()
    call = first.placed(lambda array: array.copy(order="K"))
    with in_python() as executed:
        call.check()
    assert executed.call_count == (recipe in THROUGH_PYTHON)


def test_equal_options_are_known_in_new_objects():
    def call():
        layout, steps = pn.Layout("".join("nc")), [pn.post.relu(0.5), pn.post.add(X.copy())]
        options = {"dst_quant": pn.Quant(0.5), "dtype": np.dtype("i1"), "eps": float("1e-3")}
        return pn.batch_norm(X.copy(), layout=layout, post_ops=steps, **options)

    expected = call()
    with in_python() as executed:
        assert_same_bits(call(), expected)
    assert not executed.called


def test_values_that_only_compare_equal_are_told_apart():
    image = np.ones((1, 1, 4, 4), F32)
    for good, bad in [(1, True), (2, 2.0), ((1, 2), (True, 2)), ([2, 2], [2, 2.0])]:
        pn.max_pool(image, good)
        assert_refused(pn.max_pool, "kernel", image, bad)
    signs = [np.signbit(pn.apply(X, pn.post.clip(zero, 9))[0, 0]) for zero in (0.0, -0.0)]
    assert signs == [False, True]
    pn.layer_norm(X, axis=-1)
    assert_refused(pn.layer_norm, "axis", X, axis=2**64 - 1)


def test_what_has_changed_in_an_argument_is_seen():
    steps, scale, data = ["relu"], np.float32([1, 2]), [1.0, 2.0]
    for _ in range(2):
        assert_same(pn.apply(X, steps), np.maximum(X, 0) if steps == ["relu"] else abs(X))
        assert_same(pn.dequantize(X, scale, axis=1), X * scale)
        assert_same(pn.apply(X, pn.post.add(scale)), X + scale)
        assert_same(pn.cast(data, F32), np.float32(data))
        steps[0], scale[0], data[0] = "abs", 5, 7


def test_an_array_that_came_twice_may_be_two_the_next_time(rng):
    x, other = sample(rng, (2, 3, 40))
    pn.add_rms_norm(x, x)
    assert_same(pn.add_rms_norm(x, other)[1], x + other)
    assert_same(pn.add_rms_norm(other, other)[1], other + other)


def test_a_negative_variance_is_still_refused():
    for var in (np.ones(2, F32), np.ones(2), np.ones(4, F32)[::2]):
        pn.batch_norm(X, mean=X[0], var=var)
        var[1] = -1
        assert_refused(pn.batch_norm, "var", X, mean=X[0], var=var)


def test_no_array_is_kept_and_no_reference_leaks():
    x, bias, layout = X.copy(), X[0].copy(), pn.Layout("nc")

    def call(x, bias):
        return pn.batch_norm(x, layout=layout, post_ops=[pn.post.add(bias)], return_stats=True)

    call(x, bias)
    counts = [sys.getrefcount(each) for each in (x, bias, layout)]
    for _ in range(100):
        call(x, bias)
    assert [sys.getrefcount(each) for each in (x, bias, layout)] == counts
    references = [weakref.ref(each) for each in (x, bias, call(x, bias)[0])]
    del x, bias
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_list_that_holds_itself_is_refused():
    pn.layer_norm(X, axis=[-1])
    (axis := [0]).append(axis)
    assert_refused(pn.layer_norm, "axis", X, axis=axis)


@pytest.mark.parametrize("recipe", FAMILIES)
def test_sizes_and_addresses_that_take_turns(recipe):
    """A program keeps what its tapes found for the last sizes."""
    for m in (5, 5, 6, 5, 300, 300, 5, 6, 6):
        make(recipe, m, 24).check()
