"""Arrays from graphs that are made by hand, in a way that also works under query planning."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np


def has_query_planning() -> bool:
    """Whether Dask's arrays are expressions, whose constructor takes no graph."""
    return hasattr(da.Array, "expr")


def blank_like(like: da.Array, name: str) -> da.Array:
    """An array with the same chunks and dtype, whose keys are to be given other tasks."""
    blank = da.empty(like.shape, dtype=like.dtype, chunks=like.chunks)
    return blank.map_blocks(np.asarray, name=name, meta=blank._meta)  # type: ignore[no-any-return]


def with_graph(blank: da.Array, graph: Any) -> da.Array:
    rebuild, arguments = blank.__dask_postpersist__()
    return rebuild(graph, *arguments)  # type: ignore[no-any-return]
