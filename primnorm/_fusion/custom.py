"""The formula of a custom step: as it is traced and stored, and then with the types of a call.

It is traced before the type of `t` is known, so its nodes are NumPy's functions without their
casts. Pickles hold its text.
"""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from primnorm._args.coerce import Array
from primnorm._fusion.formulas import ROUNDINGS, WEAK
from primnorm._fusion.primitives import COMPARISONS
from primnorm._fusion.promotion import FLOAT64, FormulaBuilder, Kind, Node, Term, is_float
from primnorm._fusion.typed import Typed
from primnorm._simd.formats import FORMATS, Format, named_dtype

PREFIX = "custom "

# What an input stands for is a dtype's name, or "int" or "float" for a Python number, or:
ARRAY = "array"  # one of the type that it has in a call
REAL = "real"  # one that is converted to the arithmetic's type

_PYTHONS = {"int": int, "float": float}
_PACKINGS = {"float64": "d", "int64": "q", "uint64": "Q"}


def number_storage(kind: str) -> str:
    """The type of 8 bytes in which a number reaches a kernel."""
    if kind == "uint64":
        return kind
    return "float64" if kind == REAL or "float" in kind else "int64"


@functools.lru_cache(maxsize=1024)
def _packer(storages: tuple[str, ...]) -> struct.Struct:
    return struct.Struct("".join(map(_PACKINGS.__getitem__, storages)))


def packed_numbers(storages: tuple[str, ...], numbers: Sequence[Any]) -> Array:
    """As one array, so that other values need neither a new kernel nor a new plan."""
    return np.frombuffer(_packer(storages).pack(*numbers))


class Custom(NamedTuple):
    """Its inputs are `t`, the constants and the operands. Its last node is the result."""

    constants: Sequence[str]  # what each stands for
    operands: Sequence[str]
    given: int  # operands; any further ones were captured, and have no gradient
    nodes: Sequence[Node]

    @property
    def text(self) -> str:
        return PREFIX + json.dumps(self._asdict(), separators=(",", ":"))

    def typed(self, arithmetic: Format, t: Format | None, operands: Sequence[Format]) -> str:
        """`t` is the type in which its values were stored, unless they have been computed."""
        builder, real = FormulaBuilder(least_float=arithmetic), arithmetic.dtype

        def term(number: int, kind: str, stored: Format) -> Term:
            loaded = stored.dtype if stored.kind == "bool" else stored.in_registers.dtype
            meant: Kind
            if kind == REAL:
                meant = FLOAT64 if stored.is_integer and stored.is_wide else real
            else:
                meant = loaded if kind == ARRAY else _PYTHONS.get(kind) or named_dtype(kind)
            return _stored_as(builder.input(number, loaded, meant), stored, arithmetic)

        inputs = [_stored_as(builder.input(0, real), t, arithmetic)]
        for kind in self.constants:
            own = term(len(inputs), kind, FORMATS[number_storage(kind)])
            inputs.append(own._replace(stored=None))
        for kind, stored in zip(self.operands, operands, strict=True):
            inputs.append(term(len(inputs), kind, stored))
        scalars = [
            each
            for each, kind in zip(inputs[1:], self.constants, strict=False)
            if kind == "float64"
        ]
        terms: list[Any] = []
        for name, *places in self.nodes:
            if name in ("input", "literal"):
                terms.append(inputs[places[0]] if name == "input" else places[0])
                continue
            arguments = [terms[place] for place in places]
            exponent = None if isinstance(arguments[-1], Term) else arguments.pop()
            terms.append(builder.apply(name, _yielding(name, arguments, scalars), exponent))
        result = builder.cast(terms[-1], real).place
        return Typed(builder.nodes, [result], len(inputs), len(self.constants)).text("custom")


def _stored_as(term: Term, stored: Format | None, arithmetic: Format) -> Term:
    is_narrow = stored and stored.name in ROUNDINGS and stored.bits < arithmetic.bits
    return term._replace(stored=stored.name) if stored and is_narrow else term


def _yielding(name: str, arguments: list[Term], scalars: list[Term]) -> list[Term]:
    """A float64 scalar, such as `np.sqrt(2)`, does not widen a post-op's arithmetic."""
    has_floats = any(is_float(each.kind) for each in arguments if each not in scalars)
    if name in COMPARISONS or not has_floats:
        return arguments
    return [each._replace(kind=float) if each in scalars else each for each in arguments]


@functools.lru_cache(maxsize=256)
def custom_of(text: str) -> Custom:
    content = json.loads(text.removeprefix(PREFIX))
    return Custom(**content) if isinstance(content, dict) else _from_version_3(*content)


def _from_version_3(constants: int, operands: int, nodes: list[list[Any]]) -> Custom:
    """All its inputs were real, but for those that a node marked as Python numbers."""
    kinds, marked = [REAL] * (1 + constants + operands), dict[int, int]()
    renamed, migrated = {"as_mask": "as bool", "as_number": "as float32"}, list[Node]()
    for place, (name, *places) in enumerate(nodes):
        if name == WEAK:
            marked[place], kinds[nodes[places[0]][1]] = places[0], "float"
            name, places = "literal", [0]  # which no node reads
        elif name not in ("input", "literal"):
            if name == "power" and nodes[places[1]][0] == "input":
                number = nodes[places[1]][1]
                kinds[number] = "float" if 0 < number <= constants else kinds[number]
            places = [marked.get(each, each) for each in places[: 1 if name in renamed else None]]
        migrated.append((renamed.get(name, name), *places))
    return Custom(kinds[1 : 1 + constants], kinds[1 + constants :], operands, migrated)
