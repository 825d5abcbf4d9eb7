"""Plans for pooling's forward pass, and for average pooling's backward pass, which is one too."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from primnorm._family.windows import Windows, adaptive, identity
from primnorm._fusion.epilogue import Source
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, is_fixed, same, where
from primnorm._plan.views import View, volume
from primnorm._pool.grid import Axes
from primnorm._pool.kernels.base import Delivery, Division
from primnorm._pool.kernels.variance import LONGEST_CHAIN, Spread, are_sums_exact
from primnorm._pool.method import Ending, Method, Partials
from primnorm._pool.passes import choose_passes, summed_in_a_row
from primnorm._pool.phases import add_phases
from primnorm._pool.problem import Numbering, PoolProblem
from primnorm._pool.reducers import pivoted
from primnorm._simd.formats import (
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    INT128,
    UINT8,
    UINT16,
    Format,
    signed,
)

# How often huge floats are halved, so that the sum of a short or of any window stays finite.
_SHORT_PRESCALE, _LONG_PRESCALES = 6, {FLOAT32: 20, FLOAT64: 48}
_EXACT_FLOAT32_QUOTIENT, _EXACT_FLOAT64_QUOTIENT = 1 << 22, 1 << 52  # sums with a bit to spare
_LARGEST_UINT16_SUM = 256 * 255  # of bytes, with room to round its mean


def plan_forward(builder: Builder, problem: PoolProblem) -> None:
    source, epilogue, x = problem.source, problem.epilogue, problem.source.x
    axes = Axes.arrange(problem.order, problem.others, problem.windows, problem.views)
    axes, numbering = _with_axes_merged(axes, x, problem.views, problem.numbering(builder))
    written = epilogue.y.stored.size if epilogue else 0
    streams = tuning.is_beyond_cache(
        builder.target, volume(axes.inputs) * x.stored.size + volume(axes.outputs) * written
    )
    delivery = Delivery(
        epilogue=epilogue and replace(epilogue, y=epilogue.y.but(streams=streams)),
        argmax=problem.argmax,
        is_real=epilogue.is_real if epilogue and (problem.argmax or problem.mean) else None,
        finalizes=True,
    )
    scaling = None
    reducer = problem.reducer
    is_linear = not (
        reducer.prologue
        or reducer.moments
        or (reducer.skips_nan and not x.stored.is_float)
        or (source.zero_point and x.stored.is_float)
    )
    if not problem.has_positive_scale or (source.scale and not is_linear):
        # Such a scale cannot wait until after the pooling.
        scaling = replace(source, x=x.but(loaded=problem.arithmetic))
        source = Source(x=x.but(stored=problem.arithmetic))
        problem = replace(problem, source=source)
    if delivery.epilogue and _has_keys(problem):
        nans, key = x.stored.nans * problem.reducer.nan_order, signed(x.stored.bits)
        x, y = (view.but(stored=key, loaded=None) for view in (x, delivery.epilogue.y))
        method = Method(problem.reducer, key, key_nans=nans)
        ending = Ending(replace(delivery, epilogue=replace(delivery.epilogue, y=y), key_nans=nans))
    elif reducer.moments:
        method, ending = _varying(builder, problem, axes, delivery)
    elif reducer.beats:
        method = Method(reducer, source.x.stored.in_registers, numbering)
        if problem.min_count > 1:
            method = Method(reducer, _to_count_in(problem), counts=True)
            delivery = replace(delivery, min_count=problem.min_count)
        division = Division(
            arithmetic=problem.arithmetic, scale=source.scale, zero_point=source.zero_point
        )
        ending = Ending(replace(delivery, division=division if source.scale else None))
    else:
        method, ending = _accumulating(builder, problem, axes, delivery)
    add_phases(builder, axes, method, Partials(x, scaling=scaling), ending)


def _to_count_in(problem: PoolProblem) -> Format:
    """A float type that tells every count from `min_count`."""
    return FLOAT64 if problem.min_count > 1 << FLOAT32.mantissa else problem.arithmetic


def _has_keys(problem: PoolProblem) -> bool:
    """Whether it only picks among small floats, which then need not be widened."""
    x, epilogue = problem.source.x.stored, problem.epilogue
    if not (problem.reducer.nan_order and epilogue) or problem.argmax or problem.source.scale:
        return False
    return (
        not epilogue.has_arithmetic
        and problem.min_count <= 1
        and x.is_float
        and x.bits < 32
        and x == x.native == epilogue.y.stored
    )


def plan_average_backward(builder: Builder, problem: PoolProblem) -> None:
    """dx is the sum, over the windows that hold an element, of dy over the window's divisor."""
    assert problem.epilogue
    dy, dx = problem.source.x, problem.epilogue.y
    transposed = {axis: each.transposed() for axis, each in problem.windows.items()}
    for axis, each in problem.windows.items():
        if each.is_global:  # dy only has to be broadcast
            transposed[axis], dy = identity(each.inputs), dy.but(strides={**dy.strides, axis: 0})
    constant, divided_by = _divisors(problem.windows, problem.divisor)
    views = replace(problem, source=replace(problem.source, x=dy)).views
    axes, _ = _with_axes_merged(
        Axes.arrange(problem.order, problem.others, transposed, views), dy, views, None
    )
    accumulator = _float_accumulator(builder, axes, dy, problem.arithmetic)
    moved = volume(axes.inputs) * dy.stored.size + volume(axes.outputs) * dx.stored.size
    epilogue = replace(
        problem.epilogue, y=dx.but(streams=tuning.is_beyond_cache(builder.target, moved))
    )
    taps = math.prod(each.taps for each in axes.windows.values())
    prescale, doubt = _against_overflow(builder, problem, accumulator, taps)
    division = replace(_division(accumulator, constant), prescale=prescale)
    delivery = Delivery(epilogue=epilogue, division=division, doubt=doubt)
    add_phases(
        builder,
        axes,
        Method(problem.reducer, accumulator, prescale=prescale),
        Partials(dy),
        Ending(delivery),
        divided_by,
    )


def _with_axes_merged(
    axes: Axes, x: View, views: list[View], numbering: Numbering | None
) -> tuple[Axes, Numbering | None]:
    """Neighbours that are both global, or that both have windows of one element, as one."""
    windows, units = dict(axes.windows), dict(numbering.units) if numbering else {}
    for outer, inner in zip(list(windows), list(windows)[1:], strict=False):
        a, b = windows[outer], windows[inner]
        are_global, are_identity = a.is_global and b.is_global, a.is_identity and b.is_identity
        if not (are_global or are_identity):
            continue
        pairs = [
            (view.stride(outer), view.stride(inner)) for view in ([x] if are_global else views)
        ]
        pairs.append((units.get(outer, 0), units.get(inner, 0)))
        if all(same(step, inner_step * b.inputs) for step, inner_step in pairs):
            size = a.inputs * b.inputs
            windows[inner] = adaptive(size, 1) if are_global else identity(size)
            del windows[outer]
            units.pop(outer, None)
    return replace(axes, windows=windows), numbering and numbering._replace(units=units)


def _divisors(
    windows: Mapping[str, Windows], divisor: int | None
) -> tuple[Size, dict[str, Windows]]:
    """What all windows are divided by, and the axes along which a further factor varies."""
    if divisor is not None:
        return divisor, {}
    uniform = {axis: each.uniform_divisor() for axis, each in windows.items()}
    varying = {axis: windows[axis] for axis, factor in uniform.items() if factor is None}
    return math.prod(factor for factor in uniform.values() if factor is not None), varying


def _division(arithmetic: Format | None, divisor: Size, has_factors: bool = False) -> Division:
    is_power_of_two = is_fixed(divisor) and divisor.bit_count() == 1 and not has_factors
    return Division(arithmetic=arithmetic, divisor=divisor, is_power_of_two=is_power_of_two)


def _integer_division(x: Format, accumulator: Format, divisor: Size, has_factors: bool) -> Division:
    """For a mean of integers that is one too."""
    if has_factors or not is_fixed(divisor):
        return Division(arithmetic=INT32, divisor=divisor)
    if accumulator.bits == 16:
        return Division(arithmetic=INT16 if x.limits[0] else UINT16, known_divisor=divisor)
    # With an odd divisor, a quotient is at least 1 / (2 * divisor) from a tie.
    is_small = divisor * max(map(abs, x.limits)) < _EXACT_FLOAT32_QUOTIENT
    return Division(
        arithmetic=INT32, divisor=divisor, is_far_from_ties=is_small and divisor % 2 == 1
    )


def _lanes_of_a_pixel(axes: Axes) -> int:
    """If vectors run along the rows."""
    return axes.channels if is_fixed(axes.channels) else 1  # type: ignore[no-any-return]


def _float_accumulator(builder: Builder, axes: Axes, x: View, arithmetic: Format) -> Format:
    if arithmetic == FLOAT64:
        return FLOAT64
    passes = choose_passes(builder, axes, 4, axes.has_dense_rows(x), has_argmax=False)
    row = tuning.row_shape(builder.target, FLOAT32.size, _lanes_of_a_pixel(axes))
    is_deep = summed_in_a_row(axes, passes, row) > tuning.FLOAT32_DEPTH
    return FLOAT64 if builder.size_class(is_deep) else arithmetic


def _against_overflow(
    builder: Builder, problem: PoolProblem, accumulator: Format, taps: Size
) -> tuple[Size | None, View | None]:
    """For an average whose sums may overflow: a careful plan's prescale, or another's doubt."""
    stored = problem.source.x.stored
    if not stored.has_wide_range or stored.in_registers != accumulator or same(taps, 1):
        return None, None
    if not problem.is_careful:
        return None, builder.doubt()
    return where(taps <= 2**_SHORT_PRESCALE, _SHORT_PRESCALE, _LONG_PRESCALES[accumulator]), None


def _accumulating(
    builder: Builder, problem: PoolProblem, axes: Axes, delivery: Delivery
) -> tuple[Method, Ending]:
    source, reducer, x = problem.source, problem.reducer, problem.source.x.stored
    counts = reducer.skips_nan and (problem.divisor is None or problem.min_count > 0)
    divides_by_count = counts and reducer.divides and problem.divisor is None
    has_divisor = reducer.divides and not divides_by_count
    if counts and (problem.min_count > 1 or not divides_by_count):  # or 0 / 0 is NaN anyway
        delivery = replace(delivery, min_count=max(problem.min_count, 1))
    constant, divided_by = _divisors(axes.windows, problem.divisor if has_divisor else 1)
    taps, prescale, doubt = math.prod(each.taps for each in axes.windows.values()), None, None
    quotient: Format | None
    if x.is_float or reducer.prologue or counts:
        accumulator = quotient = _float_accumulator(builder, axes, source.x, _to_count_in(problem))
        if reducer.divides:
            prescale, doubt = _against_overflow(builder, problem, accumulator, taps)
        elif reducer.least_sound_sum:
            doubt = builder.doubt()
    else:
        accumulator, quotient = _integer_types(builder, problem, taps, constant)
    division = _division(quotient, constant, bool(divided_by))
    if accumulator in (INT16, UINT16, INT32) and _is_integer_mean(problem):
        division = _integer_division(x, accumulator, constant, bool(divided_by))
        if problem.epilogue and problem.epilogue.y.stored == x and x.is_integer:
            delivery = replace(delivery, fits=x.in_registers)
    division = replace(
        division, prescale=prescale, scale=source.scale, zero_point=source.zero_point
    )
    counted = {a: w for a, w in axes.windows.items() if source.zero_point and not w.is_identity}
    return Method(reducer, accumulator, counts=counts, prescale=prescale), Ending(
        replace(delivery, division=division, doubt=doubt, divides_by_count=divides_by_count),
        divided_by,
        counted,
    )


def _varying(
    builder: Builder, problem: PoolProblem, axes: Axes, delivery: Delivery
) -> tuple[Method, Ending]:
    reducer, x = problem.reducer, problem.source.x
    taps = math.prod(each.taps for each in axes.windows.values())
    has_bytes = x.stored.bits == 8 and not (x.stored.is_float or reducer.skips_nan)
    if has_bytes and taps * UINT8.limits[1] ** 2 <= INT32.limits[1]:
        accumulator, depth = INT32, 0
    else:
        accumulator, is_dense = FLOAT64, axes.has_dense_rows(x)
        passes = choose_passes(builder, axes, FLOAT64.size, is_dense, has_argmax=False)
        row = tuning.row_shape(builder.target, FLOAT64.size, _lanes_of_a_pixel(axes), unroll=2)
        depth = summed_in_a_row(axes, passes, row)
    spread, doubt = Spread(ddof=problem.ddof, taps=taps, mean=problem.mean), None
    if problem.is_careful or builder.size_class(depth > LONGEST_CHAIN):
        reducer = pivoted(reducer)
        if x.stored.native == FLOAT64:  # so that no sum overflows before the variance does
            spread = replace(spread, halvings=taps.bit_length() + 1)
    elif accumulator == FLOAT64 and not are_sums_exact(x.stored, taps):
        spread, doubt = replace(spread, depth=depth), builder.doubt()
    counts = reducer.skips_nan or reducer.moments == "pivoted"
    constant, divided_by = (1, {}) if counts else _divisors(axes.windows, None)
    delivery = replace(
        delivery,
        spread=spread,
        division=None if counts else Division(arithmetic=FLOAT64, divisor=constant),
        min_count=problem.min_count if problem.min_count > 1 else None,
        doubt=doubt,
    )
    method = Method(reducer, accumulator, counts=counts, prescale=spread.halvings)
    return method, Ending(delivery, divided_by)


def _is_exact(problem: PoolProblem) -> bool:
    """Whether sums of integers become integers, with no scale or post-op on the way."""
    assert problem.epilogue
    is_unscaled = not (problem.epilogue.has_arithmetic or problem.source.scale)
    return is_unscaled and not problem.epilogue.y.stored.is_float


def _is_integer_mean(problem: PoolProblem) -> bool:
    """Then the quotient has no more bits than an element."""
    is_mean = problem.reducer.divides and problem.divisor is None
    return is_mean and _is_exact(problem) and problem.source.x.stored.bits <= 16


def _integer_types(
    builder: Builder, problem: PoolProblem, taps: Size, divisor: Size
) -> tuple[Format, Format | None]:
    """For sums of so many integers and their quotients, such that both are exact."""
    x = problem.source.x.stored

    def stays_below(limit: int) -> Size:
        """Without the product itself, which may not fit 64 bits."""
        most_taps = (limit - 1) // max(map(abs, x.limits))
        return most_taps > 0 and taps <= most_taps

    if is_fixed(taps) and stays_below(INT16.limits[1] + 1):
        accumulator = INT16
    elif is_fixed(taps) and stays_below(_LARGEST_UINT16_SUM + 1) and x == UINT8:
        accumulator = UINT16
    elif builder.size_class(
        stays_below(INT32.limits[1] if is_fixed(taps) else _EXACT_FLOAT32_QUOTIENT)
    ):
        accumulator = INT32
    elif not _is_exact(problem) or builder.size_class(stays_below(_EXACT_FLOAT64_QUOTIENT)):
        return FLOAT64, FLOAT64
    else:
        return INT128, None
    has_small_sums = not is_fixed(taps) or stays_below(_EXACT_FLOAT32_QUOTIENT)
    has_small_divisor = not is_fixed(divisor) or divisor < _EXACT_FLOAT32_QUOTIENT
    return accumulator, problem.arithmetic if has_small_sums and has_small_divisor else FLOAT64
