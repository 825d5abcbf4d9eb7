"""llama.cpp's block formats, as the `gguf` package reads them. That package is not needed.

>>> import primnorm.gguf
>>> w = np.linspace(-8, 7.5, 32, dtype=np.float32)[None]
>>> data = primnorm.gguf.quantize(w, "Q4_0")
>>> data.shape, float(abs(primnorm.gguf.dequantize(data, "Q4_0") - w).max())
((1, 18), 0.5)
"""

from __future__ import annotations

import enum
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from primnorm._args.coerce import Array, dtype_key
from primnorm._call.public import public
from primnorm._gguf.operations import decoding, encoding, format_name

__all__ = ["dequantize", "quantize"]


@public
def quantize(
    x: ArrayLike, qtype: str | enum.Enum, *, importance: ArrayLike | None = None, out: Any = None
) -> Array:
    """Cut each row into blocks, and encode them.

    Parameters
    ----------
    x : array_like
        Its last axis holds whole blocks. It is rounded to float32 first. A finite value beyond the
        range of a block saturates. One that is not finite makes its block NaN, or in MXFP4 raises.
    qtype : str or gguf.GGMLQuantizationType
        Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, MXFP4 or IQ4_NL, with blocks of 32 values; Q2_K, Q3_K, Q4_K,
        Q5_K, Q6_K or IQ4_XS, with 256; or F32, F16 or BF16.
    importance : array_like, optional
        For the K and IQ formats, whose scales are searched for the least squared error: a weight
        of that error for each column. None may be negative.
    out : ndarray or tensor of uint8, optional
        Filled and returned.

    Returns
    -------
    ndarray of uint8
        C-contiguous, with the shape of `x` but for its last axis, which counts a row's bytes.

    Examples
    --------
    >>> import primnorm.gguf
    >>> primnorm.gguf.quantize(np.ones((3, 64), np.float32), "Q8_0").shape
    (3, 68)
    """
    return encoding(format_name(qtype)).on(x, out, importance)


@public
def dequantize(
    data: ArrayLike | bytes,
    qtype: str | enum.Enum,
    *,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """Decode rows of blocks.

    Parameters
    ----------
    data : array_like of uint8, or bytes
        Its last axis holds whole blocks. For F32, F16 and BF16 it may also have that dtype.
    qtype : str or gguf.GGMLQuantizationType
        Any that `quantize` writes.
    dtype : dtype or str, optional
        A float type, to round the float32 values to. By default that of `out`, else float32.
    out : ndarray or tensor, optional
        Filled and returned.

    Returns
    -------
    ndarray
        C-contiguous, with the shape of `data` but for its last axis, which counts a row's values.

    Examples
    --------
    >>> import primnorm.gguf
    >>> primnorm.gguf.dequantize(np.zeros((3, 288), np.uint8), "Q4_K", dtype="float16").shape
    (3, 512)
    """
    return decoding(format_name(qtype), dtype_key(dtype)).on(data, out)
