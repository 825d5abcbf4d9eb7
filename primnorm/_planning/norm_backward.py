"""Plans for the norms' backward passes.

After the forward's tables come the sums of the gradient, the tables of dx, and dx. A per-channel
weight's gradient follows from those same sums; any other needs sums over the statistics too.
"""

from __future__ import annotations

import math

from primnorm._planning.nest import View
from primnorm._planning.norm import TWO_SUMS, Norm, NormPasses
from primnorm._planning.plan import Builder
from primnorm._planning.reduction import (
    Sums,
    totals_stage,
)
from primnorm._planning.schedule import Partials, Schedule
from primnorm._runtime.dtypes import FLOAT64


def plan_backward(builder: Builder, norm: Norm, is_fixed: bool) -> None:
    _BackwardPasses(builder, norm).backward(is_fixed)


class _BackwardPasses(NormPasses):
    def backward(self, is_fixed: bool) -> None:
        schedule, epilogue = self.schedule, self.norm.epilogue
        totals = self._take("dweight", "dbias")
        if totals and not self.norm.per_channel:
            self._choose_runs(math.prod(self._parameter_axes().values()))
        tables, dx_tables = self._tables(*self.table_names), self._tables("dy_gain")
        is_kept = bool(totals) and self.norm.per_channel  # for the parameters, after all blocks
        linear = {
            name: schedule.table(self.statistics, FLOAT64, shared=is_kept)
            for name in ("slope", "intercept")
        }
        rstd = {"rstd": schedule.table(self.statistics, FLOAT64)}
        self.make_tables({**tables, **dx_tables, **linear, **rstd})
        steps = {name: view for name, view in epilogue.views.items() if name.startswith("step")}
        recomputed = {**self._some("x", "dy", "weight", "bias"), **tables, **steps}
        has_one_weight = not totals or list(self._parameter_axes()) == self.nest.axes[-1:]
        if self._is_by_rows and has_one_weight and schedule.is_blocked and not is_fixed:
            views = {**recomputed, **dx_tables, **epilogue.views, **self._some("add_to_dx", "y")}
            self._by_rows(views, linear | rstd, totals)
            return
        if not is_fixed or is_kept:
            partials = self._sum(recomputed, "gradients", TWO_SUMS, shared=is_kept)
        if not is_fixed:
            dx_tables |= (through := self._tables("x_gain", "dx_offset"))
            views = {**partials.views, **linear, **rstd, **through}
            if weight := self.folded.get("weight"):
                views["weight"] = weight.but(loaded=FLOAT64)
            self._combine("gradient_totals", views, partials.chunks, centered=self.norm.centered)
        if totals and not self.norm.per_channel:
            partials = self._sum_parameters(recomputed, totals)
        views = {**recomputed, **dx_tables, **epilogue.views, **self._some("add_to_dx", "y")}
        self._final_pass("input_gradient", views, steps=epilogue.steps)
        if is_kept:
            axes = {**self.statistics, **self.members}
            self._total(partials._replace(views=partials.views | linear), totals, axes)
        elif totals and schedule.is_blocked:
            self._total(partials, totals, self._parameter_axes())

    def _by_rows(
        self, views: dict[str, View], per_row: dict[str, View], totals: dict[str, View]
    ) -> None:
        """One kernel takes the sums of a row, those of the parameters too, and then its dx."""
        axes = self._parameter_axes() if totals else {}
        if totals:
            partials = self.schedule.accumulators(axes)
            for name, total in zip(("dbias", "dweight"), partials.views.values(), strict=True):
                views[name] = total
                views[f"recent_{name}"] = self.builder.table(axes, self.norm.arithmetic, False)
        self._rows(views, per_row, stream=self.stream, steps=self.norm.epilogue.steps)
        self.schedule.close()
        if totals:
            self._total(partials, totals, axes)

    def _choose_runs(self, parameters: int) -> None:
        """Each run of blocks has its own sums for the parameters, which must stay small."""
        schedule, cores = self.schedule, self.builder.target.cores
        affordable = max(self.nest.volume() // 128, 1 << 16) // parameters
        threads = min(cores, self.builder.target.threads_for(12 * self.nest.volume()))
        schedule.runs = min(schedule.blocks, max(threads, min(4 * threads, affordable // 4)))
        if schedule.runs > max(affordable, 1):
            schedule.unblock()

    def _parameter_axes(self) -> dict[str, int]:
        weight = self.norm.views["dweight"]
        return {axis: size for axis, size in self.nest.sizes.items() if weight.stride(axis)}

    def _sum_parameters(self, views: dict[str, View], totals: dict[str, View]) -> Partials:
        """For weights that vary within a statistic: sum over the statistics."""
        axes, steps = self._parameter_axes(), self.norm.epilogue.steps
        unroll = self._gradient_unroll
        if self.schedule.is_blocked:
            sums = Sums(self.schedule, views, axes, unroll)
            partials = self.schedule.accumulators(axes)
            self.schedule.add(
                sums.stage(
                    partials, "parameters", has_unit=self.has_unit, steps=steps, accumulates=True
                )
            )
            return partials
        schedule = Schedule(self.builder, self.nest, axes, views["x"], 8)
        sums = Sums(schedule, views, axes, unroll)
        partials = sums.partials(TWO_SUMS)
        schedule.add(sums.stage(partials, "parameters", has_unit=self.has_unit, steps=steps))
        stage = totals_stage(
            schedule, "gradient_totals", partials.views | totals, axes, {}, partials.chunks
        )
        schedule.add(stage, 16 * partials.chunks * math.prod(axes.values()))
        schedule.close()
        return partials

    def _total(
        self,
        partials: Partials,
        totals: dict[str, View],
        axes: dict[str, int],
    ) -> None:
        """A last phase adds up the partial sums over all `axes` but the parameters'."""
        own = {axis: size for axis, size in axes.items() if totals["dweight"].stride(axis)}
        others = {axis: size for axis, size in axes.items() if axis not in own}
        self.schedule.unblock()
        views = {name: view.but(jumps={}) for name, view in partials.views.items()} | totals
        chunks = partials.chunks
        stage = totals_stage(self.schedule, "gradient_totals", views, own, others, chunks)
        self.schedule.add(stage, 16 * chunks * math.prod(axes.values()))
