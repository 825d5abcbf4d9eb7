"""A tape as a list of steps: native ones, calls on whole arrays, and views."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from primnorm._args.coerce import NOTHING, Array
from primnorm._call.execution import execute
from primnorm._call.operation import Operation
from primnorm._fuse.grouping.graph import Graph, Node, Tape
from primnorm._fuse.grouping.joins import NUMBERS, JoinedCall
from primnorm._fuse.grouping.passes import Pass, passes_of, reads_of, tasks_of, writes_of
from primnorm._fuse.grouping.segments import Segment
from primnorm._fuse.planning.plan import fused_passes
from primnorm._fusion.array_types import ArrayType
from primnorm._fusion.custom import number_storage, packed_numbers
from primnorm._fusion.tracing import Role
from primnorm._plan import tuning

_MOST_AXES = 64  # NumPy's


class Step(NamedTuple):
    """Its arguments and results are places in a list of values."""

    function: Callable[[tuple[Any, ...]], Any]
    arguments: list[int]
    results: list[int]
    operation: Operation | None = None  # if its arguments are that one's arrays
    passes: Sequence[Sequence[str]] = ()  # what each holds, for `explain`


def _getter(places: Sequence[int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda values: tuple([values[place] for place in places])


class Program:
    """Its values start with the tape's inputs and the array of its numbers."""

    def __init__(self, tape: Tape, wanted: tuple[int, ...], is_entangled: bool) -> None:
        self._graph = graph = Graph(tape, wanted)
        self._storages = tuple(number_storage(n[0].name) for n in tape if n[0].role is Role.NUMBER)
        self.fixed: list[Any] = []  # the further values, with None for those that steps make
        self.steps: list[Step] = []
        self._places: dict[Any, int] = {NUMBERS: graph.inputs}
        tasks = tasks_of(graph, is_entangled)
        self._add_steps(list(passes_of(tasks, is_entangled)))
        self.results = list(map(self._place_of, graph.wanted))
        self._get_results = _getter(self.results)
        last_use = {
            p: n for n, step in enumerate(self.steps) for p in (*step.results, *step.arguments)
        }
        freed = [list[int]() for _ in self.steps]
        for place in last_use.keys() - set(self.results):
            freed[last_use[place]].append(place)
        self._code = [
            (step.function, _getter(step.arguments), step.results, own)
            for step, own in zip(self.steps, freed, strict=True)
        ]
        del self._graph, self._places

    def packed(self, numbers: Sequence[float]) -> Array:
        return packed_numbers(self._storages, numbers) if numbers else _NO_NUMBERS

    def run(self, inputs: Sequence[Array], numbers: Array, watch: Any = None) -> tuple[Any, ...]:
        """Returns the wanted arrays. `watch` gets each step and its arguments beforehand."""
        values = [*inputs, numbers, *self.fixed]
        for number, (function, get, results, freed) in enumerate(self._code):
            if watch:
                watch(self.steps[number], get(values))
            made = function(get(values))
            if type(made) is not tuple:
                values[results[0]] = made
            else:
                for place, array in zip(results, made, strict=False):
                    values[place] = array
            del made
            for place in freed:
                values[place] = None
        return self._get_results(values)

    def _new_place(self, value: Any = None) -> int:
        self.fixed.append(value)
        return self._graph.inputs + len(self.fixed)

    def _place_of(self, value: Any) -> int:
        if type(value) is not Node:
            return self._places[NUMBERS] if value is NUMBERS else self._new_place(value)
        if value.role is Role.INPUT:
            return value.number
        if value not in self._places:
            assert value.role is Role.VIEW
            of_array, operand = value.op.detail.of_array, self._place_of(value.args[0])
            self.steps.append(
                Step(lambda arrays: of_array(*arrays), [operand], self._made([value]))
            )
        return self._places[value]

    def _made(self, nodes: Sequence[Node]) -> list[int]:
        self._places |= {node: self._new_place() for node in nodes}
        return [self._places[node] for node in nodes]

    def _add_steps(self, order: list[Pass | JoinedCall]) -> None:
        """Passes share a native step until one leaves a large array for a later one."""
        tasks = [each.works if isinstance(each, Pass) else [each] for each in order]
        touched = [set().union(*map(reads_of, own), *map(writes_of, own)) for own in tasks]
        wanted, passes = {node.base for node in self._graph.wanted}, list[Pass]()
        for number, each in enumerate(order):
            lasting = wanted.union(*touched[number + 1 :])
            if isinstance(each, JoinedCall):
                self._add_call(each, lasting)
                continue
            passes.append(each)
            handed_on = (set().union(*map(writes_of, each.works)) & lasting) - wanted
            goes_on = number + 1 < len(order) and isinstance(order[number + 1], Pass)
            if not goes_on or any(b.type.nbytes > tuning.LARGEST_HANDED_ON for b in handed_on):
                self._add_segment(Segment(passes, self._places, lasting))
                passes = []

    def _add_segment(self, segment: Segment) -> None:
        slots = [
            segment.slots[i : i + _MOST_AXES] for i in range(0, len(segment.slots), _MOST_AXES)
        ]
        holders = [np.ndarray((1,) * len(own), NOTHING, b"", 0, own) for own in slots]
        arguments = list(map(self._place_of, (*segment.arguments, NUMBERS, *holders)))
        operation, results = fused_passes(segment.problem), self._made(segment.results)
        names = [[name for work in each.works for name in work.names] for each in segment.passes]
        function = functools.partial(execute, operation)
        self.steps.append(Step(function, arguments, results, operation, names))

    def _add_call(self, call: JoinedCall, lasting: set[Node]) -> None:
        (root,), core, operation = call.group.roots, call.group.core, call.operation
        assert core
        arrays = list(call.arrays)
        if operation and _may_overwrite_input(call, lasting):
            arrays[operation.names.index("out")] = arrays[0]
        function: Callable[..., Any]
        if operation:
            function = functools.partial(execute, operation)
        else:
            function = functools.partial(_spread, core.op.detail.function)
        arguments, function = list(map(self._place_of, arrays)), _Conforming(function, root.type)
        self.steps.append(Step(function, arguments, self._made([root]), operation, [call.names]))


_NO_NUMBERS = np.zeros(1)


def _spread(function: Callable[..., Any], arrays: tuple[Any, ...]) -> Any:
    return function(*arrays)


def _may_overwrite_input(call: JoinedCall, lasting: set[Node]) -> bool:
    """So work before a norm or softmax is written to its result, and takes no array of its own."""
    x, (root,) = call.arrays[0], call.group.roots
    if type(x) is not Node or x.role is not Role.ELEMENTWISE or x in lasting:
        return False
    is_read_once = sum(node.base is x for node in call.nodes) == 1
    works_in_place = call.group.core and call.group.core.op.detail.works_in_place
    return bool(works_in_place and is_read_once and x.type is root.type)


class _Conforming:
    """Later kernels count on the strides that the tape has for a call's result."""

    __slots__ = "_function", "_kind", "_strides"

    def __init__(self, function: Callable[..., Any], kind: ArrayType) -> None:
        self._function, self._kind, self._strides = function, kind, kind.strides

    def __call__(self, arrays: tuple[Any, ...]) -> Any:
        result, kind = self._function(arrays), self._kind
        if result.strides == self._strides:
            return result
        if ArrayType(result.dtype, result.shape, result.strides).strides == kind.strides:
            self._strides = result.strides  # which differ only along axes of one element
            return result
        return np.ascontiguousarray(result.transpose(kind.order)).transpose(np.argsort(kind.order))


program_for = functools.lru_cache(maxsize=tuning.MOST_PROGRAMS)(Program)
