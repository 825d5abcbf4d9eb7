"""Weights packed for an int8 convolution or matmul."""

from __future__ import annotations

from dataclasses import dataclass

from primnorm._args.coerce import Array, as_flag
from primnorm._args.layout import Layout


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeights:
    """What `pack_weights` returns. T is the sum of `data` over all dimensions but g and o.

    Attributes
    ----------
    data : ndarray of int8
    layout : Layout
        With the true sizes of all dimensions.
    scale_adjust : float
    s8s8_compensation, zero_point_compensation : ndarray of int32
        ``-128 * T`` and ``-T``, shaped ([G,] O) with padded sizes.
    """

    __module__ = "primnorm"

    data: Array
    layout: Layout
    scale_adjust: float
    s8s8_compensation: Array
    zero_point_compensation: Array

    def tobytes(self, s8s8: bool = True, zero_point: bool = False) -> bytes:
        """oneDNN's buffer: the data, padded to 4 bytes, then the chosen compensations.

        Parameters
        ----------
        s8s8, zero_point : bool
            Whether to append `s8s8_compensation`, and after it `zero_point_compensation`.

        Returns
        -------
        bytes

        Examples
        --------
        >>> packed = pn.pack_weights(np.array([[1, 2]], np.int8), "oi", "oi")
        >>> packed.tobytes(s8s8=False, zero_point=True).hex(" ")
        '01 02 00 00 fd ff ff ff'
        """
        parts = [self.data.tobytes(), bytes(-self.data.size % 4)]
        if as_flag(s8s8, "s8s8"):
            parts.append(self.s8s8_compensation.tobytes())
        if as_flag(zero_point, "zero_point"):
            parts.append(self.zero_point_compensation.tobytes())
        return b"".join(parts)

    def __repr__(self) -> str:
        shape, adjust = self.data.shape, self.scale_adjust
        return f"PackedWeights({self.layout!r}, shape={shape}, scale_adjust={adjust})"
