"""The raw operations that the launcher needs and Numba lacks."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import NativeValue, box, intrinsic, models, register_model, unbox

from primnorm._runtime import cpu


class _Object(types.Opaque):
    """Any Python object, passed in and out as it is."""


register_model(_Object)(models.OpaqueModel)
box(_Object)(lambda _, value, context: value)
unbox(_Object)(lambda _, value, context: NativeValue(value))
OBJECT = _Object("object")

malloc = types.ExternalFunction("malloc", types.intp(types.intp))
free = types.ExternalFunction("free", types.void(types.intp))
new_bytes = types.ExternalFunction("PyBytes_FromStringAndSize", OBJECT(types.intp, types.intp))
acquire_lock = types.ExternalFunction("PyThread_acquire_lock", types.intc(types.intp, types.intc))
release_lock = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))
yield_cpu = types.ExternalFunction(
    "SwitchToThread" if sys.platform == "win32" else "sched_yield", types.intc()
)


def _pointer_to(kind: Any) -> Any:
    """The function that takes an address as a value of this Numba type."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return intrinsic(lambda _, address: (kind(types.intp), emit))


words = _pointer_to(types.CPointer(types.intp))
c_ints = _pointer_to(types.CPointer(types.intc))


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
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    return np.recarray(count, dtype, memory, -memory.ctypes.data % 64)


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
def flush_streaming_stores(_: Any) -> Any:
    """Make streaming stores, which are weakly ordered, visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if "sse2" in cpu.features():
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(builder.module.declare_intrinsic("llvm.x86.sse.sfence", fnty=kind), [])
        return context.get_dummy_value()

    return types.void(), emit
