"""Plans for every norm.

All norms are the same three passes: sum the moments of each *cell*, merge cells into statistics and
coefficients, and normalize. A cell is one statistic, or one channel of one if weight and bias are
per channel, for then the coefficients include them. For contiguous rows, one kernel does it all.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from primnorm._family.calibration.plan import add_scales
from primnorm._family.reduction.schedule import Schedule
from primnorm._family.reduction.stages import add_totals, by_rows
from primnorm._family.streaming import with_streaming
from primnorm._fusion.elementwise import Apply, Elementwise
from primnorm._fusion.epilogue import Epilogue, PostOp, Source, long_formulas
from primnorm._norm.kernels.elementwise import Normalize
from primnorm._norm.kernels.moments import Statistic
from primnorm._norm.kernels.row_groups import SUM_BLOCK, RowKernel, WritingRowKernel
from primnorm._norm.kernels.rows import NormalizeRows, RowStatistics
from primnorm._norm.kernels.tables import Tables
from primnorm._norm.kernels.terms import MomentTerms, Terms
from primnorm._norm.kernels.totals import Statistics
from primnorm._norm.kernels.values import Affine, Centering, Coefficients, Forward, Unquantized
from primnorm._norm.problem import NormProblem
from primnorm._norm.reduction import ChunkSums, Sums
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, ceil_div, maximum, minimum
from primnorm._plan.stage import with_known_end
from primnorm._plan.views import Nest, View, innermost, lookahead_of, map_views, merged, volume
from primnorm._simd.formats import FLOAT64, INT64, unsigned
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.spec import RareFlag

T = TypeVar("T")


def plan_forward(builder: Builder, problem: NormProblem) -> None:
    planner = NormPlanner(builder, problem)
    planner.add_forward(schedule := planner.forward_schedule())
    schedule.close()


def plan_moments(builder: Builder, problem: NormProblem) -> None:
    planner = NormPlanner(builder, problem)
    planner.schedule = Schedule(builder, planner.nest, planner.kept, planner.read_bytes)
    planner.add_statistics(None)
    planner.schedule.close()


def in_float64(operands: T) -> T:
    return map_views(operands, lambda view: view.but(loaded=FLOAT64))


class NormPlanner:
    schedule: Schedule

    def __init__(self, builder: Builder, problem: NormProblem) -> None:
        self.builder, self.target = builder, builder.target
        self.problem = problem = _with_tiny_planes_as_rows(builder, problem)
        self._arrange_axes()
        self.source, self.source_scale = problem.source, None
        if problem.residual:
            self.source = Source(x=problem.residual.total.but(loaded=problem.arithmetic))
        elif problem.scale_is_per_statistic:  # then the data can do without
            self.source = replace(problem.source, scale=None)
            self.source_scale = problem.source.scale
        self.has_unit = self.source.x.stored.has_wide_range or problem.source.scale is not None
        self.per_channel, self.per_element = Affine(), problem.affine
        if problem.is_per_channel:
            self.per_channel, self.per_element = in_float64(problem.affine), Affine()
        self.read_bytes = sum(view.stored.size for view in problem.inputs)
        written = problem.epilogue.y.stored.size if problem.epilogue else 0
        moved = volume(self.nest) * (self.read_bytes + written)
        self.is_far = tuning.is_beyond_cache(self.target, moved)
        self.unroll = tuning.unroll_with(self.target, long_formulas(problem.post_ops))
        self._fetched_parts = 0  # of the next tile, before the last pass
        self._cell_strides: Mapping[str, Size] | None = None  # one object, to share registers

    def _arrange_axes(self) -> None:
        """Merge the axes, and decide which have cells of their own."""
        problem = self.problem
        apart = *problem.members, *problem.channel_blocks

        def role(axis: str) -> object:
            return axis if axis in apart else axis in problem.kept

        # Only what every pass can merge; each stage then merges more for itself.
        self.nest = nest = merged(problem.nest, problem.views, role)
        own = [axis for axis in nest if role(axis) is not False]
        self.members = {axis: size for axis, size in problem.members.items() if size > 1}
        if problem.is_per_channel and own and not problem.channel_blocks:
            *outer, last = nest
            # Tiny planes of a large batch: each position gets cells, so that vectors span channels.
            batch = volume(nest, (axis for axis in outer if axis not in own))
            is_tiny = (nest[last] < tuning.TINY_PLANE) & (
                batch >= maximum(nest[last], tuning.LARGE_BATCH)
            )
            if last not in own and self.builder.size_class(is_tiny):
                own.append(last)
                self.members[last] = nest[last]
        own = [*(a for a in own if a not in problem.channel_blocks), *problem.channel_blocks]
        self.cells = {axis: nest.get(axis, 1) for axis in own}
        self.kept = {axis: size for axis, size in nest.items() if axis in problem.kept}
        self.statistics = dict(self.kept)
        if problem.channel_blocks:
            self.statistics["group"] = problem.kept["group"]

    @property
    def is_by_rows(self) -> bool:
        """Whether each statistic belongs to one row, short enough for the row kernels."""
        problem, reduced = self.problem, [axis for axis in self.nest if axis not in self.kept]
        is_row = len(reduced) == 1 and reduced == list(self.nest)[-1:]
        is_plain = not problem.is_per_channel and problem.source.scale is None
        return is_row and is_plain and problem.longest_count <= tuning.LONGEST_SUM

    def regrouped(self, tables: T) -> T:
        """For groups in a blocked layout, tables over blocks of channels count them anew."""
        if not self.problem.channel_blocks:
            return tables
        lane, size = self.problem.channel_blocks[-1], self.problem.members["member"]
        return map_views(tables, lambda view: view.split(lane, "group", "member", size))

    def cell_table(self) -> View:
        table = self.schedule.table(self.cells, self.problem.arithmetic)
        self._cell_strides = self._cell_strides or self.regrouped(table).strides
        return table.but(strides=self._cell_strides)

    def new_centering(self) -> Centering:
        return Centering(
            unit=self.cell_table() if self.has_unit else None, center=self.cell_table()
        )

    def new_coefficients(self, spares_ordinary: bool) -> Coefficients:
        """If it `spares_ordinary` cells, their x is not centered."""
        flag = (
            RareFlag(word=self.builder.table({}, INT64, zeroed=True)) if spares_ordinary else None
        )
        return Coefficients(
            centering=self.new_centering(),
            scale=self.cell_table(),
            bias=self.cell_table(),
            has_extremes=flag,
        )

    def statistic(self) -> Statistic:
        problem = self.problem
        statistic = Statistic(
            count=problem.count,
            eps=self.builder.constant(abs(problem.eps), FLOAT64),  # -0.0 shares its plan with 0.0
            arithmetic=problem.arithmetic,
            has_unit=self.has_unit,
            source_scale=self.source_scale,
            given_mean=problem.given_mean,
            given_var=problem.given_var,
            mean=problem.mean,
            var=problem.var,
        )
        return in_float64(statistic)

    def next_tile(self, part: int, parts: int) -> Lookahead:
        if not self.problem.epilogue:
            return Lookahead()
        return self.schedule.prefetch_of_next_tile(self.problem.inputs, part, parts, self.is_far)

    def add_sums(
        self, terms: Terms, cells: Nest, unroll: int, fetches: bool, shared: bool = False
    ) -> ChunkSums:
        self._fetched_parts = int(fetches)
        next_tile = self.next_tile(0, 2) if fetches else Lookahead()
        tables, chunks = Sums(self.schedule, terms, cells, unroll).add_stage(next_tile, shared)
        return ChunkSums(self.regrouped(tables), chunks)

    def add_statistics(self, tables: Tables | None) -> None:
        """Find the statistics, and from them fill the tables."""
        problem, partials, chunks = self.problem, None, 1
        terms = MomentTerms(source=self.source, is_centered=problem.is_centered)
        if tables and self.is_by_rows and not problem.given_var:
            per_row = {"statistic": self.statistic(), "tables": tables}
            self.add_rows(RowStatistics, self.target.unroll, per_row, terms=terms)
            return
        # Where a group's channels follow each other whole, they are summed as one.
        is_by_member = (
            bool(problem.channel_blocks) or not self.members or list(self.nest)[-1] in self.cells
        )
        if not problem.given_var:
            cells, fetches = self.cells if is_by_member else self.kept, len(problem.inputs) == 1
            partials, chunks = self.add_sums(terms, cells, self.target.unroll, fetches)
        kernel = Statistics(
            partials=in_float64(partials),
            has_sums_by_member=is_by_member,
            statistic=self.statistic(),
            tables=tables,
        )
        add_totals(self.schedule, kernel, self.statistics, self.members, chunks)

    def add_rows(
        self, kind: type[RowKernel], unroll: int, per_row: dict[str, Any], **fields: Any
    ) -> None:
        """A stage of a row kernel, whose order of summing depends only on the rows' length."""
        target, size = self.target, self.problem.arithmetic.size
        (*outer, row_axis), longest = self.nest, self.problem.longest_count
        row = tuning.row_shape(target, size, 1, unroll)
        if tuning.is_usual_length(self.nest[row_axis]):
            row = with_known_end(row, self.nest[row_axis], longest)
        if row.length and long_formulas(self.problem.post_ops):
            # A long formula for each vector of a whole row would take long to compile.
            row = row._replace(length=None)
        room = tuning.row_group_bytes(target, has_gradient=len(fields["terms"].inputs) > 1)
        group = row.width if outer and longest * row.width * size <= room else 1
        levels = [*innermost(outer, 2), row_axis]
        if issubclass(kind, WritingRowKernel):
            rows = ceil_div(tuning.ROW_LOOKAHEAD, self.problem.count * self.source.x.stored.size)
            later = [view.at(dict.fromkeys(outer[-1:], rows)) for view in fields["terms"].inputs]
            fields["lookahead"] = lookahead_of(later, self.is_far)
        if group > 1:
            per_row = {name: by_rows(value, levels) for name, value in per_row.items()}
        may_be_long = longest > SUM_BLOCK * row.unrolled_width
        kernel = kind(group=group, may_be_long=may_be_long, **fields, **per_row)
        self.schedule.add_rows(kernel, levels, row)

    def add_last_pass(self, kernel: Elementwise) -> None:
        next_tile = self.next_tile(self._fetched_parts, self._fetched_parts + 1)
        if not (self.schedule.is_tiled or self._fetched_parts):  # with the kernel of a tiled plan
            inputs = (
                x.but(stored=unsigned(x.stored.bits), strides=dict(x.strides))
                for x in self.problem.inputs
            )
            next_tile = lookahead_of(inputs, self.is_far, tuning.COPY_LOOKAHEAD)
        self.schedule.add_elementwise(kernel, self.problem.arithmetic.size, self.unroll, next_tile)

    @property
    def _takes_one_pass(self) -> bool:
        return self.is_by_rows and not self.problem.given_var and not self.problem.scale_rule

    def add_forward(self, schedule: Schedule) -> None:
        """The stages from the source to the epilogue."""
        problem, self.schedule = self.problem, schedule
        assert problem.epilogue
        if residual := problem.residual:
            total = replace(
                problem.source, steps=(PostOp(formula="add", operands=(residual.addend,)),)
            )
            adding = Apply(source=total, epilogue=Epilogue(y=residual.total))
            schedule.add_elementwise(adding, residual.addend.in_registers.size, self.unroll)
        epilogue = with_streaming(self.target, problem.epilogue, problem.inputs, self.is_far)
        if self._takes_one_pass:
            self.add_rows(
                NormalizeRows,
                self.target.unroll,
                {"statistic": self.statistic()},
                terms=MomentTerms(source=self.source, is_centered=problem.is_centered),
                affine=self.per_element,
                epilogue=epilogue,
            )
            return
        coefficients = self.new_coefficients(spares_ordinary=True)
        self.add_statistics(Tables(coefficients=coefficients, per_channel=self.per_channel))
        forward = Forward(source=self.source, coefficients=coefficients, affine=self.per_element)
        if rule := problem.scale_rule:  # in cache, computing a result twice beats storing it
            result = Unquantized(forward=forward, post_ops=epilogue.post_ops)
            next_tile = Lookahead() if self._fetched_parts else self.next_tile(0, 2)
            add_scales(schedule, result, self.source.x, self.kept, rule, next_tile, self.unroll)
            self._fetched_parts = 1
        self.add_last_pass(Normalize(forward=forward, epilogue=epilogue))

    def forward_schedule(self) -> Schedule:
        problem, fewest, is_tiled = self.problem, 1, None
        if problem.residual or problem.scale_rule:
            fitting = self.target.l2 // (2 * problem.count * self.read_bytes)
            fewest = minimum(tuning.ROWS_PER_RESIDUAL_TILE, fitting)
        elif self._takes_one_pass or (problem.given_var and self._has_small_tables()):
            is_tiled = False  # there is one pass, which walks memory in order
        return Schedule(self.builder, self.nest, self.kept, self.read_bytes, fewest, is_tiled)

    def _has_small_tables(self) -> bool:
        size = 4 * self.problem.arithmetic.size * volume(self.cells)
        return bool(size <= self.target.l1 or size <= volume(self.nest) // 16)


def _with_tiny_planes_as_rows(builder: Builder, problem: NormProblem) -> NormProblem:
    """Group norm of tiny planes as a layer norm, whose weight and bias repeat over each plane.

    Not with post-ops, for which a backward pass has to round as the forward did.
    """
    if not (planar := problem.planar) or problem.post_ops:
        return problem
    plane, longest = volume(planar.plane), problem.members["member"] * tuning.TINY_PLANE
    is_tiny = (plane < tuning.TINY_PLANE) & (problem.nest["n"] >= tuning.LARGE_BATCH)
    if longest > tuning.LONGEST_SUM or not builder.size_class(is_tiny):
        return problem

    def repeated(parameter: ArrayInfo | None) -> View | None:
        if parameter is None:
            return None
        table = builder.derive(
            [parameter, planar.x],
            lambda values, x: values.repeat(x[0, 0].size),
            (parameter.size, *planar.plane.values()),
            problem.arithmetic.dtype,
            "weight and bias, repeated over each plane",
        )
        return table.view(["c", *planar.plane]).split(
            "c", "group", "member", problem.members["member"]
        )

    affine = Affine(weight=repeated(planar.weight), bias=repeated(planar.bias))
    return replace(problem, affine=affine, members={}, is_per_channel=False, longest_count=longest)
