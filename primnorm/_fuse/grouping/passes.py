"""Puts kernels and calls in order, and joins kernels into passes over memory.

The kernels of a pass cut their outermost loops alike, into *rows*. A thread takes a tile of rows
through all of them, so what one kernel hands to the next stays in its cache.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from primnorm import dispatch
from primnorm._fuse.grouping.graph import Graph, Node
from primnorm._fuse.grouping.groups import Grouping
from primnorm._fuse.grouping.indexing import NeedsBuffer
from primnorm._fuse.grouping.joins import JoinedCall, joined_call
from primnorm._fuse.grouping.work import Access, Work, work_of
from primnorm._fusion.tracing import Role
from primnorm._plan import tuning

Task = Work | JoinedCall


def reads_of(task: Task) -> set[Node]:
    if isinstance(task, JoinedCall):
        return {node.base for node in task.nodes}
    return {each.buffer for each in task.reads if each.buffer.role is not Role.POSITION}


def writes_of(task: Task) -> set[Node]:
    return (
        set(task.group.roots) if isinstance(task, JoinedCall) else {a.buffer for a in task.writes}
    )


def tasks_of(graph: Graph, is_entangled: bool) -> list[Task]:
    """In the tape's order. If it `is_entangled`, a store may change what any input holds."""
    forced, are_copied = set[Node](), False
    while True:
        if is_entangled and not are_copied:
            graph.store_copies()
            forced, are_copied = forced | {store.args[1] for store in graph.stores}, True
        grouping, tasks = Grouping(graph, forced), list[Task]()
        try:
            for group in grouping.groups:
                make = joined_call if group.role is Role.CALL else work_of
                tasks.append(make(group, grouping.buffers))
        except NeedsBuffer as lack:
            forced.add(lack.node)
            continue
        if are_copied or _are_stores_safe(tasks):
            return tasks
        is_entangled = True


def _stores_among(tasks: list[Task]) -> list[Work]:
    return [task for task in tasks if isinstance(task, Work) and task.group.role is Role.STORE]


def _are_stores_safe(tasks: list[Task]) -> bool:
    """Whether none overwrites what it, or a later one, has yet to read."""
    written: set[Node] = set()
    for work in _stores_among(tasks):
        own = {each.buffer: each[:3] for each in work.writes}
        if reads_of(work) & written or any(own.get(a.buffer, a[:3]) != a[:3] for a in work.reads):
            return False
        written |= own.keys()
    return True


def _dense_rows(work: Work, access: Access) -> int:
    """Into how many rows the outermost loops cut the buffer, each a block of its own."""
    kind, rows = access.buffer.type, 1
    if kind.strides != kind.with_dtype(kind.dtype).strides:
        return 1
    for size, stride in zip(work.sizes, access.strides, strict=True):
        if stride * size * rows != kind.nbytes:
            break
        rows *= size
    return rows


def _most_rows(work: Work) -> int:
    """A fold's rows are all reduced or all kept."""
    is_reduced = bool(work.sizes) and work.is_reduced[0] and work.group.role is Role.FOLD
    loops = zip(work.sizes, work.is_reduced, strict=True)
    return math.prod(n for n, _ in itertools.takewhile(lambda a: a[1] == is_reduced, loops))


def largest_bytes(work: Work) -> int:
    sizes = [each.buffer.type.dtype.itemsize for each in (*work.reads, *work.writes)]
    return work.volume * max(sizes)


class Pass:
    def __init__(self, first: Work) -> None:
        self.works, self.rows = [first], _most_rows(first)
        self.row_loops: list[int] = []  # the loops that count the rows, if it has several kernels

    def take(self, work: Work) -> bool:
        """If their rows can be made alike, and are fit for tiles."""
        works, target = [*self.works, work], dispatch.target()
        written = set().union(*map(writes_of, works))
        users = defaultdict(list)
        for each in works:
            for access in (*each.reads, *each.writes):
                users[access.buffer].append((each, access))
        shared = (
            uses for b, uses in users.items() if b in written and uses[0][0] is not uses[-1][0]
        )
        limits = (_dense_rows(*use) for uses in shared for use in uses)
        rows = math.gcd(self.rows, _most_rows(work), *limits)
        cuts = {c for each in works for c in itertools.accumulate(each.sizes, operator.mul)}
        chain = [1, *sorted(cut for cut in cuts if cut < rows), rows]
        if rows == 1 or any(b % a for a, b in itertools.pairwise(chain)):
            return False
        if any(cut % rows for cut in cuts if cut > rows):
            return False
        largest = max(map(largest_bytes, works))
        threads = tuning.busy_threads(target, 2 * largest)
        if largest // rows > tuning.cache_per_core(target) or not tuning.keeps_cores_busy(
            rows, threads
        ):
            return False
        if sum(map(chunk_bytes, works)) * target.cores > tuning.MOST_CHUNK_SUMS:
            return False
        self.works, self.rows = works, rows
        self.row_loops = [b // a for a, b in itertools.pairwise(chain)]
        return True


def chunk_bytes(work: Work) -> int:
    """Of the partial results that each chunk of tiles keeps, if it folds over the rows."""
    is_over_rows = work.group.role is Role.FOLD and work.is_reduced[:1] == [True]
    return 8 * sum(each.buffer.type.size for each in work.writes) if is_over_rows else 0


def _predecessors(tasks: list[Task], is_entangled: bool) -> dict[int, set[int]]:
    """By their numbers. A store follows earlier ones, and all else that touches its target."""
    stores, writers = _stores_among(tasks), defaultdict(list)
    others = [(n, task) for n, task in enumerate(tasks) if task not in stores]
    for number, task in others:
        for buffer in writes_of(task):
            writers[buffer].append(number)
    before = {n: {w for b in reads_of(t) for w in writers[b]} for n, t in enumerate(tasks)}
    for count, store in enumerate(stores):
        targets, own = writes_of(store), before[tasks.index(store)]
        own.update(n for n, t in others if is_entangled or targets & (reads_of(t) | writes_of(t)))
        own.update(map(tasks.index, stores[:count]))
    return before


def passes_of(tasks: list[Task], is_entangled: bool) -> Iterator[Pass | JoinedCall]:
    before, waiting = _predecessors(tasks, is_entangled), dict(enumerate(tasks))
    largest = max((task.volume for task in tasks if isinstance(task, Work)), default=0)

    def ready() -> list[int]:
        return [number for number in waiting if not before[number] & waiting.keys()]

    def is_small(number: int) -> bool:
        """Such as coefficients, which would otherwise end the pass that needs them."""
        task = waiting[number]
        if isinstance(task, JoinedCall):
            return task.names[0].startswith("check")
        return task.volume < largest and any(
            not access.is_whole and access.buffer in writes_of(task)
            for other in waiting.values()
            if isinstance(other, Work)
            for access in other.reads
        )

    def is_related(work: Work, others: list[Work]) -> bool:
        """Whether a pass of all would spare a trip to memory, for this or for a later kernel."""
        own, theirs = writes_of(work), set().union(*map(writes_of, others))
        if (reads_of(work) | own) & theirs.union(*map(reads_of, others)):
            return True
        for later in (each for each in waiting.values() if isinstance(each, Work)):
            for reached in (own, theirs):
                reached |= writes_of(later) if reads_of(later) & reached else set()
        return work.volume == max(each.volume for each in others) and bool(own & theirs)

    def may_join(task: Task) -> bool:
        return isinstance(task, Work) and not (is_entangled and task.group.role is Role.STORE)

    def next_in(this: Pass) -> int | None:
        for number in ready():
            work: Any = waiting[number]
            if may_join(work) and is_related(work, this.works) and this.take(work):
                return number
        return None

    while waiting:
        candidates = ready()
        first = waiting.pop(next(filter(is_small, candidates), candidates[0]))
        if isinstance(first, JoinedCall):
            yield first
            continue
        this = Pass(first)
        while may_join(first) and (taken := next_in(this)) is not None:
            del waiting[taken]
        for work in this.works:
            work.split_loops(this.row_loops)
        yield this
