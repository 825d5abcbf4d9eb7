"""A plan: the arrays to make for a call, and the phases to run on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from primnorm._planning.arrays import ALIGNED_FROM, Array, ArrayInfo, Maker, allocator
from primnorm._planning.nest import View, dense_strides, round_up
from primnorm._planning.stage import Stage
from primnorm._planning.target import Target
from primnorm._runtime.dtypes import Format
from primnorm._runtime.frame import ABSOLUTE, SCRATCH, Guard, KernelSpec

_SLACK = 1024  # bytes after each table, which a partial vector may touch
_OVERREAD = 8192  # bytes after all scratch, which a strided pool may read and then discard
_BYTE = np.dtype(np.uint8)


class Phase(NamedTuple):
    stages: tuple[Stage, ...]
    blocks: int
    runs: int
    scratch: int  # bytes for each thread
    moved: int  # bytes, as a measure of the work
    threads: int  # the most that would help


@dataclass(frozen=True, eq=False)
class Plan:
    target: Target
    makers: tuple[Maker, ...]
    shared: int  # the slot of the tables that all threads use, or -1
    phases: tuple[Phase, ...]
    guards: tuple[Guard, ...]
    results: tuple[Any, ...]  # slots, or None for results that the call does not have
    facts: Mapping[str, Any]  # whatever else the caller needs to build its result
    copies: tuple[str, ...]  # described for `explain`
    companions: tuple[KernelSpec, ...]  # to compile now, because other shapes will need them
    tables: tuple[Array, ...]  # that stages point to


class Builder:
    """Collects a plan. `arrays` has the call's arrays by name, but not those that are None."""

    def __init__(self, target: Target, arrays: dict[str, ArrayInfo], slots: int) -> None:
        self.target, self.arrays = target, arrays
        self.companions: list[KernelSpec] = []
        self._given, self._slots = dict(arrays), slots
        self._makers: list[Maker] = []
        self._phases: list[Phase] = []
        self._guards: list[Guard] = []
        self._copies: list[str] = []
        self._tables: list[Array] = []
        self._scratch = self._most_scratch = 0
        self._shared: list[int] = []  # the shared buffer's slot and size, once there is one

    def allocate(
        self,
        shape: Sequence[int],
        dtype: np.dtype[Any],
        order: Sequence[int] | None = None,
        zeroed: bool = False,
    ) -> ArrayInfo:
        """A new array for each call, with its axes in memory in `order`."""
        order = range(len(shape)) if order is None else order
        by_axis = dense_strides({str(i): max(1, shape[i]) for i in order}, dtype.itemsize)
        strides = tuple(by_axis[str(i)] for i in range(len(shape)))
        array = self._add(allocator(tuple(shape), strides, dtype, zeroed), shape, strides, dtype)
        return array._replace(is_aligned=array.nbytes >= ALIGNED_FROM)

    def derive(
        self,
        source: ArrayInfo,
        function: Callable[[Array], Array],
        shape: Sequence[int],
        dtype: Any,
        why: str,
    ) -> ArrayInfo:
        """A small C-ordered array that each call computes from one of its own."""
        self._copies.append(why)
        dtype, slot = np.dtype(dtype), source.slot
        strides = dense_strides({str(i): size for i, size in enumerate(shape)}, dtype.itemsize)

        def make(arrays: Sequence[Any]) -> Array:
            return np.ascontiguousarray(function(arrays[slot]), dtype).reshape(shape)

        return self._add(make, shape, list(strides.values())[::-1], dtype)

    def constant(self, values: Any, stored: Format, axes: Sequence[str] = ()) -> View:
        with np.errstate(over="ignore"):
            array = np.array(values, stored.dtype, order="C")
        self._tables.append(array)
        address = array.__array_interface__["data"][0]
        return View(ABSOLUTE, address, stored, dict(zip(axes, array.strides, strict=True)))

    def table(self, sizes: Mapping[str, int], stored: Format, shared: bool) -> View:
        """Dense working memory: one for the whole call, or one for each thread."""
        length = round_up(math.prod(sizes.values()) * stored.size, 64) + _SLACK
        if shared:
            if not self._shared:
                self._shared = buffer = [self._slots + len(self._makers), 0]
                self._makers.append(lambda _: np.empty(buffer[1] + 63, _BYTE))
            slot, offset = self._shared
            self._shared[1] += length
        else:
            slot, offset = SCRATCH, self._scratch
            self._scratch += length
            self._most_scratch = max(self._most_scratch, self._scratch)
        return View(slot, offset, stored, dense_strides(sizes, stored.size), slack="read")

    def note_copy(self, what: str) -> None:
        self._copies.append(what)

    def reuse_scratch(self) -> None:
        """Say that the tables made so far for each thread are not needed by later stages."""
        self._scratch = 0

    def guard(self, written: str, in_place: Sequence[str] = (), unread: Sequence[str] = ()) -> None:
        """Have each call check that no other array overlaps this one.

        Those named in `in_place` may, if each of their elements is the written one's.
        """
        if (mine := self._given.get(written)) is None or not mine.size:
            return
        for name, other in self._given.items():
            if name not in (written, *unread) and other.size:
                alike = mine[1:3] == other[1:3] and mine.dtype.itemsize == other.dtype.itemsize
                low, high = other.extent[0] - mine.extent[1], other.extent[1] - mine.extent[0]
                self._guards.append(
                    Guard(mine.slot, other.slot, low, high, alike and name in in_place)
                )

    def add_phase(
        self, stages: Sequence[Stage], moved: int, blocks: int = 0, runs: int = 0
    ) -> None:
        """By default each task of the longest stage is a block."""
        blocks = blocks or max(stage.tasks for stage in stages)
        threads = min(runs or blocks, self.target.threads_for(moved))
        scratch = self._most_scratch and self._most_scratch + _OVERREAD
        phase = Phase(tuple(stages), blocks, runs or blocks, scratch, moved, threads)
        self._phases.append(phase)

    def finish(self, *results: ArrayInfo | None, **facts: Any) -> Plan:
        return Plan(
            self.target,
            tuple(self._makers),
            self._shared[0] if self._shared else -1,
            tuple(self._phases),
            tuple(self._guards),
            tuple(result and result.slot for result in results),
            facts,
            tuple(self._copies),
            tuple(self.companions),
            tuple(self._tables),
        )

    def _add(
        self, maker: Maker, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]
    ) -> ArrayInfo:
        self._makers.append(maker)
        return ArrayInfo(self._slots + len(self._makers) - 1, tuple(shape), tuple(strides), dtype)
