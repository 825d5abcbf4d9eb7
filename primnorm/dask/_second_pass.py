"""Reads an array again for a second pass, so that no chunk waits in memory for statistics."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask._task_spec import convert_legacy_graph
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, GraphNode, Task, TaskRef
from dask.utils import key_split

from primnorm._args.coerce import Array
from primnorm.dask._graphs import blank_like, keys_of, tasks_of, with_graph

Graph = dict[Any, GraphNode]
Placed = tuple[da.Array, tuple[int, ...]]  # an array, and the axes of a pass that it lies along

# The name of the small results of a first pass. A later second pass shares them, or else each norm
# in a chain would double the work.
_KEPT = "statistics"
_SAMPLES = 64


def for_second_pass(given: Sequence[Placed], size: int) -> list[Placed]:
    """What to use for `x` and then the lazy arguments, in a pass with `size` results.

    If small arguments are statistics of several chunks of `x`, the large arrays are computed,
    or computed again, once those are known.
    """
    inputs, x = list(given), given[0][0]
    small = [n for n, (array, _) in enumerate(inputs) if n and array.size < size]
    if not small or len(chunks := keys_of(x)) == 1:
        return inputs
    tasks: Graph = convert_legacy_graph(tasks_of(*(array for array, _ in inputs)))
    others = _repeatable(tasks, chunks) - _repeatable(tasks, chunks[:1])
    if not any(others & _ancestors(tasks, keys_of(inputs[n][0])[:1]) for n in small):
        return inputs
    first_pass_only = _ancestors(tasks, [key for n in small for key in keys_of(inputs[n][0])])
    for n in small:
        array, axes = inputs[n]
        inputs[n] = da.blockwise(np.asarray, axes, array, axes, token=_KEPT, meta=array._meta), axes
    # Each large array waits for all arguments before it, `x` last. The local schedulers run what
    # became ready last, so they could read all of `x` while another argument is still to come.
    awaited = [inputs[n] for n in small]
    for n, (array, axes) in reversed(list(enumerate(inputs))):
        if n not in small:
            inputs[n] = _recomputed(array, axes, tasks, awaited, first_pass_only), axes
            awaited.append(inputs[n])
    return inputs


def _ancestors(
    tasks: Graph, keys: Iterable[Any], follows: Callable[[Any], bool] = lambda key: True
) -> set[Any]:
    """These tasks and all that they depend on, as far as the search `follows` them."""
    found, pending = set(), list(keys)
    while pending:
        if (key := pending.pop()) not in found and key in tasks and follows(key):
            found.add(key)
            pending += tasks[key].dependencies
    return found


def _repeatable(tasks: Graph, keys: Iterable[Any]) -> set[Any]:
    return _ancestors(tasks, keys, lambda key: _can_repeat(tasks, key))


def _can_repeat(tasks: Graph, key: Any) -> bool:
    # A shuffle between workers hands out each part once, after a barrier that blocks fusion.
    inputs = (tasks.get(each) for each in tasks[key].dependencies)
    is_shuffled = any(getattr(each, "block_fusion", False) for each in inputs)
    return not (isinstance(tasks[key], DataNode) or key_split(key) == _KEPT or is_shuffled)


def _recomputed(
    array: da.Array,
    axes: tuple[int, ...],
    tasks: Graph,
    awaited: Sequence[Placed],
    first_pass_only: set[Any],
) -> da.Array:
    """The same from copies of its tasks, each of which waits for its chunk's part of `awaited`.

    `dask.graph_manipulation.bind` does not rename the keys inside a `Task`, and so breaks graphs
    that slice or rechunk. It would also make every chunk wait for all statistics.
    """
    token = tokenize(array, axes, awaited)
    is_repeated = not first_pass_only.isdisjoint(_repeatable(tasks, keys_of(array)))
    grids = [dict(zip(np.ndindex(a.numblocks), keys_of(a), strict=True)) for a, _ in awaited]
    names: dict[Any, Any] = {}
    added: Graph = {}
    chunks = []
    for index, key in zip(np.ndindex(array.numblocks), keys_of(array), strict=True):
        place = defaultdict(int, zip(axes, index, strict=True))
        waits = [
            TaskRef(keys[tuple(place[a] % n for a, n in zip(own, each.numblocks, strict=True))])
            for keys, (each, own) in zip(grids, awaited, strict=True)
        ]
        new = _ancestors(tasks, [key], lambda k: k not in names and _can_repeat(tasks, k))
        names.update({old: _renamed(old, token) for old in new})
        for old in new:
            added[names[old]] = Task(names[old], _after, tasks[old].substitute(names), *waits)
        copy, sample = TaskRef(names.get(key, key)), (f"{_KEPT}-{token}", *index)
        if is_repeated:
            added[sample] = Task(sample, _sample, TaskRef(key))
        chunks.append((_unchanged, copy, TaskRef(sample)) if is_repeated else (_after, copy))
    blank = blank_like(array, f"again-{token}")
    added |= {key: Task(key, *chunk) for key, chunk in zip(keys_of(blank), chunks, strict=True)}
    return with_graph(blank, _joined(blank.name, added, [array, *(a for a, _ in awaited)]))


def _renamed(key: Any, token: str) -> Any:
    """Tasks of one kind keep one name, by which `distributed` groups them."""
    name, *index = key if isinstance(key, tuple) else (key,)
    return f"{name}-{token}", *index


def _joined(name: str, added: Graph, arrays: Sequence[da.Array]) -> Any:
    graphs = [array.__dask_graph__() for array in arrays]
    if not all(isinstance(graph, HighLevelGraph) for graph in graphs):  # under query planning
        return tasks_of(*arrays) | added
    # Dask may fuse away any layer that this one is not said to use.
    old = HighLevelGraph.merge(*graphs)  # type: ignore[arg-type]
    used = {key for task in added.values() for key in task.dependencies} - added.keys()
    layers = {n for n, layer in old.layers.items() if not used.isdisjoint(layer.get_output_keys())}
    return HighLevelGraph({**old.layers, name: added}, {**old.dependencies, name: layers})


def _after(value: Any, *awaited: Any) -> Any:
    return value


def _sample(chunk: Array) -> Array:
    places = np.linspace(0, chunk.size - 1, min(_SAMPLES, chunk.size), dtype=np.intp)
    return chunk.flat[places].astype(np.float64)


@np.errstate(all="ignore")
def _unchanged(chunk: Array, before: Array) -> Array:
    """Rounding may differ, as it does between the threads of a matrix product."""
    tolerance = 1e-3 * abs(before[np.isfinite(before)]).max(initial=0)
    if not np.allclose(_sample(chunk), before, 0, tolerance, equal_nan=True):
        raise ValueError(
            "an array gave other values when it was computed again after its statistics; seed what"
            " is random in it, or persist() it first"
        )
    return chunk
