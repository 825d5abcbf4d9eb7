"""The values within tuples, lists, dicts and slices."""

from __future__ import annotations

import copy
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_DEEPEST = 16  # a container may hold itself
_DICTS = dict, OrderedDict, defaultdict


def _items(value: Any) -> Any:
    """None for a leaf."""
    kind = type(value)
    if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return value
    if kind in _DICTS:
        return value.values()
    return (value.start, value.stop, value.step) if kind is slice else None


def leaves_of(value: Any, depth: int = 0) -> Iterator[Any]:
    if depth > _DEEPEST or (items := _items(value)) is None:
        yield value
    else:
        for item in items:
            yield from leaves_of(item, depth + 1)


def with_leaves(
    value: Any,
    change: Callable[[Any], Any],
    in_place: bool = False,
    replaced: Mapping[int, Any] | None = None,
    depth: int = 0,
) -> Any:
    """A container in which nothing changes stays the same object; `in_place`, so does any list or
    dict. Containers whose identities are in `replaced` become its values."""
    if replaced and id(value) in replaced:
        return replaced[id(value)]
    if depth > _DEEPEST or (items := _items(value)) is None:
        return change(value)
    changed, kind = (
        [with_leaves(item, change, in_place, replaced, depth + 1) for item in items],
        type(value),
    )
    if all(map(operator.is_, changed, items)):
        return value
    if kind in _DICTS:
        result = value if in_place else copy.copy(value)
        result.update(zip(list(value), changed, strict=True))
        return result
    if kind is list and in_place:
        value[:] = changed
        return value
    if kind is slice:
        return slice(*changed)
    return kind(changed) if kind is tuple or kind is list else kind._make(changed)
