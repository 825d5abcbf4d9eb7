"""The kernels of contiguous rows. Each says what becomes of a group's sums."""

from __future__ import annotations

from primnorm._fusion.epilogue import Epilogue
from primnorm._norm.kernels.moments import Moments, Standardization, Statistic, averaged
from primnorm._norm.kernels.row_groups import Results, RowKernel, WritingRowKernel
from primnorm._norm.kernels.tables import Tables
from primnorm._norm.kernels.terms import RUN, GradientTerms, MomentTerms, PartialSums, Sums, widened
from primnorm._norm.kernels.values import Affine, Downstream, centered, centered_if
from primnorm._simd.control import repeat, when
from primnorm._simd.spans import Span, whole
from primnorm._simd.spec import EXACT, Operand
from primnorm._simd.vector import Vector, constant, fma, index, where


def _moments(statistic: Statistic, at: Span, pivots: Vector, sums: Sums) -> Moments:
    shift, mean_square = (averaged(each, statistic.count) for each in sums[:2])
    return statistic.moments(at, widened(pivots), shift, mean_square - shift * shift, *sums[2:])


class NormalizeRows(WritingRowKernel):
    """Layer or RMS norm, in one trip to memory."""

    terms: MomentTerms
    statistic: Statistic
    affine: Affine
    epilogue: Epilogue

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # `RowStatistics` must find the same bits for a backward pass

    def conclude(self, at: Span, pivots: Vector, sums: Sums, results: Results) -> None:
        moments = _moments(self.statistic, at, pivots, sums)
        plain = self.statistic.plain_scaling(at, moments)
        scale, bias, is_ordinary = plain.coefficients(at, Affine())
        one, nothing = (constant(number, scale.element, at.width) for number in (1, -0.0))
        results.keep(self.indices[1], ordinary := (scale, bias, one, nothing))
        with when(at.any(~is_ordinary), likely=False):
            unit, center, slope, intercept, _ = self.statistic.scaling(at, moments)
            careful = (each.astype(scale.element) for each in (slope, intercept, unit, center))
            results.keep(
                self.indices[1],
                [where(is_ordinary, *pair) for pair in zip(ordinary, careful, strict=True)],
            )
            results.has_extremes[0] = index(1)

    def write(self, at: Span, results: tuple[Vector, ...]) -> None:
        scale, bias, unit, center, has_extremes = results
        if not self.terms.is_centered:  # there is nothing to add
            center = bias = constant(-0.0, scale.element)
        source, own_unit = self.terms.source, unit if self.statistic.has_unit else None
        if self.terms.is_centered or own_unit is not None:
            x = centered_if(
                has_extremes, source, at, lambda: centered(source, at, own_unit, center)
            )
        else:
            x = source.load(at)
        self.epilogue.finish(at, self.affine.apply(at, fma(x, scale, bias)))


class RowStatistics(RowKernel):
    """The coefficients that `NormalizeRows` had, for a backward pass."""

    terms: MomentTerms
    statistic: Statistic
    tables: Tables

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # as `NormalizeRows` is

    def conclude(self, at: Span, pivots: Vector, sums: Sums, results: Results) -> None:
        moments = _moments(self.statistic, at, pivots, sums)
        self.tables.fill(at, self.statistic, moments, lambda state, step: step(self, state))


class RowSums(RowKernel):
    """Partial sums, where each cell is one row. For short rows it is quicker than `SumsAlong`."""

    partials: PartialSums

    @property
    def fastmath(self) -> frozenset[str]:
        return self.terms.fastmath

    def conclude(self, at: Span, pivots: Vector, sums: Sums, results: Results) -> None:
        self.partials.begin(at, pivots, self.sizes[-1])
        self.partials.deposit(at, sums)


class RowGradients(WritingRowKernel):
    """The backward pass of layer or RMS norm: a row's sums, the parameters' too, then its dx."""

    terms: GradientTerms
    standardization: Standardization
    is_centered: bool
    downstream: Downstream
    parameter_sums: tuple[Operand, ...]  # those of dbias and dweight in float64, if they are wanted

    @property
    def fastmath(self) -> frozenset[str]:
        return self.terms.fastmath

    def conclude(self, at: Span, pivots: Vector, sums: Sums, results: Results) -> None:
        sums, length = self.standardization.of_normalized(at, sums), self.sizes[-1]
        through = self.standardization.through_statistics(at, sums, length, self.is_centered)
        results.keep(self.indices[1], through)

    def write(self, at: Span, results: tuple[Vector, ...]) -> None:
        upstream, (scale, bias, *_) = self.terms.upstream, results
        self.downstream.store(at, upstream, fma(upstream.centered(at), scale, bias))

    def begin_row(self, row: Vector) -> None:
        if self.parameter_sums:
            with when((row & RUN - 1) == 0):
                self._settle_parameters(are_filled=row > 0)

    def end_plane(self) -> None:
        if self.parameter_sums:
            self._settle_parameters(are_filled=self.sizes[1] > 0)

    def _settle_parameters(self, are_filled: Vector) -> None:
        """Move the sums over recent rows to the float64 totals, and start them again."""
        p, width = self[0], self.spec.row.width
        recent: tuple[Operand, ...] = p.terms.recent_dbias, p.terms.recent_dweight

        def settle(start: Vector) -> None:
            at = whole(start, width)  # both tables have room for it
            for own, total in zip(recent, p.parameter_sums, strict=True):
                with when(are_filled):
                    total[at] = total.reload(at) + widened(own.reload(at))
                own[at] = constant(0, own.stored)

        repeat(0, self.sizes[-1], width, settle)
