"""The path of every call: find or make its plan, make its arrays, run its phases.

A plan depends on a call's options and on its arrays' shapes, strides and dtypes. Those are its key,
so a repeated call skips every check that does not look at values.
"""

from __future__ import annotations

import contextlib
import contextvars
import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy import ndarray

from primnorm import dispatch
from primnorm._planning.arrays import ArrayInfo
from primnorm._planning.plan import Builder, Plan
from primnorm._runtime.program import NO_MEMORY, Encoder
from primnorm._runtime.signature import is_large_and_aligned, signer
from primnorm._runtime.threads import Job, launcher
from primnorm._values.coerce import Array, as_array, as_out, as_real, mark_written, with_usual_dtype

MOST_PLANS = 512

Planner = Callable[[Builder, Any], Plan]


class Planned(Exception):
    """Ends a call that is only being explained."""


explaining = contextvars.ContextVar("explaining", default=False)


class Program:
    """A plan with its kernels compiled."""

    __slots__ = "_dtypes", "_encoder", "job", "plan"

    def __init__(self, plan: Plan, guarded: bool, arrays: tuple[Any, ...]) -> None:
        self.plan, self._encoder = plan, Encoder()
        self._dtypes = [array.dtype for array in arrays if array is not None]  # see `signer`
        addresses = dispatch.link(plan, self._encoder, guarded)
        phases = list(zip(addresses, (phase.threads for phase in plan.phases), strict=True))
        self.job = Job(phases)


programs: dict[Hashable, Program] = {}


def run(
    planner: Planner,
    options: Hashable,
    names: tuple[str, ...],
    arrays: tuple[Any, ...],
    guarded: bool = True,
) -> tuple[Plan, tuple[Any, ...], int]:
    """Returns the plan, the arrays in its slots, and the sum of the kernels' tallies.

    Arrays beyond `names` are operands of post-ops. A name that ends in "out" is written.
    """
    program = None
    if programs and not explaining.get():  # a key takes compiled code, which may not be needed
        program = programs.get((planner, options, guarded, signer()(arrays, ndarray)))
    if program is None:
        usable = _usable(names, arrays)
        if any(map(operator.is_not, usable, arrays)):
            outcome = run(planner, options, names, usable, guarded)
            for name, value in zip(names, arrays, strict=False):
                if name.endswith("out"):
                    mark_written(value)
            return outcome
        program = Program(_plan(planner, options, names, arrays), guarded, arrays)
        if programs or program.plan.phases:  # an empty call compiles nothing
            _remember((planner, options, guarded, signer()(arrays, ndarray)), program)
    plan, slots = program.plan, arrays
    for make in plan.makers:
        slots += (make(slots),)
    job = program.job
    tally = job.run(slots) if job.threads == 1 else launcher.run(slots, job)
    if tally >= 0:
        return plan, slots, tally
    if tally < NO_MEMORY // 2:
        raise MemoryError("no memory for a kernel's scratch")
    return run(planner, options, names, _separated(plan, names, arrays), guarded=False)


def _named(names: tuple[str, ...], count: int) -> list[str]:
    return [*names, *(f"operand{i}" for i in range(count - len(names)))][:count]


def _usable(names: tuple[str, ...], arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """Plain arrays that kernels can read or write. Any dtype will do for mere `bits`."""
    usable = []
    for value, name in zip(arrays, _named(names, len(arrays)), strict=True):
        convert = as_out if name.endswith("out") else as_array if name.endswith("bits") else as_real
        usable.append(value if value is None else with_usual_dtype(convert(value, name)))
    return tuple(usable)


def _plan(planner: Planner, options: Any, names: tuple[str, ...], arrays: tuple[Any, ...]) -> Plan:
    infos = {
        name: ArrayInfo(slot, array.shape, array.strides, array.dtype, is_large_and_aligned(array))
        for slot, (name, array) in enumerate(zip(_named(names, len(arrays)), arrays, strict=True))
        if array is not None
    }
    plan = planner(Builder(dispatch.target(), infos, len(arrays)), options)
    if explaining.get():
        raise Planned(plan)
    return plan


def _remember(key: Hashable, program: Program) -> None:
    while len(programs) >= MOST_PLANS:
        with contextlib.suppress(RuntimeError, KeyError, StopIteration):  # another thread's doing
            del programs[next(iter(programs))]
    programs[key] = program


def _separated(plan: Plan, names: tuple[str, ...], arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arrays, with a copy for each input that a write would spoil."""
    separate, named = list(arrays), _named(names, len(arrays))
    for guard in plan.guards:
        written, other = arrays[guard.written], separate[guard.other]
        coincide = written.__array_interface__["data"][0] == other.__array_interface__["data"][0]
        if not (coincide and guard.may_coincide) and _share_memory(written, other):
            if named[guard.other].endswith("out"):
                raise ValueError("sum_out overlaps out; they must be separate")
            separate[guard.other] = other.copy(order="K")
    return tuple(separate)


def _share_memory(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=100_000)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True
