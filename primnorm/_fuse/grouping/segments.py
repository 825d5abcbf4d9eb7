"""Describes some passes that run in one native step: where their buffers lie, and their tiles."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from primnorm import dispatch
from primnorm._fuse.grouping.graph import Node
from primnorm._fuse.grouping.passes import Pass, chunk_bytes, largest_bytes, reads_of, writes_of
from primnorm._fuse.grouping.work import Access, Work
from primnorm._fuse.planning import problem
from primnorm._fuse.planning.problem import Fixed, PassProblem, Slot, StageProblem, Stride, Walk
from primnorm._fusion.custom import number_storage
from primnorm._fusion.promotion import type_name
from primnorm._fusion.tracing import Role
from primnorm._plan import tuning
from primnorm._plan.sizes import ceil_div, even_tile, round_up
from primnorm._simd.spec import CACHE_LINE


class Segment:
    def __init__(
        self, passes: Sequence[Pass], existing: Collection[Node], lasting: Collection[Node]
    ) -> None:
        """Of the buffers, `existing` have memory already, and `lasting` are needed afterwards."""
        self.passes, self._target = passes, dispatch.target()
        self.slots: list[int] = []
        self._memories: dict[Node, problem.Memory] = {}
        works = [work for each in passes for work in each.works]
        made = [a.buffer for w in works if w.group.role is not Role.STORE for a in w.writes]
        made = [buffer for buffer in made if buffer not in existing]  # as a concatenation may be
        touched = dict.fromkeys(a.buffer for work in works for a in (*work.reads, *work.writes))
        given = [b for b in touched if b not in made and b.role is not Role.POSITION]
        # A large result is placed with regard to the first.
        self.arguments = sorted(given, key=lambda buffer: -buffer.type.nbytes)
        self.results = [buffer for buffer in dict.fromkeys(made) if buffer in lasting]
        for buffer in touched:
            self._memories[buffer] = self._memory_of(buffer)
        self._numbers = {buffer: number for number, buffer in enumerate(self._memories)}
        self.problem = problem.Problem(
            len(self.arguments),
            tuple((type(each).__name__, each) for each in self._memories.values()),
            tuple(map(self._pass, passes)),
            tuple(map(self._numbers.__getitem__, self.results)),
        )

    def _slot(self, value: int) -> Slot:
        self.slots.append(int(value))
        return len(self.slots) - 1

    def _memory_of(self, buffer: Node) -> problem.Memory:
        kind = buffer.type
        if buffer.role is Role.POSITION:
            return problem.Positions()
        if buffer in self.arguments:
            return problem.Argument(self.arguments.index(buffer))
        if buffer in self.results:
            return problem.Result(kind.dtype, tuple(map(self._slot, kind.shape)), kind.order)
        users = [
            each
            for each in self.passes
            if any(buffer in reads_of(work) | writes_of(work) for work in each.works)
        ]
        if len(users) == 1 and users[0].row_loops:
            return problem.Scratch(self._slot(kind.nbytes // users[0].rows))
        return problem.Table(self._slot(kind.nbytes))

    def _pass(self, this: Pass) -> PassProblem:
        target, works = self._target, this.works
        sizes = {
            a.buffer: min(a.buffer.type.nbytes, w.volume * a.buffer.type.dtype.itemsize)
            for w in works
            for a in (*w.reads, *w.writes)
            if self._is_in_memory(a.buffer)
        }
        is_far = bool(tuning.is_beyond_cache(target, sum(sizes.values())))
        moved = sum(sizes.values()) + sum(map(_extra_work, works))
        rows = self._rows_of_tile(this, moved, is_far) if this.row_loops else 0
        loops = tuple(map(self._slot, this.row_loops))
        tile, tiles, tile_rows = list[Slot | Fixed | None](), 1, 1
        for size in reversed(this.row_loops):
            own = 1 if tiles > 1 else even_tile(size, ceil_div(rows, tile_rows))
            if own > tuning.ROW_MULTIPLE and not tile:  # which may be some kernel's vectors
                own = round_up(own, tuning.ROW_MULTIPLE)
            tile.insert(0, Fixed(1) if tiles > 1 else None if own >= size else self._slot(own))
            tiles, tile_rows = tiles * ceil_div(size, own), tile_rows * min(own, size)
        chunks = tiles
        if sums := sum(map(chunk_bytes, works)):
            chunks = min(tiles, 4 * target.cores, max(tuning.MOST_CHUNK_SUMS // sums, 1))
        prefetches = self._prefetches(this, tile_rows, is_far)
        stages = tuple(self._stage(this, w, loops, prefetches[w], is_far) for w in works)
        return PassProblem(stages, tuple(tile), self._slot(chunks), self._slot(moved))

    def _is_in_memory(self, buffer: Node) -> bool:
        return not isinstance(self._memories[buffer], problem.Scratch | problem.Positions)

    def _rows_of_tile(self, this: Pass, moved: int, is_far: bool) -> int:
        """As many tiles for each thread, and enough rows in each to fill a norm's pipeline."""
        target, total = self._target, max(map(largest_bytes, this.works))
        row = max(total // this.rows, 1)
        rows = tuning.fused_tile_bytes(target, total, is_far) // row
        rows = max(rows, min(tuning.ROWS_PER_RESIDUAL_TILE, target.l2 // (8 * row)), 1)
        tiles = round_up(ceil_div(this.rows, rows), tuning.busy_threads(target, moved))
        return ceil_div(this.rows, tiles)  # type: ignore[no-any-return]

    def _prefetches(self, this: Pass, tile_rows: int, is_far: bool) -> dict[Work, list[Access]]:
        """A kernel has a prefetch for each whole input, whatever the sizes. `is_whole` turns it on.

        In a pass of several kernels, those that compute most fetch the next tile for all.
        """
        own = {
            work: [a for a in work.reads if a.is_whole][: tuning.MOST_PREFETCHED]
            for work in this.works
        }
        for work in this.works:
            if core := work.group.core:
                own[work] = [work.reads[-len(core.args)]]
        if not this.row_loops:
            (work,) = this.works
            is_on = is_far and _extra_work(work) > 0
            ahead = tuning.COPY_LOOKAHEAD
            return {work: [a._replace(offset=a.offset + ahead, is_whole=is_on) for a in own[work]]}
        written = set().union(*map(writes_of, this.works)) - set(self.arguments)
        wanted = {
            access.buffer: (work.volume, access.buffer.type.dtype.itemsize)
            for work in this.works
            for access in own[work]
            if is_far and access.buffer not in written and access.strides == _dense(work, access)
        }
        for work in sorted(this.works, key=_extra_work)[::-1]:
            for number, access in enumerate(own[work]):
                fit = work.volume, access.buffer.type.dtype.itemsize
                buffer = next((b for b, needs in wanted.items() if needs == fit), None)
                own[work][number] = access._replace(is_whole=False)
                if buffer:
                    ahead = fit[0] * fit[1] // this.rows * tile_rows
                    own[work][number] = Access(buffer, ahead, _dense(work, access), True)
                    del wanted[buffer]
        return own

    def _stage(
        self, this: Pass, work: Work, shared: tuple[Slot, ...], fetched: list[Access], is_far: bool
    ) -> StageProblem:
        group, sizes, is_reduced = work.group, work.sizes, work.is_reduced
        loops: list[Slot | Fixed] = [*shared, *map(self._slot, sizes[len(shared) :])]
        if group.core or (len(sizes) > max(len(shared), 1) and sizes[-1] <= tuning.MOST_COLOURS):
            is_softmax = group.core and "softmax" in group.core.op.name
            loops[-1] = loops[-1] if is_softmax else Fixed(sizes[-1])
        # Loops of one turn stand in for those that it lacks, so that its kernel stays the same.
        sides = (False, True) if group.role in (Role.FOLD, Role.ROWS) else (False,)
        added = [side for side in sides if side not in is_reduced]
        loops = [*(self._slot(1) for _ in added), *loops]

        may_step = not (isinstance(loops[-1], Fixed) or group.core)

        def walk(access: Access, is_on: bool = False, is_written: bool = False) -> Walk:
            extra: list[Stride] = ["none" if side and is_written else "dense" for side in added]
            strides = self._strides(
                access, sizes, may_step and not (is_written and any(is_reduced))
            )
            memory, offset = self._numbers[access.buffer], self._slot(access.offset)
            return Walk(
                memory, type_name(access.buffer.type.dtype.type), offset, (*extra, *strides), is_on
            )

        return StageProblem(
            role=group.role,
            loops=tuple(loops),
            is_reduced=(*added, *is_reduced),
            formula=work.formula and work.formula.text("fused"),
            numbers=tuple((each.number, number_storage(each.op.name)) for each in work.numbers),
            reads=tuple(map(walk, work.reads)),
            writes=tuple(
                walk(a, is_far and self._streams(this, work, a), True) for a in work.writes
            ),
            prefetches=tuple(walk(each, each.is_whole) for each in fetched),
            widest=work.widest,
            names=tuple(each.op.name for each in ([group.core] if group.core else group.roots)),
            terms=tuple(
                type_name(r.args[0].type.dtype.type) for r in group.roots if r.role is Role.FOLD
            ),
            rows=group.core.op.detail if group.core else None,
        )

    def _strides(self, access: Access, sizes: list[int], may_step: bool) -> list[Stride]:
        """A small step along the innermost loop is compiled in, as of one colour or of a flip."""
        is_position = access.buffer.role is Role.POSITION
        span = size = 1 if is_position else access.buffer.type.dtype.itemsize
        steps = [size * n for n in (-1, *range(2, tuning.MOST_COLOURS + 1))]
        strides: list[Stride] = []
        for count, stride in zip(sizes[::-1], access.strides[::-1], strict=True):
            if stride in (0, span):
                strides.insert(0, "dense" if stride else "none")
            elif may_step and stride in steps and not (strides or is_position):
                strides.insert(0, Fixed(stride // size))
            else:
                strides.insert(0, self._slot(stride))
            span = stride * count if stride else span
        return strides

    def _streams(self, this: Pass, work: Work, access: Access) -> bool:
        """Not if the pass reads those cache lines, or writes some of them in another kernel."""
        if not self._is_in_memory(access.buffer) or work.group.role is Role.FOLD:
            return False
        if access.buffer.type.nbytes <= self._target.l2:  # of which a tile has only a few bytes
            return False
        if any(access.buffer in reads_of(each) for each in this.works):
            return False
        run = math.prod(work.sizes[-1:]) * access.buffer.type.dtype.itemsize
        has_whole_lines = all(
            n % CACHE_LINE == 0 for n in (run, access.offset, *access.strides[:-1])
        )
        return not work.group.pieces or has_whole_lines


def _extra_work(work: Work) -> int:
    """Beside moving its data, in bytes moved."""
    long = (work.formula.long_parts if work.formula else 0) + (work.group.core is not None)
    return work.volume * long * tuning.EXP_WORK


def _dense(work: Work, access: Access) -> tuple[int, ...]:
    size = access.buffer.type.dtype.itemsize
    return tuple(size * math.prod(work.sizes[n + 1 :]) for n in range(len(work.sizes)))
