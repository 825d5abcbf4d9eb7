"""The race itself: every installed peer takes part in some line, and agrees with the others."""

from bench.race import contenders, random_workloads
from bench.race.printed import race_table
from bench.race.workload import FAMILIES, Workload
from bench.report import headline, tables

LINES = [
    "layer_norm 9x40 ab float32",
    "max_pool 1x3x21x21 nhwc uint8 k=3 s=1 p=1",
    "avg_pool 1x1x20x20 nchw float32 k=2 s=2",
    "reorder 20x36 ab float32 to=ba",
    "softmax 12x200 ab float32",
]


def test_every_peer_runs_and_agrees():
    rows = race_table("samples", LINES, turns=1)["rows"]
    assert not [fault for row in rows for fault in row["faults"]]
    assert {peer for row in rows for peer in row["speedups"]} == set(contenders.installed())


def test_every_resizing_peer_runs_and_agrees():
    lines = [f"resize 1x3x40x50 nhwc uint8 size=17x60 m=linear aa={aa}" for aa in "01"]
    rows = race_table("samples", lines, turns=1, wanted=contenders.RESIZING_PEERS)["rows"]
    assert not [fault for row in rows for fault in row["faults"]]
    raced = {peer for row in rows for peer in row["speedups"]}
    assert raced == set(contenders.installed(contenders.RESIZING_PEERS))


def test_random_workloads_are_seeded_and_of_every_family():
    lines = random_workloads.draw(seed=1, count=100)
    assert lines == random_workloads.draw(1, 100) != random_workloads.draw(2, 100)
    assert {Workload(line).family for line in lines} == set(FAMILIES)


def row(line, speedup):
    us = {"primnorm": 10.0, "primnorm_new": 10.0, "xnnpack": 10 * speedup}
    return {"workload": line, "us": us, "speedups": {"xnnpack": speedup}, "speedup": speedup}


def test_the_headline_counts_every_line():
    def race(table, *speedups, gap=0):
        return {"table": table, "gap": gap, "rows": [row(LINES[0], each) for each in speedups]}

    races = race("workloads", 0.5, 2), race("further", 3), race("further", 4, gap=1), race("own", 1)
    figures = [line.split(" | ", 2)[2] for line in headline.table(races).splitlines()[2:]]
    assert figures == ["2.00 | 0.50 | 1 of 3 |", "4.00 | 4.00 | 0 of 1 |", "1.00 | 1.00 | 0 of 1 |"]


def test_the_report_gives_each_family_and_the_lost_lines_of_a_random_race():
    rows = [row(LINES[1], 0.5), row(LINES[2], 2.5), row(LINES[3], 3.0)]
    text = tables.section([{"table": random_workloads.title(7), "machine": "", "rows": rows}])
    assert "| pool | 2 | **0.50** | 1.00 | 1.50 | 2.00 | 1 |" in text
    assert [line in text for line in LINES[1:4]] == [True, False, False]
    assert "| Workload | `out=` | Allocating | XNNPACK | Fastest peer |" in text
