"""Whether the stores of a pass that goes in step with its inputs bypass the cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from primnorm._fusion.epilogue import Epilogue, long_formulas
from primnorm._plan import tuning
from primnorm._plan.sizes import Size
from primnorm._plan.views import View
from primnorm.dispatch import Target


def with_streaming(
    target: Target, epilogue: Epilogue, inputs: Sequence[View], is_far: Size
) -> Epilogue:
    """A long formula hides the cost of plain stores, so it avoids streaming that may stall."""
    if (y := epilogue.y).streams is not None:  # a fused pass has decided
        return epilogue
    for x in inputs if long_formulas(epilogue.post_ops) else ():
        if x.stored.size == y.stored.size:
            is_far &= 1 - tuning.trails_its_stores(target, x.address, y.address)
    return replace(epilogue, y=y.but(streams=is_far))
