"""Turns the runtime's Python functions into LLVM IR, much sooner than `njit` would.

These functions know one type, the 64-bit *word*, which also serves for addresses and conditions. So
they need none of Numba's type inference and passes, only its reading of bytecode. They may use:

- arithmetic, comparisons, `min`, `max`, `if`, `while`, and `for` over a `range` with a step of 1;
- each other, and the `Intrinsic`s of `native.py`;
- the items of a `WordPointer`, and the fields of a `Struct`.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import bytecode, cgutils, interpreter
from numba.core import ir as numba_ir

WORD = ir.IntType(64)

_MOST_INLINED_BLOCKS = 3

_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "and": "and_", "or": "or_", "xor": "xor"}
_ARITHMETIC |= {"lshift": "shl", "rshift": "ashr"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


@dataclass(frozen=True)
class Intrinsic:
    """A function for native code, whose IR is written by hand."""

    emit: Callable[..., Any]  # it gets the builder, and the arguments

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError("only native code can call an intrinsic")


@dataclass(frozen=True)
class WordPointer:
    """To integers of some size, which are loaded as words."""

    address: Any
    item: Any = WORD

    def to_item(self, builder: Any, index: Any) -> Any:
        first = builder.inttoptr(self.address, self.item.as_pointer())
        return builder.gep(first, [as_word(builder, index)])


@dataclass(frozen=True)
class Struct(WordPointer):
    fields: Sequence[str] = ()


class _Counter(NamedTuple):
    """The iterator of a `range`."""

    next: Any  # a place on the stack
    stop: Any


class _Interpreter(interpreter.Interpreter):  # type: ignore[misc]
    def post_process(self, _: Any, untyped: Any) -> Any:
        """Numba's rewrites serve lists, dicts and `with`, and would take a third of its time."""
        return untyped


def as_word(builder: Any, value: Any) -> Any:
    if not isinstance(value, ir.Value):
        return WORD(int(value))
    if value.type == WORD:
        return value
    return builder.zext(value, WORD) if value.type.width == 1 else builder.sext(value, WORD)


def lower(module: ir.Module, function: Callable[..., Any], suffix: str) -> ir.Function:
    """Add a function to the module, with all that it calls. `suffix` makes their symbols unique."""
    name = f"{function.__module__}.{function.__name__}.{suffix}"
    if name not in module.globals:
        kind = ir.FunctionType(WORD, [WORD] * function.__code__.co_argcount)
        target = ir.Function(module, kind, name)
        target.linkage = "internal"
        identity = bytecode.FunctionIdentity.from_function(function)
        untyped = _Interpreter(identity).interpret(bytecode.ByteCode(identity))
        target.attributes.add("optsize")
        is_long = len(untyped.blocks) > _MOST_INLINED_BLOCKS  # inlining these slows the compilation
        target.attributes.add("noinline" if is_long else "alwaysinline")
        _Lowering(target, untyped.blocks, suffix).run()
    return module.globals[name]


def as_fastcall(function: ir.Function) -> ir.Function:
    """The same in CPython's convention for built-in functions, with its arguments in an array."""
    outer = ir.Function(function.module, ir.FunctionType(WORD, [WORD] * 3), f"{function.name}.py")
    builder, given = ir.IRBuilder(outer.append_basic_block()), WordPointer(outer.args[1])
    arguments = [builder.load(given.to_item(builder, i)) for i in range(len(function.args))]
    builder.ret(builder.call(function, arguments))
    return outer


class _Lowering:
    """Of one function, from Numba's untyped IR."""

    def __init__(self, target: ir.Function, blocks: dict[int, Any], suffix: str) -> None:
        self._target, self._blocks, self._suffix = target, blocks, suffix
        self._builder = ir.IRBuilder(target.append_basic_block())
        self._labels = {label: target.append_basic_block() for label in sorted(blocks)}
        assignments = (each for b in blocks.values() for each in b.find_insts(numba_ir.Assign))
        self._assignments = collections.Counter(each.target.name for each in assignments)
        self._values: dict[str, Any] = {}  # words, pointers, and what is known while compiling
        self._places: dict[str, Any] = {}  # on the stack, for the variables that change

    def run(self) -> None:
        """A block comes after one that leads to it, so a variable is assigned before it is read."""
        order = [min(self._blocks)]
        self._builder.branch(self._labels[order[0]])
        for label in order:
            self._builder.position_at_end(self._labels.get(label))
            for statement in self._blocks[label].body:
                self._statement(statement)
            targets = dict.fromkeys(self._blocks[label].terminator.get_targets())
            order += [each for each in targets if each not in order]
        for label in self._labels.keys() - order:
            ir.IRBuilder(self._labels[label]).unreachable()

    def _statement(self, node: Any) -> None:
        builder = self._builder
        match node:
            case numba_ir.Assign():
                self._assign(node.target.name, self._value(node.value))
            case numba_ir.SetItem():
                place = self._value(node.target).to_item(builder, self._word(node.index))
                builder.store(self._word(node.value), place)
            case numba_ir.SetAttr():
                record = self._value(node.target)
                place = record.to_item(builder, record.fields.index(node.attr))
                builder.store(self._word(node.value), place)
            case numba_ir.Branch():
                holds = builder.icmp_signed("!=", self._word(node.cond), WORD(0))
                builder.cbranch(holds, self._labels[node.truebr], self._labels[node.falsebr])
            case numba_ir.Jump():
                builder.branch(self._labels[node.target])
            case numba_ir.Return():
                builder.ret(self._word(node.value))
            case _:
                raise NotImplementedError(f"native code cannot do {node}, at {node.loc}")

    def _assign(self, name: str, value: Any) -> None:
        self._values[name] = value
        word = value.address if isinstance(value, WordPointer) else value
        if self._assignments[name] > 1 and isinstance(word, int | ir.Value):
            if name not in self._places:
                self._places[name] = cgutils.alloca_once(self._builder, WORD)
            self._builder.store(as_word(self._builder, word), self._places[name])

    def _word(self, variable: Any) -> Any:
        value = self._value(variable)
        return as_word(self._builder, 0 if value is None else value)

    def _value(self, node: Any) -> Any:
        match node:
            case numba_ir.Var() if node.name in self._places:
                like, word = self._values[node.name], self._builder.load(self._places[node.name])
                return replace(like, address=word) if isinstance(like, WordPointer) else word
            case numba_ir.Var():
                return self._values[node.name]
            case numba_ir.Arg():
                return self._target.args[node.index]
            case numba_ir.Const() | numba_ir.Global():
                return node.value
        return self._expression(node)

    def _expression(self, node: Any) -> Any:
        builder = self._builder
        match node.op:
            case "binop" | "inplace_binop":
                meaning = node.fn if node.op == "binop" else node.immutable_fn
                name = meaning.__name__.rstrip("_")
                return _binary(builder, name, self._word(node.lhs), self._word(node.rhs))
            case "unary":
                name = {operator.not_: "eq", operator.neg: "sub"}[node.fn]
                return _binary(builder, name, WORD(0), self._word(node.value))
            case "call":
                return self._call(self._value(node.func), [*map(self._value, node.args)])
            case "build_tuple":
                return tuple(map(self._value, node.items))
            case "getattr":
                owner = self._value(node.value)
                if not isinstance(owner, Struct):
                    return getattr(owner, node.attr)
                return builder.load(owner.to_item(builder, owner.fields.index(node.attr)))
            case "getitem":
                place = self._value(node.value).to_item(builder, self._word(node.index))
                return as_word(builder, builder.load(place))
            case "static_getitem":
                return self._value(node.value)[node.index]
            case "pair_first" | "pair_second":
                return self._value(node.value)[node.op == "pair_second"]
            case "iternext":
                counter = self._value(node.value)
                current = builder.load(counter.next)
                builder.store(builder.add(current, WORD(1)), counter.next)
                return current, builder.icmp_signed("<", current, counter.stop)
            case "cast" | "getiter" | "exhaust_iter":
                return self._value(node.value)
        raise NotImplementedError(f"native code cannot do {node}, at {node.loc}")

    def _call(self, function: Any, arguments: list[Any]) -> Any:
        builder = self._builder
        words = [as_word(builder, each) for each in arguments]
        if isinstance(function, Intrinsic):
            return function.emit(builder, *words)
        if function is bool:
            return _binary(builder, "ne", words[0], WORD(0))
        if function is range:
            start, stop = [WORD(0), *words][-2:]
            return _Counter(cgutils.alloca_once_value(builder, start), stop)
        if function in (min, max):
            is_first = builder.icmp_signed("<" if function is min else ">", *words)
            return builder.select(is_first, *words)
        return builder.call(lower(builder.module, function, self._suffix), words)


def _binary(builder: Any, name: str, left: Any, right: Any) -> Any:
    if name in _ARITHMETIC:
        return getattr(builder, _ARITHMETIC[name])(left, right)
    if name in _COMPARISONS:
        return builder.icmp_signed(_COMPARISONS[name], left, right)
    # It rounds down, as Python does. Dividing by 0 must not trap, so that divides by 1.
    right = builder.select(builder.icmp_signed("==", right, WORD(0)), WORD(1), right)
    quotient, remainder = builder.sdiv(left, right), builder.srem(left, right)
    is_too_high = builder.and_(
        builder.icmp_signed("!=", remainder, WORD(0)),
        builder.icmp_signed("<", builder.xor(remainder, right), WORD(0)),
    )
    quotient = builder.sub(quotient, as_word(builder, is_too_high))
    return {"floordiv": quotient, "mod": builder.sub(left, builder.mul(quotient, right))}[name]
