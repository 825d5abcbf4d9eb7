"""From a plan to a program: its kernels compiled, and its arithmetic as tapes for native code."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from primnorm import dispatch
from primnorm._call.host import host_address
from primnorm._plan import sizes, tuning
from primnorm._plan.arrays import Input
from primnorm._plan.builder import Output, Overlap, Phase, Plan
from primnorm._plan.sizes import Expression, Level, Size, key_of, maximum, same
from primnorm._plan.stage import Stage
from primnorm._runtime import jit, tape
from primnorm._runtime import program as layout
from primnorm._runtime.default_arithmetic import DefaultArithmetic
from primnorm._runtime.recycling import SMALLEST_RECYCLED
from primnorm._simd.spec import IF_OUT_OF_PLACE, KernelSpec

_OPERATIONS = {
    "//": tape.DIVIDE,
    "%": tape.REMAINDER,
    "min": tape.MINIMUM,
    "max": tape.MAXIMUM,
    "<": tape.LESS,
    "==": tape.EQUAL,
}
_VARIABLES = {
    "workspace": sizes.WORKSPACE,
    "zeroed_workspace": sizes.ZEROED_WORKSPACE,
    "scratch": sizes.SCRATCH,
    "chunk": sizes.CHUNK,
    "tile": sizes.TILE,
    "invocation": sizes.INVOCATION,
}
_LARGEST_WORD = (1 << 63) - 1


class Program(np.ndarray):  # type: ignore[type-arg]
    """The array that `_runtime/program.py` describes, which keeps alive all that it points to."""

    kept: list[Any]
    overlaps: list[Overlap]
    total_bytes: int

    @property
    def last_used(self) -> int:
        return int(self.item(layout.Header._fields.index("last_used")))

    def __reduce_ex__(self, _: Any = None) -> NoReturn:
        raise TypeError("a program holds addresses, so it cannot be copied or pickled")

    __copy__ = __deepcopy__ = __reduce_ex__


def _options(spec: KernelSpec) -> dict[str, Any]:
    return {"fastmath": set(spec.kernel.fastmath) or False}


def compile_kernel(spec: KernelSpec) -> jit.Compiled:
    key = spec, dispatch.target().isa
    with DefaultArithmetic():  # LLVM folds constants in the thread's modes, for the cache to keep
        return jit.jit(key, functools.partial(spec.kernel.build, spec), **_options(spec))


def assembly(spec: KernelSpec) -> str:
    with jit.compiler_lock:
        return jit.assembly(spec.kernel.build(spec), **_options(spec))


_redirection: Callable[[KernelSpec], int] | None = None


def redirect_kernels(entry_point: Callable[[KernelSpec], int]) -> None:
    """Before the first call: have the executor call other code for each kernel, as an emulator."""
    global _redirection
    _redirection = entry_point


def kernel_address(spec: KernelSpec) -> int:
    return _redirection(spec) if _redirection else compile_kernel(spec).address()


def link(plan: Plan) -> Program:
    for stage in plan.companions:
        kernel_address(stage.spec)
    with sizes.tracing():
        return _Assembler(plan).program()


class _Tape:
    """Instructions, and the slots of the expressions that they compute."""

    def __init__(self, slot: int) -> None:
        self.at = 8 * slot  # the place of its record
        self.instructions: list[tape.Instruction] = []
        self.slots: dict[Any, int] = {}


class _Assembler:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._values: list[Any] = []
        self._constants: dict[int, int] = {}
        self._all_tapes: list[_Tape] = []
        self._tapes: dict[Level, _Tape] = {}  # the current ones
        # These guards need no tape, so a program for other sizes is passed over at once.
        shapes = {key_of(size) for each in plan.inputs if each for size in each.shape}
        self._fixed_sizes = {
            key_of(left): right
            for left, right in plan.guards
            if key_of(left) in shapes and sizes.is_fixed(right)
        }
        self._reserve(len(layout.Header._fields))
        self._symbols = self._new_tape(Level.INPUTS).slots
        self._new_tape(Level.ALLOCATION)

    def program(self) -> Program:
        plan, (input_tape, output_tape) = self._plan, self._all_tapes
        for name, symbol in _VARIABLES.items():
            self._symbols[symbol.key] = layout.Header._fields.index(name)
        inputs_at = self._records([self._input(each) for each in plan.inputs])
        for left, right in plan.guards:
            self._guard(left, right)
        outputs_at = self._records([self._output(output) for output in plan.outputs])
        for number, output in enumerate(plan.outputs, 1):  # the address is a record's last word
            end = outputs_at + number * layout.OUTPUT_BYTES
            self._symbols[output.address.key] = end // 8 - 1
        phases_at = self._records([self._phase(phase) for phase in plan.phases])
        scratch_offset = plan.shared_bytes + plan.zeroed_bytes
        header = layout.Header(
            is_busy=0,
            version=1,
            nbytes=0,
            host=host_address(),
            last_used=0,
            inputs_at=inputs_at,
            inputs=len(plan.inputs),
            outputs_at=outputs_at,
            outputs=len(plan.outputs),
            phases_at=phases_at,
            phases=len(plan.phases),
            input_tape_at=input_tape.at,
            output_tape_at=output_tape.at,
            overlaps=plan.has_overlap,
            threads=maximum(*(phase.threads for phase in plan.phases)),
            releases_gil=sum(phase.moved for phase in plan.phases)
            >= tuning.WORTH_RELEASING_THE_GIL,
            workspace_bytes=scratch_offset + maximum(*(p.scratch_bytes for p in plan.phases)),
            zeroed_offset=plan.shared_bytes,
            scratch_offset=scratch_offset,
            retry=plan.retry_flag.address if plan.retry_flag else 0,
            **dict.fromkeys(_VARIABLES, 0),
        )
        self._write(0, header)
        self._values[layout.Header._fields.index("nbytes")] = 8 * len(self._values)
        code = self._code()
        program = np.array(self._values, np.int64).view(Program)
        program.kept = [code, *plan.constants, *(output.source for output in plan.outputs)]
        program.kept += [each.dtype for each in plan.inputs if each]
        program.overlaps = plan.overlaps
        program.total_bytes = sum(array.nbytes + 256 for array in (program, code, *plan.constants))
        return program

    def _code(self) -> Any:
        """All tapes, each with the instructions that depend on an address moved to its end."""
        plan = self._plan
        addresses = [sizes.WORKSPACE, sizes.ZEROED_WORKSPACE, sizes.SCRATCH]
        addresses += [each.address for each in (*plan.inputs, *plan.outputs) if each]
        dependent = {self._symbols[symbol.key] for symbol in addresses}
        count = sum(len(own.instructions) for own in self._all_tapes)
        code = np.empty((count, len(tape.Instruction._fields)), np.intc)
        start, ordered = code.__array_interface__["data"][0], list[tape.Instruction]()
        for own in self._all_tapes:
            first, later = len(ordered), []
            for instruction in own.instructions:
                if dependent.isdisjoint(instruction[2:]):
                    ordered.append(instruction)
                else:
                    later.append(instruction)
                    dependent.add(instruction.result)
            bounds = first, len(ordered), len(ordered) + len(later)
            self._write(own.at // 8, [start + n * tape.INSTRUCTION_BYTES for n in bounds])
            ordered += later
        code.ravel()[:] = np.fromiter(itertools.chain.from_iterable(ordered), np.intc)
        return code

    def _input(self, given: Input | None) -> layout.InputWords:
        if given is None:
            return layout.InputWords(0, 0, 0, 0, 0, 0)
        symbols = given.address, *given.shape, *given.strides
        first = self._reserve(len(symbols))
        for slot, symbol in enumerate(symbols, first):
            if isinstance(symbol, Expression):
                self._symbols[symbol.key] = slot
        shape = [
            self._fixed_sizes.get(key_of(n), 0 if same(n, 0) else layout.ANY_SIZE)
            for n in given.shape
        ]
        return layout.InputWords(
            dtype=id(given.dtype),
            rank=len(given.shape),
            flags_mask=given.flags_mask,
            flags=given.flags,
            shape_at=self._records([shape]),
            slots_at=8 * first,
        )

    def _guard(self, left: Size, right: Size) -> None:
        if not (key_of(left) in self._fixed_sizes and sizes.is_fixed(right)):
            operands = self._slot(left), self._slot(right), 0
            self._all_tapes[0].instructions.append(tape.Instruction(tape.REQUIRE, -1, *operands))

    def _output(self, output: Output) -> layout.OutputWords:
        return layout.OutputWords(
            kind=output.kind,
            source=id(output.source),
            value=output.value,
            rank=len(output.shape),
            shape_at=self._records([output.shape, output.strides]),
            nbytes=output.nbytes,
            aligned_from=tuning.SMALLEST_ALIGNED_RESULT,
            placed_from=SMALLEST_RECYCLED,
            address=0,
        )

    def _phase(self, phase: Phase) -> layout.PhaseWords:
        per_tile = self._new_tape(Level.TILE)
        first = self._reserve(len(phase.stages) * len(layout.StageWords._fields))
        # Stages with a key go last, so that what only they need is not computed for every tile.
        for number, stage in sorted(enumerate(phase.stages), key=lambda each: _has_key(each[1])):
            self._stage(first + number * len(layout.StageWords._fields), stage, per_tile)
        return layout.PhaseWords(
            tiles=phase.tiles,
            chunks=phase.chunks,
            threads=phase.threads,
            descends=phase.descends,
            scratch_bytes=phase.scratch_bytes,
            tape_at=per_tile.at,
            stages_at=8 * first,
            stages=len(phase.stages),
        )

    def _stage(self, slot: int, stage: Stage, per_tile: _Tape) -> None:
        per_invocation, args = self._new_tape(Level.INVOCATION), self._reserve(len(stage.args))
        record = layout.StageWords(
            kernel=kernel_address(stage.spec),
            invocations=stage.invocations,
            key=stage.key,
            last_key=layout.ALWAYS,
            tape_at=per_invocation.at,
            args_at=8 * args,
        )
        self._write(slot, record)
        if _has_key(stage):
            per_invocation.slots.update(per_tile.slots)
            self._tapes[Level.TILE] = per_invocation
        derived = self._plan.is_out_of_place
        self._write(args, [derived if arg is IF_OUT_OF_PLACE else arg for arg in stage.args])
        self._tapes[Level.TILE] = per_tile

    def _new_tape(self, level: Level) -> _Tape:
        self._tapes[level] = _Tape(self._reserve(len(tape.Tape._fields)))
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


def _has_key(stage: Stage) -> bool:
    return not same(stage.key, layout.ALWAYS)
