"""Runs an operation on its arrays. If one of its programs fits them, that is one native step."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from primnorm._args.coerce import Array, mark_written
from primnorm._call.host import builtin, free_workspaces
from primnorm._call.linking import Program, link
from primnorm._call.operation import Operation
from primnorm._call.program_cache import program_cache
from primnorm._plan.builder import Arrays, Output
from primnorm._plan.sizes import value_of
from primnorm._runtime import entry, recycling
from primnorm._runtime.program import COMPUTED, COMPUTED_IF_NEGATIVE, GIVEN, NEW_ARRAY
from primnorm._runtime.threads import launcher

# The method by which a value within `fuse` takes over a call that it is an array of.
RECORDS_CALLS = "_record_call"


def free_idle_memory() -> None:
    recycling.forget_all()
    free_workspaces()


def _enter(programs: tuple[Program, ...], arrays: Arrays, checks_overlap: bool) -> Any:
    """Nothing is compiled before there is a program."""
    return builtin(entry.enter)(programs, arrays, checks_overlap) if programs else False


def execute(operation: Operation, arrays: Arrays) -> Any:
    try:
        outputs = _enter(operation.programs, arrays, True)
    except MemoryError:  # nothing has been written
        free_idle_memory()
        outputs = False
    if type(outputs) is ndarray:
        return outputs
    if outputs is None:
        return execute(operation.careful(), arrays)
    if type(outputs) is not tuple:
        for each in arrays:
            if each is not None and (record := getattr(type(each), RECORDS_CALLS, None)):
                return record(each, operation, arrays)
        outputs = execute_with_help(operation, arrays)
    return operation.finish(outputs, arrays)


def execute_with_help(operation: Operation, given: Arrays) -> tuple[Any, ...]:
    """Convert the arguments, and give native code whatever else it asks for."""
    arrays = operation.usable(given)
    try:
        outputs = _outputs(operation, arrays)
    except MemoryError:
        free_idle_memory()
        outputs = _outputs(operation, arrays)
    for name, array, original in zip(operation.names, arrays, given, strict=False):
        if name in operation.written and array is not original:
            mark_written(original)
            outputs = tuple(original if output is array else output for output in outputs)
    return outputs


def _outputs(operation: Operation, arrays: Arrays) -> tuple[Any, ...]:
    programs, checks_overlap, is_new = operation.programs, True, False
    while True:
        outcome = _enter(programs, arrays, checks_overlap)
        if type(outcome) in (tuple, ndarray):
            return outcome if type(outcome) is tuple else (outcome,)
        if outcome is None:
            operation = operation.careful()
            programs, is_new = operation.programs, False
        elif isinstance(outcome, Program):
            arrays = _separated(outcome, operation, arrays)
            programs, checks_overlap, is_new = operation.programs, False, False
        elif outcome is not False:
            launcher.grow(outcome)
        elif is_new:
            raise ValueError("the arrays are absurdly large: their sizes overflow 64 bits")
        elif (plan := operation.plan(arrays)).phases:
            programs, is_new = (link(plan),), True
            program_cache.add(operation, programs[0])
        else:  # an empty call compiles nothing
            return tuple(_without_kernels(output, arrays) for output in plan.outputs)


def _without_kernels(output: Output, arrays: Arrays) -> Any:
    if output.kind == NEW_ARRAY:
        return np.zeros([value_of(size) for size in output.shape], output.source)
    if output.kind in (COMPUTED, COMPUTED_IF_NEGATIVE):
        return output.source(arrays)
    if output.kind == GIVEN:
        return None if output.value < 0 else arrays[output.value]
    return value_of(output.value)


def _separated(program: Program, operation: Operation, arrays: Arrays) -> Arrays:
    """The arrays, with a copy for each input that a write would spoil."""
    separate, names = list(arrays), operation.names_of(arrays)
    for overlap in program.overlaps:
        written, other = arrays[overlap.written], separate[overlap.other]
        coincide = written.__array_interface__["data"][0] == other.__array_interface__["data"][0]
        if not (coincide and overlap.may_coincide) and _share_memory(written, other):
            if names[overlap.other] in operation.written:
                raise ValueError("sum_out overlaps out; they must be separate")
            separate[overlap.other] = other.copy(order="K")
    return tuple(separate)


def _share_memory(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=100_000)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True
