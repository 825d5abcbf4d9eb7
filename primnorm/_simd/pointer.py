"""Where an operand is at one place in a kernel's loops. Its loads and stores also convert."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

from primnorm import dispatch
from primnorm._simd import memory
from primnorm._simd.control import advance, choose, rejoined, stack_buffer
from primnorm._simd.convert import decode, encode, piece_to_load, raw_type
from primnorm._simd.formats import INT64, MASK, Format
from primnorm._simd.shuffles import concatenate, pieces
from primnorm._simd.spans import Span
from primnorm._simd.spec import CACHE_LINE, KernelSpec, OperandSpec
from primnorm._simd.vector import (
    Traced,
    Vector,
    builder,
    constant,
    from_lanes,
    index,
    iota,
    minimum,
)
from primnorm.dispatch import Capability

# A number to the kernel that gets it, and a `Vector` without lanes to an inline function.
Scalar = Any

MOST_SINGLE_LANES = 8  # of a strided vector, up to which each is loaded or stored on its own


def argument(place: int) -> Vector:
    """A word of the kernel's args, loaded once, at its entry."""
    function = builder().function
    loaded = vars(function).setdefault("loaded_args", {})
    # Kernels unroll themselves. This stops LLVM from doing it again, which slows short rows.
    function.attributes.add("optsize")
    if place not in loaded:
        with builder().goto_entry_block():
            address = advance(memory.as_address(Vector(function.args[-1], INT64)), 8 * place)
            loaded[place] = memory.load(address, INT64, unchanging=True)
    return loaded[place]


@dataclass
class Pointer(Traced):
    spec: KernelSpec
    operand: OperandSpec
    address: Any
    held: Vector | None = None  # its bits, if they are the same for all vectors and loaded already

    @property
    def stored(self) -> Format:
        return self.operand.stored

    @property
    def loaded(self) -> Format:
        return self.operand.loaded

    @property
    def pixel(self) -> int:
        """Its bytes, where it is dense."""
        return self._raw.size * self.spec.row.channels

    def but(self, **changes: Any) -> Pointer:
        """The same place, with other knowledge of the operand."""
        return replace(self, operand=self.operand._replace(**changes), held=None)

    def holding(self) -> Pointer:
        """LLVM would leave the load of a constant in a loop that has branches."""
        if self.operand.access not in ("uniform", "repeated"):
            return self
        raw = self._load_constant(unchanging=True)
        return replace(self, held=raw if raw.lanes else raw.tile(self.spec.row.width))

    @property
    def scalar(self) -> Scalar:
        """The one element here, which the kernel must not write."""
        assert self.operand.access != "spread", "it differs between the pixels of a vector"
        raw = (
            memory.load(self.address, self._raw, unchanging=True)
            if self.held is None
            else self.held.lane(0)
        )
        value = self._converted(raw)
        return value if value.is_float else index(value)

    def stride(self, level: int) -> Vector:
        """In bytes. The level after the last is that of a pixel's channels."""
        if level == self.spec.kernel.levels - 1 and self.operand.access == "dense":
            return index(self.stored.size * self.spec.row.channels)
        if level == self.spec.kernel.hoisting_level and self.operand.is_hoisted:
            return index(0)
        return index(0) if self.operand.strides is None else argument(self.operand.strides + level)

    def moved(self, level: int, count: Any) -> Pointer:
        return self + self.stride(level) * count

    def __add__(self, offset: Any) -> Pointer:
        """Move by bytes."""
        return replace(self, address=advance(self.address, offset), held=None)

    def __getitem__(self, at: Span) -> Vector:
        return self._converted(self.load_raw(at))

    def __setitem__(self, at: Span, value: Vector) -> None:
        self.store_raw(
            at, encode(value.tile(at.width * self.spec.row.channels), self.operand.stored)
        )

    def reload(self, at: Span) -> Vector:
        """Load from an operand that this kernel also writes."""
        return self._converted(self.load_raw(at, unchanging=False))

    def addresses(self, at: Span, element: Format) -> Vector:
        """Of the lanes, as integers."""
        (between, within), channels = self._strides, self.spec.row.channels
        pixel = iota(element, lanes := at.width * channels, channels)
        offsets = pixel * between + (iota(element, lanes) - pixel * channels) * within
        return offsets + (memory.as_number(self.address) + at.start * between)  # type: ignore[no-any-return]

    def gather(self, elements: Vector, group: int = 1) -> Vector:
        """The elements at these distances from here. Each `group` of them is consecutive."""
        return self._converted(memory.gather(self.address, self._raw, elements, group))

    def scatter_add(self, elements: Vector, values: Vector) -> None:
        memory.scatter_add(self.address, elements, values)

    @property
    def pixels_to_line(self) -> Vector:
        """Before the next cache line starts, where it is dense."""
        return (-memory.as_number(self.address) & CACHE_LINE - 1) // self.pixel  # type: ignore[no-any-return]

    @property
    def is_prefetched(self) -> Vector:
        place = self.operand.prefetch_range
        return constant(0, MASK) if place is None else argument(place + 1) != 0

    def load_raw(self, at: Span, unchanging: bool = True) -> Vector:
        """The lanes' bits; those that do not exist are unspecified."""
        access, channels = self.operand.access, self.spec.row.channels
        if access in ("uniform", "repeated"):
            is_held = unchanging and self.held is not None
            raw: Any = self.held if is_held else self._load_constant(unchanging)
            return raw.tile(at.width * channels)  # type: ignore[no-any-return]
        if access in ("spread", "stepped"):
            load = self._load_spread if access == "spread" else self._load_stepped
            return at.branch(lambda: load(at), lambda: self._load_strided(at))  # type: ignore[no-any-return]
        if access != "any":
            return self._load_dense(at) if access == "dense" else self._load_strided(at)

        def not_dense() -> Vector:
            return choose(
                self._strides[0] == 0,
                lambda: memory.load(self.address, self._raw).tile(at.width),
                lambda: self._load_strided(at),
            )

        return choose(self.is_dense, lambda: self._load_dense(at), not_dense)

    def store_raw(self, at: Span, raw: Vector) -> None:
        access = self.operand.access
        if access == "any":
            choose(
                self.is_dense, lambda: self._store_dense(at, raw), lambda: self._scatter(at, raw)
            )
        elif access == "dense":
            self._store_dense(at, raw)
        elif access == "stepped" and (self.operand.step < 0 or dispatch.has(Capability.BYTE_MASKS)):
            at.branch(lambda: self._store_stepped(at, raw), lambda: self._scatter(at, raw))
        elif access in ("strided", "spread", "stepped"):
            self._scatter(at, raw)
        else:  # nothing varies along the vectors: a reduction's result, or a loop of one pixel
            memory.store(
                self.address, raw.part(0, self.spec.row.channels if access == "repeated" else 1)
            )

    @property
    def _raw(self) -> Any:
        return raw_type(self.operand.stored)

    @property
    def _strides(self) -> tuple[Vector, Vector]:
        return self.stride(self.spec.kernel.levels - 1), self.stride(self.spec.kernel.levels)

    @property
    def _packed_strides(self) -> tuple[int, int]:
        return self.pixel, self._raw.size

    @property
    def is_dense(self) -> Scalar:
        return self._strides[0] == self._raw.size

    def _converted(self, raw: Vector) -> Vector:
        return rejoined([decode(part, self.stored).astype(self.loaded) for part in pieces(raw)])

    def _load_constant(self, unchanging: bool) -> Vector:
        lanes = self.spec.row.channels if self.operand.access == "repeated" else 0
        return memory.load(self.address, self._raw, lanes, unchanging)

    def _load_dense(self, at: Span) -> Vector:
        channels = self.spec.row.channels
        address = advance(self.address, at.start * self.pixel)
        lanes = at.width * channels
        if self.operand.slack != "none":
            return memory.load(address, self._raw, lanes)
        return at.branch(  # type: ignore[no-any-return]
            lambda: memory.load_in_pieces(
                address, self._raw, lanes, piece_to_load(self.stored, lanes)
            ),
            lambda: memory.load_first(address, self._raw, lanes, at.left * channels),
        )

    def _load_spread(self, at: Span) -> Vector:
        channels, address = self.spec.row.channels, advance(self.address, at.start * self._raw.size)
        values, lanes = memory.load(address, self._raw, at.width), at.width * channels
        piece = lanes & -lanes
        starts = range(0, lanes, piece)
        return rejoined(
            [values.shuffle([(s + i) // channels for i in range(piece)]) for s in starts]
        )

    def _load_stepped(self, at: Span) -> Vector:
        """With the gaps, but nothing beyond the last element."""
        step, width, size = self.operand.step, at.width, self._raw.size
        first = advance(self.address, at.start * (step * size))
        if step < 0:
            backwards = memory.load(advance(first, (1 - width) * size), self._raw, width)
            return backwards.shuffle(range(width)[::-1])
        last = (width - 1) * (step - 1)  # where the last load starts
        starts = [*range(0, (step - 1) * width, width), last]
        loaded = concatenate(
            [memory.load(advance(first, s * size), self._raw, width) for s in starts]
        )
        places = range(0, width * step, step)
        return loaded.shuffle([p if p < (step - 1) * width else p + step - 1 for p in places])

    def _store_stepped(self, at: Span, raw: Vector) -> None:
        step, width, size = self.operand.step, at.width, self._raw.size
        first = advance(self.address, at.start * (step * size))
        if step < 0:
            memory.store(advance(first, (1 - width) * size), raw.shuffle(range(width)[::-1]))
            return
        for start in range(0, width * step, width):
            places = range(start, start + width)
            is_own = from_lanes([constant(place % step == 0, MASK) for place in places])
            spaced = raw.shuffle([place // step for place in places])
            memory.store_where(advance(first, start * size), spaced, is_own)

    def _load_strided(self, at: Span) -> Vector:
        size, channels = self._raw.size, self.spec.row.channels
        if self._goes_lane_by_lane(at):
            return from_lanes([memory.load(lane, self._raw) for lane in self._lane_addresses(at)])
        buffer = stack_buffer(at.width * channels * size)
        memory.store(buffer, constant(0, self._raw, at.width * channels))
        source = advance(self.address, at.start * self._strides[0])
        strides = [self._packed_strides, self._strides]
        memory.copy_groups(buffer, source, at.count, size, channels, strides)
        return memory.load(buffer, self._raw, at.width * channels)

    def _goes_lane_by_lane(self, at: Span) -> bool:
        """That is more code than a loop through the stack, but spares a stall."""
        is_narrow = self.spec.row.channels == 1 and at.width <= MOST_SINGLE_LANES
        return is_narrow and self.operand.access == "strided"

    def _lane_addresses(self, at: Span) -> list[Any]:
        """Lanes that do not exist get the address of the last that does."""
        pixels = (at.start + minimum(at.count - 1, lane) for lane in range(at.width))
        return [advance(self.address, pixel * self._strides[0]) for pixel in pixels]

    def _scatter(self, at: Span, raw: Vector) -> None:
        if self._goes_lane_by_lane(at):
            for lane, address in reversed(list(enumerate(self._lane_addresses(at)))):
                memory.store(address, raw.lane(lane))
            return
        target = advance(self.address, at.start * self._strides[0])
        strides = [self._strides, self._packed_strides]
        size, channels = self._raw.size, self.spec.row.channels
        memory.copy_groups(target, memory.spill(raw), at.count, size, channels, strides)

    def _store_dense(self, at: Span, raw: Vector) -> None:
        address = advance(self.address, at.start * self.pixel)
        parts = pieces(raw)
        may_stream = self.operand.stream_mask is not None and memory.can_stream(parts[0])

        def misfit(length: Any) -> Vector:
            return (
                (memory.as_number(address) | length) & argument(self.operand.stream_mask or 0)
            ) != 0

        def all_lanes() -> None:
            if may_stream:
                memory.store_or_stream(address, parts, misfit(0))
            else:
                memory.store_all(address, parts)

        def first_lanes() -> None:
            length = index(at.left * self.pixel)
            plainly = functools.partial(
                memory.store_first, address, parts, at.left * self.spec.row.channels
            )
            if may_stream:
                choose(
                    misfit(length),
                    plainly,
                    lambda: memory.stream_first(address, parts, length),
                    False,
                )
            else:
                plainly()

        if self.operand.slack == "write":
            all_lanes()
        else:
            at.branch(all_lanes, first_lanes)
