"""A kernel's view of its task: `box[row].x[at]` is a vector of operand `x`, converted.

A `Box` gives the task's sizes and parameters. Indexing it moves to a `Cursor`, whose attributes are
`Pointer`s into the operands. A `Span` picks the lanes.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, replace
from typing import Any

from primnorm._runtime.dtypes import INT64
from primnorm._runtime.frame import KernelSpec, Operand
from primnorm._simd import memory
from primnorm._simd.control import advance, choose, stack_buffer
from primnorm._simd.convert import decode, encode, raw_type
from primnorm._simd.spans import Span
from primnorm._simd.vector import (
    Vector,
    builder,
    constant,
    from_lanes,
    index,
    minimum,
    natural,
)

# A number to the kernel that gets it, and a `Vector` without lanes to an inline function.
Scalar = Any


def _frame_word(position: int, in_details: bool = False) -> Vector:
    """A word of the kernel's frame, loaded once, at its entry."""
    function = builder().function
    loaded = vars(function).setdefault("frame_words", {})
    # Kernels unroll themselves. This stops LLVM from doing it again, which slows short rows.
    function.attributes.add("optsize")
    if (position, in_details) not in loaded:
        table = _frame_word(0) if in_details else Vector(function.args[-1], INT64)
        with builder().goto_entry_block():
            address = advance(memory.as_address(table), 8 * position)
            loaded[position, in_details] = memory.load(address, INT64, unchanging=True)
    return loaded[position, in_details]


@dataclass
class Box:
    spec: KernelSpec

    @property
    def sizes(self) -> tuple[Scalar, ...]:
        known = dict.fromkeys(self.spec.option("unused_levels", ()), 1)
        if self.spec.option("is_short") and self.spec.tail is not None:
            known[self.spec.levels - 1] = self.spec.tail
        return tuple(
            index(known[i]) if i in known else natural(_frame_word(1 + i))
            for i in range(self.spec.levels)
        )

    @property
    def unrolled(self) -> Scalar:
        """How much of a row goes in wide steps. A short one is all tail."""
        length, wide = self.sizes[-1], self.spec.wide
        return index(0) if self.spec.option("is_short") else length / wide * wide

    @property
    def is_out_of_place(self) -> Scalar:
        """Whether `y` is no input, so that a result may be computed twice."""
        if not self.spec.has("y") or self.spec.has("beta"):
            return index(0) != 0
        y, start = memory.as_number(self[0].y.address), index(0) == 0
        inputs = (o.name for o in self.spec.operands if o.name != "y" and o.slack == "none")
        others = (memory.as_number(getattr(self[0], name).address) != y for name in inputs)
        return functools.reduce(operator.and_, others, start)

    def __getattr__(self, parameter: str) -> Scalar:
        if parameter not in self.spec.parameters:
            raise AttributeError(parameter)
        return _frame_word(1 + self.spec.parameters.index(parameter), in_details=True)

    def __getitem__(self, position: Any) -> Cursor:
        """The place with these indices on the first levels, and 0 on the others."""
        indices = position if isinstance(position, tuple) else (position,)
        return Cursor(self.spec, tuple(map(index, indices)))


@dataclass
class Cursor:
    spec: KernelSpec
    indices: tuple[Vector, ...]

    def __getattr__(self, name: str) -> Pointer:
        if not self.spec.has(name):
            raise AttributeError(name)
        slot = self.spec.operands.index(self.spec.operand(name))
        start = memory.as_address(_frame_word(1 + self.spec.levels + slot))
        pointer = Pointer(self.spec, slot, start)
        for level, steps in enumerate(self.indices):
            pointer = pointer.step(level, steps)
        return pointer


@dataclass
class Pointer:
    spec: KernelSpec
    slot: int
    address: Any

    @property
    def operand(self) -> Operand:
        return self.spec.operands[self.slot]

    @property
    def scalar(self) -> Scalar:
        """The one element here, which the kernel must not write."""
        value = self._converted(memory.load(self.address, self._raw, unchanging=True))
        return value if value.is_float else index(value)

    def stride(self, level: int) -> Vector:
        """Bytes per step of a level; the level after the last is the one within a period."""
        spec, operand = self.spec, self.operand
        if level == spec.levels - 1 and operand.access == "dense":
            return index(operand.stored.size * spec.period)
        slot = operand.moves_like[level] if level < len(operand.moves_like) else self.slot
        if slot is None:
            return index(0)
        first = 1 + len(spec.parameters) + slot * (spec.levels + 1)
        return _frame_word(first + level, in_details=True)

    def step(self, level: int, steps: Any) -> Pointer:
        return self + self.stride(level) * steps

    def __add__(self, offset: Any) -> Pointer:
        """Move by bytes."""
        return replace(self, address=advance(self.address, offset))

    def __getitem__(self, at: Span) -> Vector:
        return self._converted(self.load_raw(at))

    def __setitem__(self, at: Span, value: Vector) -> None:
        self.store_raw(at, encode(value.tile(at.steps * self.spec.period), self.operand.stored))

    def reload(self, at: Span) -> Vector:
        """Load from an operand that this kernel also writes."""
        return self._converted(self.load_raw(at, unchanging=False))

    def gather(self, elements: Vector) -> Vector:
        """The elements at these distances from here."""
        return self._converted(memory.gather(self.address, self._raw, elements))

    def scatter_add(self, elements: Vector, values: Vector) -> None:
        memory.scatter_add(self.address, elements, values)

    def prefetch(self, at: Span, ahead: Any, parts: int = 1) -> None:
        """Ask for what lies `ahead` bytes beyond these lanes, or for 1 in `parts` of as much."""
        if self.operand.access in ("dense", "any"):
            size = self.operand.stored.size * self.spec.period
            start = advance(self.address, (at.start * size >> parts.bit_length() - 1) + ahead)
            for line in range(0, at.steps * size // parts, 64):
                memory.prefetch(advance(start, line))

    def load_raw(self, at: Span, unchanging: bool = True) -> Vector:
        """The lanes' bits; those that do not exist are unspecified."""
        access, period = self.operand.access, self.spec.period
        if access in ("uniform", "repeated"):
            lanes = period if access == "repeated" else 0
            return memory.load(self.address, self._raw, lanes, unchanging).tile(at.steps * period)
        if access != "any":
            return self._load_dense(at) if access == "dense" else self._load_strided(at)

        def not_dense() -> Vector:
            return choose(
                self._strides[0] == 0,
                lambda: memory.load(self.address, self._raw).tile(at.steps),
                lambda: self._load_strided(at),
            )

        return choose(self.is_dense, lambda: self._load_dense(at), not_dense)

    def store_raw(self, at: Span, raw: Vector) -> None:
        access = self.operand.access
        if access == "any":
            choose(
                self.is_dense, lambda: self._store_dense(at, raw), lambda: self._scatter(at, raw)
            )
        elif access == "dense":
            self._store_dense(at, raw)
        elif access == "strided":
            self._scatter(at, raw)
        else:  # nothing varies along the vectors: a reduction's result, or a loop of one step
            memory.store(self.address, raw.part(0, self.spec.period if access == "repeated" else 1))

    @property
    def _raw(self) -> Any:
        return raw_type(self.operand.stored)

    @property
    def _strides(self) -> tuple[Vector, Vector]:
        return self.stride(self.spec.levels - 1), self.stride(self.spec.levels)

    @property
    def _packed_strides(self) -> tuple[int, int]:
        return self._raw.size * self.spec.period, self._raw.size

    @property
    def is_dense(self) -> Scalar:
        return self._strides[0] == self._raw.size

    def _converted(self, raw: Vector) -> Vector:
        return decode(raw, self.operand.stored).astype(self.operand.loaded)

    def _load_dense(self, at: Span) -> Vector:
        period = self.spec.period
        address, lanes = (
            advance(self.address, at.start * self._packed_strides[0]),
            at.steps * period,
        )
        if self.operand.slack != "none":
            return memory.load(address, self._raw, lanes)
        return at.branch(  # type: ignore[no-any-return]
            lambda: memory.load(address, self._raw, lanes),
            lambda: memory.load_first(address, self._raw, lanes, at.left * period),
        )

    def _load_strided(self, at: Span) -> Vector:
        size, period = self._raw.size, self.spec.period
        if self._goes_lane_by_lane(at):
            return from_lanes([memory.load(lane, self._raw) for lane in self._lane_addresses(at)])
        buffer = stack_buffer(at.steps * period * size)
        memory.store(buffer, constant(0, self._raw, at.steps * period))
        source = advance(self.address, at.start * self._strides[0])
        strides = [self._packed_strides, self._strides]
        memory.copy_groups(buffer, source, at.count, size, period, strides)
        return memory.load(buffer, self._raw, at.steps * period)

    def _goes_lane_by_lane(self, at: Span) -> bool:
        """That is more code than a loop through the stack, but spares a stall."""
        return self.operand.access == "strided" and self.spec.period == 1 and at.steps <= 8

    def _lane_addresses(self, at: Span) -> list[Any]:
        """Lanes that do not exist get the address of the last that does."""
        steps = (at.start + minimum(at.count - 1, lane) for lane in range(at.steps))
        return [advance(self.address, step * self._strides[0]) for step in steps]

    def _scatter(self, at: Span, raw: Vector) -> None:
        if self._goes_lane_by_lane(at):
            for lane, address in reversed(list(enumerate(self._lane_addresses(at)))):
                memory.store(address, raw.lane(lane))
            return
        target = advance(self.address, at.start * self._strides[0])
        strides = [self._strides, self._packed_strides]
        size, period = self._raw.size, self.spec.period
        memory.copy_groups(target, memory.spill(raw), at.count, size, period, strides)

    def _store_dense(self, at: Span, raw: Vector) -> None:
        address = advance(self.address, at.start * self._packed_strides[0])

        may_stream = self.operand.streams and memory.can_stream(raw)

        def misfit(length: Any) -> Vector:
            return ((memory.as_number(address) | length) & _frame_word(0, in_details=True)) != 0

        def all_lanes() -> None:
            if may_stream:
                memory.store_or_stream(address, raw, misfit(0))
            else:
                memory.store(address, raw)

        def first_lanes() -> None:
            length = index(at.left * self._packed_strides[0])
            plainly = functools.partial(
                memory.store_first, address, raw, at.left * self.spec.period
            )
            if may_stream:
                choose(
                    misfit(length),
                    plainly,
                    lambda: memory.stream_first(address, raw, length),
                    False,
                )
            else:
                plainly()

        if self.operand.slack == "write":
            all_lanes()
        else:
            at.branch(all_lanes, first_lanes)
