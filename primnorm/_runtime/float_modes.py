"""The CPU's floating-point modes, as native code reads and sets them.

A host may flush subnormals to zero, round in another direction, or trap exceptions. Each thread has
modes of its own, so kernels switch to the default ones on whichever thread runs them.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from primnorm._runtime import cpu
from primnorm._runtime.lowering import WORD, Intrinsic
from primnorm._runtime.native import C_INT, emit_call

# x86 keeps its modes in MXCSR, beside a flag for each exception that has occurred.
_MXCSR_DEFAULT, _MXCSR_MODES, _MXCSR_OVERFLOW = 0x1F80, 0xFFC0, 0x8


def _read(builder: Any) -> Any:
    if not cpu.is_x86():
        return emit_call(builder, "llvm.aarch64.get.fpcr", WORD) if cpu.is_arm() else WORD(0)
    slot = cgutils.alloca_once(builder, C_INT)
    emit_call(
        builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(slot, cgutils.voidptr_t)
    )
    return builder.zext(builder.load(slot), WORD)


def _write(builder: Any, state: Any) -> None:
    if cpu.is_x86():
        slot = cgutils.alloca_once_value(builder, builder.trunc(state, C_INT))
        pointer = builder.bitcast(slot, cgutils.voidptr_t)
        emit_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), pointer)
    elif cpu.is_arm():
        emit_call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), state)


def _write_if_unusual(builder: Any, hosts: Any, state: Any) -> None:
    """Writing is slow, and a host's state is nearly always the default."""
    relevant = builder.and_(hosts, WORD(_MXCSR_MODES | _MXCSR_OVERFLOW)) if cpu.is_x86() else hosts
    with builder.if_then(builder.icmp_unsigned("!=", relevant, _default()), likely=False):
        _write(builder, state)


def _default() -> Any:
    return WORD(_MXCSR_DEFAULT if cpu.is_x86() else 0)


@Intrinsic
def reset_modes(builder: Any) -> Any:
    """Switch this thread to the default modes. Returns what `restore_modes` takes."""
    _write_if_unusual(builder, hosts := _read(builder), _default())
    return hosts


@Intrinsic
def restore_modes(builder: Any, hosts: Any) -> Any:
    _write_if_unusual(builder, hosts, hosts)
    return hosts


def emit_may_have_overflowed(builder: Any) -> Any:
    """A bit that is 0 only if nothing has overflowed on this thread since its modes were reset."""
    if not cpu.is_x86():  # older LLVMs cannot read another CPU's flags
        return cgutils.true_bit
    flag = builder.and_(_read(builder), WORD(_MXCSR_OVERFLOW))
    return builder.icmp_unsigned("!=", flag, WORD(0))


def switch_modes(restores: int, hosts: int) -> int:
    """For Python."""
    return restore_modes(hosts) if restores else reset_modes()  # type: ignore[no-any-return]
