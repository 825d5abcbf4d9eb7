"""The stages of a norm that add things up, and the tables of their partial sums."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple, cast

from primnorm._family.reduction.schedule import Schedule
from primnorm._family.reduction.stages import CHUNKS, Reduction, by_rows
from primnorm._norm.kernels.rows import RowSums
from primnorm._norm.kernels.sums import SumsAcross, SumsAlong
from primnorm._norm.kernels.terms import PartialSums, Terms
from primnorm._plan.sizes import (
    Size,
    round_up,
)
from primnorm._plan.stage import with_known_end
from primnorm._plan.views import (
    Nest,
    View,
    dense_strides,
    innermost,
    lookahead_of,
    volume,
)
from primnorm._simd.formats import FLOAT64
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.spec import Kernel


class ChunkSums(NamedTuple):
    """Tables of partial sums, over `CHUNKS` and the cells."""

    tables: PartialSums
    chunks: Size


def accumulators(schedule: Schedule, cells: Nest) -> ChunkSums:
    """Zeroed tables, one for each chunk of tiles, to which all tiles of that chunk add."""
    pitch = round_up(volume(cells), 16) + 128  # elements; no shared cache lines
    strides = {**dense_strides(cells, FLOAT64.size), CHUNKS: FLOAT64.size * pitch}
    total, products = (
        schedule.builder.table({CHUNKS: schedule.chunks, "cells": pitch}, FLOAT64, zeroed=True).but(
            strides=strides
        )
        for _ in range(2)
    )
    return ChunkSums(PartialSums(total=total, products=products), schedule.chunks)


class Sums(Reduction):
    """The two sums of each cell."""

    _terms: Terms

    def __init__(self, schedule: Schedule, terms: Terms, cells: Nest, unroll: int) -> None:
        super().__init__(schedule, terms, cast(View, terms.inputs[0]), cells, unroll)

    def add_stage(
        self,
        lookahead: Lookahead,
        shared: bool = False,
        into: ChunkSums | None = None,
        accumulates: Size = None,
    ) -> ChunkSums:
        """Into new tables, which may be `shared` by all tiles; or `into` accumulators."""
        if into:
            tables = replace(into.tables, accumulates=accumulates)
            self._add_stage(lambda _: tables, lookahead, is_chunked=False)
            return into

        def tables_for(chunks: Size) -> PartialSums:
            return replace(self._tables(chunks, shared), accumulates=accumulates)

        tables, chunks = self._add_stage(tables_for, lookahead)
        return ChunkSums(replace(tables, accumulates=None), chunks)

    def _tables(self, chunks: Size, shared: bool) -> PartialSums:
        nest = {CHUNKS: chunks, **self._cells}
        total, products = (self._schedule.table(nest, FLOAT64, shared) for _ in range(2))
        tables = PartialSums(total=total, products=products.but(strides=total.strides))

        def like_total() -> View:
            return self._schedule.table(nest, FLOAT64, shared).but(strides=total.strides)

        if self._terms.has_pivot:
            pivot = self._schedule.table(nest, self._x.in_registers, shared)
            tables = replace(tables, pivot=pivot, count=like_total())
        return replace(tables, unit=like_total()) if self._terms.has_unit else tables

    def _kernel(
        self, terms: Terms, tables: PartialSums, lookahead: Lookahead
    ) -> tuple[Kernel, list[str | None], Any]:
        row, length, kept, reduced = self._row, self._length, self._kept, self._reduced
        if self._is_across:
            # Unless the next tile is being fetched, the next rows are.
            is_fetched = lookahead.operands[0].prefetches if lookahead.operands else 0
            later_rows = lookahead_of(
                cast(Any, terms.inputs), self._schedule.is_beyond_cache & (1 - is_fetched)
            )
            kernel = SumsAcross(
                terms=terms,
                partials=tables,
                lookahead=lookahead,
                later_rows=later_rows,
                planes_at_once=self._planes_at_once(),
            )
            return kernel, *self._across()
        if not self._channel:
            row = with_known_end(row, length)
        if not self._is_by_rows:
            kernel = SumsAlong(terms=terms, partials=tables, lookahead=lookahead)  # type: ignore[assignment]
            return kernel, [*innermost(kept, 1), *innermost(reduced, 2)], row
        levels = [*innermost(kept, 2), reduced[-1]]
        sums = RowSums(
            terms=terms,
            partials=by_rows(tables, levels),
            group=row.width if levels[1] else 1,
            may_be_long=row.length is None,
            lookahead=lookahead,
        )
        return sums, levels, row
