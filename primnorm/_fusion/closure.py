"""Shows from its bytecode that a function depends on its arguments alone, and affects only those.

Such a function is *closed*. All that it can reach is immutable, or a pure function of NumPy, of
primnorm or of Python, or closed in turn. That holds while the names by which it does stay bound.
"""

from __future__ import annotations

import dis
import functools
import math
import operator
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from primnorm._call.public import public_functions
from primnorm._fusion.steps import Step

_LIBRARIES = "numpy", "numpy.linalg", "scipy", "scipy.special", "math", "primnorm", "primnorm.post"
_IMMUTABLE = type(None), bool, int, float, str, bytes, range, type(...)

_BUILTINS = """abs all any bool dict divmod enumerate float int isinstance len list map
    max min pow range reversed round slice sorted str sum tuple zip ValueError TypeError""".split()

# Attributes, whether of a library, an array or a container. None leads to I/O, state or chance.
_ATTRIBUTES = """linalg special post pi e inf nan newaxis ndarray generic dtype finfo
    iinfo eps tiny bool bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16
    float32 float64 intp type shape ndim size itemsize nbytes kind T mT astype copy fill
    item flatten ravel reshape transpose swapaxes moveaxis squeeze expand_dims flip
    broadcast_to split array_split concatenate stack where clip round around nan_to_num
    sum mean var std min max amin amax any all argmin argmax norm nansum nanmean nanvar
    nanstd nanmin nanmax reduce dot einsum cumsum take take_along_axis array asarray
    arange linspace eye tri triu tril zeros ones full empty outer zeros_like ones_like
    full_like empty_like copyto erf expit prod append extend items keys values get Quant
    Layout dx dweight dbias""".split()

_UNBOUND = object()
_WRITES = "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "DELETE_DEREF"
_ESCAPES = *_WRITES, "IMPORT_NAME", "LOAD_BUILD_CLASS", "LOAD_NAME", "LOAD_SUPER_ATTR"


class Wrapper:
    """A callable that does what its `__wrapped__` function does."""

    __wrapped__: Callable[..., Any]


class _Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    escapes: bool


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType, outer: tuple[str, ...]) -> _Names:
    """In some code and the functions within it. The `outer` variables outlast a call."""
    found: dict[str, set[str]] = {"LOAD_GLOBAL": set(), "LOAD_ATTR": set()}
    escapes = False
    for each in dis.get_instructions(code):
        name = each.opname.replace("LOAD_METHOD", "LOAD_ATTR")
        escapes |= name in _ESCAPES or (name == "STORE_DEREF" and each.argval in outer)
        if name in found:
            found[name].add(each.argval)
    inner = [_names_in(each, outer) for each in code.co_consts if isinstance(each, CodeType)]
    return _Names(
        frozenset(found["LOAD_GLOBAL"]).union(*(each.globals for each in inner)),
        frozenset(found["LOAD_ATTR"]).union(*(each.attributes for each in inner)),
        escapes or any(each.escapes for each in inner),
    )


@functools.cache
def _pure_attributes() -> frozenset[str]:
    ufuncs = [name for name, value in vars(np).items() if isinstance(value, np.ufunc)]
    ours = [each.__name__ for each in public_functions] + sys.modules["primnorm.post"].__all__
    return frozenset([*_ATTRIBUTES, *ufuncs, *ours, *(n for n in vars(math) if n[0] != "_")])


def is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_immutable, value))
    if isinstance(value, type):
        return issubclass(value, np.generic) or value in _IMMUTABLE
    return type(value) in _IMMUTABLE or (
        issubclass(type(value), np.dtype | np.generic) and type(value) is not np.void
    )


def _is_pure(value: Any) -> bool:
    """Whether it is a library's function or class by one of the names that are known to be."""
    name = getattr(value, "__name__", None) if callable(value) else None
    if not isinstance(name, str) or name not in _pure_attributes():
        return type(value) is Step and not value._operands
    if isinstance(value, np.ufunc):  # which has no module in older versions
        return any(getattr(sys.modules.get(each), name, None) is value for each in _LIBRARIES)
    home = getattr(value, "__module__", None) or ""
    return home.partition(".")[0] in _LIBRARIES


class Closure:
    """What a function reaches beyond its arguments."""

    def __init__(self, function: Any) -> None:
        # Each is a getter without arguments, and the object that it gave.
        self.bindings: list[tuple[Callable[[], Any], Any]] = []
        self._seen: set[int] = set()
        self._modules: list[ModuleType] = []
        self._attributes: set[str] = set()
        self.is_closed = self._admits(function) and self._admits_attributes()
        self._getters = [getter for getter, _ in self.bindings]
        self._values = [value for _, value in self.bindings]

    def holds(self) -> bool:
        """Whether all names are still bound as they were."""
        try:
            return all(map(operator.is_, map(operator.call, self._getters), self._values))
        except ValueError:  # a variable has been deleted
            return False

    def _read(self, getter: Callable[..., Any], *arguments: Any) -> Any:
        bound = functools.partial(getter, *arguments)
        self.bindings.append((bound, value := bound()))
        return value

    def _admits(self, value: Any) -> bool:
        if id(value) in self._seen or is_immutable(value) or _is_pure(value):
            return True
        self._seen.add(id(value))
        if type(value) is ModuleType:
            self._modules.append(value)
            return value.__name__ in _LIBRARIES
        if issubclass(type(value), Wrapper):
            return self._admits(value.__wrapped__)
        if type(value) is functools.partial:
            return not value.keywords and all(map(self._admits, (value.func, *value.args)))
        return type(value) is FunctionType and self._admits_function(value)

    def _admits_function(self, function: FunctionType) -> bool:
        code = self._read(getattr, function, "__code__")
        names = _names_in(code, code.co_freevars)
        self._attributes |= names.attributes
        if names.escapes or not names.attributes <= _pure_attributes():
            return False
        reached = [*(self._read(getattr, function, "__defaults__") or ())]
        keywords = self._read(getattr, function, "__kwdefaults__") if code.co_kwonlyargcount else {}
        reached += [self._read(keywords.get, name) for name in keywords or ()]
        for name in names.globals:
            if (value := self._read(function.__globals__.get, name, _UNBOUND)) is not _UNBOUND:
                reached.append(value)
            elif name not in _BUILTINS:
                return False
        try:
            reached += [self._read(getattr, c, "cell_contents") for c in function.__closure__ or ()]
        except ValueError:  # a variable that has no value yet
            return False
        return all(map(self._admits, reached))

    def _admits_attributes(self) -> bool:
        """Any module may reach any of the code, so each name is looked up in each."""
        for module in self._modules:  # which grows meanwhile
            for name in self._attributes & vars(module).keys():
                value = self._read(vars(module).get, name)
                if type(value) is FunctionType and not _is_pure(value):  # someone has replaced it
                    return False
                if not self._admits(value):
                    return False
        return True
