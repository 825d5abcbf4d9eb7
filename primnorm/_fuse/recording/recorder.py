"""The tracer of one call of a fused function.

Whenever NumPy has to see a value, the tape is *flushed*: all lazy arrays that are still in use are
computed, and all writes are made. So nothing that is pending ever depends on what NumPy changes.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from primnorm._args.coerce import Array
from primnorm._call.execution import execute
from primnorm._fuse.log import SMALL, Log
from primnorm._fuse.program import Program, program_for
from primnorm._fuse.recording import calls
from primnorm._fuse.recording.lazy import Lazy, Sharing, base_of
from primnorm._fuse.recording.trees import leaves_of, with_leaves
from primnorm._fuse.views import Viewing, overlaps_itself, reshaping
from primnorm._fusion.array_types import ArrayType, Shape, type_of
from primnorm._fusion.closure import is_immutable
from primnorm._fusion.promotion import is_supported
from primnorm._fusion.tracing import (
    REFUSALS,
    Handler,
    Op,
    Role,
    Tracer,
    Unfused,
    conversion_op,
    input_op,
    remembered,
)
from primnorm._plan import tuning

_ARRAYS = Lazy, np.ndarray


@remembered
def _store_op(target: ArrayType) -> Op:
    """Its arguments are the target and the value."""
    return Op(Role.STORE, "store", target)


@functools.lru_cache(maxsize=tuning.MOST_TRACED_TYPES)
def _conversion_for_write(value: ArrayType, target: ArrayType, base: ArrayType) -> Op | None:
    if not (target.is_fusable and value.is_fusable) or overlaps_itself(base):
        raise Unfused("a write to an array that overlaps itself, or of another dtype")
    if np.broadcast_shapes(value.shape, target.shape) != target.shape:
        raise ValueError
    dense = target.with_dtype(target.dtype)
    return None if value is dense else conversion_op(dense)


def plain(lazy: Lazy) -> Any:
    """What a lazy array that is not pending stands for."""
    array: Any = base_of(lazy)._array
    if lazy._base is not None:
        array = viewed(array, lazy._base._type, lazy._views)
    return array[()] if lazy._is_scalar else array


def viewed(array: Array, kind: ArrayType, views: tuple[Viewing, ...]) -> Array:
    for make, detail in views:
        op = make(detail, kind)
        array, kind = op.detail.of_array(array), op.type
    return array if views else array[...]


def _is_exposed(base: Lazy) -> bool:
    return base._sharing is not None and base._sharing.is_exposed


def _share(base: Lazy) -> Sharing:
    base._may_defer, base._sharing = False, base._sharing or Sharing()
    return base._sharing


def _is_small(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether NumPy is done with an operation before it would have been recorded and grouped."""
    if function is execute or type(args[0] if args else None) in (list, tuple):
        args = args[function is execute]
    arrays = [each for each in args[function is operator.setitem :] if type(each) in _ARRAYS]
    if function is operator.matmul or function is np.matmul:
        return min((each.size for each in arrays), default=0) <= tuning.LARGEST_UNFUSED
    sides = itertools.zip_longest(*(each.shape[::-1] for each in arrays), fillvalue=1)
    return math.prod(map(max, sides)) <= tuning.LARGEST_UNFUSED


class Recorder(Tracer):
    def __init__(self, log: Log | None, may_replay: bool) -> None:
        super().__init__()
        self._may_replay = may_replay  # until the first flush
        self._declines = False  # to start a tape with the operation at hand
        self.log, self.is_open = log, True
        self.inputs: list[Array] = []
        self.flushes = 0
        self._on_tape: list[weakref.ref[Lazy]] = []  # all that have a place
        self._captured: dict[int, Lazy] = {}  # large arrays, by identity, until the next flush
        self._write: tuple[Any, int] | None = None  # that cannot wait: a target, and its value
        self._largest = 0  # bytes of an input
        self._lock = threading.RLock()  # the function may hand its arrays to threads
        self._depth = 0  # of handlers, which may call NumPy's functions on lazy arrays

    # Making lazy arrays.

    def proxy(self, place: int, kind: ArrayType) -> Lazy:
        lazy = Lazy()
        lazy._tracer, lazy._place, lazy._type, lazy._is_scalar = self, place, kind, not kind.shape
        lazy._base = lazy._array = lazy._input = lazy._sharing = None
        lazy._is_pending = lazy._may_defer = True
        self._on_tape.append(weakref.ref(lazy))
        return lazy

    def wrapped(self, array: Array, may_defer: bool) -> Lazy:
        lazy = Lazy()
        lazy._tracer, lazy._type, lazy._array = self, type_of(array), array
        lazy._place = lazy._base = lazy._input = lazy._sharing = None
        lazy._is_scalar = lazy._is_pending = False
        lazy._may_defer = may_defer
        return lazy

    def view(self, lazy: Lazy, viewing: Viewing | None) -> Lazy:
        if lazy._tracer is not self:
            raise Unfused("an array of another call")
        if lazy._is_scalar:
            raise Unfused("a view of a scalar")
        view = Lazy()
        view._tracer, view._place, view._is_scalar, view._base = self, None, False, base_of(lazy)
        view._views = () if lazy._base is None else lazy._views
        view._type = lazy._type
        if viewing:
            view._views, view._type = (
                (*view._views, viewing),
                viewing[0](viewing[1], lazy._type).type,
            )
        return view

    def squeezed(self, result: Lazy, shape: Shape) -> Lazy:
        """A new array, with the values of one that nothing else has."""
        return self.record(reshaping(shape, result._type), result)  # type: ignore[no-any-return]

    def lazy(self, value: Any) -> Lazy:
        """An array, with the values that it has now."""
        if type(value) is Lazy:
            if value._tracer is self and not _is_exposed(base_of(value)):
                return value
            value = np.asarray(value)
        elif type(value) in (list, tuple) and all(map(is_immutable, leaves_of(value))):
            value = np.array(value)
        elif type(value) is not np.ndarray:
            if not isinstance(value, np.generic):
                raise Unfused(f"an operand that is a {type(value).__name__}")
            value = np.array(value)
        if id(value) in self._captured:
            return self._captured[id(value)]
        if is_supported(value.dtype) and not tuning.is_worth_copying(value.nbytes, self._largest):
            return self._holding(value)
        if value.nbytes > tuning.LARGEST_TEMPORARY and not is_supported(value.dtype):
            raise Unfused(f"an array of {value.dtype}")
        return self.wrapped(value.copy("K"), may_defer=False)

    def _holding(self, array: Array) -> Lazy:
        """It may change unseen, so the tape is flushed before the function goes on."""
        if id(array) not in self._captured:
            self._captured[id(array)] = self.wrapped(array, may_defer=False)
        return self._captured[id(array)]

    def computed(self, lazy: Lazy) -> Any:
        if base_of(lazy)._is_pending:
            raise Unfused("a value that has to be checked, but is not computed yet")
        return plain(lazy)

    # The tape.

    def add(self, *node: Any) -> int:
        if self._declines:
            self.numbers.clear()
            raise Unfused(SMALL)
        return super().add(*node)

    def place_of_array(self, value: Any) -> int:
        lazy = self.lazy(value)
        if lazy._base is not None:
            return self._through_views(self.place(lazy._base), lazy._views)
        if lazy._place is None:
            lazy._place = self._input_of(lazy)
        return lazy._place

    def _input_of(self, base: Lazy) -> int:
        if base._input is None:
            assert base._array is not None
            base._input = self.add(input_op(base._type))
            self.inputs.append(base._array)
            self._on_tape.append(weakref.ref(base))
            self._largest = max(self._largest, base._array.nbytes)
        return base._input

    def _through_views(self, place: int, views: tuple[Viewing, ...]) -> int:
        for make, detail in views:
            place = self.add(make(detail, self.type_at(place)), place)
        return place

    def write(self, target: Any, value: Any) -> None:
        if type(target) is np.ndarray:
            target = self._holding(target)
        if type(target) is not Lazy or target._tracer is not self or target._is_scalar:
            raise Unfused(f"a write to a {type(target).__name__} that is not this call's")
        base, kind = base_of(target), target._type
        views = () if target._base is None else target._views
        if type(value) is Lazy and value._base is base and value._views == views:
            return  # as in `x[1:] += y`, which ends by assigning the view to itself
        if base._array is not None and not base._array.flags.writeable:
            raise ValueError
        place = self.place(value)
        if conversion := _conversion_for_write(self.type_at(place), kind, base._type):
            place = self.add(conversion, place)
        if views or not base._may_defer:
            self._write = target, place
            return
        if base._place is None:
            self._on_tape.append(weakref.ref(base))
        base._place, base._is_pending = place, True

    def call(self, handler: Handler, plain: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        with self._lock:
            if not self.is_open:
                return self._in_numpy(plain, args, kwargs)
            if not (self._depth or self.tape or (self._may_replay and not self.flushes)):
                self._declines = _is_small(plain, args)
            self._depth += 1
            try:
                if self._declines and plain is execute:  # its handler would plan the call first
                    raise Unfused(SMALL)
                result, refusal = handler(self, *args, **kwargs), None
            except REFUSALS as error:
                refusal = str(error) if type(error) is Unfused else "these arguments"
            finally:
                self._depth -= 1
                self._declines &= self._depth > 0
            if refusal is None:
                is_due = self._write or self._captured or len(self.tape) > tuning.LONGEST_TAPE
                if is_due and not self._depth:
                    self.flush()
                return result
            if self._depth:  # a flush would move the places that the outer handler holds
                raise Unfused(refusal or "an argument that is not computed yet")
            self.flush()
            if self.log is not None:
                name = calls.name_of(args[0]) if plain is execute else plain.__name__
                self.log.in_numpy(name, refusal)
        return self._in_numpy(plain, args, kwargs, is_small=refusal == SMALL)

    def flush(self) -> None:
        self.flushes += 1
        if self.tape:
            self.run(*self.program())

    def close(self, *program: Any) -> None:
        """With the last `program`, if that is known."""
        with self._lock:
            try:
                self.run(*(program or self.program()))
            finally:
                self.is_open = False

    def program(self) -> tuple[Program | None, list[Lazy]]:
        """That of the tape, if anything is pending; and the lazy arrays that it computes."""
        live = {id(lazy): lazy for each in self._on_tape if (lazy := each()) is not None}
        pending = [lazy for lazy in live.values() if lazy._is_pending]
        stores = [(lazy, lazy._place) for lazy in pending if lazy._array is not None]
        is_entangled = False
        if self._write:
            is_entangled = self._is_entangled(base_of(self._write[0]))
            stores.append(self._write)
        nodes = [(_store_op(t._type), self._target(t), value) for t, value in stores]
        wanted = [lazy for lazy in pending if lazy._array is None]
        if not (wanted or nodes):
            return None, []
        places = tuple([lazy._place for lazy in wanted])
        return program_for((*self.tape, *nodes), places, is_entangled), wanted

    def _target(self, lazy: Lazy) -> int:
        base = base_of(lazy)
        place: Any = base._place if base._array is None else self._input_of(base)
        return place if lazy is base else self._through_views(place, lazy._views)

    def _is_entangled(self, base: Lazy) -> bool:
        """Whether a write to it meets another write, or an input that is not itself."""
        if base._array is None:
            return False
        own = None if base._input is None else base._array
        others = [each for each in self.inputs if each is not own]
        is_twice = len(others) < len(self.inputs) - 1
        overlaps = any(np.may_share_memory(base._array, each) for each in others)
        return base._is_pending or is_twice or overlaps

    def run(self, program: Program | None, wanted: list[Lazy]) -> None:
        if program:
            watch = None if self.log is None else self.log.step
            arrays = program.run(self.inputs, program.packed(self.numbers), watch)
            for lazy, array in zip(wanted, arrays, strict=False):
                lazy._array = array
        for each in self._on_tape:
            if (lazy := each()) is not None:  # type: ignore[assignment]
                lazy._place = lazy._input = None
                lazy._is_pending = False
        self.tape, self.numbers, self.inputs, self._on_tape = [], [], [], []
        self._captured, self._write = {}, None

    # What NumPy does.

    def plain_array(self, lazy: Lazy, dtype: Any, copy: bool | None) -> Any:
        with self._lock:
            if self.is_open and self._depth:
                raise Unfused("an argument that is not computed yet")
            if self.is_open:
                self.flush()
            if self.is_open and self.log is not None:
                self.log.in_numpy("a conversion to a plain array, as for assigning to one")
            array = np.array(own := plain(lazy), dtype, copy=copy)
            if array is own:
                _share(base_of(lazy)).is_exposed = True
            return array

    def _in_numpy(
        self, function: Callable[..., Any], args: Any, kwargs: Any, is_small: bool = False
    ) -> Any:
        """If the operation `is_small` and so is its result, that stays plain and costs no more."""
        given: list[tuple[Any, Any]] = []  # each array, and what the function passed for it
        has_foreign_code = False

        def unwrapped(value: Any) -> Any:
            nonlocal has_foreign_code
            if type(value) is Lazy:
                is_ours = value._tracer is self or not value._tracer.is_open
                given.append((plain(value) if is_ours else np.asarray(value), value))
                return given[-1][0]
            if type(value) is np.ndarray:
                given.append((value, value))
            elif function is not execute and not is_immutable(value):
                has_foreign_code = True
            return value

        args, kwargs = with_leaves((args, kwargs), unwrapped)
        ours = [base_of(v) for _, v in given if type(v) is Lazy and v._tracer is self]
        for base in ours if has_foreign_code else ():
            _share(base).is_exposed = True
        result = function(*args, **kwargs)

        def adopted(value: Any) -> Any:
            if type(value) is np.ndarray:
                stays_plain = has_foreign_code or (
                    is_small and value.size <= tuning.LARGEST_UNFUSED
                )
                return self._adopted(value, given, self.is_open and not stays_plain)
            for base in ours if function is not execute and not is_immutable(value) else ():
                _share(base).is_exposed = True  # such as an iterator, which has a view
            return value

        return with_leaves(result, adopted)

    def _adopted(self, array: Array, given: list[tuple[Any, Any]], may_wrap: bool) -> Any:
        """NumPy's result as a lazy array, so that fusing goes on."""
        for own, passed in given:
            if own is array:
                return passed
        viewed = [
            v for own, v in given if array.base is not None and np.may_share_memory(own, array)
        ]
        sharings = [_share(base_of(v)) for v in viewed if type(v) is Lazy]
        if not (may_wrap and can_wrap(array) and len(sharings) == len(viewed) <= 1):
            for sharing in sharings:
                sharing.is_exposed = True
            return array
        lazy = self.wrapped(array, may_defer=not viewed)
        lazy._sharing = sharings[0] if sharings else None
        return lazy


def can_wrap(array: Array) -> bool:
    return array.dtype.kind in "biufc" or is_supported(array.dtype)
