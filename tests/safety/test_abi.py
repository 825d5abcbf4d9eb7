"""The offsets into CPython's and NumPy's objects are found, never guessed."""

import ctypes

import numpy as np
import pytest

from primnorm._runtime import abi


def word(address):
    return ctypes.c_int64.from_address(address).value


def test_the_offsets_hold_for_other_objects():
    at, array = abi.offsets(), np.ones((4, 6, 9), ">f8")[::2, :, ::-1]
    items = None, array, 3
    assert word(id(items) + at.tuple_length) == 3
    assert word(id(items) + at.tuple_items + 8) == id(array)
    assert word(id(array) + at.object_type) == id(np.ndarray)
    assert word(id(array) + at.array_data) == array.ctypes.data
    assert word(id(array) + at.array_dtype) == id(array.dtype)
    for offset, values in ((at.array_shape, array.shape), (at.array_strides, array.strides)):
        assert tuple(word(word(id(array) + offset) + 8 * axis) for axis in range(3)) == values


def test_a_field_that_is_not_found_raises(monkeypatch):
    monkeypatch.setattr(abi, "_own_bytes", lambda sample: object.__basicsize__)
    with pytest.raises(RuntimeError, match=r"cannot tell where CPython .* keeps the rank"):
        abi.offsets.__wrapped__()
