"""Arrays over the memory of a caller's tensors, which must outlive them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from primnorm._args.coerce import Array
from primnorm._call.execution import execute_with_help
from primnorm._call.host import host_address
from primnorm._call.operation import Call
from primnorm._plan.builder import Arrays
from primnorm._runtime import borrowing, jit
from primnorm._runtime.threads import lent_team

Form = tuple[np.dtype[Any], Array]
_DONE = np.ndarray, tuple


def form(number: int, dtype: np.dtype[Any], shape: Sequence[int], steps: Sequence[int]) -> Form:
    """Of the array at the address with this number. `steps` are strides in elements."""
    strides = (step * dtype.itemsize for step in steps)
    return dtype, np.array([number, len(shape), *shape, *strides], np.int64)


@functools.cache
def borrower() -> Callable[[tuple[Form | None, ...], tuple[int, ...]], Arrays]:
    """The function from a tuple of forms and one of addresses to the arrays."""
    return functools.partial(_builtin(borrowing.borrow), host_address())


@functools.cache
def _builtin(function: Callable[..., int]) -> Callable[..., Any]:
    return jit.runtime_code(of_objects=(borrowing.borrow, borrowing.enter_at)).builtin(function)


class BorrowedCall:
    """A call that is made again on other memory, with the same shapes, strides and dtypes.

    Between a model's matmuls all code is cold, and making arrays would take as long as the kernel.
    So it keeps arrays that own nothing, and its native step points them at the new memory.
    Between calls they dangle: nothing else may get hold of them.
    """

    def __init__(self, call: Call, sources: Sequence[Array]) -> None:
        """Each array of the call is one of the `sources`, which are not kept."""
        self.operation, arrays = call
        numbers = {id(array): number for number, array in enumerate(sources)}
        self._numbers = [None if array is None else numbers[id(array)] for array in arrays]
        self._forms = tuple(
            form(0, each.dtype, each.shape, [step // each.itemsize for step in each.strides])
            for each in sources
        )
        self._enter, self._host = _builtin(borrowing.enter_at), host_address()
        self._spare: list[tuple[Arrays, Arrays]] = []  # a thread takes a pair out while it runs

    def run(self, places: tuple[int | Array, ...], team: Array | None) -> Any:
        """With an address, or an array, for each source. Returns the outputs, or the only one."""
        try:
            arrays, borrowed = pair = self._spare.pop()
        except IndexError:
            borrowed = borrower()(self._forms, (self._host,))  # any address will do
            arrays = tuple(None if number is None else borrowed[number] for number in self._numbers)
            pair = arrays, borrowed
        outputs = self._enter(self._host, self.operation.programs, arrays, borrowed, places, team)
        if type(outputs) not in _DONE:
            token = lent_team.set(team)
            try:
                outputs = execute_with_help(self.operation, arrays)
            finally:
                lent_team.reset(token)
        self._spare.append(pair)
        return outputs
