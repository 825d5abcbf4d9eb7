"""The two stages of a fold: that over the data, and the small one that uses its results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from primnorm._family.reduction.kernels.folds import Fold, FoldAcross, FoldAlong, Folded, FoldTotals
from primnorm._family.reduction.schedule import Schedule
from primnorm._family.reduction.stages import CHUNKS, Levels, Reduction, add_totals, by_rows
from primnorm._plan import tuning
from primnorm._plan.sizes import Size
from primnorm._plan.stage import with_known_end
from primnorm._plan.views import Nest, View, innermost
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.spec import Kernel, RowShape


def add_fold(
    schedule: Schedule,
    fold: Fold,
    x: View,
    cells: Nest,
    totals: Callable[..., FoldTotals],
    lookahead: Lookahead,
    unroll: int | None = None,
) -> None:
    """Fold all axes but `cells`. `x` is the operand whose type the vectors are sized for.

    `totals` makes the kernel that uses the results, given its `folded` field.
    """
    reduction = _Folding(schedule, fold, x, cells, unroll or schedule.builder.target.unroll)
    tables, chunks = reduction.add_stage(lookahead)
    folded = Folded(accumulators=fold.accumulators, tables=tables)
    add_totals(schedule, totals(folded=folded), cells, {}, chunks)


class _Folding(Reduction):
    _terms: Fold

    def add_stage(self, lookahead: Lookahead) -> tuple[tuple[View, ...], Size]:
        def tables_for(chunks: Size) -> tuple[View, ...]:
            nest = {CHUNKS: chunks, **self._cells}
            return tuple(self._schedule.table(nest, a.element) for a in self._terms.accumulators)

        return self._add_stage(tables_for, lookahead)

    def _kernel(
        self, terms: Any, tables: Any, lookahead: Lookahead
    ) -> tuple[Kernel, Levels, RowShape]:
        if self._is_across:
            return FoldAcross(fold=terms, partials=tables, lookahead=lookahead), *self._across()
        levels = [*innermost(self._kept, 2), *innermost(self._reduced, 2)]
        row, group = self._row, 1
        if not self._channel:
            row = with_known_end(row, self._length)
            if self._kept:
                tables, group = by_rows(tables, levels), min(row.width, tuning.MOST_FOLDED_CELLS)
        return FoldAlong(fold=terms, partials=tables, lookahead=lookahead, group=group), levels, row
