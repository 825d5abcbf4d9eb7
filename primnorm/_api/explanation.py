"""A plan in words."""

from __future__ import annotations

from primnorm._planning.plan import Phase, Plan
from primnorm._planning.stage import Stage
from primnorm._runtime.threads import launcher
from primnorm._values.display import html_table

_COLUMNS = "kernel", "types", "tasks", "loops of a task", "lanes", "notes"


class Explanation:
    def __init__(self, name: str, plan: Plan) -> None:
        self._plan = plan
        self._title = f"{name}, variant {plan.target.isa} ({plan.target.register}-byte vectors)"

    def __repr__(self) -> str:
        rows = self._rows()
        columns = zip(*(row for row in rows if len(row) > 1), strict=True)
        widths = [max(map(len, column)) for column in columns]
        lines = [
            row[0] if len(row) == 1 else "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
            for row in rows
        ]
        return "\n".join([self._title, *lines])

    def _repr_html_(self) -> str:
        return html_table(self._title, self._rows())

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = []
        for number, phase in enumerate(self._plan.phases, 1):
            rows += [(f"phase {number}: {_describe(phase)}",), _COLUMNS, *map(_row, phase.stages)]
        copies = "; ".join(self._plan.copies) or "none"
        overlap = ", and any input that partly overlaps out" * bool(self._plan.guards)
        return [*rows, (f"copies: {copies}{overlap}",)]


def _describe(phase: Phase) -> str:
    threads = launcher.shares(phase.threads)
    scratch = f", {phase.scratch / 1024:.0f} KiB of scratch each" * (phase.scratch > 0)
    blocks = f"{phase.blocks} block{'s' * (phase.blocks > 1)}"
    return f"{blocks} on {threads} thread{'s' * (threads > 1)}{scratch}"


def _row(stage: Stage) -> tuple[str, ...]:
    spec = stage.spec
    ends = [operand for operand in spec.operands if operand.name in ("x", "y")]
    loops = [str(size) for size in (*stage.limits, spec.period) if size > 1] or ["1"]
    notes = [*spec.option("steps", ()), *["streaming stores"] * stage.streams]
    notes += [f"strided {operand.name}" for operand in ends if operand.access == "strided"]
    types = " → ".join(repr(operand.stored) for operand in ends) or "sums, in float64"
    lanes = str(spec.wide * spec.period)
    return spec.kernel, types, str(stage.tasks), " × ".join(loops), lanes, ", ".join(notes)
