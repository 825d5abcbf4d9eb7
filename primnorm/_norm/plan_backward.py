"""Plans for the norms' backward passes.

After the forward's coefficients come the sums of the gradient, the coefficients of dx, and dx. A
per-channel weight's gradient follows from those same sums; any other needs sums over the
statistics.
"""

from __future__ import annotations

from dataclasses import replace

from primnorm._family.reduction.schedule import Schedule
from primnorm._family.reduction.stages import add_totals, at_chunk
from primnorm._norm.kernels.elementwise import InputGradient
from primnorm._norm.kernels.moments import Standardization
from primnorm._norm.kernels.rows import RowGradients
from primnorm._norm.kernels.tables import Tables
from primnorm._norm.kernels.terms import GradientTerms, ParameterTerms
from primnorm._norm.kernels.totals import CheckStatistics, GradientCoefficients, ParameterGradients
from primnorm._norm.kernels.values import Affine, Downstream, Forward, Upstream
from primnorm._norm.plan import NormPlanner, in_float64
from primnorm._norm.problem import NormProblem
from primnorm._norm.reduction import ChunkSums, Sums, accumulators
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import CHUNK, clamp, maximum, minimum
from primnorm._plan.stage import elementwise_stage
from primnorm._plan.views import Nest, View, volume
from primnorm._simd.formats import FLOAT64
from primnorm._simd.prefetch import Lookahead


def plan_backward(builder: Builder, problem: NormProblem) -> None:
    _BackwardPlanner(builder, problem).backward()


class _BackwardPlanner(NormPlanner):
    def __init__(self, builder: Builder, problem: NormProblem) -> None:
        super().__init__(builder, problem)
        assert problem.gradients and problem.epilogue
        self.gradients, self.dx = problem.gradients, problem.epilogue
        dweight = self.gradients.dweight
        self.parameters = {
            a: n for a, n in self.nest.items() if dweight and dweight.varies_along(a)
        }
        # Whether the parameters' gradients need sums of their own, over the statistics.
        self.sums_parameters = bool(dweight) and not problem.is_per_channel
        self.gradient_unroll = min(tuning.GRADIENT_UNROLL, self.unroll)

    def backward(self) -> None:
        problem, gradients = self.problem, self.gradients
        is_float64 = problem.source.x.stored.native == FLOAT64
        if is_float64 and problem.given_var and not gradients.are_statistics_fixed:
            self._check_statistics(problem.given_var)
        has_one_weight = not gradients.dweight or list(self.parameters) == list(self.nest)[-1:]
        has_rows = self.is_by_rows and has_one_weight and not gradients.are_statistics_fixed
        self.schedule = schedule = self._backward_schedule(has_rows)
        is_kept = bool(gradients.dweight) and problem.is_per_channel  # for after all tiles
        has_through = not (has_rows or gradients.are_statistics_fixed)
        # Post-ops must cut where the forward's did. The gradients always need x centered.
        repeats_forward = bool(problem.post_ops)
        coefficients = self.new_coefficients(spares_ordinary=repeats_forward)
        centering = self.new_centering() if repeats_forward else None
        dy_scale = self.cell_table()
        through = self.new_coefficients(spares_ordinary=True) if has_through else None
        slope, intercept = (schedule.table(self.statistics, FLOAT64, is_kept) for _ in range(2))
        standardization = Standardization(
            slope=slope, intercept=intercept, rstd=schedule.table(self.statistics, FLOAT64)
        )
        self.add_statistics(
            Tables(
                coefficients=coefficients,
                per_channel=self.per_channel,
                centering=centering,
                dy_scale=dy_scale,
                standardization=standardization,
            )
        )
        forward = Forward(source=self.source, coefficients=coefficients, affine=self.per_element)
        upstream = Upstream(
            forward=forward,
            dy=gradients.dy,
            post_ops=self.dx.post_ops,
            is_real=self.dx.is_real,
            centering=centering,
        )
        downstream = Downstream(
            y=self.dx.y.but(streams=self.is_far), dy_scale=dy_scale, addend=gradients.addend
        )
        if has_rows:
            self._by_rows(upstream, standardization, downstream)
            return
        only_read = replace(
            upstream,
            post_ops=tuple(replace(each, gradients=()) for each in upstream.post_ops),
            is_real=None,
        )
        if has_through or is_kept:
            terms = GradientTerms(upstream=only_read)
            partials = self.add_sums(terms, self.cells, self.gradient_unroll, True, is_kept)
        if through:
            kernel = GradientCoefficients(
                partials=partials.tables,
                standardization=standardization,
                per_channel=Affine(weight=self.per_channel.weight),
                count=problem.count,
                is_centered=problem.is_centered,
                centering=in_float64(centering or coefficients.centering),
                through=through,
            )
            add_totals(schedule, kernel, self.statistics, self.members, partials.chunks)
        if self.sums_parameters:
            partials = self._add_parameter_sums(only_read)
        self.add_last_pass(
            InputGradient(
                upstream=upstream,
                through_statistics=through,
                downstream=downstream,
            )
        )
        schedule.close()
        if is_kept:
            self._add_parameter_totals(
                partials, {**self.statistics, **self.members}, replace(standardization, rstd=None)
            )
        elif self.sums_parameters:
            self._add_parameter_totals(partials, self.parameters)

    def _check_statistics(self, var: View) -> None:
        """In a phase of its own, since dx may be written in place."""
        builder, nest = self.builder, self.statistics
        eps = builder.constant(abs(self.problem.eps), FLOAT64)
        kernel = CheckStatistics(
            mean=self.problem.given_mean, var=var, eps=eps, retry=builder.retry_flag()
        )
        stage = elementwise_stage(self.target, kernel, nest, FLOAT64.size, 1, is_general=True)
        builder.add_phase([stage], volume(nest) * FLOAT64.size, tiles=1)

    def _backward_schedule(self, has_rows: bool) -> Schedule:
        builder, cores, elements = self.builder, self.target.cores, volume(self.nest)
        if not self.sums_parameters:
            return Schedule(
                builder, self.nest, self.kept, self.read_bytes, is_tiled=has_rows or None
            )
        # Each chunk of tiles has its own sums for the parameters, which must stay small.
        affordable = tuning.most_parameter_sums(elements) // volume(self.parameters)
        threads = minimum(cores, tuning.threads_for(self.target, 12 * elements))
        is_tiled = True if has_rows else None if affordable >= threads else False
        fewest = clamp(volume(self.kept) // (4 * cores), *tuning.ROWS_PER_GRADIENT_TILE)
        schedule = Schedule(builder, self.nest, self.kept, self.read_bytes, fewest, is_tiled)
        if schedule.is_tiled:
            chunks = minimum(clamp(affordable // 4, threads, 4 * threads), maximum(affordable, 1))
            schedule.chunks = minimum(schedule.tiles, chunks)
        return schedule

    def _by_rows(
        self, upstream: Upstream, standardization: Standardization, downstream: Downstream
    ) -> None:
        terms, parameter_sums = GradientTerms(upstream=upstream), ()
        if self.sums_parameters:
            partials = accumulators(self.schedule, self.parameters)
            parameter_sums = at_chunk((partials.tables.total, partials.tables.products), CHUNK)  # type: ignore[assignment]
            dbias, dweight = (
                self.builder.scratch(self.parameters, self.problem.arithmetic) for _ in range(2)
            )
            terms = replace(
                terms, recent_dbias=dbias, recent_dweight=dweight.but(strides=dbias.strides)
            )
        self.add_rows(
            RowGradients,
            self.gradient_unroll,
            {"standardization": standardization},
            terms=terms,
            is_centered=self.problem.is_centered,
            downstream=downstream,
            parameter_sums=parameter_sums,
        )
        self.schedule.close()
        if self.sums_parameters:
            self._add_parameter_totals(partials, self.parameters)

    def _add_parameter_sums(self, upstream: Upstream) -> ChunkSums:
        """For weights that vary within a statistic: sum over the statistics."""
        schedule = self.schedule
        sums = Sums(
            schedule, ParameterTerms(upstream=upstream), self.parameters, self.gradient_unroll
        )
        into = accumulators(schedule, self.parameters) if schedule.is_tiled else None
        return sums.add_stage(Lookahead(), into=into, accumulates=schedule.is_tiled)

    def _add_parameter_totals(
        self, partials: ChunkSums, nest: Nest, standardization: Standardization | None = None
    ) -> None:
        """A last phase adds up the partial sums over all axes but the parameters'."""
        dweight, dbias = self.gradients.dweight, self.gradients.dbias
        assert dweight
        own = {axis: size for axis, size in nest.items() if dweight.varies_along(axis)}
        others = {axis: size for axis, size in nest.items() if axis not in own}
        kernel = ParameterGradients(
            partials=partials.tables, standardization=standardization, dbias=dbias, dweight=dweight
        )
        add_totals(self.schedule, kernel, own, others, partials.chunks, is_last=True)
