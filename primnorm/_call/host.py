"""The native step's code, and the record through which it reaches Python's objects."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from primnorm._args.keys import ENCODINGS, KEY_PARTS
from primnorm._runtime import abi, entry, executor, jit, program, recycling, repeating, workspace
from primnorm._runtime.native import permanent_address, permanent_records
from primnorm._runtime.threads import MAX_THREADS, launcher, lent_team, serial

_SLOTS = workspace.CALLER_SLOTS + MAX_THREADS


class _Slot(NamedTuple):
    block: int


@functools.cache
def _code() -> jit.Compiled:
    of_objects = entry.enter, repeating.repeat, repeating.key_and_objects
    return jit.runtime_code(entry.find_and_run, executor.run_share, of_objects=of_objects)


@functools.cache
def builtin(function: Callable[..., int]) -> Callable[..., Any]:
    return _code().builtin(function)


@functools.cache
def _workspace_slots() -> Any:
    return permanent_records(_Slot, _SLOTS, workspace.SLOT_PITCH)


def free_workspaces() -> None:
    if _workspace_slots().block.any():
        free_idle = jit.runtime_code(workspace.free_idle).without_gil(workspace.free_idle)
        free_idle(_workspace_slots().ctypes.data, _SLOTS)


@functools.cache
def host_address() -> int:
    new_array, set_base, equivalent_types = abi.array_functions()
    host = permanent_records(program.Host, 1)
    host[0] = program.Host(
        none=id(None),
        true=id(True),
        false=id(False),
        serial=permanent_address(serial),
        lent_team=permanent_address(lent_team),
        int_type=id(int),
        float_type=id(float),
        str_type=id(str),
        tuple_type=id(tuple),
        type_type=id(type),
        dtype_type=id(type(np.dtype)),
        ndarray=id(np.ndarray),
        encodings=permanent_address(ENCODINGS),
        key_parts=permanent_address(sys.intern(KEY_PARTS)),
        programs=permanent_address(sys.intern("programs")),
        careful_programs=permanent_address(sys.intern("careful_programs")),
        retried_errors=permanent_address((MemoryError, OverflowError)),
        new_array=new_array,
        set_base=set_base,
        equivalent_types=equivalent_types,
        take_memory=permanent_address(recycling.take_memory),
        recent_leases=permanent_address(recycling.recent),
        find_and_run=_code().address("find_and_run"),
        run_share=_code().address("run_share"),
        workspaces=_workspace_slots().ctypes.data,
        team=launcher.address,
        clock=0,
    )
    return int(host.ctypes.data)
