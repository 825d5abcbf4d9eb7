"""From a plan to a recipe: its kernels compiled, and its arithmetic as tapes for native code."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from primnorm import dispatch
from primnorm._core import sizes, tuning
from primnorm._core.arrays import Input
from primnorm._core.plan import Output, Overlap, Phase, Plan
from primnorm._core.sizes import Expression, Level, Size, key_of, maximum, same
from primnorm._core.stage import Stage
from primnorm._runtime import abi, executor, jit, program, recycling, tape
from primnorm._runtime.native import permanent_address, permanent_records
from primnorm._runtime.threads import launcher, lent_team, serial
from primnorm._simd.spec import KernelSpec

_OPERATIONS = {
    "//": tape.DIVIDE,
    "%": tape.REMAINDER,
    "min": tape.MINIMUM,
    "max": tape.MAXIMUM,
    "<": tape.LESS,
    "==": tape.EQUAL,
}
_LARGEST_WORD = (1 << 63) - 1


class Recipe(np.ndarray):  # type: ignore[type-arg]
    """The array of values that `program` describes, which keeps alive all that it points to."""

    kept: list[Any]
    overlaps: list[Overlap]
    total_bytes: int

    @property
    def last_used(self) -> int:
        return int(self.item(program.Header._fields.index("last_used")))

    def __reduce_ex__(self, _: Any = None) -> NoReturn:
        raise TypeError("a recipe holds addresses, so it cannot be copied or pickled")

    __copy__ = __deepcopy__ = __reduce_ex__


def _options(spec: KernelSpec) -> dict[str, Any]:
    return {"fastmath": set(spec.kernel.fastmath) or False, **jit.NATIVE}


def compile_kernel(spec: KernelSpec) -> jit.Compiled:
    key = spec, dispatch.target().isa
    return jit.jit(key, functools.partial(spec.kernel.build, spec), 1, **_options(spec))


def assembly(spec: KernelSpec) -> str:
    with jit.compiler_lock:
        return jit.assembly(spec.kernel.build(spec), 1, **_options(spec))


_redirection: Callable[[KernelSpec], int] | None = None


def redirect_kernels(entry_point: Callable[[KernelSpec], int]) -> None:
    """Before the first call: have the executor call other code for each kernel, as an emulator."""
    global _redirection
    _redirection = entry_point


def kernel_address(spec: KernelSpec) -> int:
    return _redirection(spec) if _redirection else compile_kernel(spec).address


@functools.cache
def host_address() -> int:
    run_share = jit.jit("run_share", lambda: executor.run_share, 6, **jit.NATIVE)
    new_array, set_base, equivalent_types = abi.array_functions()
    host = permanent_records(program.Host, 1)
    host[0] = program.Host(
        none=id(None),
        true=id(True),
        serial=permanent_address(serial),
        lent_team=permanent_address(lent_team),
        ndarray=id(np.ndarray),
        new_array=new_array,
        set_base=set_base,
        equivalent_types=equivalent_types,
        take_memory=permanent_address(recycling.take_memory),
        run_share=run_share.address,
        team=launcher.address,
        clock=0,
    )
    return int(host.ctypes.data)


def link(plan: Plan) -> Recipe:
    for stage in plan.companions:
        kernel_address(stage.spec)
    with sizes.tracing():
        return _Assembler(plan).recipe()


class _Tape:
    """Instructions, and the slots of the expressions that they compute."""

    def __init__(self) -> None:
        self.instructions: list[tape.Instruction] = []
        self.slots: dict[Any, int] = {}


class _Address(NamedTuple):
    """Of a tape's start or end, which is known once all are written."""

    tape: _Tape
    is_end: bool = False


class _Assembler:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._values: list[Any] = []
        self._constants: dict[int, int] = {}
        self._all_tapes = [_Tape(), _Tape()]
        self._tapes = dict(zip(Level, self._all_tapes, strict=False))  # the current ones
        self._symbols = self._all_tapes[0].slots

    def recipe(self) -> Recipe:
        plan, (size_tape, address_tape) = self._plan, self._all_tapes
        self._reserve(len(program.Header._fields))
        variables = {
            "workspace": sizes.WORKSPACE,
            "zeroed_workspace": sizes.ZEROED_WORKSPACE,
            "scratch": sizes.SCRATCH,
            "chunk": sizes.CHUNK,
            "tile": sizes.TILE,
            "call": sizes.KERNEL_CALL,
        }
        for name, symbol in variables.items():
            self._symbols[symbol.key] = program.Header._fields.index(name)
        inputs_at = self._records([self._input(each) for each in plan.inputs])
        for left, right in plan.guards:
            self._guard(left, right)
        outputs_at = self._records([self._output(output) for output in plan.outputs])
        for number, output in enumerate(plan.outputs, 1):  # the address is a record's last word
            self._symbols[output.address.key] = (
                outputs_at + number * program.OUTPUT_BYTES
            ) // 8 - 1
        phases_at = self._records([self._phase(phase) for phase in plan.phases])
        scratch_offset = plan.shared_bytes + plan.zeroed_bytes
        header = program.Header(
            values_bytes=0,
            host=host_address(),
            last_used=0,
            inputs_at=inputs_at,
            inputs=len(plan.inputs),
            outputs_at=outputs_at,
            outputs=len(plan.outputs),
            phases_at=phases_at,
            phases=len(plan.phases),
            size_tape=_start(size_tape),
            address_tape=_start(address_tape),
            address_tape_end=_end(address_tape),
            overlaps=plan.has_overlap,
            threads=maximum(*(phase.threads for phase in plan.phases)),
            releases_gil=sum(phase.moved for phase in plan.phases)
            >= tuning.WORTH_RELEASING_THE_GIL,
            workspace_bytes=scratch_offset + maximum(*(p.scratch_bytes for p in plan.phases)),
            zeroed_offset=plan.shared_bytes,
            scratch_offset=scratch_offset,
            doubt=plan.doubt.address if plan.doubt else 0,
            **dict.fromkeys(variables, 0),
        )
        self._write(0, header)
        self._values[program.Header._fields.index("values_bytes")] = 8 * len(self._values)
        return self._finished()

    def _finished(self) -> Recipe:
        instructions = [each for own in self._all_tapes for each in own.instructions]
        code = np.fromiter(itertools.chain.from_iterable(instructions), np.intc)
        address, addresses = code.__array_interface__["data"][0], {}
        for own in self._all_tapes:
            addresses[_start(own)] = address
            addresses[_end(own)] = address = (
                address + len(own.instructions) * tape.INSTRUCTION_BYTES
            )
        words = [addresses[word] if type(word) is _Address else word for word in self._values]
        recipe, plan = np.array(words, np.int64).view(Recipe), self._plan
        recipe.kept = [code, *plan.constants, *(output.source for output in plan.outputs)]
        recipe.kept += [each.dtype for each in plan.inputs if each]
        recipe.overlaps = plan.overlaps
        recipe.total_bytes = sum(array.nbytes + 256 for array in (recipe, code, *plan.constants))
        return recipe

    def _input(self, given: Input | None) -> program.Input:
        if given is None:
            return program.Input(0, 0, 0, 0, 0)
        symbols = given.address, *given.shape, *given.strides
        first = self._reserve(len(symbols))
        for slot, symbol in enumerate(symbols, first):
            if isinstance(symbol, Expression):
                self._symbols[symbol.key], self._values[slot] = slot, program.ANY_SIZE
        rank = len(given.shape)
        return program.Input(id(given.dtype), rank, given.flags_mask, given.flags, 8 * first)

    def _guard(self, left: Size, right: Size) -> None:
        if sizes.is_fixed(left):
            left, right = right, left
        is_size = any(
            each and any(left is size for size in each.shape) for each in self._plan.inputs
        )
        if is_size and sizes.is_fixed(right):  # such a plan is passed over before it is even copied
            self._values[self._slot(left)] = right
        else:
            operands = self._slot(left), self._slot(right), 0
            unused = program.Header._fields.index("call")
            self._all_tapes[0].instructions.append(
                tape.Instruction(tape.REQUIRE, unused, *operands)
            )

    def _output(self, output: Output) -> program.Output:
        return program.Output(
            kind=output.kind,
            source=id(output.source),
            value=output.value,
            rank=len(output.shape),
            shape_at=self._records([output.shape, output.strides]),
            nbytes=output.nbytes,
            aligned_from=tuning.SMALLEST_ALIGNED_RESULT,
            address=0,
        )

    def _phase(self, phase: Phase) -> program.Phase:
        per_tile = self._new_tape(Level.TILE)
        first = self._reserve(len(phase.stages) * len(program.Stage._fields))
        # Stages with a key go last, so that what only they need is not computed for every tile.
        for number, stage in sorted(enumerate(phase.stages), key=lambda each: _has_key(each[1])):
            self._stage(first + number * len(program.Stage._fields), stage, per_tile)
        return program.Phase(
            tiles=phase.tiles,
            chunks=phase.chunks,
            threads=phase.threads,
            scratch_bytes=phase.scratch_bytes,
            tape=_start(per_tile),
            tape_end=_end(per_tile),
            stages_at=8 * first,
            stages=len(phase.stages),
        )

    def _stage(self, slot: int, stage: Stage, per_tile: _Tape) -> None:
        per_call, args = self._new_tape(Level.KERNEL_CALL), self._reserve(len(stage.args))
        record = program.Stage(
            kernel=kernel_address(stage.spec),
            calls=stage.calls,
            key=stage.key,
            last_key=program.ALWAYS,
            tape=_start(per_call),
            tape_end=_end(per_call),
            args_at=8 * args,
        )
        self._write(slot, record)
        if _has_key(stage):
            per_call.slots.update(per_tile.slots)
            self._tapes[Level.TILE] = per_call
        self._write(args, stage.args)
        self._tapes[Level.TILE] = per_tile

    def _new_tape(self, level: Level) -> _Tape:
        self._tapes[level] = _Tape()
        self._all_tapes.append(self._tapes[level])
        return self._tapes[level]

    def _reserve(self, count: int) -> int:
        self._values += [0] * count
        return len(self._values) - count

    def _records(self, records: Sequence[Sequence[Any]]) -> int:
        """Lay them out one after the other, and return where, in bytes."""
        words = [word for record in records for word in record]
        self._write(first := self._reserve(len(words)), words)
        return 8 * first

    def _write(self, first: int, words: Sequence[Any]) -> None:
        for slot, word in enumerate(words, first):
            if not isinstance(word, Expression):
                self._values[slot] = word
            elif self._known_slot(word) is None:
                self._compute(word, slot)
            else:
                self._multiply_add(word.level, slot, word, 1, 0)

    def _known_slot(self, expression: Expression) -> int | None:
        slots = self._tapes[expression.level].slots if expression.operator else self._symbols
        return slots.get(expression.key)

    def _slot(self, size: Size) -> int:
        if not isinstance(size, Expression):
            if size not in self._constants:
                self._constants[size] = len(self._values)
                self._values.append(min(int(size), _LARGEST_WORD))  # larger ones are only limits
            return self._constants[size]
        if (slot := self._known_slot(size)) is None:
            self._compute(size, slot := self._reserve(1))
        return slot

    def _compute(self, expression: Expression, slot: int) -> None:
        (left, right), level = expression.operands, expression.level
        if expression.operator == "+":
            self._multiply_add(level, slot, *self._as_multiply_add(left, right, level))
        elif expression.operator == "-":
            self._multiply_add(level, slot, right, -1, left)
        elif expression.operator == "*" and level > Level.INPUTS:
            self._multiply_add(level, slot, left, right, 0)
        else:
            operation = _OPERATIONS.get(expression.operator, tape.MULTIPLY)
            if sizes.is_fixed(right) and right > 0 and right.bit_count() == 1:  # dividing is slow
                if operation == tape.DIVIDE:
                    operation, right = tape.SHIFT_RIGHT, right.bit_length() - 1
                elif operation == tape.REMAINDER:
                    operation, right = tape.BITWISE_AND, right - 1
            instruction = tape.Instruction(operation, slot, self._slot(left), self._slot(right), 0)
            self._tapes[level].instructions.append(instruction)
        self._tapes[level].slots[key_of(expression)] = slot

    def _as_multiply_add(self, left: Size, right: Size, level: Level) -> tuple[Size, Size, Size]:
        for product, addend in ((left, right), (right, left)):
            if getattr(product, "operator", "") == "*" and product.level == level > Level.INPUTS:
                return product.operands[0], product.operands[1], addend
        return left, 1, right

    def _multiply_add(self, level: Level, slot: int, *operands: Size) -> None:
        instruction = tape.Instruction(tape.MULTIPLY_ADD, slot, *map(self._slot, operands))
        self._tapes[level].instructions.append(instruction)


def _start(own: _Tape) -> Any:
    return _Address(own)


def _end(own: _Tape) -> Any:
    return _Address(own, is_end=True)


def _has_key(stage: Stage) -> bool:
    return not same(stage.key, program.ALWAYS)
