"""The raw operations that the runtime's native code needs and Numba lacks."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import (
    NativeValue,
    box,
    intrinsic,
    models,
    register_jitable,
    register_model,
    unbox,
)


class _Object(types.Opaque):
    """Any Python object, passed in and out as it is."""


register_model(_Object)(models.OpaqueModel)
box(_Object)(lambda _, value, context: value)
unbox(_Object)(lambda _, value, context: NativeValue(value))
OBJECT = _Object("object")

STACK_BYTES = 16 << 10

# For a function that other native code calls.
helper = register_jitable(error_model="numpy", _nrt=False, no_rewrites=True, fastmath=False)


def _c_function(name: str, arguments: int, result: Any = types.intp) -> Any:
    """Pointers, to objects too, are integers here."""
    return types.ExternalFunction(name, result(*[types.intp] * arguments))


malloc, free = _c_function("malloc", 1), _c_function("free", 1, types.void)
memcpy, memset = _c_function("memcpy", 3), _c_function("memset", 3)
yield_cpu = _c_function("SwitchToThread" if sys.platform == "win32" else "sched_yield", 0)

add_reference = _c_function("Py_IncRef", 1, types.void)
drop_reference = _c_function("Py_DecRef", 1, types.void)  # which passes over a null pointer
new_bool = _c_function("PyBool_FromLong", 1)
new_integer = _c_function("PyLong_FromLongLong", 1)
as_integer = _c_function("PyLong_AsLongLong", 1)
new_tuple = _c_function("PyTuple_New", 1)
set_item = _c_function("PyTuple_SetItem", 3, types.intc)
call_with = _c_function("PyObject_CallOneArg", 2)
get_context_variable = _c_function("PyContextVar_Get", 3, types.intc)
raise_no_memory = _c_function("PyErr_NoMemory", 0)
release_gil = _c_function("PyEval_SaveThread", 0)
acquire_gil = _c_function("PyEval_RestoreThread", 1, types.void)
acquire_lock = _c_function("PyThread_acquire_lock", 2, types.intc)
acquire_lock_within = _c_function("PyThread_acquire_lock_timed", 3, types.intc)  # microseconds
release_lock = _c_function("PyThread_release_lock", 1, types.void)


def _pointer_to(kind: Any) -> Any:
    """The function that takes an address as a value of this Numba type."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return intrinsic(lambda _, address: (kind(types.intp), emit))


words = _pointer_to(types.CPointer(types.intp))
c_ints = _pointer_to(types.CPointer(types.intc))
as_object = _pointer_to(OBJECT)


def _record_dtype(fields: Any, pitch: int | None = None) -> np.dtype[Any]:
    names = fields._fields
    layout = {"names": names, "formats": [np.int64] * len(names)}
    return np.dtype({**layout, "itemsize": pitch or 8 * len(names)}, align=True)  # type: ignore[call-overload, no-any-return]


def record_view(fields: Any) -> Any:
    """For a named tuple of ints, the function that sees the words at an address by those names."""
    return _pointer_to(from_dtype(_record_dtype(fields)))


def permanent_records(fields: Any, count: int, pitch: int | None = None) -> Any:
    """Zeroed records that are never freed, since workers outlive the interpreter."""
    dtype = _record_dtype(fields, pitch)
    memory = np.zeros(count * dtype.itemsize + 64, np.uint8)
    permanent_address(memory)
    return np.ndarray(count, dtype, memory, -memory.ctypes.data % 64).view(np.recarray)


def permanent_address(value: Any) -> int:
    """Of a Python object, which from now on is never freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return id(value)


@intrinsic
def address_of(_: Any, value: Any) -> Any:
    """A Python object's `id`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(values[0], context.get_value_type(types.intp))

    return types.intp(OBJECT), emit


def _word_pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())


def _atomic(operation: str) -> Any:
    """The function that changes a word atomically, and returns what it was."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _word_pointer(builder, values[0])
        return builder.atomic_rmw(operation, pointer, values[1], "acq_rel")

    return intrinsic(lambda _, address, value: (types.intp(types.intp, types.intp), emit))


fetch_and_add, exchange = _atomic("add"), _atomic("xchg")


@intrinsic
def compare_and_swap(_: Any, address: Any, expected: Any, value: Any) -> Any:
    """Set a word if it is as expected, and return whether it was."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _word_pointer(builder, values[0])
        return builder.extract_value(builder.cmpxchg(pointer, *values[1:], "acq_rel", "acquire"), 1)

    return types.boolean(types.intp, types.intp, types.intp), emit


@intrinsic
def load_atomically(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_word_pointer(builder, values[0]), "acquire", 8)

    return types.intp(types.intp), emit


@intrinsic
def invoke(_: Any, address: Any, arguments: Any) -> Any:
    """Call the compiled function at an address with a tuple of integers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kinds, convention = [types.intp] * len(arguments), context.call_conv
        pointer = convention.get_function_type(types.intp, kinds).as_pointer()
        unpacked = [builder.extract_value(values[1], i) for i in range(len(kinds))]
        callee = builder.inttoptr(values[0], pointer)
        return convention.call_function(builder, callee, types.intp, kinds, unpacked)[1]

    return types.intp(types.intp, arguments), emit


@intrinsic
def call_c(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of integers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = values[0].type
        callee = builder.inttoptr(
            values[0], ir.FunctionType(word, [word] * len(arguments)).as_pointer()
        )
        return builder.call(
            callee, [builder.extract_value(values[1], i) for i in range(len(arguments))]
        )

    return types.intp(types.intp, types.UniTuple(types.intp, len(arguments))), emit


@intrinsic
def stack_memory(_: Any) -> Any:
    """The address of `STACK_BYTES` in the calling function's frame."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            memory = builder.alloca(ir.ArrayType(ir.IntType(64), STACK_BYTES // 8))
        return builder.ptrtoint(memory, ir.IntType(64))

    return types.intp(), emit


@intrinsic
def nanoseconds(_: Any) -> Any:
    """CPython's performance counter, which needs no GIL."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word, declare = ir.IntType(64), cgutils.get_or_insert_function
        if sys.version_info < (3, 13):
            kind = ir.FunctionType(word, [])
            return builder.call(declare(builder.module, kind, "_PyTime_GetPerfCounter"), [])
        time = cgutils.alloca_once(builder, word)
        kind = ir.FunctionType(ir.IntType(32), [time.type])
        builder.call(declare(builder.module, kind, "PyTime_PerfCounterRaw"), [time])
        return builder.load(time)

    return types.intp(), emit


@intrinsic
def fence(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), emit
