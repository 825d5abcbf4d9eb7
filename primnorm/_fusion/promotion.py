"""NumPy's rules for the types in which a function computes, and the casts that they call for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from primnorm._fusion.primitives import COMPARISONS, PRIMITIVES, TYPES
from primnorm._simd.formats import Format, named_dtype

Dtype = np.dtype[Any]
Kind = Any  # a dtype; or for a Python number, which NumPy calls *weak*, `int` or `float`
Node = tuple[Any, ...]  # see `typed.py`

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("?", "i4", "i8", "f4", "f8"))

_OF_BOOLS = {"add": "bitwise_or", "multiply": "bitwise_and"}
_KEEPING_VALUES = "where", "negative", "absolute"


def is_weak(kind: Kind) -> bool:
    return kind is int or kind is float


# From a scalar type. A dtype works out its name anew each time, as slowly as an op is recorded.
type_name: Callable[[Any], str] = functools.cache(lambda kind: np.dtype(kind).name)


def is_float(kind: Kind) -> bool:
    """Whether it is a float that formulas have."""
    if is_weak(kind):
        return kind is float
    return (name := type_name(kind.type)) in TYPES and TYPES[name].is_float


def is_supported(dtype: Dtype) -> bool:
    return dtype.isnative and dtype.metadata is None and type_name(dtype.type) in TYPES


def loop_types(name: str, *kinds: Kind) -> tuple[tuple[Dtype, ...], Dtype]:
    """Those that a primitive's arguments are cast to, and its result's. It may raise TypeError."""
    # A dtype equals `float` if it is float64, so weak kinds go into the cache's key as words.
    return _loop_types(name, *(each.__name__ if is_weak(each) else each.type for each in kinds))


@functools.cache
def _loop_types(name: str, *keys: Any) -> tuple[tuple[Dtype, ...], Dtype]:
    kinds = [{"int": int, "float": float}.get(key) or np.dtype(key) for key in keys]
    own = tuple(map(np.dtype, kinds))
    family, _, member = name.partition(" ")
    if family in ("as", "cast"):
        return own, named_dtype(member)
    if family == "round":
        return (FLOAT32, INT32), named_dtype(member)
    if family == "step":
        return own[:1] * len(own), own[0]
    if name in ("where", "clip"):
        conditions = (BOOL,) * (name == "where")
        values = [each(0) if is_weak(each) else each for each in kinds[len(conditions) :]]
        common = np.result_type(*values)
        if name == "clip" and common.name == "bfloat16":  # which has no loop of its own
            common = FLOAT32
        return (*conditions, *(common for _ in values)), common
    if name in ("erf", "expit"):
        result = FLOAT32 if own[0] == FLOAT32 else FLOAT64
        return (result,), result
    if family.startswith("logical_"):
        return (BOOL,) * len(own), BOOL
    *inputs, result = getattr(np, name).resolve_dtypes((*kinds, None))
    is_fit = all(map(is_supported, (*inputs, result))) and len(set(inputs)) == 1
    if not is_fit or (PRIMITIVES[name].takes_only_floats and not is_float(inputs[0])):
        raise TypeError(f"{name} of {' and '.join(map(str, own))}")
    return tuple(inputs), result


class Term(NamedTuple):
    """A value within a formula."""

    place: int
    kind: Kind
    unrounded: int | None = None  # the place of a 16-bit float before it was rounded
    stored: str | None = None  # the narrower type that holds all its values, in a post-op


class FormulaBuilder:
    """Collects the nodes of a formula, each only once, with NumPy's casts between them."""

    def __init__(self, least_float: Format | None = None) -> None:
        """A post-op computes floats in at least its arithmetic's type. Otherwise 16-bit floats are
        rounded after each operation, as NumPy does."""
        self._places: dict[Node, int] = {}
        self._least_float = least_float
        self.widest = 1  # bytes of a lane, apart from Python's numbers

    @property
    def nodes(self) -> list[Node]:
        return list(self._places)

    def _add(self, *node: Any) -> int:
        return self._places.setdefault(node, len(self._places))

    def input(self, number: int, loaded: Dtype, kind: Kind = None) -> Term:
        """An operand, which stands for a value of another `kind` if that is given."""
        term = Term(self._add("input", number), loaded)
        if loaded == BOOL:  # which loads as a byte
            term = Term(self._add("as bool", term.place), BOOL)
        if kind is None:
            return self._noted(term)
        if is_weak(kind):
            return self._converted(term, np.dtype(kind))._replace(kind=kind)
        return self._noted(self._converted(term, kind))

    def _noted(self, term: Term) -> Term:
        self.widest = max(self.widest, TYPES[type_name(term.kind.type)].in_registers.size)
        return term

    def _converted(self, term: Term, dtype: Dtype) -> Term:
        if np.dtype(term.kind) == dtype:
            return term._replace(kind=dtype)
        return Term(self._add(f"as {type_name(dtype.type)}", term.place), dtype, stored=term.stored)

    def cast(self, term: Term, dtype: Dtype) -> Term:
        return self._noted(self._converted(term, dtype))

    def _widened(self, dtype: Dtype) -> Dtype:
        least = self._least_float
        return least.dtype if least and is_float(dtype) and dtype.itemsize < least.size else dtype

    def apply(self, name: str, terms: list[Term], exponent: float | None = None) -> Term:
        """A primitive. A power may have an `exponent` that is compiled in."""
        if name.startswith("as "):
            return self.cast(terms[0], named_dtype(name.removeprefix("as ")))._replace(stored=None)
        kinds = [term.kind for term in terms] + [type(exponent)] * (exponent is not None)
        inputs, result = loop_types(name, *kinds)
        inputs, result = tuple(map(self._widened, inputs)), self._widened(result)
        stored = None
        if name in COMPARISONS or name in _KEEPING_VALUES:
            first = int(name == "where")
            stored, values = self._beside_stored(terms[first:])
            terms = terms[:first] + values
        places = [self.cast(*pair).place for pair in zip(terms, inputs, strict=False)]
        if exponent is not None:
            places.append(self._add("literal", exponent))
        elif name == "power" and self._least_float and is_weak(terms[1].kind):
            # A float32 exponent would be too coarse for a large base.
            places[1] = self._converted(terms[1], FLOAT64).place
        place = self._add(_OF_BOOLS.get(name, name) if result == BOOL else name, *places)
        if is_float(result) and result.itemsize == 2:
            return self._noted(
                Term(self._add(f"as {type_name(result.type)}", place), result, place)
            )
        return self._noted(Term(place, result, stored=stored if is_float(result) else None))

    def _beside_stored(self, terms: list[Term]) -> tuple[str | None, list[Term]]:
        """If all arrays among these were stored in one narrow type, numbers are rounded to it."""
        types = {term.stored for term in terms if not is_weak(term.kind)}
        if len(types) != 1 or (stored := types.pop()) is None:
            return None, terms

        def rounded(number: Term) -> Term:
            return Term(
                self._add(f"beside {stored}", self._converted(number, FLOAT64).place), float
            )

        return stored, [rounded(term) if is_weak(term.kind) else term for term in terms]
