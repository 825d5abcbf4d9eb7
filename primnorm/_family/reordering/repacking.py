"""Packing rows whose elements or small pixels lie close together, but not in order."""

from __future__ import annotations

from typing import NamedTuple

from primnorm._family.reordering.kernels.repack import Repack
from primnorm._family.reordering.stages import any_strides, index_table
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, ceil_div, maximum, minimum, same, where
from primnorm._plan.stage import Stage, make_stage
from primnorm._plan.tiles import Tile
from primnorm._plan.views import Nest, View, innermost, lookahead_of, merged
from primnorm._simd.formats import UINT8
from primnorm._simd.integers import lookup_bytes
from primnorm._simd.shuffles import HALF_LINE
from primnorm._simd.spec import RowShape


class LoosePixels(NamedTuple):
    """The last axes of a nest."""

    row: str
    channel: str | None = None


def loose_pixels(builder: Builder, nest: Nest, x: View) -> LoosePixels | None:
    """If `x` is not dense along the last axes, but a register holds a few of its pixels."""
    axes, size = [axis for axis in nest if not same(nest[axis], 1)], x.stored.size
    if not axes or not x.varies_along(inner := axes[-1]):
        return None
    pitch, register = x.stride(inner), lookup_bytes()
    if len(axes) > 1 and x.varies_along(outer := axes[-2]):
        is_dense = same(pitch, size) and same(x.stride(outer), size * nest[inner])
        span = (nest[inner] - 1) * abs(pitch) + size
        is_small = (span <= HALF_LINE) & (abs(pitch) >= size) & (abs(x.stride(outer)) <= register)
        if not is_dense and builder.size_class(is_small):
            return LoosePixels(outer, inner)
    if not same(pitch, size) and builder.size_class(abs(pitch) + size <= register):
        return LoosePixels(inner)
    return None


def repacking_stages(
    builder: Builder, x: View, y: View, tile: Tile, pixels: LoosePixels, spare: Size = 0
) -> list[Stage]:
    """`y` is dense along the pixels, but for `spare` channels. The tile has whole pixels."""
    row, channel = pixels
    size, register, pitch = x.stored.size, lookup_bytes(), x.stride(row)
    channels = tile.largest[channel] if channel else 1
    reach = (channels - 1) * x.stride(channel)
    span, packed = abs(reach) + size, (channels + spare) * size
    count = minimum(register // packed, (register - span) // abs(pitch) + 1)
    first_element = where(pitch < 0, register - span, 0) - minimum(reach, 0)
    places = {"pixel": count, "channel": channels + spare, "byte": size}
    weights = {"pixel": pitch, "channel": x.stride(channel), "byte": 1}
    places = {axis: n for axis, n in places.items() if axis == "pixel" or not same(n, 1)}
    picks, fill_picks = index_table(builder, places, weights, UINT8)

    def as_bytes(view: View) -> View:
        return any_strides(view).but(stored=UINT8, loaded=None, access="strided", slack="none")

    nest = merged({axis: n for axis, n in tile.sizes.items() if axis not in pixels}, [x, y])
    rows = [axis for axis in tile.sizes if axis not in pixels and x.varies_along(axis)]
    ahead = where(pitch < 0, x.stride(rows[-1]) if rows else 0, tuning.COPY_LOOKAHEAD)
    nest[row] = tile.sizes[row]
    is_far = x.extent[1] - x.extent[0] > builder.target.l2
    kernel = Repack(
        lookahead=lookahead_of([as_bytes(x).but(access="dense")], is_far, ahead),
        x=as_bytes(x).but(address=x.address - first_element),
        y=as_bytes(y).but(streams=None),
        picks=picks.but(strides={}, access="dense"),
        first_element=first_element,
        pixel_span=span,
        pixels_per_register=count,
        margin=maximum(ceil_div(register, packed), ceil_div(register - span, abs(pitch)) + 1),
    )
    levels = innermost(list(nest), Repack.levels)
    return [fill_picks, make_stage(kernel, nest, levels, RowShape(register, register))]
