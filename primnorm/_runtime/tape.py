"""A tiny integer machine, with which native code works out a plan's sizes and addresses.

A *tape* is a run of instructions without jumps. Each reads and writes words of one program. Those
that depend on sizes alone come first, and are skipped while the sizes stay the same.
"""

from __future__ import annotations

from typing import NamedTuple

from primnorm._runtime.native import c_ints, product_overflows, record_view, words

(
    MULTIPLY_ADD,
    MULTIPLY,  # fails if it overflows
    DIVIDE,
    REMAINDER,
    SHIFT_RIGHT,
    BITWISE_AND,
    MINIMUM,
    MAXIMUM,
    LESS,
    EQUAL,
    REQUIRE,  # fails unless its two operands are equal. It has no result
) = range(11)


class Instruction(NamedTuple):
    """Five C ints. All but the first are numbers of words."""

    operation: int
    result: int
    left: int
    right: int
    addend: int


class Tape(NamedTuple):
    """Three addresses of instructions, and what the first part was last run for."""

    start: int
    middle: int  # from here on, they depend on the arrays' addresses too
    stop: int
    version: int  # of the sizes: see `program.Header`
    tile: int
    invocation: int
    succeeded: int


INSTRUCTION_BYTES = 4 * len(Instruction._fields)
tape_at = record_view(Tape)


def run_tape(program: int, place: int, version: int, tile: int, invocation: int) -> bool:
    """`place` is the tape's, in bytes. False if an instruction fails."""
    tape = tape_at(program + place)
    if (tape.version != version) | (tape.tile != tile) | (tape.invocation != invocation):
        tape.version, tape.tile, tape.invocation = version, tile, invocation
        tape.succeeded = _evaluate(program, tape.start, tape.middle)
    return tape.succeeded and _evaluate(program, tape.middle, tape.stop)  # type: ignore[no-any-return]


def _evaluate(program: int, start: int, stop: int) -> bool:
    values = words(program)
    while start < stop:
        instruction = c_ints(start)
        start += INSTRUCTION_BYTES
        operation, left, right = instruction[0], values[instruction[2]], values[instruction[3]]
        if operation == MULTIPLY_ADD:
            result = left * right + values[instruction[4]]
        elif operation == MINIMUM:
            result = min(left, right)
        elif operation == MAXIMUM:
            result = max(left, right)
        elif operation == LESS:
            result = left < right
        elif operation == DIVIDE:
            result = left // right
        elif operation == REMAINDER:
            result = left % right
        elif operation == SHIFT_RIGHT:
            result = left >> right
        elif operation == BITWISE_AND:
            result = left & right
        elif operation == EQUAL:
            result = left == right
        elif operation == MULTIPLY:
            if product_overflows(left, right):
                return False
            result = left * right
        elif left == right:
            continue
        else:
            return False
        values[instruction[1]] = result
    return True
