"""A plan: the outputs to make for a call, and the phases to run on them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo, Input, dense_array
from primnorm._plan.sizes import (
    SCRATCH,
    WORKSPACE,
    ZEROED_WORKSPACE,
    Expression,
    Level,
    Size,
    is_fixed,
    maximum,
    minimum,
    same,
)
from primnorm._plan.stage import Stage
from primnorm._plan.views import Nest, View, dense_strides, volume
from primnorm._runtime import program
from primnorm._runtime.default_arithmetic import DefaultArithmetic
from primnorm._simd.formats import INT64, Format
from primnorm._simd.spec import CACHE_LINE
from primnorm.dispatch import Target

_SLACK = 1024  # bytes after each table, which a partial vector may touch
_OVERREAD = 8192  # bytes after all scratch, which a strided pool may read and then discard

Array = NDArray[Any]
Arrays = tuple[Any, ...]  # of a call, with None for those that it lacks


@dataclass(frozen=True, eq=False)
class Output:
    """One item of what a call's native step returns. `program` lists the kinds."""

    kind: int
    source: Any = None
    value: Size = 0
    shape: tuple[Size, ...] = ()
    strides: tuple[Size, ...] = ()
    nbytes: Size = 0
    address: Expression = field(default_factory=lambda: Expression(0, Level.ALLOCATION))


TALLY = Output(program.TALLY)  # the sum of what the kernels return


class Phase(NamedTuple):
    stages: tuple[Stage, ...]
    tiles: Size
    chunks: Size
    scratch_bytes: Size  # for each thread
    moved: Size  # bytes, as a measure of the work
    threads: Size  # the most that would help
    descends: bool  # threads go backwards, and so start on what their last pass left in cache


class Overlap(NamedTuple):
    """Two of the call's arrays, by number, that must be apart."""

    written: int
    other: int
    may_coincide: bool  # element for element: the kernels then work in place


@dataclass(eq=False)
class Plan:
    target: Target
    inputs: Sequence[Input | None]
    guards: Sequence[tuple[Size, Size]] = ()
    outputs: list[Output] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=list)
    overlaps: list[Overlap] = field(default_factory=list)
    has_overlap: Size = False
    is_out_of_place: Size = True  # then an element of the result may be computed twice
    shared_bytes: Size = 0
    zeroed_bytes: Size = 0
    retry_flag: View | None = None  # see `Builder.retry_flag`
    constants: list[Array] = field(default_factory=list)  # that stages point to
    copies: list[str] = field(default_factory=list)  # described for `explain`
    companions: list[Stage] = field(default_factory=list)  # to compile now, for other sizes


class Builder:
    """Collects a plan. `arrays` has the call's arrays by name, but not those that are None."""

    def __init__(
        self, plan: Plan, names: Sequence[str], given: Arrays, script: Sequence[bool] | None = None
    ) -> None:
        """A `script` has the first answers for `size_class`, and makes the others False."""
        self.plan, self.target, self._given, self._script = plan, plan.target, given, script
        self.arrays = {
            name: each.described(number)
            for number, (name, each) in enumerate(zip(names, plan.inputs, strict=False))
            if each
        }
        self.originals = dict(self.arrays)  # which no copy replaces
        self.size_classes: list[bool] = []
        self.only_checks = False  # then the plan needs its outputs, but no phases
        self._may_coincide: set[tuple[str, str]] = set()
        self._unread: set[str] = set()
        self._scratch: Size = 0
        self._most_scratch: Size = 0

    def size_class(self, condition: Size) -> bool:
        """A branch on an input's sizes that leads to other kernels. `prepare` takes both sides.

        No other branch may change which kernels a plan has.
        """
        if self._script is None or is_fixed(condition):
            return bool(condition)
        number = len(self.size_classes)
        self.size_classes.append(number < len(self._script) and self._script[number])
        return self.size_classes[-1]

    @property
    def is_exploring(self) -> bool:
        """Whether the plan is only made for its kernels. The call has been checked before, and
        its sizes may now contradict each other."""
        return self._script is not None

    def allocate(
        self, shape: Sequence[Size], dtype: np.dtype[Any], order: Sequence[int] | None = None
    ) -> ArrayInfo:
        """A new array for each call, with its axes in memory in `order`."""
        like = dense_array(None, 0, [1 if same(n, 0) else n for n in shape], dtype, order)
        array = like.shaped(shape)
        output = Output(program.NEW_ARRAY, dtype, 0, array.shape, like.strides, array.nbytes)
        self.plan.outputs.append(output)
        return dense_array(output, output.address, shape, dtype, order)

    def temporary(self, like: ArrayInfo, order: Sequence[int]) -> ArrayInfo:
        """Working memory of an array's shape and dtype. If large, it is recycled as results are."""
        if like.nbytes > tuning.LARGEST_TEMPORARY:
            return replace(self.allocate(like.shape, like.dtype, order), origin=None)
        return dense_array(None, self._shared(like.nbytes), like.shape, like.dtype, order)

    def derive(
        self,
        sources: Sequence[ArrayInfo],
        function: Callable[..., Array],
        shape: Sequence[Size],
        dtype: Any,
        why: str,
    ) -> ArrayInfo:
        """A small C-ordered array that each call computes in NumPy, from others."""
        self.plan.copies.append(why)
        getters = [_getter(source) for source in sources]

        def compute(arrays: Arrays) -> Array:
            with DefaultArithmetic():
                return np.asarray(function(*(get(arrays) for get in getters)), dtype, order="C")

        self.plan.outputs.append(output := Output(program.COMPUTED, compute))
        return dense_array(output, output.address, shape, np.dtype(dtype))

    def filled(self, shape: Sequence[Size], dtype: Any, value: float, why: str) -> ArrayInfo:
        """A result of an empty call, which has no kernels to fill it."""
        sizes = [int(size) for size in shape]
        return self.derive([], lambda: np.full(sizes, value), sizes, dtype, why)

    def check_values(self, source: ArrayInfo, check: Callable[[Array], None]) -> None:
        """Now, and in every call before anything is written."""
        get = _getter(source)
        check(get(self._given))
        self.plan.outputs.append(Output(program.COMPUTED, lambda arrays: check(get(arrays))))

    def check_if_negative(self, source: ArrayInfo, check: Callable[[Array], None]) -> None:
        """`check_values`, where only a negative value can fail. Native code looks for one first."""
        self.check_values(source, check)
        if source.dtype == np.float32 and all(pitch is None for pitch in source.pitches):
            changes = {"kind": program.COMPUTED_IF_NEGATIVE, "value": source.origin}
            self.plan.outputs[-1] = replace(self.plan.outputs[-1], nbytes=source.nbytes, **changes)

    def constant(self, values: Any, stored: Format, axes: Sequence[str] = ()) -> View:
        array = np.array(values, stored.dtype, order="C")
        self.plan.constants.append(array)
        address = array.__array_interface__["data"][0]
        return View(address, stored, dict(zip(axes, array.strides, strict=True)))

    def table(self, nest: Nest, stored: Format, zeroed: bool = False) -> View:
        """Dense working memory for the whole call."""
        size = volume(nest) * stored.size
        if zeroed:
            address = ZEROED_WORKSPACE + self.plan.zeroed_bytes
            self.plan.zeroed_bytes += _padded(size)
        else:
            address = self._shared(size)
        return View(address, stored, dense_strides(nest, stored.size), slack="read")

    def retry_flag(self) -> View:
        """A flag for kernels to set where the data is too extreme for this plan.

        No later phase runs then, and the plan of the operation's `careful` twin makes the call
        again. So only later phases may write an array in place.
        """
        self.plan.retry_flag = self.plan.retry_flag or self.table({}, INT64, zeroed=True)
        return self.plan.retry_flag

    def scratch(self, nest: Nest, stored: Format) -> View:
        """Dense working memory for each thread."""
        address, strides = SCRATCH + self._scratch, dense_strides(nest, stored.size)
        self._scratch += _padded(volume(nest) * stored.size)
        return View(address, stored, strides, slack="read", is_scratch=True)

    def allow_in_place(self, written: str, inputs: Sequence[str]) -> None:
        """Say that the kernels may write each element over the same one of these inputs."""
        mine = self.originals.get(written)
        for name in filter(self.originals.__contains__, inputs):
            if mine and not mine.is_empty and _are_alike(mine, other := self.originals[name]):
                self._may_coincide.add((written, name))
                self.plan.is_out_of_place &= mine.address != other.address

    @property
    def is_out_of_place(self) -> Size:
        return self.plan.is_out_of_place

    def ignore_values(self, name: str) -> None:
        """Say that only the shape of an array is read, so that anything may overlap it."""
        self._unread.add(name)

    def check_overlaps(self, written: Sequence[str]) -> None:
        """Have each call check that no other array overlaps one of these."""
        arrays = {name: array for name, array in self.originals.items() if not array.is_empty}
        for (own, mine), (name, other) in itertools.permutations(arrays.items(), 2):
            if own not in written or name in self._unread:
                continue
            overlaps = (mine.extent[0] < other.extent[1]) & (other.extent[0] < mine.extent[1])
            if may_coincide := (own, name) in self._may_coincide:
                overlaps &= mine.address != other.address
            self.plan.has_overlap |= overlaps
            self.plan.overlaps.append(Overlap(mine.origin, other.origin, may_coincide))

    def add_phase(
        self,
        stages: Sequence[Stage],
        moved: Size,
        tiles: Size,
        chunks: Size | None = None,
        descends: bool = False,
    ) -> None:
        """By default each tile is a chunk. Later phases reuse the scratch of this one."""
        if not same(self._scratch, 0):
            is_first = same(self._most_scratch, 0)
            self._most_scratch = (
                self._scratch if is_first else maximum(self._most_scratch, self._scratch)
            )
            self._scratch = 0
        chunks = tiles if chunks is None else chunks
        threads = 1 if same(chunks, 1) else minimum(chunks, tuning.threads_for(self.target, moved))
        scratch = 0 if same(self._most_scratch, 0) else self._most_scratch + _OVERREAD
        if not (same(threads, 1) or same(scratch, 0)):
            arrays = sum(each.nbytes for each in self.originals.values())
            arrays += sum(each.nbytes for each in self.plan.outputs)
            room = tuning.scratch_per_core(self.target, arrays) * self.target.cores
            threads = minimum(threads, maximum(room // scratch, 2))
        self.plan.phases.append(
            Phase(tuple(stages), tiles, chunks, scratch, moved, threads, descends)
        )

    def finish(self, *results: ArrayInfo | Output | Size | None) -> None:
        """Put these first among the outputs."""
        first = [_as_output(result) for result in results]
        self.plan.outputs = first + [each for each in self.plan.outputs if each not in first]

    def _shared(self, size: Size) -> Size:
        address = WORKSPACE + self.plan.shared_bytes
        self.plan.shared_bytes += _padded(size)
        return address


def _padded(size: Size) -> Size:
    return (size + (CACHE_LINE + _SLACK - 1)) // CACHE_LINE * CACHE_LINE


def _getter(array: ArrayInfo) -> Callable[[Arrays], Array]:
    number = array.origin
    return number.source if isinstance(number, Output) else lambda arrays: arrays[number]


def _are_alike(first: ArrayInfo, second: ArrayInfo) -> bool:
    if first.dtype.itemsize != second.dtype.itemsize or first.shape != second.shape:
        return False
    second = second.shaped(first.shape)
    pairs = zip(first.shape, first.strides, second.strides, strict=True)
    return all(mine == theirs or size == 1 for size, mine, theirs in pairs)


def _as_output(result: Any) -> Output:
    origin = result.origin if isinstance(result, ArrayInfo) else result
    if isinstance(origin, Output):
        return origin
    if result is None or isinstance(result, ArrayInfo):
        return Output(program.GIVEN, value=-1 if result is None else origin)
    return Output(program.INTEGER, value=result)
