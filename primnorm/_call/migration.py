"""Gives the arguments of a stored prepared call the meaning that they had when it was stored."""

from __future__ import annotations

from typing import Any

import numpy as np

from primnorm._args.coerce import as_array, as_format
from primnorm._args.quant import Quant


def from_version_3(function: str, stored: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(stored)
    if (mask := stored.get("mask")) is not None and as_array(mask, "mask").dtype.kind in "iu":
        arguments["mask"] = as_array(mask, "mask").astype(np.float64)  # it was added
    if stored.get("min_count") == 1:  # which was the default
        del arguments["min_count"]
    if function in ("calibrate", "dynamic_quantize"):
        arguments["skip_nan"] = True
    for name, quant in stored.items():
        if not isinstance(quant, Quant) or quant.dtype is None:
            continue
        is_read = name == "src_quant" or function == "dequantize"
        codes = as_format(quant.dtype)
        if is_read or stored.get("dtype") is not None:  # then its own dtype had no say
            arguments[name] = Quant(quant.scale, quant.zero_point, quant.axis, quant.block_size)
        elif function == "quantize" and codes.is_integer and codes.spare_bits:
            arguments["dtype"] = "int8"  # which held them
    return arguments
