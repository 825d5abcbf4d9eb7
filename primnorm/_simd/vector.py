"""A value in registers, with operators that write LLVM IR.

Vectors may have any number of lanes: LLVM splits a wide one over several registers, which is how
kernels unroll. Nothing here names an instruction set, so every variant runs on every CPU.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from primnorm._simd.formats import INT64, MASK, Format, signed

I32 = ir.IntType(32)

_builders: list[Any] = []  # only used under the compiler lock


def builder() -> Any:
    """The IR builder of the function that is being compiled."""
    return _builders[-1]


@contextlib.contextmanager
def building(target: Any) -> Iterator[None]:
    _builders.append(target)
    try:
        yield
    finally:
        _builders.pop()


def ir_type(element: Format, lanes: int = 0) -> Any:
    floats = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}
    scalar = floats[element.bits]() if element.is_float else ir.IntType(element.bits)
    return ir.VectorType(scalar, lanes) if lanes else scalar


def call(name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic by its full name."""
    module = builder().module
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, kind, name), arguments)


def _lanewise(operation: Callable[..., Vector], *operands: Vector) -> Vector:
    """On floats, in pieces whose lanes are a power of two.

    LLVM moves a coefficient out of its loop. One of 24 lanes would come back in lane by lane.
    """
    lanes = operands[0].lanes
    step = lanes & -lanes
    if step == lanes or step < 4 or not operands[0].is_float:
        return operation(*operands)
    starts = range(0, lanes, step)
    results = [operation(*(each.part(start, step) for each in operands)) for start in starts]
    joined = results[0].tile(lanes)
    for start, result in zip(starts[1:], results[1:], strict=True):
        picks = [lane + lanes if start <= lane < start + step else lane for lane in range(lanes)]
        joined = joined.shuffle(picks, result.tile(lanes))
    joined.value.pieces = results  # so that the next operation takes them as they are
    return joined


def _arithmetic(for_floats: str, for_signed: str, for_unsigned: str = "") -> Any:
    def forward(left: Any, right: Any) -> Vector:
        left, right = unify(left, right)
        name = for_signed if left.element.kind == "signed" else for_unsigned or for_signed
        if not (name := for_floats if left.element.is_float else name):
            raise TypeError(f"this operator does not take {left.element}; integers divide by //")
        operation = getattr(builder(), name)
        return _lanewise(lambda a, b: Vector(operation(a.value, b.value), a.element), left, right)

    return forward, lambda right, left: forward(left, right)


def _comparison(symbol: str) -> Any:
    def compare(left: Vector, right: Any) -> Vector:
        left, right = unify(left, right)
        if left.element.is_float:
            name = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        else:
            name = "icmp_signed" if left.element.kind == "signed" else "icmp_unsigned"
        return Vector(getattr(builder(), name)(symbol, left.value, right.value), MASK)

    return compare


class Traced:
    """A dataclass that a kernel's variable can hold: its vectors are registers, the rest fixed."""


@dataclass(eq=False)
class Vector(Traced):
    """Lanes of one element type, or a scalar, which has 0 lanes and broadcasts like a number."""

    value: Any
    element: Format

    __add__, __radd__ = _arithmetic("fadd", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub")
    __mul__, __rmul__ = _arithmetic("fmul", "mul")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "")
    __floordiv__, __rfloordiv__ = _arithmetic("", "sdiv", "udiv")  # for what is not negative
    __and__, __rand__ = _arithmetic("", "and_")
    __or__, __ror__ = _arithmetic("", "or_")
    __xor__, __rxor__ = _arithmetic("", "xor")
    __lshift__, __rlshift__ = _arithmetic("", "shl")
    __rshift__, __rrshift__ = _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))

    def __neg__(self) -> Vector:
        return Vector(builder().fneg(self.value), self.element) if self.is_float else 0 - self

    def __invert__(self) -> Vector:
        return self ^ (1 if self.element == MASK else -1)

    def __abs__(self) -> Vector:
        return intrinsic("fabs", self) if self.is_float else maximum(self, -self)

    def __bool__(self) -> bool:
        raise TypeError("a vector has no truth value at compile time")

    @property
    def lanes(self) -> int:
        return getattr(self.value.type, "count", 0)

    @property
    def is_float(self) -> bool:
        return self.element.is_float

    @property
    def bits(self) -> Vector:
        """The same bits as signed integers."""
        return self.view(signed(self.element.bits))

    @property
    def suffix(self) -> str:
        """How LLVM spells this type in an intrinsic's name."""
        scalar = f"{'f' if self.is_float else 'i'}{self.element.bits}"
        return f"v{self.lanes}{scalar}" if self.lanes else scalar

    def view(self, element: Format) -> Vector:
        lanes = self.lanes * self.element.bits // element.bits
        return Vector(builder().bitcast(self.value, ir_type(element, lanes)), element)

    def astype(self, element: Format) -> Vector:
        """Convert as C does: integers wrap, and floats must fit the integer that they become."""
        source = self.element
        if source.is_float != element.is_float:
            sign = "s" if "signed" in (source.kind, element.kind) else "u"
            name = f"fpto{sign}i" if source.is_float else f"{sign}itofp"
        elif source.bits == element.bits:
            return Vector(self.value, element)
        elif source.is_float:
            name = "fpext" if element.bits > source.bits else "fptrunc"
        else:
            extend = "sext" if source.kind == "signed" else "zext"
            name = extend if element.bits > source.bits else "trunc"
        return Vector(getattr(builder(), name)(self.value, ir_type(element, self.lanes)), element)

    def shuffle(self, indices: Sequence[int], other: Vector | None = None) -> Vector:
        """The lanes at `indices`, which count through this vector and then `other`."""
        if len(indices) == 1:  # LLVM 22 aborts on a one-lane shuffle of two selects
            source, lane = divmod(indices[0], self.lanes)
            return from_lanes([(other if source and other is not None else self).lane(lane)])
        second = self.value.type(ir.Undefined) if other is None else other.value
        picks = ir.Constant(ir.VectorType(I32, len(indices)), list(indices))
        return Vector(builder().shuffle_vector(self.value, second, picks), self.element)

    def part(self, start: int, lanes: int) -> Vector:
        pieces = getattr(self.value, "pieces", None)  # if `_lanewise` made it
        if pieces and pieces[0].lanes == lanes and start % lanes == 0:
            return pieces[start // lanes]
        return self if lanes == self.lanes else self.shuffle(range(start, start + lanes))

    def lane(self, index: int) -> Vector:
        return Vector(builder().extract_element(self.value, I32(index)), self.element)

    def tile(self, lanes: int) -> Vector:
        """This scalar or shorter vector, repeated to fill `lanes`."""
        if self.lanes == lanes:
            return self
        if self.lanes:
            return self.shuffle([lane % self.lanes for lane in range(lanes)])
        if isinstance(self.value, ir.Constant):
            return Vector(ir_type(self.element, lanes)([self.value] * lanes), self.element)
        single = builder().insert_element(ir_type(self.element, 1)(None), self.value, I32(0))
        return Vector(single, self.element).tile(lanes)


def constant(number: float, element: Format, lanes: int = 0) -> Vector:
    value = float(number) if element.is_float else int(number)
    return Vector(ir_type(element)(value), element).tile(lanes)


def index(number: Any) -> Vector:
    """A Python int or a scalar as a 64-bit scalar."""
    return number.astype(INT64) if isinstance(number, Vector) else constant(number, INT64)


def natural(number: Vector) -> Vector:
    """Tell LLVM that a scalar is not negative, which spares its remainders their corrections."""
    return index(number) & (1 << 62) - 1


def iota(element: Format, lanes: int, group: int = 1) -> Vector:
    """Each lane's number, counted in groups of `group` lanes."""
    number = float if element.is_float else int
    return Vector(ir_type(element, lanes)([number(i // group) for i in range(lanes)]), element)


def from_lanes(scalars: Sequence[Vector]) -> Vector:
    value = ir_type(scalars[0].element, len(scalars))(None)
    for lane, scalar in enumerate(scalars):
        value = builder().insert_element(value, scalar.value, I32(lane))
    return Vector(value, scalars[0].element)


def unify(*values: Any) -> list[Vector]:
    """Give numbers, scalars and vectors the type and lanes of the widest among them."""
    model = max((v for v in values if isinstance(v, Vector)), key=lambda v: (v.lanes, v.is_float))
    unified = []
    for value in values:
        if not isinstance(value, Vector):
            value = constant(value, model.element)
        elif value.element != model.element:
            if value.lanes:
                raise TypeError(f"vectors of {value.element} and {model.element} do not mix")
            value = value.astype(model.element)
        unified.append(value.tile(model.lanes))
    return unified


def intrinsic(name: str, *values: Any) -> Vector:
    """An LLVM intrinsic whose arguments and result all have one type."""

    def of(*operands: Vector) -> Vector:
        first, arguments = operands[0], (vector.value for vector in operands)
        result = call(f"llvm.{name}.{first.suffix}", first.value.type, *arguments)
        return Vector(result, first.element)

    return _lanewise(of, *unify(*values))


def where(mask: Vector, chosen: Any, otherwise: Any) -> Vector:
    lanes = max(mask.lanes, *(v.lanes for v in (chosen, otherwise) if isinstance(v, Vector)))
    yes, no = (vector.tile(lanes) for vector in unify(chosen, otherwise))
    condition = mask.tile(lanes) if mask.lanes else mask
    return Vector(builder().select(condition.value, yes.value, no.value), yes.element)


def maximum(left: Any, right: Any) -> Vector:
    """The larger, or `right` if either is NaN: one instruction on x86."""
    left, right = unify(left, right)
    return where(left > right, left, right)


def minimum(left: Any, right: Any) -> Any:
    """The smaller, or `right` if either is NaN. In a kernel, quicker to compile than `min`."""
    left, right = unify(left, right)
    return where(left < right, left, right)


def clamp(value: Vector, low: Any, high: Any) -> Vector:
    """NaN stays NaN."""
    return minimum(high, maximum(low, value))


def fma(left: Any, right: Any, addend: Any) -> Vector:
    """`left * right + addend`, with one rounding where the CPU has the instruction."""
    left, right, addend = unify(left, right, addend)
    return intrinsic("fmuladd", left, right, addend) if left.is_float else left * right + addend


def sqrt(value: Vector) -> Vector:
    return intrinsic("sqrt", value)


def copysign(magnitude: Any, sign: Vector) -> Vector:
    return intrinsic("copysign", magnitude, sign)


def either_is_nan(left: Vector, right: Vector) -> Vector:
    return Vector(builder().fcmp_unordered("uno", left.value, right.value), MASK)


def as_bits(mask: Vector, element: Format) -> Vector:
    """All ones where `mask`, else zeros, as integers of `element`'s size."""
    target = signed(element.bits)
    return Vector(builder().sext(mask.value, ir_type(target, mask.lanes)), target)


def any_true(mask: Vector) -> Vector:
    packed = Format("packed", "unsigned", mask.lanes)
    return Vector(builder().bitcast(mask.value, ir_type(packed)), packed) != 0  # type: ignore[no-any-return]


def count_true(mask: Vector) -> Vector:
    packed = Format("packed", "unsigned", mask.lanes)
    return index(intrinsic("ctpop", Vector(builder().bitcast(mask.value, ir_type(packed)), packed)))
