"""Passes as their planner gets them: without sizes, so that one plan serves all of those.

A *slot* is the number of a size, stride or offset that comes with each call.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from primnorm._fuse.ops import Rows
from primnorm._fusion.promotion import Dtype
from primnorm._fusion.tracing import Role

Slot = int


class Fixed(NamedTuple):
    """A size that kernels may be compiled for."""

    size: int


# A dense one steps over all the faster loops. A fixed one counts elements.
Stride = Slot | Fixed | Literal["none", "dense"]


class Argument(NamedTuple):
    number: int


class Result(NamedTuple):
    dtype: Dtype
    shape: tuple[Slot, ...]
    order: tuple[int, ...]


class Table(NamedTuple):
    """For values that one pass hands to a later one."""

    size: Slot  # in bytes


class Scratch(NamedTuple):
    """For values that stay within a tile."""

    row: Slot  # its bytes


class Positions(NamedTuple):
    """No memory: the addresses themselves are the values."""


Memory = Argument | Result | Table | Scratch | Positions


class Walk(NamedTuple):
    """Through the memory with this number."""

    memory: int
    dtype: str
    offset: Slot
    strides: tuple[Stride, ...]
    is_on: bool = False  # whether a write streams, or a prefetch is made


class StageProblem(NamedTuple):
    role: Role
    loops: tuple[Slot | Fixed, ...]
    is_reduced: tuple[bool, ...]
    formula: str | None
    numbers: tuple[tuple[int, str], ...]  # each one's index and type
    reads: tuple[Walk, ...]
    writes: tuple[Walk, ...]
    prefetches: tuple[Walk, ...]
    widest: int
    names: tuple[str, ...]  # of a fold's reductions, or of a kernel over rows
    terms: tuple[str, ...]  # the types that a fold reduces
    rows: Rows | None


class PassProblem(NamedTuple):
    stages: tuple[StageProblem, ...]
    # For each loop that all stages start with: the size of a tile along it, unless that is all.
    tile: tuple[Slot | Fixed | None, ...]
    chunks: Slot
    moved: Slot


class Problem(NamedTuple):
    """Its arrays are the arguments, the numbers, and then those whose strides fill the slots."""

    arguments: int
    # With its kind's name, since named tuples of like values are equal.
    memories: tuple[tuple[str, Memory], ...]
    passes: tuple[PassProblem, ...]
    results: tuple[int, ...]  # numbers of memories
