"""The path of every call: find or make its plan, make its arrays, run its phases.

A plan depends on a call's options and on its arrays' shapes, strides and dtypes. Those are its key,
so a repeated call skips every check that does not look at values.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy import ndarray

from primnorm import dispatch
from primnorm._planning.arrays import ArrayInfo
from primnorm._planning.plan import Builder, Plan
from primnorm._runtime.program import NO_MEMORY, Encoder
from primnorm._runtime.threads import launcher, worker
from primnorm._values.coerce import Array, as_array, as_real

MOST_PLANS = 512
_ASSUMED_BYTES_PER_SECOND = 1e9  # for a phase that has not been timed yet

Planner = Callable[[Builder, Any], Plan]


class Planned(Exception):
    """Ends a call that is only being explained."""


explaining = contextvars.ContextVar("explaining", default=False)


class Program:
    """A plan with its kernels compiled."""

    __slots__ = "_encoder", "phases", "plan", "run_share"

    def __init__(self, plan: Plan, guarded: bool) -> None:
        self.plan, self._encoder = plan, Encoder()
        addresses = dispatch.link(plan, self._encoder, guarded)
        self.run_share = worker().call if addresses else None
        self.phases = [
            (address, phase.threads, [phase.moved / _ASSUMED_BYTES_PER_SECOND])
            for address, phase in zip(addresses, plan.phases, strict=True)
        ]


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
    key = [planner, options, guarded]
    for array in arrays:
        if type(array) is ndarray:
            key += array.shape, array.strides, array.dtype
        elif array is None:
            key.append(None)
        else:
            return run(planner, options, names, _each(as_array, names, arrays), guarded)
    program = programs.get(signature := tuple(key))
    if program is None or explaining.get():
        readable = _each(_readable, names, arrays)
        if any(new is not old for new, old in zip(readable, arrays, strict=True)):
            return run(planner, options, names, readable, guarded)
        program = _remember(signature, Program(_plan(planner, options, names, arrays), guarded))
    plan, slots, tally = program.plan, arrays, 0
    for make in plan.makers:
        slots += (make(slots),)
    for address, threads, best in program.phases:
        if threads == 1:
            result = program.run_share(id(slots), address, 0, 1)  # type: ignore[misc]
        else:
            result = launcher.run(slots, address, threads, best)
        if result < 0:
            if result < NO_MEMORY // 2:
                raise MemoryError("no memory for a kernel's scratch")
            return run(planner, options, names, _separated(plan, names, arrays), guarded=False)
        tally += result
    return plan, slots, tally


def _named(names: tuple[str, ...], count: int) -> list[str]:
    return [*names, *(f"operand{i}" for i in range(count - len(names)))][:count]


def _each(convert: Callable[[Any, str], Array], names: tuple[str, ...], arrays: Any) -> Any:
    named = zip(arrays, _named(names, len(arrays)), strict=True)
    return tuple([array if array is None else convert(array, name) for array, name in named])


def _readable(array: Array, name: str) -> Array:
    return array if name.endswith(("out", "bits")) else as_real(array, name)


def _plan(planner: Planner, options: Any, names: tuple[str, ...], arrays: tuple[Any, ...]) -> Plan:
    infos = {
        name: ArrayInfo(slot, array.shape, array.strides, array.dtype)
        for slot, (name, array) in enumerate(zip(_named(names, len(arrays)), arrays, strict=True))
        if array is not None
    }
    plan = planner(Builder(dispatch.target(), infos, len(arrays)), options)
    if explaining.get():
        raise Planned(plan)
    return plan


def _remember(signature: Hashable, program: Program) -> Program:
    while len(programs) >= MOST_PLANS:
        with contextlib.suppress(RuntimeError, KeyError, StopIteration):  # another thread's doing
            del programs[next(iter(programs))]
    programs[signature] = program
    return program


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
