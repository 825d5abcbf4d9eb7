"""Loads and stores of raw bits. None touches a byte outside the elements that it is asked for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

from primnorm import dispatch
from primnorm._simd.control import (
    BYTE_POINTER,
    advance,
    choose,
    loop,
    no_instruction,
    rejoined,
    stack_buffer,
    when,
)
from primnorm._simd.formats import INT32, INT64, UINT8, Format, signed
from primnorm._simd.shuffles import concatenate, split
from primnorm._simd.spec import CACHE_LINE
from primnorm._simd.vector import (
    I32,
    Vector,
    builder,
    call,
    constant,
    from_lanes,
    index,
    iota,
    ir_type,
    minimum,
    where,
)
from primnorm.dispatch import Capability

Parts = Sequence[Vector]  # the `pieces` of a vector, taken apart before any branch

_STREAM_PIECE = 16  # bytes: as much alignment as NumPy's own arrays have


def load(address: Any, element: Format, lanes: int = 0, unchanging: bool = False) -> Vector:
    """`unchanging` promises that the kernel never writes there, so the load may leave its loop."""
    value = builder().load(_typed(address, ir_type(element, lanes)), align=1)
    if unchanging:
        value.set_metadata("invariant.load", builder().module.add_metadata([]))
    return Vector(value, element)


def load_in_pieces(address: Any, element: Format, lanes: int, longest: int) -> Vector:
    """In the vector's own `pieces`, which may cross a branch, by loads of the `longest` lanes."""
    piece = lanes & -lanes if lanes % 4 == 0 else lanes
    step = min(piece, longest)
    loads = [load(advance(address, i * element.size), element, step) for i in range(0, lanes, step)]
    count = piece // step
    return rejoined([concatenate(loads[i : i + count]) for i in range(0, len(loads), count)])


def store(address: Any, vector: Vector) -> None:
    if vector.lanes == 1:  # as a scalar, so that LLVM makes no one-lane shuffle of it either
        vector = vector.lane(0)
    builder().store(vector.value, _typed(address, vector.value.type), align=1)


def load_first(address: Any, element: Format, lanes: int, count: Vector) -> Vector:
    """The first `count` lanes, and zeros after them."""
    size = element.size
    _announce(address, lanes * size, count * size)
    if size >= 4 or dispatch.has(Capability.BYTE_MASKS):
        return _masked_load(address, element, lanes, count)
    # Smaller elements have no masked load: take whole 32-bit words, then the last bytes.
    length, words = count * size, math.ceil(lanes * size / 4)
    whole = _masked_load(address, INT32, words, length >> 2)

    def with_last_bytes() -> Vector:
        rest, start = length & 3, advance(address, length & ~3)
        word = constant(0, INT32)
        for offset in (index(0), rest >> 1, rest - 1):
            word |= load(advance(start, offset), UINT8).astype(INT32) << offset * 8
        return where(iota(INT32, words) == length >> 2, word, whole)

    return choose((length & 3) == 0, lambda: whole, with_last_bytes).view(element).part(0, lanes)


def _announce(address: Any, most: int, size: Vector) -> None:
    """So many bytes of a masked load or store, which a Zen's own prefetcher would not notice."""
    prefetch(address)
    for line in range(CACHE_LINE, most, CACHE_LINE):
        prefetch(advance(address, minimum(size - 1, line)))


def store_all(address: Any, parts: Parts) -> None:
    for number, part in enumerate(parts):
        store(advance(address, number * _size(part)), part)


def store_where(address: Any, vector: Vector, mask: Vector) -> None:
    pointer, name = _typed(address, vector.value.type), f"llvm.masked.store.{vector.suffix}.p0"
    call(name, ir.VoidType(), vector.value, pointer, I32(1), mask.value)


def store_first(address: Any, parts: Parts, count: Vector) -> None:
    """Store the first `count` lanes, fewer than all."""
    if dispatch.has(Capability.BYTE_MASKS):
        # If LLVM 22 knows that one lane is left, it stores it without narrowing it first.
        count = opaque(index(count))
        _announce(address, len(parts) * _size(parts[0]), count * parts[0].element.size)
        for number, part in enumerate(parts):
            mask = first_lanes(part.lanes, count - number * part.lanes)
            store_where(advance(address, number * _size(part)), part, mask)
        return
    # Older masked stores are slow or absent: copy from the stack in pieces of falling size.
    size, buffer = parts[0].element.size, spill(*parts)
    length = count * size
    for bit in reversed(range((len(parts) * parts[0].lanes - 1).bit_length())):
        piece = size << bit
        with when((length & piece) != 0):
            offset = length & -2 * piece
            store(advance(address, offset), load(advance(buffer, offset), UINT8, piece))


def _size(vector: Vector) -> int:
    return vector.lanes * vector.element.size


def can_stream(vector: Vector) -> bool:
    return _size(vector) % _STREAM_PIECE == 0


def store_or_stream(address: Any, parts: Parts, misfit: Vector) -> None:
    """Store around the cache unless `misfit`; the address is then a multiple of 16.

    Pieces of 32 bytes are a sixth faster, but must be aligned to that.
    """
    parts, size = [part.view(INT64) for part in parts], _size(parts[0])

    def plainly() -> None:
        store_all(address, parts)

    def streamed(first: int, step: int) -> None:
        borders = [0, *range(first, size // 8, step), size // 8]
        for number, part in enumerate(parts):
            for start, stop in itertools.pairwise(borders):
                place = advance(address, number * size + 8 * start)
                _stream_piece(place, part.part(start, stop - start))

    def streamed_widely() -> None:
        is_aligned = (as_number(address) & _STREAM_PIECE) == 0
        choose(is_aligned, lambda: streamed(4, 4), lambda: streamed(2, 4))

    is_wide = dispatch.has(Capability.AVX) and size >= 32
    choose(misfit, plainly, streamed_widely if is_wide else lambda: streamed(2, 2))


def stream_first(address: Any, parts: Parts, length: Vector) -> None:
    """Stream the first `length` bytes, a multiple of 16."""
    buffer = spill(*parts)
    with loop(length >> 4) as piece:
        offset = piece * _STREAM_PIECE
        _stream_piece(advance(address, offset), load(advance(buffer, offset), INT64, 2))


def prefetch(address: Any) -> None:
    """A hint, which never faults: it may point anywhere."""
    call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


def copy_ends(target: Any, source: Any, length: Vector, piece: int) -> None:
    """Copy from `piece` bytes to twice as many, as two pieces that may overlap."""
    for offset in (0, length - piece):
        store(advance(target, offset), load(advance(source, offset), UINT8, piece))


def copy_short(target: Any, source: Any, length: Vector, piece: int = 16) -> None:
    """Copy from 2 to `2 * piece` bytes."""
    if piece == 2:
        copy_ends(target, source, length, piece)
    else:
        choose(
            length >= piece,
            lambda: copy_ends(target, source, length, piece),
            lambda: copy_short(target, source, length, piece // 2),
            False,
        )


def copy_groups(
    target: Any, source: Any, count: Any, size: int, channels: int, strides: list[tuple[Any, Any]]
) -> None:
    """Copy `count` groups of `channels` elements of `size` bytes.

    `strides` has the distances between groups and within one, for the target and for the source.
    """
    with loop(count) as group, loop(channels) as lane:
        to, origin = (group * between + lane * within for between, within in strides)
        store(advance(target, to), load(advance(source, origin), signed(8 * size)))


def gather(address: Any, element: Format, elements: Vector, group: int = 1) -> Vector:
    """The elements at these distances from `address`. Each `group` of them is consecutive."""
    group &= -group  # a power of two is one load
    starts = list(_each_lane(elements))[::group]
    places = [advance(address, index(start) * element.size) for start in starts]
    if group == 1:
        return from_lanes([load(place, element) for place in places])
    return concatenate([load(place, element, group) for place in places])


def scatter_add(address: Any, elements: Vector, values: Vector) -> None:
    """Add each value to the element at its distance, in lane order; distances may repeat."""
    for distance, value in zip(_each_lane(elements), _each_lane(values), strict=True):
        target = advance(address, index(distance) * value.element.size)
        store(target, load(target, value.element) + value)


def _each_lane(vector: Vector) -> Iterator[Vector]:
    """Through the stack: a load costs less than extracting a lane, which LLVM would prefer."""
    buffer, element = pin(vector), vector.element
    for lane in range(vector.lanes):
        yield load(advance(buffer, lane * element.size), element)


def pin(vector: Vector) -> Any:
    """Spill a vector so that LLVM can neither see through that, nor compute it any later."""
    buffer = spill(vector)
    nothing = ir.FunctionType(ir.VoidType(), [buffer.type])
    builder().asm(nothing, "", "r", [buffer], side_effect=True)  # that might change the buffer
    return buffer


def kept_constant(number: float, like: Vector) -> Vector:
    """For a long formula: a constant that stays in a register, or else on the stack.

    LLVM would fetch one that it knows anew for each use, by two instructions.
    """
    lanes = math.gcd(like.lanes, dispatch.target().register // like.element.size)
    if not like.lanes or lanes < 2:
        return constant(number, like.element, like.lanes)
    kept = vars(builder().function).setdefault("kept_constants", {})
    if (key := (float(number).hex(), like.element, lanes)) not in kept:
        with builder().goto_entry_block():
            kept[key] = load(pin(constant(number, like.element, lanes)), like.element, lanes)
    return kept[key].tile(like.lanes)  # type: ignore[no-any-return]


def spill(*parts: Vector) -> Any:
    buffer = stack_buffer(sum(map(_size, parts)))
    store_all(buffer, parts)
    return buffer


def first_lanes(lanes: int, count: Vector) -> Vector:
    return iota(INT32, lanes) < count.astype(INT32)


def as_address(number: Vector) -> Any:
    return builder().inttoptr(number.value, BYTE_POINTER)


def as_number(address: Any) -> Vector:
    return Vector(builder().ptrtoint(address, ir_type(INT64)), INT64)


def _typed(address: Any, kind: Any) -> Any:
    return builder().bitcast(address, kind.as_pointer())


def _masked_load(address: Any, element: Format, lanes: int, count: Vector) -> Vector:
    zeros = constant(0, element, lanes)
    if dispatch.has_mask_registers():
        # LLVM 22 drops the mask of a load whose other lanes it knows to be 0. So hide the zeros,
        # and the count too, or a later `where` with the same mask would bring them back.
        zeros = opaque(index(0)).astype(signed(element.bits)).tile(lanes).view(element)
        count = opaque(index(count))
    kind, mask = zeros.value.type, first_lanes(lanes, count)
    name = f"llvm.masked.load.{zeros.suffix}.p0"
    return Vector(call(name, kind, _typed(address, kind), I32(1), mask.value, zeros.value), element)


def opaque(number: Vector, is_pinned: bool = False) -> Vector:
    """The same integer, of which LLVM knows nothing. If it `is_pinned`, it is computed here."""
    kind = ir.FunctionType(ir_type(INT64), [ir_type(INT64)])
    return Vector(no_instruction(kind, "=r,0", [number.value], is_pinned), INT64)


def _stream_piece(address: Any, piece: Vector) -> None:
    stored = builder().store(piece.value, _typed(address, piece.value.type), align=8 * piece.lanes)
    stored.set_metadata("nontemporal", builder().module.add_metadata([I32(1)]))


def unfolded(loaded: Vector) -> Vector:
    """Or LLVM would make a masked load of it, which has to wait for its mask."""
    if not dispatch.has(Capability.BYTE_MASKS) or _size(loaded) % CACHE_LINE:
        return loaded
    registers = split(loaded, CACHE_LINE // loaded.element.size)
    kind = ir.FunctionType(registers[0].value.type, [registers[0].value.type])
    hidden = (no_instruction(kind, "=v,0", [each.value], False) for each in registers)
    return rejoined([Vector(each, loaded.element) for each in hidden])
