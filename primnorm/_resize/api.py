"""The signatures and docstrings of `resize` and its backward pass."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from primnorm._args.coerce import Array, Axis
from primnorm._args.layout import Layout
from primnorm._args.quant import Quant
from primnorm._call.public import public
from primnorm._family.geometry import Sizes
from primnorm._fusion.arguments import PostOps
from primnorm._resize.calls import backward, forward
from primnorm._resize.kernels.filters import Method


@public
def resize(
    x: ArrayLike,
    size: Sizes,
    *,
    method: Method = "linear",
    antialias: bool = True,
    align_corners: bool = False,
    skip_nan: bool = False,
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    post_ops: PostOps = (),
    src_quant: Quant | None = None,
    dst_quant: Quant | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """Resample one to three axes, with the filters of PyTorch's `interpolate` and of Pillow.

    Each channel is treated alike, as in OpenCV, whereas Pillow weights colours by alpha and never
    blends the indices of a palette. For its values, multiply colours by alpha first and divide by
    it afterwards; and resize indices or labels with ``method="nearest"``. Bools are rounded.

    Parameters
    ----------
    x : array_like
        A crop, or reversed pixels or channels, cost no copy.
    size : int or one int for each resized axis
        In the array's order: height first, unlike OpenCV and Pillow.
    method : "nearest", "linear", "cubic" or "lanczos", default "linear"
        "nearest" is PyTorch's "nearest-exact". It moves bits, in any dtype.
    antialias : bool, default True
        Widen the windows of an axis that shrinks, and cut them at its ends, as Pillow does.
        Without it, indices are clamped, as in OpenCV. "lanczos" needs it; "nearest" ignores it.
    align_corners : bool, default False
        Put the first and last outputs on the first and last inputs. Only for "linear" and "cubic"
        with ``antialias=False``.
    skip_nan : bool, default False
        Leave out NaN, and renormalize the weights of the rest. A window with nothing else gives
        NaN. Only for "linear", whose weights are not negative.
    axes : int or tuple of int, optional
        The one to three axes to resize, in place of `layout`. Sizes follow their order.
    layout : Layout or str, optional
        Over the letters n, c, d, h and w, with at most one block, of c. By default
        (N, C, spatial...).
    post_ops : step, str or sequence of them
        From `primnorm.post`; applied in order before the result is rounded.
    src_quant : Quant, optional
        What the stored values of the input mean. It may not vary over a resized axis.
    dst_quant : Quant, optional
        What those of the result mean.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `x`; with `post_ops` or `src_quant`,
        a float type for integers.
    out : ndarray or tensor, optional
        Filled and returned, in any memory order. It may overlap an input.

    Returns
    -------
    ndarray
        In the memory order of `x`.

    Examples
    --------
    >>> pn.resize(np.array([[0, 40], [80, 120]], np.uint8), (1, 4), layout="hw")
    array([[40, 50, 70, 80]], dtype=uint8)
    """
    return forward(**locals())  # type: ignore[no-any-return]


@public
def resize_backward(
    dy: ArrayLike,
    x: ArrayLike | tuple[int, ...],
    *,
    method: Method = "linear",
    antialias: bool = True,
    align_corners: bool = False,
    axes: Axis | None = None,
    layout: Layout | str | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """The gradient of `resize` with respect to `x`.

    Parameters
    ----------
    dy : array_like
        The gradient of the result, whose shape gives the size.
    x : array_like or tuple of int
        The forward pass's input, or just its shape.
    method, antialias, align_corners, axes, layout
        As in the forward pass.
    dtype : dtype or str, optional
        The result's. By default that of `out`, else that of `dy`.
    out : ndarray or tensor, optional
        Filled and returned. It may overlap an input.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> pn.resize_backward([1.0, 1.0, 2.0, 2.0], (2,), method="nearest", layout="w")
    array([2., 4.])
    """
    return backward(**locals())  # type: ignore[no-any-return]
