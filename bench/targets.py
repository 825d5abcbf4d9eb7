"""Figures that primnorm promises: printed after a timed run, and asserted only in one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from bench import timing

FIGURE = "figure"  # the key among a test's user properties

Call = Callable[[], object]


class Figure(NamedTuple):
    label: str
    value: float
    target: str = "none"
    is_met: bool = True

    def __str__(self) -> str:
        verdict = "met   " if self.is_met else "MISSED"
        return f"{verdict} {self.label}: {self.value:.2f} (target: {self.target})"


@dataclass
class Target:
    properties: list[tuple[str, object]]
    timed: bool
    _missed: list[str] = field(default_factory=list)
    _is_collecting: bool = False

    @contextmanager
    def together(self) -> Iterator[None]:
        """A miss fails the test only at the end, so that it hides no other figure."""
        self._is_collecting = True
        yield
        self._is_collecting = False
        assert not self._missed, self._missed

    def turns(self, when_timed: int) -> int:
        return when_timed if self.timed else 1

    def interleave(self, sides: Mapping[str, timing.Turn], turns: int = 9) -> dict[str, float]:
        return timing.interleave(sides, self.turns(turns))

    def speedup(self, ours: Call, theirs: Call, turns: int = 5) -> float:
        """Their time over ours, in this process."""
        time = timing.time_turn if self.timed else timing.time_once
        seconds = self.interleave(
            {"ours": partial(time, ours), "theirs": partial(time, theirs)}, turns
        )
        return seconds["theirs"] / seconds["ours"]

    def at_least(self, bound: float, value: float, label: str) -> None:
        self._check(Figure(label, value, f"at least {bound:.3g}", value >= bound))

    def at_most(self, bound: float, value: float, label: str) -> None:
        self._check(Figure(label, value, f"at most {bound:.3g}", value <= bound))

    def _check(self, figure: Figure) -> None:
        __tracebackhide__ = True
        if self.timed:
            self.properties.append((FIGURE, figure))
            if not figure.is_met:
                self._missed.append(str(figure))
            assert self._is_collecting or not self._missed, self._missed
