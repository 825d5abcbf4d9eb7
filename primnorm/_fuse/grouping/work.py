"""A group as the work of one kernel: its formula, its loops, and the memory that it touches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from primnorm._fuse.grouping import indexing
from primnorm._fuse.grouping.graph import Node
from primnorm._fuse.grouping.groups import Group
from primnorm._fuse.grouping.indexing import Index, Loop, NeedsBuffer, NeedsSplit
from primnorm._fusion.array_types import ArrayType
from primnorm._fusion.custom import number_storage
from primnorm._fusion.promotion import FLOAT64, FormulaBuilder, Term
from primnorm._fusion.tracing import Role
from primnorm._fusion.typed import Typed
from primnorm._simd.formats import named_dtype


class Access(NamedTuple):
    """How a kernel walks through a buffer, in bytes; or through positions."""

    buffer: Node
    offset: int
    strides: tuple[int, ...]  # for each loop
    is_whole: bool = False  # it has an element for each of the kernel's


class Formulas:
    """Collects the formulas of one kernel. Its leaves are numbers, and what `leaf` makes."""

    def __init__(self, buffers: Collection[Node], own: Collection[Node]) -> None:
        """Of the buffers, its `own` are computed here, and not loaded."""
        self.builder, self._buffers, self._own = FormulaBuilder(), buffers, own
        self.leaves: dict[Any, int] = {}
        self.names: dict[str, None] = {}  # of the operations, for `explain`
        self.terms: dict[tuple[Node, Any], Term] = {}

    def leaf(self, node: Node, index: Any) -> Any:
        raise NotImplementedError

    def of_view(self, node: Node, index: Any) -> Term:
        raise NotImplementedError

    def index_of(self, operand: Node, index: Any) -> Any:
        raise NotImplementedError

    def input(self, leaf: Any, loaded: Any, kind: Any = None) -> Term:
        return self.builder.input(self.leaves.setdefault(leaf, len(self.leaves)), loaded, kind)

    def start_from(self, core: Node, index: Any) -> None:
        """For a post-op. The core's value may come with more digits than it has in NumPy."""
        self.terms[core, index] = self.input(core, FLOAT64, core.type.dtype)

    def term(self, node: Node, index: Any) -> Term:
        if (node, index) not in self.terms:
            self.terms[node, index] = self._new_term(node, index)
        return self.terms[node, index]

    def _new_term(self, node: Node, index: Any) -> Term:
        base = node.base
        if base.role is Role.NUMBER:
            return self.input(base, named_dtype(number_storage(base.op.name)), base.type.kind)
        if base.role is Role.POSITION or (base in self._buffers and base not in self._own):
            return self.input(self.leaf(node, index), node.type.dtype)
        if node.role is Role.VIEW:
            return self.of_view(node, index)
        terms = [self.term(arg, self.index_of(arg, index)) for arg in node.args]
        is_copy = node.op.name.startswith("as ") and node.args[0].type.dtype == node.type.dtype
        self.names["copy" if is_copy else node.op.name.removeprefix("step ")] = None
        return self.builder.apply(node.op.name, terms, node.op.detail)

    def typed(self, results: Sequence[Term], core: Node | None = None) -> tuple[Typed, list[Any]]:
        """The formula, and its leaves in the order of its inputs: a core, numbers, and the rest."""

        def rank(leaf: Any) -> int:
            return 0 if leaf is core else 1 if getattr(leaf, "role", None) is Role.NUMBER else 2

        leaves = sorted(self.leaves, key=rank)
        numbers = {self.leaves[leaf]: number for number, leaf in enumerate(leaves)}
        nodes = [("input", numbers[n[1]]) if n[0] == "input" else n for n in self.builder.nodes]
        places = [each.place if each.unrounded is None else each.unrounded for each in results]
        return Typed(nodes, places, len(leaves)), leaves


class _OverLoops(Formulas):
    def __init__(self, buffers: Collection[Node], own: Collection[Node], loops: list[Loop]) -> None:
        super().__init__(buffers, own)
        self.loops, self.shape = loops, tuple[int, ...]()

    def leaf(self, node: Node, index: Index) -> Access:
        start, *strides = indexing.weighted_sum(index, node.type.strides, len(self.loops))
        return Access(node.base, node.offset + start, tuple(strides), node.type.shape == self.shape)

    def of_view(self, node: Node, index: Index) -> Term:
        return self.term(node.args[0], indexing.through(node, index, self.loops))

    def index_of(self, operand: Node, index: Index) -> Index:
        return indexing.broadcast_back(index, operand.type.shape, len(self.loops))


@dataclass(eq=False)
class Work:
    group: Group
    formula: Typed | None  # a kernel over rows has one only as its post-op
    numbers: list[Node]  # its first inputs, after any core
    reads: list[Access]  # its other inputs; and then the arguments of a core
    writes: list[Access]
    sizes: list[int]  # of the loops, the outermost first
    is_reduced: list[bool]  # for each; the row of a core counts too
    widest: int  # bytes of a lane
    names: list[str]

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    def merge_loops(self) -> None:
        accesses = *self.reads, *self.writes
        kept = [
            n
            for n in range(len(self.sizes))
            if n + 1 == len(self.sizes)
            or self.is_reduced[n] != self.is_reduced[n + 1]
            or any(a.strides[n] != a.strides[n + 1] * self.sizes[n + 1] for a in accesses)
        ]
        runs = zip([-1, *kept], kept, strict=False)
        self._reshape([(n, math.prod(self.sizes[last + 1 : n + 1]), 1) for last, n in runs])

    def split_loops(self, outer: Sequence[int]) -> None:
        """So that the first have these sizes."""
        loops, sizes = [], list(self.sizes)
        number = 0
        for size in outer:
            sizes[number] //= size
            loops.append((number, size, sizes[number]))
            number += sizes[number] == 1
        self._reshape(loops + [(n, sizes[n], 1) for n in range(number, len(sizes))])

    def _reshape(self, loops: list[tuple[int, int, int]]) -> None:
        """Each new loop has the number of an old one, a size, and its step within that."""

        def moved(access: Access) -> Access:
            return access._replace(strides=tuple(access.strides[n] * s for n, _, s in loops))

        self.reads, self.writes = [*map(moved, self.reads)], [*map(moved, self.writes)]
        self.sizes = [size for _, size, _ in loops]
        self.is_reduced = [self.is_reduced[number] for number, _, _ in loops]


def work_of(group: Group, buffers: Collection[Node]) -> Work:
    root, role = group.roots[0], group.role
    kind: ArrayType = (
        root.args[min(group.pieces, default=0)].type if role in _OVER_OPERANDS else root.type
    )
    order = root.type.order if role is Role.CONCATENATE else kind.order
    loops = [Loop(axis, kind.shape[axis], 1) for axis in order if kind.shape[axis] > 1]
    while True:
        try:
            work = _work_over(group, buffers, kind, loops)
        except NeedsSplit as where:
            if group.core and loops[where.loop].axis == len(kind.shape) - 1:
                raise NeedsBuffer(group.core) from None
            loops = indexing.split(loops, where)
        else:
            work.merge_loops()
            return work


_OVER_OPERANDS = Role.FOLD, Role.CONCATENATE


def _work_over(group: Group, buffers: Collection[Node], kind: ArrayType, loops: list[Loop]) -> Work:
    (roots, core), role, rank = (group.roots, group.core), group.role, len(kind.shape)
    formulas = _OverLoops(buffers, roots if roots[0].role is Role.ELEMENTWISE else (), loops)
    formulas.shape, index = kind.shape, indexing.identity(rank, loops)
    reduced: Collection[int] = ()
    if role is Role.FOLD:
        reduced = roots[0].op.detail
        results = [formulas.term(root.args[0], index) for root in roots]
        results = [each._replace(unrounded=None) for each in results]
        writes = [formulas.leaf(root, index) for root in roots]
    elif role is Role.CONCATENATE:
        root, axis = roots[0], roots[0].op.detail
        starts = [0, *itertools.accumulate(each.type.shape[axis] for each in root.args)]
        terms = [formulas.term(root.args[number], index) for number in group.pieces]
        results = [formulas.builder.cast(term, root.type.dtype) for term in terms]
        whole, stride = formulas.leaf(root, index), root.type.strides[axis]
        writes = [whole._replace(offset=starts[number] * stride) for number in group.pieces]
    elif role is Role.STORE:
        results = [formulas.term(root.args[1], index) for root in roots]
        writes = [formulas.leaf(root.args[0], index) for root in roots]
    else:
        if core:
            formulas.start_from(core, index)
            reduced = (rank - 1,)
        results = [formulas.term(root, index) for root in roots]
        writes = [formulas.leaf(root, index) for root in roots]
    formula, leaves = formulas.typed(results, core)
    reads = [leaf for leaf in leaves if type(leaf) is Access]
    reads += [formulas.leaf(a, formulas.index_of(a, index)) for a in (core.args if core else ())]
    names = [
        *formulas.names,
        *dict.fromkeys(r.op.name for r in roots if r.role is not Role.ELEMENTWISE),
    ]
    return Work(
        group,
        None if core is roots[0] else formula,
        [leaf for leaf in leaves if type(leaf) is Node and leaf is not core],
        reads,
        writes,
        [loop.size for loop in loops],
        [loop.axis in reduced for loop in loops],
        formulas.builder.widest,
        [core.op.name, *names] if core and core is not roots[0] else names,
    )
