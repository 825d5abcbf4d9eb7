"""What the kernels of contiguous rows share. Their levels are (planes, rows, length).

Rows are summed one by one, and a *group* of them is concluded at once, a lane for each. An operand
with a value for each row therefore steps through the rows along its last level. A kernel that
writes does so some rows later, which hides the wait for the square roots.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from primnorm._norm.kernels.terms import (
    Sums,
    Terms,
    add_widened,
    folded,
    joined,
    needs_redo,
    no_sums,
    widened,
)
from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import carry, choose, loop, repeat, when
from primnorm._simd.formats import FLOAT64, INT64
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.ring import Ring
from primnorm._simd.shuffles import fold_each, fold_sum
from primnorm._simd.spans import Span, each_vector, over_unrolled, span, unrolled_part, whole
from primnorm._simd.spec import IF_OUT_OF_PLACE, Parameter
from primnorm._simd.vector import Vector, constant, index, minimum

SUM_BLOCK = 64  # unrolled vectors, after which the sums of a long row move to float64


class Results(NamedTuple):
    """What `conclude` gives to `write`."""

    rings: tuple[Ring, ...]  # up to four values for each row
    has_extremes: Ring  # a word that is 0 while all rows are ordinary

    def keep(self, row: Vector, values: Sequence[Vector]) -> None:
        _keep(self.rings, row, values)

    def of(self, row: Vector) -> tuple[Vector, ...]:
        return *(ring[row].lane(0) for ring in self.rings), self.has_extremes[0].lane(0)


class Group(NamedTuple):
    """What is kept of the latest rows."""

    pivots: Ring
    lanes: tuple[Ring, ...]  # the two sums, before their lanes are folded
    totals: tuple[Ring, ...]  # and after; until then, those of a long row's whole blocks
    units: Ring  # of those, if the terms have any
    results: Results


class RowKernel(InlineKernel):
    levels = 3

    terms: Terms
    group: int  # rows; a power of two
    may_be_long: bool  # whether a row can be longer than a block
    lookahead: Lookahead = Lookahead()

    @property
    def lag(self) -> int | None:
        """How many rows after its sums a row is written, if the kernel writes rows."""
        return None

    def begin_row(self, row: Vector) -> None:
        """Before a row is summed."""

    def end_plane(self) -> None:
        """After all rows are written."""

    def conclude(self, at: Span, pivots: Vector, sums: Sums, results: Results) -> None:
        """For a group, from its first row."""
        raise NotImplementedError

    def write(self, at: Span, results: tuple[Vector, ...]) -> None:
        raise NotImplementedError

    def prefetcher(self, is_writing: bool) -> Callable[[Span], None]:
        return self.lookahead.along_row()

    def run(self) -> None:
        _over_planes(self)


class WritingRowKernel(RowKernel):
    may_repeat: Parameter = IF_OUT_OF_PLACE  # whether a row's last vector may overlap another

    @property
    def lag(self) -> int:
        """Long rows, and rows of both x and dy, are written before the next evicts them from L1."""
        is_bulky = self.group == 1 and (self.may_be_long or len(self.terms.inputs) > 1)
        return 0 if is_bulky else self.group + self.group // 4

    def prefetcher(self, is_writing: bool) -> Callable[[Span], None]:
        """Each of the two passes fetches half of a later row, which keeps memory busy."""
        return self.lookahead.along_row(self.lag * is_writing, part=int(is_writing), parts=2)


def _over_planes(p: RowKernel) -> None:
    (planes, rows, _), group, lag = p.sizes, _new_group(p), p.lag or 0

    def sum_and_write(plane: Vector, row: Vector) -> None:
        with when(row < rows, likely=True):
            _sum_row(p[plane, row], group)
        if lag:
            with when(row >= lag, likely=True):
                _write_row(p[plane, row - lag], group)

    def over_group(plane: Vector, top: Vector) -> None:
        repeat(top, minimum(top + p.group, rows + lag), 1, lambda row: sum_and_write(plane, row))
        with when(top < rows, likely=True):
            _conclude_group(p[plane, top], group)
        if p.lag == 0:
            _write_row(p[plane, top], group)

    with loop(planes) as plane:
        repeat(0, rows + lag, p.group, lambda top: over_group(plane, top))
        p[plane].end_plane()


def _new_group(p: RowKernel) -> Group:
    arithmetic = p.terms.arithmetic
    return Group(
        pivots=Ring.of(p.group, arithmetic),
        lanes=tuple(Ring.of(p.group, arithmetic, p.spec.row.width) for _ in range(2)),
        totals=tuple(Ring.of(p.group, FLOAT64) for _ in range(2)),
        units=Ring.of(p.group, FLOAT64),
        results=Results(
            tuple(Ring.of(4 * p.group, arithmetic) for _ in range(4)), Ring.of(1, INT64)
        ),
    )


def _keep(rings: tuple[Ring, ...], row: Any, values: Sequence[Vector]) -> None:
    for ring, value in zip(rings, values, strict=False):
        ring[row] = value.astype(ring.element)


def _pivot(terms: Any) -> Vector:
    """The mean of the first vector, or the first element if the row is shorter."""
    lanes = terms.spec.row.width
    if not terms.has_pivot:
        return constant(0, terms.arithmetic, 1)
    return choose(  # type: ignore[no-any-return]
        terms.sizes[-1] >= lanes,
        lambda: fold_sum(terms.source.load(whole(0, lanes)) * (1 / lanes), 1),
        lambda: terms.source.load(whole(0, 1)),
    )


def _sum_row(p: RowKernel, group: Group) -> None:
    (_, row), shape, length = p.indices, p.spec.row, p.sizes[-1]
    p = p.settled()
    p.begin_row(row)
    group.pivots[row] = pivot = _pivot(p.terms)
    few, prefetch = no_sums(pivot, shape.width), p.prefetcher(is_writing=False)

    def add(at: Span, sums: Any) -> Any:
        prefetch(at)
        return p.terms.add(sums, at, pivot)

    def sums_of(start: Vector, stop: Vector) -> Any:
        return over_unrolled(shape, start, stop, no_sums(pivot, shape.unrolled_width), add)

    start, block = index(0), SUM_BLOCK * shape.unrolled_width
    if p.may_be_long:
        start, total = (length - 1) // block * block, no_sums(widened(pivot), shape.width)
        _keep(group.totals, row, no_sums(widened(pivot), 1))
        with when(start > 0):
            total = carry(
                0,
                start,
                block,
                total,
                lambda i, total: add_widened(total, joined(sums_of(i, i + block), few)),
            )
            _keep(group.totals, row, folded(total, 1))
    many = sums_of(start, unrolled_part(shape, length))
    _keep(group.lanes, row, joined(many, p.terms.add_tail(few, pivot, prefetch)))


def _conclude_group(p: RowKernel, group: Group) -> None:
    (_, top), (_, rows, length) = p.indices, p.sizes
    at = span(0, rows - top, p.group)
    sums: Any = [widened(fold_each([ring[i] for i in range(p.group)])) for ring in group.lanes]
    if p.may_be_long:
        sums = [own + ring.all for own, ring in zip(sums, group.totals, strict=True)]
    has_no_total = len(p.terms.inputs) == 1 and not p.terms.has_pivot  # as in RMS norm
    if has_no_total:
        sums[0] = constant(0, FLOAT64, p.group)
    _keep(group.totals, 0, sums)
    if p.terms.has_unit:
        group.units[0] = constant(1, FLOAT64, p.group)
    if p.terms.may_redo:
        with (
            when(needs_redo(p.terms, sums, length, at), likely=False),
            loop(minimum(rows - top, p.group)) as i,
        ):
            _redo_if_unsound(p[p.indices[0], top + i], group)
    pivots = group.pivots.all if p.terms.has_pivot else constant(0, p.terms.arithmetic, p.group)
    totals = sums[0] if has_no_total else group.totals[0].all, group.totals[1].all
    p.conclude(
        at, pivots, (*totals, group.units.all) if p.terms.has_unit else totals, group.results
    )


def _redo_if_unsound(p: RowKernel, group: Group) -> None:
    """Row by row, so that no row's bits depend on another's."""
    row, length, width = p.indices[1], p.sizes[-1], p.spec.row.width
    sums, pivot = (group.totals[0][row], group.totals[1][row]), group.pivots[row]

    def add_all(add: Callable[..., Sums]) -> Sums:
        def step(i: Vector, own: Sums) -> Sums:
            return add(p.terms, own, span(i, length, width), True)

        return folded(carry(0, length, width, no_sums(widened(pivot), width), step), 1)

    with when(needs_redo(p.terms, sums, length, whole(0, 1))):
        _keep((*group.totals, group.units), row, p.terms.redone(sums, length, pivot, add_all))


def _write_row(p: Any, group: Group) -> None:
    p, results = p.settled(), group.results.of(p.indices[1])
    prefetch = p.prefetcher(is_writing=True)

    def step(at: Span) -> None:
        if at.left is None:
            prefetch(at)
        p.write(at, results)

    each_vector(p.spec.row, p.sizes[-1], step, p.may_repeat)
