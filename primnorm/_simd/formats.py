"""The table of number formats, as they lie in memory and in registers."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Literal, NamedTuple

import numpy as np


class Format(NamedTuple):
    """One number format. `mask` is the result of a comparison and is never stored."""

    name: str
    kind: Literal["float", "signed", "unsigned", "bool", "mask"]
    bits: int
    mantissa: int = 0  # stored fraction bits of a float
    swapped: bool = False  # the other byte order

    def __repr__(self) -> str:
        return f"{self.name}(swapped)" if self.swapped else self.name

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_wide(self) -> bool:
        """Whether norms and pools compute in float64 for it."""
        return self.bits >= (64 if self.is_float else 32)

    @property
    def has_wide_range(self) -> bool:
        """Whether squares of its values can leave float32's range, at either end."""
        return bool(self.limits[1] > 1e30)

    @property
    def native(self) -> Format:
        return self._replace(swapped=False)

    @property
    def in_registers(self) -> Format:
        """The narrowest type with arithmetic that holds every value."""
        if self.is_float:
            return FLOAT64 if self.bits == 64 else FLOAT32
        return UINT8 if self.kind == "bool" else self.native

    @property
    def dtype(self) -> np.dtype[Any]:
        return named_dtype(self.name)

    @property
    def bias(self) -> int:
        """That of a float's exponent."""
        return (1 << self.bits - self.mantissa - 2) - 1

    @property
    def nans(self) -> int:
        """How many codes of a float, of one sign, are NaN."""
        return 1 if self.name == "float8_e4m3fn" else (1 << self.mantissa) - 1

    @property
    def limits(self) -> tuple[Any, Any]:
        """The lowest and highest finite values."""
        if self.is_float:
            highest = (2 - 2.0**-self.mantissa) * 2.0**self.bias
            if self.name == "float8_e4m3fn":  # it has numbers where others have infinity
                highest = 448.0
            return -highest, highest
        if self.kind == "signed":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1


def named_dtype(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        # Importing it teaches NumPy more names, but takes longer than importing Numba.
        importlib.import_module("ml_dtypes")
        return np.dtype(name)


def signed(bits: int) -> Format:
    return Format(f"int{bits}", "signed", bits)


def unsigned(bits: int) -> Format:
    return Format(f"uint{bits}", "unsigned", bits)


FLOAT64 = Format("float64", "float", 64, 52)
FLOAT32 = Format("float32", "float", 32, 23)
FLOAT16 = Format("float16", "float", 16, 10)
BFLOAT16 = Format("bfloat16", "float", 16, 7)
FLOAT8_E4M3FN = Format("float8_e4m3fn", "float", 8, 3)
FLOAT8_E5M2 = Format("float8_e5m2", "float", 8, 2)
INT8, INT16, INT32, INT64, INT128 = map(signed, (8, 16, 32, 64, 128))
UINT8, UINT16, UINT32, UINT64 = map(unsigned, (8, 16, 32, 64))
BOOL = Format("bool", "bool", 8)
MASK = Format("mask", "mask", 1)

FORMATS = {
    entry.name: entry
    for entry in (
        *(FLOAT64, FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3FN, FLOAT8_E5M2),
        *(INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, BOOL),
    )
}


@functools.lru_cache(maxsize=256)
def format_of(dtype: np.dtype[Any]) -> Format | None:
    """The format of a NumPy dtype, or None if the kernels cannot compute with it."""
    entry = FORMATS.get(dtype.name)
    return entry and entry._replace(swapped=not dtype.isnative and entry.size > 1)


def arithmetic_for(*formats: Format) -> Format:
    """The float type in which a norm or pool over these formats computes."""
    return FLOAT64 if any(entry.is_wide for entry in formats) else FLOAT32
