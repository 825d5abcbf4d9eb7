"""Arrays as they really come give the result of a clean copy."""

import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from primnorm._plan.sizes import value_of
from tests.safety.calls import FAMILIES, RECIPES, make
from tests.safety.oracle import arrays_of
from tests.safety.pages import Fence
from tests.support import assert_same_bits, slow_but_for


def filled(view, array):
    view[...] = array
    return view


def unaligned(array):
    memory = np.zeros(array.nbytes + 1, np.uint8)
    return filled(np.ndarray(array.shape, array.dtype, memory, 1), array)


def odd_unit_axes(array):
    strides = [s if n > 1 else -12345 for n, s in zip(array.shape, array.strides, strict=True)]
    return as_strided(array.copy(), strides=strides)


def reversed_axes(array):
    return np.flip(Fence(at_end=False)(np.flip(array)))


def every_other(array):
    """Its last element is the last before a protected page."""
    memory = Fence(at_end=True)(np.zeros((*array.shape, 2), array.dtype))
    return filled(memory[..., 1], array)


def cropped(array):
    memory = np.full([n + 2 for n in array.shape], 77, array.dtype)
    return filled(memory[(slice(1, -1),) * array.ndim], array)


def fortran(array):
    return Fence(at_end=True)(array.T).T


def big_endian(array):
    return Fence(at_end=True)(array.astype(array.dtype.newbyteorder(">")))


FORMS = [
    unaligned,
    odd_unit_axes,
    *(
        pytest.param(form, marks=pytest.mark.slow)
        for form in (reversed_axes, every_other, cropped, fortran, big_endian)
    ),
]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("recipe", FAMILIES)
def test_every_array_and_out_in_an_odd_form(recipe, form):
    call = make(recipe)
    odd = call.with_out().placed(form)
    call.verify(odd.run())
    for key, array in call.arrays.items():
        np.testing.assert_array_equal(odd.arguments[key], array)


@pytest.mark.parametrize("recipe", FAMILIES)
def test_a_strided_out_keeps_what_lies_between_its_rows(recipe):
    call = make(recipe)
    out = cropped(call.with_out().arguments["out"])
    call.verify(call.but(out=out).run())
    out[...] = 77
    assert (out.base == 77).all()


def squeezed(rng, array):
    """The same view, from `squeeze`, which leaves a gap between the shape and the strides."""
    added = rng.integers(1, 4)
    axes = tuple(rng.choice(array.ndim + added, added, replace=False))
    return np.expand_dims(array, axes).squeeze(axes)


@pytest.mark.parametrize("recipe", slow_but_for(FAMILIES, RECIPES))
def test_squeezed_arrays_in_a_first_and_a_repeated_call(rng, recipe):
    for m in (5, 5, 6):  # the first call, the same again, and one of another size
        call = make(recipe, m).with_out()
        views = call.placed(cropped)
        call.verify(views.placed(lambda array: squeezed(rng, array)).run())
        for key, view in views.arrays.items():
            if key != "out":
                assert_same_bits(view, call.arguments[key])
            view[...] = view.base.flat[0]  # the margin's value, so only stray writes differ
            assert_same_bits(view.base, np.full_like(view.base, 77))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", FAMILIES)
def test_large_arrays_in_different_memory_orders(recipe):
    call = make(recipe, 130, 260)
    for key, array in call.with_out().arrays.items():
        if key != "x":
            call.verify(call.but(**{key: fortran(array)}).run())


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("recipe", FAMILIES)
def test_zero_strides(recipe, axis):
    def repeated(array):
        return np.broadcast_to(Fence(at_end=True)(array.take([0], axis)), array.shape)

    call = make(recipe)
    call = call.but(**{k: repeated(a) for k, a in call.arrays.items() if k != "indices"})
    assert call.check()


@pytest.mark.parametrize("recipe", FAMILIES)
def test_read_only_memory_maps(recipe, tmp_path):
    call, paths = make(recipe), (tmp_path / f"{n}.npy" for n in itertools.count())

    def mapped(array, mode="r"):
        np.save(path := next(paths), array)
        return np.load(path, mode)

    expected = call.check()
    call.placed(mapped).assert_gives(expected)
    out = mapped(np.zeros_like(expected[0]), "r+")
    call.but(out=out).run()
    out.flush()
    assert_same_bits(np.load(out.filename), expected[0])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", FAMILIES)
def test_lists(recipe):
    call = make(recipe)
    call.verify(result := call.placed(np.ndarray.tolist).run())
    assert arrays_of(result)[0].dtype == np.float64


@pytest.mark.parametrize("recipe", FAMILIES)
def test_torch_tensors(recipe, torch):
    call = make(recipe)
    call.with_out().placed(torch.tensor).assert_gives(call.check())


@pytest.mark.parametrize("recipe", FAMILIES)
def test_empty_arrays_that_point_at_a_protected_page(recipe):
    call = make(recipe).with_out()
    batched = {key: array[:0] for key, array in call.arrays.items() if array.ndim > 1}
    first, *gradients = call.but(**batched).placed(Fence(at_end=True)).results()
    assert first.shape == batched["out"].shape
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.slow
@pytest.mark.parametrize("form", [cropped, big_endian])
@pytest.mark.parametrize("recipe", FAMILIES)
def test_a_large_odd_memory_map_is_not_copied(recipe, form, tmp_path):
    call = make(recipe, 1000, 1000).with_out()
    x = call.arguments["x"]
    shape = [n + 2 for n in x.shape] if form is cropped else x.shape
    file = np.memmap(tmp_path / "x", form(x).dtype, "w+", shape=tuple(shape))
    odd = call.but(x=filled(file[tuple(slice(-n, None) for n in x.shape)], x))
    odd.run()  # compiles
    tracemalloc.start()
    try:
        result = odd.run()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    scratch = max(value_of(p.scratch_bytes) for p in odd.plan().phases)  # unseen by Python
    assert peak + scratch < x.nbytes / 4
    got = arrays_of(result)[0].copy()
    np.testing.assert_allclose(got, call.results()[0], rtol=1e-4, atol=1e-4)
