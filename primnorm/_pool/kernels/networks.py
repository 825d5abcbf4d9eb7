"""Sorting networks over vectors. LLVM drops each comparison that no wanted rank depends on."""

from __future__ import annotations

from collections.abc import Sequence

from primnorm._simd.shuffles import tree
from primnorm._simd.vector import Vector, maximum, minimum


def merged(a: Sequence[Vector], b: Sequence[Vector]) -> list[Vector]:
    """Batcher's odd-even merge of two sorted lists, of any lengths."""
    if not (a and b):
        return [*a, *b]
    if len(a) == len(b) == 1:
        return [minimum(a[0], b[0]), maximum(a[0], b[0])]
    (first, *evens), odds = merged(a[::2], b[::2]), merged(a[1::2], b[1::2])
    pairs = [each for pair in zip(odds, evens, strict=False) for each in merged(pair[:1], pair[1:])]
    return [first, *pairs, *odds[len(evens) :], *evens[len(odds) :]]


def merged_all(lists: Sequence[Sequence[Vector]]) -> list[Vector]:
    return list(tree(merged, lists)) if lists else []


def ordered(values: Sequence[Vector]) -> list[Vector]:
    return merged_all([[value] for value in values])


def at_rank(a: Sequence[Vector], b: Sequence[Vector], rank: int) -> Vector:
    """Among two sorted lists. Each way of taking `rank + 1` from their starts gives a bound."""
    bounds = []
    for from_a in range(max(0, rank + 1 - len(b)), min(len(a), rank + 1) + 1):
        bounds.append(tree(maximum, [*a[:from_a][-1:], *b[: rank + 1 - from_a][-1:]]))
    return tree(minimum, bounds)  # type: ignore[no-any-return]
