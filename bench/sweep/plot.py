"""One picture per sweep, with a panel per kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from bench.sweep.points import Point

COLUMNS = 4


def draw(sweep: str, kernels: Mapping[str, Sequence[Point]], path: Path) -> None:
    columns, rows = min(COLUMNS, len(kernels)), math.ceil(len(kernels) / COLUMNS)
    figure = Figure(figsize=(4.5 * columns, 3.2 * rows + 0.4), layout="constrained")
    figure.suptitle(f"GB/s read plus written, against {sweep}")
    for i, (kernel, points) in enumerate(kernels.items()):
        panel, labels = figure.add_subplot(rows, columns, i + 1), [p.label for p in points]
        panel.plot(labels, [p.copy_rate for p in points], "--", color="gray", label="copy")
        panel.plot(labels, [p.rate for p in points], "o-", label="primnorm")
        panel.set_title(kernel)
        panel.set_ylim(bottom=0)
        panel.tick_params("x", labelrotation=90, labelsize=8)
        panel.grid(alpha=0.3)
    figure.axes[0].legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
