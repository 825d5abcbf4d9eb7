"""A call's arguments, with lazy arrays in place of its arrays."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from primnorm._args.coerce import Array
from primnorm._fuse.recording.lazy import Lazy
from primnorm._fuse.recording.recorder import Recorder, can_wrap, plain
from primnorm._fuse.recording.trees import with_leaves
from primnorm._fusion.closure import is_immutable

_MOST_ITEMS = 4096  # of a container that is looked into
_DEEPEST = 8


class Arguments:
    """A function that is not closed might reach a list or dict in other ways too. It gets those as
    they are, and their arrays count as captured. A closed one gets copies, with lazy arrays."""

    def __init__(self, recorder: Recorder, args: Any, kwargs: Any, is_closed: bool) -> None:
        self._recorder = recorder
        self.lazies: dict[int, Lazy] = {}  # by the identity of their arrays
        self._copies: dict[int, tuple[Any, Any]] = {}  # of lists and dicts, with the originals
        self.is_closed = is_closed and all(map(_is_plain, (*args, *kwargs.values())))
        self.args = [*map(self._wrapped, args)]
        self.kwargs = {name: self._wrapped(value) for name, value in kwargs.items()}
        if self.is_closed and not _are_apart([each._array for each in self.lazies.values()]):
            for each in self.lazies.values():
                each._may_defer = False

    def _wrapped(self, value: Any) -> Any:
        kind = type(value)
        if kind is Lazy and not value._tracer.is_open:  # one that an earlier call has kept
            return self._wrapped(plain(value))
        if kind is np.ndarray and can_wrap(value):
            if id(value) not in self.lazies:
                self.lazies[id(value)] = self._recorder.wrapped(value, may_defer=self.is_closed)
            return self.lazies[id(value)]
        if _is_tuple(value) and len(value) <= _MOST_ITEMS:
            items = [*map(self._wrapped, value)]
            is_same = all(map(operator.is_, items, value))
            return value if is_same else getattr(kind, "_make", tuple)(items)
        if not (self.is_closed and (kind is list or kind is dict)):
            return value
        if id(value) not in self._copies:
            items = [*map(self._wrapped, value.values() if kind is dict else value)]
            copy = dict(zip(value, items, strict=True)) if kind is dict else items
            self._copies[id(value)] = copy, value
        return self._copies[id(value)][0]

    @property
    def lists(self) -> set[int]:
        """The identities of the copies."""
        return {id(copy) for copy, _ in self._copies.values()}

    @property
    def are_as_given(self) -> bool:
        """Whether the function has been given only plain values, and has changed no container."""
        return self.is_closed and all(
            len(copy) == len(original) and all(map(self._stands_for, copy, original))
            for copy, original in self._copies.values()
        )

    def _stands_for(self, wrapped: Any, original: Any) -> bool:
        if type(wrapped) is type(original) is tuple:
            return len(wrapped) == len(original) and all(map(self._stands_for, wrapped, original))
        return wrapped is self._wrapped(original)

    def restored(self, result: Any) -> Any:
        """After the last flush: the result, the copied containers and what `self` has been given,
        as plain values."""
        originals = {id(copy): original for copy, original in self._copies.values()}
        arrays: dict[int, Any] = {}

        def unwrapped(value: Any) -> Any:
            if type(value) is not Lazy:
                unwrap_attributes(value)
            if type(value) is not Lazy or value._tracer is not self._recorder:
                return value
            if id(value) not in arrays:
                arrays[id(value)] = value, plain(value)
            return arrays[id(value)][1]

        def unwrap_attributes(holder: Any) -> None:
            if type(attributes := getattr(holder, "__dict__", None)) is dict:
                for name, value in [*attributes.items()][:_MOST_ITEMS]:
                    if type(value) is Lazy:
                        attributes[name] = unwrapped(value)

        if self.args and not self.is_closed and type(self.args[0]) is not Lazy:
            unwrap_attributes(self.args[0])  # of a method's `self`
        if not originals:
            return with_leaves(result, unwrapped, in_place=True)
        for copy, original in self._copies.values():
            keys = list(copy) if type(copy) is dict else None
            items = with_leaves(
                [*(copy.values() if keys is not None else copy)], unwrapped, True, originals
            )
            if keys is None:
                original[:] = items
                continue
            if keys != list(original):
                original.clear()
            original.update(zip(keys, items, strict=True))
        return with_leaves(result, unwrapped, True, originals)


def _is_tuple(value: Any) -> bool:
    return type(value) is tuple or (issubclass(type(value), tuple) and hasattr(value, "_make"))


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether it holds only arrays, and values that lead to no other memory and no other code."""
    kind = type(value)
    if kind is np.ndarray:
        return can_wrap(value)
    if not (kind is tuple or kind is list or kind is dict):
        return is_immutable(value) or (kind is Lazy and not value._tracer.is_open)
    if depth > _DEEPEST or len(value) > _MOST_ITEMS:
        return False
    has_plain_keys = kind is not dict or all(map(is_immutable, value))
    items = value.values() if kind is dict else value
    return has_plain_keys and all(_is_plain(item, depth + 1) for item in items)


def _are_apart(arrays: list[Any]) -> bool:
    """By their owners, if those tell; else by their ranges of addresses."""
    owners: list[Array] = [each if each.base is None else each.base for each in arrays]
    are_owners = all(type(each) is np.ndarray and each.flags.owndata for each in owners)
    if are_owners and len(set(map(id, owners))) == len(owners):
        return True
    return all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(map(byte_bounds, arrays))))
