"""The passes of a norm that write a value for each element."""

from __future__ import annotations

from primnorm._fusion.elementwise import Elementwise
from primnorm._fusion.epilogue import Epilogue, Source, fastmath_with, store
from primnorm._norm.kernels.values import Coefficients, Downstream, Forward, Upstream
from primnorm._simd.spans import Span
from primnorm._simd.spec import EXACT, Operand


class Normalize(Elementwise):
    forward: Forward
    epilogue: Epilogue

    @property
    def fastmath(self) -> frozenset[str]:
        return fastmath_with(self.epilogue.post_ops)

    def compute(self, at: Span) -> None:
        self.epilogue.finish(at, self.forward.result(at))


class InputGradient(Elementwise):
    upstream: Upstream
    through_statistics: Coefficients | None  # None if they are fixed
    downstream: Downstream

    @property
    def fastmath(self) -> frozenset[str]:
        return fastmath_with(self.upstream.post_ops)

    def compute(self, at: Span) -> None:
        through, source = self.through_statistics, self.upstream.forward.source
        self.downstream.store(at, self.upstream, through.apply(at, source) if through else None)


class AddResidual(Elementwise):
    source: Source
    residual: Operand
    y: Operand

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # the sum is that of the dequantized value

    def compute(self, at: Span) -> None:
        store(self.y, at, self.source.load(at) + self.residual[at])
