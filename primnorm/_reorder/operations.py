"""The operations behind `reorder`, `transpose` and `cast`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from primnorm._args import scales
from primnorm._args.coerce import as_stored
from primnorm._args.results import as_movable
from primnorm._call.operation import Operation, shared
from primnorm._family.reordering.plan import plan_reorder
from primnorm._fusion.arguments import NO_FUSION
from primnorm._plan.builder import Arrays, Builder
from primnorm._reorder.checked import ReorderCall, ReorderOptions


@dataclass(eq=False)
class Reordering(Operation, ReorderOptions):
    names = "x", "out", *scales.NAMES

    def build(self, builder: Builder) -> None:
        self.move(builder, self.dtype).finish()

    def move(self, builder: Builder, dtype: Any) -> ReorderCall:
        call = ReorderCall(builder, self.names[0], self, dtype)
        problem = call.problem()
        if call.needs_kernels and call.y.dtype.itemsize:
            plan_reorder(builder, problem)
        return call

    def convert(self, name: str, value: Any, arrays: Arrays) -> Any:
        """If only the layout changes, any dtype without objects will do."""
        is_plain = self.fusion == NO_FUSION and not (self.beta or self.saturate or self.keeps_order)
        if name != self.names[0]:
            return super().convert(name, value, arrays)
        if name != "x" or not is_plain:
            return as_stored(value, name)
        return as_movable(value, arrays[1], self.dtype)


reordering = shared(Reordering)


@shared
def transposing(dtype: Any, axes: tuple[int, ...] | str) -> Reordering:
    return Reordering(dtype, axes=axes)


@shared
def casting(dtype: Any, saturate: bool) -> Reordering:
    return Reordering(dtype, saturate=saturate, keeps_order=True)
