"""The loop of the small passes between large ones, which combine partial results.

Its levels are (planes, chunks, members, members, results). Each result has partial ones for all its
chunks and members, and a table entry for each member: a channel of its group, say.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import State, carry
from primnorm._simd.spans import Span, span
from primnorm._simd.spec import Function, Kernel, KernelSpec
from primnorm._simd.vector import Vector


class Totals(Kernel):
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

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args, width = opener(spec), spec.row.unrolled_width

        def kernel(address: int) -> int:
            args = open_args()
            planes, _, _, _, length = args.sizes
            for plane in range(planes):
                for i in range(0, length, width):
                    _compute(args[plane], span(i, length, width))
            return 0

        return kernel


@inline
def _compute(p: Totals, at: Span) -> None:
    p.compute(at)
