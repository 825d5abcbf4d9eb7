"""All that a plan depends on in a call's arrays, as one `bytes` object to look the plan up by.

Python takes longer to gather and hash the same shapes, strides and dtypes than a kernel takes for
a row of a few thousand elements.
"""

from __future__ import annotations

import functools
from typing import Any

from primnorm._runtime import abi
from primnorm._runtime.frame import CACHE_LINE
from primnorm._runtime.jit import jit
from primnorm._runtime.native import OBJECT, address_of, c_ints, new_bytes, words

_LARGE = 1 << 20  # elements; smaller arrays land anywhere, and would need a plan for each place


def is_large_and_aligned(array: Any) -> bool:
    """What a signature tells of an array's address."""
    return bool(array.size >= _LARGE and array.__array_interface__["data"][0] % CACHE_LINE == 0)


def _signature_function() -> Any:
    at, writeable = abi.offsets(), abi.WRITEABLE

    def signature(arrays: Any, ndarray: Any) -> Any:
        """A dtype counts by its address, so whoever keeps the result must keep the dtypes."""
        items, wanted = words(address_of(arrays) + at.tuple_items), address_of(ndarray)
        length = count = words(address_of(arrays) + at.tuple_length)[0]
        for index in range(count):
            if words(items[index] + at.object_type)[0] == wanted:
                length += 2 + 2 * c_ints(items[index] + at.array_rank)[0]
        result = new_bytes(0, 8 * length)
        written, end = words(address_of(result) + at.bytes_contents), 0
        for index in range(count if address_of(result) else 0):
            array = items[index]
            written[end] = words(array + at.object_type)[0]
            end += 1
            if written[end - 1] == wanted:
                rank, size = c_ints(array + at.array_rank)[0], 1
                shape = words(words(array + at.array_shape)[0])
                strides = words(words(array + at.array_strides)[0])
                for axis in range(rank):
                    size *= shape[axis]
                    written[end + 2 + axis] = shape[axis]
                    written[end + 2 + rank + axis] = strides[axis]
                is_aligned = (size >= _LARGE) & (words(array + at.array_data)[0] % CACHE_LINE == 0)
                flags = c_ints(array + at.array_flags)[0] & writeable
                written[end] = words(array + at.array_dtype)[0]
                written[end + 1] = rank | is_aligned << 8 | flags
                end += 2 + 2 * rank
        return result

    return signature


@functools.cache
def signer() -> Any:
    """The compiled function. From a tuple of anything and the type `ndarray`, to bytes."""
    return jit(("signature", abi.offsets()), _signature_function, 2, OBJECT, no_rewrites=True).call
