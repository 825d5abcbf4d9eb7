"""Quantization parameters."""

from __future__ import annotations

import functools
import math
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from primnorm._args.coerce import Array, as_array, as_format, as_ints, as_real, as_stored, brief
from primnorm._args.display import html_table, summary
from primnorm._args.keys import keyed
from primnorm._runtime.default_arithmetic import DefaultArithmetic
from primnorm._simd.formats import FLOAT8_E8M0FNU, FORMATS, Format

_INTEGER_LIMITS = {name: each.limits for name, each in FORMATS.items() if each.is_integer}
_SMALLEST_FLOAT32, _LARGEST_FLOAT32 = 2.0**-149, float(np.finfo(np.float32).max)
SMALLEST_INVERTIBLE, LARGEST_INVERTIBLE = 2.0**-126, 2.0**126  # within float32's normal numbers
_LARGEST_BLOCK = 1 << 40

Axes = int | tuple[int, ...] | str | None
BlockSize = int | tuple[int, ...] | None


@keyed
class QuantKind(NamedTuple):
    """What a plan may know of a `Quant` beyond its arrays' shapes."""

    axis: Axes
    block_size: BlockSize
    has_zero_point: bool
    zero_point_fits: frozenset[str]  # the integer types that hold it
    fits_float32: bool  # whether no scale becomes 0 or infinite there
    has_reciprocal: bool  # whether every scale's is a normal float32
    has_zero: bool  # among the scales
    is_positive: bool
    has_nan: bool
    dtype: np.dtype[Any] | None  # of its codes
    default_dtype: np.dtype[Any] | None  # to quantize to: that, or else its zero point's

    def codes_in(self, stored: Format, name: str) -> Format:
        """The format of its codes, which an array of the `stored` one has to hold."""
        codes = stored if self.dtype is None else as_format(self.dtype)
        if not stored.holds(codes):
            raise TypeError(
                f"the dtype of {name} is {stored.name}, which cannot hold the {codes.name} codes"
                " that the Quant is for"
            )
        return codes


@keyed
class Quant:
    """Says that a stored ``q`` means ``scale * (q - zero_point)``.

    Parameters
    ----------
    scale : float or array_like
        Finite. With a scale of 0, every ``q`` means 0, and everything is stored as the zero point.
        An array may also hold NaN, the computed scale of values with a NaN. They all read as NaN.
    zero_point : int or array_like, default 0
        Within the range of the integer type that it is used with, and 0 for a float type. If
        it has 8 or 16 bits, its type is the default to quantize to.
    axis : int, tuple of int or str, optional
        What the arrays vary over: axes of the input if it is not blocked, or layout letters such
        as ``"c"`` or ``"go"``. They are shaped by those dimensions' true sizes, in this order; or
        have the input's rank, with 1 on the other axes.
    block_size : int or tuple of int, optional
        So many neighbours along each of `axis`, by default the last, share a scale. The arrays then
        have the input's shape, with those axes divided by their block sizes and rounded up.
    dtype : dtype or str, optional
        The type of its codes, and so the default to quantize to. A wider type may hold them.

    Examples
    --------
    >>> x = np.array([[0.5, 0.5], [-1.0, 3.0]], np.float32)
    >>> pn.reorder(x, dst_quant=pn.Quant([0.5, 0.25], axis=1), dtype=np.int8)
    array([[ 1,  2],
           [-2, 12]], dtype=int8)
    """

    __module__ = "primnorm"
    __slots__ = (
        "_axis",
        "_block_size",
        "_dtype",
        "_known_kind",
        "_scale",
        "_zero_point",
        "_zero_point_dtype",
    )

    def __init__(
        self,
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        axis: Axes = None,
        block_size: BlockSize = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._dtype = None if dtype is None else as_quantized_format(dtype).dtype
        axis, block_size = as_granularity(axis, block_size)
        scales, points = as_stored(scale, "scale"), _as_zero_points(zero_point)
        self._zero_point_dtype = _dtype_named_by(zero_point)
        if block_size is None:  # one element is a scalar
            scales, points = (a.reshape(()) if a.size == 1 else a for a in (scales, points))
        self._axis = _axes_of_keepdims(scales, points) if axis is None else axis
        self._block_size, self._zero_point = block_size, _frozen(points, points.dtype)
        with DefaultArithmetic():
            self._scale = _frozen(scales, _kept_dtype(scales))
            self._known_kind: QuantKind | None = self._examine()
        if self._known_kind.has_nan and isinstance(scale, float | np.generic | list | tuple):
            raise ValueError("scale must be finite; got NaN, which only a NumPy array may hold")

    @classmethod
    def _computed(
        cls,
        scale: Array,
        zero_point: Array | None,
        axis: Axes,
        block_size: BlockSize,
        dtype: np.dtype[Any] | None,
    ) -> Quant:
        """From a kernel's new arrays, which are valid, and are looked at only if they are used."""
        quant = object.__new__(cls)
        quant._axis, quant._block_size, quant._known_kind = axis, block_size, None
        quant._scale, quant._dtype, quant._zero_point_dtype = scale, dtype, None
        quant._zero_point = _ZERO if zero_point is None else zero_point
        # Read-only. The keyword that the stubs ask for is slow to parse.
        scale.setflags(False)  # type: ignore[call-arg]
        if zero_point is not None:
            zero_point.setflags(False)  # type: ignore[call-arg]
        return quant

    @property
    def _kind(self) -> QuantKind:
        if self._known_kind is None:
            with DefaultArithmetic():
                self._known_kind = self._examine()
        return self._known_kind

    _key_parts = property(attrgetter("_kind", "_scale", "_zero_point"))

    def _examine(self) -> QuantKind:
        least, most = _range(scales := self._scale, 1)
        if has_nan := math.isnan(least):
            least, most = _range(scales := scales[~np.isnan(scales)], 1)
        if not -np.inf < least <= most < np.inf:
            raise ValueError(f"scale must be finite; got values from {least} to {most}")
        is_positive, has_zero = least > 0, False
        if not is_positive:
            magnitudes = abs(scales[scales != 0])
            (least, most), has_zero = _range(magnitudes, 1), magnitudes.size < scales.size
        low, high = _range(self._zero_point, 0)
        return QuantKind(
            axis=self._axis,
            block_size=self._block_size,
            has_zero_point=bool(low or high),
            zero_point_fits=_types_that_hold(low, high),
            fits_float32=least >= _SMALLEST_FLOAT32 and most <= _LARGEST_FLOAT32,
            has_reciprocal=not has_zero
            and SMALLEST_INVERTIBLE <= least <= most <= LARGEST_INVERTIBLE,
            has_zero=has_zero,
            is_positive=is_positive and not has_nan,
            has_nan=has_nan,
            dtype=self._dtype,
            default_dtype=self._default_dtype,
        )

    @property
    def _default_dtype(self) -> np.dtype[Any] | None:
        return self._zero_point_dtype if self._dtype is None else self._dtype

    @property
    def scale(self) -> Array:
        """In float32 if it was given in a type that this holds, else in float64."""
        return self._scale

    @property
    def zero_point(self) -> Array:
        return self._zero_point

    @property
    def axis(self) -> Axes:
        return self._axis

    @property
    def block_size(self) -> BlockSize:
        return self._block_size

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return self._dtype

    def _granularity(self) -> tuple[Any, Any]:
        """The same for `axis=0` and `axis=(0,)`."""
        axes = (self._axis,) if isinstance(self._axis, int) else self._axis
        return axes, axes and self._block_size and block_sizes(self._block_size, len(axes))

    def _type_names(self) -> tuple[str | None, str]:
        """Those of its `dtype`, and of the type that `quantize` gives with it."""
        default = self._default_dtype
        return self._dtype_name, "int8" if default is None else default.name

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Quant):
            return NotImplemented
        if self._type_names() != other._type_names():
            return False
        pairs = (self._scale, other._scale), (self._zero_point, other._zero_point)
        return self._granularity() == other._granularity() and all(_equal(*pair) for pair in pairs)

    def __hash__(self) -> int:
        first = self._scale.flat[:1]
        return hash((self._granularity(), self._scale.size, *first[first == first].tolist()))

    def __reduce__(self) -> tuple[Any, ...]:
        zero_point = self._zero_point
        if self._zero_point_dtype is not None:
            zero_point = zero_point.astype(self._zero_point_dtype)
        return Quant, (self._scale, zero_point, self._axis, self._block_size, self._dtype_name)

    @property
    def _dtype_name(self) -> str | None:
        return None if self._dtype is None else self._dtype.name

    def _options(self) -> list[tuple[str, Any]]:
        options = (
            ("axis", self._axis),
            ("block_size", self._block_size),
            ("dtype", self._dtype_name),
        )
        return [(name, value) for name, value in options if value is not None]

    def __repr__(self) -> str:
        zero_point = summary(self._zero_point)
        if names_a_type := str(self._zero_point_dtype) not in ("None", "int8"):
            zero_point = f"{self._zero_point_dtype}({zero_point})"
        is_shown = self._kind.has_zero_point or names_a_type
        zero_point = f", zero_point={zero_point}" if is_shown else ""
        options = "".join(f", {name}={value!r}" for name, value in self._options())
        return f"Quant({summary(self.scale)}{zero_point}{options})"

    def _repr_html_(self) -> str:
        arrays = ("scale", summary(self.scale)), ("zero_point", summary(self._zero_point))
        return html_table("Quant: real = scale × (q − zero_point)", [*arrays, *self._options()])


def as_quantized_format(dtype: Any) -> Format:
    if (stored := as_format(dtype)).kind == "bool" or stored == FLOAT8_E8M0FNU:
        raise TypeError(f"dtype must be a type to quantize to; got {stored.name}")
    return stored


def as_granularity(axis: Any, block_size: Any) -> tuple[Axes, BlockSize]:
    """The two arguments, checked. Blocks lie along the last axis by default."""
    if axis is not None:
        axis = axis.lower() if isinstance(axis, str) else as_ints(axis, "axis")
    if block_size is None:
        return axis, None
    axis, block_size = -1 if axis is None else axis, as_ints(block_size, "block_size")
    count = 1 if isinstance(axis, int) else len(axis)
    if not count:
        raise ValueError("block_size needs an axis to cut into blocks; got an empty axis")
    sizes = block_sizes(block_size, count)
    if len(sizes) != count or not all(type(n) is int and 0 < n <= _LARGEST_BLOCK for n in sizes):
        raise ValueError(
            f"block_size must be an integer from 1 to 2**40, or one for each of axis={brief(axis)};"
            f" got {block_size}"
        )
    return axis, block_size


def block_sizes(block_size: int | tuple[int, ...], count: int) -> tuple[int, ...]:
    return block_size if isinstance(block_size, tuple) else (block_size,) * count


def _kept_dtype(scales: Array) -> Any:
    is_narrow = scales.itemsize <= (2 if scales.dtype.kind in "iu" else 4)
    return np.float32 if is_narrow else np.float64


def _dtype_named_by(zero_point: Any) -> np.dtype[Any] | None:
    """As in ONNX, a zero point of 8 or 16 bits says what to quantize to."""
    given = as_array(zero_point, "zero_point").dtype
    return np.dtype(given.type) if given.kind in "iu" and given.itemsize <= 2 else None


def _as_zero_points(zero_point: Any) -> Array:
    points = as_real(zero_point, "zero_point")
    if points.dtype.kind not in "iub":
        points = points.astype(np.float64)
        if not np.all((abs(points) < 2.0**63) & (points == np.rint(points))):
            raise ValueError(f"zero_point must hold integers; got {summary(points)}")
    fits = _types_that_hold(*_range(points, 0))
    kept = "int32" if "int32" in fits else "int64" if "int64" in fits else "uint64"
    return points.astype(kept, copy=False)


@functools.lru_cache(maxsize=1024)
def _types_that_hold(low: int, high: int) -> frozenset[str]:
    return frozenset(name for name, (a, b) in _INTEGER_LIMITS.items() if a <= low and high <= b)


def _axes_of_keepdims(scales: Array, points: Array) -> tuple[int, ...] | None:
    """Without `axis`, an array must show by its 1s that it has the input's rank."""
    axes: set[int] = set()
    for name, values in (("scale", scales), ("zero_point", points)):
        if values.ndim and 1 not in values.shape:
            raise ValueError(f"{name} has shape {values.shape}, so it needs an axis to vary over")
        axes |= {axis for axis, size in enumerate(values.shape) if size != 1}
    return tuple(sorted(axes)) or None


def _frozen(values: Array, dtype: Any) -> Array:
    """A private copy, since the values are checked only once."""
    copy = np.array(values, dtype, order="C")
    copy.flags.writeable = False
    return copy


_ZERO = _frozen(np.array(0), np.int32)


def _equal(first: Array, second: Array) -> bool:
    is_comparable = first.shape == second.shape or first.size == second.size == 1
    return is_comparable and bool(((first == second) | np.isnan(first) & np.isnan(second)).all())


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
