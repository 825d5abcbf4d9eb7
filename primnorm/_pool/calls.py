"""From the pools' arguments to an operation and its arrays.

A public function passes on all of its arguments. The one for its kind of window takes its own.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from primnorm._args.coerce import as_flag, as_float, as_int, dtype_key, shape_of_x
from primnorm._family.geometry import CENTERED, Geometry, adapting, as_padding_modes, sliding
from primnorm._family.windowed import spatial_axes
from primnorm._fusion.arguments import gather
from primnorm._pool import operations
from primnorm._pool.kinds.average import Average
from primnorm._pool.kinds.base import Kind
from primnorm._pool.kinds.lp import LpNorm
from primnorm._pool.kinds.picking import Argmax, Pick
from primnorm._pool.kinds.ranking import Median, Mode
from primnorm._pool.kinds.variance import Variance
from primnorm._pool.kinds.weighted import Weighted
from primnorm._pool.weights import Weights, gaussian_weights, given_weights

_LARGEST_COUNT = 1 << 47


def _as_count(value: Any, name: str, least: int) -> int:
    if not least <= (count := as_int(value, name)) < _LARGEST_COUNT:
        raise ValueError(f"{name} must be at least {least}, and below 2**47; got {count}")
    return count


def _average(divisor: Any) -> Average:
    if divisor is not None and not 0 < (divisor := as_int(divisor, "divisor")) < _LARGEST_COUNT:
        raise ValueError(f"divisor must be positive and below 2**47; got {divisor}")
    return Average(divisor=divisor)


def picking(
    is_largest: bool, *, return_indices: Any = False, return_taps: Any = False, **others: Any
) -> Any:
    indices, taps = as_flag(return_indices, "return_indices"), as_flag(return_taps, "return_taps")
    if indices and taps:
        raise ValueError("ask for return_indices or return_taps, not both")
    argmax: Argmax | None = "indices" if indices else "taps" if taps else None
    if argmax and as_flag(others.get("skip_nan", False), "skip_nan"):
        raise ValueError(f"skip_nan=True cannot be combined with return_{argmax}")
    if argmax and (modes := as_padding_modes(others.get("padding_mode"))) and any(modes):
        raise ValueError(f"padding_mode cannot be combined with return_{argmax}")
    return forward(Pick(is_largest=is_largest, argmax=argmax), **others)


def averaging(*, divisor: Any = None, **others: Any) -> Any:
    return forward(_average(divisor), **others)


def norming(*, p: Any, **others: Any) -> Any:
    if not 0 < (exponent := as_float(p, "p")) < math.inf:
        raise ValueError(f"p must be positive and finite; got {p}")
    return forward(LpNorm(p=exponent), **others)


def varying(*, ddof: Any, return_mean: Any, **others: Any) -> Any:
    ddof, return_mean = _as_count(ddof, "ddof", 0), as_flag(return_mean, "return_mean")
    return forward(Variance(ddof=ddof, returns_mean=return_mean), count_include_pad=False, **others)


def ranking(kind: type[Median | Mode], **others: Any) -> Any:
    return forward(kind(), count_include_pad=False, **others)


def weighing(*, weights: Any, **others: Any) -> Any:
    return _filtering(given_weights(weights), "weights", **others)


def blurring(*, sigma: Any, truncate: Any, **others: Any) -> Any:
    return _filtering(gaussian_weights(sigma, truncate), "sigma", **others)


def _filtering(
    weights: Weights, name: str, *, padding_mode: Any, padding: Any = CENTERED, **others: Any
) -> Any:
    """`name` is that of the argument which has given the weights."""
    taps = tuple(map(len, weights)) if isinstance(weights, list) else len(weights)
    geometry = Geometry(taps, 1, padding, padding_mode=as_padding_modes(padding_mode), name=name)
    return forward(Weighted.of(weights), geometry=geometry, **others)


def forward(
    kind: Kind,
    x: Any,
    *,
    geometry: Geometry | None = None,
    skip_nan: Any = False,
    min_count: Any = None,
    axes: Any = None,
    layout: Any = None,
    post_ops: Any = (),
    src_quant: Any = None,
    dst_quant: Any = None,
    dtype: Any = None,
    out: Any = None,
    **window: Any,
) -> Any:
    if geometry is None:
        geometry = adapting(**window) if "output_size" in window else sliding(**window)
    fusion, operands = gather(post_ops, src_quant, dst_quant)
    min_count = 0 if min_count is None else _as_count(min_count, "min_count", 1)
    if as_flag(skip_nan, "skip_nan"):
        kind = replace(kind, skips_nan=True, min_count=min_count)
        geometry = geometry._replace(count_include_pad=False)
    elif min_count > 1:
        raise ValueError(f"min_count={min_count} needs skip_nan=True")
    spatial = spatial_axes(layout, axes)
    operation = operations.forward(kind, geometry, spatial, fusion, dtype_key(dtype))
    return operation.on(x, out, *operands)


def average_backward(dy: Any, x: Any, *, out: Any, divisor: Any = None, **others: Any) -> Any:
    operation = operations.average_backward(*_backward_options(**others), _average(divisor))
    return operation.on(dy, shape_of_x(x) if isinstance(x, tuple) else x, out)


def max_backward(
    dy: Any, x: Any, *, out: Any, indices: Any, taps: Any = None, **others: Any
) -> Any:
    operation = operations.max_backward(*_backward_options(**others))
    return operation.on(dy, shape_of_x(x) if isinstance(x, tuple) else x, out, indices, taps)


def _backward_options(axes: Any, layout: Any, dtype: Any, **window: Any) -> tuple[Any, ...]:
    return spatial_axes(layout, axes), dtype_key(dtype), sliding(**window) if window else None
