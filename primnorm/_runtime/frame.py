"""What a kernel is compiled for: the contract between a plan and a kernel's frame."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from primnorm._runtime.dtypes import Format

# How an operand's elements lie along the vectors:
#   dense     one after the other
#   uniform   one value for all lanes
#   repeated  one period of values, over and over
#   strided   any distance apart
#   any       whichever of dense, uniform and strided the strides say at run time
Access = Literal["dense", "uniform", "repeated", "strided", "any"]

# What a partial vector may do beyond its last element. Only our own buffers have such room.
Slack = Literal["none", "read", "write"]


class Operand(NamedTuple):
    name: str
    stored: Format
    loaded: Format  # what a load converts to
    access: Access
    slack: Slack = "none"
    streams: bool = False  # stores bypass the cache when the stage says so
    # For each outer level, if known: the first operand with the same stride, or None if it is 0.
    moves_like: tuple[int | None, ...] = ()


class KernelSpec(NamedTuple):
    """Everything that shapes a kernel's code. Sizes and strides are not part of it.

    A kernel covers a box of `levels` nested loops, with vectors along the last. With a `period`,
    each step of that loop is a group of so many lanes, such as a pixel's channels.

    Its frame is the address of its details, the box's sizes, and the operands' addresses. The
    details are the streaming mask, the `parameters`, and each operand's byte strides: one for each
    level, then one within the period.
    """

    kernel: str
    levels: int
    period: int
    narrow: int  # steps of the last loop that fill whole registers
    wide: int  # and as many as the unrolled loop takes at once
    tail: int | None  # the steps that every row has after its last wide one, if that is known
    operands: tuple[Operand, ...]
    parameters: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]

    def option(self, name: str, default: Any = None) -> Any:
        return dict(self.options).get(name, default)

    def has(self, name: str) -> bool:
        return any(operand.name == name for operand in self.operands)

    def names(self, prefix: str) -> list[str]:
        return [operand.name for operand in self.operands if operand.name.startswith(prefix)]

    def operand(self, name: str) -> Operand:
        return next(operand for operand in self.operands if operand.name == name)


# A store streams if its address has none of the mask's bits.
STREAM_IF_ALIGNED, NEVER_STREAM = 15, -1

CACHE_LINE = 64
ZERO_ROW = -1 << 63  # in a transposition, the offset of a row that the source lacks
SMALLEST_STREAMED = 4  # bytes; a transposition of smaller elements has no registers for whole lines

# Where an operand lies, when not in one of the call's arrays.
SCRATCH = -1  # in the running thread's own memory
ABSOLUTE = -2  # its offset is its address


class Guard(NamedTuple):
    """Two arrays overlap if the address of `written` less that of `other` is in (low, high)."""

    written: int
    other: int
    low: int
    high: int
    may_coincide: bool  # a difference of 0 is fine: the kernel works in place
