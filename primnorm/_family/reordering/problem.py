"""A reorder, as its planner gets it."""

from __future__ import annotations

from dataclasses import dataclass

from primnorm._family.reordering.kernels.convert import Convert
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.sizes import Size
from primnorm._plan.views import Nest
from primnorm._simd.formats import unsigned

_UNIT = "unit "  # the dimension within an element that moves as several integers


@dataclass(frozen=True)
class ReorderProblem:
    sizes: Nest  # of the dimensions
    padded: Nest  # the sizes that the result has room for
    conversion: Convert  # the axes of its views are named by `block_axis`
    is_pure: bool  # bits move unchanged
    permutes: bool  # whether other shapes may need a transposition
    misalignment: Size = 1  # of the result, from the start of a cache line

    @property
    def narrows(self) -> bool:
        x, y = self.conversion.source.x, self.conversion.epilogue.y
        return y.stored.size < x.stored.size and self.conversion.beta is None


def moving_bits(
    x: ArrayInfo,
    y: ArrayInfo,
    strides: tuple[Nest, Nest],
    sizes: Nest,
    padded: Nest,
    permutes: bool,
) -> ReorderProblem:
    """Move elements as integers; several each, if they are of no size that a register has."""
    unit = unsigned(x.format.bits)
    source, target = (
        array.view((), unit).but(
            stored=unit._replace(swapped=array.format.swapped), strides={**own, _UNIT: unit.size}
        )
        for array, own in zip((x, y), strides, strict=True)
    )
    units = {_UNIT: x.dtype.itemsize // unit.size}
    return ReorderProblem(
        sizes={**sizes, **units},
        padded={**padded, **units},
        conversion=Convert(source=Source(x=source), epilogue=Epilogue(y=target)),
        is_pure=x.format.swapped == y.format.swapped,
        permutes=permutes,
        misalignment=y.address if isinstance(y.origin, int) else 0,  # a large new one is aligned
    )
