"""The one native step of a call: find the plan that fits its arrays, allocate, and run."""

from __future__ import annotations

from primnorm._runtime import abi, native, workspace
from primnorm._runtime.executor import wants_retry
from primnorm._runtime.native import call_c, words
from primnorm._runtime.program import (
    ANY_SIZE,
    COMPUTED,
    COMPUTED_IF_NEGATIVE,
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
from primnorm._runtime.tape import run_tape
from primnorm._runtime.workers import launch, lent_team_at, team_at

_ALIGNMENT, _PAGE = 64, 4096


def _is_equal_dtype(program: int, first: int, second: int) -> bool:
    """For two objects: an array from a pickle, for one, has a dtype object of its own."""
    if abi.object_type(first) != abi.object_type(second):
        return False
    if abi.dtype_metadata(first) | abi.dtype_metadata(second):
        return False
    compare = host_at(header_at(program).host).equivalent_types
    return bool(call_c(compare, first, second) & 0xFF)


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
            wanted = words(program + expected.shape_at)[axis]
            if (size != wanted) & ((wanted != ANY_SIZE) | (size == 0)):
                return False
    return True


def _bind(program: int, arrays: int) -> bool:
    """Work out every size. False if the plan does not fit these arrays."""
    header, has_changed = header_at(program), False
    for number in range(header.inputs):
        array = abi.tuple_items(arrays)[number]
        expected = input_at(program + header.inputs_at + number * INPUT_BYTES)
        if expected.dtype:
            slots = words(program + expected.slots_at)
            slots[0] = abi.array_data(array)
            shape, strides = words(abi.array_shape(array)), words(abi.array_strides(array))
            rank = expected.rank
            for axis in range(rank):
                size_at, stride_at = 1 + axis, 1 + rank + axis
                if (shape[axis] != slots[size_at]) | (strides[axis] != slots[stride_at]):
                    slots[size_at], slots[stride_at], has_changed = shape[axis], strides[axis], True
    if has_changed and header.version >= 0:
        header.version += 1
    return run_tape(program, header.input_tape_at, header.version, 0, 0)


def _take_memory(program: int, size: int) -> int:
    """A new reference to an array of so many bytes; or 0, with an exception set."""
    host = host_at(header_at(program).host)
    for number in range(native.list_length(host.recent_leases)):
        lease = native.list_item(host.recent_leases, number)
        is_idle = (abi.references(lease) == 1) & (words(abi.array_shape(lease))[0] == size)
        if is_idle and _value_of(host.serial, native.stack_memory(8)) != host.true:
            native.add_reference(lease)
            return lease  # type: ignore[no-any-return]
    integer = native.new_integer(size)
    memory = native.call_with(host.take_memory, integer) if integer else 0
    native.drop_reference(integer)
    return memory


def _new_array(program: int, address: int, arrays: int) -> int:
    """A new reference; or 0, with an exception set.

    A load has to wait for a recent store to the same place in another page. So a large result
    starts half a page from the first input.
    """
    host, output = host_at(header_at(program).host), output_at(address)
    base = data = place = 0
    if output.nbytes >= output.aligned_from:
        first, room = abi.tuple_items(arrays)[0], _ALIGNMENT
        if (output.nbytes >= output.placed_from) & (abi.object_type(first) == host.ndarray):
            place, room = (abi.array_data(first) + _PAGE // 2) & -_ALIGNMENT, _PAGE
        base = _take_memory(program, output.nbytes + room)
        if not base:
            return 0
        data = abi.array_data(base) + ((place - abi.array_data(base)) & (room - 1))
    shape = program + output.shape_at
    strides, flags = shape + 8 * output.rank, abi.WRITEABLE if base else 0
    native.add_reference(output.source)
    dtype, rank = output.source, output.rank
    array = call_c(host.new_array, host.ndarray, dtype, rank, shape, strides, data, flags, 0)
    if not array:
        native.drop_reference(base)
    elif base:
        call_c(host.set_base, array, base)
    return array


def _may_be_negative(array: int, nbytes: int) -> bool:
    """For contiguous float32: whether any sign bit is set."""
    address, bits = abi.array_data(array), 0
    end = address + nbytes
    while address + 32 <= end:
        pairs = words(address)
        bits |= pairs[0] | pairs[1] | pairs[2] | pairs[3]
        address += 32
    for number in range((end - address) >> 2):
        bits |= native.c_ints(address)[number]
    return (bits | bits << 32) < 0


def _make_output(program: int, address: int, arrays: int) -> int:
    """A new reference; or 0, with an exception set."""
    host, output = host_at(header_at(program).host), output_at(address)
    if output.kind == NEW_ARRAY:
        item = _new_array(program, address, arrays)
    elif output.kind == COMPUTED or (
        output.kind == COMPUTED_IF_NEGATIVE
        and _may_be_negative(abi.tuple_items(arrays)[output.value], output.nbytes)
    ):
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


def _make_outputs(program: int, arrays: int) -> int:
    """A new tuple, or the only output; or 0, with an exception set."""
    header = header_at(program)
    outputs = native.new_tuple(header.outputs) if header.outputs > 1 else -1
    for number in range(header.outputs if outputs else 0):
        item = _make_output(program, program + header.outputs_at + number * OUTPUT_BYTES, arrays)
        if header.outputs == 1:
            return item
        if not item:
            native.drop_reference(outputs)
            return 0
        abi.tuple_items(outputs)[number] = item
    return outputs


def _run_phases(program: int, memory: int, threads: int, lent: int) -> int:
    """Returns the sum of the kernels' tallies."""
    header = header_at(program)
    header.workspace = (memory + _ALIGNMENT - 1) & -_ALIGNMENT
    header.zeroed_workspace = header.workspace + header.zeroed_offset
    header.scratch = header.workspace + header.scratch_offset
    run_tape(program, header.output_tape_at, header.version, 0, 0)
    # A worker that has only just started needs the GIL to reach its seat.
    thread_state = native.release_gil() if header.releases_gil or threads > 1 else 0
    if header.scratch > header.zeroed_workspace:
        native.memset(header.zeroed_workspace, 0, header.scratch - header.zeroed_workspace)
    tally = 0
    for number in range(header.phases):
        offset = header.phases_at + number * PHASE_BYTES
        most = phase_at(program + offset).threads
        tally += launch(program, offset, min(most, threads), lent)
        if tally < 0 or wants_retry(program):  # a kernel has refused the call's data
            break
    if thread_state:
        native.acquire_gil(thread_state)
    return tally


def _value_of(variable: int, spare: int) -> int:
    """Read a context variable, through a spare word. The context keeps the value alive."""
    native.get_context_variable(variable, 0, spare)
    native.drop_reference(words(spare)[0])
    return words(spare)[0]


def _run(program: int, arrays: int, offer: int) -> int:
    header, stack = header_at(program), native.stack_memory(native.STACK_BYTES)
    host, lent = host_at(header.host), 0
    team = team_at(host.team)
    threads = min(header.threads, team.allowed)
    if threads > 1 and _value_of(host.serial, stack) == host.true:
        threads = 1
    if threads > 1 and not offer and _value_of(host.lent_team, stack) != host.none:
        offer = abi.array_data(words(stack)[0])
    if threads > 1 and offer:
        threads = min(threads, lent_team_at(offer).threads)
        lent = offer if lent_team_at(offer).parallel else 0
    if threads > team.members and not lent:
        return native.new_integer(threads)
    outputs = _make_outputs(program, arrays)
    if not outputs:
        return 0
    size = header.workspace_bytes + _ALIGNMENT
    slot = 0 if size <= native.STACK_BYTES else workspace.callers_slot(host.workspaces)
    memory = workspace.take(slot, size) if slot else stack
    if not memory:
        native.drop_reference(outputs)
        return native.raise_no_memory()
    tally = _run_phases(program, memory, threads, lent)
    needs_care = wants_retry(program)
    if slot:
        workspace.give_back(slot, memory)
    if needs_care:
        native.drop_reference(outputs)
        native.add_reference(host.none)
        return host.none  # type: ignore[no-any-return]
    for number in range(header.outputs):
        if output_at(program + header.outputs_at + number * OUTPUT_BYTES).kind == TALLY:
            native.set_item(outputs, number, native.new_integer(tally))
    return outputs


def find_and_run(programs: int, arrays: int, checks_overlap: int, offer: int) -> int:
    """`enter`, where `offer` is the address of a `LentTeam`, or 0."""
    for number in range(abi.tuple_length(programs)):
        candidate = abi.tuple_items(programs)[number]
        original = program = abi.array_data(candidate)
        if not _has_expected_arrays(original, arrays):
            continue
        header = header_at(original)
        host = host_at(header.host)
        if not native.compare_and_swap(original, 0, 1):
            program = native.malloc(header.nbytes)
            if not program:
                return native.raise_no_memory()
            native.memcpy(program, original, header.nbytes)
            header_at(program).version = -1
        fits, outcome = _bind(program, arrays), candidate
        if fits:
            host.clock += 1
            header.last_used = host.clock
            if header_at(program).overlaps and checks_overlap == host.true:
                native.add_reference(candidate)
            else:
                outcome = _run(program, arrays, offer)
        if program == original:
            native.store_atomically(original, 0)
        else:
            native.free(program)
        if fits:
            return outcome
    return native.new_bool(0)


def enter(programs: int, arrays: int, checks_overlap: int) -> int:
    """Returns the tuple of outputs, or the only one. Or else, with nothing written:

    False       if none of the `programs` fits the `arrays`
    a program   which fits, but finds that a written array overlaps another
    a number    of threads that the call wants, more than have started

    Or None, if the kernels have run, but the call has to be made again by a careful plan.
    """
    return find_and_run(programs, arrays, checks_overlap, 0)
