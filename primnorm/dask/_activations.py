"""Softmax, and post-ops on their own."""

from __future__ import annotations

from typing import Any

import dask.array as da
from numpy.typing import ArrayLike, DTypeLike

import primnorm as pn
from primnorm._fusion.arguments import PostOps
from primnorm.dask._arguments import axes_of, result_dtype, with_numbered_quants
from primnorm.dask._chunks import broadcast, map_chunks
from primnorm.dask._lazy_values import LazyQuant
from primnorm.dask._sources import as_chunked, lazy_or_array
from primnorm.dask._split_softmax import split_softmax


def softmax(
    x: Any,
    axis: int = -1,
    *,
    scale: float = 1.0,
    mask: ArrayLike | None = None,
    post_ops: PostOps = (),
    dst_quant: pn.Quant | LazyQuant | None = None,
    dtype: DTypeLike | None = None,
) -> da.Array:
    """`primnorm.softmax`, lazily.

    The result has the chunks of `x`. `mask` may be a Dask array.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.softmax(da.zeros(4, chunks=3)).compute()
    array([0.25, 0.25, 0.25, 0.25])
    """
    options: dict[str, Any] = {"axis": axis, "scale": scale, "mask": mask, "post_ops": post_ops}
    options |= {"dst_quant": dst_quant, "dtype": dtype}
    stored = result_dtype(pn.softmax, x := as_chunked(x), **options)
    if mask is not None:
        options["mask"] = broadcast(lazy_or_array(mask, "mask"))
    options = with_numbered_quants(x, options) | {"axis": axes_of(x, axis)[0], "dtype": stored}
    if x.size and x.numblocks[options["axis"]] > 1:
        return split_softmax(x, **options)
    return map_chunks(pn.softmax, x, options, stored)


def apply(
    x: Any,
    post_ops: PostOps,
    *,
    src_quant: pn.Quant | LazyQuant | None = None,
    dst_quant: pn.Quant | LazyQuant | None = None,
    dtype: DTypeLike | None = None,
) -> da.Array:
    """`primnorm.apply`, lazily.

    The result has the chunks of `x`. The operands of `post_ops` may be Dask arrays.

    Examples
    --------
    >>> import dask.array as da, primnorm.dask as pnd
    >>> pnd.apply(da.from_array([-1.0, 2.0], chunks=1), "relu").compute()
    array([0., 2.])
    """
    options = {"post_ops": post_ops, "src_quant": src_quant, "dst_quant": dst_quant, "dtype": dtype}
    stored = result_dtype(pn.apply, x := as_chunked(x), **options)
    return map_chunks(pn.apply, x, with_numbered_quants(x, options), stored)
