"""How a kernel declares its operands and options, and all that shapes its code."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    dataclass_transform,
)

from primnorm._simd.formats import Format

# The kinds of a record's fields. Any other is an option, which is compiled in, or another record.
Operand = Annotated[Any, "operand"]  # memory: a `View` in a plan, a `Pointer` in a kernel
Parameter = Annotated[Any, "parameter"]  # an integer: a `Size` in a plan, a scalar in a kernel

# How an operand's elements lie along the vectors:
#   dense     one after the other
#   uniform   one value for all lanes
#   repeated  one pixel's values, over and over
#   spread    one value for each pixel, one after the other
#   stepped   a few elements apart, or backwards; the operand's `step` is compiled in
#   strided   any distance apart
#   any       whichever of dense, uniform and strided the strides say at run time
Access = Literal["dense", "uniform", "repeated", "spread", "stepped", "strided", "any"]

# What a partial vector may do beyond its last element. Only our own buffers have such room.
Slack = Literal["none", "read", "write"]

# A store streams if its address has none of the mask's bits.
STREAM_IF_ALIGNED, NEVER_STREAM = 15, -1

# The default of a kernel's `may_repeat`. Linking makes it 1 unless the call works in place.
IF_OUT_OF_PLACE: Any = object()

CACHE_LINE = 64
LONGEST_PREFETCH = 4096  # bytes at once

# Sets of fast-math flags. `nnan` and `ninf` would delete the tests for NaN and infinity, `reassoc`
# the rounding tricks and the fixed order of sums, and `arcp` the true division of `quantize`.
CONTRACT, EXACT = frozenset({"contract"}), frozenset[str]()

Function = Callable[[int], int]


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Record:
    """Named operands, parameters and options. A planner fills one in, and a kernel reads it.

    In a kernel, a `Cursor` stands in for the record, also as the `self` of its methods.
    """

    def __init_subclass__(cls) -> None:
        # Each method that it generates would lengthen the import, a hundred times over.
        dataclasses.dataclass(kw_only=True, eq=False, repr=False)(cls)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"

    if TYPE_CHECKING:  # what the cursor adds

        @property
        def spec(self) -> KernelSpec: ...
        @property
        def sizes(self) -> tuple[Any, ...]: ...
        @property
        def indices(self) -> tuple[Any, ...]: ...
        def __getitem__(self, indices: Any) -> Self: ...
        def not_unrolled(self) -> Self: ...
        def for_rare_branch(self) -> Self: ...
        @property
        def may_be_quick(self) -> Any: ...
        def quick(self) -> Self: ...
        @property
        def is_quick(self) -> bool: ...
        def settled(self) -> Self: ...


class RareFlag(Record):
    """A word that is 0 unless some data needs a rare branch. `Cursor.quick` does without that."""

    word: Operand


class Kernel(Record):
    """The whole record of one kernel, which covers `levels` nested loops on one thread.

    It neither checks nor allocates. It returns a tally, usually 0, that the executor adds up.
    If the sum is negative after a phase, the later ones do not run.
    """

    levels: ClassVar[int]
    # Along this level, it is compiled for which operands are constant, so their loads can leave it.
    hoisting_level: ClassVar[int | None] = None
    # Whether it can take a "spread" operand. It cannot if it reads a pixel's one value as a scalar.
    spreads: ClassVar[bool] = True

    @property
    def fastmath(self) -> frozenset[str]:
        return CONTRACT

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        """The Numba function, which takes the address of its args."""
        raise NotImplementedError


class OperandSpec(NamedTuple):
    stored: Format
    loaded: Format  # what a load converts to
    access: Access
    slack: Slack
    is_hoisted: bool  # it is constant along the kernel's `hoisting_level`
    # Places among the args.
    address: int
    strides: int | None  # bytes for each level, then between channels; None if all are 0
    stream_mask: int | None  # None if its stores never bypass the cache
    prefetch_range: int | None  # an address, then a number of bytes; None for no prefetch
    step: int = 1  # elements


class ParameterSpec(NamedTuple):
    place: int


class RowShape(NamedTuple):
    """How the innermost loop is vectorised. Widths count pixels, each of `channels` lanes."""

    width: int  # which fills whole registers
    unrolled_width: int
    channels: int = 1
    # What a model fixes about the row's length.
    length: int | None = None
    tail: int | None = None  # the pixels after the last unrolled vector
    is_long: bool = False  # it is at least `unrolled_width`


class KernelSpec:
    """All that shapes a kernel's code. Its args start with the sizes of its loops."""

    def __init__(self, kernel: Any, row: RowShape) -> None:
        """`kernel` has an `OperandSpec` for each operand, and a `ParameterSpec` for each such."""
        self.kernel, self.row, self._text = kernel, row, f"{kernel!r} {row!r}"

    @property
    def name(self) -> str:
        return type(self.kernel).__name__

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KernelSpec) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)
