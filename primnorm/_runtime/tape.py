"""A tiny integer machine, with which native code works out a plan's sizes and addresses.

A *tape* is a run of instructions without jumps. Each reads and writes slots of one array of values.
"""

from __future__ import annotations

from typing import NamedTuple

from primnorm._runtime.native import c_ints, helper, words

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
    REQUIRE,  # fails unless its two operands are equal
) = range(11)


class Instruction(NamedTuple):
    """Five C ints. All but the first are slots."""

    operation: int
    result: int
    left: int
    right: int
    addend: int


INSTRUCTION_BYTES = 4 * len(Instruction._fields)


@helper
def evaluate(address: int, start: int, stop: int) -> bool:
    """Run the instructions between two addresses on the values at a third. False if one fails."""
    values = words(address)
    while start < stop:
        instruction = c_ints(start)
        operation, left, right = instruction[0], values[instruction[2]], values[instruction[3]]
        if operation == MULTIPLY_ADD:
            result = left * right + values[instruction[4]]
        elif operation == MINIMUM:
            result = left if left < right else right
        elif operation == MAXIMUM:
            result = left if left > right else right
        elif operation == DIVIDE:
            result = left // right
        elif operation == REMAINDER:
            result = left % right
        elif operation == SHIFT_RIGHT:
            result = left >> right
        elif operation == BITWISE_AND:
            result = left & right
        elif operation == LESS:
            result = 1 if left < right else 0
        elif operation == MULTIPLY:
            if not -9e18 < (left + 0.0) * right < 9e18:
                return False
            result = left * right
        else:
            result = 1 if left == right else 0
            if operation == REQUIRE and not result:
                return False
        values[instruction[1]] = result
        start += INSTRUCTION_BYTES
    return True
