"""How native code knows a call that has been made before, from its raw arguments.

It walks the arguments and writes a *key*: the types and values of all options, and where the arrays
are. Calls with equal keys have the same operation, so only the first has its options parsed.

A fused function's key is *exact*: it also has the arrays' dtypes, shapes and strides. Arrays that
may overlap have no such key. Its entry has bindings, which must still hold.
"""

from __future__ import annotations

import struct
from collections import Counter
from typing import NamedTuple

import numpy as np

from primnorm._runtime import abi, native
from primnorm._runtime.entry import find_and_run
from primnorm._runtime.native import record_view, words
from primnorm._runtime.program import host_at

# How the values of a type go into a key.
INTEGER, FLOAT, FLOAT32, STRING, TUPLE, LIST, PARTS, IDENTITY = range(1, 9)

_LARGEST_ELEMENT = 8  # bytes, of those that are fused
_LONGEST_KEY = 256  # words; a call with more, such as one with a list of data, has no key


class _Walk(NamedTuple):
    host: int
    key: int
    length: int
    objects: int  # arrays, and whatever the key has only the address of. It holds references
    collected: int
    is_exact: int


_walk_at = record_view(_Walk)
_WALK_BYTES = 8 * (len(_Walk._fields) + 2 * _LONGEST_KEY)


def _write(address: int, first: int, second: int) -> bool:
    walk = _walk_at(address)
    if walk.length == _LONGEST_KEY:
        return False
    words(walk.key)[walk.length], words(walk.key)[walk.length + 1] = first, second
    walk.length += 2
    return True


def _collect(address: int, value: int) -> int:
    """Returns its number among the objects. One that comes twice has the same."""
    walk = _walk_at(address)
    for number in range(walk.collected):
        if words(walk.objects)[number] == value:
            return number
    native.add_reference(value)
    words(walk.objects)[walk.collected] = value
    walk.collected += 1
    return walk.collected - 1  # type: ignore[no-any-return]


def _bound(array: int, is_upper: bool) -> int:
    """The address of an array's lowest element, or of its highest."""
    bound = abi.array_data(array)
    for axis in range(abi.array_rank(array)):
        reach = (words(abi.array_shape(array))[axis] - 1) * words(abi.array_strides(array))[axis]
        bound += reach if (reach > 0) == is_upper else 0
    return bound  # type: ignore[no-any-return]


def _may_overlap(first: int, second: int) -> bool:
    """Or lie so close that their elements' sizes would decide."""
    is_below = _bound(first, True) + _LARGEST_ELEMENT <= _bound(second, False)
    return not (is_below or _bound(second, True) + _LARGEST_ELEMENT <= _bound(first, False))


def _add_array(address: int, array: int) -> bool:
    walk = _walk_at(address)
    ndarray, earlier = host_at(walk.host).ndarray, walk.collected
    if not _write(address, ndarray, _collect(address, array)):
        return False
    if not walk.is_exact or walk.collected == earlier:
        return True
    for number in range(earlier):
        other = words(walk.objects)[number]
        if abi.object_type(other) == ndarray and _may_overlap(array, other):
            return False
    traits = abi.array_flags(array) & abi.WRITEABLE | abi.array_rank(array) << 32
    is_added = _write(address, abi.array_dtype(array), traits)
    for axis in range(abi.array_rank(array)):
        size, stride = words(abi.array_shape(array))[axis], words(abi.array_strides(array))[axis]
        is_added = _write(address, size, stride)
    return is_added


def _still_hold(bindings: int) -> bool:
    """Each is a function without arguments, and the object that it must give."""
    for number in range(abi.tuple_length(bindings)):
        pair = abi.tuple_items(abi.tuple_items(bindings)[number])
        value = native.call_with_all(pair[0], 0, 0, 0)
        native.drop_reference(value)
        if value != pair[1]:
            native.clear_error()
            return False
    return True


def _encoding_of(address: int, kind: int) -> int:
    """0 for a type that no key can hold."""
    host = host_at(_walk_at(address).host)
    if kind == host.int_type:
        return INTEGER
    if kind == host.str_type:
        return STRING
    if kind == host.tuple_type:
        return TUPLE
    if (kind == host.type_type) | (abi.object_type(kind) == host.dtype_type):
        return IDENTITY
    if kind == host.float_type:
        return FLOAT
    encoding = native.dict_item(host.encodings, kind)
    return native.as_integer(encoding) if encoding else 0  # type: ignore[no-any-return]


def _add(address: int, value: int) -> bool:
    host, kind = host_at(_walk_at(address).host), abi.object_type(value)
    if kind == host.ndarray:
        return _add_array(address, value)
    if (value == host.none) | (value == host.true) | (value == host.false):
        return _write(address, kind, value)
    encoding = _encoding_of(address, kind)
    if encoding == INTEGER:
        number = native.as_integer(value)
        return (number != -1 or not native.pending_error()) and _write(address, kind, number)
    if encoding == FLOAT:
        return _write(address, kind, native.float_bits(value))
    if encoding == FLOAT32:  # converting it would give 0 for a subnormal, if the host flushes those
        return _write(address, kind, abi.float32_bits(value))
    if encoding == STRING:
        # The hash is that of its bytes, which a string of fewer and wider characters can share.
        # With the length added, two strings are alike with a chance of 2**-64.
        hashed = abi.string_hash(value) if abi.string_hash(value) != -1 else native.hash_of(value)
        return _write(address, kind, hashed + abi.string_length(value))
    if encoding == IDENTITY:
        _collect(address, value)
        return _write(address, kind, value)
    if encoding == TUPLE:
        return _add_items(address, kind, value)
    if encoding == PARTS:
        parts = native.get_attribute(value, host.key_parts)
    elif encoding == LIST and native.length_of(value) < _LONGEST_KEY:
        parts = native.as_tuple(value)
    else:
        return False
    is_added = parts != 0 and _add_items(address, kind, parts)
    native.drop_reference(parts)
    return is_added


def _add_items(address: int, kind: int, items: int) -> bool:
    if not _write(address, kind, abi.tuple_length(items)):
        return False
    for number in range(abi.tuple_length(items)):
        if not _add(address, abi.tuple_items(items)[number]):
            return False
    return True


def _new_key(address: int, host: int, args: int, kwargs: int, is_exact: int) -> int:
    """A new bytes object; or 0, perhaps with an exception set. The walk must then be ended."""
    walk = _walk_at(address)
    walk.host, walk.length, walk.collected = host, 0, 0
    walk.is_exact = 1 if is_exact == host_at(host).true else 0
    walk.key = address + _WALK_BYTES - 16 * _LONGEST_KEY
    walk.objects = walk.key + 8 * _LONGEST_KEY
    if not _add_items(address, 0, args):
        return 0
    entry = native.stack_memory(24)  # the position, a name and its value
    words(entry)[0] = 0
    while native.next_dict_item(kwargs, entry, entry + 8, entry + 16):
        if not (_add(address, words(entry)[1]) and _add(address, words(entry)[2])):
            return 0
    return native.new_bytes(walk.key, 8 * walk.length)  # type: ignore[no-any-return]


def _end(address: int, result: int) -> int:
    """Returns the result; for 0, None unless the exception is one that the user has to see."""
    walk = _walk_at(address)
    host = host_at(walk.host)
    for number in range(walk.collected):
        native.drop_reference(words(walk.objects)[number])
    if result or (native.pending_error() and not native.error_matches(host.retried_errors)):
        return result
    native.clear_error()
    native.add_reference(host.none)
    return host.none  # type: ignore[no-any-return]


def key_and_objects(host: int, args: int, kwargs: int, is_exact: int) -> int:
    """A tuple of the call's key and then its objects; or None."""
    address = native.stack_memory(_WALK_BYTES)
    key, walk = (
        _new_key(address, native.as_integer(host), args, kwargs, is_exact),
        _walk_at(address),
    )
    found = native.new_tuple(1 + walk.collected) if key else 0
    for number in range(1 + walk.collected if found else 0):
        item = words(walk.objects)[number - 1] if number else key
        native.add_reference(item)
        abi.tuple_items(found)[number] = item
    native.drop_reference(key)
    return _end(address, found)


def arrays_in(key: bytes) -> Counter[int]:
    """For Python: how many arguments each array fills, by its number among the objects."""
    return Counter(item for kind, item in struct.iter_unpack("qq", key) if kind == id(np.ndarray))


def _new_arrays(address: int, template: int) -> int:
    """For each of the call's arrays, the template has None, an array or an object's number."""
    walk = _walk_at(address)
    arrays = native.new_tuple(abi.tuple_length(template))
    for number in range(abi.tuple_length(template) if arrays else 0):
        item = abi.tuple_items(template)[number]
        if abi.object_type(item) == host_at(walk.host).int_type:
            item = words(walk.objects)[native.as_integer(item)]
        native.add_reference(item)
        abi.tuple_items(arrays)[number] = item
    return arrays  # type: ignore[no-any-return]


def _run(address: int, operation: int, attribute: int, arrays: int) -> int:
    """The outcome of `enter` for the programs in this attribute; or 0, with an exception set."""
    programs = native.get_attribute(operation, attribute) if arrays else 0
    true = host_at(_walk_at(address).host).true
    outcome = find_and_run(programs, arrays, true, 0) if programs else 0
    native.drop_reference(programs)
    return outcome


def repeat(host_object: int, find: int, args: int, kwargs: int, is_exact: int) -> int:
    """The result of a call; or None, if it has to go through Python.

    `find` maps a key to None, or to a tuple: the operation, its `finish`, a template and bindings.
    """
    address, host = native.stack_memory(_WALK_BYTES), host_at(native.as_integer(host_object))
    key = _new_key(address, native.as_integer(host_object), args, kwargs, is_exact)
    known = native.call_with(find, key) if key else 0
    arrays = outputs = 0
    if known and known != host.none and _still_hold(abi.tuple_items(known)[3]):
        arrays = _new_arrays(address, abi.tuple_items(known)[2])
        outputs = _run(address, abi.tuple_items(known)[0], host.programs, arrays)
    if outputs == host.none:  # a kernel has asked for a retry
        native.drop_reference(outputs)
        outputs = _run(address, abi.tuple_items(known)[0], host.careful_programs, arrays)
    kind = abi.object_type(outputs) if outputs else 0
    if (kind != host.ndarray) & (kind != host.tuple_type):
        native.drop_reference(outputs)
        outputs = 0
    result = _end(address, outputs)
    if kind == host.tuple_type:
        pair = native.stack_memory(16)
        words(pair)[0], words(pair)[1] = outputs, arrays
        result = native.call_with_all(abi.tuple_items(known)[1], pair, 2, 0)
        native.drop_reference(outputs)
    native.drop_reference(arrays)
    native.drop_reference(known)
    native.drop_reference(key)
    return result
