"""What makes a public function of one that describes a call.

The first call with some options is described in Python, and executed. A later one is a single
native step, which looks its raw arguments up: see `_runtime/repeating.py`.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from primnorm._call.execution import execute
from primnorm._call.host import builtin, host_address
from primnorm._call.operation import Call
from primnorm._plan import tuning
from primnorm._runtime import repeating
from primnorm._runtime.default_arithmetic import DefaultArithmetic, has_default_modes

F = TypeVar("F", bound=Callable[..., Any])

public_functions: set[Callable[..., Any]] = set()


class _Native:
    """The native code that repeats calls. It is compiled only once there is a program."""

    __slots__ = "host", "repeat"

    def __init__(self) -> None:
        self.host = 0
        self.repeat: Callable[..., Any] = lambda *_: None

    def key_and_objects(self, args: Any, kwargs: Any, is_exact: bool) -> Any:
        if not self.host:
            self.host = host_address()
            self.repeat = builtin(repeating.repeat)
        return builtin(repeating.key_and_objects)(self.host, args, kwargs, is_exact)


native = _Native()


def public(describe: F) -> F:
    """`describe` has the function's signature and docstring, and returns a `Call`.

    It may look at any option, but must pass each array on as it is.
    """
    known: dict[bytes, tuple[Any, ...]] = {}
    find = known.get

    @functools.wraps(describe)
    def function(*args: Any, **kwargs: Any) -> Any:
        result = native.repeat(native.host, find, args, kwargs, False)
        if result is None:
            result = execute(*(call := _described(describe, args, kwargs)))
            _remember(known, call, args, kwargs)
        return result

    if function.__module__.startswith("primnorm._"):
        function.__module__ = "primnorm"
    public_functions.add(function)
    return function  # type: ignore[return-value]


def described(function: Any, /, *args: Any, **kwargs: Any) -> Call:
    """The operation and arrays of a call of a public function, which is not executed."""
    return _described(function.__wrapped__, args, kwargs)


def _described(describe: Callable[..., Call], args: Any, kwargs: Any) -> Call:
    if has_default_modes():
        return describe(*args, **kwargs)
    with DefaultArithmetic():  # or a subnormal option would equal 0
        return describe(*args, **kwargs)


def _remember(known: dict[bytes, Any], call: Call, args: Any, kwargs: Any) -> None:
    operation, arrays = call
    if not operation.programs:
        return
    if not (found := native.key_and_objects(args, kwargs, False)):
        return
    key, *objects = found
    numbers = {id(each): n for n, each in enumerate(objects) if type(each) is np.ndarray}
    passed_on = Counter(numbers[id(array)] for array in arrays if id(array) in numbers)
    if repeating.arrays_in(key) - passed_on:
        return  # an array's values went into the operation, as those of a scale do
    if not set(map(type, arrays)) <= {np.ndarray, type(None)}:
        return  # a list or a tensor has to be converted in each call
    if len(known) >= tuning.MOST_KNOWN_CALLS:
        known.clear()
    template = tuple(numbers.get(id(array), array) for array in arrays)
    held = [each for each in objects if id(each) not in numbers]  # so that their addresses last
    known[key] = operation, operation.finish, template, (), held
