"""Arrays over another library's memory, made in one native step. They own and pin nothing."""

from __future__ import annotations

from primnorm._runtime import abi, native
from primnorm._runtime.native import call_c, words
from primnorm._runtime.program import host_at


def borrow(host_object: int, forms: int, addresses: int) -> int:
    """A tuple with an array for each form, and None for None.

    A form is a dtype, and an int64 array of: which address, the rank, the shape and the strides.
    """
    host = host_at(native.as_integer(host_object))
    arrays = native.new_tuple(abi.tuple_length(forms))
    for number in range(abi.tuple_length(forms) if arrays else 0):
        form, array = abi.tuple_items(forms)[number], host.none
        if form == host.none:
            native.add_reference(array)
        else:
            dtype, sizes = abi.tuple_items(form)[0], abi.array_data(abi.tuple_items(form)[1])
            data = native.as_integer(abi.tuple_items(addresses)[words(sizes)[0]])
            rank, shape, flags = words(sizes)[1], sizes + 16, abi.WRITEABLE
            strides = shape + 8 * rank
            native.add_reference(dtype)
            array = call_c(
                host.new_array, host.ndarray, dtype, rank, shape, strides, data, flags, 0
            )
            if not array:
                native.drop_reference(arrays)
                return 0
        abi.tuple_items(arrays)[number] = array
    return arrays  # type: ignore[no-any-return]


def enter_at(
    host_object: int, programs: int, arrays: int, borrowed: int, places: int, team: int
) -> int:
    """`entry.enter`, once each `borrowed` array points at its place.

    A place is an address, or an array that starts there.
    `team` is None, or an array that holds a `LentTeam`.
    """
    host = host_at(native.as_integer(host_object))
    for number in range(abi.tuple_length(borrowed)):
        place = abi.tuple_items(places)[number]
        is_array = abi.object_type(place) == host.ndarray
        data = abi.array_data(place) if is_array else native.as_integer(place)
        abi.array_data_field(abi.tuple_items(borrowed)[number])[0] = data
    offer = 0 if team == host.none else abi.array_data(team)
    return call_c(host.find_and_run, programs, arrays, host.true, offer)  # type: ignore[no-any-return]
