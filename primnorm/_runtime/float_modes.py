"""The CPU's floating-point modes, as native code reads and sets them.

A host may flush subnormals to zero, round in another direction, or trap exceptions. Each thread has
modes of its own, so kernels switch to the default ones on whichever thread runs them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from primnorm._runtime import cpu

_WORD, _INT = ir.IntType(64), ir.IntType(32)

# x86 keeps its modes in MXCSR, beside a flag for each exception that has occurred.
_MXCSR_DEFAULT, _MXCSR_MODES, _MXCSR_OVERFLOW = 0x1F80, 0xFFC0, 0x8


def _is_x86() -> bool:
    return "sse2" in cpu.features()


def _is_arm() -> bool:
    return "neon" in cpu.features()


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _read(builder: Any) -> Any:
    if not _is_x86():
        return _call(builder, "llvm.aarch64.get.fpcr", _WORD) if _is_arm() else _WORD(0)
    slot = cgutils.alloca_once(builder, _INT)
    _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(slot, cgutils.voidptr_t))
    return builder.zext(builder.load(slot), _WORD)


def _write(builder: Any, state: Any) -> None:
    if _is_x86():
        slot = cgutils.alloca_once_value(builder, builder.trunc(state, _INT))
        pointer = builder.bitcast(slot, cgutils.voidptr_t)
        _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), pointer)
    elif _is_arm():
        _call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), state)


def _write_if_unusual(builder: Any, hosts: Any, state: Any) -> None:
    """Writing is slow, and a host's state is nearly always the default."""
    relevant = builder.and_(hosts, _WORD(_MXCSR_MODES | _MXCSR_OVERFLOW)) if _is_x86() else hosts
    with builder.if_then(builder.icmp_unsigned("!=", relevant, _default()), likely=False):
        _write(builder, state)


def _default() -> Any:
    return _WORD(_MXCSR_DEFAULT if _is_x86() else 0)


def _emit_reset(builder: Any) -> Any:
    _write_if_unusual(builder, hosts := _read(builder), _default())
    return hosts


@intrinsic
def reset_modes(_: Any) -> Any:
    """Switch this thread to the default modes. Returns what `restore_modes` takes."""
    return types.intp(), lambda context, builder, signature, values: _emit_reset(builder)


@intrinsic
def restore_modes(_: Any, hosts: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _write_if_unusual(builder, values[0], values[0])
        return values[0]

    return types.intp(types.intp), emit


@contextlib.contextmanager
def emitting_in_default_modes(builder: Any) -> Iterator[None]:
    """Both of those, around the IR that is written within."""
    hosts = _emit_reset(builder)
    yield
    _write_if_unusual(builder, hosts, hosts)


def emit_may_have_overflowed(builder: Any) -> Any:
    """A bit that is 0 only if nothing has overflowed on this thread since its modes were reset."""
    if not _is_x86():  # older LLVMs cannot read another CPU's flags
        return cgutils.true_bit
    flag = builder.and_(_read(builder), _WORD(_MXCSR_OVERFLOW))
    return builder.icmp_unsigned("!=", flag, _WORD(0))


def switch_modes(restores: int, hosts: int) -> int:
    """For Python."""
    return restore_modes(hosts) if restores else reset_modes()  # type: ignore[no-any-return]
