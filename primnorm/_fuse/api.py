"""`fuse`."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import numpy as np

from primnorm._args.coerce import brief
from primnorm._call.explanation import Explanation
from primnorm._call.operation import Call
from primnorm._call.prepared import Composite
from primnorm._call.public import native
from primnorm._fuse.log import Log
from primnorm._fuse.recording.arguments import Arguments
from primnorm._fuse.recording.lazy import Lazy
from primnorm._fuse.recording.recorder import Recorder
from primnorm._fuse.recording.trees import leaves_of, with_leaves
from primnorm._fuse.replay import NONE, Replay, replay_of
from primnorm._fusion.closure import Closure, Wrapper
from primnorm._plan import tuning

F = TypeVar("F", bound=Callable[..., Any])


class Fused(Wrapper, Composite):
    """What `fuse` returns."""

    __module__ = "primnorm"

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._closure: Closure | None = None
        self._replays: dict[bytes, Replay | None] = {}
        self._find = self._replays.get

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = native.repeat(native.host, self._find, args, kwargs, True)
        if result is None:
            return self._call(args, kwargs)
        return None if result is NONE else result

    def _call(self, args: Any, kwargs: Any, log: Log | None = None) -> Any:
        function, values = self.__wrapped__, (*args, *kwargs.values())
        if not (closure := self._closure) or not closure.holds():
            self._replays.clear()
            closure = self._closure = Closure(function)
        found = closure.is_closed and native.key_and_objects(args, kwargs, True)
        if found and not log and (replay := self._replays.get(found[0])):
            return replay.run(found[1:])
        if not found and (reason := _reason_not_to_record(values)):
            if log:
                log.in_numpy("the whole call", reason)
            return function(*args, **kwargs)
        recorder = Recorder(log, may_replay=bool(found))
        arguments = Arguments(recorder, args, kwargs, closure.is_closed)
        try:
            result = function(*arguments.args, **arguments.kwargs)
        except BaseException:
            recorder.close()
            arguments.restored(None)
            raise
        program, wanted = recorder.program()
        if found and program and not recorder.flushes and self._has_met(found[0]):
            key, *objects = found
            if arguments.are_as_given:
                self._replays[key] = replay_of(
                    recorder, program, wanted, result, objects, arguments.lists, closure
                )
        recorder.close(program, wanted)
        return arguments.restored(result)

    def _has_met(self, key: bytes) -> bool:
        """A call with a new number, such as an optimizer's step, may never come again."""
        if key in self._replays:
            return True
        if len(self._replays) >= tuning.MOST_KNOWN_CALLS:
            self._replays.clear()
        self._replays[key] = None
        return False

    def rehearse(self, args: Any, kwargs: Any) -> tuple[Explanation, list[Call]]:
        log, copies = Log(), dict[int, Any]()

        def copied(value: Any) -> Any:
            if type(value) is not np.ndarray:
                return value
            return copies.setdefault(id(value), _copy_with_strides(value))

        args, kwargs = with_leaves((args, kwargs), copied)
        self._call(args, kwargs, log)
        return log.explanation(getattr(self, "__name__", "fused")), log.calls

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By its name, if it has taken that of its function."""
        found: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "?").split("."):
            found = getattr(found, part, None)
        return self.__qualname__ if found is self else (fuse, (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"fuse({self.__wrapped__!r})"


def _reason_not_to_record(values: tuple[Any, ...]) -> str | None:
    is_small = True
    for value in values:
        if (kind := type(value)) is Lazy and value._tracer.is_open:
            return "the fused function that it is called in"
        if kind is np.ndarray or kind is Lazy:
            is_small = is_small and value.size <= tuning.LARGEST_UNRECORDED
        elif is_small and (kind is list or kind is dict or isinstance(value, tuple)):
            sizes = (each.size for each in leaves_of(value) if type(each) in (np.ndarray, Lazy))
            is_small = max(sizes, default=0) <= tuning.LARGEST_UNRECORDED
    return "its small arguments" if is_small else None


def _copy_with_strides(array: Any) -> Any:
    """Kernels depend on them."""
    if not array.size or array.dtype.hasobject:
        return array.copy()
    low, high = np.lib.array_utils.byte_bounds(array)
    start = array.__array_interface__["data"][0] - low
    copy = np.ndarray(
        array.shape, array.dtype, np.empty(high - low, np.uint8), start, array.strides
    )
    copy[...] = array
    copy.flags.writeable = array.flags.writeable
    return copy


def fuse(function: F) -> F:
    """Run a function of NumPy arrays in fewer passes over memory, on primnorm's kernels.

    The result does what the function does. Elementwise operations, reductions, views, writes and
    primnorm's forward functions are fused. All else runs in NumPy, and fusing goes on after it.

    Parameters
    ----------
    function : callable
        Within a call, it must change an argument only through that argument or its views.

    Returns
    -------
    callable
        Safe from many threads, and usable as a method. `explain` lists its passes.

    Examples
    --------
    >>> @pn.fuse
    ... def block_end(x, branch, weight):
    ...     h = x + branch
    ...     return pn.rms_norm(h, weight, eps=0), h
    >>> block_end(np.float32([1, 2]), np.float32([2, 1]), np.float32([1, 5]))
    (array([1., 5.], dtype=float32), array([3., 3.], dtype=float32))
    """
    if not callable(function):
        raise TypeError(f"function must be callable; got {brief(function)}")
    kinds = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if isinstance(function, Fused) or any(is_kind(function) for is_kind in kinds):
        return function  # a generator does its work after its call has returned
    return Fused(function)  # type: ignore[return-value]


fuse.__module__ = "primnorm"
