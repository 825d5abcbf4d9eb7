"""The loop of the small passes between large ones, which combine partial results.

Its levels are (planes, chunks, members, members, results). Each result has partial ones for all its
chunks and members, and a table entry for each member: a channel of its group, say.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import State, carry, loop, repeat
from primnorm._simd.spans import Span, span
from primnorm._simd.vector import Vector


class Totals(InlineKernel):
    levels = 5

    has_members: bool = True

    def compute(self, at: Span) -> None:
        """For one vector of results."""
        raise NotImplementedError

    def added_up(
        self,
        sums: State,
        term: Callable[[Any], State],
        over_members: bool = True,
        combine: Callable[[Vector, Vector], Vector] = Vector.__add__,
    ) -> Any:
        """`term` gets this record at each chunk and member."""

        def add(p: Any, sums: State) -> State:
            return tuple(map(combine, sums, term(p)))

        def add_chunk(chunk: Vector, sums: State) -> State:
            if over_members:
                return self.over_members(sums, add, chunk)
            return add(self[self.indices[0], chunk], sums)

        return carry(0, self.sizes[1], 1, sums, add_chunk)

    def over_members(
        self, state: State, step: Callable[[Any, State], State], chunk: Any = 0
    ) -> State:
        plane, (_, _, outer, inner, _) = self.indices[0], self.sizes
        if not self.has_members:
            return step(self[plane, chunk], state)

        def over_inner(i: Vector, state: State) -> State:
            return carry(0, inner, 1, state, lambda j, state: step(self[plane, chunk, i, j], state))

        return carry(0, outer, 1, state, over_inner)

    def run(self) -> None:
        length, width = self.sizes[-1], self.spec.row.unrolled_width
        with loop(self.sizes[0]) as plane:
            repeat(0, length, width, lambda i: self[plane].compute(span(i, length, width)))
