"""The formulas before and after a call on whole arrays, as options of that call."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from primnorm._call.operation import Operation, shared
from primnorm._fuse.grouping.graph import Node
from primnorm._fuse.grouping.groups import Group
from primnorm._fuse.grouping.indexing import NeedsBuffer
from primnorm._fuse.grouping.work import Formulas
from primnorm._fuse.ops import Called
from primnorm._fusion.arguments import Before, Fusion
from primnorm._fusion.custom import number_storage
from primnorm._fusion.promotion import Term
from primnorm._fusion.steps import StepKind
from primnorm._fusion.tracing import Role

NUMBERS = "numbers"  # stands for the array of the tape's numbers


class JoinedCall(NamedTuple):
    group: Group
    operation: Operation | None  # or else the core has a function of its own
    arrays: list[Any]  # each a node, `NUMBERS`, an array or None
    names: list[str]

    @property
    def nodes(self) -> list[Node]:
        return [each for each in self.arrays if type(each) is Node]


class _OverArrays(Formulas):
    """Its leaves are arrays, which the call broadcasts."""

    def leaf(self, node: Node, index: None) -> Node:
        if node.role is Role.POSITION:
            raise AssertionError("positions are only ever folded")
        return node

    def of_view(self, node: Node, index: None) -> Term:
        raise NeedsBuffer(node.base)

    def index_of(self, operand: Node, index: None) -> None:
        return None

    def step(self, root: Node, first: Any) -> tuple[StepKind, list[Node]]:
        formula, leaves = self.typed([self.term(root, None)], first)
        numbers = [leaf for leaf in leaves[1:] if leaf.role is Role.NUMBER]
        places = tuple((leaf.number, number_storage(leaf.op.name)) for leaf in numbers)
        operands = leaves[1 + len(numbers) :]
        return StepKind(formula.text("fused"), (), len(operands), (), places), operands


@shared
def _with_options(operation: Any, fusion: Fusion, dtype: Any) -> Operation:
    return dataclasses.replace(operation, fusion=fusion, dtype=dtype)  # type: ignore[no-any-return]


def joined_call(group: Group, buffers: Collection[Node]) -> JoinedCall:
    (root,), core = group.roots, group.core
    assert core
    if not isinstance(called := core.op.detail, Called):
        return JoinedCall(group, None, list(core.args), [core.op.name])
    operation: Any = called.operation
    given, fusion, names = iter(core.args), operation.fusion, [core.op.name]
    arrays: list[Any] = [next(given) if is_given else None for is_given in called.is_given]
    x, named = core.args[0], len(operation.names)
    if root is core and x.base in buffers:
        return JoinedCall(group, operation, arrays, names)
    arrays += [None] * (named - len(arrays))
    count = named + len(fusion.operand_names)
    arrays, numbers = arrays[:count], arrays[count:]
    if root is not core:
        (formulas := _OverArrays(buffers, [root])).start_from(core, None)
        step, operands = formulas.step(root, core)
        fusion = fusion._replace(post_ops=(*fusion.post_ops, step))
        arrays, numbers = arrays + operands, numbers + [NUMBERS] * bool(step.numbers)
        names += formulas.names
    if x.base not in buffers:
        (formulas := _OverArrays(buffers, [])).input(core, np.dtype(np.uint8))  # which it ignores
        step, operands = formulas.step(x, core)
        fusion = fusion._replace(before=Before(step, x.type.order))
        arrays, numbers = arrays + operands, numbers + [NUMBERS] * bool(step.numbers)
        arrays[0] = np.broadcast_to(np.zeros((), x.type.dtype), x.type.shape)
        names = [*formulas.names, *names]
    return JoinedCall(
        group, _with_options(operation, fusion, root.type.dtype), arrays + numbers, names
    )
