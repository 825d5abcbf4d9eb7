"""All that a plan depends on in a call's arrays, as one `bytes` object to look the plan up by.

Python takes longer to gather and hash the same shapes, strides and dtypes than a kernel takes for
a row of a few thousand elements.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from primnorm._runtime.frame import CACHE_LINE
from primnorm._runtime.jit import jit
from primnorm._runtime.native import OBJECT, address_of, new_bytes, words

# Words of the objects, after their common header. CPython's and NumPy's ABIs keep them in place.
_HEADER = object.__basicsize__
_TYPE, _LENGTH, _ITEMS = -1, 0, 1  # of any object, and of a tuple
_DATA, _RANK, _SHAPE, _STRIDES, _DTYPE, _FLAGS = 0, 1, 2, 3, 5, 6  # of an array
_SCALAR_TYPE, _CODES = 0, 1  # of a dtype: its kind, character, byte order and number
_CONTENTS = bytes.__basicsize__ - 1
_WRITEABLE = 0x400

# The numbers of dtypes that their scalar type and byte order tell in full: NumPy's, then others'.
_LAST_NUMERIC, _HALF = np.dtype(np.clongdouble).num, np.dtype(np.half).num
_FIRST_FOREIGN, _END_FOREIGN = 256, 2048


_LARGE = 1 << 20  # elements; smaller arrays land anywhere, and would need a plan for each place


def is_large_and_aligned(array: Any) -> bool:
    """What a signature tells of an array's address."""
    return bool(array.size >= _LARGE and array.__array_interface__["data"][0] % CACHE_LINE == 0)


def _signature(arrays: Any, ndarray: Any) -> Any:
    """Any other dtype counts by its address, so whoever keeps the result must keep the dtypes."""
    items, wanted = words(address_of(arrays) + _HEADER), address_of(ndarray)
    length = count = items[_LENGTH]
    for index in range(count):
        array = words(items[_ITEMS + index] + _HEADER)
        if array[_TYPE] == wanted:
            length += 2 + 2 * (array[_RANK] & 0xFF)
    result = new_bytes(0, 8 * length)
    signature, end = words(address_of(result) + _CONTENTS), 0
    for index in range(count if address_of(result) else 0):
        array = words(items[_ITEMS + index] + _HEADER)
        signature[end] = array[_TYPE]
        end += 1
        if array[_TYPE] == wanted:
            rank, dtype = array[_RANK] & 0xFF, words(array[_DTYPE] + _HEADER)
            number, byte_order = dtype[_CODES] >> 32, dtype[_CODES] & 0xFF0000
            is_plain = (number <= _LAST_NUMERIC) | (number == _HALF)
            is_plain |= (number >= _FIRST_FOREIGN) & (number < _END_FOREIGN)
            signature[end] = dtype[_SCALAR_TYPE] if is_plain else array[_DTYPE]
            size = 1
            for axis in range(rank):
                size *= words(array[_SHAPE])[axis]
                signature[end + 2 + axis] = words(array[_SHAPE])[axis]
                signature[end + 2 + rank + axis] = words(array[_STRIDES])[axis]
            is_aligned = (size >= _LARGE) & (array[_DATA] % CACHE_LINE == 0)
            signature[end + 1] = rank | is_aligned << 8 | array[_FLAGS] & _WRITEABLE | byte_order
            end += 2 + 2 * rank
    return result


@functools.cache
def signer() -> Any:
    """The compiled function. From a tuple of anything and the type `ndarray`, to bytes."""
    return jit("signature", lambda: _signature, 2, OBJECT, no_rewrites=True).call
