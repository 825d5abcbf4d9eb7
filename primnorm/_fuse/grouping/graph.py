"""A tape as a graph: without what is not needed, and with each value only once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from primnorm._fuse.ops import HostFunction
from primnorm._fusion.array_types import ArrayType, dense_type
from primnorm._fusion.tracing import Op, Role, conversion_op, remembered
from primnorm._reorder.api import transpose

Tape = tuple[tuple[Any, ...], ...]

LEAVES = Role.INPUT, Role.NUMBER, Role.POSITION
_REORDER = "change of order"


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    args: tuple[Node, ...]
    number: int = 0  # among the tape's inputs, or among its numbers

    @property
    def role(self) -> Role:
        return self.op.role

    @property
    def type(self) -> ArrayType:
        return self.op.type

    @property
    def base(self) -> Node:
        """What it is a view of; or itself."""
        node = self
        while node.op.role is Role.VIEW:
            node = node.args[0]
        return node

    @property
    def offset(self) -> int:
        """Bytes from the start of its base."""
        node, offset = self, 0
        while node.op.role is Role.VIEW:
            node, offset = node.args[0], offset + node.op.detail.offset
        return offset


class Graph:
    """`nodes` has each after its arguments. Each of `wanted` has memory of its own."""

    def __init__(self, tape: Tape, wanted: tuple[int, ...]) -> None:
        self._known: dict[Any, Node] = {}
        placed, counts = list[Node](), dict.fromkeys(LEAVES, 0)
        stores = [node for node in tape if node[0].role is Role.STORE]
        for op, *places in tape[: len(tape) - len(stores)]:
            if op.role in (Role.INPUT, Role.NUMBER):
                placed.append(self._known.setdefault(len(placed), Node(op, (), counts[op.role])))
                counts[op.role] += 1
            else:
                placed.append(self._with_operands_in_order(op, [placed[i] for i in places]))
        self.inputs, self.wanted = counts[Role.INPUT], list[Node]()
        for node in map(placed.__getitem__, wanted):
            is_taken = any(node.base is other.base for other in self.wanted)
            self.wanted.append(node if _is_new_array(node) and not is_taken else self.copy_of(node))
        self.stores = [
            self._store(op, self._target(tape, placed, target, wanted), placed[value])
            for op, target, value in stores
        ]

    def _target(self, tape: Tape, placed: list[Node], place: int, wanted: tuple[int, ...]) -> Node:
        """In the memory that a wanted array has got, which may be a copy's."""
        if place in wanted:
            return self.wanted[wanted.index(place)]
        op, *places = tape[place]
        if op.role is not Role.VIEW:
            return placed[place]
        return self._node(op, self._target(tape, placed, places[0], wanted))

    def _store(self, op: Op, target: Node, value: Node) -> Node:
        store = Node(op, (target, value))
        return self._known.setdefault(store, store)

    def store_copies(self) -> None:
        """Have each store take its value from memory of its own."""
        for store in self.stores:
            del self._known[store]
        self.stores = [self._store(s.op, s.args[0], self.copy_of(s.args[1])) for s in self.stores]

    def _node(self, op: Op, *args: Node) -> Node:
        return self._known.setdefault((op, *args), Node(op, args))

    def copy_of(self, node: Node) -> Node:
        copy = Node(conversion_op(node.type.with_dtype(node.type.dtype)), (node,))
        return self._known.setdefault(copy, copy)

    def _with_operands_in_order(self, op: Op, args: list[Node]) -> Node:
        """An operand that lies across a result's order is reordered first, by tiles."""
        if op.role is not Role.ELEMENTWISE:
            return self._node(op, *args)
        for number, arg in enumerate(args):
            if arg.role is not Role.POSITION and _crosses(arg.type, op.type):
                args[number] = self._node(_reordering(arg.type, op.type), arg)
        is_copy = op.name.startswith("as ") and args[0].type is op.type
        return args[0] if is_copy and args[0].op.name == _REORDER else self._node(op, *args)

    @property
    def nodes(self) -> list[Node]:
        needed = {*self.wanted, *self.stores}
        needed |= {node for node in self._known.values() if _is_check(node)}
        for node in reversed(self._known.values()):
            needed.update(node.args if node in needed else ())
        return [node for node in self._known.values() if node in needed]


def _is_check(node: Node) -> bool:
    return node.op.name.startswith("check")


def _is_new_array(node: Node) -> bool:
    """Or a reshaped one."""
    while node.op.name == "reshape":
        node = node.args[0]
    return node.role not in (*LEAVES, Role.VIEW) and not _is_check(node)


def _crosses(operand: ArrayType, result: ArrayType) -> bool:
    """Whether it moves along the result's innermost axis, but faster along another."""
    if operand.innermost is None or result.innermost is None:
        return False
    axis = result.innermost - (len(result.shape) - len(operand.shape))
    return axis >= 0 and operand.strides[axis] != 0 and operand.innermost != axis


@remembered
def _reordering(operand: ArrayType, result: ArrayType) -> Op:
    lacking = len(result.shape) - len(operand.shape)
    order = tuple(axis - lacking for axis in result.order if axis >= lacking)
    back = tuple(map(order.index, range(len(order))))
    function = HostFunction(lambda array: transpose(array, order).transpose(back))
    return Op(Role.CALL, _REORDER, dense_type(operand.dtype, operand.shape, order), function)
