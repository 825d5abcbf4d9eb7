"""Decides which values go to memory, and which kernel computes each.

A value that goes to memory is a *buffer*. Any other is computed within each kernel that needs it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from primnorm._fuse.grouping.graph import LEAVES, Graph, Node
from primnorm._fuse.ops import Called, Rows
from primnorm._fusion.primitives import DIVISION, TYPES, cost_of
from primnorm._fusion.promotion import FLOAT32, FLOAT64, type_name
from primnorm._fusion.tracing import Role
from primnorm._plan import tuning

_INLINED = Role.ELEMENTWISE, Role.VIEW
_BEFORE = "before"


@dataclass(eq=False)
class Group:
    """What one kernel or call computes."""

    roots: list[Node] = field(default_factory=list)  # the buffers that it writes, or its stores
    core: Node | None = None  # a call or a kernel over rows. Then the root is it, or its post-op
    pieces: list[int] = field(default_factory=list)  # of a concatenation, one for each root

    @property
    def role(self) -> Role:
        return (self.core or self.roots[0]).role


# Where a value is needed: in which group, and through which views.
Use = tuple[Group, tuple[Any, ...]]


def _own_cost(node: Node) -> int:
    if node.role is Role.VIEW:
        return 1 if node.base.role is Role.ELEMENTWISE else 0
    return max(1, cost_of(node.op.name, node.op.detail))


class Grouping:
    def __init__(self, graph: Graph, forced: set[Node]) -> None:
        """`forced` are buffers, whatever else is decided."""
        self.nodes = graph.nodes
        self.buffers = forced | {node.base for node in graph.wanted}
        self.groups: list[Group] = []
        self._level: dict[Node, int] = {}  # rises wherever a value cannot stay in a register
        self._cone: dict[Node, frozenset[Node]] = {}  # all that computing it in a kernel takes
        self._leader: dict[Node, Node] = {}  # towards one node of all that can share a kernel
        self._keys: dict[Node, Any] = {}  # by a leader
        self._open: dict[Any, Group] = {}
        self._uses: dict[Node, set[Use]] = defaultdict(set)
        self._broadcast: dict[Node, int] = {}  # the least size of a lane that it is broadcast to
        for node in self.nodes:
            self._measure(node)
        for node in reversed(self.nodes):
            self._assign(node)
        position = {node: number for number, node in enumerate(self.nodes)}
        for group in self.groups:
            group.roots.sort(key=position.__getitem__)
        self.groups.sort(key=lambda group: (position[group.roots[0]], group.pieces))

    def _cost(self, nodes: frozenset[Node]) -> int:
        return sum(map(_own_cost, nodes))

    def _measure(self, node: Node) -> None:
        cone, level, is_inlined = frozenset[Node](), 0, node.role in _INLINED
        if is_inlined:
            whole = (
                a for a in node.args if node.role is Role.VIEW or a.type.size == node.type.size
            )
            cone = frozenset([node]).union(*map(self._cone.__getitem__, whole))
        is_cut = self._cost(cone) > tuning.LONGEST_FORMULA
        if is_cut:
            self.buffers |= {arg.base for arg in node.args}
            cone = frozenset([node])
        alike = [arg for arg in node.args if not is_cut and _are_alike(node, arg)]
        for arg in node.args:
            level = max(
                level, self._level[arg] + (arg not in alike and arg.base.role not in LEAVES)
            )
        level = max(level, 1) if node.role is Role.FOLD else level  # as if of a formula
        self._cone[node], self._level[node], self._leader[node] = cone, level, node
        for arg in (each for each in alike if self._level[each] == level):
            self._leader[self._find(arg)] = node

    def _find(self, node: Node) -> Node:
        while self._leader[node] is not node:
            node = self._leader[node]
        return node

    def _group(self, key: Any, root: Node, most: int = 1 << 30) -> Group:
        """That with this key, unless it is full or has a core. None is the key of no group."""
        group = self._open.get(key)
        if group is None or group.core or len(group.roots) >= most:
            self.groups.append(group := Group())
            self._open.update({} if key is None else {key: group})
        group.roots.append(root)
        self.buffers.add(root)
        return group

    def _use(self, node: Node, group: Group, *path: Any) -> None:
        self._uses[node].add((group, path))

    def _assign(self, node: Node) -> None:
        role, uses = node.role, self._uses[node]
        if role is Role.VIEW:
            for group, path in uses:
                self._use(node.args[0], group, *path, node)
            if node in self._broadcast:
                self._note_broadcast(node.args[0], self._broadcast[node])
        elif role is Role.ELEMENTWISE:
            if self._needs_memory(node):
                uses = {(self._group(self._key_of_formula(node), node, tuning.MOST_RESULTS), ())}
            for arg in node.args:
                self._uses[arg] |= uses
                if arg.type.shape != node.type.shape:
                    self._note_broadcast(arg, node.type.dtype.itemsize)
        elif role is Role.STORE:
            self._use(node.args[1], self._group(self._key_of_store(node), node))
        elif role is Role.FOLD:
            operand = node.args[0].type
            key = self._level[node], node.op.detail, operand.shape, operand.order
            self._use(node.args[0], self._group(key, node, tuning.MOST_ACCUMULATORS))
        elif role is Role.CONCATENATE:
            for number, arg in enumerate(node.args):
                self._use(
                    arg, group := self._group((node, arg.type.shape), node, tuning.MOST_RESULTS)
                )
                group.pieces.append(number)
        elif role in (Role.ROWS, Role.CALL):
            self._assign_core(node)
        elif role is Role.INPUT:
            self.buffers.add(node)

    def _note_broadcast(self, node: Node, size: int) -> None:
        self._broadcast[node] = min(size, self._broadcast.get(node, size))

    def _needs_memory(self, node: Node) -> bool:
        cone, uses = self._cone[node], len(self._uses[node])
        if node in self.buffers or (uses > 1 and uses * self._cost(cone) > tuning.CHEAP_FORMULA):
            return True
        if node not in self._broadcast or (not node.type.shape and self._cost(cone) < DIVISION):
            return False
        # It would be computed for each element that it is broadcast to.
        is_wider = any(each.type.dtype.itemsize > max(4, self._broadcast[node]) for each in cone)
        return is_wider or self._cost(cone) >= DIVISION

    def _key_of_formula(self, node: Node) -> Any:
        """Coefficients share a kernel even if they are unrelated, since each would be short."""
        leader = self._find(node)
        key = (self._level[node], node.type.shape) if node in self._broadcast else leader
        return self._keys.setdefault(leader, key)

    def _key_of_store(self, store: Node) -> Any:
        """Stores whose values share work share a kernel, as those of an optimizer do."""
        cone = self._cone[store.args[1]]
        for key, group in self._open.items():
            first = group.roots[0]
            is_alike = first.role is Role.STORE and first.type.shape == store.type.shape
            if is_alike and any(cone & self._cone[other.args[1]] for other in group.roots):
                return key
        return None if store.args[1] in self.buffers else store

    def _assign_core(self, node: Node) -> None:
        group = self._group_after(node) or self._group(None, node)
        group.core, first = node, node.args[0]
        takes_formula = isinstance(node.op.detail, Called) and node.op.detail.takes_formula_before
        if takes_formula and first.role is Role.ELEMENTWISE and first not in node.args[1:]:
            self._use(first, group, _BEFORE)
            self.buffers |= {arg.base for arg in node.args[1:]}
        else:
            self.buffers |= {arg.base for arg in node.args}

    def _group_after(self, core: Node) -> Group | None:
        """That of a formula which alone reads the core, and so can be its post-op."""
        detail, uses = core.op.detail, self._uses[core]
        if core in self.buffers or len(uses) != 1 or not isinstance(detail, Called | Rows):
            return None
        ((group, path),) = uses
        root = group.roots[0]
        if path or group.core or len(group.roots) > 1 or root.role is not Role.ELEMENTWISE:
            return None
        if root.type.shape != core.type.shape or root.type.order != core.type.order:
            return None
        if isinstance(detail, Rows):
            return group
        if detail.arithmetic is None:
            return None
        # A call computes in float64 if its result is wide, and must not begin or cease to.
        is_wide = (
            TYPES[type_name(root.type.dtype.type)].is_wide
            or TYPES[type_name(core.args[0].type.dtype.type)].is_wide
        )
        return group if detail.arithmetic == (FLOAT64 if is_wide else FLOAT32) else None


def _are_alike(node: Node, arg: Node) -> bool:
    """Whether one kernel can compute both in registers, and store either."""
    are_formulas = node.role is arg.role is Role.ELEMENTWISE
    return are_formulas and node.type.shape == arg.type.shape
