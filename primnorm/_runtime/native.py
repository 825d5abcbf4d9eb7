"""The raw operations that the launcher needs and Numba lacks."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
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
# The calling thread's team size, from Numba's threading layer.
get_team_size = types.ExternalFunction("get_num_threads", types.intp())
set_team_size = types.ExternalFunction("set_num_threads", types.void(types.int32))


@intrinsic
def words(_: Any, address: Any) -> Any:
    """The 64-bit integers at an address."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.intp)(types.intp), emit


@intrinsic
def address_of(_: Any, value: Any) -> Any:
    """A Python object's `id`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(values[0], context.get_value_type(types.intp))

    return types.intp(OBJECT), emit


@intrinsic
def fetch_and_add(_: Any, address: Any, value: Any) -> Any:
    """Add to a word atomically, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], values[1].type.as_pointer())
        return builder.atomic_rmw("add", pointer, values[1], "monotonic")

    return types.intp(types.intp, types.intp), emit


@intrinsic
def store_word(_: Any, address: Any, value: Any) -> Any:
    """For `prange`, which deletes a store through `words` as dead code."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[1], builder.inttoptr(values[0], values[1].type.as_pointer()))
        return context.get_dummy_value()

    return types.void(types.intp, types.intp), emit


@intrinsic
def invoke(_: Any, address: Any, arguments: Any) -> Any:
    """Call the compiled function at an address with a tuple of integers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kinds, convention = list(arguments), context.call_conv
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
