"""Quantization parameters."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from primnorm._core.coerce import Array, as_ints, as_real, brief
from primnorm._core.display import html_table, summary
from primnorm._simd.formats import FORMATS

_INTEGER_LIMITS = {
    name: each.limits for name, each in FORMATS.items() if each.kind in ("signed", "unsigned")
}
_SMALLEST_FLOAT32, _LARGEST_FLOAT32 = 2.0**-149, float(np.finfo(np.float32).max)
SMALLEST_INVERTIBLE, LARGEST_INVERTIBLE = 2.0**-126, 2.0**126  # within float32's normal numbers


class QuantKind(NamedTuple):
    """What a plan may know of a `Quant` beyond its arrays' shapes."""

    axis: int | tuple[int, ...] | str | None
    has_zero_point: bool
    zero_point_fits: frozenset[str]  # the integer types that hold it
    fits_float32: bool  # whether every scale is still positive and finite there
    has_reciprocal: bool  # whether every scale's is a normal float32


class Quant:
    """Says that a stored ``q`` means ``scale * (q - zero_point)``.

    Parameters
    ----------
    scale : float or array_like
        Positive and finite.
    zero_point : int or array_like, default 0
        Within the range of the integer type that it is used with, and 0 for a float type.
    axis : int, tuple of int or str, optional
        What the arrays vary over: axes of the input if it is not blocked, or layout letters such
        as ``"c"`` or ``"go"``. They are shaped by those dimensions' true sizes, in this order.

    Examples
    --------
    >>> x = np.array([[0.5, 0.5], [-1.0, 3.0]], np.float32)
    >>> pn.reorder(x, dst_quant=pn.Quant([0.5, 0.25], axis=1), dtype=np.int8)
    array([[ 1,  2],
           [-2, 12]], dtype=int8)
    """

    __module__ = "primnorm"
    __slots__ = "_kind", "_scale", "_zero_point"

    def __init__(
        self,
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        axis: int | tuple[int, ...] | str | None = None,
    ) -> None:
        self._scale = _frozen(as_real(scale, "scale"), np.float64)
        least, most = _range(self._scale, 1)
        if not 0 < least <= most < np.inf:
            raise ValueError(
                f"scale must be positive and finite; got values from {least} to {most}"
            )
        points = as_real(zero_point, "zero_point")
        if points.dtype.kind not in "iub":
            points = points.astype(np.float64)
            if not np.all((abs(points) < 2.0**63) & (points == np.rint(points))):
                raise ValueError(f"zero_point must hold integers; got {summary(points)}")
        low, high = map(int, _range(points, 0))
        fits = frozenset(n for n, (a, b) in _INTEGER_LIMITS.items() if a <= low and high <= b)
        kept = "int32" if "int32" in fits else "int64" if "int64" in fits else "uint64"
        self._zero_point = _frozen(points, kept)
        if axis is not None:
            axis = axis.lower() if isinstance(axis, str) else as_ints(axis, "axis")
        for name, values in (("scale", self._scale), ("zero_point", self._zero_point)):
            if values.ndim and axis is None:
                raise ValueError(
                    f"{name} has shape {values.shape}, so it needs an axis to vary over"
                )
        fits_float32 = least >= _SMALLEST_FLOAT32 and most <= _LARGEST_FLOAT32
        has_reciprocal = least >= SMALLEST_INVERTIBLE and most <= LARGEST_INVERTIBLE
        self._kind = QuantKind(axis, bool(low or high), fits, fits_float32, has_reciprocal)

    @property
    def scale(self) -> Array:
        return self._scale

    @property
    def zero_point(self) -> Array:
        return self._zero_point

    @property
    def axis(self) -> int | tuple[int, ...] | str | None:
        return self._kind.axis

    def __reduce__(self) -> tuple[Any, ...]:
        return Quant, (self._scale, self._zero_point, self.axis)

    def __repr__(self) -> str:
        zero_point = (
            f", zero_point={summary(self._zero_point)}" if self._kind.has_zero_point else ""
        )
        axis = "" if self.axis is None else f", axis={self.axis!r}"
        return f"Quant({summary(self._scale)}{zero_point}{axis})"

    def _repr_html_(self) -> str:
        arrays = ("scale", summary(self._scale)), ("zero_point", summary(self._zero_point))
        return html_table("Quant: real = scale × (q − zero_point)", [*arrays, ("axis", self.axis)])


def _frozen(values: Array, dtype: Any) -> Array:
    """A private copy, since the values are checked only once. One element is a scalar."""
    copy = np.array(values.reshape(()) if values.size == 1 else values, dtype, order="C")
    copy.flags.writeable = False
    return copy


def _range(values: Array, default: int) -> tuple[Any, Any]:
    if values.size > 1:
        return values.min().item(), values.max().item()
    only = values.item() if values.size else default
    return only, only


def unpack(quant: Any, name: str) -> tuple[QuantKind | None, tuple[Array | None, Array | None]]:
    """A plan's part of a `Quant` or None, and the call's part."""
    if quant is None:
        return None, (None, None)
    if not isinstance(quant, Quant):
        raise TypeError(f"{name} must be a Quant; got {brief(quant)}")
    return quant._kind, (quant._scale, quant._zero_point)
