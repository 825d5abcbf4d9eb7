"""Plans fused passes. Each stage goes to the planner of its kind, on the schedule of its pass."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from primnorm._call.operation import Operation, operand_name, shared
from primnorm._family.reduction.folding import add_fold
from primnorm._family.reduction.kernels.folds import Accumulator, StoreResults
from primnorm._family.reduction.schedule import Schedule
from primnorm._fuse.planning import problem
from primnorm._fuse.planning.kernels import Evaluate, Evaluation, FoldedFormulas
from primnorm._fuse.planning.problem import Fixed, PassProblem, Problem, StageProblem, Walk
from primnorm._fuse.planning.rows import add_rows
from primnorm._fusion.arguments import number_view
from primnorm._fusion.epilogue import Epilogue, PostOp
from primnorm._fusion.tracing import Role
from primnorm._fusion.typed import parsed
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Arrays, Builder
from primnorm._plan.sizes import Size
from primnorm._plan.views import Nest, View, lookahead_of, volume
from primnorm._simd.formats import (
    FLOAT32,
    FLOAT64,
    FORMATS,
    INT32,
    INT64,
    UINT8,
    UINT64,
    Format,
    unsigned,
)
from primnorm._simd.prefetch import Lookahead


@dataclass(eq=False)
class FusedPasses(Operation):
    problem: Problem

    names, written = (), ()

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        return value

    def build(self, builder: Builder) -> None:
        _Planner(builder, self.problem).plan()

    def finish(self, outputs: tuple[Any, ...], arrays: Arrays) -> Any:
        return outputs[0] if len(outputs) == 1 else outputs


fused_passes = shared(FusedPasses)


class _Planner:
    def __init__(self, builder: Builder, fused: Problem) -> None:
        self.builder, self.problem = builder, fused
        self.numbers = builder.arrays[operand_name(fused.arguments)]
        holders = builder.plan.inputs[fused.arguments + 1 :]
        self.slots = [stride for each in holders if each for stride in each.strides]
        self.arrays: dict[int, ArrayInfo] = {}
        self.starts: dict[int, View] = {}  # where each memory begins, and its extent

    def plan(self) -> None:
        builder, results = self.builder, self.problem.results
        for number, (_, memory) in enumerate(self.problem.memories):
            if isinstance(memory, problem.Argument):
                self.arrays[number] = builder.arrays[operand_name(memory.number)]
            elif isinstance(memory, problem.Result):
                shape = [self.slots[slot] for slot in memory.shape]
                self.arrays[number] = builder.allocate(shape, memory.dtype, memory.order)
            elif isinstance(memory, problem.Table):
                self.starts[number] = _with_extent(builder.table, self.slots[memory.size])
            elif isinstance(memory, problem.Positions):
                self.starts[number] = View(0, UINT8, {}, access="strided")
        self.starts |= {number: array.view(()) for number, array in self.arrays.items()}
        for each in self.problem.passes:
            self._add_pass(each)
        # Native code returns a lone array as it is, but a scalar or nothing needs finishing.
        is_lone = len(results) == 1 and self.arrays[results[0]].shape
        builder.finish(
            *map(self.arrays.get, results), *[None] * (0 if is_lone else 2 - len(results))
        )

    def _size(self, size: problem.Slot | Fixed) -> Size:
        return size.size if isinstance(size, Fixed) else self.slots[size]

    def _nest(self, stage: StageProblem) -> dict[str, Size]:
        """Loops that stages share have the same slots, and so the same names."""
        return {f"loop {size}": self._size(size) for size in stage.loops}

    def _add_pass(self, this: PassProblem) -> None:
        builder, moved = self.builder, self.slots[this.moved]
        if not this.tile:
            (stage,) = this.stages
            nest, kept = self._nest(stage), self._kept(stage)
            is_tiled = None if stage.role is Role.FOLD else False
            schedule = Schedule(builder, nest, kept, stage.widest, is_tiled=is_tiled)
            schedule.moved = moved
            self._add_stage(schedule, stage)
            schedule.close()
            return
        nests = list(map(self._nest, this.stages))
        rows = {axis: n for axis, n in nests[0].items() if all(axis in each for each in nests)}
        rows = dict(list(rows.items())[: len(this.tile)])
        sizes = {a: self._size(n) for a, n in zip(rows, this.tile, strict=True) if n is not None}
        schedule = Schedule(builder, rows, rows, 1, is_tiled=True, tile_sizes=sizes)
        schedule.moved, schedule.chunks = moved, self.slots[this.chunks]
        for stage, nest in zip(this.stages, nests, strict=True):
            for walk in stage.writes:
                memory = self.problem.memories[walk.memory][1]
                if isinstance(memory, problem.Scratch) and walk.memory not in self.starts:
                    self.starts[walk.memory] = self._scratch(schedule, self.slots[memory.row])
            self._add_stage(schedule.over(nest, self._kept(stage)), stage)
        schedule.close()

    def _scratch(self, schedule: Schedule, row: Size) -> View:
        """Where the whole buffer would start, if the current tile of it lay in scratch.

        So kernels are the same as for an array, and as for a table.
        """
        tile, first, rows = schedule.tile, 0, 1
        for axis in reversed(list(schedule.nest)):
            first, rows = first + tile.start(axis) * rows, rows * schedule.nest[axis]
        memory = _with_extent(self.builder.scratch, volume(tile.largest) * row)
        return memory.but(address=memory.address - first * row, is_scratch=False)

    def _kept(self, stage: StageProblem) -> dict[str, Size]:
        pairs = zip(self._nest(stage).items(), stage.is_reduced, strict=True)
        return dict(loop for loop, is_reduced in pairs if not is_reduced)

    def _view(self, walk: Walk, nest: Nest) -> View:
        start = self.starts[walk.memory]
        stored = UINT8 if start.access == "strided" else FORMATS[walk.dtype]
        strides, span = dict[str, Size](), stored.size
        for axis, stride in zip(reversed(list(nest)), reversed(walk.strides), strict=True):
            if stride == "none":
                strides[axis] = 0
                continue
            if isinstance(stride, Fixed):
                strides[axis] = stride.size * stored.size
                start = start.but(access="stepped", step=stride.size)
            else:
                strides[axis] = span if stride == "dense" else self.slots[stride]
            span = strides[axis] * nest[axis]
        address, loaded = start.address + self.slots[walk.offset], stored.in_registers
        return start.but(
            address=address, stored=stored, loaded=loaded, strides=strides, slack="none"
        )

    def _add_stage(self, schedule: Schedule, stage: StageProblem) -> None:
        nest, target = self._nest(stage), self.builder.target
        reads = [self._view(walk, nest) for walk in stage.reads]
        writes = tuple(self._view(walk, nest).but(streams=walk.is_on) for walk in stage.writes)
        numbers = [number_view(self.numbers, *each) for each in stage.numbers]
        fetched = [lookahead_of([self._view(w, nest)], w.is_on).operands for w in stage.prefetches]
        lookahead = Lookahead(operands=sum(fetched, ()))
        if stage.rows:
            count = len(reads) - 1 - len(stage.rows.optional)
            operands = (*numbers, *reads[:count])
            post_ops = (PostOp(formula=stage.formula, operands=operands),) if stage.formula else ()
            epilogue = Epilogue(y=writes[0], post_ops=post_ops)
            add_rows(schedule, stage.names[0], stage.rows, reads[count:], epilogue, lookahead)
            return
        assert stage.formula
        formula, lookahead = parsed(stage.formula), schedule.place(lookahead)
        positions = tuple(
            n for n, view in enumerate(reads, len(numbers)) if view.access == "strided"
        )
        evaluation = Evaluation(
            formula=stage.formula, operands=(*numbers, *reads), positions=positions
        )
        unroll = tuning.fused_unroll(target, formula.long_parts)
        if stage.role is not Role.FOLD:
            kernel = Evaluate(
                evaluation=evaluation, targets=writes, may_repeat=stage.role is not Role.STORE
            )
            schedule.add_elementwise(kernel, stage.widest, unroll, lookahead)
            return
        terms = (FORMATS[name] for name in stage.terms)
        accumulators = tuple(map(_accumulator, stage.names, terms))
        size = max(stage.widest, *((each.run or each.element).size for each in accumulators))
        totals = partial(StoreResults, results_to=tuple(y.but(streams=None) for y in writes))
        fold = FoldedFormulas(accumulators=accumulators, evaluation=evaluation)
        unroll = unroll if len(accumulators) < tuning.MOST_ACCUMULATORS else min(unroll, 2)
        x = View(0, unsigned(8 * size), {})
        add_fold(schedule, fold, x, self._kept(stage), totals, lookahead, unroll)


def _with_extent(allocate: Any, size: Size) -> View:
    memory: View = allocate({"byte": size}, UINT8)
    return memory.but(extent=(memory.address, memory.address + size))


def _accumulator(name: str, term: Format) -> Accumulator:
    """A few terms are summed in a narrow type, and those sums in 64 bits."""
    own = term.in_registers
    if name != "sum":
        return Accumulator("max_or_nan" if name == "max" else "min_or_nan", own)
    if own.is_float:
        return Accumulator("sum", FLOAT64, FLOAT32 if own == FLOAT32 else None)
    return Accumulator(
        "sum", INT64 if own.kind == "signed" else UINT64, INT32 if own.bits <= 16 else None
    )
