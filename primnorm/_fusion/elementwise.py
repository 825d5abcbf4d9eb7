"""The loop of every kernel that handles each element on its own."""

from __future__ import annotations

from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._simd.bridge import inline, opener
from primnorm._simd.pointer import when_prefetching
from primnorm._simd.spans import Span, each_vector
from primnorm._simd.spec import (
    EXACT,
    IF_OUT_OF_PLACE,
    Function,
    Kernel,
    KernelSpec,
    Operand,
    Parameter,
    Record,
)


class NextTile(Record):
    """Operands that the plan points at what is needed next."""

    operands: tuple[Operand, ...] = ()

    def prefetch(self, at: Span) -> None:
        if self.operands:
            with when_prefetching(self.operands):
                for operand in self.for_rare_branch().operands:
                    operand.prefetch(at)


class Elementwise(Kernel):
    """Its levels are (planes, rows, length). A subclass says what to do with one vector."""

    levels = 3

    may_repeat: Parameter = IF_OUT_OF_PLACE  # whether a row's last vector may overlap another
    next_tile: NextTile = NextTile()

    def compute(self, at: Span) -> None:
        raise NotImplementedError

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args = opener(spec)

        def kernel(address: int) -> int:
            args = open_args()
            planes, rows, _ = args.sizes
            for plane in range(planes):
                for row in range(rows):
                    _compute_row(args[plane, row])
            return 0

        return kernel


@inline
def _compute_row(p: Elementwise) -> None:
    p = p.settled()

    def step(at: Span) -> None:
        if at.left is None:
            p.next_tile.prefetch(at)
        p.compute(at)

    each_vector(p.spec.row, p.sizes[-1], step, p.may_repeat)


class Apply(Elementwise):
    """Nothing but the two ends: dequantize, apply the post-ops, quantize."""

    source: Source
    epilogue: Epilogue

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # as in a reorder

    def compute(self, at: Span) -> None:
        self.epilogue.finish(at, self.source.load(at))
