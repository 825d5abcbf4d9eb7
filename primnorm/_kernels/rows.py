"""Layer and RMS norm of rows that fit the cache, forward and backward.

The box is (planes, rows, length). Rows are summed one by one, and a `group` of them gets its
tables at once, a lane for each. Writing lags behind, which hides the wait for the square roots.
Operands with a value for each row therefore step through the rows along their last level.

Without `y` it only finds the statistics, with the same bits, for a backward pass. With tables of
partial sums it only fills those, as a leaner `sums_along`.
"""

from __future__ import annotations

from primnorm._kernels.elementwise import Kernel, prefetch_ahead
from primnorm._kernels.epilogue import finish, real_value
from primnorm._kernels.normalize import affine, store_input_gradient
from primnorm._kernels.statistics import (
    averaged,
    moments_of,
    of_normalized,
    scaling_of,
    store_tables,
    through_statistics,
)
from primnorm._kernels.terms import (
    RUN,
    Sums,
    add_tail,
    add_terms,
    add_widened,
    begin,
    deposit,
    is_doubtful,
    joined,
    may_redo,
    no_sums,
    per_cell,
    widened,
)
from primnorm._runtime.dtypes import FLOAT64
from primnorm._runtime.frame import KernelSpec
from primnorm._simd.box import Box, Cursor
from primnorm._simd.bridge import inline, opener
from primnorm._simd.control import choose, loop, when
from primnorm._simd.ring import Ring
from primnorm._simd.shuffles import fold_each, fold_sum
from primnorm._simd.spans import Span, over_tail, span, whole
from primnorm._simd.vector import Vector, constant

Tables = tuple[Vector, ...]
Pair = tuple[Ring, Ring]


def normalize_rows(spec: KernelSpec) -> Kernel:
    """With a `stretch`, a row's sums move to float64 after every so many steps."""
    open_box, wide, narrow, redoes = opener(spec), spec.wide, spec.narrow, may_redo(spec)
    group, stretch = spec.option("group", 1), spec.option("stretch", 0)
    lag, has_parameters = _lag(spec), spec.has("dbias")

    def kernel(frame: int) -> int:
        box = open_box()
        planes, rows, length = box.sizes
        unrolled = box.unrolled
        pivots, lanes, totals, tables = _rings(box)
        for plane in range(planes):
            for row in range(rows + lag):
                if row < rows:
                    p = box[plane, row]
                    if has_parameters and row % RUN == 0:
                        _settle_parameters(box, row > 0)
                    pivot = _pivot(p, length)
                    total, many = no_sums(widened(pivot), narrow), no_sums(pivot, wide)
                    for i in range(0, unrolled, wide):
                        _fetch(p, whole(i, wide), 0)
                        many = add_terms(many, p, whole(i, wide), pivot)
                        if stretch and (i + wide) % stretch == 0:
                            total = add_widened(total, joined(many, no_sums(pivot, narrow)))
                            many = no_sums(pivot, wide)
                    few = add_tail(no_sums(pivot, narrow), p, unrolled, length, pivot)
                    pivots[row] = pivot
                    _keep(lanes, row, _of_row(box, total, many, few))
                    if row % group == group - 1 or row == rows - 1:
                        top = row - row % group
                        at, sums = span(0, rows - top, group), _folded(box, lanes, totals)
                        if redoes and is_doubtful(box, sums, length, at):
                            for each in range(top, row + 1):  # no row's bits depend on another's
                                if is_doubtful(box, _kept(totals, each), length, whole(0, 1)):
                                    p, exact_pivot = box[plane, each], widened(pivots[each])
                                    total = no_sums(exact_pivot, narrow)
                                    for i in range(0, length, narrow):
                                        here = span(i, length, narrow)
                                        total = add_terms(total, p, here, exact_pivot)
                                    _keep(totals, each, per_cell(box, total))
                        _conclude(box[plane, top], at, pivots, totals, tables, top)
                if row >= lag:
                    p, own = box[plane, row - lag], _kept(tables, row - lag)
                    for i in range(0, unrolled, wide):
                        _fetch(box[plane, row], whole(i, wide), 1)
                        _write(p, whole(i, wide), own)
                    _write_tail(p, unrolled, length, own)
            if has_parameters:
                _settle_parameters(box, rows > 0)
        return 0

    return kernel


def _is_about_zero(spec: KernelSpec) -> bool:
    return bool(spec.option("terms") == "squares")


def _lag(spec: KernelSpec) -> int:
    """Long rows, and rows of both x and dy, are written before the next evicts them from L1."""
    group: int = spec.option("group", 1)
    is_bulky = group == 1 and (spec.option("stretch") or spec.has("dy"))
    return group + group // 4 if spec.has("y") and not is_bulky else 0


@inline
def _rings(box: Box) -> tuple[Ring, Pair, Pair, tuple[Ring, ...]]:
    """For each row: its pivot, its two sums before and after folding, and its tables."""
    spec, group, arithmetic = box.spec, box.spec.option("group", 1), box.spec.operand("x").loaded
    summed = FLOAT64 if spec.option("stretch") else arithmetic
    return (
        Ring.of(group, arithmetic),
        (Ring.of(group, summed, spec.narrow), Ring.of(group, summed, spec.narrow)),
        (Ring.of(group, FLOAT64), Ring.of(group, FLOAT64)),
        tuple(Ring.of(4 * group, arithmetic) for _ in range(2 if spec.has("dy") else 4)),
    )


@inline
def _keep(rings: tuple[Ring, ...], row: Vector, values: tuple[Vector, ...]) -> None:
    for ring, value in zip(rings, values, strict=True):
        ring[row] = value


@inline
def _kept(rings: tuple[Ring, ...], row: Vector) -> tuple[Vector, ...]:
    return tuple(ring[row] for ring in rings)


@inline
def _pivot(p: Cursor, length: Vector) -> Vector:
    """The mean of the first vector, or the first element if the row is shorter."""
    lanes = p.spec.narrow
    if p.spec.option("terms") != "moments":
        return constant(0, p.x.operand.loaded, 1)
    return choose(  # type: ignore[no-any-return]
        length >= lanes,
        lambda: fold_sum(real_value(p, whole(0, lanes)) * (1 / lanes), 1),
        lambda: real_value(p, whole(0, 1)),
    )


@inline
def _of_row(box: Box, total: Sums, many: Sums, few: Sums) -> Sums:
    rest = joined(many, few)
    return add_widened(total, rest) if box.spec.option("stretch") else rest  # type: ignore[no-any-return]


@inline
def _folded(box: Box, lanes: Pair, totals: Pair) -> tuple[Vector, ...]:
    sums = tuple(widened(fold_each([ring[i] for i in range(ring.slots)])) for ring in lanes)
    if _is_about_zero(box.spec):
        sums = constant(0, FLOAT64, sums[0].lanes), sums[1]
    _keep(totals, 0, sums)
    return sums


@inline
def _conclude(
    p: Cursor, at: Span, pivots: Ring, totals: Pair, tables: tuple[Ring, ...], top: Vector
) -> None:
    """From a group's sums to its partial sums, or to its statistics and tables."""
    pivot, first, second = (ring.all for ring in (pivots, *totals))
    if _is_about_zero(p.spec):
        pivot, first = (constant(0, each.element, each.lanes) for each in (pivot, first))
    if p.spec.has("second"):
        begin(p, at, pivot, Box(p.spec).sizes[2])
        deposit(p, at, (first, second), False)
        return
    if p.spec.has("dy"):
        own: Tables = through_statistics(p, at, of_normalized(p, at, (first, second)))
    else:
        shift, mean_square = averaged(p, first), averaged(p, second)
        moments = moments_of(p, at, widened(pivot), shift, mean_square - shift * shift)
        store_tables(p, at, own := scaling_of(p, at, moments))
    if p.spec.has("y"):
        _keep(tables, top, tuple(value.astype(pivot.element) for value in own[: len(tables)]))


@inline
def _settle_parameters(box: Box, are_filled: Vector) -> None:
    """Move the sums over recent rows to the float64 totals, and start them again."""
    if not box.spec.has("dbias"):
        return
    p, lanes = box[0], box.spec.narrow
    with loop((box.sizes[2] + lanes - 1) / lanes) as step:
        at = whole(step * lanes, lanes)  # both tables have room for it
        for recent, total in ((p.recent_dbias, p.dbias), (p.recent_dweight, p.dweight)):
            with when(are_filled):
                total[at] = total.reload(at) + widened(recent.reload(at))
            recent[at] = constant(0, recent.operand.stored)


@inline
def _write(p: Cursor, at: Span, tables: Tables) -> tuple[()]:
    scalars = tuple(table.lane(0) for table in tables)
    if p.spec.has("y") and p.spec.has("dy"):
        store_input_gradient(p, at, scalars)
    elif p.spec.has("y"):
        if _is_about_zero(p.spec):  # there is nothing to add
            nothing = constant(-0.0, scalars[0].element)
            scalars = scalars[0], nothing, scalars[2], nothing
        finish(p, at, affine(p, at, scalars))
    return ()


@inline
def _write_tail(p: Cursor, start: Vector, stop: Vector, tables: Tables) -> None:
    may_repeat = Box(p.spec).is_out_of_place
    over_tail(p.spec, start, stop, (), lambda at, _: _write(p, at, tables), may_repeat)


@inline
def _fetch(p: Cursor, at: Span, half: int) -> None:
    """Each of the two passes fetches half of a later row, which keeps memory busy throughout."""
    box = Box(p.spec)
    if "rows_ahead" in p.spec.parameters:
        for pointer in (getattr(p, name) for name in ("x", "dy") if p.spec.has(name)):
            middle = half * box.sizes[2] * pointer.operand.stored.size >> 1
            pointer.step(1, box.rows_ahead).prefetch(at, middle, 2)
    elif not half:
        prefetch_ahead(p, at)
