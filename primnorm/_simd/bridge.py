"""Makes vectors, cursors and pointers values in Numba, and `@inline` functions callable there.

An `@inline` function is plain Python over those values. It runs while its caller compiles, so its
`if`s and `for`s are resolved then, and only its vector operations are left in the kernel.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils, imputils
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

from primnorm._simd.cursor import Cursor
from primnorm._simd.formats import FLOAT32, FLOAT64, INT64, MASK
from primnorm._simd.shuffles import concatenate, pieces
from primnorm._simd.spans import overlapping, span, whole
from primnorm._simd.spec import Function, Kernel, KernelSpec
from primnorm._simd.vector import Traced, Vector, builder, building, index, minimum

_SCALARS = {INT64: types.int64, FLOAT64: types.float64, FLOAT32: types.float32, MASK: types.boolean}
_ELEMENTS = {kind: element for element, kind in _SCALARS.items()}
_DECLARED = {"None": types.none, "int": types.int64}  # results that need no trial


class _Structure(NamedTuple):
    """The compile-time part of a value: a register's type, a constant, or a record of such."""

    kind: Any
    content: Any


def _joined(*parts: Vector) -> Vector:
    return concatenate(parts)


def _flatten(value: Any, registers: list[Any]) -> _Structure:
    if isinstance(value, ir.Value):
        registers.append(value)
        return _Structure("register", value.type)
    if isinstance(value, Vector) and len(own := pieces(value)) > 1:
        return _Structure(_joined, tuple(_flatten(piece, registers) for piece in own))
    if isinstance(value, Traced):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]  # type: ignore[arg-type]
    elif type(value) is tuple:
        parts = list(value)
    else:
        return _Structure("constant", value)
    return _Structure(type(value), tuple(_flatten(part, registers) for part in parts))


def _rebuild(structure: _Structure, registers: Iterator[Any]) -> Any:
    kind, content = structure
    if isinstance(kind, str):
        return next(registers) if kind == "register" else content
    parts = tuple(_rebuild(part, registers) for part in content)
    return parts if kind is tuple else kind(*parts)


class RecordType(types.Type):
    """The Numba type of a `Traced` value."""

    _numbers = itertools.count()

    def __init__(self, structure: _Structure, registers: tuple[Any, ...]) -> None:
        self.structure, self.registers = structure, registers
        super().__init__(f"{structure.kind.__name__}{next(self._numbers)}")


_record_type = functools.cache(RecordType)


@register_model(RecordType)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: RecordType) -> None:
        single = len(kind.registers) == 1
        packed = kind.registers[0] if single else ir.LiteralStructType(kind.registers)
        super().__init__(manager, kind, packed)


def _from_numba(kind: Any, value: Any) -> Any:
    if isinstance(kind, types.IntegerLiteral | types.BooleanLiteral):
        return kind.literal_value
    if isinstance(kind, types.BaseTuple):
        items = (builder().extract_value(value, i) for i in range(len(kind)))
        return tuple(map(_from_numba, kind, items))
    if isinstance(kind, RecordType):
        count = len(kind.registers)
        registers = [value] if count == 1 else cgutils.unpack_tuple(builder(), value, count)
        return _rebuild(kind.structure, iter(registers))
    return None if kind == types.none else Vector(value, _ELEMENTS[kind])


def _to_numba(context: Any, value: Any) -> tuple[Any, Any]:
    """The Numba type of a traced value, and its IR."""
    if value is None:
        return types.none, context.get_dummy_value()
    if isinstance(value, int):
        value = index(value)
    if isinstance(value, tuple | list):
        items = [_to_numba(context, item) for item in value]
        kind = types.Tuple([kind for kind, _ in items])
        return kind, context.make_tuple(builder(), kind, [item for _, item in items])
    if isinstance(value, Vector) and not value.lanes and value.element in _SCALARS:
        return _SCALARS[value.element], value.value
    registers: list[Any] = []
    structure = _flatten(value, registers)
    kind = _record_type(structure, tuple(register.type for register in registers))
    single = len(registers) == 1
    return kind, registers[0] if single else cgutils.pack_struct(builder(), registers)


def _trace(function: Any, context: Any, target: Any, kinds: Any, values: Any) -> tuple[Any, Any]:
    with building(target):
        return _to_numba(context, function(*map(_from_numba, kinds, values)))


@functools.lru_cache(maxsize=1024)
def _result_type(function: Any, kinds: tuple[Any, ...]) -> Any:
    """Find what a function returns by running it into a module that is thrown away."""
    if declared := _DECLARED.get(getattr(function, "__annotations__", {}).get("return", "")):
        return declared
    context = cpu_target.target_context
    arguments = [*map(context.get_value_type, kinds), ir.IntType(64)]  # the last is the args
    trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), arguments), "trial")
    entry, body = trial.append_basic_block(), trial.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    return _trace(function, context, ir.IRBuilder(body), kinds, trial.args)[0]


def _emitter(function: Any) -> Any:
    def emit(context: Any, target: Any, signature: Any, values: Any) -> Any:
        return _trace(function, context, target, signature.args, values)[1]

    return emit


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of vectors callable from a kernel too."""

    class Typing(templates.AbstractTemplate):
        key = staticmethod(function)
        prefer_literal = True  # so that widths arrive as Python ints

        def generic(self, arguments: Any, _: Any) -> Any:
            return _result_type(function, tuple(arguments))(*arguments)

    templates.infer_global(function, types.Function(Typing))
    lower_builtin(function, types.VarArg(types.Any))(_emitter(function))
    return function


def opener(spec: KernelSpec) -> Callable[[], Any]:
    """The function with which a kernel gets its args."""
    return inline(lambda: Cursor(spec))


class InlineKernel(Kernel):
    """A kernel whose loops are those of `control`. Another writes its own `build`."""

    def run(self) -> None:
        raise NotImplementedError

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args = opener(spec)

        def kernel(address: int) -> int:
            _run(open_args())
            return 0

        return kernel


@inline
def _run(kernel: InlineKernel) -> None:
    kernel.run()


def _expose_operator(operation: Any, meaning: Any, arity: int) -> None:
    @templates.infer_global(operation)
    class Typing(templates.AbstractTemplate):
        def generic(self, arguments: Any, _: Any) -> Any:
            if len(arguments) == arity and any(isinstance(a, RecordType) for a in arguments):
                arguments = tuple(map(types.unliteral, arguments))
                return _result_type(meaning, arguments)(*arguments)
            return None

    lower_builtin(operation, RecordType, *[types.Any] * (arity - 1))(_emitter(meaning))
    if arity == 2:
        lower_builtin(operation, types.Number, RecordType)(_emitter(meaning))


for _name in ("add", "sub", "mul", "truediv"):
    _expose_operator(getattr(operator, _name), getattr(operator, _name), 2)
    _expose_operator(getattr(operator, f"i{_name}"), getattr(operator, _name), 2)
for _operation, _arity in ((operator.neg, 1), (operator.getitem, 2), (operator.setitem, 3)):
    _expose_operator(_operation, _operation, _arity)

for _function in (span, whole, overlapping, minimum):
    inline(_function)

_getter = functools.cache(operator.attrgetter)


@templates.infer_getattr
class _Attributes(templates.AttributeTemplate):
    key = RecordType

    def generic_resolve(self, kind: RecordType, name: str) -> Any:
        return _result_type(_getter(name), (kind,))


@imputils.lower_getattr_generic(RecordType)
def _attribute(context: Any, target: Any, kind: RecordType, value: Any, name: str) -> Any:
    return _trace(_getter(name), context, target, [kind], [value])[1]
