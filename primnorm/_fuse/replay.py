"""Repeats a call of a closed function without running it, for arguments like earlier ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from primnorm._call.operation import Operation
from primnorm._fuse.planning.plan import FusedPasses
from primnorm._fuse.program import Program
from primnorm._fuse.recording.lazy import Lazy
from primnorm._fuse.recording.recorder import Recorder, base_of, viewed
from primnorm._fusion.closure import Closure, is_immutable

# From the program's results, and the objects of the call's key, to a part of the function's result.
Maker = Callable[[Any, Any], Any]

NONE = object()  # stands for a result of None, which native code returns for an unknown call
_NO_OPERATION = Operation()
_NO_OPERATION.__post_init__()


class Replay(NamedTuple):
    """Native code reads the first four, and makes the call itself if it is a single step."""

    operation: Operation
    finish: Maker
    template: tuple[Any, ...]  # of that step's arrays
    bindings: tuple[Any, ...]
    run: Callable[[Any], Any]  # from the objects of the key
    held: list[Any]  # so that the addresses in the key last


class _NotRepeatable(Exception):
    pass


class _Result:
    """Learns how to make a function's result anew."""

    def __init__(self, wanted: list[Lazy], numbers: dict[int, int], containers: set[int]) -> None:
        self._wanted = {id(lazy): number for number, lazy in enumerate(wanted)}
        self._numbers, self._containers = numbers, containers
        self.has_arguments = False

    def maker(self, value: Any) -> Maker:
        kind = type(value)
        if kind is Lazy:
            return self._of_lazy(value)
        if is_immutable(value):
            return lambda *_: value
        if kind not in (tuple, list, dict) or id(value) in self._containers:
            raise _NotRepeatable
        self._containers.update([] if kind is tuple else [id(value)])
        makers = [self.maker(item) for item in (value.values() if kind is dict else value)]
        if kind is not dict:
            return lambda made, given: kind([make(made, given) for make in makers])
        pairs = list(zip(value, makers, strict=True))
        return lambda made, given: {key: make(made, given) for key, make in pairs}

    def _of_lazy(self, lazy: Lazy) -> Maker:
        base = base_of(lazy)
        is_made = id(base) in self._wanted
        number = self._wanted[id(base)] if is_made else self._numbers.get(id(base._array))
        if number is None:
            raise _NotRepeatable
        self.has_arguments |= not is_made
        if lazy._is_scalar:
            return lambda made, given: (made if is_made else given)[number][()]
        if lazy is base:
            return lambda made, given: (made if is_made else given)[number]
        of_base = functools.partial(viewed, kind=base._type, views=lazy._views)
        return lambda made, given: of_base((made if is_made else given)[number])


def replay_of(
    recorder: Recorder,
    program: Program,
    wanted: list[Lazy],
    result: Any,
    objects: list[Any],
    containers: set[int],
    closure: Closure,
) -> Replay | None:
    """For a call whose tape has not been flushed yet. `containers` are the lists among its
    arguments, by identity."""
    numbers = {id(each): n for n, each in enumerate(objects) if type(each) is np.ndarray}
    learnt = _Result(wanted, numbers, containers)
    try:
        make = learnt.maker(result)
    except (_NotRepeatable, RecursionError):
        return None
    # Any other input is a copy of an array that the function has made from its shapes and numbers.
    inputs = [numbers.get(id(array), array) for array in recorder.inputs]
    packed = program.packed(recorder.numbers)

    def run(given: Any) -> Any:
        arrays: list[Any] = [given[each] if type(each) is int else each for each in inputs]
        return make(program.run(arrays, packed), given)

    held = [each.dtype if id(each) in numbers else each for each in objects]
    replay = Replay(_NO_OPERATION, make, (), tuple(closure.bindings), run, held)
    step, *others = program.steps
    if others or learnt.has_arguments or not step.operation:
        return replay
    is_lone = len(wanted) == 1 and (wanted[0].shape or not isinstance(step.operation, FusedPasses))
    if is_lone and (result is not wanted[0] or result._is_scalar):
        return replay  # native code would return the lone array as it is
    is_none = result is None
    values, order = (
        [*inputs, packed, *program.fixed],
        list(map(step.results.index, program.results)),
    )
    return replay._replace(
        operation=step.operation,
        finish=lambda outputs, _: NONE if is_none else make([outputs[n] for n in order], None),
        template=tuple(values[place] for place in step.arguments),
    )
