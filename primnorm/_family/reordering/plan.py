"""Plans for reorders: both layouts are cut into pieces with common loops, and padding is zeroed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from primnorm._family.reordering import pieces
from primnorm._family.reordering.kernels.convert import Convert
from primnorm._family.reordering.kernels.transpose import SMALLEST_STREAMED
from primnorm._family.reordering.moves import Move, memory_order
from primnorm._family.reordering.pieces import digits_of
from primnorm._family.reordering.problem import ReorderProblem
from primnorm._family.reordering.repeated_scales import repetition_stage
from primnorm._family.reordering.stages import (
    Padding,
    convert_stage,
    copying,
    transposition_companions,
    zeros_stage,
)
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import TILE, Expression, Level, Size, is_fixed, maximum, same
from primnorm._plan.stage import Stage
from primnorm._plan.tiles import Loops
from primnorm._plan.views import Nest, View, all_pieces, map_views, merged, views_in, volume
from primnorm._runtime.program import ALWAYS
from primnorm._simd.formats import UINT16, UINT32, UINT64
from primnorm._simd.spec import CACHE_LINE

T = TypeVar("T")
Ranges = dict[str, tuple[int, Size]]  # for each dimension, its first index and that after its last


class _Job(NamedTuple):
    """The stages of one piece. Its tiles have an index of their own, which a phase then defines."""

    stages: Sequence[Stage]
    number: Expression  # of the current tile
    tiles: Loops


def plan_reorder(builder: Builder, problem: ReorderProblem) -> None:
    _Planner(builder, problem).plan()


def _own_tiles() -> tuple[Expression, Loops]:
    index = Expression(0, Level.TILE)
    return index, Loops(index)


class _Planner:
    def __init__(self, builder: Builder, problem: ReorderProblem) -> None:
        self.builder, self.problem = builder, problem
        self.x, self.y = problem.conversion.source.x, problem.conversion.epilogue.y
        read, written = self.x.stored.size, self.y.stored.size
        work = read + written if problem.is_pure else max(read + written, tuning.CONVERSION_WORK)
        self.moved = volume(problem.padded) * work
        self.is_tiny = tuning.is_tiny(builder.target, self.moved)
        touched = volume(problem.sizes) * read + volume(problem.padded) * written
        may_stream = not (self.is_tiny or problem.conversion.beta)
        self.streams = may_stream and tuning.reorder_streams(builder.target, touched)

    def plan(self) -> None:
        problem = self.problem
        ranges: Ranges = {d: (0, size) for d, size in problem.sizes.items()}
        last_blocks = self._last_blocks(ranges)
        parts = list(self._pieces(ranges, problem.conversion, self.y))
        padding = [] if last_blocks else list(self._padding(whole_blocks=False))
        if (
            problem.permutes
            and not problem.conversion.beta
            and any(_is_ragged(*p) for p in padding)
        ):
            # Zeroing the last blocks whole, and then filling them, beats many partial stores.
            blocks = list(self._padding(whole_blocks=True))
            zeroed = sum(volume(nest) for nest, _ in blocks) * self.y.stored.size
            self._add_phase([self._zeroing(*piece) for piece in blocks], zeroed)
            padding, self.streams = [], False
        if len(parts) + len(padding) > 1:  # pieces that share cache lines must not stream
            self.streams = False
        jobs = []
        for nest, conversion in parts:
            nest, conversion = self._with_pixels_as_elements(nest, conversion)
            for part, own, moved, streams in self._cut_at_cache_lines(nest, conversion):
                index, tiles = _own_tiles()
                move = Move(self.builder, moved, own, part, tiles, streams, self.is_tiny)
                jobs.append(_Job(move.stages(), index, tiles))
        jobs += [*last_blocks, *(self._zeroing(*piece) for piece in padding)]
        for start in range(0, len(jobs), tuning.PIECES_PER_PHASE):
            some = jobs[start : start + tuning.PIECES_PER_PHASE]
            self._add_phase(
                some, self.moved if some == jobs else self.moved * len(some) // len(jobs)
            )
        self._add_companions()

    def _cut_at_cache_lines(
        self, nest: Nest, conversion: Convert
    ) -> list[tuple[Nest, Convert, ReorderProblem, Size]]:
        """A transposition streams only whole lines, so the two ends of long rows go apart.

        Each part comes with its problem, and with whether it streams.
        """
        problem, row, y = self.problem, ["", *nest][-1], conversion.epilogue.y
        whole, size = [(nest, conversion, problem, self.streams)], y.stored.size
        if not (problem.is_pure and row and not same(conversion.source.x.stride(row), size)):
            return whole
        length, offset = nest[row] * size, problem.misalignment % CACHE_LINE
        are_alike = (y.stride(row) == size) & (length % CACHE_LINE == 0) & (offset % size == 0)
        if not (
            self.streams
            and size >= SMALLEST_STREAMED
            and are_alike & (offset > 0) & (length >= tuning.LONG_STREAMED_ROW)
        ):
            return whole
        tail, head = int(offset) // size, (CACHE_LINE - int(offset)) // size
        parts = (
            (head, nest[row] - head - tail, True),
            (0, head, False),
            (nest[row] - tail, tail, False),
        )
        return [
            (
                {a: n for a, n in {**nest, row: count}.items() if not same(n, 1)},
                map_views(conversion, partial(View.at, indices={row: start})),
                replace(problem, misalignment=0),
                streams,
            )
            for start, count, streams in parts
        ]

    def _with_pixels_as_elements(self, nest: Nest, conversion: Convert) -> tuple[Nest, Convert]:
        """A pixel that only moves, and is as large as some integer, moves as one."""
        x, y, (*outer, inner) = conversion.source.x, conversion.epilogue.y, list(nest) or [""]
        size, is_packed = x.stored.size, all(same(v.stride(inner), v.stored.size) for v in (x, y))
        if not (self.problem.is_pure and outer and is_packed):
            return nest, conversion
        for wide in (each for each in (UINT16, UINT32, UINT64) if each.size > size):
            if self.builder.size_class(nest[inner] * size == wide.size):
                x, y = x.but(stored=wide), y.but(stored=wide)
                if self.problem.permutes:
                    self.builder.plan.companions += transposition_companions(self.builder, x)
                return {axis: nest[axis] for axis in outer}, copying(x, y)
        return nest, conversion

    def _add_phase(self, jobs: Sequence[_Job], moved: Size) -> None:
        """All pieces advance together, each at its own pace, since they may share cache lines."""
        most, stages = maximum(*(job.tiles.total for job in jobs)), list[Stage]()
        for job in jobs:
            if same(own := job.tiles.total, most):
                job.number.define(TILE)
                stages += job.stages
                continue
            job.number.define(own * TILE // most)
            has_turn = own * (TILE + 1) // most > job.number
            stages += [
                replace(stage, invocations=stage.invocations * has_turn)
                if stage.key == ALWAYS
                else stage
                for stage in job.stages
            ]
        self.builder.add_phase(stages, moved, most)

    def _add_companions(self) -> None:
        """Every kernel that another shape could need."""
        builder = self.builder
        small = [view for view in views_in(self.problem.conversion) if view not in (self.x, self.y)]
        builder.plan.companions += [
            repetition_stage(builder, v, v, {}) for v in small if v.access == "any"
        ]
        if not self.problem.permutes:
            return
        moved = self.y if self.problem.narrows else self.x
        conversions = self.problem.conversion, copying(self.y, self.y)
        builder.plan.companions += [convert_stage(builder, each, {}) for each in conversions]
        builder.plan.companions += transposition_companions(builder, moved)

    def _zeroing(self, nest: Nest, y: View) -> _Job:
        index, tiles = _own_tiles()
        return _Job([zeros_stage(self.builder, y, nest, tiles)], index, tiles)

    def _last_blocks(self, ranges: Ranges) -> list[_Job]:
        """Transpose the blocks with padding whole, if they can be, and cut them off `ranges`."""
        problem, jobs = self.problem, []
        padded = [d for d, size in problem.sizes.items() if size < problem.padded[d]]
        if len(padded) != 1 or not problem.is_pure:
            return []
        (d,) = padded
        read, written = digits_of(self.x)[d], digits_of(self.y)[d]
        if (len(read), len(written)) != (1, 2):  # only the result has blocks, of one level
            return []
        block = written[0][0]
        start = problem.padded[d] - block
        padding, last = Padding(f"{d}0", problem.sizes[d] - start), {d: (start, start + block)}
        for nest, conversion in self._pieces(ranges | last, problem.conversion, self.y):
            index, tiles = _own_tiles()
            move = Move(self.builder, problem, conversion, nest, tiles, self.streams, self.is_tiny)
            if not (
                same(nest.get(padding.axis), block) and (stages := move.padded_stages(padding))
            ):
                return []
            jobs.append(_Job(stages, index, tiles))
        ranges[d] = 0, start
        return jobs

    def _pieces(self, ranges: Ranges, operands: T, y: View) -> Iterator[tuple[Nest, T]]:
        """Loop nests in the order of `y`, each with the operands at its start."""
        digits = {view: digits_of(view) for view in views_in(operands)}
        cuts = [
            pieces.cut(*ranges[d], [own[d] for own in digits.values() if d in own]) for d in ranges
        ]
        for combination in all_pieces(cuts):
            by_dimension = dict(zip(ranges, combination, strict=True))
            placed = {view: _at_pieces(view, own, by_dimension) for view, own in digits.items()}
            nest = {
                f"{d}{number}": count
                for d, piece in by_dimension.items()
                for number, (count, _) in enumerate(piece.loops)
                if not same(count, 1)
            }
            nest = merged(memory_order(nest, placed[y]), placed.values())
            yield nest, map_views(operands, placed.__getitem__)

    def _padding(self, whole_blocks: bool) -> Iterator[tuple[Nest, View]]:
        """The result's padding, each cell once."""
        problem = self.problem
        ranges: Ranges = {d: (0, size) for d, size in problem.padded.items()}
        for d, size in problem.sizes.items():
            if size < problem.padded[d]:
                start = size - size % digits_of(self.y)[d][0][0] if whole_blocks else size
                yield from self._pieces(ranges | {d: (start, problem.padded[d])}, self.y, self.y)
                ranges[d] = 0, start


def _at_pieces(
    view: View, digits: Mapping[str, pieces.Digits], chosen: dict[str, pieces.Piece]
) -> View:
    address, strides = view.address, {}
    for d, own in digits.items():
        address += pieces.distance(0, chosen[d].start, own)
        for number, (_, step) in enumerate(chosen[d].loops):
            strides[f"{d}{number}"] = pieces.distance(chosen[d].start, chosen[d].start + step, own)
    return view.but(address=address, strides=strides)


def _is_ragged(nest: Nest, y: View) -> bool:
    """Whether it has several rows that end in partial vectors."""
    length = list(nest.values())[-1] if len(nest) > 1 else 0
    return is_fixed(length) and length * y.stored.size % tuning.LONGEST_GROUP != 0
