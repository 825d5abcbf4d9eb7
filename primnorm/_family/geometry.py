"""Checks a pool's kernel, stride, padding and the like, and turns them into windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from primnorm._args.axes import NamedAxes
from primnorm._args.coerce import as_flag, as_ints, brief
from primnorm._family.windows import PaddingMode, Sliding, Windows, adaptive, identity
from primnorm._plan.sizes import Size, ceil_div, maximum, same
from primnorm._simd.formats import UINT8, UINT32, Format

Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
PaddingModes = PaddingMode | Sequence[PaddingMode | None] | None

CENTERED: Any = object()  # the padding of a filter, whose middle tap is at `taps // 2`

# Either may be as large as its axis, too.
LARGEST_WINDOW_ARGUMENT, LARGEST_PADDING = 1 << 24, 1 << 16

_OTHER_NAMES = {
    "nearest": "SciPy's 'nearest' is 'edge'",
    "mirror": "SciPy's 'mirror' is 'reflect', and its 'reflect' is 'symmetric'",
    "grid-mirror": "SciPy's 'grid-mirror' is 'symmetric'",
    "grid-wrap": "SciPy's 'grid-wrap' is 'wrap'",
    "constant": "SciPy's 'constant', with zeros, is None",
    "replicate": "PyTorch's 'replicate' is 'edge'",
    "circular": "PyTorch's 'circular' is 'wrap'",
}


class Geometry(NamedTuple):
    """The arguments as given. An adaptive pool has only `kernel`, for its `output_size`."""

    kernel: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: bool = False
    count_include_pad: bool | None = None
    is_adaptive: bool = False
    padding_mode: Any = None  # one, or one for each axis
    name: str = "kernel"  # of the argument that gives `kernel`

    def check_default_layout(self, shape: tuple[Size, ...]) -> None:
        check_default_layout(shape, self.name, self.kernel, "pool")

    def windows_over(self, axes: NamedAxes) -> dict[str, Windows]:
        return self.windows(axes.spatial_sizes)

    def windows(self, sizes: dict[str, Size]) -> dict[str, Windows]:
        if not sizes:
            raise ValueError("layout must have a spatial axis: d, h or w")
        if any(same(size, 0) for size in sizes.values()):
            raise ValueError(
                f"x has the empty spatial shape {tuple(sizes.values())}, which has no window"
            )
        kernels = _positive(self.kernel, self.name, sizes)
        if self.is_adaptive:
            return {
                a: adaptive(size, n) for (a, size), n in zip(sizes.items(), kernels, strict=True)
            }
        strides = kernels if self.stride is None else _positive(self.stride, "stride", sizes)
        dilations = _positive(self.dilation, "dilation", sizes)
        if isinstance(self.padding, str):
            if self.padding not in ("valid", "same"):
                raise ValueError(
                    f"padding must be numbers, 'valid' or 'same'; got {brief(self.padding)}."
                    " What it is filled with is the padding_mode"
                )
            if self.ceil_mode:
                raise ValueError(f"ceil_mode needs numbers for padding; got {self.padding!r}")
        paddings = per_axis(self.padding, "padding", len(sizes))
        modes = per_axis(self.padding_mode, "padding_mode", len(sizes))
        each = zip(sizes.values(), kernels, strides, dilations, paddings, modes, strict=True)
        return {
            axis: self._sliding(*arguments) for axis, arguments in zip(sizes, each, strict=True)
        }

    def _sliding(
        self, size: Size, taps: int, stride: int, dilation: int, padding: Any, mode: Any
    ) -> Sliding:
        span = (taps - 1) * dilation + 1
        if padding is CENTERED:
            padding = taps // 2, (taps - 1) // 2
        if padding == "same":
            outputs = ceil_div(size, stride)
            total = span - 1 if stride == 1 else maximum((outputs - 1) * stride + span - size, 0)
            before, after = total // 2, total - total // 2
        else:
            before, after = _pair(padding, size)
            outputs = (
                size + (before + after - span + (stride - 1 if self.ceil_mode else 0))
            ) // stride + 1
        _check_padding((before, after), size)
        if self.ceil_mode:  # the last window may not start in the padding
            outputs -= (outputs - 1) * stride >= size + before
        described = (
            f"kernel {taps} with dilation {dilation} and padding {before, after},"
            f" on an axis of {size},"
        )
        if outputs < 1:
            raise ValueError(f"{described} leaves no window")
        counts_padding = (
            self.padding != "same" if self.count_include_pad is None else self.count_include_pad
        )
        may_overhang = self.ceil_mode and stride > 1
        windows = Sliding(
            size,
            outputs,
            taps,
            dilation if taps > 1 else 1,
            stride,
            before,
            after,
            counts_padding,
            may_overhang,
        )
        if windows.is_identity:
            return identity(size)
        if mode and not windows.is_unpadded:
            return replace(windows, counts_padding=True, mode=mode)
        if not windows.is_unpadded and not _all_hold_an_element(windows):
            raise ValueError(f"{described} leaves a window with no real element")
        return windows


def check_default_layout(shape: tuple[Size, ...], name: str, sizes: Any, verb: str) -> None:
    """`sizes` is the argument of that name, with one value or one for each spatial axis."""
    verb = "filter" if name in ("weights", "sigma") else verb
    shown = {"weights": "these weights", "sigma": "this sigma"}.get(name, f"{name}={sizes}")
    if isinstance(sizes, tuple) and not 1 <= len(sizes) <= 3:
        raise ValueError(
            f"{name} must have one entry for each of 1 to 3 spatial axes, and none for the"
            f" batch or the channels; got {sizes}"
        )
    ranks = (len(sizes) + 2,) if isinstance(sizes, tuple) else (4, 5)
    if len(shape) not in ranks or not 3 <= len(shape) <= 5:
        layouts = {1: "'w'", 2: "'hw'", 3: "'dhw' or 'hwc'"}.get(len(shape), "'nhwc'")
        raise ValueError(
            f"x has shape {shape}, but with {shown} it must have"
            f" {' or '.join(map(str, ranks))} axes, as (N, C, 1 to 3 spatial axes);"
            f" say which to {verb} with axes=, or name them, such as with layout={layouts}"
        )


def _check_padding(sides: tuple[Any, ...], size: Size) -> None:
    if not all(side >= 0 and (side <= LARGEST_PADDING or side <= size) for side in sides):
        raise _bad_padding(sides, size)


def _pair(padding: Any, size: Size) -> tuple[int, int]:
    pair = padding if isinstance(padding, tuple) else (0 if padding == "valid" else padding,) * 2
    if len(pair) != 2 or not all(type(side) is int for side in pair):
        raise _bad_padding(padding, size)
    return pair


def _bad_padding(padding: Any, size: Size) -> ValueError:
    return ValueError(
        f"padding must be from 0 to {max(size, LARGEST_PADDING)}, or a pair of such;"
        f" got {brief(padding)}"
    )


def _all_hold_an_element(windows: Sliding) -> bool:
    """Only taps that are further apart than the axis is long can miss it between the ends."""
    suspects = (0, windows.outputs - 1)
    if windows.dilation > 1 and windows.dilation > windows.inputs:
        suspects = range(int(windows.outputs))  # type: ignore[assignment]
        windows = replace(windows, inputs=int(windows.inputs), before=int(windows.before))
    return all(windows.real_taps(output) > 0 for output in suspects)


def sliding(
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    count_include_pad: Any = None,
    padding_mode: Any = None,
) -> Geometry:
    """The arguments in a form that can key a plan, where True and 1.0 do not pass for 1."""
    return Geometry(
        as_ints(kernel, "kernel"),
        None if stride is None else as_ints(stride, "stride"),
        padding if isinstance(padding, str) else as_ints(padding, "padding", depth=2),
        as_ints(dilation, "dilation"),
        as_flag(ceil_mode, "ceil_mode"),
        None if count_include_pad is None else as_flag(count_include_pad, "count_include_pad"),
        padding_mode=as_padding_modes(padding_mode, ceil_mode),
    )


def as_padding_modes(modes: Any, ceil_mode: bool = False) -> Any:
    if isinstance(modes, tuple | list):
        return tuple(_as_padding_mode(mode, ceil_mode) for mode in modes)
    return _as_padding_mode(modes, ceil_mode)


def _as_padding_mode(mode: Any, ceil_mode: bool) -> Any:
    if mode is None:
        return None
    if not isinstance(mode, str) or mode not in get_args(PaddingMode):
        kind, hint = (
            (ValueError, _OTHER_NAMES.get(mode)) if isinstance(mode, str) else (TypeError, None)
        )
        raise kind(
            f"padding_mode must be None, {', '.join(map(repr, get_args(PaddingMode)))};"
            f" got {brief(mode)}" + (f". {hint}" if hint else "")
        )
    if ceil_mode:
        raise ValueError("padding_mode cannot be combined with ceil_mode")
    return mode


def taps_format(taps: int) -> Format:
    """What numbers the taps of a window."""
    return UINT8 if taps <= 256 else UINT32


def adapting(output_size: Any) -> Geometry:
    return Geometry(as_ints(output_size, "output_size"), is_adaptive=True, name="output_size")


def per_axis(value: Any, name: str, rank: int) -> tuple[Any, ...]:
    if isinstance(value, tuple) and len(value) != rank:
        raise ValueError(
            f"{name} must be one value, or one for each of {rank} spatial axes; got "
            + (f"{len(value)} of them" if name in ("weights", "sigma") else brief(value))
        )
    return value if isinstance(value, tuple) else (value,) * rank


def _positive(value: Any, name: str, sizes: dict[str, Size]) -> tuple[int, ...]:
    values = per_axis(value, name, len(sizes))
    for each, size in zip(values, sizes.values(), strict=True):
        if type(each) is not int or each < 1 or (each > LARGEST_WINDOW_ARGUMENT and each > size):
            largest = max(size, LARGEST_WINDOW_ARGUMENT)
            raise ValueError(f"{name} must be from 1 to {largest}; got {value}")
    return values
