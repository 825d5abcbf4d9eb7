"""The two stages of a fold: that over the data, and the small one that uses its results."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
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

    `totals` makes the kernel that uses the results, given its `folded` field. If the tiles cut the
    cells' elements apart, each chunk of tiles has partial results, and that kernel runs last.
    """
    reduction = _Folding(schedule, fold, x, cells, unroll or schedule.builder.target.unroll)
    spans_tiles = not schedule.tile.starts.keys() <= cells.keys()
    tables, chunks = reduction.add_stage(lookahead, spans_tiles)
    kernel = totals(folded=Folded(accumulators=fold.accumulators, tables=tables))
    add = partial(add_totals, schedule, kernel, cells, {}, chunks, is_last=spans_tiles)
    if spans_tiles:
        schedule.afterwards.append(add)
    else:
        add()


class _Folding(Reduction):
    _terms: Fold

    def add_stage(self, lookahead: Lookahead, spans_tiles: bool) -> tuple[tuple[View, ...], Size]:
        schedule, self._spans_tiles = self._schedule, spans_tiles

        def tables_for(chunks: Size) -> tuple[View, ...]:
            nest = {CHUNKS: schedule.chunks if spans_tiles else chunks, **self._cells}
            elements = (each.element for each in self._terms.accumulators)
            return tuple(schedule.table(nest, each, shared=spans_tiles) for each in elements)

        tables, chunks = self._add_stage(tables_for, lookahead, is_chunked=not spans_tiles)
        return tables, schedule.chunks if spans_tiles else chunks

    def _parts_of_tile(self) -> dict[str, Size]:
        return dict.fromkeys(self._reduced[: -1 if self._is_across else -2], 1)

    def _kernel(
        self, terms: Any, tables: Any, lookahead: Lookahead
    ) -> tuple[Kernel, Levels, RowShape]:
        continues = self._spans_tiles and self._schedule.follows_a_tile | (self._part > 0)
        fields = {"fold": terms, "lookahead": lookahead, "continues": continues}
        if self._is_across:
            kernel = FoldAcross(partials=tables, planes_at_once=self._planes_at_once(), **fields)
            return kernel, *self._across()
        levels = [*innermost(self._kept, 2), *innermost(self._reduced, 2)]
        row, group = self._row, 1
        if not self._channel:
            row = with_known_end(row, self._length)
            if self._kept:
                tables, group = by_rows(tables, levels), min(row.width, tuning.MOST_FOLDED_CELLS)
        return FoldAlong(partials=tables, group=group, **fields), levels, row
