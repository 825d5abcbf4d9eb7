"""Turns what callers pass into arrays and plain Python values, or says why it cannot."""

from __future__ import annotations

import math
import numbers
import operator
import reprlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primnorm._runtime.default_arithmetic import DefaultArithmetic, has_default_modes
from primnorm._simd.formats import FORMATS, Format, format_of, named_dtype

Array = NDArray[Any]
Axis = int | Sequence[int]

_UNREADABLE = ValueError, TypeError, RuntimeError, BufferError, OverflowError
_MOST_AXES = 64  # NumPy's
NOTHING = np.dtype([])  # an array of it has a shape, and takes no memory


def brief(value: Any) -> str:
    """A value for an error message, however large it is."""
    if getattr(value, "ndim", 0) and hasattr(value, "shape"):
        return f"an array of shape {tuple(value.shape)}"
    return _BRIEF.repr(value)


_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80


def as_array(value: Any, name: str) -> Array:
    """A plain ndarray that shares the value's memory where it has any."""
    if type(value) is np.ndarray:
        return value
    if is_tensor(value):
        return _from_tensor(sys.modules["torch"], value, name)
    _refuse_masks(value, name)
    try:
        if hasattr(value, "__dask_graph__"):  # its `__array__` would drop a mask
            value = value.compute()
        has_numpy_protocol = hasattr(value, "__array__") or hasattr(value, "__array_interface__")
        if hasattr(value, "__dlpack__") and not has_numpy_protocol:
            return np.from_dlpack(value)
        array = np.asanyarray(value)
    except _UNREADABLE as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{name} cannot be read as an array: {error}") from None
    _refuse_masks(array, name)  # which the value's `__array__` may have given
    return np.asarray(array)


def _refuse_masks(value: Any, name: str, depth: int = 0) -> None:
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; pass {name}.filled(...), with NaN for skip_nan")
    if not isinstance(value, list | tuple) or depth > _MOST_AXES:
        return
    if not set(map(type, value)) <= {float, int, np.ndarray}:
        for item in value:
            is_foreign = hasattr(item, "__array__") and not isinstance(item, np.generic)
            _refuse_masks(as_array(item, name) if is_foreign else item, name, depth + 1)


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def mark_written(out: Any) -> None:
    """Tell autograd that a tensor has changed, so that no backward pass uses it unawares."""
    if is_tensor(out) and not out.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(out)


def has_memory(tensor: Any) -> bool:
    """Whether its storage holds all of a dense tensor. Sharding, for one, resizes that to 0."""
    spanned = tensor.numel()
    if spanned and not tensor.is_contiguous():
        spanned = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    needed = (tensor.storage_offset() + spanned) * tensor.element_size()
    return not spanned or bool(needed <= tensor.untyped_storage().nbytes())


def _from_tensor(torch: Any, tensor: Any, name: str) -> Array:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError(f"{name} must be a dense, unquantized CPU tensor; got {tensor.type()}")
    if not has_memory(tensor):
        raise ValueError(f"{name} is a tensor whose storage has been freed or shrunk")
    tensor, type_name = (
        tensor.detach().resolve_conj().resolve_neg(),
        str(tensor.dtype).removeprefix("torch."),
    )
    if type_name.startswith(("bfloat16", "float8")):  # `numpy()` refuses these
        bits = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.uint8)
        return bits.numpy().view(named_dtype(type_name))  # type: ignore[no-any-return]
    return tensor.numpy()  # type: ignore[no-any-return]


def is_real(dtype: np.dtype[Any]) -> bool:
    is_from_ml_dtypes = dtype.type.__module__ == "ml_dtypes" and "complex" not in dtype.name
    return dtype.kind in "fiub" or is_from_ml_dtypes


def as_stored(value: Any, name: str) -> Array:
    """An array of real numbers in any format that the kernels read."""
    array = as_array(value, name)
    return array if format_of(array.dtype) else as_real(array, name)


def as_real(value: Any, name: str) -> Array:
    """An array of real numbers in a format that norms and pools read."""
    array = as_array(value, name)
    if (stored := format_of(array.dtype)) and not stored.is_for_quantization:
        return array
    if not is_real(array.dtype):
        raise TypeError(f"{name} must hold real numbers; got dtype {array.dtype}")
    with DefaultArithmetic():
        return array.astype(np.float64 if array.itemsize > 4 else np.float32)


def as_bytes(value: Any, name: str) -> Array:
    """An array of uint8, from one or from a bytes object."""
    array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else as_array(value, name)
    if array.dtype != np.uint8:
        raise TypeError(f"{name} must be bytes or an array of uint8; got dtype {array.dtype}")
    return array


def shape_only(shape: Any, name: str, expected: str = "a shape") -> Array:
    """An array that takes no memory, so that a plan sees a shape as it sees an input's."""
    sizes = as_ints(shape, name)
    try:
        return np.empty(sizes, NOTHING)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be {expected}; got {sizes}") from None


def shape_of_x(shape: tuple[Any, ...]) -> Array:
    """For a backward pass that is given only that."""
    return shape_only(shape, "x, as a shape,", "an array or its shape")


def as_array_or_shape(x: Any) -> Array:
    if isinstance(x, tuple):
        return shape_of_x(x)
    return x if getattr(x, "dtype", None) is NOTHING else as_real(x, "x")


def as_out(value: Any, name: str = "out") -> Array:
    if type(value) is np.ndarray and value.flags.writeable:
        return value
    if not (isinstance(value, np.ndarray) or hasattr(value, "__dlpack__")):
        raise TypeError(f"{name} must be an array or a tensor; got {type(value).__name__}")
    if is_tensor(value):
        _check_writable(sys.modules["torch"], value, name)
    array = as_array(value, name)
    if not (isinstance(value, np.ndarray) or is_tensor(value)):
        array = _own_memory(value, array, name)
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only; it must be writeable")
    return array


def _check_writable(torch: Any, tensor: Any, name: str) -> None:
    if tensor.is_neg() or tensor.is_conj():
        raise ValueError(f"{name} is a lazily negated or conjugated tensor, which cannot be filled")
    is_recorded = tensor.requires_grad and torch.is_grad_enabled()
    if is_recorded or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(
            f"{name} requires a gradient, but autograd cannot follow a write to it;"
            f" use primnorm.torch, or pass {name}.detach()"
        )


def _own_memory(value: Any, converted: Array, name: str) -> Array:
    """`__array__` may copy. DLPack does not, but may fail to say that writing is allowed."""
    try:
        shared = np.from_dlpack(value)
    except (*_UNREADABLE, AttributeError):  # for one, it lacks most of the small floats
        try:
            return np.asarray(value, copy=False)
        except _UNREADABLE as error:
            raise TypeError(f"{name} does not share its memory: {error}") from None
    return converted if np.may_share_memory(shared, converted) else shared


def as_dtype(value: Any, name: str = "dtype") -> np.dtype[Any]:
    if isinstance(value, np.dtype):
        return value
    try:
        if type(value) is type:
            return np.dtype(value)
        value = str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value
        return named_dtype(value) if isinstance(value, str) else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise _not_a_format(value, name) from None


def as_format(value: Any, name: str = "dtype") -> Format:
    """A type that kernels compute with."""
    if value is None or not (stored := format_of(as_dtype(value, name))):
        raise _not_a_format(value, name)
    return stored.native


def _not_a_format(value: Any, name: str) -> TypeError:
    return TypeError(f"{name} must be one of {', '.join(FORMATS)}; got {brief(value)}")


def dtype_key(value: Any, name: str = "dtype") -> Any:
    """A dtype argument in a form that can key a plan. A type or name is read when that is made."""
    is_plain = value is None or type(value) is type or type(value) is str
    return value if is_plain else as_dtype(value, name)


_AXIS_BY_NAME = (
    ". Axes go by number: xarray's x.get_axis_num(names) gives those of named dimensions,"
    " and letters such as 'hwc' go in layout=, where a function has it"
)


def as_int(value: Any, name: str) -> int:
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    hint = _AXIS_BY_NAME if isinstance(value, str) and name in ("axis", "axes") else ""
    raise TypeError(f"{name} must be an integer; got {brief(value)}{hint}")


def as_ints(value: Any, name: str, depth: int = 1) -> Any:
    """An int, or tuples of them that nest up to this `depth`."""
    if type(value) is int:
        return value
    if not (
        isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim)
    ):
        return as_int(value, name)
    if not depth:
        raise TypeError(f"{name} must hold integers, but has {brief(value)} in place of one")
    if len(value[: _MOST_AXES + 1]) > _MOST_AXES:
        raise ValueError(f"{name} has more entries than any array has axes; got {brief(value)}")
    return tuple([item if type(item) is int else as_ints(item, name, depth - 1) for item in value])


def as_float(value: Any, name: str, infinite: bool = False) -> float:
    """One real number, which is not NaN, and is finite unless allowed otherwise."""
    if type(value) is not float and not has_default_modes():
        with DefaultArithmetic():  # or a subnormal would become 0 as it is widened
            return as_float(value, name, infinite)
    if isinstance(value, range) and value[1:]:  # which may be too long to become an array
        raise TypeError(f"{name} must be one number; got {brief(value)}")
    if not isinstance(value, numbers.Real):
        value = as_real(value, name) if value is not None else np.empty(0)
        if value.size != 1:
            raise TypeError(f"{name} must be one number; got {value.size} of them")
        value = value.item()
    try:
        number = float(value)
    except OverflowError:
        number = math.nan
    if math.isnan(number) or (math.isinf(number) and not infinite):
        raise ValueError(f"{name} must be a {'' if infinite else 'finite '}number; got {number}")
    return number


def as_flag(value: Any, name: str) -> bool:
    if isinstance(value, bool | np.bool_) or (
        isinstance(value, numbers.Integral) and value in (0, 1)
    ):
        return bool(value)
    raise TypeError(f"{name} must be True or False; got {brief(value)}")


def as_axes(axis: int | tuple[Any, ...], ndim: int, name: str = "axis") -> tuple[int, ...]:
    """Non-negative axes, in the order given."""
    given = axis if isinstance(axis, tuple) else (axis,)
    for each in given:
        if not -ndim <= as_int(each, name) < ndim:
            raise np.exceptions.AxisError(each, ndim, name)
    axes = tuple(each % ndim for each in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{name} must name each axis once; got {axis}")
    return axes
