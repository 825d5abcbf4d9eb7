"""Memory as a plan sees it, over named axes, and the loop nests that cover it."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from primnorm._plan.sizes import Size, same
from primnorm._simd.formats import Format
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.spec import Access, Record, Slack

T = TypeVar("T")

Nest = Mapping[str, Size]  # the sizes of nested loops by their axes, the outermost first

MOST_RAGGED_AXES = 8


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """An operand: where it starts, and its byte strides. It is constant along any other axis."""

    address: Size
    stored: Format
    strides: Mapping[str, Size]  # operands with this very mapping share registers for it
    loaded: Format | None = None  # if not `stored`
    slack: Slack = "none"
    access: Access | None = None  # if not what the strides suggest
    streams: Size | None = None  # whether stores bypass the cache; None compiles no such stores
    # In a `Lookahead`: whether to prefetch it. Such a view has no say in the loops.
    prefetches: Size | None = None
    extent: tuple[Size, Size] = 0, 0  # of the array; none for our own buffers
    step: int = 1  # elements from one to the next, if its access is "stepped"
    is_scratch: bool = False  # it holds one tile, not the whole array

    @property
    def in_registers(self) -> Format:
        return self.loaded or self.stored

    def stride(self, axis: str | None) -> Size:
        return self.strides.get(axis, 0) if axis else 0

    def varies_along(self, axis: str) -> bool:
        return not same(self.stride(axis), 0)

    def but(self, **changes: Any) -> View:
        changed = object.__new__(View)  # much quicker than `dataclasses.replace`
        vars(changed).update(vars(self), **changes)
        return changed

    def at(self, indices: Mapping[str, Size]) -> View:
        """Starting at these indices."""
        address = self.address
        for axis, index in indices.items():
            address += index * self.stride(axis)
        return self if address is self.address else self.but(address=address)

    def split(self, axis: str, outer: str, inner: str, inner_size: Size) -> View:
        if axis not in self.strides:
            return self
        stride = self.strides[axis]
        return self.but(strides={**self.strides, outer: stride * inner_size, inner: stride})


def rebuilt(record: T, fields: Mapping[str, Any]) -> T:
    """A record of the same class, with these fields."""
    copy = object.__new__(type(record))
    vars(copy).update(fields)
    return copy


def map_views(value: T, change: Callable[[View], View]) -> T:
    """A view, or a record or tuple with every view in it changed."""
    if isinstance(value, View):
        return change(value)  # type: ignore[return-value]
    if isinstance(value, Record):
        return rebuilt(value, {name: map_views(v, change) for name, v in vars(value).items()})
    if type(value) is tuple:
        return tuple(map_views(item, change) for item in value)  # type: ignore[return-value, attr-defined]
    return value


def lookahead_of(views: Iterable[View], condition: Size, ahead: Size = 0) -> Lookahead:
    """Prefetch what lies so many bytes further on in these arrays, if the condition holds.

    Scratch is in cache anyway, and what is streamed must not be.
    """

    def later(view: View) -> View:
        is_on = condition if view.streams is None else condition & (view.streams == 0)
        return view.but(address=view.address + ahead, prefetches=is_on, streams=None, loaded=None)

    return Lookahead(operands=tuple(later(view) for view in views if not view.is_scratch))


def views_in(value: Any) -> Iterator[View]:
    """Those of a record or tuple that the loops must suit."""
    if isinstance(value, View):
        if value.prefetches is None:
            yield value
    elif isinstance(value, Record) or type(value) is tuple:
        for item in vars(value).values() if isinstance(value, Record) else value:
            yield from views_in(item)


def volume(nest: Nest, axes: Iterable[str] | None = None) -> Size:
    return math.prod(nest.values() if axes is None else (nest[axis] for axis in axes))


def merged(
    nest: Nest, views: Collection[View], role: Callable[[str], Any] = lambda axis: None
) -> dict[str, Size]:
    """Without axes of one element, and with neighbours of one `role` joined where they can be.

    A joined axis takes the inner one's name, so views need no change.
    """
    joined: dict[str, Size] = {}
    outer = None
    for axis, size in nest.items():
        if same(size, 1):
            continue
        if (
            outer is not None
            and role(outer) == role(axis)
            and all(same(view.stride(outer), view.stride(axis) * size) for view in views)
        ):
            size = size * joined.pop(outer)
        joined[outer := axis] = size
    return joined


def innermost(axes: Sequence[str], count: int) -> list[str | None]:
    """Levels for a kernel: the last so many axes, after a None for each that is lacking."""
    return [*[None] * count, *axes][-count:]


def dense_strides(nest: Nest, itemsize: Size) -> dict[str, Size]:
    strides = {}
    for axis in reversed(list(nest)):
        strides[axis] = itemsize
        itemsize = itemsize * nest[axis]
    return strides


def all_pieces(cuts: Sequence[Sequence[T]]) -> Iterator[tuple[T, ...]]:
    """Each choice of one piece of every axis. There are twice as many for each ragged axis."""
    if (ragged := sum(len(pieces) > 1 for pieces in cuts)) > MOST_RAGGED_AXES:
        raise ValueError(
            f"at most {MOST_RAGGED_AXES} axes may end in a short block; {ragged} of them do"
        )
    return itertools.product(*cuts)
