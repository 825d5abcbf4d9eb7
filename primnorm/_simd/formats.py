"""The table of number formats, as they lie in memory and in registers."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Literal, NamedTuple

import numpy as np

# Which codes of a float are not numbers:
#   ieee      those with the highest exponent: infinity, and then NaNs
#   fn        the highest of each sign, a NaN
#   fnuz      that of -0, a NaN
#   none      no code
#   exponent  the highest, a NaN. The format is an exponent alone, without a sign or a zero
Specials = Literal["ieee", "fn", "fnuz", "none", "exponent"]


class Format(NamedTuple):
    """One number format. `mask` is the result of a comparison and is never stored."""

    name: str
    kind: Literal["float", "signed", "unsigned", "bool", "mask"]
    bits: int
    mantissa: int = 0  # stored fraction bits of a float
    specials: Specials = "ieee"
    spare_bits: int = 0  # the upper bits of its byte, which are ignored, and written as 0
    extra_bias: int = 0  # of a float's exponent, beyond the usual for its `specials`
    swapped: bool = False  # the other byte order

    def __repr__(self) -> str:
        return f"{self.name}(swapped)" if self.swapped else self.name

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def code_bits(self) -> int:
        return self.bits - self.spare_bits

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_long_integer(self) -> bool:
        """Whether even float64 would round its values."""
        return self.is_integer and self.bits == 64

    @property
    def is_for_quantization(self) -> bool:
        """Norms and pools read such an input as a float32 copy."""
        return self.spare_bits > 0 or self.specials in ("fnuz", "exponent")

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
        return signed(self.bits) if self.kind == "signed" else unsigned(self.bits)

    @property
    def dtype(self) -> np.dtype[Any]:
        return named_dtype(self.name)

    @property
    def exponent_bits(self) -> int:
        return self.code_bits - self.mantissa - (self.specials != "exponent")

    @property
    def bias(self) -> int:
        """That of a float's exponent."""
        return (1 << self.exponent_bits - 1) - (self.specials != "fnuz") + self.extra_bias

    @property
    def nans(self) -> int:
        """How many codes of a float are NaN above the largest positive number or infinity."""
        return {"ieee": (1 << self.mantissa) - 1, "fn": 1, "exponent": 1}.get(self.specials, 0)

    @property
    def highest_code(self) -> int:
        """That of the largest finite float."""
        all_ones = (1 << self.exponent_bits + self.mantissa) - 1
        return all_ones - self.nans - (self.specials == "ieee")

    @property
    def limits(self) -> tuple[Any, Any]:
        """The lowest and highest finite values."""
        if self.is_float:
            exponent, fraction = divmod(self.highest_code, 1 << self.mantissa)
            highest = (1 + fraction / 2**self.mantissa) * 2.0 ** (exponent - self.bias)
            return 2.0**-self.bias if self.specials == "exponent" else -highest, highest
        if self.kind == "signed":
            return -(1 << self.code_bits - 1), (1 << self.code_bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.code_bits) - 1

    @property
    def least_positive(self) -> float:
        if self.specials == "exponent":
            return float(self.limits[0])
        return 2.0 ** (1 - self.bias - self.mantissa) if self.is_float else 1

    def holds(self, other: Format) -> bool:
        """Whether it has every finite value of the other."""
        (low, high), (other_low, other_high) = self.limits, other.limits
        if not low <= other_low <= other_high <= high:
            return False
        if not self.is_float:
            return not other.is_float
        digits = other.mantissa + 1 if other.is_float else other_high.bit_length()
        return digits <= self.mantissa + 1 and self.least_positive <= other.least_positive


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
FLOAT8_E4M3FN = Format("float8_e4m3fn", "float", 8, 3, "fn")
FLOAT8_E5M2 = Format("float8_e5m2", "float", 8, 2)
FLOAT8_E8M0FNU = Format("float8_e8m0fnu", "float", 8, 0, "exponent")
FLOAT4_E2M1FN = Format("float4_e2m1fn", "float", 8, 1, "none", spare_bits=4)
INT8, INT16, INT32, INT64, INT128 = map(signed, (8, 16, 32, 64, 128))
UINT8, UINT16, UINT32, UINT64 = map(unsigned, (8, 16, 32, 64))
BOOL = Format("bool", "bool", 8)
UINT1 = Format("uint1", "unsigned", 8, spare_bits=7)  # a bool, to round to
MASK = Format("mask", "mask", 1)

FORMATS = {
    entry.name: entry
    for entry in (
        *(FLOAT64, FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3FN, FLOAT8_E5M2),
        *(INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, BOOL),
        Format("float8_e4m3fnuz", "float", 8, 3, "fnuz"),
        Format("float8_e5m2fnuz", "float", 8, 2, "fnuz"),
        FLOAT8_E8M0FNU,
        Format("float6_e2m3fn", "float", 8, 3, "none", spare_bits=2),
        Format("float6_e3m2fn", "float", 8, 2, "none", spare_bits=2),
        FLOAT4_E2M1FN,
        Format("int4", "signed", 8, spare_bits=4),
        Format("uint4", "unsigned", 8, spare_bits=4),
        Format("int2", "signed", 8, spare_bits=6),
        Format("uint2", "unsigned", 8, spare_bits=6),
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


def conversion_arithmetic(x: Format, codes: Format, y: Format, has_steps: bool = False) -> Format:
    """The float type in which `x` is scaled to `y`, perhaps by way of narrower `codes`.

    As in ONNX, float32 will do for an int32 that is only scaled to a type with no more digits.
    """
    if any(entry.bits == 64 for entry in (x, codes, y)):
        return FLOAT64
    if has_steps:
        return arithmetic_for(x, y)
    return FLOAT64 if x.is_wide and codes.is_wide else FLOAT32
