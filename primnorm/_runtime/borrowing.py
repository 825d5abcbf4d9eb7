"""Arrays over another library's memory, made in one native step. They own and pin nothing."""

from __future__ import annotations

from typing import Any

from primnorm._runtime import abi, native
from primnorm._runtime.entry import find_and_run
from primnorm._runtime.native import address_of, as_object, call_c, words
from primnorm._runtime.program import host_at


def borrow(host: Any, forms: Any, addresses: Any) -> Any:
    """A tuple with an array for each form, and None for None.

    A form is a dtype, and an int64 array of: which address, the rank, the shape and the strides.
    """
    functions = host_at(native.as_integer(address_of(host)))
    count = abi.tuple_length(address_of(forms))
    arrays = native.new_tuple(count)
    for number in range(count if arrays else 0):
        form, array = abi.tuple_items(address_of(forms))[number], functions.none
        if form == functions.none:
            native.add_reference(array)
        else:
            dtype, sizes = abi.tuple_items(form)[0], abi.array_data(abi.tuple_items(form)[1])
            data = native.as_integer(abi.tuple_items(address_of(addresses))[words(sizes)[0]])
            rank, shape = words(sizes)[1], sizes + 16
            native.add_reference(dtype)
            arguments = (
                functions.ndarray,
                dtype,
                rank,
                shape,
                shape + 8 * rank,
                data,
                abi.WRITEABLE,
                0,
            )
            array = call_c(functions.new_array, arguments)
            if not array:
                native.drop_reference(arrays)
                return as_object(0)
        abi.tuple_items(arrays)[number] = array
    return as_object(arrays)


def enter_at(host: Any, recipes: Any, arrays: Any, borrowed: Any, places: Any, team: Any) -> Any:
    """`entry.enter`, once each `borrowed` array points at its place.

    A place is an address, or an array that starts there.
    `team` is None, or an array that holds a `LentTeam`.
    """
    known = host_at(native.as_integer(address_of(host)))
    for number in range(abi.tuple_length(address_of(borrowed))):
        place = abi.tuple_items(address_of(places))[number]
        is_array = abi.object_type(place) == known.ndarray
        data = abi.array_data(place) if is_array else native.as_integer(place)
        abi.array_data_field(abi.tuple_items(address_of(borrowed))[number])[0] = data
    offer = 0 if address_of(team) == known.none else abi.array_data(address_of(team))
    return as_object(find_and_run(address_of(recipes), address_of(arrays), known.true, offer))
