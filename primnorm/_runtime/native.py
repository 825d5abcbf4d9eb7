"""The primitives of the runtime's native code: memory, atomics, and C functions."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from primnorm._runtime import cpu
from primnorm._runtime.lowering import WORD, Intrinsic, Struct, WordPointer, as_word

STACK_BYTES = 16 << 10

C_INT, _VOID = ir.IntType(32), ir.VoidType()


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _c_function(name: str, result: Any = WORD) -> Intrinsic:
    """Its arguments are words. So are pointers, to objects too."""
    return Intrinsic(lambda builder, *arguments: emit_call(builder, name, result, *arguments))


malloc, free = _c_function("malloc"), _c_function("free", _VOID)
memcpy, memset = _c_function("memcpy"), _c_function("memset")
yield_cpu = _c_function("SwitchToThread" if sys.platform == "win32" else "sched_yield")

add_reference = _c_function("Py_IncRef", _VOID)
drop_reference = _c_function("Py_DecRef", _VOID)  # which passes over a null pointer
new_bool = _c_function("PyBool_FromLong")
new_integer = _c_function("PyLong_FromLongLong")
as_integer = _c_function("PyLong_AsLongLong")
new_bytes = _c_function("PyBytes_FromStringAndSize")
new_tuple, as_tuple = _c_function("PyTuple_New"), _c_function("PySequence_Tuple")
list_length, list_item = _c_function("PyList_Size"), _c_function("PyList_GetItem")
set_item = _c_function("PyTuple_SetItem", C_INT)
dict_item, next_dict_item = _c_function("PyDict_GetItem"), _c_function("PyDict_Next", C_INT)
length_of, hash_of = _c_function("PyObject_Size"), _c_function("PyObject_Hash")
get_attribute = _c_function("PyObject_GetAttr")
call_with, call_with_all = _c_function("PyObject_CallOneArg"), _c_function("PyObject_Vectorcall")
get_context_variable = _c_function("PyContextVar_Get", C_INT)
raise_no_memory = _c_function("PyErr_NoMemory")
pending_error, clear_error = _c_function("PyErr_Occurred"), _c_function("PyErr_Clear", _VOID)
error_matches = _c_function("PyErr_ExceptionMatches", C_INT)
release_gil = _c_function("PyEval_SaveThread")
acquire_gil = _c_function("PyEval_RestoreThread", _VOID)
thread_identity = _c_function("PyThread_get_thread_ident")
acquire_lock = _c_function("PyThread_acquire_lock", C_INT)
acquire_lock_within = _c_function("PyThread_acquire_lock_timed", C_INT)  # microseconds
release_lock = _c_function("PyThread_release_lock", _VOID)

words = Intrinsic(lambda _, address: WordPointer(address))
c_ints = Intrinsic(lambda _, address: WordPointer(address, C_INT))


def record_view(fields: Any) -> Intrinsic:
    """For a named tuple of ints, the function that sees the words at an address by those names."""
    return Intrinsic(lambda _, address: Struct(address, fields=fields._fields))


def permanent_records(fields: Any, count: int, pitch: int | None = None) -> Any:
    """Zeroed records that are never freed, since workers outlive the interpreter."""
    layout = {"names": fields._fields, "formats": [np.int64] * len(fields._fields)}
    dtype = np.dtype({**layout, "itemsize": pitch or 8 * len(fields._fields)})  # type: ignore[call-overload]
    memory = np.zeros(count * dtype.itemsize + 128, np.uint8)
    permanent_address(memory)
    return np.ndarray(count, dtype, memory, -memory.ctypes.data % 128).view(np.recarray)


def permanent_address(value: Any) -> int:
    """Of a Python object, which from now on is never freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return id(value)


def _pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, WORD.as_pointer())


def _atomic(operation: str) -> Intrinsic:
    """The function that changes a word atomically, and returns what it was."""
    return Intrinsic(
        lambda builder, address, value: builder.atomic_rmw(
            operation, _pointer(builder, address), value, "acq_rel"
        )
    )


fetch_and_add, exchange = _atomic("add"), _atomic("xchg")


@Intrinsic
def compare_and_swap(builder: Any, address: Any, expected: Any, value: Any) -> Any:
    """Set a word if it is as expected, and return whether it was."""
    outcome = builder.cmpxchg(_pointer(builder, address), expected, value, "acq_rel", "acquire")
    return builder.extract_value(outcome, 1)


@Intrinsic
def load_atomically(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_pointer(builder, address), "acquire", 8)


@Intrinsic
def store_atomically(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _pointer(builder, address), "release", 8)


@Intrinsic
def fence(builder: Any) -> None:
    builder.fence("seq_cst")


@Intrinsic
def pause(builder: Any) -> None:
    """In a loop that waits: it leaves the core to its other hardware thread for a moment."""
    if cpu.is_x86():
        emit_call(builder, "llvm.x86.sse2.pause", _VOID)
    elif cpu.is_arm():
        emit_call(builder, "llvm.aarch64.isb", _VOID, C_INT(15))  # its `yield` takes no time


@Intrinsic
def product_overflows(builder: Any, left: Any, right: Any) -> Any:
    return builder.extract_value(builder.smul_with_overflow(left, right), 1)


@Intrinsic
def float_bits(builder: Any, number: Any) -> Any:
    """Of a Python float."""
    return builder.bitcast(emit_call(builder, "PyFloat_AsDouble", ir.DoubleType(), number), WORD)


@Intrinsic
def call_c(builder: Any, address: Any, *arguments: Any) -> Any:
    """Call the function of words at an address."""
    kind = ir.FunctionType(WORD, [WORD] * len(arguments))
    return builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


@Intrinsic
def call_kernel(builder: Any, address: Any, args: Any) -> Any:
    """In Numba's convention, a function first gets the places for its result and its exception."""
    result, exception = (cgutils.alloca_once(builder, WORD) for _ in range(2))
    call_c.emit(builder, address, *(builder.ptrtoint(p, WORD) for p in (result, exception)), args)
    return builder.load(result)


@Intrinsic
def stack_memory(builder: Any, size: Any) -> Any:
    """The address of a constant number of bytes in the calling function's frame."""
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(WORD, size.constant // 8))
    return builder.ptrtoint(memory, WORD)


@Intrinsic
def nanoseconds(builder: Any) -> Any:
    """CPython's performance counter, which needs no GIL."""
    if sys.version_info < (3, 13):
        return emit_call(builder, "_PyTime_GetPerfCounter", WORD)
    emit_call(builder, "PyTime_PerfCounterRaw", C_INT, time := cgutils.alloca_once(builder, WORD))
    return as_word(builder, builder.load(time))
