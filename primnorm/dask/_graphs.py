"""Arrays from graphs that are made by hand, in a way that also works under query planning."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten


def has_query_planning() -> bool:
    """Whether Dask's arrays are expressions, whose constructor takes no graph."""
    return hasattr(da.Array, "expr")


def keys_of(array: da.Array) -> list[Any]:
    return list(flatten(array.__dask_keys__()))


def tasks_of(*arrays: da.Array) -> dict[Any, Any]:
    return {key: task for array in arrays for key, task in array.__dask_graph__().items()}


def blank_like(like: da.Array, name: str) -> da.Array:
    """An array with the same chunks and dtype, whose keys are to be given other tasks."""
    blank = da.empty(like.shape, dtype=like.dtype, chunks=like.chunks)
    return blank.map_blocks(np.asarray, name=name, meta=blank._meta)  # type: ignore[no-any-return]


def with_graph(blank: da.Array, graph: Any) -> da.Array:
    rebuild, arguments = blank.__dask_postpersist__()
    return rebuild(graph, *arguments)  # type: ignore[no-any-return]
