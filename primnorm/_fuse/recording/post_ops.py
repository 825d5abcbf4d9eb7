"""Records post-ops, casts and quantizing as formulas, with the arithmetic of their own kernels."""

from __future__ import annotations

from typing import Any

import numpy as np

from primnorm._args.coerce import as_axes
from primnorm._args.quant import QuantKind
from primnorm._fuse.recording.shaping import reshaped
from primnorm._fusion.arguments import Fusion
from primnorm._fusion.primitives import PRIMITIVES, TYPES
from primnorm._fusion.promotion import FLOAT32, FLOAT64, INT32, Dtype, is_float, type_name


def _is_plain(quant: QuantKind, codes: Dtype) -> bool:
    """Whether float32 scales lead to or from integers of up to 16 bits, with no special case."""
    is_special = quant.has_zero or quant.has_nan or quant.block_size or isinstance(quant.axis, str)
    has_codes = codes.kind in "iu" and codes.itemsize <= 2 and (quant.dtype or codes) == codes
    return has_codes and quant.fits_float32 and quant.has_reciprocal and not is_special


def are_formulas(fusion: Fusion, named: dict[str, Any], result: Dtype) -> bool:
    operands = [TYPES[type_name(named[name].dtype.type)] for name in fusion.operand_names]
    if fusion.src or any(each.is_integer and each.is_wide for each in operands):
        return False
    if fusion.dst and (named["x"].dtype == FLOAT64 or fusion.dst.axis is not None):
        return False
    is_stored = _is_plain(fusion.dst, result) if fusion.dst else is_float(result)
    return is_stored and all(f"step {kind.formula}" in PRIMITIVES for kind in fusion.post_ops)


def finished(tracer: Any, t: Any, fusion: Fusion, named: dict[str, Any], result: Dtype) -> Any:
    """What an epilogue makes of a value, if its steps `are_formulas`."""
    for number, kind in enumerate(fusion.post_ops):
        operands = map(named.get, fusion.arrays_of(number)[0])
        t = tracer.apply(f"step {kind.formula}", t, *map(float, kind.constants), *operands)
    if not fusion.dst:
        return t if t.dtype == result else tracer.apply(f"cast {type_name(result.type)}", t)
    scale, zero_point = _scales(tracer, t, fusion.dst, "dst", named)
    inverse = tracer.astype(tracer.apply("divide", 1.0, tracer.astype(scale, FLOAT64)), FLOAT32)
    return tracer.apply(
        f"round {type_name(result.type)}", tracer.apply("multiply", t, inverse), zero_point
    )


def _scales(tracer: Any, x: Any, quant: QuantKind, side: str, named: dict[str, Any]) -> list[Any]:
    """The scale and the zero point, which broadcast against `x`."""

    def broadcastable(array: Any) -> Any:
        if array.size == 1 or array.ndim == x.ndim:
            return reshaped(tracer, array, ()) if array.size == 1 and array.ndim else array
        (axis,) = as_axes(quant.axis, x.ndim)  # type: ignore[arg-type]
        return reshaped(tracer, array, (array.size, *[1] * (x.ndim - 1 - axis)))

    return [broadcastable(named[f"{side}_{part}"]) for part in ("scale", "zero_point")]


def converted(tracer: Any, operation: Any, named: dict[str, Any], result: Dtype) -> Any:
    """`cast`, `quantize` or `dequantize`; or None, if the call stays one."""
    x, (_, src, dst, _) = named[operation.names[0]], operation.fusion
    if not operation.keeps_order or operation.saturate or operation.through:
        return None
    if not (quant := src or dst):
        return tracer.apply(f"cast {type_name(result.type)}", x) if x.dtype != np.bool_ else None
    codes, real = (x.dtype, result) if src else (result, x.dtype)
    if not (_is_plain(quant, codes) and is_float(real) and real != FLOAT64):
        return None
    if isinstance(quant.axis, tuple):
        return None
    scale, zero_point = _scales(tracer, x, quant, "src" if src else "dst", named)
    x, scale = tracer.astype(x, INT32 if src else FLOAT32), tracer.astype(scale, FLOAT32)
    if dst:
        return tracer.apply(
            f"round {type_name(result.type)}", tracer.apply("divide", x, scale), zero_point
        )
    distance = tracer.apply("subtract", x, tracer.astype(zero_point, INT32))
    return tracer.astype(tracer.apply("multiply", tracer.astype(distance, FLOAT32), scale), result)
