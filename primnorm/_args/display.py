"""Short text for arrays, and the one table with which values show themselves in Jupyter."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import Any

import numpy as np


def summary(array: Any) -> str:
    """A number, a few numbers, or an array's dtype and shape."""
    if array is None or array.ndim == 0:
        return "None" if array is None else f"{array.item():.6g}"
    if array.ndim == 1 and array.size <= 6:
        return f"[{', '.join(f'{value:.6g}' for value in array.astype(np.float64))}]"
    return f"<{array.dtype.name} {array.shape}>"


def html_table(title: str, rows: Iterable[Iterable[Any]]) -> str:
    cell = '<td style="text-align: left">{}</td>'
    lines = ("".join(cell.format(html.escape(str(value))) for value in row) for row in rows)
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f"<b>{html.escape(title)}</b><table>{body}</table>"
