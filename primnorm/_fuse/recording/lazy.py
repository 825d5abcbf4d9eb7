"""What a fused function gets in place of an array."""

from __future__ import annotations

import copy
import dis
import math
import operator
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from primnorm._args.coerce import Array
from primnorm._call.execution import execute
from primnorm._fuse.recording import calls, reductions, shaping
from primnorm._fuse.views import Viewing
from primnorm._fusion.tracing import FUNCTIONS, Proxy, clip, method, round_, unfused

_PASSED_ON = "__dlpack__", "__dlpack_device__", "__array_namespace__"


class Sharing:
    """Stands for memory that several arrays view. It is *exposed* once the function has a plain
    array of it, through which it may change unseen."""

    is_exposed = False


def _array_method(handler: Any, name: str) -> Any:
    return method(handler, _calling(name))


def _calling(name: str) -> Any:
    def call(array: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, name)(*args, **kwargs)

    call.__name__ = name
    return call


class Lazy(Proxy):
    """An array or NumPy scalar that may not have been computed yet, or a view of such an array.

    If it outlasts its call, it passes everything on to its array.
    """

    __slots__ = "_array", "_base", "_input", "_is_pending", "_may_defer", "_sharing", "_views"

    _base: Lazy | None  # of a view; all below `_views` is then that one's
    _views: tuple[Viewing, ...]
    _array: Array | None
    _is_pending: bool  # its value is that at its place on the tape, and not that of its array
    _input: int | None  # the place of its array on the tape
    _may_defer: bool  # whether nothing but its views can see that a write has not been made yet
    _sharing: Sharing | None

    _functions = FUNCTIONS | shaping.FUNCTIONS | reductions.FUNCTIONS | {np.matmul: calls.matmul}

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` leads the function into the same branches."""
        return self._type.dtype.type if self._is_scalar else np.ndarray

    shape = property(lambda self: self._type.shape)
    dtype = property(lambda self: self._type.dtype)
    ndim = property(lambda self: len(self._type.shape))
    size = property(lambda self: self._type.size)
    itemsize = property(lambda self: self._type.dtype.itemsize)
    nbytes = property(lambda self: self._type.nbytes)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    def __len__(self) -> int:
        return self._type.shape[0] if self._type.shape else self._length()  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> None:
        is_row = type(key) is int and type(value) is Lazy and value._base is not None
        if is_row and not value._is_scalar and value._base is base_of(self):
            # Compiled code takes us for a list, and swaps two rows as if they were no views.
            caller = sys._getframe(1)
            if dis.opname[caller.f_code.co_code[caller.f_lasti]] != "STORE_SUBSCR":
                raise TypeError("shuffling would lose rows of a fused array; pass np.asarray(x)")
        self._set_item(key, value)

    _length = unfused(len)
    __getitem__ = method(shaping.get_item, operator.getitem)
    _set_item = method(shaping.set_item, operator.setitem)
    __matmul__ = method(calls.matmul, operator.matmul)

    __bool__, __float__, __int__, __complex__ = map(unfused, (bool, float, int, complex))
    __index__, __round__, __hash__ = map(unfused, (operator.index, round, hash))
    __floor__, __ceil__, __trunc__ = map(unfused, (math.floor, math.ceil, math.trunc))
    __repr__, __str__, __format__ = map(unfused, (repr, str, format))
    __contains__, __divmod__ = unfused(operator.contains), unfused(divmod)
    __rdivmod__ = unfused(lambda right, left: divmod(left, right))
    __copy__, __deepcopy__ = unfused(copy.copy), unfused(copy.deepcopy)
    __reduce_ex__ = unfused(_calling("__reduce_ex__"))

    transpose = _array_method(shaping.transpose, "transpose")
    swapaxes = _array_method(shaping.FUNCTIONS[np.swapaxes], "swapaxes")
    reshape = _array_method(shaping.reshape, "reshape")
    squeeze = _array_method(shaping.FUNCTIONS[np.squeeze], "squeeze")
    ravel, flatten = (
        _array_method(shaping.ravel, "ravel"),
        _array_method(shaping.flatten, "flatten"),
    )
    astype, copy = _array_method(shaping.astype, "astype"), _array_method(shaping.copy, "copy")
    fill = _array_method(shaping.fill, "fill")
    clip, round = _array_method(clip, "clip"), _array_method(round_, "round")
    sum, mean, var, std, min, max, any, all, argmin, argmax = (
        _array_method(reductions.FUNCTIONS[getattr(np, name)], name)
        for name in ["sum", "mean", "var", "std", "min", "max", "any", "all", "argmin", "argmax"]
    )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in _PASSED_ON:  # NumPy probes for its protocols
            raise AttributeError(name)
        if callable(getattr(self.__class__, name)):
            return unfused(_calling(name)).__get__(self)
        return unfused(getattr)(self, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self._tracer.plain_array(self, dtype, copy)

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(self.__array__())

    def _record_call(self, operation: Any, arrays: tuple[Any, ...]) -> Any:
        """For one of primnorm's functions."""
        return self._tracer.call(calls.record, execute, (operation, arrays), {})


def base_of(lazy: Lazy) -> Lazy:
    return lazy if lazy._base is None else lazy._base
