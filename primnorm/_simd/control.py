"""Branches, short loops and stack buffers, for `@inline` functions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from primnorm._runtime.float_modes import emit_may_have_overflowed
from primnorm._simd.formats import INT64, MASK
from primnorm._simd.shuffles import concatenate, pieces
from primnorm._simd.vector import Vector, builder, index

BYTE_POINTER = ir.IntType(8).as_pointer()

State = tuple[Vector, ...]


def rejoined(parts: Sequence[Vector]) -> Vector:
    """From its `pieces`, which arithmetic then takes as they are, in whichever branch it is."""
    whole = concatenate(parts)
    if len(parts) > 1:
        whole.value.pieces = list(parts)
    return whole


def choose(
    condition: Vector, usual: Callable[[], Any], otherwise: Callable[[], Any], likely: bool = True
) -> Any:
    """Branch at run time. The two sides return vectors of one type, or nothing."""
    sides = []
    with builder().if_else(condition.value, likely=likely or None) as branches:
        for branch, side in zip(branches, (usual, otherwise), strict=True):
            with branch:
                result = side()
                sides.append(([] if result is None else pieces(result), builder().block))
    (first, _), merged = sides[0], []
    for number, piece in enumerate(first):
        merged.append(Vector(builder().phi(piece.value.type), piece.element))
        for own, block in sides:
            merged[-1].value.add_incoming(own[number].value, block)
    return rejoined(merged) if merged else None


def no_instruction(kind: Any, constraints: str, operands: list[Any], is_pinned: bool) -> Any:
    """Empty assembly, which LLVM cannot see through. Loads may still leave a loop that has it."""
    assembly = builder().asm(kind, "", constraints, operands, side_effect=is_pinned)
    set.update(assembly.attributes, ("nounwind", "willreturn"))  # llvmlite lacks the second
    return assembly


def unspeculated(rare: Callable[[], Vector]) -> Vector:
    """For a side of `choose` that is so short that LLVM would rather compute it than branch."""
    no_instruction(ir.FunctionType(ir.VoidType(), []), "", [], is_pinned=True)
    return rare()


def when(condition: Vector, likely: bool | None = None) -> Any:
    """A context whose code runs only if `condition` holds."""
    return builder().if_then(condition.value, likely)


def may_have_overflowed() -> Vector:
    """False only if no float has overflowed on this thread in the current phase."""
    return Vector(emit_may_have_overflowed(builder()), MASK)


@contextlib.contextmanager
def loop(count: Any) -> Iterator[Vector]:
    """A context whose code runs `count` times; LLVM is told to leave it as small as it is."""
    with cgutils.for_range(builder(), index(count).value) as turn:
        yield Vector(turn.index, INT64)
        body = builder().block
    module = builder().module
    hints = [module.add_metadata(["llvm.loop.unroll.disable"])]
    hints.append(module.add_metadata(["llvm.loop.isvectorized", ir.IntType(32)(1)]))
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = (identity, *hints)
    body.terminator.set_metadata("llvm.loop", identity)


def carry(
    start: Any, stop: Any, step: Any, state: State, body: Callable[[Vector, State], State]
) -> State:
    """Loop over a range at run time. `body` gets the index and the state, and returns the next."""
    places = [[cgutils.alloca_once_value(builder(), p.value) for p in pieces(v)] for v in state]

    def current() -> State:
        return tuple(
            rejoined([Vector(builder().load(place), vector.element) for place in own])
            for own, vector in zip(places, state, strict=True)
        )

    with cgutils.for_range_slice(builder(), *(index(n).value for n in (start, stop, step))) as (
        i,
        _,
    ):
        for own, vector in zip(places, body(Vector(i, INT64), current()), strict=True):
            for place, piece in zip(own, pieces(vector), strict=True):
                builder().store(piece.value, place)
    return current()


def update_if(condition: Vector, state: State, update: Callable[[State], State]) -> State:
    return carry(0, index(condition), 1, state, lambda _, state: update(state))


def repeat(start: Any, stop: Any, step: Any, body: Callable[[Vector], Any]) -> None:
    """`carry`, without a state."""

    def stateless(i: Vector, _: State) -> State:
        body(i)
        return ()

    carry(start, stop, step, (), stateless)


def stack_buffer(size: int) -> Any:
    with builder().goto_entry_block():
        buffer = builder().alloca(ir.ArrayType(ir.IntType(8), size))
        buffer.align = 64
        return builder().bitcast(buffer, BYTE_POINTER)


def advance(address: Any, offset: Any) -> Any:
    return builder().gep(address, [index(offset).value])
