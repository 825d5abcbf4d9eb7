"""The stage of each function: its usual row kernel, over contiguous rows of any length."""

from __future__ import annotations

from dataclasses import replace

from primnorm import dispatch
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._norm.kernels.moments import Statistic
from primnorm._norm.kernels.rows import NormalizeRows
from primnorm._norm.kernels.terms import MomentTerms
from primnorm._norm.kernels.values import Affine
from primnorm._plan import tuning
from primnorm._plan.sizes import Size, minimum, round_up
from primnorm._plan.stage import Stage, make_stage
from primnorm._plan.views import View, dense_strides, lookahead_of
from primnorm._simd.formats import FLOAT64, Format, arithmetic_for
from primnorm._simd.spec import Kernel
from primnorm._softmax.kernels.rows import SoftmaxRows
from primnorm._softmax.kernels.values import Logits
from primnorm._softmax.plan import row_scratch, rows_per_group

_LEVELS = None, "row", "column"


def _as_rows(view: View, length: Size, loaded: Format) -> View:
    strides = dense_strides({"row": 1, "column": length}, view.stored.size)
    return view.but(strides=strides, loaded=loaded)


def _stage(kernel: Kernel, rows: Size, length: Size, arithmetic: Format) -> Stage:
    row = tuning.row_shape(dispatch.target(), arithmetic.size)
    return make_stage(kernel, {"row": rows, "column": length}, _LEVELS, row)


def norm(
    is_centered: bool,
    x: View,
    weight: View | None,
    bias: View | None,
    y: View,
    eps: View,
    rows: Size,
    length: Size,
    is_out_of_place: Size,
) -> Stage:
    arithmetic = arithmetic_for(x.stored, y.stored)
    weight, bias = (
        view and view.but(strides={"column": view.stored.size}, loaded=arithmetic)
        for view in (weight, bias)
    )
    size = rows * length * x.stored.size
    is_far = tuning.is_beyond_cache(dispatch.target(), 2 * size)
    x = _as_rows(x, length, arithmetic).but(extent=(x.address, x.address + size))
    kernel = NormalizeRows(
        terms=MomentTerms(source=Source(x=x), is_centered=is_centered),
        statistic=Statistic(count=length, eps=eps, arithmetic=arithmetic, has_unit=True),
        affine=Affine(weight=weight, bias=bias),
        epilogue=Epilogue(y=_as_rows(y, length, arithmetic)),
        group=1,
        may_be_long=True,
        lookahead=lookahead_of([x], is_far, x.stride("row")),
        may_repeat=is_out_of_place,
    )
    return _stage(kernel, rows, length, arithmetic)


def softmax(
    is_scale_late: bool,
    x: View,
    y: View,
    scale: View | None,
    scratch: View,
    room: Size,
    rows: Size,
    length: Size,
) -> Stage:
    """`scratch` has `room` for so many float64 logits, and as many values after them."""
    arithmetic = arithmetic_for(x.stored, y.stored)
    logits = Logits(x=_as_rows(x, length, arithmetic), arithmetic=arithmetic)
    if scale and is_scale_late:
        logits = replace(logits, late_scale=scale.but(loaded=arithmetic))
    elif scale:
        logits = replace(logits, x=logits.x.but(loaded=FLOAT64), early_scale=scale)
    starts = iter((scratch.address, scratch.address + room * FLOAT64.size))
    kept_logits, kept_values = row_scratch(lambda stored: View(next(starts), stored, {}), logits)
    pitch = round_up(length, tuning.ROW_MULTIPLE)
    group = rows_per_group(dispatch.target(), pitch * arithmetic.size)
    kernel = SoftmaxRows(
        logits=logits,
        is_log=False,
        epilogue=Epilogue(y=_as_rows(y, length, arithmetic)),
        kept_logits=kept_logits,
        kept_values=kept_values,
        pitch=pitch,
        group=minimum(group, room // pitch),
        may_repeat=True,  # it writes from scratch
    )
    return _stage(kernel, rows, length, arithmetic)
