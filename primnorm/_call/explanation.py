"""A plan in words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from primnorm._args.display import html_table
from primnorm._plan.builder import Phase, Plan
from primnorm._plan.sizes import value_of
from primnorm._plan.stage import Stage
from primnorm._runtime.threads import launcher
from primnorm._simd.spec import OperandSpec, Record
from primnorm.dispatch import Target

_COLUMNS = "kernel", "types", "invocations", "loops of each", "lanes", "notes"


class Explanation:
    def __init__(self, name: str, plan: Plan, converted: Sequence[str] = ()) -> None:
        """`converted` describes the copies that are made before the plan runs."""
        self._plan, self._title, self._rows = plan, _title(name, plan.target), rows_of(plan)
        copies = "; ".join([*converted, *plan.copies]) or "none"
        if plan.overlaps:
            copies += ", and any input that partly overlaps out"
        self._rows.append((f"copies: {copies}",))

    @classmethod
    def of_rows(cls, name: str, target: Target, rows: list[tuple[str, ...]]) -> Explanation:
        """For what has several plans."""
        explanation = object.__new__(cls)
        explanation._title, explanation._rows = _title(name, target), rows
        return explanation

    def __getstate__(self) -> dict[str, Any]:
        """Only the words: a plan holds addresses."""
        return {"_title": self._title, "_rows": self._rows}

    def __repr__(self) -> str:
        columns = zip(*(row for row in self._rows if len(row) > 1), strict=True)
        widths = [max(map(len, column)) for column in columns]
        lines = [
            row[0] if len(row) == 1 else "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
            for row in self._rows
        ]
        return "\n".join([self._title, *lines])

    def _repr_html_(self) -> str:
        return html_table(self._title, self._rows)


def _title(name: str, target: Target) -> str:
    return f"{name}, variant {target.isa} ({target.register}-byte vectors)"


def rows_of(plan: Plan, indent: str = "") -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for number, phase in enumerate(plan.phases, 1):
        rows.append((f"{indent}phase {number}: {_describe(phase)}",))
        rows += [(indent + first, *rest) for first, *rest in (_COLUMNS, *map(_row, phase.stages))]
    return rows


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _describe(phase: Phase) -> str:
    threads = _counted(launcher.shares(value_of(phase.threads)), "thread")
    text = f"{_counted(value_of(phase.tiles), 'tile')} on {threads}"
    if scratch := value_of(phase.scratch_bytes):
        text += f", {scratch / 1024:.0f} KiB of scratch each"
    return text


def _fields(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Of a record and the records in it."""
    if isinstance(value, Record):
        for own, item in vars(value).items():
            yield from _fields(item, own)
    elif type(value) is tuple:
        for item in value:
            yield from _fields(item, name)
    else:
        yield name, value


def streams(stage: Stage) -> bool:
    return any(view.streams is not None and value_of(view.streams) for view in stage.views)


def _row(stage: Stage) -> tuple[str, ...]:
    spec, fields = stage.spec, list(_fields(stage.spec.kernel))
    ends = [(n, value) for n, value in fields if n in ("x", "y") and type(value) is OperandSpec]
    sizes = [*map(value_of, stage.args[: spec.kernel.levels]), spec.row.channels]
    notes = [value.partition(" ")[0] for name, value in fields if name == "formula"]
    if "fused" in notes and not ends:
        ends = [(n, value) for n, value in fields if n == "targets" and type(value) is OperandSpec]
    notes += [f"strided {name}" for name, operand in ends if operand.access == "strided"]
    if streams(stage):
        notes.append("streaming stores")
    return (
        spec.name,
        " → ".join(repr(operand.stored) for _, operand in ends) or "tables",
        str(value_of(stage.invocations)),
        " × ".join(str(size) for size in sizes if size > 1) or "1",
        str(spec.row.unrolled_width * spec.row.channels),
        ", ".join(notes),
    )
