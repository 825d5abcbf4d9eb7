"""The loop of the small passes between large ones, which combine partial results.

Its levels are (planes, chunks, members, members, results). Each result has partial ones for all its
chunks and members, and a table entry for each member: a channel of its group, say.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import State, carry, loop
from primnorm._simd.spans import Span, span
from primnorm._simd.spec import Function, Kernel, KernelSpec
from primnorm._simd.vector import Vector


class Totals(Kernel):
    levels = 5

    def compute(self, at: Span) -> None:
        """For one vector of results."""
        raise NotImplementedError

    def added_up(self, sums: State, term: Callable[[Any], State], over_members: bool = True) -> Any:
        """`term` gets this record at each chunk and member."""
        (plane,), (_, chunks, outer, inner, _) = self.indices, self.sizes

        def over(counts: list[Vector], place: tuple[Vector, ...], sums: State) -> State:
            if not counts:
                return tuple(map(Vector.__add__, sums, term(self[plane, *place])))
            return carry(0, counts[0], 1, sums, lambda i, sums: over(counts[1:], (*place, i), sums))

        return over([chunks, outer, inner] if over_members else [chunks], (), sums)

    def for_members(self, action: Callable[[Any], None]) -> None:
        with loop(self.sizes[2]) as outer, loop(self.sizes[3]) as inner:
            action(self[self.indices[0], 0, outer, inner])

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
