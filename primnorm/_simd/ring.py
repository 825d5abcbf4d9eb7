"""A few values on a kernel's stack, for what it carries from one row to a later one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from primnorm._simd import memory
from primnorm._simd.control import advance, stack_buffer
from primnorm._simd.formats import Format
from primnorm._simd.vector import Traced, Vector, constant, index


@dataclass
class Ring(Traced):
    """A power of two of slots, each a vector. An index wraps around."""

    address: Any
    slots: int
    element: Format
    lanes: int

    @classmethod
    def of(cls, slots: int, element: Format, lanes: int = 1) -> Ring:
        return cls.holding(constant(0, element, slots * lanes), lanes)

    @classmethod
    def unset(cls, slots: int, element: Format, lanes: int) -> Ring:
        return cls(stack_buffer(slots * lanes * element.size), slots, element, lanes)

    @classmethod
    def holding(cls, value: Vector, lanes: int) -> Ring:
        """With so many of the value's lanes in each slot."""
        ring = cls.unset(value.lanes // lanes, value.element, lanes)
        ring[0] = value
        return ring

    @property
    def all(self) -> Vector:
        return memory.load(self.address, self.element, self.slots * self.lanes)

    def __getitem__(self, slot: Any) -> Vector:
        return memory.load(self._address(slot), self.element, self.lanes)

    def __setitem__(self, slot: Any, value: Vector) -> None:
        """A longer vector fills the next slots too, and must not reach beyond the last."""
        memory.store(self._address(slot), value)

    def _address(self, slot: Any) -> Any:
        return advance(
            self.address, (index(slot) & self.slots - 1) * (self.lanes * self.element.size)
        )
