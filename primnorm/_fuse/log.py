"""What a call of a fused function has run, for `explain` and `prepare`."""

from __future__ import annotations

from typing import Any

from primnorm import dispatch
from primnorm._call.explanation import Explanation, rows_of
from primnorm._call.operation import Call
from primnorm._fuse.program import Step

SMALL = "too small to fuse"


class Log:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._rows: list[tuple[str, ...]] = []
        self._passes = 0

    def step(self, step: Step, arrays: tuple[Any, ...]) -> None:
        if not step.operation:
            self._rows += [(f"on whole arrays: {names[0]}",) for names in step.passes]
            return
        for names in step.passes:
            self._passes += 1
            self._rows.append(
                (f"pass {self._passes}: {', '.join(dict.fromkeys(names)) or 'copy'}",)
            )
        self.calls.append((step.operation, usable := step.operation.usable(arrays)))
        self._rows += rows_of(step.operation.plan(usable), indent="  ")

    def in_numpy(self, name: str, reason: str = "") -> None:
        if reason != SMALL:
            self._rows.append(
                (f"not fused: {name}" + (f", because of {reason}" if reason else ""),)
            )
        elif self._rows and self._rows[-1][0].startswith(SMALL):
            self._rows[-1] = (f"{self._rows[-1][0]}, {name}",)
        else:
            self._rows.append((f"{SMALL}: {name}",))

    def explanation(self, name: str) -> Explanation:
        return Explanation.of_rows(name, dispatch.target(), self._rows)
