"""Regenerate the table in accuracy.md: each library's norms on data that is hard for them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

from bench import markdown
from bench.cli import new_parser
from bench.machine import TITLES
from bench.race import contenders, scoreboard, worker
from bench.race.contenders import with_numpy
from bench.race.workload import Workload

PEERS_WITH_NORMS = "onednn", "onnxruntime", "torch", "openvino", "xla"
# No result is larger than a job's sample, so every element is compared.
NORMS = [
    "layer_norm 16x4096 ab float32",
    "rms_norm 16x4096 ab float32",
    "batch_norm_train 4x16x32x32 nchw float32",
    "batch_norm_train 4x16x32x32 nhwc float32",
    "group_norm 2x32x32x32 nchw float32 g=4",
    "group_norm 2x32x32x32 nhwc float32 g=4",
]
DATA = {
    "mean 0": "",
    "mean 100": "center=1e2",
    "mean 1e4": "center=1e4",
    "mean 1e6": "center=1e6",
    "spread 1e20": "spread=1e20",
}
LEGEND = """\
Each figure is the largest `|y - exact| / (1 + |exact|)`, where `exact` is the float64 formula on
the same float32 input. The data is normal, with mean 0 and spread 1 unless stated; at a spread of
1e20 its squares overflow float32. NumPy is the two-pass formula in float32. A dash: the library
lacks the operation or the layout."""


def errors(line: str, field: Mapping[str, worker.Worker]) -> list[str]:
    exact, cells = with_numpy.exact_sample(Workload(line)), []
    for contender in field.values():
        try:
            error = with_numpy.error(contender.enter(line).sample, exact)
            cells.append(f"{error:.1e}" if math.isfinite(error) else "not finite")
        except NotImplementedError:
            cells.append("-")
    return cells


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--docs", type=Path, default=markdown.DOCS, help="the folder to write in")
    page = parser.parse_args().docs / "accuracy.md"
    with worker.field(["primnorm", *contenders.installed(PEERS_WITH_NORMS), "numpy"]) as field:
        rows = [
            [f"`{norm}`", data, *errors(f"{norm} {option}", field)]
            for norm in NORMS
            for data, option in DATA.items()
        ]
        table = markdown.table(["Norm", "Data", *map(TITLES.__getitem__, field)], rows, 2)
        text = f"{LEGEND}\n\n{scoreboard.describe(field)}\n\n{table}"
    markdown.replace_section(page, "accuracy table", text)


if __name__ == "__main__":
    main()
