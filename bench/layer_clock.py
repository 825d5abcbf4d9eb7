"""The time that a PyTorch model spends inside some of its layers, forward and backward."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any


class LayerClock:
    """It wraps each layer's call. Hooks would send that down a slower path."""

    def __init__(self, model: Any, names: Iterable[str]) -> None:
        self._seconds: dict[str, float] = collections.defaultdict(float)
        for name in names:
            layer = model.get_submodule(name)
            layer._call_impl = self._timed(name, layer._call_impl)

    def read(self, work: Callable[[], object]) -> tuple[float, dict[str, float]]:
        """The seconds of all the work, and of each layer that it reached."""
        self._seconds.clear()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start, dict(self._seconds)

    def _timed(self, name: str, forward: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def timed(x: Any) -> Any:
            start = time.perf_counter()
            y = forward(x)
            self._seconds[name] += time.perf_counter() - start
            for node in set(_nodes_between(y.grad_fn, x.grad_fn)):
                self._time_node(name, node)
            return y

        return timed

    def _time_node(self, name: str, node: Any) -> None:
        def start(*_: object) -> None:
            self._seconds[name] -= time.perf_counter()

        def stop(*_: object) -> None:
            self._seconds[name] += time.perf_counter()

        node.register_prehook(start)
        node.register_hook(stop)


def _nodes_between(last: Any, first: Any) -> Iterator[Any]:
    """Of the autograd graph, without `first` and those that only store a leaf's gradient."""
    if last is not None and last is not first and not hasattr(last, "variable"):
        yield last
        for node, _ in last.next_functions:
            yield from _nodes_between(node, first)
