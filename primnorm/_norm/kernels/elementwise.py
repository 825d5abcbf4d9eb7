"""The passes of a norm that write a value for each element."""

from __future__ import annotations

from primnorm._fusion.elementwise import Elementwise
from primnorm._fusion.epilogue import Epilogue, fastmath_with
from primnorm._norm.kernels.values import Coefficients, Downstream, Forward, Upstream
from primnorm._simd.spans import Span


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
