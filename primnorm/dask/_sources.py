"""Arguments as Dask arrays, without reading what is lazy or on disk."""

from __future__ import annotations

import math
import mmap
import uuid
import weakref
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

from primnorm._args.coerce import Array, as_array, as_stored, is_tensor


def has_query_planning() -> bool:
    """Whether Dask's arrays are expressions, which take no graph made by hand."""
    return hasattr(da.Array, "expr")


class _Reader:
    """Shows Dask only a source's slices. Given a memmap itself, it would copy and hash it."""

    def __init__(self, source: Any, name: str) -> None:
        self._source, self._name, self._token = source, name, uuid.uuid4().hex
        self.shape, self.dtype, self.ndim = source.shape, source.dtype, len(source.shape)
        # Dask makes its chunks multiples of the stored ones, which xarray keeps in `encoding`.
        encoding = getattr(source, "encoding", {})
        stored = [getattr(source, kind, None) for kind in ("shards", "chunks")]
        stored += map(encoding.get, ("shards", "chunks", "chunksizes"))
        self.chunks = next((each for each in stored if each and len(each) == self.ndim), None)

    def __dask_tokenize__(self) -> str:
        return self._token

    def __getitem__(self, slices: Any) -> Array:
        return as_array(self._source[slices], self._name)


# Graphs on one source share its reader, and so their tasks. A reader keeps its source's id in use.
_readers: weakref.WeakValueDictionary[Any, _Reader] = weakref.WeakValueDictionary()


def _is_unread(value: Any) -> bool:
    if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
        while isinstance(value, np.ndarray):
            value = value.base
        return isinstance(value, mmap.mmap)
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        return False
    return isinstance(getattr(value, "dtype", None), np.dtype) and all(
        hasattr(value, name) for name in ("shape", "__getitem__")
    )


def lazy_if_unread(value: Any, name: str) -> Any:
    """A Dask array for one of xarray, zarr, h5py and the like; anything else as it is."""
    if isinstance(value, da.Array) or not _is_unread(value):
        return value
    if dask.is_dask_collection(value) and isinstance(getattr(value, "data", None), da.Array):
        return value.data
    meta = np.empty((0,) * len(value.shape), value.dtype)
    as_stored(meta, name)
    reader = _readers.setdefault((id(value), value.shape), _Reader(value, name))
    chunks = normalize_chunks(
        "auto", reader.shape, dtype=reader.dtype, previous_chunks=reader.chunks
    )
    return da.from_array(reader, chunks, fancy=False, meta=meta)


def lazy_or_array(value: Any, name: str) -> Any:
    value = lazy_if_unread(value, name)
    return value if isinstance(value, da.Array) else as_array(value, name)


def check_lazy(value: da.Array, name: str) -> None:
    if any(math.isnan(size) for size in value.shape):
        raise ValueError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes()")
    as_stored(value._meta, name)


def as_chunked(x: Any, name: str = "x") -> da.Array:
    """A Dask array of real numbers, without empty chunks unless it is empty."""
    if not isinstance(x := lazy_if_unread(x, name), da.Array):
        x = da.from_array(as_stored(x, name))
    check_lazy(x, name)
    chunks = tuple(tuple(size for size in sizes if size) or (0,) for sizes in x.chunks)
    if not x.size:
        return da.empty(x.shape, dtype=x.dtype, chunks=chunks)
    return x if chunks == x.chunks else x.rechunk(chunks)  # type: ignore[no-any-return]
