"""The types of argument by which native code can know a repeated call. Others go through Python."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from primnorm._runtime.repeating import FLOAT, FLOAT32, IDENTITY, INTEGER, LIST, PARTS, TUPLE

T = TypeVar("T", bound=type)

KEY_PARTS = "_key_parts"

# Beside these: arrays, None, bools, ints, floats, strings, tuples, types and dtypes.
ENCODINGS: dict[type, int] = {
    list: LIST,
    frozenset: IDENTITY,
    np.float32: FLOAT32,
    np.float64: FLOAT,
    **dict.fromkeys((np.int8, np.uint8, np.int32, np.int64), INTEGER),
}


def keyed(kind: T) -> T:
    """For a named tuple; or a class whose `_key_parts` are all that a call reads of it."""
    ENCODINGS[kind] = TUPLE if issubclass(kind, tuple) else PARTS
    return kind
