"""Where CPython and NumPy keep the fields that compiled code reads. No other module knows.

Offsets are found by looking for known values inside sample objects, and never beyond their ends.
"""

from __future__ import annotations

import ctypes
import functools
import platform
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

WRITEABLE = 0x400  # among an array's flags

_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


class Offsets(NamedTuple):
    """Bytes from the address of an object, which is its `id`."""

    object_type: int
    tuple_length: int
    tuple_items: int
    bytes_contents: int
    array_data: int
    array_rank: int  # a C int
    array_shape: int
    array_strides: int
    array_dtype: int
    array_flags: int  # a C int


@functools.cache
def offsets() -> Offsets:
    if platform.python_implementation() != "CPython" or _POINTER_BYTES != 8:
        raise _unknown("objects")
    arrays = [np.zeros((2, 3, 5), np.float32).T, np.broadcast_to(np.zeros(7, np.int8), (11, 7))]
    tuples = [tuple(arrays * 19), tuple(arrays[::-1] * 23)]
    texts = [b"primnorm", b"offsets?"]
    rank = _find("rank", arrays, [array.ndim for array in arrays], ctypes.c_int)
    dtype = _find("dtype", arrays, [id(array.dtype) for array in arrays])
    shape, strides = _shape_and_strides(arrays, rank, dtype)
    return Offsets(
        object_type=_find("type", [*arrays, *tuples], [id(type(o)) for o in (*arrays, *tuples)]),
        tuple_length=_find("length", tuples, [len(each) for each in tuples]),
        tuple_items=_find("items", tuples, [id(each[0]) for each in tuples]),
        bytes_contents=_find("contents", texts, np.frombuffer(b"".join(texts), np.int64)),
        array_data=_find("data", arrays, [array.ctypes.data for array in arrays]),
        array_rank=rank,
        array_shape=shape,
        array_strides=strides,
        array_dtype=dtype,
        array_flags=_find("flags", arrays, [array.flags.num for array in arrays], ctypes.c_int),
    )


def _find(field: str, samples: Sequence[Any], values: Any, kind: Any = ctypes.c_int64) -> int:
    """The first offset at which every sample has its value."""
    size = ctypes.sizeof(kind)
    for offset in range(0, min(map(_own_bytes, samples)) - size + 1, size):
        if [_read(id(sample) + offset, kind) for sample in samples] == list(values):
            return offset
    raise _unknown(f"the {field} of a {type(samples[0]).__name__}")


def _shape_and_strides(arrays: Sequence[Any], rank: int, dtype: int) -> tuple[int, int]:
    """NumPy keeps both in one block, so their pointers are known by their distance."""
    for offset in range(rank + _POINTER_BYTES, dtype - _POINTER_BYTES, _POINTER_BYTES):
        starts = [_read(id(array) + offset) for array in arrays]
        middles = [_read(id(array) + offset + _POINTER_BYTES) for array in arrays]
        found = list(zip(arrays, starts, middles, strict=True))
        if all(middle - start == 8 * array.ndim for array, start, middle in found) and all(
            [_read(start + 8 * i) for i in range(2 * array.ndim)] == [*array.shape, *array.strides]
            for array, start, _ in found
        ):
            return offset, offset + _POINTER_BYTES
    raise _unknown("the shape of an ndarray")


def _own_bytes(sample: Any) -> int:
    kind = type(sample)
    return int(kind.__basicsize__ + kind.__itemsize__ * len(sample))


def _read(address: int, kind: Any = ctypes.c_int64) -> int:
    return int(kind.from_address(address).value)


def _unknown(what: str) -> RuntimeError:
    python = f"{platform.python_implementation()} {platform.python_version()}"
    return RuntimeError(
        f"primnorm cannot tell where {python} with NumPy {np.__version__} keeps {what};"
        " it needs 64-bit CPython and a NumPy 2 that it knows"
    )
