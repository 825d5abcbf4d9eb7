"""Between one small value a byte and several."""

from __future__ import annotations

from primnorm._simd import bits
from primnorm._simd.bridge import inline, opener
from primnorm._simd.spans import Span, span, whole
from primnorm._simd.spec import Function, Kernel, KernelSpec, Operand


class _Packed(Kernel):
    """Its levels are (rows, values)."""

    levels = 2

    x: Operand
    y: Operand
    width: int  # bits of a value

    def compute(self, values: Span, packed: Span) -> None:
        raise NotImplementedError

    @staticmethod
    def build(spec: KernelSpec) -> Function:
        open_args, step = opener(spec), spec.row.width * 8 // spec.kernel.width

        def kernel(address: int) -> int:
            args = open_args()
            rows, count = args.sizes
            unrolled = count - count % step
            for row in range(rows):
                for i in range(0, unrolled, step):
                    _compute(args[row], whole(i, step))
                if unrolled < count:
                    _compute(args[row], span(unrolled, count, step))
            return 0

        return kernel


@inline
def _compute(p: _Packed, at: Span) -> None:
    per_byte = 8 // p.width
    left = None if at.left is None else (at.left + per_byte - 1) // per_byte
    p.compute(at, Span(at.start // per_byte, left, at.width // per_byte))


class PackBits(_Packed):
    def compute(self, values: Span, packed: Span) -> None:
        self.y[packed] = bits.pack(values.keep(self.x[values]), self.width)


class UnpackBits(_Packed):
    def compute(self, values: Span, packed: Span) -> None:
        self.y[values] = bits.unpack(self.x[packed], self.width)
