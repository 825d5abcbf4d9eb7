"""The one native step of a call: find the plan that fits its arrays, allocate, and run."""

from __future__ import annotations

from typing import Any

from primnorm._runtime import abi, native
from primnorm._runtime.native import address_of, as_object, call_c, helper, words
from primnorm._runtime.program import (
    ANY_SIZE,
    COMPUTED,
    GIVEN,
    INPUT_BYTES,
    INTEGER,
    NEW_ARRAY,
    OUTPUT_BYTES,
    PHASE_BYTES,
    TALLY,
    header_at,
    host_at,
    input_at,
    output_at,
    phase_at,
)
from primnorm._runtime.tape import evaluate
from primnorm._runtime.workers import launch, lent_team_at, team_at

_ALIGNMENT = 64


@helper
def _is_equal_dtype(program: int, first: int, second: int) -> bool:
    """For two objects: an array from a pickle, for one, has a dtype object of its own."""
    if abi.object_type(first) != abi.object_type(second):
        return False
    if abi.dtype_metadata(first) | abi.dtype_metadata(second):
        return False
    compare = host_at(header_at(program).host).equivalent_types
    return bool(call_c(compare, (first, second)) & 0xFF)


@helper
def _has_expected_arrays(program: int, arrays: int) -> bool:
    header = header_at(program)
    host = host_at(header.host)
    if abi.tuple_length(arrays) != header.inputs:
        return False
    for number in range(header.inputs):
        array = abi.tuple_items(arrays)[number]
        expected = input_at(program + header.inputs_at + number * INPUT_BYTES)
        if not expected.dtype:
            if array != host.none:
                return False
            continue
        if abi.object_type(array) != host.ndarray:
            return False
        if (abi.array_rank(array) != expected.rank) | (
            abi.array_flags(array) & expected.flags_mask != expected.flags
        ):
            return False
        dtype = abi.array_dtype(array)
        if dtype != expected.dtype and not _is_equal_dtype(program, dtype, expected.dtype):
            return False
        for axis in range(expected.rank):
            size = words(abi.array_shape(array))[axis]
            wanted = words(program + expected.slots_at)[1 + axis]
            if (size != wanted) & ((wanted != ANY_SIZE) | (size == 0)):
                return False
    return True


@helper
def _bind(values: int, arrays: int) -> bool:
    """Work out every size. False if the plan does not fit these arrays."""
    header = header_at(values)
    for number in range(header.inputs):
        array = abi.tuple_items(arrays)[number]
        expected = input_at(values + header.inputs_at + number * INPUT_BYTES)
        if expected.dtype:
            slots = words(values + expected.slots_at)
            slots[0] = abi.array_data(array)
            for axis in range(expected.rank):
                slots[1 + axis] = words(abi.array_shape(array))[axis]
                slots[1 + expected.rank + axis] = words(abi.array_strides(array))[axis]
    return evaluate(values, header.size_tape, header.address_tape)


@helper
def _new_array(values: int, address: int) -> int:
    """A new reference; or 0, with an exception set."""
    host, output = host_at(header_at(values).host), output_at(address)
    base = data = 0
    if output.nbytes >= output.aligned_from:
        size = native.new_integer(output.nbytes + _ALIGNMENT)
        base = native.call_with(host.take_memory, size) if size else 0
        native.drop_reference(size)
        if not base:
            return 0
        data = (abi.array_data(base) + _ALIGNMENT - 1) & -_ALIGNMENT
    shape = values + output.shape_at
    strides, flags = shape + 8 * output.rank, abi.WRITEABLE if base else 0
    native.add_reference(output.source)
    arguments = host.ndarray, output.source, output.rank, shape, strides, data, flags, 0
    array = call_c(host.new_array, arguments)
    if not array:
        native.drop_reference(base)
    elif base:
        call_c(host.set_base, (array, base))
    return array


@helper
def _make_output(values: int, address: int, arrays: int) -> int:
    """A new reference; or 0, with an exception set."""
    host, output = host_at(header_at(values).host), output_at(address)
    if output.kind == NEW_ARRAY:
        item = _new_array(values, address)
    elif output.kind == COMPUTED:
        item = native.call_with(output.source, arrays)
    elif output.kind == INTEGER:
        item = native.new_integer(output.value)
    else:
        is_given = (output.kind == GIVEN) & (output.value >= 0)
        item = abi.tuple_items(arrays)[output.value] if is_given else host.none
        native.add_reference(item)
    if item and abi.object_type(item) == host.ndarray:
        output.address = abi.array_data(item)
    return item


@helper
def _make_outputs(values: int, arrays: int) -> int:
    """A new tuple, or the only output; or 0, with an exception set."""
    header = header_at(values)
    outputs = native.new_tuple(header.outputs) if header.outputs > 1 else -1
    for number in range(header.outputs if outputs else 0):
        item = _make_output(values, values + header.outputs_at + number * OUTPUT_BYTES, arrays)
        if header.outputs == 1:
            return item
        if not item:
            native.drop_reference(outputs)
            return 0
        abi.tuple_items(outputs)[number] = item
    return outputs


@helper
def _run_phases(values: int, workspace: int, threads: int, lent: int) -> int:
    """Returns the sum of the kernels' tallies."""
    header = header_at(values)
    header.workspace = (workspace + _ALIGNMENT - 1) & -_ALIGNMENT
    header.zeroed_workspace = header.workspace + header.zeroed_offset
    header.scratch = header.workspace + header.scratch_offset
    evaluate(values, header.address_tape, header.address_tape_end)
    # A worker that has only just started needs the GIL to reach its seat.
    thread_state = native.release_gil() if header.releases_gil or threads > 1 else 0
    if header.scratch > header.zeroed_workspace:
        native.memset(header.zeroed_workspace, 0, header.scratch - header.zeroed_workspace)
    tally = 0
    for number in range(header.phases):
        offset = header.phases_at + number * PHASE_BYTES
        most = phase_at(values + offset).threads
        tally += launch(values, offset, most if most < threads else threads, lent)
    if thread_state:
        native.acquire_gil(thread_state)
    return tally


@helper
def _value_of(variable: int, spare: int) -> int:
    """Read a context variable, through a spare word. The context keeps the value alive."""
    native.get_context_variable(variable, 0, spare)
    native.drop_reference(words(spare)[0])
    return words(spare)[0]


@helper
def _run(values: int, arrays: int, offer: int) -> int:
    header, stack = header_at(values), native.stack_memory()
    host, lent = host_at(header.host), 0
    team = team_at(host.team)
    threads = header.threads if header.threads < team.allowed else team.allowed
    if threads > 1 and _value_of(host.serial, stack) == host.true:
        threads = 1
    if threads > 1 and not offer and _value_of(host.lent_team, stack) != host.none:
        offer = abi.array_data(words(stack)[0])
    if threads > 1 and offer:
        threads = threads if threads < lent_team_at(offer).threads else lent_team_at(offer).threads
        lent = offer if lent_team_at(offer).parallel else 0
    if threads > team.members and not lent:
        return native.new_integer(threads)
    outputs = _make_outputs(values, arrays)
    if not outputs:
        return 0
    size = header.workspace_bytes + _ALIGNMENT
    workspace = stack if size <= native.STACK_BYTES else native.malloc(size)
    if not workspace:
        native.drop_reference(outputs)
        return native.raise_no_memory()
    tally = _run_phases(values, workspace, threads, lent)
    is_doubted = header.doubt != 0 and words(header.doubt)[0] != 0
    if workspace != stack:
        native.free(workspace)
    if is_doubted:
        native.drop_reference(outputs)
        native.add_reference(host.none)
        return host.none  # type: ignore[no-any-return]
    for number in range(header.outputs):
        if output_at(values + header.outputs_at + number * OUTPUT_BYTES).kind == TALLY:
            native.set_item(outputs, number, native.new_integer(tally))
    return outputs


@helper
def find_and_run(recipes: int, arrays: int, checks_overlap: int, offer: int) -> int:
    """`enter`, on the addresses of objects. `offer` is that of a `LentTeam`, or 0."""
    stack = native.stack_memory()
    for number in range(abi.tuple_length(recipes)):
        recipe = abi.tuple_items(recipes)[number]
        program = abi.array_data(recipe)
        if not _has_expected_arrays(program, arrays):
            continue
        header = header_at(program)
        host, size = host_at(header.host), header.values_bytes
        values = stack if size <= native.STACK_BYTES else native.malloc(size)
        if not values:
            return native.raise_no_memory()
        native.memcpy(values, program, size)
        fits, outcome = _bind(values, arrays), recipe
        if fits:
            host.clock += 1
            header.last_used = host.clock
            if header_at(values).overlaps and checks_overlap == host.true:
                native.add_reference(recipe)
            else:
                outcome = _run(values, arrays, offer)
        if values != stack:
            native.free(values)
        if fits:
            return outcome
    return native.new_bool(0)


def enter(recipes: Any, arrays: Any, checks_overlap: Any) -> Any:
    """Returns the tuple of outputs, or the only one. Or else, with nothing written:

    False       if none of the `recipes` fits the `arrays`
    a recipe    which fits, but finds that a written array overlaps another
    a number    of threads that the call wants, more than have started

    Or None, if the kernels have run, but the call has to be made again by a careful plan.
    """
    outcome = find_and_run(address_of(recipes), address_of(arrays), address_of(checks_overlap), 0)
    return as_object(outcome)
