"""Where CPython and NumPy keep the fields that compiled code reads. No other module knows.

Offsets are found by looking for known values inside sample objects, and never beyond their ends.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import importlib
import platform
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from primnorm._runtime.lowering import WORD, Intrinsic, WordPointer
from primnorm._runtime.native import C_INT, permanent_address

C_CONTIGUOUS, WRITEABLE = 0x1, 0x400  # among an array's flags

# Places in NumPy's table of C functions, which its ABI fixes.
_ABI_VERSION, _NDARRAY_TYPE, _NEW_FROM_DESCR, _EQUIV_TYPES, _SET_BASE_OBJECT = 0, 2, 94, 182, 282

_METH_FASTCALL = 0x80
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)


class Offsets(NamedTuple):
    """Bytes from the address of an object, which is its `id`."""

    references: int  # a C int; only with the GIL is it all of them
    object_type: int
    tuple_length: int
    tuple_items: int
    array_data: int
    array_rank: int  # a C int
    array_shape: int
    array_strides: int
    array_dtype: int
    array_flags: int  # a C int
    dtype_metadata: int
    float32_bits: int  # of a NumPy scalar; a C int
    string_length: int
    string_hash: int  # -1 until it has been computed


@functools.cache
def offsets() -> Offsets:
    if platform.python_implementation() != "CPython" or _POINTER_BYTES != 8:
        raise _unknown("objects")
    arrays: list[Any] = [
        np.zeros((2, 3, 5), np.float32).T,
        np.broadcast_to(np.zeros(7, np.int8), (11, 7)),
    ]
    tuples = [tuple(arrays * 19), tuple(arrays[::-1] * 23)]
    rank = _find("rank", arrays, [array.ndim for array in arrays], ctypes.c_int)
    dtype = _find("dtype", arrays, [id(array.dtype) for array in arrays])
    shape, strides = _shape_and_strides(arrays, rank, dtype)
    tagged = [np.dtype(name, metadata={name: 0}) for name in ("f4", "i1")]
    metadata = [id(gc.get_referents(each.metadata)[0]) for each in tagged]  # behind a proxy
    scalars = [np.float32(1.5), np.float32(-3.25)]
    strings = ["first" * 20, "second" * 20]
    return Offsets(
        references=0,
        object_type=_find("type", [*arrays, *tuples], [id(type(o)) for o in (*arrays, *tuples)]),
        tuple_length=_find("length", tuples, [len(each) for each in tuples]),
        tuple_items=_find("items", tuples, [id(each[0]) for each in tuples]),
        array_data=_find("data", arrays, [array.ctypes.data for array in arrays]),
        array_rank=rank,
        array_shape=shape,
        array_strides=strides,
        array_dtype=dtype,
        array_flags=_find("flags", arrays, [array.flags.num for array in arrays], ctypes.c_int),
        dtype_metadata=_find("metadata", tagged, metadata),
        float32_bits=_find("value", scalars, [s.view(np.int32) for s in scalars], ctypes.c_int),
        string_length=_find("length", strings, [len(each) for each in strings]),
        string_hash=_find("hash", strings, [hash(each) for each in strings]),
    )


@functools.cache
def array_functions() -> tuple[int, ...]:
    """The addresses of `PyArray_NewFromDescr`, `PyArray_SetBaseObject` and `PyArray_EquivTypes`."""
    kind = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    table = kind(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    if _read(table + 8 * _NDARRAY_TYPE) != id(np.ndarray):
        raise _unknown("its C functions")
    if ctypes.PYFUNCTYPE(ctypes.c_uint)(_read(table + 8 * _ABI_VERSION))() >> 24 != 2:
        raise _unknown("its C functions")
    places = _NEW_FROM_DESCR, _SET_BASE_OBJECT, _EQUIV_TYPES
    return tuple(_read(table + 8 * place) for place in places)


def builtin(name: str, address: int) -> Any:
    """A Python function for the C function at an address, which takes its arguments in an array."""
    text = ctypes.create_string_buffer(name.encode())
    definition = (ctypes.c_int64 * 4)(ctypes.addressof(text), address, _METH_FASTCALL, 0)
    permanent_address((text, definition))
    kind = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    return kind(("PyCFunction_NewEx", ctypes.pythonapi))(definition, None, None)


def _reader(field: str, kind: Any = WORD, is_pointer: bool = False) -> Intrinsic:
    """For native code: from an object's address to one of its fields, or to a pointer to that."""

    def emit(builder: Any, address: Any) -> Any:
        pointer = WordPointer(builder.add(address, WORD(getattr(offsets(), field))), kind)
        return pointer if is_pointer else builder.load(pointer.to_item(builder, 0))

    return Intrinsic(emit)


object_type, references = _reader("object_type"), _reader("references", C_INT)
tuple_length, tuple_items = _reader("tuple_length"), _reader("tuple_items", is_pointer=True)
array_data, array_dtype = _reader("array_data"), _reader("array_dtype")
array_data_field = _reader("array_data", is_pointer=True)
# The strides need not follow the shape in memory: `squeeze` shortens both where they are.
array_shape, array_strides = _reader("array_shape"), _reader("array_strides")
array_rank, array_flags = _reader("array_rank", C_INT), _reader("array_flags", C_INT)
dtype_metadata = _reader("dtype_metadata")
float32_bits = _reader("float32_bits", C_INT)
string_length, string_hash = _reader("string_length"), _reader("string_hash")


def _find(field: str, samples: Sequence[Any], values: Any, kind: Any = ctypes.c_int64) -> int:
    """The first offset at which every sample has its value."""
    size = ctypes.sizeof(kind)
    for offset in range(0, min(map(_own_bytes, samples)) - size + 1, size):
        if [_read(id(sample) + offset, kind) for sample in samples] == list(values):
            return offset
    raise _unknown(f"the {field} of a {type(samples[0]).__name__}")


def _shape_and_strides(arrays: Sequence[Any], rank: int, dtype: int) -> tuple[int, int]:
    """In these samples the strides follow the shape, so the two pointers are known by that."""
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
    return int(kind.__basicsize__ + (kind.__itemsize__ and kind.__itemsize__ * len(sample)))


def _read(address: int, kind: Any = ctypes.c_int64) -> int:
    return int(kind.from_address(address).value)


def _unknown(what: str) -> RuntimeError:
    python = f"{platform.python_implementation()} {platform.python_version()}"
    return RuntimeError(
        f"primnorm cannot tell where {python} with NumPy {np.__version__} keeps {what};"
        " it needs 64-bit CPython and a NumPy 2 that it knows"
    )
