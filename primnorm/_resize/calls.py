"""From the arguments of a resize to an operation and its arrays."""

from __future__ import annotations

from typing import Any

from primnorm._args.coerce import as_flag, as_ints, brief, dtype_key, shape_of_x, shape_only
from primnorm._family.windowed import spatial_axes
from primnorm._fusion.arguments import gather
from primnorm._resize import operations
from primnorm._resize.kernels.filters import NEAREST, RADII, Filter
from primnorm._resize.operations import LARGEST_SIZE, Sampling
from primnorm._resize.windows import Region


def sampling(method: Any, antialias: Any, align_corners: Any) -> Sampling:
    if not isinstance(method, str) or method not in RADII:
        kind = ValueError if isinstance(method, str) else TypeError
        raise kind(f"method must be one of {', '.join(map(repr, RADII))}; got {brief(method)}")
    antialias = as_flag(antialias, "antialias")
    align_corners = as_flag(align_corners, "align_corners")
    if align_corners and (antialias or method not in ("linear", "cubic")):
        raise ValueError(
            "align_corners=True needs method 'linear' or 'cubic' with antialias=False;"
            f" got method={method!r}, antialias={antialias}"
        )
    if method == "lanczos" and not antialias:
        raise ValueError("method 'lanczos' needs antialias=True")
    return Sampling(NEAREST if method == "nearest" else Filter(method, antialias), align_corners)


def checked_size(size: Any) -> int | tuple[int, ...]:
    size = as_ints(size, "size")
    each = size if isinstance(size, tuple) else (size,)
    if not 1 <= len(each) <= 3:
        raise ValueError(
            "size must have one entry for each of 1 to 3 spatial axes, and none for the batch or"
            f" the channels; got {brief(size)}"
        )
    if not all(1 <= one < LARGEST_SIZE for one in each):
        raise ValueError(f"size must be from 1 to {LARGEST_SIZE - 1}; got {brief(size)}")
    return size  # type: ignore[no-any-return]


def forward(
    x: Any,
    size: Any,
    *,
    method: Any,
    antialias: Any,
    align_corners: Any,
    axes: Any,
    layout: Any,
    post_ops: Any,
    src_quant: Any,
    dst_quant: Any,
    dtype: Any,
    out: Any,
    skip_nan: Any,
    regions: tuple[Region, ...] | None = None,
) -> Any:
    windows = sampling(method, antialias, align_corners)._replace(regions=regions)
    size, (fusion, operands) = checked_size(size), gather(post_ops, src_quant, dst_quant)
    options = windows, isinstance(size, int), spatial_axes(layout, axes), fusion, dtype_key(dtype)
    if (skip_nan := as_flag(skip_nan, "skip_nan")) and method != "linear":
        raise ValueError(f"skip_nan=True needs method 'linear'; got {method!r}")
    sizes = shape_only(size, "size", "that of a result of at most 2**44 bytes")
    return operations.forward(*options, skip_nan).on(x, out, sizes, *operands)


def backward(
    dy: Any,
    x: Any,
    *,
    method: Any,
    antialias: Any,
    align_corners: Any,
    axes: Any,
    layout: Any,
    dtype: Any,
    out: Any,
) -> Any:
    options = (
        spatial_axes(layout, axes),
        dtype_key(dtype),
        sampling(method, antialias, align_corners),
    )
    x = shape_of_x(x) if isinstance(x, tuple) else x
    return operations.backward(*options).on(dy, x, out)
