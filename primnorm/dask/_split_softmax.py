"""Softmax of sets that span chunks: their sums of exponentials first, and then a second pass.

The kernels return no such sums, so the exponentials are NumPy's, in float64.
"""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

import primnorm as pn
from primnorm._args.coerce import Array, as_float
from primnorm._softmax.operations import check_integer_logits
from primnorm.dask._chunks import Along, broadcast, map_chunks, reduce_chunks

# The largest logit, and the sum of exp(logit - top). Their logarithm as one number would lose the
# sum beside a large top. Logits count in a unit, so that a large scale cannot make them overflow.
_SUMS = np.dtype([("top", np.float64), ("total", np.float64), ("unit", np.float64)])
_LOWEST = np.finfo(np.float64).min


def split_softmax(
    x: da.Array, axis: int, scale: Any, mask: Along | None, **options: Any
) -> da.Array:
    """For a checked call. `options` are those of `primnorm.apply`."""
    logits = {"scale": scale, "mask": mask}
    sums = reduce_chunks(_sums, _merge, x, (axis,), logits, _SUMS, keepdims=True)
    return map_chunks(_softmax, x, logits | options | {"sums": broadcast(sums)}, options["dtype"])


def _logits(chunk: Array, scale: Any, mask: Array | None) -> tuple[Array, float]:
    """The scaled and masked logits, divided by a unit; and that unit."""
    scale = as_float(scale, "scale")
    if chunk.dtype.kind in "iu" and chunk.dtype.itemsize == 8:
        check_integer_logits(chunk)
    logits, unit = chunk.astype(np.float64), max(abs(scale), 1)
    logits *= scale / unit
    if mask is not None and mask.dtype == bool:
        np.copyto(logits, -np.inf, where=~mask)
    elif mask is not None:
        logits += mask.astype(np.float64, copy=False) / unit
    return logits, unit


def _exponentials(logits: Array, unit: float, top: Array) -> Array:
    """In place."""
    logits -= top
    logits *= unit
    return np.exp(logits, out=logits)


def _records(top: Array, total: Array, unit: float) -> Array:
    records = np.empty(top.shape, _SUMS)
    records["top"], records["total"], records["unit"] = top, total, unit
    return records


@np.errstate(all="ignore")
def _sums(chunk: Array, axes: tuple[int, ...], scale: Any, mask: Array | None) -> Array:
    logits, unit = _logits(chunk, scale, mask)
    top = logits.max(axes, keepdims=True, initial=_LOWEST)  # finite, so that -inf adds 0
    return _records(top, _exponentials(logits, unit, top).sum(axes, keepdims=True), unit)


@np.errstate(all="ignore")
def _merge(sums: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    top, unit = sums["top"].max(axis, keepdims=True), sums["unit"].max()
    totals = sums["total"] * _exponentials(sums["top"].copy(), unit, top)
    return _records(top, totals.sum(axis, keepdims=True), unit)


@np.errstate(all="ignore")
def _softmax(chunk: Array, sums: Array, scale: Any, mask: Array | None, **options: Any) -> Array:
    shares = _exponentials(*_logits(chunk, scale, mask), sums["top"])
    shares /= np.maximum(sums["total"], 1)  # only a set with nothing left has less, and gives 0
    return pn.apply(shares, **options)
