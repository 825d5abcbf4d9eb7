"""A kernel's view of its args: `args[row].x[at]` is a vector of operand `x`, converted.

A `Cursor` is the kernel's record at one place in its loops. Its operands are `Pointer`s to that
place, its parameters are scalars, and its options are as the planner gave them.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from primnorm._simd import memory
from primnorm._simd.formats import MASK
from primnorm._simd.pointer import Pointer, argument
from primnorm._simd.spec import (
    NEVER_STREAM,
    KernelSpec,
    OperandSpec,
    ParameterSpec,
    RareFlag,
    Record,
)
from primnorm._simd.vector import Traced, Vector, constant, index, natural

T = TypeVar("T")


def _all_of(kind: type[T], value: Any) -> Iterator[T]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, Record) or type(value) is tuple:
        for item in vars(value).values() if isinstance(value, Record) else value:
            yield from _all_of(kind, item)


@dataclass
class Cursor(Traced):
    spec: KernelSpec
    indices: tuple[Vector, ...] = ()
    path: tuple[str | int, ...] = ()  # from the kernel's record to a nested one
    pointers: tuple[Pointer, ...] = ()  # see `settled`
    is_quick: bool = False  # see `quick`

    @property
    def sizes(self) -> tuple[Vector, ...]:
        *outer, length = (natural(argument(level)) for level in range(self.spec.kernel.levels))
        return *outer, length if self.spec.row.length is None else index(self.spec.row.length)

    def __getitem__(self, position: Any) -> Cursor:
        """The place with these indices on the first levels, and 0 on the others."""
        indices = position if isinstance(position, tuple) else (position,)
        return replace(self, indices=tuple(map(index, indices)), pointers=())

    @property
    def may_be_quick(self) -> Vector:
        """Whether this invocation neither prefetches nor streams, and has no `RareFlag` set."""
        holds = constant(1, MASK)
        for flag in _all_of(RareFlag, self.spec.kernel):
            holds &= self._pointer(flag.word).scalar == 0
        for each in _all_of(OperandSpec, self.spec.kernel):
            holds &= ~self._pointer(each).is_prefetched
            if each.stream_mask is not None:
                holds &= argument(each.stream_mask) == NEVER_STREAM
        return holds

    def quick(self) -> Cursor:
        """The same place, for a second copy of some loops that has no code for those three."""
        return replace(self, is_quick=True, pointers=())

    def for_rare_branch(self) -> Cursor:
        """The same place, hidden, so that no address that follows from it is worked out earlier."""
        return self[tuple(memory.opaque(each, is_pinned=True) for each in self.indices)]

    def not_unrolled(self) -> Cursor:
        """The same place, for a second copy of some loops that takes one vector at a time."""
        row = self.spec.row._replace(unrolled_width=self.spec.row.width)
        return replace(self, spec=KernelSpec(self.spec.kernel, row), pointers=())

    def settled(self) -> Cursor:
        """For the loops over a row: its addresses and its constant values are worked out here."""
        operands = _all_of(OperandSpec, self.spec.kernel)
        return replace(self, pointers=tuple(self._pointer(each).holding() for each in operands))

    def _pointer(self, operand: OperandSpec) -> Pointer:
        if self.is_quick:
            operand = operand._replace(stream_mask=None, prefetch_range=None)
        if self.pointers:
            return next(each for each in self.pointers if each.operand == operand)
        pointer = Pointer(self.spec, operand, memory.as_address(argument(operand.address)))
        for level, count in enumerate(self.indices):
            pointer = pointer.moved(level, count)
        return pointer

    def __getattr__(self, name: str) -> Any:
        record = self.spec.kernel
        for part in self.path:
            record = record[part] if isinstance(part, int) else getattr(record, part)
        if name in vars(record):
            return self._in_kernel(vars(record)[name], (*self.path, name))
        member = inspect.getattr_static(record, name)
        if isinstance(member, property):
            return member.fget(self)  # type: ignore[misc]
        return functools.partial(member, self) if inspect.isfunction(member) else member

    def _in_kernel(self, value: Any, path: tuple[str | int, ...]) -> Any:
        if isinstance(value, ParameterSpec):
            return argument(value.place)
        if isinstance(value, OperandSpec):
            return self._pointer(value)
        if isinstance(value, Record):
            return replace(self, path=path)
        if type(value) is tuple:
            return tuple(self._in_kernel(item, (*path, i)) for i, item in enumerate(value))
        return value
