"""Arguments as Dask arrays, without reading what is lazy or on disk."""

from __future__ import annotations

import functools
import math
import mmap
import sys
import threading
import uuid
import weakref
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

from primnorm._args.coerce import Array, as_array, as_real, as_stored, is_tensor


def _as_declared(chunk: Any, dtype: np.dtype[Any], what: str) -> Array:
    """A plain array. The graph's dtypes follow from `dtype`, and its tasks would drop a mask."""
    if np.ma.is_masked(chunk):
        raise _has_mask(what)
    array = as_array(chunk.data if isinstance(chunk, np.ma.MaskedArray) else chunk, what)
    if not np.can_cast(array.dtype, dtype):
        raise TypeError(
            f"{what} declares dtype {dtype}, but has a chunk of {array.dtype}; declare that one, or"
            " if it wraps a netCDF4 variable, pass the variable itself"
        )
    return array.astype(dtype, copy=False)


def _has_mask(name: str) -> TypeError:
    return TypeError(
        f"{name} is masked; turn masked values into NaN with dask.array.ma.filled(..., np.nan),"
        " or for a netCDF file by opening it with xarray"
    )


class _Reader:
    """Shows Dask only a source's slices. Given a memmap itself, it would copy and hash it."""

    def __init__(self, source: Any, name: str) -> None:
        self._source, self._name, self._token = source, name, uuid.uuid4().hex
        self.shape, self.ndim = source.shape, len(source.shape)
        self.dtype = self._dtype()
        # Dask makes its chunks multiples of the stored ones.
        stored = self._stored_chunks()
        self.chunks = next((each for each in stored if each and len(each) == self.ndim), None)

    def _dtype(self) -> np.dtype[Any]:
        return self._source.dtype  # type: ignore[no-any-return]

    def _stored_chunks(self) -> list[Any]:
        encoding = getattr(self._source, "encoding", {})  # xarray's
        stored = [getattr(self._source, kind, None) for kind in ("shards", "chunks")]
        return [*stored, *map(encoding.get, ("shards", "chunks", "chunksizes"))]

    def _read(self, slices: Any) -> Any:
        return self._source[slices]

    def __dask_tokenize__(self) -> str:
        return self._token

    def __getitem__(self, slices: Any) -> Array:
        return _as_declared(self._read(slices), self.dtype, self._name)


class _NetCDFReader(_Reader):
    _lock = threading.Lock()  # the C library crashes if two threads use it, even on two files

    def _dtype(self) -> np.dtype[Any]:
        """A variable's own is the stored one. An empty slice shows what unpacking makes of it."""
        return self._read((slice(0),) * self.ndim).dtype  # type: ignore[no-any-return]

    def _stored_chunks(self) -> list[Any]:
        with self._lock:
            chunking = self._source.chunking()
        return [tuple(chunking)] if isinstance(chunking, list) else []

    def _read(self, slices: Any) -> Any:
        with self._lock:
            return self._source[slices]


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
    is_netcdf = isinstance(value, getattr(sys.modules.get("netCDF4"), "Variable", ()))
    reader = (_NetCDFReader if is_netcdf else _Reader)(value, name)
    meta = np.empty((0,) * reader.ndim, reader.dtype)
    as_stored(meta, name)
    reader = _readers.setdefault((id(value), reader.shape, reader.dtype), reader)
    chunks = normalize_chunks(
        "auto", reader.shape, dtype=reader.dtype, previous_chunks=reader.chunks
    )
    return da.from_array(reader, chunks, fancy=False, meta=meta)


def lazy_or_array(value: Any, name: str) -> Any:
    value = lazy_if_unread(value, name)
    return _checked(value, name) if isinstance(value, da.Array) else as_array(value, name)


def as_operand(value: Any) -> Any:
    """One of a post-op, in a type that the kernels read. A step converts only those in memory."""
    if isinstance(value, np.ndarray):
        return value
    operand = lazy_or_array(value, name := "an operand of post_ops")
    return operand.astype(as_real(np.empty(0, operand.dtype), name).dtype)


def check_lazy(value: da.Array, name: str) -> None:
    if any(math.isnan(size) for size in value.shape):
        raise ValueError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes()")
    if isinstance(value._meta, np.ma.MaskedArray):
        raise _has_mask(name)
    as_stored(value._meta, name)


def _checked(value: da.Array, name: str) -> da.Array:
    """Dask takes an array's word for its chunks' type, so each is looked at when it is computed."""
    check_lazy(value, name)
    check = functools.partial(_as_declared, dtype=value.dtype, what=name)
    axes, meta = tuple(range(value.ndim)), np.empty((0,) * value.ndim, value.dtype)
    return da.blockwise(check, axes, value, axes, token="checked", meta=meta)


def as_chunked(x: Any, name: str = "x") -> da.Array:
    """A Dask array of real numbers, without empty chunks unless it is empty."""
    if not isinstance(x := lazy_if_unread(x, name), da.Array):
        x = da.from_array(as_stored(x, name))
    x = _checked(x, name)
    chunks = tuple(tuple(size for size in sizes if size) or (0,) for sizes in x.chunks)
    if not x.size:
        return da.empty(x.shape, dtype=x.dtype, chunks=chunks)
    return x if chunks == x.chunks else x.rechunk(chunks)  # type: ignore[no-any-return]
