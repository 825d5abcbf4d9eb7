"""Layout tags."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from primnorm._args.coerce import as_int, brief
from primnorm._args.display import html_table
from primnorm._args.keys import keyed
from primnorm._plan.sizes import ceil_div

MOST_DIMENSIONS, MOST_BLOCKS, LARGEST_BLOCK = 12, 12, 1 << 20


@keyed
class Layout:
    """How an array's axes stand for named dimensions.

    Parameters
    ----------
    tag : str
        One letter for each dimension, slowest first, then any inner blocks as a size and a
        letter. Case carries no meaning. These are oneDNN's format tags.
    **sizes : int
        True sizes by letter, for dimensions whose last block is partly padding.

    Attributes
    ----------
    tag : str
        The tag, with capitals for exactly the blocked dimensions.
    sizes : dict
        The true sizes that were given.

    Examples
    --------
    >>> layout = pn.Layout("NCHW8c", c=3)
    >>> layout
    Layout('nChw8c', c=3)
    >>> pn.reorder(np.ones((1, 3, 2, 2), np.float32), "nchw", layout).shape
    (1, 1, 2, 2, 8)
    """

    __module__ = "primnorm"
    __slots__ = "_blocks", "_key", "_letters"

    def __init__(self, tag: str, **sizes: int) -> None:
        if not isinstance(tag, str):
            raise TypeError(f"a layout tag must be a string such as 'nhwc'; got {brief(tag)}")
        self._letters, self._blocks = _parse(tag)
        true_sizes = {}
        for letter, size in sizes.items():
            if (
                len(letter) != 1
                or letter.lower() not in self._letters
                or letter.lower() in true_sizes
            ):
                raise ValueError(f"layout {tag!r} has no dimension {letter!r} to give a size to")
            true_sizes[letter.lower()] = as_int(size, f"the size of {letter!r} in layout {tag!r}")
            if not 0 <= size < 1 << 62:
                raise ValueError(
                    f"layout {tag!r} has {letter}={size}; a size cannot be negative or absurd"
                )
        outer = "".join(
            c.upper() if self._block(c) > 1 or c in dict(self._blocks) else c for c in self._letters
        )
        canonical = outer + "".join(f"{size}{letter}" for letter, size in self._blocks)
        self._key = canonical, tuple(sorted(true_sizes.items()))

    @classmethod
    def _plain(cls, names: Sequence[str]) -> Layout:
        """Without blocks, over dimensions that have names in place of letters."""
        layout: Any = object.__new__(cls)
        layout._letters, layout._blocks, layout._key = tuple(names), (), ("".join(names), ())
        return layout  # type: ignore[no-any-return]

    @property
    def tag(self) -> str:
        return self._key[0]

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self._key[1])

    @property
    def _key_parts(self) -> tuple[Any, ...]:
        return self._key

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Layout) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.tag,), self.sizes or None

    def __setstate__(self, sizes: dict[str, int]) -> None:
        self._key = self.tag, tuple(sorted(sizes.items()))

    def __repr__(self) -> str:
        return f"Layout({', '.join([repr(self.tag), *(f'{k}={v}' for k, v in self._key[1])])})"

    def _repr_html_(self) -> str:
        lengths = [
            f"⌈{self.sizes.get(c, c.upper())}/{block}⌉"
            if (block := self._block(c)) > 1
            else self.sizes.get(c, c.upper())
            for c in self._letters
        ]
        rows = [
            ["axis", *range(self._ndim)],
            ["dimension", *self._letters, *(letter for letter, _ in self._blocks)],
            ["length", *lengths, *(size for _, size in self._blocks)],
        ]
        return html_table(repr(self), rows)

    @property
    def _ndim(self) -> int:
        return len(self._letters) + len(self._blocks)

    def _block(self, letter: str) -> int:
        return math.prod(size for each, size in self._blocks if each == letter)

    def _shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        outer = (ceil_div(sizes[letter], self._block(letter)) for letter in self._letters)
        return (*outer, *(size for _, size in self._blocks))

    def _check(self, shape: tuple[int, ...], name: str) -> None:
        if len(shape) != self._ndim:
            raise ValueError(
                f"layout {self.tag!r} needs {self._ndim} axes, but {name} has shape {shape}"
            )
        if shape[len(self._letters) :] != (blocks := tuple(size for _, size in self._blocks)):
            raise ValueError(
                f"layout {self.tag!r} needs last axes of {blocks}, but {name} has shape {shape}"
            )

    def _strides(self, strides: tuple[int, ...]) -> dict[str, int]:
        """Those of an array in this layout, by `block_axis`."""
        spans = {letter: self._block(letter) for letter in self._letters}
        axes = [block_axis(letter, span) for letter, span in spans.items()]
        for letter, size in self._blocks:
            spans[letter] //= size
            axes.append(block_axis(letter, spans[letter]))
        return dict(reversed(list(zip(axes, strides, strict=True))))  # a block of 1 has no say


def block_axis(dimension: str, span: int) -> str:
    """The name of the axis along which one step passes so many elements of a dimension."""
    return dimension if span == 1 else f"{dimension}/{span}"


@functools.lru_cache(maxsize=256)
def _parse(tag: str) -> tuple[str, tuple[tuple[str, int], ...]]:
    match = re.fullmatch(r"([a-z]+)((?:[1-9][0-9]{0,17}[a-z])*)", tag, re.ASCII | re.IGNORECASE)
    if not match:
        raise ValueError(
            f"layout {brief(tag)} is not a tag: letters, then blocks as size and letter,"
            " as in 'nChw16c'"
        )
    letters = match[1].lower()
    blocks = tuple((c, int(size)) for size, c in re.findall(r"(\d+)([a-z])", match[2].lower()))
    if len(set(letters)) < len(letters):
        raise ValueError(f"layout {brief(tag)} must name each dimension once")
    if len(letters) > MOST_DIMENSIONS or len(blocks) > MOST_BLOCKS:
        raise ValueError(
            f"layout {brief(tag)} has more than {MOST_DIMENSIONS} dimensions or blocks"
        )
    for letter, _ in blocks:
        if letter not in letters:
            raise ValueError(
                f"layout {tag!r} has a block of {letter!r}, which is not among {letters!r}"
            )
    if math.prod(size for _, size in blocks) > LARGEST_BLOCK:
        raise ValueError(f"layout {tag!r} has blocks of more than {LARGEST_BLOCK} elements in all")
    return letters, blocks


def as_layout(value: Any, name: str) -> Layout:
    if not isinstance(value, Layout | str):
        raise TypeError(f"{name} must be a tag such as 'nhwc' or a Layout; got {brief(value)}")
    try:
        return Layout(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(str(error) if name == "layout" else f"{name}: {error}") from None


def layout_key(value: Any, name: str = "layout") -> Layout | str | None:
    """A layout argument in a form that can key a plan. A tag is parsed only when that is made."""
    return value if value is None or type(value) is str else as_layout(value, name)


class TrueSizes:
    """Settles the dimensions' true sizes from every argument that tells of them."""

    def __init__(self) -> None:
        self._exact: dict[str, tuple[int, str]] = {}
        self._blocked: list[tuple[str, int, int, str]] = []

    def state(self, letter: str, size: int, source: str) -> None:
        known, earlier = self._exact.setdefault(letter, (size, source))
        if known != size:
            raise ValueError(
                f"{source} gives {letter}={size}, but {earlier} gives {letter}={known}"
            )

    def read(self, layout: Layout, name: str, shape: tuple[int, ...] | None = None) -> None:
        """Take in a layout's own sizes, and the shape of the array `name` in that layout."""
        if shape is not None:
            layout._check(shape, name)
            for letter, length in zip(layout._letters, shape, strict=False):
                source = f"{name} of shape {shape} in layout {layout.tag!r}"
                if (block := layout._block(letter)) == 1:
                    self.state(letter, length, source)
                else:
                    self._blocked.append((letter, length, block, source))
        for letter, size in layout.sizes.items():
            self.state(letter, size, repr(layout))

    def settle(self) -> dict[str, int]:
        for letter, length, block, source in self._blocked:
            size, origin = self._exact.setdefault(letter, (length * block, source))
            if ceil_div(size, block) != length:
                raise ValueError(
                    f"{origin} gives {letter}={size}, which does not fill the {length} blocks of"
                    f" {block} that {source} has"
                )
        return {letter: size for letter, (size, _) in self._exact.items()}
